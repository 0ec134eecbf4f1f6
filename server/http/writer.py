"""Serializes one connection's responses, and measures how long the client stalls them."""

import asyncio
import time
from collections.abc import Mapping
from email.utils import formatdate
from functools import lru_cache

from .handler_types import STATUS_LINES, Response, Stream, encode_headers
from .head_parser import RequestHead
from .limits import BLOCK_BYTES, WRITE_BUFFER_BYTES

# Without these, proxies buffer a stream until it ends.
NO_BUFFERING_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


@lru_cache(1)
def _encode_date_header(unix_second: float) -> bytes:
    return f"Date: {formatdate(unix_second, usegmt=True)}\r\n".encode()


class ResponseWriter:
    def __init__(self, transport: asyncio.Transport) -> None:
        transport.set_write_buffer_limits(WRITE_BUFFER_BYTES)
        self.transport = transport
        self.writable = asyncio.Event()
        self.writable.set()
        self.keep_alive = True  # False: the connection closes after the current response
        self.stream: Stream | None = None
        self._cors_headers = b""
        self._omit_body = self._is_http10 = False
        self._written_bytes = self._flushed_bytes = 0
        self._last_progress_time = 0.0

    def begin_response(self, head: RequestHead, cors_headers: bytes) -> None:
        """Set the framing of the next response from its request's `head`."""
        self._cors_headers, self._omit_body, self._is_http10 = cors_headers, head.method == "HEAD", head.is_http10
        if not head.keep_alive:
            self.keep_alive = False

    def begin_unparsed_response(self, request_bytes: bytearray) -> None:
        """Set the framing of the response to `request_bytes`, which are not a valid head."""
        self._cors_headers, self._omit_body = b"", request_bytes.startswith(b"HEAD ")

    def write(self, data: bytes) -> None:
        if self.transport.is_closing():
            self.writable.clear()  # suspends a streaming handler, so that its cancellation can be delivered
        else:
            self._written_bytes += len(data)
            self.transport.write(data)

    def send_response(self, response: Response, request_id: str) -> None:
        self.write(self._encode_message(response.head, request_id, response.body))

    async def send_in_blocks(self, response: Response, request_id: str) -> None:
        """Send a large body with backpressure. One write would copy it, and TLS would hide how much is unsent."""
        stream = self._open_stream(response.head, request_id, chunked=False, content_type=None)
        for offset in range(0, len(response.body), BLOCK_BYTES):
            await stream.send(response.body[offset : offset + BLOCK_BYTES])

    def start_stream(
        self, content_type: str, headers: Mapping[str, str], content_length: int | None, request_id: str
    ) -> Stream:
        headers = {"Content-Type": content_type, **headers}
        if content_length is not None:
            headers["Content-Length"] = str(content_length)
        elif self._is_http10:  # it has no chunked encoding, so closing the connection ends the body
            headers |= NO_BUFFERING_HEADERS
            self.keep_alive = False
        else:
            headers |= {**NO_BUFFERING_HEADERS, "Transfer-Encoding": "chunked"}
        head = STATUS_LINES[200] + encode_headers(headers)
        chunked = "Transfer-Encoding" in headers
        return self._open_stream(head, request_id, chunked, content_type if content_length is None else None)

    def end_stream(self, stream: Stream) -> None:
        self.stream = None
        if stream.chunked:
            stream.write(b"0\r\n\r\n")

    def abort_stream(self) -> None:
        """Leave the body unterminated and close the connection, which tells the client that it is incomplete."""
        self.stream = None
        self.keep_alive = False

    def get_unsent_bytes(self) -> int:
        return self.transport.get_write_buffer_size()

    def measure_stall(self, now: float) -> float:
        """Return the seconds for which output has been pending with no progress, as sampled by calls to this method."""
        unsent_bytes = self.get_unsent_bytes()
        flushed_bytes = self._written_bytes - unsent_bytes
        if not unsent_bytes or flushed_bytes > self._flushed_bytes or not self._last_progress_time:
            self._flushed_bytes, self._last_progress_time = flushed_bytes, now
        return now - self._last_progress_time

    def _open_stream(self, head: bytes, request_id: str, chunked: bool, content_type: str | None) -> Stream:
        self.write(self._encode_message(head, request_id, b""))
        self.stream = Stream((lambda _: None) if self._omit_body else self.write, self.writable, chunked, content_type)
        return self.stream

    def _encode_message(self, head: bytes, request_id: str, body: bytes) -> bytes:
        if request_id:
            head += b"X-Request-Id: %b\r\n" % request_id.encode()
        if not self.keep_alive:
            head_end = b"Connection: close\r\n\r\n"
        elif self._is_http10:
            head_end = b"Connection: keep-alive\r\n\r\n"
        else:
            head_end = b"\r\n"
        date_header = _encode_date_header(time.time() // 1)
        return b"".join((head, self._cors_headers, date_header, head_end, b"" if self._omit_body else body))
