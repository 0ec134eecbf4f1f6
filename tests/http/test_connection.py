"""A connection's states, timeouts and flow control, on a fake transport and clock."""

import asyncio
import re
from random import Random

import pytest

from server.http.connection import Connection
from server.http.connection_state import CLOSED, CLOSING, HANDLING, IDLE, READING_BODY, READING_HEAD
from server.http.limits import WRITE_BUFFER_BYTES
from tests.http.sites import Site, build_request


class FakeTransport:
    """An asyncio transport with a simulated client and clock. With `auto_flush` off, the client reads nothing."""

    def __init__(self, loop):
        self.site, self.loop = Site(), loop
        self.now, self.timers, self.writes = 1000.0, [], []
        self.unsent_bytes, self.auto_flush = 0, True
        self.errors = []
        loop.set_exception_handler(lambda _, context: self.errors.append(context))
        self.reading, self.closed, self.half_closed = True, False, False
        self.site.server.clock = lambda: self.now
        self.site.server.call_later = lambda seconds, callback: self.timers.append((self.now + seconds, callback))
        self.connection = Connection(self.site.server, "10.0.0.1")
        self.connection.connection_made(self)

    def send(self, data):
        assert self.reading and not self.closed
        self.run_action(lambda: self.connection.data_received(data))

    def flush(self, byte_count):
        self.unsent_bytes -= byte_count
        if not self.unsent_bytes:
            self.run_action(self.connection.resume_writing)

    def advance_clock(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.run_action(lambda: self.closed or self.connection.check_timeouts(self.now))

    def run_action(self, action):
        async def run():
            action()
            while due_timers := [timer for timer in self.timers if timer[0] <= self.now]:
                self.timers.remove(due_timers[0])
                due_timers[0][1]()
            for _ in range(5):
                await asyncio.sleep(0)

        self.loop.run_until_complete(run())

    @property
    def statuses(self):
        return [int(status) for status in re.findall(rb"HTTP/1.1 (\d+)", b"".join(self.writes))]

    def write(self, data):
        assert not self.half_closed
        self.writes.append(data)
        self.unsent_bytes += 0 if self.auto_flush else len(data)
        if self.unsent_bytes > WRITE_BUFFER_BYTES:
            self.connection.pause_writing()

    def abort(self):
        if not self.closed:
            self.closed = True
            self.loop.call_soon(self.connection.connection_lost, None)

    close = abort

    def write_eof(self):
        self.half_closed = True

    def pause_reading(self):
        self.reading = False

    def resume_reading(self):
        self.reading = True

    def is_closing(self):
        return self.closed

    def can_write_eof(self):
        return True

    def get_write_buffer_size(self):
        return self.unsent_bytes

    def set_write_buffer_limits(self, high):
        assert high == WRITE_BUFFER_BYTES


@pytest.fixture
def transport():
    transport = FakeTransport(asyncio.new_event_loop())
    yield transport
    transport.run_action(transport.abort)
    transport.loop.close()
    assert (transport.site.server.buffer_budget.used_bytes, transport.site.server.connections, transport.errors) == (
        0,
        set(),
        [],
    )


def test_a_request_passes_through_each_state(transport):
    data = build_request("POST /wait", b"ab")
    states = [transport.connection.state]
    for action in (
        lambda: transport.connection.data_received(data[:5]),
        lambda: transport.connection.data_received(data[5:-1]),
        lambda: transport.connection.data_received(data[-1:]),
        transport.site.release_event.set,
        lambda: transport.connection.data_received(build_request("GET /health", Connection="close")),
        transport.abort,
    ):
        transport.run_action(action)
        states.append(transport.connection.state)
    assert states == [IDLE, READING_HEAD, READING_BODY, HANDLING, IDLE, CLOSING, CLOSED]


@pytest.mark.parametrize("suffix", [b"", b"\r\n"])
def test_an_idle_connection_closes_without_a_response_after_the_idle_timeout(transport, suffix):
    for seconds in (5, 15, 60, 100):
        transport.advance_clock(seconds)
        transport.send(build_request("GET /health") + suffix)
    transport.advance_clock(120)
    assert not transport.closed
    transport.advance_clock(1)
    assert transport.closed and transport.statuses == [200] * 4


def test_a_slow_head_gets_408(transport):
    transport.advance_clock(100)
    for byte in build_request("GET /health")[:30]:
        transport.send(bytes([byte]))
        transport.advance_clock(1)
    assert transport.statuses == []
    transport.advance_clock(1)
    assert transport.statuses == [408] and transport.half_closed


@pytest.mark.parametrize(("rate", "status"), [(10, 408), (5000, 200)])
def test_a_body_below_the_min_rate_gets_408(transport, rate, status):
    transport.send(build_request("POST /echo", Content_Length=rate * 100))
    for _ in range(100):
        if not transport.statuses:
            transport.send(bytes(rate))
            transport.advance_clock(1)
    assert (transport.statuses, bool(transport.site.bodies)) == ([status], status == 200)


def test_a_fast_start_does_not_extend_the_body_timeout(transport):
    transport.send(build_request("POST /echo", Content_Length=8 << 20))
    transport.send(bytes(7 << 20))
    transport.advance_clock(31)
    assert transport.statuses == [408]


def test_no_timeout_applies_while_a_handler_runs(transport):
    transport.send(build_request("POST /wait") + b"GET /hea")
    transport.advance_clock(1000)
    transport.run_action(transport.site.release_event.set)
    transport.advance_clock(20)
    transport.send(build_request("GET /health")[8:])
    assert transport.statuses == [200, 200]


@pytest.mark.parametrize(("sending", "seconds"), [(False, 3), (True, 31)])
def test_lingering_is_bounded(transport, sending, seconds):
    transport.send(build_request("POST /echo", Content_Length=10**12))
    for _ in range(seconds):
        assert transport.half_closed and not transport.closed and transport.site.server.buffer_budget.used_bytes == 0
        if sending:
            transport.send(bytes(1000))
        transport.advance_clock(1)
    assert transport.closed


@pytest.mark.parametrize(("path", "seconds"), [("/busy", 1), ("/busy?2", 2), ("/busy?3600", 5)])
def test_a_connection_is_throttled_after_429_or_503(transport, path, seconds):
    transport.send(build_request(f"GET {path}") + build_request("GET /health"))
    transport.advance_clock(seconds // 2)
    assert len(transport.statuses) == 1 and not transport.reading
    transport.advance_clock(seconds - seconds // 2)
    assert transport.statuses[1] == 200 and transport.reading and not transport.half_closed
    transport.send(build_request(f"GET {path}"))  # served by the cached-head fast path
    assert not transport.reading


def test_a_failing_health_check_is_not_throttled(transport):
    transport.send(build_request("GET /loading") * 2)
    assert transport.statuses == [503, 503] and transport.reading


def test_a_send_is_one_write(transport):
    transport.send(build_request("GET /events"))
    assert transport.writes[1:] == [b"9\r\ndata: 1\n\n\r\n"]


def test_a_stalled_reader_has_a_bounded_buffer_and_times_out(transport):
    transport.auto_flush = False
    transport.send(build_request("GET /flood"))
    transport.advance_clock(60)
    assert (
        not transport.closed
        and WRITE_BUFFER_BYTES < transport.site.server.buffer_budget.used_bytes < 2 * WRITE_BUFFER_BYTES
    )
    transport.advance_clock(2)
    assert transport.closed and transport.site.cancelled_count == 1


def test_a_slow_reader_does_not_time_out(transport):
    transport.auto_flush = False
    transport.send(build_request("GET /large"))
    for _ in range(5):
        transport.advance_clock(50)
        transport.flush(transport.unsent_bytes)
    assert not transport.closed


def test_a_stalled_reader_times_out_sooner_when_the_buffer_budget_is_low(transport):
    transport.auto_flush, transport.site.server.buffer_budget.max_bytes = False, 10 << 20
    transport.send(build_request("GET /large"))
    transport.advance_clock(7)
    assert transport.closed


def test_pipelining_without_reading_causes_backpressure(transport):
    transport.auto_flush = False
    transport.send(build_request("GET /health") * 5000)
    assert transport.unsent_bytes < 2 * WRITE_BUFFER_BYTES and not transport.reading
    transport.auto_flush = True
    transport.flush(transport.unsent_bytes)
    assert len(transport.statuses) == 5000 and transport.reading


def test_pipelined_input_beyond_the_limit_is_dropped_with_connection_close(transport):
    transport.send(build_request("POST /wait"))
    for _ in range(10):
        transport.send(bytes(1 << 20))
    assert transport.site.server.buffer_budget.used_bytes == 0
    transport.run_action(transport.site.release_event.set)
    assert transport.statuses == [200] and b"Connection: close" in transport.writes[0]


def test_a_handler_cancelled_before_its_first_step_cleans_up(transport):
    def send_request_and_eof():
        transport.connection.data_received(build_request("POST /wait"))
        transport.connection.eof_received()

    transport.run_action(send_request_and_eof)
    assert transport.site.cancelled_count == 1 and transport.closed


def test_any_order_of_events_ends_with_everything_released():
    requests = [build_request(f"GET /{path}") for path in ("health", "events", "large", "busy", "flood", "missing")]
    requests += [
        build_request(f"POST /{path}", bytes(size)) for path in ("echo", "wait", "half-close") for size in (0, 99_999)
    ]
    requests += [build_request("GET /health", Connection="close"), b"bad\r\n\r\n"]
    for seed in range(300):
        random, transport = Random(seed), FakeTransport(asyncio.new_event_loop())
        transport.auto_flush, transport.site.server.buffer_budget.max_bytes = False, random.choice([100_000, 10**9])
        data, eof_sent = b"".join(random.choices(requests, k=6)), False
        for _ in range(30):
            event = random.choices(["send", "flush", "wait", "release", "eof"], [10, 5, 3, 1, 0.5])[0]
            if transport.closed:
                break
            if event == "send" and data and transport.reading and not eof_sent:
                size = random.choice([1, 41, 500, 200_000])
                transport.send(data[:size])
                data = data[size:]
            elif event == "flush":
                transport.flush(transport.unsent_bytes)
            elif event == "wait":
                transport.advance_clock(random.choice([1, 10]))
            elif event == "release":
                transport.run_action(transport.site.release_event.set)
            elif event == "eof" and transport.reading and not eof_sent:
                eof_sent = True
                transport.run_action(transport.connection.eof_received)
        transport.run_action(transport.site.release_event.set)
        for _ in range(10):  # the client is now inactive, so a timeout must close the connection
            transport.now += 200
            transport.advance_clock(1)
        server = transport.site.server
        assert (
            transport.closed,
            server.connections,
            server.buffer_budget.used_bytes,
            transport.site.running_count,
        ) == (True, set(), 0, 0), seed
        assert not transport.errors and 500 not in transport.statuses
        transport.loop.close()
