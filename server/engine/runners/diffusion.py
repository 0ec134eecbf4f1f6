"""The runner of masked diffusion models. With no KV cache, each step computes whole prompts and canvases."""

from ...backend.batch import ScheduledChunk
from ...backend.llama import LlamaContext
from ...backend.llama_vocab import get_suppressed_tokens
from ...ipc.engine_messages import MASKED_TOKEN, EngineGenerateRequest, EngineStats
from .. import sampler
from ..fair_queue import FairQueue
from ..sampler import FloatArray
from .base import BaseRunner
from .diffusion_canvas import DiffusionState

TOKEN_BUDGET = 512  # a larger batch is no faster, and its attention mask grows quadratically


def split_at_logit_rows(seq_id: int, tokens: list[int], positions: list[int]) -> list[ScheduledChunk]:
    """Split `tokens` after each of `positions`, since a chunk gets logits only at its end."""
    chunks, start = [], 0
    for position in positions:
        chunks.append(ScheduledChunk(seq_id, start, tokens[start : position + 1], 1))
        start = position + 1
    return [*chunks, ScheduledChunk(seq_id, start, tokens[start:], 0)]


class DiffusionRunner(BaseRunner):
    stats = EngineStats()

    def __init__(self, context: LlamaContext) -> None:
        super().__init__()
        self._context, self.context_length = context, context.kv_cache_tokens
        self._end_tokens = context.model.end_tokens
        self._suppressed_tokens = get_suppressed_tokens(context.model.vocabulary)
        self._queue: FairQueue[DiffusionState] = FairQueue()
        sampler.warm_up()

    @property
    def has_requests(self) -> bool:
        return bool(self._queue)

    def submit(self, request: EngineGenerateRequest) -> None:
        model, max_canvas_length = self._context.model, self.context_length - len(request.prompt_tokens)
        if not request.denoising_params or request.grammar or request.top_logprob_count is not None:
            raise ValueError("A diffusion model needs denoising_params, and supports neither a grammar nor logprobs.")
        if not request.prompt_tokens or max_canvas_length < 0:
            raise ValueError(f"The prompt must contain 1 to {self.context_length} tokens.")
        if min(request.max_tokens, max_canvas_length) > self._context.max_logit_rows:
            raise ValueError(f"The canvas must contain at most {self._context.max_logit_rows} tokens.")
        unmasked_tokens = [token for token in request.canvas.tokens if token != MASKED_TOKEN] if request.canvas else []
        model.validate_token_ids([*request.prompt_tokens, *unmasked_tokens, *sampler.share_logit_bias(request)])
        state = DiffusionState(
            request,
            request.denoising_params,
            max_canvas_length,
            model.mask_token,
            self._end_tokens,
            self._suppressed_tokens,
        )
        if state.candidates:
            self._queue.push(request.id, request.group_id, state)
        else:
            self._outputs.append(state.take_output())

    def cancel(self, request_id: int) -> None:
        self._queue.discard(request_id)

    def step(self) -> None:
        states, chunks = self.schedule()
        logits = self.execute(chunks)
        self.update(states, logits)

    def schedule(self) -> tuple[list[DiffusionState], list[ScheduledChunk]]:
        """Dequeue the requests of one batch, and return them with their chunks."""
        states: list[DiffusionState] = []
        chunks, token_count = [], 0
        while self._queue:
            state = self._queue.peek()
            prompt_length = len(state.request.prompt_tokens)
            token_count += prompt_length + len(state.tokens)
            if states and (token_count > TOKEN_BUDGET or len(states) == self._context.max_sequences):
                break
            offset = prompt_length - self._context.model.shifts_logits
            positions = [offset + index for index in state.candidates]
            chunks += split_at_logit_rows(len(states), state.build_model_input(), positions)
            states.append(self._queue.pop())
        return states, chunks

    def execute(self, chunks: list[ScheduledChunk]) -> FloatArray:
        self._context.decode(chunks)
        return self._context.get_logits(sum(chunk.logit_rows for chunk in chunks))

    def update(self, states: list[DiffusionState], logits: FloatArray) -> None:
        """Apply one denoising step to each of `states`, and queue the unfinished ones again."""
        end_row = 0
        for state in states:
            start_row, end_row = end_row, end_row + len(state.candidates)
            self._outputs.append(output := state.unmask_tokens(logits[start_row:end_row]))
            if not output.finish_reason:
                self._queue.push(output.id, state.request.group_id, state)
