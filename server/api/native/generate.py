"""POST /generate: one prompt in, and its completion as JSON, server-sent events or plain text."""

from collections.abc import Sequence
from typing import Annotated, Any

import orjson
from msgspec import Meta

from ...errors import build_field_error
from ...http.handler_types import CONTENT_TYPE_SSE, Request, Response
from ...serving.events import (
    ChoiceDelta,
    ChoiceFinish,
    Completion,
    FinishReason,
    GenerationEvent,
    GenerationFinish,
    GenerationStart,
    ScoredToken,
    join_deltas,
)
from ...serving.generation import Generation
from ...serving.params import GenerationParams, Prompt
from ...serving.served_model import ServedModel
from ..chat_fields import Message, Messages
from ..extension_fields import format_progress, format_timings, format_truncation
from ..fields import Text, TokenId
from ..generation_fields import GenerationFields
from ..generation_handler import serve_generation
from ..logprobs import format_logprob_entries
from ..sse import DONE_EVENT, KEEP_ALIVE_COMMENT, encode_sse

DEFAULT_MAX_TOKENS = 200
CONTENT_TYPE_TEXT = "text/plain; charset=utf-8"
DELTA_FIELDS = {"content": "text", "reasoning": "reasoning_content"}


class GenerateRequest(GenerationFields, kw_only=True, forbid_unknown_fields=True):
    prompt: Text | Annotated[list[TokenId], Meta(min_length=1)] | None = None
    messages: Messages | None = None
    raw: bool | None = None

    def to_params(self, model: ServedModel) -> GenerationParams:
        return self.build_params([self.build_prompt(model)], default_max_tokens=DEFAULT_MAX_TOKENS)

    def build_prompt(self, model: ServedModel) -> Prompt:
        if self.messages:
            if self.prompt or self.raw:
                raise build_field_error("messages", "cannot be given with `prompt` or `raw`")
            return self.build_conversation(model.server.settings, self.messages)
        if not self.prompt:
            raise build_field_error("prompt", "is required unless `messages` is given", "missing_field")
        has_template = model.tokenizer_pool.info.has_chat_template or self.chat_template
        if isinstance(self.prompt, str) and not self.raw and has_template:
            return self.build_conversation(model.server.settings, [Message("user", self.prompt)])
        self.reject_template_fields("with a raw prompt, token ids or a model that has no chat template")
        return self.prompt


async def handle_generate(model: ServedModel, request: Request, body: GenerateRequest) -> Response | None:
    # Some clients list text/plain after JSON by default, so it counts only when it comes first.
    accepts_text = request.head.headers.get("accept", "").lower().startswith("text/plain")
    return await serve_generation(model, request, body.to_params(model), TextEncoder if accepts_text else JsonEncoder)


class JsonEncoder:
    stream_content_type = CONTENT_TYPE_SSE

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._finish_reason: FinishReason = "stop"

    def encode_event(self, event: GenerationEvent) -> bytes:
        match event:
            case ChoiceDelta():
                return self._encode_delta(event)
            case GenerationStart():
                return b""
            case ChoiceFinish():
                self._finish_reason = event.reason
                return b""
            case GenerationFinish():
                return encode_sse(format_summary(self._finish_reason, event)) + DONE_EVENT
            case _:
                return encode_sse(format_progress(event, self._generation.context.usage))

    def encode_keep_alive(self) -> bytes:
        return KEEP_ALIVE_COMMENT

    async def encode_response(self, completions: list[Completion], finish: GenerationFinish) -> Response:
        (completion,) = completions
        fields = {"text": join_deltas(completion.deltas, "content")}
        if reasoning := join_deltas(completion.deltas, "reasoning"):
            fields["reasoning_content"] = reasoning
        summary = format_summary(completion.finish.reason, finish)
        return Response(orjson.dumps(fields | self._format_logprobs(completion.scored_tokens) | summary))

    def _encode_delta(self, event: ChoiceDelta) -> bytes:
        _, deltas, scored_tokens = event
        if len(deltas) == 1 and deltas[0].kind == "content" and not scored_tokens:
            return b'data: {"text":%b}\n\n' % orjson.dumps(deltas[0].text)
        fields: dict[str, Any] = {}
        for delta in deltas:
            name = DELTA_FIELDS[delta.kind]
            fields[name] = fields.get(name, "") + delta.text
        return encode_sse((fields or {"text": ""}) | self._format_logprobs(scored_tokens))

    def _format_logprobs(self, scored_tokens: Sequence[ScoredToken]) -> dict[str, Any]:
        if self._generation.params.top_logprob_count is None:
            return {}
        return {"logprobs": format_logprob_entries(self._generation.context.model.tokenizer_pool.info, scored_tokens)}


class TextEncoder:
    stream_content_type = CONTENT_TYPE_TEXT

    def __init__(self, generation: Generation) -> None:
        """Plain text needs nothing but the events."""

    def encode_event(self, event: GenerationEvent) -> bytes:
        return join_deltas(event.deltas, "content").encode() if isinstance(event, ChoiceDelta) else b""

    def encode_keep_alive(self) -> bytes:
        return b""  # any byte would be text

    async def encode_response(self, completions: list[Completion], finish: GenerationFinish) -> Response:
        return Response(join_deltas(completions[0].deltas, "content").encode(), CONTENT_TYPE_TEXT)


def format_summary(finish_reason: FinishReason, finish: GenerationFinish) -> dict[str, Any]:
    usage = finish.usage
    usage_fields = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "cached_tokens": usage.cached_tokens,
    }
    if usage.reasoning_tokens:
        usage_fields["reasoning_tokens"] = usage.reasoning_tokens
    timings = format_timings(finish.timings)
    return {"finish_reason": finish_reason, "usage": usage_fields, "timings": timings, **format_truncation(usage)}
