"""The output of one completion in the API server: token ids in, deltas out."""

from codecs import utf_8_decode
from collections.abc import Sequence

from ..ipc.output_format import OutputFormat
from ..ipc.tokenizer_messages import TokenizerInfo
from .format_table import join_markers
from .output_delta import OutputDelta
from .output_parser import OutputParser


class OutputProcessor:
    """Call `process_token` for each token until `stopped` is set or the tokens end, and then `flush`."""

    def __init__(
        self,
        info: TokenizerInfo,
        output_format: OutputFormat | None = None,
        stop: Sequence[str] = (),
        skip_special_tokens: bool = True,
        min_tokens: int = 0,
    ) -> None:
        self.stopped = False  # by a stop string, or by the end of the only tool call allowed
        self.reasoning_tokens = 0
        self._pieces = info.pieces
        self._hidden_token_ids = info.control_token_ids if skip_special_tokens else frozenset()
        self._stop_strings = stop
        self._tokens_before_stop_strings = min_tokens  # stop strings do not match in the first min_tokens tokens
        self._parser = OutputParser(output_format, stop)
        self._partial_character = b""
        self._format_markers = ""  # contains the text of each control token that the parser needs
        if output_format:
            call_format = output_format.tool_call_format if output_format.tool_names else None
            self._format_markers = join_markers(call_format, output_format.reasoning_format)

    @property
    def stop_string(self) -> str | None:
        """The stop string that matched."""
        return self._parser.stop_filter.matched_string if self._parser.stop_filter else None

    @property
    def in_reasoning(self) -> bool:
        return bool(self._parser.reasoning_parser and self._parser.reasoning_parser.in_reasoning)

    @property
    def has_complete_calls(self) -> bool:
        """Whether the output has at least one tool call, and none is truncated."""
        return bool(self._parser.tool_call_parser and self._parser.tool_call_parser.has_complete_calls)

    @property
    def buffered_byte_count(self) -> int:
        """The number of final bytes that are a stop string and what follows it, or may be the start of one."""
        buffered_text = self._parser.stop_filter.buffered_text if self._parser.stop_filter else ""
        return len(buffered_text.encode()) + len(self._partial_character) if buffered_text else 0

    def process_token(self, token: int) -> list[OutputDelta]:
        if self.stopped or token >= len(self._pieces):  # a model may have more logits than its tokenizer has tokens
            return []
        parser, data, is_hidden = self._parser, self._pieces[token], False
        if (
            token in self._hidden_token_ids
            and (token_text := data.decode(errors="replace")) not in self._format_markers
        ):
            is_hidden = any(token_text in stop_string for stop_string in self._stop_strings)
            if not is_hidden:
                data = b""
        if parser.stop_filter:
            parser.stop_filter.is_enabled = self._tokens_before_stop_strings <= 0
            self._tokens_before_stop_strings -= 1
        data = self._partial_character + data
        text, decoded_length = utf_8_decode(data, "replace", False)
        self._partial_character = data[decoded_length:]

        reasoning_parser = parser.reasoning_parser
        was_in_reasoning = reasoning_parser and reasoning_parser.in_reasoning
        deltas = parser.feed(text, False, is_hidden)
        if was_in_reasoning or (reasoning_parser and reasoning_parser.in_reasoning):
            self.reasoning_tokens += 1
        self.stopped = parser.is_stopped
        return deltas

    def flush(self) -> list[OutputDelta]:
        """Return the buffered text, in which a stop string may still match. An incomplete character is dropped."""
        deltas = self._parser.feed("", is_final=True)
        self.stopped = self._parser.is_stopped
        return deltas
