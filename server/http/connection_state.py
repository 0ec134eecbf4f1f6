"""The states of a client connection, and the transitions between them."""

from enum import IntEnum, auto


class ConnectionState(IntEnum):  # unlike Enum, IntEnum is hashed in C
    IDLE = auto()  # between requests, with no input buffered and no backpressure; enables the cached-head fast path
    READING_HEAD = auto()  # the next head is incomplete, or flow control delays its parsing
    READING_BODY = auto()  # the head is parsed and routed, and the body is incomplete
    HANDLING = auto()  # a HandlerTask is running; pipelined input is buffered but not parsed
    CLOSING = auto()  # no more responses; pending output is flushed and input is discarded
    CLOSED = auto()  # the transport is gone; a cancelled HandlerTask may still be unwinding


IDLE, READING_HEAD, READING_BODY, HANDLING, CLOSING, CLOSED = ConnectionState

# A handler that returns a small response synchronously causes no transition to HANDLING.
STATE_TRANSITIONS = {
    IDLE: {READING_HEAD, HANDLING, CLOSING, CLOSED},
    READING_HEAD: {IDLE, READING_BODY, HANDLING, CLOSING, CLOSED},
    READING_BODY: {READING_HEAD, CLOSING, CLOSED},
    HANDLING: {READING_HEAD, CLOSED},
    CLOSING: {CLOSED},
    CLOSED: set(),
}
PARSING_STATES = {IDLE, READING_HEAD, READING_BODY}
SHUTDOWN_STATES = {CLOSING, CLOSED}
