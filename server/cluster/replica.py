"""A Ray Serve replica, which wraps one supervised engine.

Each engine request is one call to `run_request`, which Ray routes, counts and cancels. That call returns no tokens,
because Ray's overhead for a streamed item would be paid for every request in every step. Instead, one call to
`stream_outputs` for each API server yields a whole step in each item.
"""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator
from typing import Any

import msgspec
import ray
import ray.serve._private.replica
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server

from ..errors import StartupError
from ..ipc.channel import disable_core_dumps
from ..ipc.cluster_messages import ReplicaConfig, ReplicaStepReport
from ..ipc.engine_messages import EngineEmbedRequest, EngineGenerateRequest, EngineOutput, EngineRequest, StepOutputs
from ..models.resolver import NO_PROJECTOR, resolve_model
from ..models.snapshot import FILES_CHANGED, FileSnapshot, hash_gguf_files
from ..serving.supervisor import EngineSupervisor
from .compatibility import CODE_DIGEST, get_compatibility_key
from .output_buffer import OutputBuffer

STREAM_SECONDS = 5.0  # an output stream then ends, so that an idle replica has no calls and Ray can scale it down
STATS_POLL_SECONDS = 0.25  # the longest delay in reporting stats that changed without an output


class Replica:
    async def __init__(self, code_digest: str, encoded_config: bytes) -> None:  # type: ignore[misc]  # Ray awaits it
        disable_core_dumps()  # on a cluster that the API server did not start, nothing is inherited from it
        if code_digest != CODE_DIGEST:
            raise StartupError(
                "This node's tokenweir differs from the API server's. Install the same one on each node."
            )
        bind_grpc_to_node_address()
        config = msgspec.msgpack.decode(encoded_config, type=ReplicaConfig)
        model = await asyncio.to_thread(resolve_model, config.model, config.dtype, mmproj=config.mmproj)
        embedding_model = None
        if config.embedding_model:
            embedding_model = await asyncio.to_thread(resolve_model, config.embedding_model, mmproj=NO_PROJECTOR)
        self._files = FileSnapshot(model, embedding_model)
        if await asyncio.to_thread(hash_gguf_files, model, embedding_model) != config.model_digest:
            raise StartupError(f"This node's files for {model.name} differ from the API server's. Use identical files.")
        self._compatibility_key = get_compatibility_key(config.model_digest)
        engine_config = config.engine_config.with_model_files(model, embedding_model)
        self._engine = EngineSupervisor(engine_config, config.engine_timeout, self._files)
        self._concurrency_limit = asyncio.Semaphore(engine_config.max_sequences)
        self._buffers: dict[str, OutputBuffer] = {}  # by subscription id
        self._request_ids = itertools.count(1)  # the ids of different API servers collide
        await self._engine.start()

    async def run_request(self, subscription_id: str, encoded_request: bytes) -> bool:
        """Run an engine request, and return whether an output stream has read its final output."""
        request: EngineRequest = msgspec.msgpack.decode(encoded_request, type=EngineRequest)
        driver_request_id, request.id = request.id, next(self._request_ids)
        buffer = self._get_buffer(subscription_id)
        completion = buffer.completion_futures[driver_request_id] = asyncio.Future[bool]()

        def handle_output(output: EngineOutput) -> None:
            if not output.error_code:
                buffer.put(driver_request_id, output)
            elif not completion.done():  # this engine is unavailable, so the request must resume on another replica
                completion.set_result(False)

        uses_sequence = isinstance(request, EngineGenerateRequest | EngineEmbedRequest)
        try:
            async with self._concurrency_limit if uses_sequence else contextlib.nullcontext():
                if not completion.done():
                    self._engine.submit(request, handle_output)
                return await completion
        finally:
            self._engine.cancel(request.id)
            del buffer.completion_futures[driver_request_id]

    async def stream_outputs(self, subscription_id: str) -> AsyncIterator[bytes]:
        """For STREAM_SECONDS, yield an encoded `ReplicaStepReport` whenever there are new outputs or new stats."""
        buffer, engine, reported_state = self._get_buffer(subscription_id), self._engine, None
        buffer.renew_lease()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + STREAM_SECONDS
        while loop.time() < deadline:
            if (outputs := buffer.drain()) or (engine.stats, engine.restart_count) != reported_state:
                reported_state = (engine.stats, engine.restart_count)
                report = ReplicaStepReport(StepOutputs(outputs, engine.stats), engine.restart_count)
                yield msgspec.msgpack.encode(report)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(STATS_POLL_SECONDS):
                    await buffer.not_empty.wait()

    async def check_health(self) -> None:
        if self._files.has_changed():
            raise RuntimeError(FILES_CHANGED)
        if self._engine.status == "failed":
            raise RuntimeError(self._engine.status_reason)

    async def record_replica_metadata(self) -> dict[str, Any]:
        return {"engine_info": msgspec.to_builtins(self._engine.info), "compatibility_key": self._compatibility_key}

    def _get_buffer(self, subscription_id: str) -> OutputBuffer:
        if subscription_id not in self._buffers:
            self._buffers[subscription_id] = OutputBuffer(on_expire=lambda: self._buffers.pop(subscription_id))
        return self._buffers[subscription_id]


def bind_grpc_to_node_address() -> None:
    """Make the replica's gRPC port listen on the node's address. Ray Serve uses every interface, with no setting."""
    address = build_address(ray.util.get_node_ip_address(), 0)
    ray.serve._private.replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, address)
