"""Turns the engine's outputs for one choice into generation events."""

import codecs
from collections.abc import Callable, Sequence

from ..ipc.engine_messages import MASKED_TOKEN, CanvasState, EngineOutput
from ..ipc.tokenizer_messages import OutputFormat, TokenizerInfo
from ..output.output_parser import OutputDelta
from ..output.output_processor import OutputProcessor
from .events import ChoiceDelta, ChoiceFinish, FinishReason, ScoredToken
from .params import GenerationParams

ChoiceEventCallback = Callable[[ChoiceDelta | ChoiceFinish], None]


def get_token_bytes(info: TokenizerInfo, token: int) -> bytes:
    return info.pieces[token] if token < len(info.pieces) else b""  # the output matrix may have padding rows


class ChoiceDecoder:
    def __init__(
        self,
        choice_index: int,
        info: TokenizerInfo,
        output_format: OutputFormat | None,
        params: GenerationParams,
        emit_event: ChoiceEventCallback,
    ) -> None:
        self.processor = OutputProcessor(
            info, output_format, params.stop, params.skip_special_tokens, min_tokens=params.min_tokens
        )
        self.finish_reason: FinishReason | None = None
        self._reasoning_budget = params.reasoning_budget
        self.exceeded_reasoning_budget = False  # by the last token that `process_tokens` counted
        self._choice_index, self._info, self._emit_event = choice_index, info, emit_event
        self._buffered_tokens: list[ScoredToken] = []  # those whose text has not been emitted yet

    def process_tokens(self, output: EngineOutput) -> int:
        """Return how many of the new tokens count: those after a stop string or the reasoning budget do not."""
        processor, token_count, budget = self.processor, 0, self._reasoning_budget
        for token in output.new_tokens:
            deltas = processor.process_token(token)
            if output.logprobs:
                self._buffered_tokens.append((token, output.logprobs[token_count]))
            token_count += 1
            if deltas:
                self._emit_deltas(deltas)
            if budget is not None and processor.reasoning_tokens >= budget and deltas and processor.in_reasoning:
                self.exceeded_reasoning_budget = deltas[-1].kind == "reasoning" and self._ends_character(token)
            if processor.stopped or self.exceeded_reasoning_budget:
                break
        return token_count

    def close_reasoning(self, end_tokens: list[int]) -> None:
        """Process tokens that the server, not the model, puts into the output. They have no log-probabilities."""
        self.exceeded_reasoning_budget = False
        for token in end_tokens:
            self._emit_deltas(self.processor.process_token(token))

    def emit_finish(self, reached_limit: bool, end_token: ScoredToken | None = None) -> None:
        processor = self.processor
        self._emit_deltas(processor.flush())
        if reached_limit and not processor.stopped:
            self.finish_reason = "length"
        else:
            self.finish_reason = "tool_calls" if processor.has_complete_calls else "stop"
        end_token = None if processor.stopped else end_token
        self._emit_event(ChoiceFinish(self._choice_index, self.finish_reason, processor.stop_string, end_token))

    def _ends_character(self, token: int) -> bool:
        return not get_token_bytes(self._info, token).decode(errors="replace").endswith("\N{REPLACEMENT CHARACTER}")

    def _emit_deltas(self, deltas: list[OutputDelta]) -> None:
        scored_tokens = self._take_scored_tokens() if self._buffered_tokens else ()
        if deltas or scored_tokens:
            self._emit_event(ChoiceDelta(self._choice_index, deltas, scored_tokens))

    def _take_scored_tokens(self) -> Sequence[ScoredToken]:
        """Keep buffering the tokens that lie wholly inside a possible stop string, which no field may show."""
        tokens, end, byte_count = self._buffered_tokens, len(self._buffered_tokens), self.processor.buffered_byte_count
        while byte_count and end and (size := len(get_token_bytes(self._info, tokens[end - 1][0]))) <= byte_count:
            end, byte_count = end - 1, byte_count - size
        self._buffered_tokens = tokens[end:]
        return tokens[:end]


def decode_canvas(info: TokenizerInfo, canvas: CanvasState) -> list[str | None]:
    """Return each position's text. A character that spans tokens shows in the last of them, once all are unmasked."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    pieces: list[str | None] = []
    for token in canvas.tokens[: canvas.end_index]:
        if token == MASKED_TOKEN:
            decoder.reset()
            pieces.append(None)
        else:
            pieces.append("" if token in info.control_token_ids else decoder.decode(get_token_bytes(info, token)))
    return pieces
