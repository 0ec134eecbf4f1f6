"""An incremental HTTP/1.1 request parser. It does no I/O, and its result does not depend on how the input is split."""

import re
from enum import Enum, auto

from ..errors import InvalidRequestError
from .head_parser import FIELD_TEXT_REGEX, TOKEN_REGEX, RequestHead, parse_head, parse_header_line
from .http_errors import HttpError
from .limits import MAX_CACHED_HEAD_BYTES, MAX_CACHED_HEADS, MAX_HEAD_BYTES, MAX_REQUEST_LINE_BYTES

MAX_BLANK_LINES = 8
MAX_CHUNK_STEPS = 512  # chunk lines and payloads parsed in one call: about 0.3 ms
PLAIN_CHUNK_LINE_BYTES = 8  # a chunk size line's bytes beyond this count as an extension
HEAD_START = re.compile(TOKEN_REGEX.encode())
HEAD_END = re.compile(rb"\n(?:(?<!\r\n)|\r\n)")  # a bare LF, or the empty line
CHUNK_LINE = re.compile(rf"([0-9A-Fa-f]+)(?:;{FIELD_TEXT_REGEX})?")


class ChunkState(Enum):
    SIZE = auto()
    DATA = auto()
    TRAILER = auto()


class RequestParser:
    """Append input to `buffer`, then call `read_head` and `read_body` alternately. Each returns None until complete.

    A RequestError from either is fatal to the connection. Parsers may share one `head_cache`.
    """

    def __init__(self, max_body: int, head_cache: dict[bytes, RequestHead]) -> None:
        self.buffer = bytearray()
        self.decoded_chunks = bytearray()  # the decoded part of a chunked body
        self.yielded = False  # `read_body` stopped at MAX_CHUNK_STEPS, and can continue without new input
        self._max_body, self._head_cache = max_body, head_cache
        self._scan_offset = 0  # avoids quadratic rescanning of a line that arrives byte by byte
        self._blank_line_count = 0
        self._chunk_state = ChunkState.SIZE
        self._chunk_size = 0
        self._chunk_metadata_bytes = 0  # bytes of chunk extensions and trailers

    def read_head(self) -> RequestHead | None:
        buffer = self.buffer
        while buffer.startswith(b"\r\n") and self._blank_line_count < MAX_BLANK_LINES:
            del buffer[:2]
            self._blank_line_count += 1
        if b"\r".startswith(buffer):  # nothing, or half of a blank line
            return None
        if not HEAD_START.match(buffer, 0, 1):
            raise InvalidRequestError("This is not an HTTP request. Is the client using https:// on a plain port?")
        if len(buffer) >= MAX_REQUEST_LINE_BYTES and buffer.find(b"\n", 0, MAX_REQUEST_LINE_BYTES) < 0:
            raise HttpError(414, f"The request line is longer than {MAX_REQUEST_LINE_BYTES} bytes.")
        if not (end := HEAD_END.search(buffer, self._scan_offset, MAX_HEAD_BYTES)):
            if len(buffer) >= MAX_HEAD_BYTES:
                raise HttpError(431, f"The request's headers are longer than {MAX_HEAD_BYTES} bytes.")
            self._scan_offset = max(len(buffer) - 2, 0)
            return None
        if end[0] == b"\n":
            raise InvalidRequestError("Each line of the request's head must end with CR LF, not a bare LF.")
        data = bytes(buffer[: end.end()])
        head = self._head_cache.get(data) or self._cache_head(data, parse_head(data))
        del buffer[: head.size]
        self._scan_offset = self._blank_line_count = self._chunk_metadata_bytes = 0
        return head

    def read_body(self, head: RequestHead) -> bytes | None:
        if head.content_length is None:
            return self._read_chunks()
        self._check_body_size(head.content_length)
        if len(self.buffer) < head.content_length:
            return None
        body = bytes(memoryview(self.buffer)[: head.content_length])
        del self.buffer[: head.content_length]
        return body

    def clear(self) -> None:
        self.buffer.clear()
        self.decoded_chunks.clear()

    def _cache_head(self, data: bytes, head: RequestHead) -> RequestHead:
        if head.size <= MAX_CACHED_HEAD_BYTES:
            if len(self._head_cache) >= MAX_CACHED_HEADS:
                self._head_cache.clear()
            self._head_cache[data] = head
        return head

    def _check_body_size(self, size: int) -> None:
        if size > self._max_body:
            raise HttpError(413, f"The request's body is larger than the limit of {self._max_body} bytes.")

    def _read_chunks(self) -> bytes | None:
        self.yielded = False
        for _ in range(MAX_CHUNK_STEPS):
            if self._chunk_state is ChunkState.DATA:
                if not self._read_chunk_data():
                    return None
            elif (line := self._read_line()) is None:
                return None
            elif self._chunk_state is ChunkState.SIZE:
                self._start_chunk(line)
            elif line:
                parse_header_line(line)  # a trailer is validated, then dropped (RFC 9112, 7.1.2)
            else:
                body, self._chunk_state = bytes(self.decoded_chunks), ChunkState.SIZE
                self.decoded_chunks.clear()
                return body
        self.yielded = True
        return None

    def _read_line(self) -> str | None:
        exempt_bytes = PLAIN_CHUNK_LINE_BYTES if self._chunk_state is ChunkState.SIZE else 0
        max_line_bytes = MAX_HEAD_BYTES - self._chunk_metadata_bytes + exempt_bytes + 2
        end = self.buffer.find(b"\n", self._scan_offset, max_line_bytes)
        if end < 0:
            if len(self.buffer) >= max_line_bytes:
                raise HttpError(
                    413, f"The body's chunk extensions and trailers are longer than {MAX_HEAD_BYTES} bytes."
                )
            self._scan_offset = len(self.buffer)
            return None
        line = self.buffer[:end].decode("latin-1")
        if not line.endswith("\r"):
            raise InvalidRequestError("Each line of a chunked body must end with CR LF, not a bare LF.")
        del self.buffer[: end + 1]
        self._scan_offset = 0
        self._chunk_metadata_bytes += max(end - 1 - exempt_bytes, 0)
        return line[:-1]

    def _start_chunk(self, line: str) -> None:
        if not (match := CHUNK_LINE.fullmatch(line)):
            raise InvalidRequestError("A chunk of the body does not start with its size in hexadecimal.")
        self._chunk_size = int(match[1], 16) if len(match[1]) <= 16 else 16**16
        self._check_body_size(len(self.decoded_chunks) + self._chunk_size)
        self._chunk_state = ChunkState.DATA if self._chunk_size else ChunkState.TRAILER

    def _read_chunk_data(self) -> bool:
        buffer, size = self.buffer, self._chunk_size
        if len(buffer) < size + 2:
            return False
        if not buffer.startswith(b"\r\n", size):
            raise InvalidRequestError("A chunk of the body is not as long as its size says.")
        self.decoded_chunks += buffer[:size]
        del buffer[: size + 2]
        self._chunk_state = ChunkState.SIZE
        return True
