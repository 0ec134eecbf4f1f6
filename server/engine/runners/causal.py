"""The runner of causal models. Each step of continuous batching is three calls: schedule, execute and update."""

import time
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...backend.batch import ScheduledChunk
from ...backend.llama import LlamaContext
from ...backend.llama_vocab import get_suppressed_tokens
from ...ipc.engine_messages import EngineGenerateRequest, EngineOutput, EngineStats
from .. import sampler
from ..prefill_budget import PrefillBudget
from ..prefix_cache import PrefixCache
from ..request_state import RequestState
from ..sampler import FloatArray
from ..scheduler import Scheduler, SchedulerOutput
from ..spec_decode.ngram import NgramProposer
from ..spec_decode.proposer import MAX_DRAFT_TOKENS, Proposer
from ..spec_decode.speculation_policy import SpeculationPolicy
from ..structured_output import GrammarCompiler
from .media_prefill import MediaPrefiller

if TYPE_CHECKING:
    from .media_encoder import MediaEncoder

WARM_UP_TOKENS = 16
GRAMMAR_POLL_SECONDS = 0.005  # so that an engine that only waits for a grammar does not spin


class ScheduledStep(NamedTuple):
    chunks: SchedulerOutput[RequestState]  # with their draft tokens
    token_count: int  # without draft tokens
    decode_count: int  # of chunks with one token before any draft
    draft_count: int
    start_time: float  # before the drafts were proposed


class ModelOutput(NamedTuple):
    chunks: SchedulerOutput[RequestState]  # in the order of their logit rows
    logits: FloatArray
    sampled_tokens: list[int]  # one for each row, as `sample_rows` returns them


class CausalRunner:
    def __init__(
        self, context: LlamaContext, encoder: "MediaEncoder | None" = None, proposer: Proposer | None = None
    ) -> None:
        model, capacity = context.model, context.kv_cache_tokens
        self.context_length = min(capacity, model.trained_context_length or capacity)
        self.has_urgent_outputs = False  # a request got its first token or finished since `take_outputs`
        self._context = context
        self._cache = PrefixCache(context)
        self._scheduler: Scheduler[RequestState] = Scheduler(
            self._cache, context.max_batch_tokens, context.max_logit_rows, context.query_block
        )
        self._media_prefiller = MediaPrefiller(context, self._scheduler, encoder) if encoder else None
        self._modalities = encoder.modalities if encoder else []
        self._proposer = proposer or NgramProposer()
        self.speculation_policy = SpeculationPolicy()
        self._end_tokens = model.end_tokens
        self._suppressed_tokens = get_suppressed_tokens(model.vocabulary)
        self.grammar_compiler = GrammarCompiler(model.vocabulary, self._end_tokens)
        self._requests: dict[int, RequestState] = {}  # the unfinished ones, by id
        self._updated_requests: dict[int, RequestState] = {}  # those with output to send
        self._draft_count = self._accepted_draft_count = 0

        sampler.warm_up()
        self.prefill_budget = PrefillBudget(self._measure_prefill_throughput(), context.query_block)

    def _measure_prefill_throughput(self) -> float:
        start_time = time.perf_counter()
        self._context.decode([ScheduledChunk(0, 0, [0] * WARM_UP_TOKENS, 1)])
        self._context.get_logits(1)  # waits for a GPU to finish
        seconds = time.perf_counter() - start_time
        self._context.truncate_sequence(0, 0)
        return WARM_UP_TOKENS / seconds

    @property
    def has_requests(self) -> bool:
        return bool(self._requests)

    @property
    def stats(self) -> EngineStats:
        live_cell_count = self._cache.live_cell_count
        idle_cell_count = self._cache.used_cell_count - live_cell_count
        return EngineStats(live_cell_count, idle_cell_count, self._draft_count, self._accepted_draft_count)

    def submit(self, request: EngineGenerateRequest) -> None:
        """Queue `request`. Raises ValueError if the model cannot run it."""
        token_ids = [*request.prompt_tokens, *request.output_tokens, *sampler.share_logit_bias(request)]
        if not request.prompt_tokens or len(request.prompt_tokens) + len(request.output_tokens) > self.context_length:
            raise ValueError(f"The prompt must contain 1 to {self.context_length} tokens.")
        self._context.model.validate_token_ids(token_ids)
        for item in request.media:
            if item.media.modality not in self._modalities:
                raise ValueError(f"The model does not support {item.media.modality} input.")
        state = RequestState(request, self.context_length, self._end_tokens, self._suppressed_tokens)
        self._requests[request.id] = state
        if request.grammar:
            self.grammar_compiler.submit(request.id, request.grammar, request.output_tokens)
        else:
            self._scheduler.add(state)

    def cancel(self, request_id: int) -> None:
        self._updated_requests.pop(request_id, None)
        if state := self._requests.get(request_id):
            self.grammar_compiler.cancel(request_id)
            self._remove_request(state)

    def take_outputs(self) -> list[EngineOutput]:
        states, self._updated_requests = self._updated_requests.values(), {}
        self.has_urgent_outputs = False
        return [state.take_output() for state in states]

    def step(self) -> None:
        if self.grammar_compiler.has_pending:
            self._add_compiled_requests()
        if self._media_prefiller:
            self._prefill_media(self._media_prefiller)
        if scheduled := self.schedule():
            model_output = self.execute(scheduled)
            self.update(scheduled, model_output)

    def schedule(self) -> ScheduledStep | None:
        """Choose the step's decodes, prefill chunks and draft tokens. Returns None if no token can run."""
        chunks = self._scheduler.schedule(self.prefill_budget.mixed_tokens, self.prefill_budget.prefill_only_tokens)
        if not chunks:
            return None
        token_count = decode_count = 0
        for state, chunk in chunks.items():
            state.record_start()
            token_count += len(chunk.tokens)
            decode_count += len(chunk.tokens) == 1
        start_time = time.perf_counter()
        return ScheduledStep(chunks, token_count, decode_count, self._schedule_drafts(chunks), start_time)

    def execute(self, scheduled: ScheduledStep) -> ModelOutput:
        """Run the model on the scheduled chunks, and sample all their rows in one call."""
        chunks, logits = self._run_model(scheduled.chunks)
        sample_requests, row = [], 0
        for state, chunk in chunks.items():
            if sample_request := state.build_sample_request(chunk, row):
                sample_requests.append(sample_request)
            row += chunk.logit_rows
        return ModelOutput(chunks, logits, sampler.sample_rows(logits, sample_requests))

    def update(self, scheduled: ScheduledStep, model_output: ModelOutput) -> None:
        """Append the sampled tokens, roll back rejected drafts, remove finished requests, and record the step time."""
        chunks, logits, sampled_tokens = model_output
        row, accepted_count = 0, scheduled.draft_count
        for state, chunk in chunks.items():
            self._updated_requests[state.request_id] = state
            self.has_urgent_outputs |= not state.is_decoding
            rejected_count = state.apply_samples(chunk, logits, sampled_tokens, row)
            self._scheduler.commit_chunk(state, chunk, rejected_count)
            if state.output.finish_reason:
                self._finish_request(state)
            row += chunk.logit_rows
            accepted_count -= rejected_count
        self._draft_count += scheduled.draft_count
        self._accepted_draft_count += accepted_count

        seconds = time.perf_counter() - scheduled.start_time
        if scheduled.token_count == scheduled.decode_count:
            self.speculation_policy.record_step(scheduled.decode_count, scheduled.draft_count, seconds)
        else:
            self.prefill_budget.record_step(scheduled.token_count, scheduled.decode_count, seconds)

    def _schedule_drafts(self, chunks: SchedulerOutput[RequestState]) -> int:
        """Add the draft tokens of speculative decoding to `chunks`, and return their count."""
        states = [state for state, chunk in chunks.items() if state.is_decoding and chunk.logit_rows]
        max_lengths = [min(MAX_DRAFT_TOKENS, state.max_length - len(state.tokens) - 1) for state in states]
        if not (proposals := self._proposer.propose(states, max_lengths)):
            return 0
        drafts = self.speculation_policy.select_drafts(proposals, len(chunks), self._scheduler.get_draft_budget(chunks))
        if drafts:
            self._scheduler.add_drafts(chunks, drafts)
        return sum(map(len, drafts.values()))

    def _run_model(self, chunks: SchedulerOutput[RequestState]) -> tuple[SchedulerOutput[RequestState], FloatArray]:
        """Return `chunks` in the order in which they ran, and their logits."""
        batches = self._scheduler.split_batches(chunks)
        if len(batches) == 1:
            return chunks, self._run_batch(chunks)
        # llama.cpp overwrites its logits in each batch.
        row_count = sum(chunk.logit_rows for chunk in chunks.values())
        logits, row = np.empty((row_count, self._context.model.vocabulary_size), np.float32), 0
        for batch in batches:
            if len(batch_logits := self._run_batch(batch)):
                logits[row : row + len(batch_logits)] = batch_logits
                row += len(batch_logits)
        return {state: chunk for batch in batches for state, chunk in batch.items()}, logits

    def _run_batch(self, batch: SchedulerOutput[RequestState]) -> FloatArray:
        self._context.decode(list(batch.values()))
        return self._context.get_logits(sum(chunk.logit_rows for chunk in batch.values()))

    def _add_compiled_requests(self) -> None:
        """Pass the requests whose grammars have compiled to the scheduler."""
        is_idle = not (self._scheduler.running or self._scheduler.waiting)
        for request_id, matcher in self.grammar_compiler.take_finished(GRAMMAR_POLL_SECONDS if is_idle else 0):
            state = self._requests[request_id]
            if matcher is None:
                message = "The schema cannot be enforced with this model's vocabulary."
                state.set_error(message, state.request.grammar_param)
            else:
                state.set_matcher(matcher)
            if state.output.finish_reason:
                self._finish_request(state)
            else:
                self._scheduler.add(state)

    def _prefill_media(self, prefiller: MediaPrefiller) -> None:
        if state := prefiller.step(self.prefill_budget):
            self._updated_requests[state.request_id] = state
            if state.output.finish_reason:
                self._finish_request(state)

    def _finish_request(self, state: RequestState) -> None:
        state.record_start()  # for a request that ends without a step
        self._updated_requests[state.request_id] = state
        self.has_urgent_outputs = True
        self._remove_request(state)

    def _remove_request(self, state: RequestState) -> None:
        del self._requests[state.request_id]
        self._scheduler.remove(state)
        self._proposer.release(state)
        if self._media_prefiller and state.media_spans:
            self._media_prefiller.assign_encoder()
