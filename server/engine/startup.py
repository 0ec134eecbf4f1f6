"""Loads the models of an EngineConfig, sizes their contexts for this machine, and creates their runners."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..backend import resources
from ..backend.batch import ScheduledChunk
from ..backend.llama import ContextConfig, LlamaContext, LlamaModel
from ..errors import StartupError
from ..ipc.engine_messages import EngineConfig, EngineInfo
from .model_loader import LoadedModel, load_model
from .runners import diffusion
from .runners.causal import CausalRunner
from .runners.diffusion import DiffusionRunner
from .runners.pooling import PoolingRunner

if TYPE_CHECKING:
    from ..backend.mtmd import Projector
    from .runners.media_encoder import LayoutRunner, MediaEncoder

MAX_SEQUENCES = 256  # llama.cpp's limit
MAX_EMBEDDING_TOKENS = 8192  # an input must fit in one batch
DEFAULT_DIFFUSION_TOKENS = 4096  # so must a prompt and its canvas
MAX_BATCH_TOKENS = 512
MIN_KV_CACHE_TOKENS = 1024  # unless --tokens is lower


@dataclass
class Runners:
    generation_runner: CausalRunner | DiffusionRunner | None
    pooling_runner: PoolingRunner | None
    info: EngineInfo
    contexts: list[LlamaContext]
    layout_runner: "LayoutRunner | None" = None
    media_encoder: "MediaEncoder | None" = None


def choose_kv_cache_tokens(model: LlamaModel, config: EngineConfig, free_bytes: int) -> int:
    """Return a size for one long conversation or a full batch of short ones, within half of the remaining memory."""
    full_size = max(min(model.trained_context_length, 32768), 512 * config.max_sequences)
    target = 4096 if config.low_memory else full_size
    memory_limit = (free_bytes - model.size_bytes) // (2 * config.engines_per_host) // model.kv_bytes_per_token
    return max(MIN_KV_CACHE_TOKENS, min(target, memory_limit) // 256 * 256)


def _measure_state_bytes(loaded: LoadedModel) -> int:
    """Return the size of one sequence's recurrent state."""
    config = ContextConfig(kv_cache_tokens=256, max_sequences=1, max_batch_tokens=64, thread_count=1)
    with closing(loaded.create_context(config)) as context:
        context.decode([ScheduledChunk(0, 0, [0], 1)])
        return context.get_state_bytes(0)


def _choose_max_sequences(loaded: LoadedModel, config: EngineConfig) -> int:
    model = loaded.weights
    if model.architecture == "plamo2":  # llama.cpp mixes up its sequences in a batch
        return 1
    # The seq_ids beyond the batch size hold cached prefixes. Each costs a row of logits, or a recurrent state.
    count = min(MAX_SEQUENCES, config.max_sequences + (4 if config.low_memory or model.is_recurrent else 96))
    if model.is_recurrent:  # the states get a quarter of the remaining memory
        budget_bytes = (resources.get_free_memory() - model.size_bytes) // (4 * config.engines_per_host)
        count = min(count, max(1, budget_bytes // _measure_state_bytes(loaded)))
    return count


def _create_causal_context(loaded: LoadedModel, config: EngineConfig, thread_count: int) -> LlamaContext:
    free_bytes = resources.get_free_memory()
    context_config = ContextConfig(
        kv_cache_tokens=config.kv_cache_tokens or choose_kv_cache_tokens(loaded.weights, config, free_bytes),
        max_sequences=_choose_max_sequences(loaded, config),
        # A non-causal image must fit in one batch.
        max_batch_tokens=64 if config.low_memory and not config.projector_path else MAX_BATCH_TOKENS,
        thread_count=thread_count,
    )
    while True:
        try:
            return loaded.create_context(context_config)
        except StartupError:  # a GPU's free memory is not known beforehand
            if config.kv_cache_tokens or context_config.kv_cache_tokens <= MIN_KV_CACHE_TOKENS:
                raise
            context_config = replace(context_config, kv_cache_tokens=context_config.kv_cache_tokens // 2)


def _create_diffusion_context(loaded: LoadedModel, config: EngineConfig, thread_count: int) -> LlamaContext:
    length = min(config.kv_cache_tokens or DEFAULT_DIFFUSION_TOKENS, loaded.weights.trained_context_length)
    context_config = ContextConfig(
        kv_cache_tokens=length,
        max_sequences=config.max_sequences,
        max_batch_tokens=max(length, diffusion.TOKEN_BUDGET),
        thread_count=thread_count,
        max_logit_rows=max(config.max_canvas_length, diffusion.TOKEN_BUDGET),
    )
    return loaded.create_context(context_config)


def _create_pooling_context(loaded: LoadedModel, thread_count: int) -> LlamaContext:
    if not loaded.weights.is_embedding_model:
        raise StartupError("--embedding-model needs a model that pools its output, such as all-MiniLM-L6-v2")
    length = min(loaded.weights.trained_context_length, MAX_EMBEDDING_TOKENS)
    config = ContextConfig(kv_cache_tokens=length, max_sequences=64, max_batch_tokens=length, thread_count=thread_count)
    return loaded.create_context(config)


def load_projector(path: str, loaded: LoadedModel, thread_count: int) -> "Projector":
    from ..backend.mtmd import Projector  # it loads another native library

    projector = Projector(path, loaded.weights, thread_count)
    if projector.measure_noncausal_tokens() > MAX_BATCH_TOKENS:  # mtmd takes the limit only when it loads
        projector.close()
        projector = Projector(path, loaded.weights, thread_count, image_max_tokens=MAX_BATCH_TOKENS)
    if loaded.packed_weights:
        from ..kernels.vision_encoder import pack_encoder

        projector.visit_node = pack_encoder(projector.dry_run, path, loaded.kernel_name, thread_count)
    return projector


def start_runners(config: EngineConfig) -> Runners:
    thread_count = config.thread_count or resources.count_usable_cores()
    loaded = load_model(config.model_shards, config, thread_count)
    generation_runner: CausalRunner | DiffusionRunner | None = None
    context = projector = layout_runner = media_encoder = None
    if loaded.weights.is_diffusion:
        context = _create_diffusion_context(loaded, config, thread_count)
        generation_runner = DiffusionRunner(context)
    elif not loaded.weights.is_embedding_model:
        projector = load_projector(config.projector_path, loaded, thread_count) if config.projector_path else None
        context = _create_causal_context(loaded, config, thread_count)
        if projector:
            from .runners.media_encoder import LayoutRunner, MediaEncoder

            media_encoder, layout_runner = MediaEncoder(projector), LayoutRunner(projector, context.max_batch_tokens)
        generation_runner = CausalRunner(context, media_encoder)
        if not config.low_memory:  # the index takes tens of megabytes
            generation_runner.grammar_compiler.index_vocabulary()
    contexts = [context] if context else []

    pooling_runner, max_embedding_tokens = None, 0
    if config.embedding_model_shards or not generation_runner:
        shards = config.embedding_model_shards
        contexts.append(
            _create_pooling_context(load_model(shards, config, thread_count) if shards else loaded, thread_count)
        )
        pooling_runner = PoolingRunner(contexts[-1])
        max_embedding_tokens = min(pooling_runner.max_input_tokens, config.max_embedding_tokens or MAX_EMBEDDING_TOKENS)

    info = EngineInfo(
        context_length=generation_runner.context_length if generation_runner else 0,
        kv_cache_tokens=context.kv_cache_tokens if context else 0,
        kernels=loaded.kernel_name,
        kernels_note=loaded.kernel_note,
        thread_count=thread_count,
        gpu_layers=loaded.weights.gpu_layers,
        max_embedding_tokens=max_embedding_tokens,
        embedding_dimensions=pooling_runner.embedding_dimensions if pooling_runner else 0,
        is_diffusion=loaded.weights.is_diffusion,
        modalities=projector.modalities if projector else ["text"],
        audio_sample_rate=projector.audio_sample_rate if projector else 0,
        batch_invariant=loaded.batch_invariant,
    )
    return Runners(generation_runner, pooling_runner, info, contexts, layout_runner, media_encoder)
