"""Test routes on a real HttpServer, and a client that sends arbitrary bytes."""

import asyncio
import contextlib
import json
import socket
import threading
import time
from dataclasses import dataclass

import h11
import uvloop

from server.api.openai.error_format import format_openai_error
from server.errors import UnavailableError
from server.http.handler_types import CONTENT_TYPE_SSE, Response, Route
from server.http.http_errors import HttpError
from server.http.listeners import create_listeners
from server.http.server import HttpServer

LARGE_BODY = bytes(range(256)) * 40_000


class Site:
    """An HttpServer with test routes. `/wait` and `/events` block until `release_handlers` is called."""

    def __init__(self, extra_routes=(), **options):
        self.release_event = asyncio.Event()
        self.running_count = self.cancelled_count = self.sent_bytes = 0
        self.bodies = []
        self.server = HttpServer(
            [
                Route("GET", "/health", lambda _: Response(b"ok"), public=True),
                Route("GET", "/loading", lambda _: Response(b"{}", status=503), public=True),
                Route(
                    "GET",
                    "/who",
                    lambda request: Response(json.dumps([request.client_id, request.key_digest]).encode()),
                ),
                Route("GET", "/large", lambda _: Response(LARGE_BODY)),
                Route("GET", "/names/*", lambda request: Response(request.head.path.encode())),
                Route("GET", "/events", self.stream_events),
                Route("GET", "/flood", self.stream_forever),
                Route("GET", "/busy", self.raise_busy),
                Route("GET", "/bug", lambda _: {}["a secret prompt"]),
                Route("GET", "/late-bug", self.raise_async),
                Route("POST", "/echo", self.echo_body),
                Route("POST", "/wait", self.wait_for_release),
                Route("POST", "/half-close", self.wait_for_release, survives_half_close=True),
                *extra_routes,
            ],
            format_openai_error,
            **options,
        )

    def echo_body(self, request):
        self.bodies.append(request.body)
        return Response(request.body)

    def raise_busy(self, request):
        if request.head.query:
            raise HttpError(429, "Too many.", {"Retry-After": request.head.query})
        raise UnavailableError("Full \ud800.", "prompt", "server_busy")

    @contextlib.contextmanager
    def track_handler(self):
        """Count the handlers that are running, and those that were cancelled."""
        self.running_count += 1
        try:
            yield
        except asyncio.CancelledError:
            self.cancelled_count += 1
            raise
        finally:
            self.running_count -= 1

    async def wait_for_release(self, request):
        with self.track_handler():
            await self.release_event.wait()
        return Response(request.body)

    async def stream_events(self, request):
        with self.track_handler():
            stream = request.start_stream(CONTENT_TYPE_SSE)
            await stream.send(b"data: 1\n\n")
            await stream.send(b"")
            await self.release_event.wait()
            await stream.send(b"data: 2\n\n")

    async def stream_forever(self, request):
        with self.track_handler():
            stream = request.start_stream("text/plain")
            while True:
                await stream.send(b"x" * 4096)
                self.sent_bytes += 4096

    async def raise_async(self, request):
        if request.head.query:
            await request.start_stream(request.head.query).send(b"data: 1\n\n")
        raise KeyError(request.head.headers.get("x-prompt"))

    def run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def release_handlers(self):
        self.loop.call_soon_threadsafe(self.release_event.set)

    def connect(self, data=b""):
        self.clients.append(RawClient(socket.create_connection(("127.0.0.1", self.port), timeout=30)))
        return self.clients[-1].send(data)

    def request(self, *arguments, **headers):
        data = build_request(*arguments, **headers)
        return self.connect(data).read_response(data.split()[0])


@contextlib.contextmanager
def serve_site(host="127.0.0.1", **options):
    site, listeners, errors = Site(**options), create_listeners(host, 0), []
    site.port, site.loop, site.clients = listeners[0].getsockname()[1], uvloop.new_event_loop(), []
    site.loop.set_exception_handler(lambda _, context: errors.append(context))
    thread = threading.Thread(target=site.loop.run_forever, daemon=True)
    thread.start()

    async def start():
        site.server.start(*listeners)

    site.run_coroutine(start()).result()
    try:
        yield site
    finally:
        for client in site.clients:
            client.socket.close()
        if not site.server.draining:
            site.run_coroutine(site.server.drain(0)).result()
        site.loop.call_soon_threadsafe(site.loop.stop)
        thread.join()
        site.loop.close()
    assert (errors, site.server.buffer_budget.used_bytes, site.running_count, site.server.connections) == (
        [],
        0,
        0,
        set(),
    )


def build_request(request_line, body=None, **headers):
    fields = {"Host": "localhost", **{name.replace("_", "-"): value for name, value in headers.items()}}
    if body is not None:
        fields["Content-Length"] = len(body)
    lines = [
        request_line if " HTTP/" in request_line else f"{request_line} HTTP/1.1",
        *(f"{name}: {value}" for name, value in fields.items()),
    ]
    return "\r\n".join([*lines, "", ""]).encode("latin-1") + (body or b"")


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@dataclass
class RawResponse:
    status: int
    headers: dict
    body: bytes

    @property
    def error(self):
        return json.loads(self.body)["error"]


class RawClient:
    """Sends raw bytes, and parses responses with h11, which validates their framing."""

    def __init__(self, connection):
        self.socket, self.received = connection, b""

    def send(self, data):
        self.socket.sendall(data)
        return self

    def read_until(self, text):
        while text not in self.received:
            data = self.socket.recv(1 << 16)
            assert data
            self.received += data
        return self

    def read_response(self, method="GET"):
        reader, body = h11.Connection(h11.CLIENT), []
        reader.send(h11.Request(method=method, target="/", headers=[("Host", "x")]))
        reader.send(h11.EndOfMessage())
        if self.received:
            reader.receive_data(self.received)
        while not isinstance(event := reader.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                reader.receive_data(self.socket.recv(1 << 16))
            elif isinstance(event, h11.Data):
                body.append(event.data)
            else:
                head = event
        self.received = reader.trailing_data[0]
        return RawResponse(
            head.status_code, {name.decode(): value.decode() for name, value in head.headers}, b"".join(body)
        )

    def read_until_close(self):
        """Return all remaining bytes, up to the server's close."""
        return self.received + b"".join(iter(lambda: self.socket.recv(1 << 16), b""))
