"""Encodes generation events as an Anthropic message, or as its stream of named events."""

from typing import Any

import orjson

from ...http.handler_types import CONTENT_TYPE_SSE, Response
from ...output.output_parser import OutputDelta
from ...serving.events import (
    ChoiceDelta,
    ChoiceFinish,
    Completion,
    GenerationEvent,
    GenerationFinish,
    GenerationStart,
    Usage,
)
from ...serving.generation import Generation
from ..output_blocks import OutputBlock, append_delta, group_deltas
from ..sse import encode_named_sse

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# For each kind of OutputDelta: the type of Anthropic's delta, and the field that holds its text.
DELTA_TYPES = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}
PING_EVENT = encode_named_sse({"type": "ping"})


class MessagesEncoder:
    stream_content_type = CONTENT_TYPE_SSE

    def __init__(self, generation: Generation) -> None:
        self._context = generation.context
        self._blocks: list[OutputBlock] = []
        self._stop_fields: dict[str, str | None] = {"stop_reason": None, "stop_sequence": None}

    def encode_event(self, event: GenerationEvent) -> bytes:
        match event:
            case ChoiceDelta():
                return b"".join(map(self._encode_delta, event.deltas))
            case GenerationStart():
                return encode_named_sse({"type": "message_start", "message": self._format_message([], event.usage)})
            case ChoiceFinish():
                self._stop_fields = format_stop_fields(event)
                return encode_block_stop(len(self._blocks) - 1)
            case GenerationFinish():
                fields = {"type": "message_delta", "delta": self._stop_fields, "usage": format_usage(event.usage)}
                return encode_named_sse(fields) + encode_named_sse({"type": "message_stop"})
            case _:
                return b""

    def encode_keep_alive(self) -> bytes:
        return PING_EVENT

    async def encode_response(self, completions: list[Completion], finish: GenerationFinish) -> Response:
        (completion,) = completions
        content = list(map(format_whole_block, group_deltas(completion.deltas)))
        self._stop_fields = format_stop_fields(completion.finish)
        return Response(orjson.dumps(self._format_message(content, finish.usage)))

    def _encode_delta(self, delta: OutputDelta) -> bytes:
        data = b""
        starts_block = append_delta(self._blocks, delta)
        index = len(self._blocks) - 1
        if starts_block:
            start = {"type": "content_block_start", "index": index, "content_block": format_block(self._blocks[-1], "")}
            data = encode_block_stop(index - 1) + encode_named_sse(start)
        if delta.kind != "call":
            delta_type, text_field = DELTA_TYPES[delta.kind]
            fields = {"type": delta_type, text_field: delta.text}
            data += encode_named_sse({"type": "content_block_delta", "index": index, "delta": fields})
        return data

    def _format_message(self, content: list[dict[str, Any]], usage: Usage) -> dict[str, Any]:
        return {
            "id": f"msg_{self._context.origin.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._context.model.name,
            "content": content,
            **self._stop_fields,
            "usage": format_usage(usage),
        }


def encode_block_stop(index: int) -> bytes:
    return encode_named_sse({"type": "content_block_stop", "index": index}) if index >= 0 else b""


def format_block(block: OutputBlock, text: str) -> dict[str, Any]:
    if block.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{block.call_id}", "name": block.tool_name, "input": {}}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def format_whole_block(block: OutputBlock) -> dict[str, Any]:
    if block.kind != "call":
        return format_block(block, block.text)
    if (arguments := block.format_arguments()) is None:
        return {"type": "text", "text": block.describe_broken_call()}
    return format_block(block, "") | {"input": arguments}


def format_stop_fields(finish: ChoiceFinish) -> dict[str, str | None]:
    stop_string = finish.stop_string if finish.reason == "stop" else None
    return {
        "stop_reason": "stop_sequence" if stop_string else STOP_REASONS[finish.reason],
        "stop_sequence": stop_string,
    }


def format_usage(usage: Usage) -> dict[str, int]:
    """Anthropic's `input_tokens` leaves out the cached ones."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
