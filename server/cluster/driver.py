"""Acts as one engine for the API server: routes each request to a replica, and forwards the replicas' outputs."""

import asyncio
import contextlib
import secrets

import msgspec
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from ..errors import StartupError
from ..ipc.channel import ParentChannel
from ..ipc.cluster_messages import (
    ClusterStatus,
    DeployRequest,
    LogMessage,
    ReplicaStepReport,
    RequestLost,
    ToDriverMessage,
)
from ..ipc.engine_messages import CancelRequest, EngineGenerateRequest, EngineInfo, EngineRequest, StepOutputs
from .affinity import compute_block_hashes
from .compatibility import get_compatibility_key
from .deployment import DEPLOYMENT_NAME, get_application_name, get_deployment_status
from .replica_registry import REGISTRY, RoutedRequest

HEARTBEAT_SECONDS = 1
RETRY_DELAY_SECONDS = 0.1  # before a failed request is reported as lost, so that a lasting fault is not a busy loop
RAY_ERRORS = (RayError, RayServeException)


class Driver:
    """An unhandled exception ends the process. The API server then starts another driver and resumes every request."""

    def __init__(self, channel: ParentChannel[ToDriverMessage], deploy_request: DeployRequest) -> None:
        self._channel, self._deploy_request = channel, deploy_request
        self._task_group = asyncio.TaskGroup()
        self._request_tasks: dict[int, asyncio.Task[None]] = {}  # by request id
        self._subscription_ids: dict[str, str] = {}  # by replica id
        self._unreported_restart_count = 0
        REGISTRY.max_sequences = deploy_request.replica_config.engine_config.max_sequences
        REGISTRY.compatibility_key = get_compatibility_key(deploy_request.replica_config.model_digest)

    async def run(self) -> None:
        handle = serve.get_deployment_handle(DEPLOYMENT_NAME, get_application_name(self._deploy_request))
        self._request_handle = handle.options(method_name="run_request")
        self._stream_handle = handle.options(method_name="stream_outputs", stream=True)
        try:
            async with self._task_group:
                asyncio.get_running_loop().add_reader(self._channel.socket, self._receive_message)
                await self._monitor_replicas()
        except* StartupError as errors:
            raise errors.exceptions[0] from None

    async def _monitor_replicas(self) -> None:
        """Send the cluster's status on each change and each heartbeat. Raise StartupError if no replica can start."""
        min_replicas = self._deploy_request.min_replicas
        engine_info: EngineInfo | None = None  # keeps its last value while no replica is running
        replica_ids: set[str] = set()
        logged_reason = ""
        while True:
            REGISTRY.changed.clear()
            if REGISTRY.replicas:
                is_first_replica = engine_info is None
                engine_info = REGISTRY.aggregate_info()
                if is_first_replica:
                    self._channel.send(engine_info)
            if engine_info:
                removed_count = len(replica_ids - REGISTRY.replicas.keys())
                replica_ids = set(REGISTRY.replicas)
                # Scaling down also removes replicas, but never below `min_replicas`.
                self._unreported_restart_count += min(removed_count, max(min_replicas - len(replica_ids), 0))
                self._channel.send(ClusterStatus(len(replica_ids), engine_info, self._unreported_restart_count))
                self._channel.send(StepOutputs([], REGISTRY.aggregate_stats()))
                self._unreported_restart_count = 0
            if len(REGISTRY.replicas) < min_replicas:
                has_failed, reason = await asyncio.to_thread(get_deployment_status, self._deploy_request)
                if has_failed and not REGISTRY.replicas:
                    raise StartupError(f"No replica could start. {reason}")
                if reason and reason != logged_reason:
                    logged_reason = reason
                    self._channel.send(LogMessage(f"Ray Serve status: {reason}"))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(REGISTRY.changed.wait(), HEARTBEAT_SECONDS)

    def _receive_message(self) -> None:
        message = self._channel.receive()
        assert not isinstance(message, DeployRequest)
        if isinstance(message, CancelRequest):
            self._cancel_request(message.id)
            return
        routed = RoutedRequest(message.id, token_count=0, block_hashes=[])
        if isinstance(message, EngineGenerateRequest) and not message.denoising_params:
            tokens = message.prompt_tokens + message.output_tokens
            routed.token_count, routed.block_hashes = len(tokens), compute_block_hashes(tokens, message.cache_salt)
        REGISTRY.requests[routed.id] = routed
        self._request_tasks[routed.id] = self._task_group.create_task(self._run_request(routed, message))

    async def _run_request(self, routed: RoutedRequest, request: EngineRequest) -> None:
        with contextlib.suppress(*RAY_ERRORS):
            async with self._request_handle.choose_replica(routed) as selection:
                REGISTRY.assign_request(routed, selection.replica_id)
                subscription_id = self._ensure_subscription(routed.replica_id)
                response = self._request_handle.dispatch(selection, subscription_id, msgspec.msgpack.encode(request))
            call = asyncio.ensure_future(response)
            call.add_done_callback(lambda _: call.cancelled() or call.exception())  # asyncio logs unretrieved errors
            try:
                await asyncio.wait([call])  # Ray can cancel a call only once another task has sent and awaited it
            except asyncio.CancelledError:
                response.cancel()
                raise
            if not call.cancelled() and call.result():
                return
        await asyncio.sleep(RETRY_DELAY_SECONDS)
        self._report_lost_request(routed)

    def _ensure_subscription(self, replica_id: str) -> str:
        """Return the id of the subscription to a replica's outputs, and start one if there is none.

        A subscription is an uninterrupted series of output streams. Each has a new id, so that an abandoned stream
        cannot consume the outputs of later requests.
        """
        if replica_id not in self._subscription_ids:
            self._subscription_ids[replica_id] = secrets.token_hex(8)
            self._task_group.create_task(self._read_outputs(replica_id, self._subscription_ids[replica_id]))
        return self._subscription_ids[replica_id]

    async def _read_outputs(self, replica_id: str, subscription_id: str) -> None:
        """Forward a replica's outputs until it is idle or unreachable, then report its remaining requests as lost."""
        decoder = msgspec.msgpack.Decoder(ReplicaStepReport)
        with contextlib.suppress(*RAY_ERRORS):
            while replica := REGISTRY.replicas.get(replica_id):
                if not REGISTRY.list_requests(replica_id) and not replica.stats.kv_used:
                    break
                async with self._stream_handle.choose_replica(replica_id) as selection:
                    if selection.replica_id != replica_id:
                        break
                    stream = self._stream_handle.dispatch(selection, subscription_id)
                async for data in stream:
                    report = decoder.decode(data)
                    self._unreported_restart_count += report.restart_count - replica.restart_count
                    replica.stats, replica.restart_count = report.step.stats, report.restart_count
                    self._forward_step(report.step)
        del self._subscription_ids[replica_id]
        for routed in REGISTRY.list_requests(replica_id):
            self._report_lost_request(routed)

    def _forward_step(self, step: StepOutputs) -> None:
        for output in step.outputs:
            if output.finish_reason and REGISTRY.requests.pop(output.id, None):
                del self._request_tasks[output.id]  # not cancelled, because its call is about to return
        self._channel.send(StepOutputs(step.outputs, REGISTRY.aggregate_stats()))

    def _report_lost_request(self, routed: RoutedRequest) -> None:
        if routed.id in REGISTRY.requests:
            self._cancel_request(routed.id)
            self._channel.send(RequestLost(routed.id))

    def _cancel_request(self, request_id: int) -> None:
        if REGISTRY.requests.pop(request_id, None):
            self._request_tasks.pop(request_id).cancel()
