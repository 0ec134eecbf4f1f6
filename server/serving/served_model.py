"""One loaded model: its engine client, tokenizer pool, admission queue and defaults."""

from contextlib import AsyncExitStack
from dataclasses import dataclass, field

from ..errors import UnavailableError
from ..models.description import ModelDescription
from ..models.snapshot import FileSnapshot
from ..settings import Settings
from .admission import AdmissionQueue
from .engine_client import EngineClient
from .metrics import Metrics
from .output_budget import OutputBudget
from .response_store import ResponseStore
from .tokenizer_pool import TokenizerPool

SAMPLING_DEFAULTS = {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "min_p": 0.0, "repeat_penalty": 1.0}


@dataclass
class ServerState:
    """What outlives any one model."""

    settings: Settings
    metrics: Metrics = field(default_factory=Metrics)
    output_budget: OutputBudget = field(default_factory=OutputBudget)
    response_store: ResponseStore = field(default_factory=ResponseStore)
    media_bytes: int = 0  # decoded media that requests hold
    draining: bool = False


@dataclass
class ServedModel:
    server: ServerState
    name: str
    embedding_name: str | None  # None if neither this model nor --embedding-model makes embeddings
    descriptions: list[ModelDescription]  # of this model, and of --embedding-model
    engine: EngineClient
    tokenizer_pool: TokenizerPool
    queue: AdmissionQueue
    files: FileSnapshot
    exit_stack: AsyncExitStack  # closing it ends the model's processes
    output_count: int = 0  # engine outputs so far, which show that the model is making progress

    @property
    def sampling_defaults(self) -> dict[str, float]:
        return SAMPLING_DEFAULTS | self.tokenizer_pool.info.sampling_defaults

    @property
    def status(self) -> str:
        return "failed" if self.tokenizer_pool.unavailable_reason else self.engine.status

    def get_context_length(self, name: str) -> int:
        """Return the most tokens in one sequence of the generating model, or in one input of the embedding model."""
        return self.engine.info.max_embedding_tokens if name == self.embedding_name else self.engine.info.context_length

    def build_unavailable_error(self) -> UnavailableError:
        """Say why `status` is not "ok"."""
        if reason := self.tokenizer_pool.unavailable_reason:
            return UnavailableError(reason, code="tokenizer_unavailable")
        code = "engine_restarting" if self.status == "restarting" else "engine_failed"
        return UnavailableError(self.engine.status_reason, code=code)
