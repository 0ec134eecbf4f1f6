"""The runner of embedding models. Each step packs as many whole inputs as fit into one batch."""

import numpy as np

from ...backend.batch import ScheduledChunk
from ...backend.llama import LlamaContext
from ...ipc.engine_messages import EngineEmbedRequest, EngineOutput
from ..fair_queue import FairQueue
from .base import BaseRunner

TOKEN_BUDGET = 512  # a larger batch is no faster, and its attention mask grows quadratically


class PoolingRunner(BaseRunner):
    def __init__(self, context: LlamaContext) -> None:
        super().__init__()
        self._context = context
        self.max_input_tokens = context.kv_cache_tokens
        self.embedding_dimensions = context.embedding_dimensions
        self._waiting: FairQueue[EngineEmbedRequest] = FairQueue()

    @property
    def has_requests(self) -> bool:
        return bool(self._waiting)

    def submit(self, request: EngineEmbedRequest) -> None:
        if not 0 < len(request.prompt_tokens) <= self.max_input_tokens:
            raise ValueError(f"An input must contain 1 to {self.max_input_tokens} tokens.")
        self._context.model.validate_token_ids(request.prompt_tokens)
        self._waiting.push(request.id, request.group_id, request)

    def cancel(self, request_id: int) -> None:
        self._waiting.discard(request_id)

    def step(self) -> None:
        chunks = self.schedule()
        self.execute(chunks)
        self.update(chunks)

    def schedule(self) -> dict[int, ScheduledChunk]:
        """Dequeue the inputs of one batch, and return them by request id."""
        chunks: dict[int, ScheduledChunk] = {}
        token_count, token_budget = 0, min(TOKEN_BUDGET, self.max_input_tokens)
        while self._waiting:
            tokens = self._waiting.peek().prompt_tokens
            token_count += len(tokens)
            if chunks and (token_count > token_budget or len(chunks) == self._context.max_sequences):
                break
            chunks[self._waiting.pop().id] = ScheduledChunk(len(chunks), 0, tokens, len(tokens))
        return chunks

    def execute(self, chunks: dict[int, ScheduledChunk]) -> None:
        self._context.decode(list(chunks.values()))

    def update(self, chunks: dict[int, ScheduledChunk]) -> None:
        """Output each input's normalized embedding, and free its seq_id."""
        for request_id, chunk in chunks.items():
            embedding = self._context.get_embedding(chunk.seq_id)
            if np.isfinite(norm := np.linalg.norm(embedding)):
                output = EngineOutput(request_id, prefilled_token_count=len(chunk.tokens), finish_reason="stop")
                output.embedding = (embedding / (norm or np.float32(1))).tobytes()
            else:
                output = EngineOutput(request_id, finish_reason="error", error="The model's embedding is not finite.")
            self._outputs.append(output)
            self._context.truncate_sequence(chunk.seq_id, 0)
