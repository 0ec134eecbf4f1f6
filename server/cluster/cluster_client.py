"""An `EngineClient` for a cluster of replicas. Its child process is the driver, which acts as a single engine."""

import logging
import os
from collections.abc import Callable
from importlib.util import find_spec

from msgspec.structs import replace

from ..errors import StartupError
from ..ipc.channel import ChildProcess
from ..ipc.cluster_messages import (
    RAY_MISSING_MESSAGE,
    ClusterStatus,
    DeployRequest,
    FromDriverMessage,
    LogMessage,
    ReplicaConfig,
    RequestLost,
)
from ..ipc.engine_messages import EngineConfig, EngineInfo
from ..models.snapshot import FileSnapshot
from ..serving.process_supervisor import ProcessSupervisor
from ..settings import Settings

log = logging.getLogger("tokenweir")

MIN_DRIVER_TIMEOUT_SECONDS = 30  # each replica has a watchdog for its engine, so this one covers only the driver


def validate_cluster_flags(settings: Settings) -> None:
    if not settings.replicas and (settings.ray_address or settings.replica_gpus is not None):
        raise StartupError("--ray-address and --replica-gpus need --replicas.")
    if settings.replicas and not find_spec("ray"):
        raise StartupError(RAY_MISSING_MESSAGE)
    if "://" in (settings.ray_address or ""):
        raise StartupError("--ray-address takes the head node's HOST:PORT, or auto. Run tokenweir on a cluster's node.")
    if settings.replica_gpus == 0 and settings.gpu_layers:
        raise StartupError("--gpu-layers needs --replica-gpus above 0.")
    if (gpus := settings.replica_gpus) and gpus > 1 and not gpus.is_integer():
        raise StartupError("--replica-gpus must be a whole number, or less than 1.")


def make_local_path_absolute(spec: str) -> str:
    """Make `spec` absolute if it is a local path: a replica has its own working directory and home directory."""
    path = os.path.expanduser(spec)
    return os.path.abspath(path) if os.path.exists(path) else spec


def build_deploy_request(config: EngineConfig, settings: Settings, model_digest: str) -> DeployRequest:
    assert settings.replicas
    min_replicas, max_replicas = settings.replicas
    replica_config = ReplicaConfig(
        model=make_local_path_absolute(settings.path),
        dtype=settings.dtype,
        embedding_model=settings.embedding_model and make_local_path_absolute(settings.embedding_model),
        engine_config=replace(config, engines_per_host=1 if settings.ray_address else max_replicas),
        engine_timeout=settings.engine_timeout,
        mmproj=settings.mmproj and make_local_path_absolute(settings.mmproj),
        model_digest=model_digest,
    )
    gpus_per_replica = float(bool(settings.gpu_layers)) if settings.replica_gpus is None else settings.replica_gpus
    return DeployRequest(replica_config, min_replicas, max_replicas, gpus_per_replica, settings.ray_address)


class ClusterClient(ProcessSupervisor):
    """Supervises the driver. `on_resize` receives the number of requests that the replicas can run concurrently."""

    def __init__(
        self,
        config: EngineConfig,
        settings: Settings,
        on_resize: Callable[[int], None],
        files: FileSnapshot,
        model_digest: str,
    ) -> None:
        super().__init__(max(settings.engine_timeout, MIN_DRIVER_TIMEOUT_SECONDS), files)
        self._deploy_request = build_deploy_request(config, settings, model_digest)
        self._sequences_per_replica = config.max_sequences
        self._on_resize = on_resize

    async def spawn_process(self) -> ChildProcess[FromDriverMessage]:
        child = await ChildProcess[FromDriverMessage].spawn("driver_worker", FromDriverMessage)
        child.send(self._deploy_request)
        return child

    def handle_message(self, message: object) -> None:
        match message:
            case EngineInfo():
                self.info = message
            case ClusterStatus():
                self._apply_status(message)
            case RequestLost():
                self.requests.retry_attempt(message.id)
            case LogMessage():
                log.info("%s", message.text)

    def handle_crash(self) -> None:
        """Do nothing: the driver runs no kernels, and each replica has its own kernel fallback."""

    def _apply_status(self, status: ClusterStatus) -> None:
        if status.replica_count != self.replica_count:
            log.info("Replicas running: %d.", status.replica_count)
        self.replica_count, self.info = status.replica_count, status.engine_info
        self.restart_count += status.restart_count
        if status.replica_count:
            self.status, self.status_reason = "ok", ""
        else:
            self.status, self.status_reason = "restarting", "No replica is running."
        self._on_resize(self._sequences_per_replica * max(status.replica_count, 1))
