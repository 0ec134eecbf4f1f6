"""Prefills media chunks. Their embeddings run in batches of their own, since a llama.cpp batch cannot mix in tokens."""

from typing import TYPE_CHECKING

from ...backend.llama import LlamaContext
from ..prefill_budget import PrefillBudget
from ..request_state import RequestState
from ..scheduler import Scheduler

if TYPE_CHECKING:
    from .media_encoder import MediaEncoder


class MediaPrefiller:
    def __init__(self, context: LlamaContext, scheduler: Scheduler[RequestState], encoder: "MediaEncoder") -> None:
        self._context, self._scheduler, self._encoder = context, scheduler, encoder
        self._encoder_owner: RequestState | None = None

    def assign_encoder(self) -> RequestState | None:
        """Give the encoder to the oldest running request with a pending media chunk, and return that request.

        A change of owner stops the encoder and frees its media item.
        """
        owner = next((state for state in self._scheduler.running if state.media_spans and state.next_media_span), None)
        if owner is not self._encoder_owner:
            self._encoder_owner = owner
            self._encoder.release()
        return owner

    def step(self, budget: PrefillBudget) -> RequestState | None:
        """Request the next media chunk from the encoder and, once it is encoded, prefill it within `budget`.

        Returns the request if it has progress or an error to report. The engine timeout counts encoding as progress.
        """
        if not (state := self.assign_encoder()):
            return None
        span, context = state.next_media_span, self._context
        assert span
        state.record_start()  # encoding is the request's own computation
        try:
            encoded = self._encoder.request_chunk(*state.media_by_span[span.start, len(span)])
        except ValueError as error:
            state.set_error(str(error))
            return state
        if not encoded:
            return state if self._encoder.is_encoding else None
        if state.pending_text_count:
            return None

        media_chunk, embeddings = encoded
        start, end = state.computed_count - span.start, media_chunk.token_count
        if media_chunk.is_causal:
            has_decodes = any(other.is_decoding for other in self._scheduler.running)
            token_budget = budget.mixed_tokens if has_decodes else budget.prefill_only_tokens
            end = min(end, start + min(token_budget, context.max_batch_tokens))
        if not (chunk := self._scheduler.schedule_media(state, end - start)):
            return None
        positions = media_chunk.build_positions(context.get_position(chunk.seq_id, span.start))
        context.decode_embeddings(chunk.seq_id, embeddings[start:end], positions[:, start:end], media_chunk.is_causal)
        self._scheduler.commit_chunk(state, chunk)
        if end == media_chunk.token_count:
            context.add_position_delta(chunk.seq_id, span.stop, media_chunk.token_count - media_chunk.position_count)
        state.skip_prompt_logprobs(state.computed_count)
        return state
