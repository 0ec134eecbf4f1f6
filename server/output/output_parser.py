"""Turns a completion's text into deltas in three stages: reasoning, stop strings, tool calls.

The result does not depend on how the text is split into chunks. A stage with nothing to look for is skipped.
"""

from collections.abc import Sequence

from ..ipc.output_format import OutputFormat
from .output_delta import OutputDelta
from .reasoning_parser import ReasoningParser
from .stop_strings import StopStringFilter
from .tool_call_parser import ToolCallParser

__all__ = ["OutputDelta", "OutputParser"]


class OutputParser:
    def __init__(self, output_format: OutputFormat | None, stop_strings: Sequence[str] = ()) -> None:
        self.is_stopped = False  # by a stop string, or by the end of the only tool call allowed
        self.reasoning_parser = ReasoningParser(output_format) if output_format else None
        self.stop_filter = StopStringFilter(stop_strings) if stop_strings else None
        self.tool_call_parser = ToolCallParser(output_format) if output_format and output_format.tool_names else None

    def feed(self, text: str, is_final: bool = False, is_hidden: bool = False) -> list[OutputDelta]:
        """With `is_hidden`, `text` is a control token that can match a stop string but is not part of the output."""
        reasoning_parser = self.reasoning_parser
        hidden_length = len(text) if is_hidden else 0
        if self.is_stopped:
            return []
        if reasoning_parser is None or reasoning_parser.is_finished:
            return self._feed_answer(text, is_final, hidden_length)
        if is_hidden and reasoning_parser.in_reasoning:
            return []
        deltas = []
        for kind, segment in reasoning_parser.feed(text, is_final):
            if kind == "reasoning":
                deltas.append(OutputDelta("reasoning", segment))
            elif kind == "header":
                deltas += self._feed_header(segment)
            else:
                deltas += self._feed_answer(segment, False, hidden_length if segment.endswith(text) else 0)
            if self.is_stopped:
                return deltas
        return deltas + self._feed_answer("", True) if is_final else deltas

    def _feed_header(self, header: str) -> list[OutputDelta]:
        assert self.tool_call_parser
        if self.stop_filter:
            content = self.stop_filter.feed("", is_final=True)
            self.is_stopped = self.stop_filter.matched_string is not None
            header = content if self.is_stopped else content + header
        return self.tool_call_parser.feed(header, self.is_stopped)

    def _feed_answer(self, text: str, is_final: bool, hidden_length: int = 0) -> list[OutputDelta]:
        if self.stop_filter:
            text = self.stop_filter.feed(text, is_final, hidden_length)
            if self.stop_filter.matched_string is not None:
                self.is_stopped = is_final = True
        if self.tool_call_parser is None:
            return [OutputDelta("content", text)] if text else []
        deltas = self.tool_call_parser.feed(text, is_final)
        if self.tool_call_parser.is_finished and not is_final:  # the end of the output also ends a truncated call
            self.is_stopped = True
        return deltas
