"""Groups a choice's deltas into blocks of text, reasoning and tool calls, as block-structured protocols send them."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import orjson

from ..output.output_parser import OutputDelta
from ..output.surrogates import replace_lone_surrogates
from .request_body import parse_json


def create_call_id() -> str:
    return secrets.token_hex(5)[:9]  # Mistral's templates require nine letters or digits


@dataclass(slots=True)
class OutputBlock:
    kind: Literal["content", "reasoning", "call"]
    tool_name: str = ""
    call_id: str = ""
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The text so far or, for a call, the JSON of its arguments."""
        return "".join(self.parts)

    def parse_arguments(self) -> dict[str, Any] | None:
        """Return a call's arguments, or None if they are truncated or not an object."""
        try:
            arguments = parse_json(self.text.encode())
        except ValueError:
            return None
        return arguments if isinstance(arguments, dict) else None

    def format_arguments(self) -> orjson.Fragment | None:
        """Return valid arguments as JSON on one line. Parsing and writing them would round integers beyond 64 bits."""
        if self.parse_arguments() is None:
            return None
        return orjson.Fragment(b" ".join(replace_lone_surrogates(self.text.encode()).splitlines()))

    def describe_broken_call(self) -> str:
        """Return a call whose arguments do not parse as text, for a protocol in which arguments are an object."""
        return f'{{"name": "{self.tool_name}", "arguments": {self.text}'


def append_delta(blocks: list[OutputBlock], delta: OutputDelta) -> bool:
    """Add `delta` to the last of `blocks`, or to a new block. Return whether it started a new one."""
    if delta.kind == "call":
        blocks.append(OutputBlock("call", delta.text, create_call_id()))
        return True
    if delta.kind != "arguments" and (not blocks or blocks[-1].kind != delta.kind):
        blocks.append(OutputBlock(delta.kind, parts=[delta.text]))
        return True
    blocks[-1].parts.append(delta.text)
    return False


def group_deltas(deltas: Iterable[OutputDelta]) -> list[OutputBlock]:
    blocks: list[OutputBlock] = []
    for delta in deltas:
        append_delta(blocks, delta)
    return blocks
