"""The unit in which a completion streams."""

from typing import Literal, NamedTuple


class OutputDelta(NamedTuple):
    kind: Literal["content", "reasoning", "call", "arguments"]
    text: str  # for "call", the function's name
    call_index: int = 0
