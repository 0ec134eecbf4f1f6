"""Accepts connections, holds their shared state, and drains them at shutdown."""

import asyncio
import contextlib
import logging
import resource
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable, Iterable

from ..errors import RequestError, UnavailableError
from .access import AccessControl
from .connection import Connection
from .flow_control import BufferBudget
from .handler_types import ErrorFormatter, Handler, Route
from .head_parser import RequestHead
from .limits import MAX_OVER_LIMIT_CONNECTIONS, RESERVED_DESCRIPTORS, TLS_HANDSHAKE_TIMEOUT, Limits
from .listeners import IPV4_LOOPBACK, IPV6_LOOPBACK
from .router import Router

log = logging.getLogger("tokenweir.http")

ACCEPTS_PER_ITERATION = 16
TIMEOUT_CHECKS_PER_ITERATION = 128
TIMEOUT_CHECK_INTERVAL = 1.0
POLL_INTERVAL = 0.05
SLOW_CALLBACK_SECONDS = 0.005


def _raise_descriptor_limit(requested_limit: int) -> int:
    """Raise the soft RLIMIT_NOFILE towards `requested_limit`, and return how much of that is available."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    # A negative limit means unlimited.
    available_limit = min(requested_limit, hard_limit) if hard_limit >= 0 else requested_limit
    if 0 <= soft_limit < requested_limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (available_limit, hard_limit))
    return available_limit


class HttpServer:
    """Accepts connections and serves the routes on them.

    `format_error` is the default, for routes that have none and for requests that match no route.
    """

    def __init__(
        self,
        routes: Iterable[Route],
        format_error: ErrorFormatter,
        access: AccessControl | None = None,
        file_handler: Handler | None = None,
        limits: Limits | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.router = Router(routes, access or AccessControl(), file_handler, format_error)
        self.limits = limits or Limits()
        self.max_connections = self.limits.max_connections
        self.buffer_budget = BufferBudget(max(self.limits.max_buffered_bytes, 2 * self.limits.max_body))
        self.clock: Callable[[], float] = time.monotonic
        self.head_cache: dict[bytes, RequestHead] = {}
        self.connections: set[Connection] = set()
        self.near_connection_limit = self.draining = False
        self.url = ""
        self._tls = tls
        self._handshake_tasks: set[asyncio.Task[None]] = set()
        self._deferred_callbacks: deque[Callable[[], None]] = deque()
        self._last_warning_time = float("-inf")

    def start(self, *listeners: socket.socket) -> None:
        extra_descriptors = RESERVED_DESCRIPTORS + MAX_OVER_LIMIT_CONNECTIONS
        descriptor_limit = _raise_descriptor_limit(self.max_connections + extra_descriptors)
        connection_capacity = max(descriptor_limit - extra_descriptors, descriptor_limit // 4)
        self.max_connections = min(self.max_connections, connection_capacity)
        host, port = listeners[0].getsockname()[:2]
        self.url = f"{'https' if self._tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
        self._listeners = listeners
        self._timeout_task = asyncio.create_task(self._enforce_timeouts())
        for listener in listeners:
            self._resume_accepting(listener)

    def cancel_handlers(self, reason: RequestError) -> None:
        """Fail every running handler with `reason`, except those that survive a half-close."""
        for connection in self.connections:
            if connection.handler_task and not connection.handler_task.survives_half_close:
                connection.handler_task.cancel(reason)

    async def drain(self, grace_seconds: float) -> None:
        """Reject new requests, wait up to `grace_seconds` for the accepted ones, and close all connections.

        The listeners stay open during the wait, so that a health check learns of the shutdown.
        """
        self.draining = True
        for connection in self.connections:
            if connection.handler_task:
                connection.writer.keep_alive = False
        await _wait_until(lambda: not self._has_unfinished_responses(), grace_seconds)
        self._timeout_task.cancel()
        for listener in self._listeners:
            asyncio.get_running_loop().remove_reader(listener)
            listener.close()
        for task in self._handshake_tasks:
            task.cancel()
        reason = UnavailableError("The server shut down before the response was complete.", code="shutting_down")
        for connection in list(self.connections):
            connection.shut_down(reason)
        await _wait_until(lambda: not self.connections, 1)
        for connection in list(self.connections):
            connection.writer.transport.abort()

    def _has_unfinished_responses(self) -> bool:
        return any(connection.handler_task or connection.writer.get_unsent_bytes() for connection in self.connections)

    def call_later(self, delay: float, callback: Callable[[], None]) -> None:
        """Run `callback` after `delay` seconds.

        With a delay of 0, callbacks run in FIFO order, one per loop iteration, so heavy clients cannot starve others.
        """
        if delay:
            asyncio.get_running_loop().call_later(delay, callback)
            return
        if not self._deferred_callbacks:
            asyncio.get_running_loop().call_soon(self._run_deferred_callback)
        self._deferred_callbacks.append(callback)

    def _run_deferred_callback(self) -> None:
        loop, start_time = asyncio.get_running_loop(), time.thread_time()
        try:
            self._deferred_callbacks[0]()  # popped afterwards, so that a nested call_later schedules no second run
        finally:
            self._deferred_callbacks.popleft()
            # Parsing a large body cannot be interrupted, so other work gets equal time before the next callback.
            if self._deferred_callbacks and (cpu_seconds := time.thread_time() - start_time) > SLOW_CALLBACK_SECONDS:
                loop.call_later(cpu_seconds, self._run_deferred_callback)
            elif self._deferred_callbacks:
                loop.call_soon(self._run_deferred_callback)

    async def _enforce_timeouts(self) -> None:
        while True:
            await asyncio.sleep(TIMEOUT_CHECK_INTERVAL)
            for index, connection in enumerate(list(self.connections)):
                if index % TIMEOUT_CHECKS_PER_ITERATION == 0:
                    await asyncio.sleep(0)
                self.near_connection_limit = self._count_connections() > self.max_connections * 0.9
                if connection in self.connections:
                    connection.check_timeouts(self.clock())

    # loop.create_server is not used, because it can neither count TLS handshakes nor stop accepting at the limit.

    def _count_connections(self) -> int:
        return len(self.connections) + len(self._handshake_tasks)

    def _accept_connections(self, listener: socket.socket) -> None:
        for _ in range(ACCEPTS_PER_ITERATION):
            if self._count_connections() >= self.max_connections + MAX_OVER_LIMIT_CONNECTIONS:
                self._pause_accepting(listener, f"the limit of {self.max_connections} connections is reached")
                return
            try:
                client_socket, address = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:  # usually EMFILE or ENFILE
                self._pause_accepting(listener, str(error.strerror))
                return
            # Alternating between the loopback addresses must not double a client's share of the queue.
            peer_address = IPV4_LOOPBACK if address[0] == IPV6_LOOPBACK else address[0]
            connection = Connection(self, peer_address, over_limit=self._count_connections() >= self.max_connections)
            task = asyncio.create_task(self._open_connection(client_socket, connection))
            self._handshake_tasks.add(task)
            task.add_done_callback(self._handshake_tasks.discard)

    async def _open_connection(self, client_socket: socket.socket, connection: Connection) -> None:
        handshake_timeout, shutdown_timeout = (
            (TLS_HANDSHAKE_TIMEOUT, self.limits.send_timeout) if self._tls else (None, None)
        )
        with contextlib.suppress(OSError):  # a failed handshake is not logged, because any client can cause one
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection,
                client_socket,
                ssl=self._tls,
                ssl_handshake_timeout=handshake_timeout,
                ssl_shutdown_timeout=shutdown_timeout,
            )

    def _pause_accepting(self, listener: socket.socket, reason: str) -> None:
        """Leave new connections in the kernel's backlog for POLL_INTERVAL, and log `reason` at most once a minute."""
        if self.clock() - self._last_warning_time > 60:
            self._last_warning_time = self.clock()
            log.warning("new connections must wait: %s", reason)
        asyncio.get_running_loop().remove_reader(listener)
        self.call_later(POLL_INTERVAL, lambda: self._resume_accepting(listener))

    def _resume_accepting(self, listener: socket.socket) -> None:
        if listener.fileno() >= 0:
            asyncio.get_running_loop().add_reader(listener, self._accept_connections, listener)


async def _wait_until(condition: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(POLL_INTERVAL)
