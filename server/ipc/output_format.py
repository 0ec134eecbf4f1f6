"""What a tokenizer worker tells the API server about parsing a chat completion."""

from typing import Literal

from msgspec import Struct

OutputStartState = Literal["fresh", "reasoning", "content"]


class OutputFormat(Struct, array_like=True, frozen=True):
    """`reasoning_format` and `tool_call_format` are keys of the tables in output/format_table.py."""

    reasoning_format: str = "think"
    start_state: OutputStartState = "fresh"  # the part of the output in which the prompt ends
    tool_call_format: str = "hermes"
    tool_names: frozenset[str] = frozenset()  # the tools that may be called
    single_tool_call: bool = False
    strip_leading_space: bool = False  # SentencePiece starts an output with a space that is no part of it
    tool_calls_only: bool = False  # a grammar allows nothing else, so a truncated call is not content
    parameter_schemas: dict[str, bytes] = {}  # JSON by tool, for the formats in which a string has no quotes
