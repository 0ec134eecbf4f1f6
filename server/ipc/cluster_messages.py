"""Messages between the API server, the driver and the replicas, in addition to the engine's messages."""

from msgspec import Struct

from .engine_messages import (
    CancelRequest,
    EngineConfig,
    EngineInfo,
    EngineMessage,
    EngineRequest,
    StartupFailure,
    StepOutputs,
)

RAY_MISSING_MESSAGE = "--replicas needs Ray Serve: pip install '.[ray]' in tokenweir's clone"


class ReplicaConfig(Struct):
    """A replica's configuration. The replica resolves the models itself and adds their files to `engine_config`."""

    model: str
    dtype: str | None
    embedding_model: str | None
    engine_config: EngineConfig
    engine_timeout: float
    mmproj: str | None = None
    model_digest: str = ""  # of the API server's GGUF files, which a replica's must equal


class DeployRequest(EngineMessage):
    """The API server's first message. The driver responds with EngineInfo once a replica runs, or StartupFailure."""

    replica_config: ReplicaConfig
    min_replicas: int
    max_replicas: int
    gpus_per_replica: float
    address: str | None  # None: start a local cluster


class ClusterStatus(EngineMessage):
    """Sent when the set of replicas changes, and each second as a heartbeat."""

    replica_count: int
    engine_info: EngineInfo  # the limits that every replica can meet, and the total KV capacity
    restart_count: int  # since the previous ClusterStatus


class RequestLost(EngineMessage):
    """The request's replica is unreachable. The API server resubmits it, and drops later outputs with this id."""

    id: int


class LogMessage(EngineMessage):
    """A line for the API server's log."""

    text: str


class ReplicaStepReport(Struct, array_like=True):
    """A replica's outputs for one API server, with its engine's cumulative restart count."""

    step: StepOutputs
    restart_count: int


ToDriverMessage = DeployRequest | EngineRequest | CancelRequest
FromDriverMessage = EngineInfo | StartupFailure | StepOutputs | ClusterStatus | RequestLost | LogMessage
