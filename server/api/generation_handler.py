"""Runs a generation for an HTTP request, and sends what a protocol's encoder makes of its events."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Protocol

from ..http.handler_types import Request, Response
from ..serving.events import Completion, GenerationEvent, GenerationFinish
from ..serving.generation import Generation, start_generation
from ..serving.params import GenerationParams, RequestOrigin
from ..serving.request_context import accept_request
from ..serving.served_model import ServedModel

MAX_WRITE_BYTES = 32 << 10  # a reader that fell behind catches up in writes of this size, so that it delays no other
KEEP_ALIVE_SECONDS = 4.0  # a stream is silent for at most twice this, while it is queued or its prompt is prefilled


class ResponseEncoder(Protocol):
    """Encodes one generation in one wire protocol."""

    stream_content_type: str

    def encode_event(self, event: GenerationEvent) -> bytes:
        """Return the part of a streamed response for `event`, which may be empty."""

    def encode_keep_alive(self) -> bytes:
        """Return a part of a streamed response that has no content, and resets the client's idle timeout."""

    async def encode_response(self, completions: list[Completion], finish: GenerationFinish) -> Response:
        """Return a response that is not streamed."""


def get_request_origin(request: Request) -> RequestOrigin:
    return RequestOrigin(request.id, request.head.path.rstrip("/"), request.client_id, request.key_digest)


async def serve_generation(
    model: ServedModel,
    request: Request,
    params: GenerationParams,
    create_encoder: Callable[[Generation], ResponseEncoder],
) -> Response | None:
    """Admit the request and run its generation. Return the response, or None if it was streamed."""
    async with accept_request(model, get_request_origin(request), params.choice_count) as context:
        generation = await start_generation(context, params)
        encoder = create_encoder(generation)
        if not params.stream:
            return await encoder.encode_response(*await generation.collect())
        await stream_events(request, generation, encoder)
        return None


async def stream_events(request: Request, generation: Generation, encoder: ResponseEncoder) -> None:
    """Stream the encoded events and keep-alives. A batch of events takes one write, up to MAX_WRITE_BYTES."""
    stream, loop = request.start_stream(encoder.stream_content_type), asyncio.get_running_loop()
    timer: asyncio.TimerHandle
    was_silent = False

    def check_silence() -> None:
        nonlocal timer, was_silent
        if was_silent and stream.writable.is_set():
            stream.put(encoder.encode_keep_alive())
        timer, was_silent = loop.call_later(KEEP_ALIVE_SECONDS, check_silence), True

    timer = loop.call_later(KEEP_ALIVE_SECONDS, check_silence)
    try:
        async for events in generation.iter_event_batches():
            for data in encode_batch(encoder, events):
                was_silent = False
                await stream.send(data)
                if len(data) > MAX_WRITE_BYTES:
                    await asyncio.sleep(0)
    finally:
        timer.cancel()


def encode_batch(encoder: ResponseEncoder, events: list[GenerationEvent]) -> Iterator[bytes]:
    data = bytearray()
    for event in events:
        data += encoder.encode_event(event)
        if len(data) > MAX_WRITE_BYTES:
            yield bytes(data)
            data.clear()
    if data:
        yield bytes(data)
