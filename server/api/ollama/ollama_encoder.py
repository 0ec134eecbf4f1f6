"""Encodes generation events for /api/chat and /api/generate: one JSON object, or a line of JSON for each part."""

import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

import orjson

from ...http.handler_types import Response
from ...output.output_parser import OutputDelta
from ...serving.events import (
    ChoiceDelta,
    ChoiceFinish,
    Completion,
    FinishReason,
    GenerationEvent,
    GenerationFinish,
    ScoredToken,
    join_deltas,
)
from ...serving.generation import Generation
from ..logprobs import format_logprob_entries
from ..output_blocks import OutputBlock, append_delta

CONTENT_TYPE_NDJSON = "application/x-ndjson"
# Places the content, and any `thinking` and `tool_calls`, where a route's clients look for them.
OutputFormatter = Callable[[str, dict[str, Any]], dict[str, Any]]


def format_chat_output(content: str, other_fields: dict[str, Any]) -> dict[str, Any]:
    return {"message": {"role": "assistant", "content": content, **other_fields}}


def format_generate_output(content: str, other_fields: dict[str, Any]) -> dict[str, Any]:
    return {"response": content, **other_fields}


def format_header(model_name: str) -> dict[str, Any]:
    return {"model": model_name, "created_at": datetime.now(UTC)}


def encode_line(fields: dict[str, Any]) -> bytes:
    return orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z)


class OllamaEncoder:
    """Ollama's tool calls have objects for arguments, so they are sent whole, when the choice finishes."""

    stream_content_type = CONTENT_TYPE_NDJSON

    def __init__(self, generation: Generation, model_name: str, format_output: OutputFormatter) -> None:
        self._context, self._model_name, self._format_output = generation.context, model_name, format_output
        self._calls: list[OutputBlock] = []
        self._finish_reason: FinishReason = "stop"

    def encode_event(self, event: GenerationEvent) -> bytes:
        match event:
            case ChoiceDelta():
                content, fields = self._read_deltas(event.deltas)
                has_output = content or fields or event.scored_tokens
                return encode_line(self._format_part(content, fields, event.scored_tokens)) if has_output else b""
            case ChoiceFinish():
                self._finish_reason = event.reason
                return encode_line(self._format_part(*self._format_calls())) if self._calls else b""
            case GenerationFinish():
                return encode_line(self._format_part("", {}) | self._format_summary(event))
            case _:
                return b""

    def encode_keep_alive(self) -> bytes:
        return encode_line(self._format_part("", {}))

    async def encode_response(self, completions: list[Completion], finish: GenerationFinish) -> Response:
        (completion,) = completions
        self._finish_reason = completion.finish.reason
        content, fields = self._read_deltas(completion.deltas)
        broken_calls, call_fields = self._format_calls()
        part = self._format_part(content + broken_calls, fields | call_fields, completion.scored_tokens)
        return Response(encode_line(part | self._format_summary(finish)))

    def _read_deltas(self, deltas: Sequence[OutputDelta]) -> tuple[str, dict[str, Any]]:
        """Buffer the tool calls, and return the content and the `thinking` field."""
        for delta in deltas:
            if delta.kind in ("call", "arguments"):
                append_delta(self._calls, delta)
        thinking = join_deltas(deltas, "reasoning")
        return join_deltas(deltas, "content"), {"thinking": thinking} if thinking else {}

    def _format_calls(self) -> tuple[str, dict[str, Any]]:
        """Return the text of the calls whose arguments are broken, and the `tool_calls` field of the others."""
        broken_calls, tool_calls = "", list[dict[str, Any]]()
        for call in self._calls:
            if (arguments := call.format_arguments()) is None:
                broken_calls += call.describe_broken_call()
            else:
                function = {"index": len(tool_calls), "name": call.tool_name, "arguments": arguments}
                tool_calls.append({"id": call.call_id, "function": function})
        return broken_calls, {"tool_calls": tool_calls} if tool_calls else {}

    def _format_part(
        self, content: str, other_fields: dict[str, Any], scored_tokens: Sequence[ScoredToken] = ()
    ) -> dict[str, Any]:
        part = format_header(self._model_name) | self._format_output(content, other_fields) | {"done": False}
        if scored_tokens:
            part["logprobs"] = format_logprob_entries(self._context.model.tokenizer_pool.info, scored_tokens)
        return part

    def _format_summary(self, finish: GenerationFinish) -> dict[str, Any]:
        """Durations are in nanoseconds. Clients divide by them, so none of the measured ones is zero."""
        usage, timings = finish
        total_ns = int((time.monotonic() - self._context.admission_time) * 1e9)
        return {
            "done": True,
            "done_reason": "length" if self._finish_reason == "length" else "stop",
            "total_duration": total_ns,
            "load_duration": 0,
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_cached_count": usage.cached_tokens,
            "prompt_eval_duration": max(int((timings.first_token_ms - timings.queue_ms) * 1e6), 1),
            "eval_count": usage.completion_tokens,
            "eval_duration": max(total_ns - int(timings.first_token_ms * 1e6), 1),
        }
