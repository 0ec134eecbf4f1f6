"""The state of one generation request in the engine: it accepts sampled tokens and collects the request's output."""

import time
from itertools import takewhile
from typing import TYPE_CHECKING

from ..backend.batch import ScheduledChunk
from ..ipc.engine_messages import EngineGenerateRequest, EngineOutput, TokenLogprob
from .prefix_cache import MediaToken
from .sampler import FloatArray, Sampler, SampleRequest, compute_logprob
from .sequence import Sequence

if TYPE_CHECKING:
    from llguidance import LLMatcher


class RequestState(Sequence):
    """The only object that holds a request's state in this process. The scheduler sees it as a Sequence."""

    def __init__(
        self,
        request: EngineGenerateRequest,
        context_length: int,
        end_tokens: frozenset[int],
        suppressed_tokens: frozenset[int],
    ) -> None:
        self._arrival_time = time.monotonic()
        self._queue_seconds: float | None = None
        params, prompt_length = request.sampling_params, len(request.prompt_tokens)
        self._sampler = Sampler(params, suppressed_tokens, prompt_length, end_tokens)
        needs_prompt_logprobs = request.prompt_logprobs and not request.output_tokens and prompt_length > 1
        super().__init__(
            request.id,
            request.prompt_tokens + request.output_tokens,
            request.cache_salt,
            prompt_logprob_position=0 if needs_prompt_logprobs else None,
            is_decoding=bool(request.output_tokens),
            is_greedy=self._sampler.is_greedy,
            group_id=request.group_id,
            is_short=request.is_short,
            boundaries=(*request.message_boundaries, prompt_length),
        )
        self.request = request
        self._prompt_length = prompt_length
        self.max_length = min(prompt_length + request.max_tokens, context_length)  # of `tokens`
        # For each (start, token count): the media item, and the index of the media chunk in that item.
        self.media_by_span = {span: (item, index) for item in request.media for index, span in enumerate(item.spans)}
        if request.media:
            self._insert_media_tokens()
        ignore_eos = params.ignore_eos and not request.grammar
        self._min_tokens = context_length if ignore_eos else min(params.min_tokens, context_length)
        self._end_tokens, self._suppressed_tokens = end_tokens, suppressed_tokens
        self._matcher: LLMatcher | None = None
        self._sent_length = len(self.tokens)
        self.output = EngineOutput(request.id)  # what has not yet been sent to the API server

    def _insert_media_tokens(self) -> None:
        """Replace each placeholder with a MediaToken, so that the prefix cache distinguishes different media."""
        tokens, end = self.tokens, 0
        for (start, count), (item, chunk_index) in self.media_by_span.items():
            media = item.media
            if not 0 < len(media.data) == media.width * media.height * (4 if media.modality == "audio" else 3):
                raise ValueError(f"The {media.modality}'s data does not match its size.")
            if not end <= start < start + count < self._prompt_length:
                raise ValueError("The prompt's media must be in order, and text must follow them.")
            end, chunk_key = start + count, (media.digest, chunk_index)
            tokens[start:end] = [MediaToken(tokens[start + index], chunk_key, index, count) for index in range(count)]
        self.media_spans = tuple(range(start, start + count) for start, count in self.media_by_span)

    def skip_prompt_logprobs(self, end: int) -> None:
        """Report a logprob of 0 for the prompt tokens up to position `end`, since a media chunk gives no logits."""
        if (position := self.prompt_logprob_position) is not None and end > position:
            self.output.prompt_logprobs += [TokenLogprob(0.0, [])] * (end - position)
            self.prompt_logprob_position = end if end + 1 < self._prompt_length else None

    def set_matcher(self, matcher: "LLMatcher") -> None:
        """Constrain the output to the grammar of `matcher`."""
        self._matcher = matcher
        self._advance_grammar(matcher)

    def record_start(self) -> None:
        """End the request's queue time, unless an earlier call did."""
        if self._queue_seconds is None:
            self._queue_seconds = time.monotonic() - self._arrival_time

    def take_output(self) -> EngineOutput:
        """Return the output since the last call."""
        output, self.output = self.output, EngineOutput(self.request_id)
        output.queue_seconds = self._queue_seconds or 0.0
        if self.is_decoding or output.finish_reason:  # tokens that a grammar forces are sent after the prefill
            output.new_tokens, self._sent_length = self.tokens[self._sent_length :], len(self.tokens)
        prompt_length = self._prompt_length
        output.prefilled_token_count = (
            prompt_length if output.finish_reason else min(self.computed_count, prompt_length)
        )
        output.cached_token_count = min(self.cached_token_count or 0, prompt_length)
        return output

    def build_sample_request(self, chunk: ScheduledChunk, row: int) -> SampleRequest | None:
        """Return the request for the rows of `chunk`, which start at `row`, or None if they predict no new token."""
        length = len(self.tokens)
        if chunk.start + len(chunk.tokens) < length or length >= self.max_length:
            return None
        draft = chunk.tokens[length - chunk.start :]
        row += chunk.logit_rows - 1 - len(draft)
        if self._matcher:  # `_accept_token` samples its draft rows
            return SampleRequest(self._sampler, row, self.tokens, (), self._matcher.compute_bitmask(), self._min_tokens)
        return SampleRequest(self._sampler, row, self.tokens, draft, b"", self._min_tokens)

    def apply_samples(self, chunk: ScheduledChunk, logits: FloatArray, sampled: list[int], row: int) -> int:
        """Apply the rows of `chunk`, from `row` on in `logits` and `sampled`. Returns the count of rejected drafts."""
        tokens, end, draft_start = self.tokens, chunk.start + len(chunk.tokens), len(self.tokens)
        for position in range(end - chunk.logit_rows + 1, end + 1):  # the position that this row predicts
            if position < self._prompt_length:
                logprob = compute_logprob(logits[row], tokens[position], self.request.top_logprob_count or 0)
                self.output.prompt_logprobs.append(logprob)
                self.prompt_logprob_position = position if position + 1 < self._prompt_length else None
            elif position == len(tokens):  # otherwise the grammar forced the token there
                self.is_decoding = True
                self._accept_token(logits[row], sampled[row], position > draft_start)
            if position < end and (position >= len(tokens) or tokens[position] != chunk.tokens[position - chunk.start]):
                return end - position
            row += 1
        return 0

    def _accept_token(self, logits: FloatArray, token: int, is_draft_row: bool) -> None:
        output = self.output
        if output.finish_reason or len(self.tokens) >= self.max_length:
            output.finish_reason = output.finish_reason or "length"
            return
        matcher, top_logprob_count = self._matcher, self.request.top_logprob_count
        # A draft row's bitmask is computed only after the tokens before it are accepted: a bitmask costs more than
        # sampling, and a matcher cannot always roll back a rejected token or recover from a limit that it exceeded.
        if matcher and is_draft_row:
            token = self._sampler.sample(logits, self.tokens, matcher.compute_bitmask(), self._min_tokens)
        if matcher and token < 0 and self._min_tokens:  # a grammar that allows only an end token overrides min_tokens
            token = self._sampler.sample(logits, self.tokens, matcher.compute_bitmask())
        if matcher and matcher.is_error():
            self._advance_grammar(matcher)
        elif token < 0:
            self.set_error("The model gave every allowed token a probability of zero.")
        elif token in self._end_tokens:
            output.finish_reason = "stop"
            if top_logprob_count is not None:
                output.end_token = token, compute_logprob(logits, token, top_logprob_count)
        else:
            if top_logprob_count is not None:
                output.logprobs.append(compute_logprob(logits, token, top_logprob_count))
            self._append_token(token)
            if matcher:
                matcher.consume_token(token)
                self._advance_grammar(matcher)

    def _append_token(self, token: int) -> None:
        self.tokens.append(token)
        if len(self.tokens) >= self.max_length:
            self.output.finish_reason = "length"

    def _advance_grammar(self, matcher: "LLMatcher") -> None:
        """Append the tokens that the grammar forces (jump-forward decoding), and finish if it has ended or failed."""
        if self.request.top_logprob_count is None:  # a logprob needs a step for each token
            forced_tokens = matcher.compute_ff_tokens()[: max(0, self.max_length - len(self.tokens))]
            for token in takewhile(lambda token: token not in self._suppressed_tokens, forced_tokens):
                matcher.consume_token(token)
                self._append_token(token)
        if matcher.is_error():
            cause = matcher.get_error().splitlines()[0][:200]
            self.set_error(f"The schema cannot be enforced: {cause}", self.request.grammar_param)
        elif matcher.is_stopped():
            self.output.finish_reason = "stop"

    def set_error(self, message: str, param: str | None = None) -> None:
        """Finish the request with an error. `param` is the request field that caused it."""
        self.output.finish_reason, self.output.error, self.output.error_param = "error", message, param
