"""Separates a chat completion's reasoning from its answer, which is the content and the tool calls."""

import re
from typing import Literal

from ..ipc.output_format import OutputFormat
from .format_table import HARMONY, REASONING_FORMATS, TOOL_CALL_FORMATS
from .incremental_reader import IncrementalReader, Parsing
from .string_matcher import get_marker_matcher

# A "header" is the start of a Harmony tool call. It is part of the answer, but stop strings do not apply to it.
Segment = tuple[Literal["reasoning", "answer", "header"], str]

HARMONY_HEADER_STARTS = ("<|channel|>", "<|start|>", "to=")
HARMONY_HEADER_END = "<|message|>"
HARMONY_RECIPIENT = re.compile(r"to=functions\.([\w.:/\-]+)")


class ReasoningParser:
    def __init__(self, output_format: OutputFormat) -> None:
        self.in_reasoning = False
        self.is_finished = False  # all further text is answer text, and need not be fed
        self._output_format = output_format
        self._format = REASONING_FORMATS[output_format.reasoning_format]
        self._reader = IncrementalReader()
        self._segments: list[Segment] = []
        self._parsing = self._parse_output()

    def feed(self, text: str, is_final: bool) -> list[Segment]:
        self._reader.append_text(text, is_final)
        self._segments = []
        next(self._parsing, None)
        return self._segments

    def _parse_output(self) -> Parsing[None]:
        reader, reasoning_format, start_state = self._reader, self._format, self._output_format.start_state
        has_reasoning = start_state == "reasoning"
        if self._output_format.strip_leading_space:
            yield from reader.read_literal(" ")
        if start_state == "reasoning":
            yield from self._parse_reasoning()
            if reasoning_format is HARMONY:
                yield from self._parse_harmony_messages()
        elif start_state == "fresh":
            whitespace = yield from reader.read_whitespace()
            if reasoning_format is HARMONY and (yield from reader.peek_literal(*HARMONY_HEADER_STARTS)):
                yield from self._parse_harmony_messages()
            elif (yield from reader.read_literal(reasoning_format.opener)):
                has_reasoning = True
                yield from self._parse_reasoning()
            elif reasoning_format.allows_lone_closer and (yield from reader.read_literal(reasoning_format.closer)):
                yield from reader.read_whitespace()
            else:
                reader.unread_text(whitespace)
        if reasoning_format.content_closer and (has_reasoning or not reasoning_format.wraps_only_after_reasoning):
            yield from self._parse_wrapped_content()
        self._emit_answer(reader.read_buffered())
        self.is_finished = True

    def _parse_reasoning(self) -> Parsing[None]:
        output_format, reader = self._output_format, self._reader
        call_format = TOOL_CALL_FORMATS[output_format.tool_call_format]
        call_opener = call_format.opener if call_format.ends_reasoning and output_format.tool_names else ""
        matcher = get_marker_matcher(self._format.closer, *self._format.extra_closers, call_opener)
        self.in_reasoning = True
        if output_format.start_state == "fresh":
            yield from reader.read_whitespace()
        match = yield from reader.read_until(matcher, lambda text: self._segments.append(("reasoning", text)))
        self.in_reasoning = False
        if match and match.lstrip() == call_opener:
            reader.unread_text(call_opener)
        yield from reader.read_whitespace()

    def _parse_wrapped_content(self) -> Parsing[None]:
        """Pass on the rest of the output without the markers that surround its content."""
        reasoning_format = self._format
        has_opener = yield from self._reader.read_literal(reasoning_format.content_opener)
        if reasoning_format.wraps_only_after_reasoning and not has_opener:
            return
        closers = (reasoning_format.content_closer, reasoning_format.message_closer)
        while (yield from self._reader.read_until(get_marker_matcher(*closers, max_line_breaks=0), self._emit_answer)):
            pass

    def _parse_harmony_messages(self) -> Parsing[None]:
        """Parse the messages up to the header of the one on the final channel."""
        reader, message_end = self._reader, get_marker_matcher(HARMONY.closer)
        while (yield from reader.peek_character()):
            header_parts: list[str] = []
            yield from reader.read_until(get_marker_matcher(HARMONY_HEADER_END), header_parts.append)
            header = "".join(header_parts)
            recipient = HARMONY_RECIPIENT.search(header)
            if recipient and recipient[1] in self._output_format.tool_names:
                # A header has many spellings, and the tool-call parser gets the one in the format table.
                call_opener = TOOL_CALL_FORMATS["harmony"].opener
                self._segments.append(("header", f"{call_opener}{recipient[1]}{HARMONY_HEADER_END}"))
                yield from reader.stream_json_value(self._emit_answer)
                yield from reader.read_until(message_end, lambda trailing_text: None)
            elif "analysis" in header or "thought" in header:
                yield from self._parse_reasoning()
            elif "commentary" in header:
                yield from reader.read_until(message_end, self._emit_answer)
            else:
                return

    def _emit_answer(self, text: str) -> None:
        if self._segments and self._segments[-1][0] == "answer":
            text = self._segments.pop()[1] + text
        if text:
            self._segments.append(("answer", text))
