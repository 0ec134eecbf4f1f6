"""One client connection: parses its requests, dispatches them one at a time, and enforces the timeouts."""

import asyncio
import math
import random
from collections.abc import Callable
from functools import partial
from typing import Protocol, cast

from ..errors import InvalidRequestError, RequestError, UnavailableError
from .connection_state import (
    CLOSED,
    CLOSING,
    HANDLING,
    IDLE,
    PARSING_STATES,
    READING_BODY,
    READING_HEAD,
    SHUTDOWN_STATES,
    STATE_TRANSITIONS,
    ConnectionState,
)
from .flow_control import BufferBudget, FlowControl
from .handler_task import HandlerTask, to_client_error
from .handler_types import (
    RETRYABLE_STATUSES,
    PendingResponse,
    Request,
    Response,
    Route,
    build_error_response,
    generate_request_id,
)
from .head_parser import RequestHead
from .http_errors import HttpError
from .limits import (
    BLOCK_BYTES,
    LINGER_IDLE_TIMEOUT,
    LINGER_TOTAL_TIMEOUT,
    MAX_CACHED_HEAD_BYTES,
    MAX_HEAD_BYTES,
    MAX_THROTTLE_SECONDS,
    MIN_BODY_RATE,
    OVERLOAD_TIMEOUT,
    Limits,
)
from .parser import RequestParser
from .router import Router, RoutingResult
from .writer import ResponseWriter

# Beyond either bound, a connection yields the event loop to the others.
MAX_REQUESTS_PER_ITERATION = 16
LARGE_READ_BYTES = 16 << 10


class ConnectionManager(Protocol):
    """The state that all connections share. `HttpServer` implements it."""

    router: Router
    limits: Limits
    max_connections: int
    buffer_budget: BufferBudget
    clock: Callable[[], float]
    head_cache: dict[bytes, RequestHead]
    connections: set["Connection"]
    near_connection_limit: bool
    draining: bool

    def call_later(self, delay: float, callback: Callable[[], None]) -> None: ...


class Connection(asyncio.Protocol):
    """connection_state.py defines the states. With `over_limit`, the first request gets a 503 and ends it."""

    writer: ResponseWriter
    _flow: FlowControl

    def __init__(self, server: ConnectionManager, address: str, over_limit: bool = False) -> None:
        self.state = READING_HEAD if over_limit else IDLE  # the fast path does not check the limit
        self.handler_task: HandlerTask | None = None
        self._server, self._address, self._over_limit = server, address, over_limit
        self._parser = RequestParser(server.limits.max_body, server.head_cache)
        self._incomplete_request: tuple[RequestHead, RoutingResult] | None = None  # routed, but not yet dispatched
        self._waiting_since = server.clock()  # the start of the current state's timeout
        self._closing_since = math.inf

    def _set_state(self, state: ConnectionState) -> None:
        assert state in STATE_TRANSITIONS[self.state], f"invalid transition from {self.state.name} to {state.name}"
        self.state = state

    # asyncio.Protocol callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.writer = ResponseWriter(cast(asyncio.Transport, transport))
        self._flow = FlowControl(self.writer.transport, self._server.buffer_budget)
        self._server.connections.add(self)

    def data_received(self, data: bytes) -> None:
        server, state = self._server, self.state
        if state is IDLE and len(data) <= MAX_CACHED_HEAD_BYTES:
            head = server.head_cache.get(data)
            if head and head.content_length == 0:  # fast path: a repeated request, such as a health check
                self._dispatch_request(head, self._route_request(head), b"")
                if self.state is not IDLE:
                    self._apply_flow_control()
                return
        if state is IDLE or state in SHUTDOWN_STATES:
            self._waiting_since = server.clock()
        elif state is READING_BODY:  # each byte extends the timeout by 1 / MIN_BODY_RATE seconds
            self._waiting_since = min(server.clock(), self._waiting_since + len(data) / MIN_BODY_RATE)
        if state is READING_BODY or self.writer.keep_alive:
            self._parser.buffer += data
        if len(data) > LARGE_READ_BYTES:
            self._throttle_reading()
        self._process_input()

    def eof_received(self) -> bool:
        self._flow.eof_received = True
        if self.state in SHUTDOWN_STATES:
            self.writer.transport.close()
        else:
            self._process_input()
        return self.writer.transport.can_write_eof()  # TLS cannot stay half open

    def connection_lost(self, exc: Exception | None) -> None:
        self._set_state(CLOSED)
        self._cancel_requests(InvalidRequestError("The client disconnected."))
        self._apply_flow_control()
        if not self.handler_task:
            self._server.connections.discard(self)

    def pause_writing(self) -> None:
        self._disable_fast_path()
        self.writer.writable.clear()

    def resume_writing(self) -> None:
        self.writer.writable.set()
        if not self.handler_task:
            self._throttle_reading()  # its end resumes the parsing of pipelined requests

    # Called by HttpServer

    def shut_down(self, reason: RequestError) -> None:
        """Fail a running handler with `reason`, and close the connection after that response."""
        self._cancel_requests(reason)
        if self.state in PARSING_STATES:
            self._close(linger=False)

    def check_timeouts(self, now: float) -> None:
        """Enforce the current state's timeout. Polling this once a second avoids a timer for each request."""
        limits, transport = self._server.limits, self.writer.transport
        unsent_bytes = self.writer.get_unsent_bytes()
        if unsent_bytes or self._flow.buffered_bytes:
            self._update_buffered_bytes()
        max_timeout = OVERLOAD_TIMEOUT if self._is_overloaded() else math.inf
        send_timeout = min(limits.send_timeout, max_timeout)
        elapsed = now - self._waiting_since
        if self.writer.measure_stall(now) > send_timeout:
            transport.abort()
        elif self.handler_task or unsent_bytes:
            self._waiting_since = now
        elif self._flow.throttled_since is not None:
            pass  # the client is waiting for the server
        elif self.state is CLOSING:
            if elapsed > send_timeout:
                transport.abort()
            elif elapsed > LINGER_IDLE_TIMEOUT or now - self._closing_since > LINGER_TOTAL_TIMEOUT:
                transport.close()
        elif self.state is READING_BODY:
            if elapsed > min(limits.body_timeout, max_timeout):
                message = f"The request's body arrived at under {MIN_BODY_RATE} bytes a second."
                self._reject_and_close(HttpError(408, message))
        elif self._parser.buffer:
            head_timeout = min(limits.head_timeout, max_timeout)
            if elapsed > head_timeout:
                self._reject_and_close(HttpError(408, f"The request's head did not arrive within {head_timeout:g} s."))
        elif elapsed > min(limits.idle_timeout, max_timeout):
            self._close(linger=False)

    def _is_overloaded(self) -> bool:
        """Whether the server is short of connections, or of memory that this connection uses."""
        uses_scarce_memory = self._flow.buffered_bytes > MAX_HEAD_BYTES and self._server.buffer_budget.is_low()
        return self._over_limit or self._server.near_connection_limit or uses_scarce_memory

    # Parsing and dispatching

    def _process_input(self) -> None:
        """Dispatch buffered requests until the input runs out or the connection blocks."""
        self._disable_fast_path()
        try:
            for _ in range(MAX_REQUESTS_PER_ITERATION):
                if self._is_blocked() or not self._read_request():
                    break
            else:
                self._throttle_reading()
        except RequestError as error:
            self._reject_and_close(error)
        self._apply_flow_control()

    def _is_blocked(self) -> bool:
        throttled = self._flow.throttled_since is not None
        return self.state not in PARSING_STATES or throttled or not self.writer.writable.is_set()

    def _read_request(self) -> bool:
        """Parse as much of one request as is buffered. Return True if it was complete, and so dispatched."""
        is_new_request = not self._incomplete_request
        if not self._incomplete_request:
            if not (head := self._parser.read_head()):
                return False
            self._incomplete_request = head, self._route_request(head)
            self._waiting_since = self._server.clock()
        head, routing = self._incomplete_request
        if routing.rejection and head.content_length != 0:  # never buffer the body of a rejected request
            self._reject_and_close(routing.rejection)
            return False
        if (body := self._parser.read_body(head)) is None:
            if is_new_request:
                self._set_state(READING_BODY)
                if head.expects_continue:
                    self.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            if self._parser.yielded:
                self._throttle_reading()
            return False
        self._incomplete_request = None
        if not is_new_request:
            self._set_state(READING_HEAD)
        self._dispatch_request(head, routing, body)
        return True

    def _route_request(self, head: RequestHead) -> RoutingResult:
        routing = self._server.router.resolve_route(head)
        self.writer.begin_response(head, routing.cors_headers)
        if self._over_limit:
            self.writer.keep_alive = False
            message = f"The server is at its limit of {self._server.max_connections} connections."
            rejection = build_error_response(UnavailableError(message, code="server_busy"), routing.format_error)
            return RoutingResult(routing.format_error, rejection=rejection)
        return routing

    def _dispatch_request(self, head: RequestHead, routing: RoutingResult, body: bytes) -> None:
        route = routing.route
        request = Request(head, body, routing.key_digest or self._address, routing.key_digest, self.writer)
        try:
            if not route:
                result: Response | PendingResponse = cast(Response, routing.rejection)
                request.assigned_id = generate_request_id()
            elif self._server.draining and not route.public:
                raise UnavailableError("The server is shutting down.", code="shutting_down")
            else:
                result = route.handler(request)
        except Exception as error:
            result = build_error_response(to_client_error(error, request), routing.format_error)
            request.assigned_id = request.id
        if isinstance(result, Response) and len(result.body) <= BLOCK_BYTES:
            self.writer.send_response(result, request.assigned_id)
            self._finish_request(route, result)
            return
        survives_half_close = isinstance(result, Response) or bool(route and route.survives_half_close)
        on_done = partial(self._on_handler_done, route)
        self._set_state(HANDLING)
        self.handler_task = HandlerTask(
            result, request, survives_half_close, routing.format_error, self.writer, on_done
        )

    def _on_handler_done(self, route: Route | None, response: Response | None) -> None:
        self.handler_task = None
        if self.state is HANDLING:
            self._set_state(READING_HEAD)
        self._finish_request(route, response)
        self._process_input()
        if self.state is CLOSED:
            self._server.connections.discard(self)

    def _finish_request(self, route: Route | None, response: Response | None) -> None:
        self._waiting_since = self._server.clock()
        if not self.writer.keep_alive:
            self._close(linger=self.writer.transport.can_write_eof())
        elif response and response.status in RETRYABLE_STATUSES and route and not route.public:
            # Load generators retry immediately, and rejecting every retry would take CPU time from the model.
            # The delay is at most Retry-After, so it costs a compliant client nothing. Jitter spreads the others.
            delay = min(float(response.headers.get("Retry-After", 1)), MAX_THROTTLE_SECONDS)
            self._throttle_reading(delay * random.uniform(0.7, 1))

    def _reject_and_close(self, rejection: RequestError | Response) -> None:
        """Respond to a request that was not read to its end, after which the next request cannot be framed."""
        if self._incomplete_request:
            _, routing = self._incomplete_request
            format_error = routing.format_error
        else:
            self.writer.begin_unparsed_response(self._parser.buffer)
            format_error = self._server.router.default_format_error
        response = rejection if isinstance(rejection, Response) else build_error_response(rejection, format_error)
        self.writer.keep_alive = False
        self.writer.send_response(response, generate_request_id())
        self._close(linger=True)

    # Flow control

    def _apply_flow_control(self) -> None:
        """Handle the end of input, enforce the buffer limits, and pause or resume reading. Runs after each event."""
        parser, budget, task = self._parser, self._server.buffer_budget, self.handler_task
        if self._flow.eof_received:
            if task and not task.survives_half_close:
                message = "The client closed its sending side, which cancels the request."
                self._cancel_requests(InvalidRequestError(message))
            elif not self._is_blocked():
                self._close(linger=False)

        self._update_buffered_bytes()
        input_bytes = len(parser.buffer) + len(parser.decoded_chunks)
        over_budget = input_bytes > 0 and budget.is_exceeded_by(input_bytes)
        if task and (over_budget or input_bytes > self._server.limits.max_body + BLOCK_BYTES):
            self._discard_input()
        elif over_budget:
            message = f"The server is at its limit of {budget.max_bytes} buffered bytes."
            self._reject_and_close(UnavailableError(message, code="server_busy"))

        blocked = self._is_blocked()
        if self.state is READING_HEAD and not (blocked or parser.buffer or self._over_limit):
            self._set_state(IDLE)
        # Reading continues while a cancellable handler runs, because only a read detects a disconnect.
        backpressure = blocked and len(parser.buffer) > MAX_HEAD_BYTES and (not task or task.survives_half_close)
        self._flow.update_reading(backpressure)

    def _update_buffered_bytes(self) -> None:
        byte_count = len(self._parser.buffer) + len(self._parser.decoded_chunks)
        if self.handler_task:
            byte_count += self.handler_task.buffered_bytes
        if self.state is not CLOSED:
            byte_count += self.writer.get_unsent_bytes()
        if byte_count != self._flow.buffered_bytes:
            self._flow.set_buffered_bytes(byte_count)

    def _disable_fast_path(self) -> None:
        if self.state is IDLE:
            self._set_state(READING_HEAD)

    def _throttle_reading(self, delay: float = 0) -> None:
        """Stop reading and parsing for `delay` seconds or, with 0, until the other connections have run."""
        if self._flow.throttled_since is None:
            self._disable_fast_path()
            self._flow.throttled_since = self._server.clock()
            self._server.call_later(delay, self._end_throttling)

    def _end_throttling(self) -> None:
        assert self._flow.throttled_since is not None
        now = self._server.clock()
        throttled_seconds = now - self._flow.throttled_since  # does not count towards the client's timeout
        self._waiting_since = min(now, self._waiting_since + throttled_seconds)
        self._flow.throttled_since = None
        self._process_input()

    # Closing

    def _cancel_requests(self, reason: RequestError) -> None:
        self._discard_input()
        if self.handler_task:
            self.handler_task.cancel(reason)

    def _discard_input(self) -> None:
        """Drop buffered and future input, which makes the current response the last."""
        self.writer.keep_alive = False
        self._incomplete_request = None
        self._parser.clear()
        self._update_buffered_bytes()

    def _close(self, linger: bool) -> None:
        """Close the transport. With `linger`, half-close it and keep discarding input.

        Closing with unread input sends a TCP reset, which can make the client lose the response.
        """
        transport = self.writer.transport
        self._discard_input()
        if self.state not in SHUTDOWN_STATES:
            self._set_state(CLOSING)
            self._closing_since = self._waiting_since = self._server.clock()
        if self._flow.eof_received or not linger or transport.is_closing():
            transport.close()
        elif transport.can_write_eof():
            transport.write_eof()
