"""Encodes generation events as a response object, or as its stream of named events."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import orjson

from ....errors import RequestError
from ....http.handler_types import CONTENT_TYPE_SSE, Response
from ....output.output_parser import OutputDelta
from ....serving.events import (
    ChoiceDelta,
    ChoiceFinish,
    Completion,
    GenerationEvent,
    GenerationFinish,
    GenerationStart,
    Usage,
)
from ....serving.served_model import ServedModel
from ...custom_tools import extract_custom_input
from ...extension_fields import format_timings, format_truncation
from ...output_blocks import OutputBlock, append_delta, group_deltas
from ...sse import encode_named_sse
from ..error_format import format_error_fields
from .item_fields import JsonObject
from .item_history import create_response_id, format_item_id
from .text_logprobs import TextLogprobs
from .tool_table import ToolTable

# For each type of item: the prefix of its id, the stem of its delta and done events, and the field of the done event.
ITEM_TYPES = {
    "message": ("msg", "response.output_text", "text"),
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}
StoreCallback = Callable[[str, list[JsonObject]], None]  # takes the response's id and its output items


class ResponsesEncoder:
    stream_content_type = CONTENT_TYPE_SSE

    def __init__(
        self, model: ServedModel, echoed_fields: JsonObject, tools: ToolTable, store_response: StoreCallback | None
    ) -> None:
        self._tools, self._store_response = tools, store_response
        self._response: JsonObject = echoed_fields | {
            "id": create_response_id(),
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self._sequence_numbers = itertools.count()
        self._logprobs = TextLogprobs(model.tokenizer_pool.info)
        self._blocks: list[OutputBlock] = []
        self._output: list[JsonObject] = []  # the items that are done
        self._is_truncated = False
        # Of the open item:
        self._item_type = ""  # empty if there is none
        self._location: JsonObject = {}  # the fields by which its events refer to it
        self._item_logprobs: list[JsonObject] = []

    def encode_event(self, event: GenerationEvent) -> bytes:
        match event:
            case ChoiceDelta():
                self._logprobs.pending += event.scored_tokens
                return b"".join(map(self._encode_delta, event.deltas))
            case GenerationStart():
                return self._encode("response.created", response=self._response) + self.encode_keep_alive()
            case ChoiceFinish():
                self._is_truncated = event.reason == "length"
                return self._close_item(self._blocks[-1]) if self._blocks else b""
            case GenerationFinish():
                response = self._finish_response(event)
                return self._encode(f"response.{response['status']}", response=response)
            case _:
                return b""

    def encode_keep_alive(self) -> bytes:
        return self._encode("response.in_progress", response=self._response)

    def encode_failure(self, error: RequestError) -> bytes:
        """The open item gets no done event, on which a client would run a partial call."""
        fields = format_error_fields(error)
        # The openai package raises only on an event with an `error` field, while Codex reads only response.failed.
        data = self._encode("error", code=error.code, message=fields["error"]["message"], param=error.param, **fields)
        response = self._response | {"status": "failed", "output": self._output, **fields}
        return data + self._encode("response.failed", response=response)

    async def encode_response(self, completions: list[Completion], finish: GenerationFinish) -> Response:
        """Replay the completion with one delta for each block, so that its items are those of a stream."""
        (completion,) = completions
        self._logprobs.pending = completion.scored_tokens
        for block in group_deltas(completion.deltas):
            if block.kind == "call":
                self._encode_delta(OutputDelta("call", block.tool_name))
            self._encode_delta(OutputDelta("arguments" if block.kind == "call" else block.kind, block.text))
        self.encode_event(completion.finish)
        return Response(orjson.dumps(self._finish_response(finish)))

    def _encode(self, event_type: str, **fields: Any) -> bytes:
        return encode_named_sse({"type": event_type, "sequence_number": next(self._sequence_numbers), **fields})

    def _encode_delta(self, delta: OutputDelta) -> bytes:
        data = b""
        if append_delta(self._blocks, delta):
            data = self._close_item(self._blocks[-2]) if len(self._blocks) > 1 else b""
            block = self._blocks[-1]
            if block.kind != "call":
                data += self._open_item("message" if block.kind == "content" else "reasoning", block)
            elif not self._tools.get_tool(block.tool_name).is_custom:
                data += self._open_item("function_call", block)
        return data + self._encode_text(delta.text) if self._item_type and delta.kind != "call" else data

    def _encode_text(self, text: str) -> bytes:
        fields = {"delta": text, **self._location}
        if self._item_type == "message":
            fields["logprobs"] = self._logprobs.take_entries(text) if self._logprobs.pending else []
            self._item_logprobs += fields["logprobs"]
        elif self._item_type == "reasoning" and self._logprobs.pending:
            self._logprobs.take_tokens(text)
        return self._encode(f"{ITEM_TYPES[self._item_type][1]}.delta", **fields)

    def _open_item(self, item_type: str, block: OutputBlock) -> bytes:
        output_index, has_parts = len(self._output), item_type in ("message", "reasoning")
        item_id = format_item_id(ITEM_TYPES[item_type][0], self._response["id"], output_index)
        self._item_type, self._item_logprobs = item_type, []
        self._location = {"item_id": item_id, "output_index": output_index} | (
            {"content_index": 0} if has_parts else {}
        )
        item = self._format_item(block, "", "in_progress")
        part = item["content"].pop() if has_parts else None
        data = self._encode("response.output_item.added", output_index=output_index, item=item)
        return data + self._encode("response.content_part.added", **self._location, part=part) if part else data

    def _close_item(self, block: OutputBlock) -> bytes:
        data, text = b"", block.text
        is_complete = block.parse_arguments() is not None if block.kind == "call" else not self._is_truncated
        if not self._item_type:
            # A custom call is sent once it is whole. Its item has no status, so a broken one is sent as a message.
            text = extract_custom_input(block) if is_complete else block.describe_broken_call()
            data = self._open_item("custom_tool_call" if is_complete else "message", block) + self._encode_text(text)
        item = self._format_item(block, text, "completed" if is_complete else "incomplete")
        _, event_stem, text_field = ITEM_TYPES[self._item_type]
        if is_complete or self._item_type != "function_call":
            logprob_fields = {"logprobs": self._item_logprobs} if self._item_type == "message" else {}
            data += self._encode(f"{event_stem}.done", **self._location, **{text_field: text}, **logprob_fields)
        if "content" in item:
            data += self._encode("response.content_part.done", **self._location, part=item["content"][0])
        data += self._encode("response.output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._item_type = ""
        return data

    def _format_item(self, block: OutputBlock, text: str, status: str) -> JsonObject:
        item = {"id": self._location["item_id"], "type": self._item_type, "status": status}
        if self._item_type == "message":
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": self._item_logprobs}
            return item | {"role": "assistant", "content": [part]}
        if self._item_type == "reasoning":
            return item | {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}
        tool = self._tools.get_tool(block.tool_name)
        item |= {"call_id": block.call_id, "name": tool.name, ITEM_TYPES[self._item_type][2]: text}
        return item | {"namespace": tool.namespace} if tool.namespace else item

    def _finish_response(self, finish: GenerationFinish) -> JsonObject:
        if self._store_response:
            self._store_response(self._response["id"], self._output)
        return self._response | {
            "status": "incomplete" if self._is_truncated else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self._is_truncated else None,
            "completed_at": None if self._is_truncated else int(time.time()),
            "output": self._output,
            "usage": format_response_usage(finish.usage),
            "timings": format_timings(finish.timings),
            **format_truncation(finish.usage),
        }


def format_response_usage(usage: Usage) -> JsonObject:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
