"""The limits of the connection layer. Sizes are in bytes, and timeouts in seconds."""

from dataclasses import dataclass

MAX_HEAD_BYTES = 64 << 10
MAX_REQUEST_LINE_BYTES = 16 << 10
MAX_HEADER_COUNT = 128
MAX_CACHED_HEADS = 512  # entries in the cache of parsed heads, and in that of routing results
MAX_CACHED_HEAD_BYTES = 2048
MIN_BODY_RATE = 4 << 10  # bytes per second
WRITE_BUFFER_BYTES = 64 << 10  # a streaming handler is suspended while more than this is unsent
BLOCK_BYTES = 128 << 10  # large responses and files are sent in blocks of this size
MAX_OVER_LIMIT_CONNECTIONS = 64  # accepted beyond max_connections, only to respond with 503
RESERVED_DESCRIPTORS = 128  # so that clients cannot prevent the restart of a child process
TLS_HANDSHAKE_TIMEOUT = 10.0
MAX_THROTTLE_SECONDS = 5.0  # the longest pause in reading after a 429 or 503
OVERLOAD_TIMEOUT = 5.0  # caps the timeouts of Limits while connections or buffer memory are scarce
LINGER_IDLE_TIMEOUT = 2.0  # a lingering close ends after this long without input
LINGER_TOTAL_TIMEOUT = 30.0


@dataclass(frozen=True, slots=True)
class Limits:
    max_body: int = 8 << 20
    max_connections: int = 10_000
    max_buffered_bytes: int = 256 << 20
    head_timeout: float = 30.0
    body_timeout: float = 30.0
    send_timeout: float = 60.0
    idle_timeout: float = 120.0
