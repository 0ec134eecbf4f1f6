"""The envelope around the choices of OpenAI's chat completions and text completions, streamed or not."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import orjson

from ...http.handler_types import CONTENT_TYPE_SSE, Response
from ...serving.events import ChoiceDelta, ChoiceFinish, Completion, GenerationEvent, GenerationFinish, GenerationStart
from ...serving.generation import Generation
from ..extension_fields import format_progress, format_timings, format_truncation
from ..sse import DONE_EVENT, KEEP_ALIVE_COMMENT, encode_sse


class EnvelopeEncoder(ABC):
    """A ResponseEncoder whose subclasses format the entries of `choices`."""

    stream_content_type = CONTENT_TYPE_SSE

    def __init__(self, generation: Generation, id_prefix: str, object_type: str, includes_usage: bool) -> None:
        self.generation, self._includes_usage = generation, includes_usage
        self._envelope: dict[str, Any] = {
            "id": f"{id_prefix}-{generation.context.origin.request_id}",
            "object": object_type,
            "created": int(time.time()),
            "model": generation.context.model.name,
        }
        if includes_usage:
            self._envelope["usage"] = None
        self._chunk_prefix = b'data: %b,"choices":[' % orjson.dumps(self._envelope)[:-1]

    @abstractmethod
    def format_delta(self, event: ChoiceDelta) -> dict[str, Any]: ...

    @abstractmethod
    def format_finish(self, event: ChoiceFinish) -> dict[str, Any]: ...

    @abstractmethod
    def format_completion(self, completion: Completion) -> dict[str, Any]: ...

    def format_opening_choices(self) -> list[dict[str, Any]]:
        return []

    def encode_event(self, event: GenerationEvent) -> bytes:
        usage = self.generation.context.usage
        match event:
            case ChoiceDelta():
                return self._encode_chunk(self.format_delta(event))
            case GenerationStart():
                return b"".join(map(self._encode_chunk, self.format_opening_choices()))
            case ChoiceFinish():
                return encode_sse(self._envelope | {"choices": [self.format_finish(event)]} | format_truncation(usage))
            case GenerationFinish() if self._includes_usage:
                return encode_sse(self._envelope | {"choices": []} | format_summary(event)) + DONE_EVENT
            case GenerationFinish():
                return DONE_EVENT
            case _:
                return encode_sse(self._envelope | {"choices": []} | format_progress(event, usage))

    def encode_keep_alive(self) -> bytes:
        return KEEP_ALIVE_COMMENT

    async def encode_response(self, completions: list[Completion], finish: GenerationFinish) -> Response:
        choices = await encode_cooperatively(map(self.format_completion, completions))
        return Response(orjson.dumps(self._envelope | {"choices": choices} | format_summary(finish)))

    def _encode_chunk(self, choice: dict[str, Any]) -> bytes:
        return b"%b%b]}\n\n" % (self._chunk_prefix, orjson.dumps(choice))


async def encode_cooperatively(choices: Iterable[dict[str, Any]]) -> list[orjson.Fragment]:
    """Yield to the event loop after each choice: many with log-probabilities would delay every stream."""
    fragments = []
    for choice in choices:
        fragments.append(orjson.Fragment(orjson.dumps(choice)))
        await asyncio.sleep(0)
    return fragments


def format_summary(finish: GenerationFinish) -> dict[str, Any]:
    usage = finish.usage
    usage_fields = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
    return {"usage": usage_fields, "timings": format_timings(finish.timings), **format_truncation(usage)}
