"""Messages in Anthropic's shape, and their conversion to the shape that chat templates read."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import orjson
from msgspec import Struct

from ...errors import build_field_error, build_unsupported_error
from ...serving.params import MediaSource
from ..content_parts import ContentPart, join_parts

# Claude Code starts its system prompt with this line. It varies, so it would defeat the prefix cache.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class BlockSource(Struct):
    type: str
    data: str | None = None
    url: str | None = None
    content: "str | list[InputBlock] | None" = None


class InputBlock(Struct):
    """A content block. Which fields it has depends on its type."""

    type: str
    text: str | None = None
    thinking: str | None = None
    source: BlockSource | str | None = None
    title: str | None = None
    context: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    tool_name: str | None = None
    is_error: bool | None = None
    content: "str | list[InputBlock] | dict[str, Any] | None" = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[InputBlock]


def convert_system(system: str | list[InputBlock] | None) -> list[dict[str, Any]]:
    texts = [system] if isinstance(system, str) else [block.text or "" for block in system or ()]
    content = "\n\n".join(filter(None, (BILLING_LINE.sub("", text) for text in texts)))
    return [{"role": "system", "content": content}] if content else []


def convert_message(message: InputMessage, param: str) -> Iterator[dict[str, Any]]:
    """Yield a tool message for each tool result, and then one message for the other blocks, if there are any."""
    if isinstance(message.content, str):
        yield {"role": message.role, "content": message.content}
        return
    parts: list[ContentPart] = []
    thoughts, tool_calls = [], []
    for index, block in enumerate(message.content):
        block_param = f"{param}.content[{index}]"
        if block.type == "tool_result":
            yield convert_tool_result(block, block_param)
        elif block.type == "tool_use":
            if not block.name:
                raise build_field_error(f"{block_param}.name", "is required", "missing_field")
            function = {"name": block.name, "arguments": block.input}
            tool_calls.append({"id": block.id, "type": "function", "function": function})
        elif block.type == "thinking":
            thoughts.append(block.thinking or "")
        else:
            parts += convert_block(block, block_param)
    # An empty system message carries only settings, such as an effort. Any other empty message is still a turn.
    is_turn = message.role != "system" and all(block.type != "tool_result" for block in message.content)
    if parts or thoughts or tool_calls or is_turn:
        fields = {"reasoning_content": "\n".join(thoughts) or None, "tool_calls": tool_calls or None}
        yield {"role": message.role, "content": join_parts(parts), **fields}


def convert_tool_result(block: InputBlock, param: str) -> dict[str, Any]:
    parts = list(convert_content(block.content, param, in_tool_result=True))
    content = join_parts(["The tool failed:", *parts] if block.is_error else parts)
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}


def convert_content(
    content: str | list[InputBlock] | dict[str, Any] | None, param: str, in_tool_result: bool
) -> Iterator[ContentPart]:
    if isinstance(content, list):
        for index, block in enumerate(content):
            yield from convert_block(block, f"{param}.content[{index}]", in_tool_result)
    elif content:
        yield content if isinstance(content, str) else orjson.dumps(content).decode()


def convert_block(block: InputBlock, param: str, in_tool_result: bool = False) -> Iterator[ContentPart]:
    """Yield the text and media of any type of block, so that a type that is newer than this code loses no text."""
    source = block.source
    yield from filter(None, [block.title, block.context, block.text, source if isinstance(source, str) else None])
    if block.type == "tool_reference":
        yield f"The tool {block.tool_name} is available."
    yield from convert_content(block.content, param, in_tool_result)
    if not isinstance(source, BlockSource):
        return
    if block.type == "image" and source.type in ("base64", "url"):
        yield MediaSource(param, "image", source.url or f"data:;base64,{source.data or ''}")
    elif source.type in ("text", "content"):
        yield from convert_content(source.data or source.content, f"{param}.source", in_tool_result)
    elif in_tool_result:  # the client cannot take a result back, so an error would end the conversation
        yield f"[A {block.type} that this model cannot read.]"
    else:
        raise build_unsupported_error(f"{param}.source", "send a document as text, and an image as base64 or a URL")
