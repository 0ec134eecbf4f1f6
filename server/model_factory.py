"""Builds a ServedModel from the settings: resolves its files, and starts its engine and tokenizer workers."""

import asyncio
import concurrent.futures
import threading
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack

from .cluster.cluster_client import ClusterClient, validate_cluster_flags
from .errors import RequestError, StartupError
from .ipc.engine_messages import EngineConfig
from .ipc.model_files import ModelFiles
from .ipc.tokenizer_messages import TokenizerConfig, TransformBatchRequest
from .models.description import describe_models
from .models.resolver import NO_PROJECTOR, resolve_model
from .models.snapshot import FileSnapshot, hash_gguf_files
from .serving.admission import AdmissionQueue
from .serving.engine_client import EngineClient
from .serving.served_model import ServedModel, ServerState
from .serving.supervisor import EngineSupervisor
from .serving.tokenizer_pool import TokenizerPool
from .settings import Settings


async def create_served_model(
    server: ServerState, chat_template: str | None, extra_paths: Sequence[str] = ()
) -> ServedModel:
    """Build a ServedModel. A change to one of `extra_paths` counts as a change to the model's files."""
    settings = server.settings
    validate_cluster_flags(settings)
    model, embedding_model, files = await resolve_model_files(settings, extra_paths)
    queue = AdmissionQueue(settings.batch, settings.queue, settings.queue_per_client)
    engine_config = build_engine_config(settings)
    engine: EngineClient
    if settings.replicas:
        weights_digest = await asyncio.to_thread(hash_gguf_files, model, embedding_model)
        engine = ClusterClient(engine_config, settings, queue.set_concurrency_limit, files, weights_digest)
    else:
        engine = EngineSupervisor(
            engine_config.with_model_files(model, embedding_model), settings.engine_timeout, files
        )
    tokenizer_config = TokenizerConfig(model, embedding_model, chat_template)
    tokenizer_pool = TokenizerPool(tokenizer_config, settings.tokenizer_workers, settings.tokenizer_timeout, files)
    async with AsyncExitStack() as exit_stack:
        exit_stack.push_async_callback(engine.close)
        exit_stack.push_async_callback(tokenizer_pool.close)
        describing = asyncio.to_thread(describe_models, model, embedding_model)
        descriptions, *_ = await asyncio.gather(describing, engine.start(), tokenizer_pool.start())
        if settings.sample_types:
            await validate_sample_types(tokenizer_pool, str(settings.sample_types))
        embedding_name = (embedding_model or model).name if engine.info.max_embedding_tokens else None
        return ServedModel(
            server, model.name, embedding_name, descriptions, engine, tokenizer_pool, queue, files, exit_stack.pop_all()
        )


def build_engine_config(settings: Settings) -> EngineConfig:
    return EngineConfig(
        thread_count=settings.threads,
        max_sequences=settings.batch,
        kv_cache_tokens=settings.tokens,
        kernels=settings.kernels,
        gpu_layers=settings.gpu_layers,
        low_memory=settings.low,
        max_canvas_length=settings.diffusion_max_canvas,
    )


async def validate_sample_types(tokenizer_pool: TokenizerPool, path: str) -> None:
    """Load the --sample-types file now, so that an error in it stops the start-up."""
    try:
        await tokenizer_pool.transform_records(TransformBatchRequest("plaintext", [], types_file=path))
    except RequestError as error:
        raise StartupError(error.message) from None


async def resolve_model_files(
    settings: Settings, extra_paths: Sequence[str]
) -> tuple[ModelFiles, ModelFiles | None, FileSnapshot]:
    """Return the model, the embedding model and a snapshot of their files, which also covers `extra_paths`."""
    previous_models = None
    while True:
        start_time_ns = time.time_ns()
        model = await resolve_in_thread(settings.path, settings.dtype, settings.mmproj)
        embedding_spec = settings.embedding_model
        embedding_model = await resolve_in_thread(embedding_spec, None, NO_PROJECTOR) if embedding_spec else None
        files = FileSnapshot(model, embedding_model, extra_paths=extra_paths)
        # A tokenizer.json that was replaced during a conversion does not belong to the converted weights.
        if not files.has_source_newer_than(start_time_ns) or (model, embedding_model) == previous_models:
            return model, embedding_model, files
        previous_models = model, embedding_model


async def resolve_in_thread(spec: str, dtype: str | None, mmproj: str | None) -> ModelFiles:
    """The thread is a daemon, because an executor's thread would delay the exit until a download ends."""
    result: concurrent.futures.Future[ModelFiles] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(resolve_model(spec, dtype, mmproj=mmproj))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
