"""The types that handlers use: routes, requests, responses and streams."""

import asyncio
import secrets
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, Protocol

from ..errors import RequestError
from .head_parser import RequestHead
from .http_errors import HttpError, get_error_status

CONTENT_TYPE_JSON = "application/json"
CONTENT_TYPE_SSE = "text/event-stream"
STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
RETRYABLE_STATUSES = (429, 503)


def generate_request_id() -> str:
    return secrets.token_hex(12)


def encode_headers(headers: Mapping[str, str]) -> bytes:
    lines = [f"{name}: {value}" for name, value in headers.items()]
    if not all(map(str.isprintable, lines)):
        raise ValueError("A response header contains a control character.")
    return "".join(line + "\r\n" for line in lines).encode("latin-1")


class Response:
    """A non-streaming response. It is encoded once, so a handler may cache it and return it repeatedly."""

    __slots__ = ("body", "head", "headers", "status")

    def __init__(
        self,
        body: bytes = b"",
        content_type: str = CONTENT_TYPE_JSON,
        status: int = 200,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.body, self.status, self.headers = body, status, headers or {}
        self.head = STATUS_LINES[status]
        if status not in (204, 304):
            self.head += b"Content-Type: %b\r\nContent-Length: %d\r\n" % (content_type.encode(), len(body))
        if headers:
            self.head += encode_headers(headers)


class ErrorFormatter(Protocol):
    """Encodes errors in the shape of one API."""

    def __call__(self, error: RequestError, stream_content_type: str | None, /) -> bytes:
        """Return the JSON body of an error response if `stream_content_type` is None.

        Otherwise a stream of that type has started. Return its final event, or b"" if the type cannot express an error,
        which aborts the stream.
        """


def build_error_response(error: RequestError, format_error: ErrorFormatter) -> Response:
    status = get_error_status(error)
    headers = {"Retry-After": "1"} if status in RETRYABLE_STATUSES else {}
    if isinstance(error, HttpError):
        headers.update(error.headers)
    return Response(format_error(error, None), CONTENT_TYPE_JSON, status, headers)


@dataclass(slots=True)
class Stream:
    """The body of a streaming response. It ends when its handler returns."""

    write: Callable[[bytes], object]
    writable: asyncio.Event
    chunked: bool
    content_type: str | None  # None with a Content-Length, which rules out appending an error event

    def put(self, data: bytes) -> None:
        """Write `data` without waiting. Empty `data` is skipped, because an empty chunk ends the body."""
        if data:
            self.write(b"%x\r\n%b\r\n" % (len(data), data) if self.chunked else data)

    async def send(self, data: bytes) -> None:
        """Write `data` in one socket write, then wait while the write buffer is above its high-water mark."""
        self.put(data)
        if not self.writable.is_set():
            await self.writable.wait()


class StreamStarter(Protocol):
    def start_stream(
        self, content_type: str, headers: Mapping[str, str], content_length: int | None, request_id: str
    ) -> Stream: ...


@dataclass(slots=True)
class Request:
    head: RequestHead
    body: bytes
    client_id: str  # `key_digest` if there is one, else the peer address
    key_digest: str  # a digest of the API key, safe to log; empty if the route or the server requires no key
    writer: StreamStarter = field(repr=False)
    assigned_id: str = ""
    # Replaces the route's `format_error` in a stream whose error event depends on the events before it.
    encode_stream_error: Callable[[RequestError], bytes] | None = None

    @property
    def id(self) -> str:
        """The request id, generated on first use. Once generated, it is sent as X-Request-Id."""
        self.assigned_id = self.assigned_id or generate_request_id()
        return self.assigned_id

    def start_stream(
        self, content_type: str, headers: Mapping[str, str] | None = None, content_length: int | None = None
    ) -> Stream:
        """Send the head of a 200 response immediately. The handler must then return None."""
        return self.writer.start_stream(content_type, headers or {}, content_length, self.id)


PendingResponse = Coroutine[Any, Any, Response | None]
Handler = Callable[[Request], Response | PendingResponse]


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    path: str
    handler: Handler
    public: bool = False  # needs no API key, is served during shutdown, and is never throttled
    survives_half_close: bool = False  # is not cancelled when the client closes only its sending side
    format_error: ErrorFormatter | None = None  # for every error of this route; None selects the server's default
