"""Converts the items of the Responses API to the messages that chat templates read."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from ...content_parts import ContentPart, join_parts
from ...custom_tools import convert_custom_call
from .item_fields import JsonObject, read_object
from .item_history import LocatedItem
from .part_extractor import OPAQUE_FIELDS, PartExtractor
from .tool_table import ToolTable

SETTING_ITEM_TYPES = ("additional_tools", "configuration_update")  # they change the request, and hold no message


class MessageItem(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[JsonObject]


class ReasoningItem(Struct):
    content: list[JsonObject] | None = None
    summary: list[JsonObject] | None = None


class CallItem(Struct):
    name: str
    call_id: str | None = None
    namespace: str | None = None
    arguments: str | JsonObject | None = None
    input: str = ""


def convert_items(items: Iterable[LocatedItem], tools: ToolTable) -> list[JsonObject]:
    """The reasoning, text and calls of one turn become one assistant message, as the model wrote them."""
    messages: list[JsonObject] = []
    extract_parts = PartExtractor().extract_parts
    for param, fields in items:
        item_type = str(fields.get("type") or "message")
        call_id = fields["call_id"] if isinstance(fields.get("call_id"), str) else None
        if item_type == "message":
            message = read_object(fields, MessageItem, param)
            add_message(messages, message.role, list(extract_parts(message.content, f"{param}.content")))
        elif item_type == "reasoning":
            reasoning = read_object(fields, ReasoningItem, param)
            parts = extract_parts(reasoning.content or reasoning.summary, param)
            if text := "\n".join(part for part in parts if isinstance(part, str)):
                open_assistant_turn(messages)["reasoning_content"].append(text)
        elif item_type in ("function_call", "custom_tool_call"):
            call = read_object(fields, CallItem, param)
            name = tools.get_flat_name(call.namespace, call.name)
            function = {"name": name, "arguments": call.arguments}
            add_call(
                messages, call_id, function if item_type == "function_call" else convert_custom_call(name, call.input)
            )
        elif item_type in ("function_call_output", "custom_tool_call_output"):
            add_result(messages, call_id, extract_parts(fields.get("output"), f"{param}.output", is_lenient=True))
        elif item_type not in SETTING_ITEM_TYPES:  # of a built-in tool, or newer than this code: its text is kept
            opaque_fields = OPAQUE_FIELDS | {"result"} if item_type == "image_generation_call" else OPAQUE_FIELDS
            readable_fields = {name: value for name, value in fields.items() if name not in opaque_fields}
            parts = extract_parts(readable_fields, param, is_lenient=True)
            if call_id and item_type.endswith("_call"):
                add_call(messages, call_id, {"name": item_type.removesuffix("_call"), "arguments": readable_fields})
            elif call_id and item_type.endswith("_output"):
                add_result(messages, call_id, parts)
            elif content := list(parts):
                is_from_model = item_type.endswith("_call") or fields.get("role") == "assistant"
                add_message(messages, "assistant" if is_from_model else "user", content)
    return list(map(finish_message, messages))


def open_assistant_turn(messages: list[JsonObject], adds_call: bool = False) -> JsonObject:
    """Return the assistant message that the next item belongs to. Nothing separates calls from their results."""
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or (last["content"] and not last["tool_calls"] and not adds_call):
        messages.append({"role": "assistant", "content": [], "reasoning_content": [], "tool_calls": []})
    return messages[-1]


def add_message(messages: list[JsonObject], role: str, parts: list[ContentPart]) -> None:
    if role == "assistant":
        open_assistant_turn(messages)["content"] += parts
    else:
        messages.append({"role": role, "content": parts})


def add_call(messages: list[JsonObject], call_id: str | None, function: JsonObject) -> None:
    call = {"id": call_id, "type": "function", "function": function}
    open_assistant_turn(messages, adds_call=True)["tool_calls"].append(call)


def add_result(messages: list[JsonObject], call_id: str | None, parts: Iterable[ContentPart]) -> None:
    messages.append({"role": "tool", "tool_call_id": call_id, "content": list(parts)})


def finish_message(message: JsonObject) -> JsonObject:
    message["content"] = join_parts(message["content"])
    if message["role"] == "assistant":
        message["reasoning_content"] = "\n".join(message["reasoning_content"]) or None
        message["tool_calls"] = message["tool_calls"] or None
    return message
