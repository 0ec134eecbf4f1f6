"""Listening, the shared limits, shutdown and TLS."""

import resource
import socket
import time

import pytest

from server.errors import StartupError
from server.http.access import is_loopback
from server.http.limits import BLOCK_BYTES, MAX_OVER_LIMIT_CONNECTIONS, Limits
from server.http.listeners import TCP_NOTSENT_LOWAT, create_listener, create_tls_context
from server.http.server import SLOW_CALLBACK_SECONDS
from tests.http.certificates import make_certificate, wrap_tls_client
from tests.http.sites import LARGE_BODY, RawClient, build_request, serve_site, wait_until


@pytest.fixture
def set_descriptor_limit():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    yield lambda count: resource.setrlimit(resource.RLIMIT_NOFILE, (count or soft, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_a_port_in_use_is_a_startup_error():
    with create_listener("localhost", 0) as first, pytest.raises(StartupError, match="address already in use"):
        assert is_loopback(first)
        create_listener(*first.getsockname())


def test_tcp_notsent_lowat_is_set_even_if_python_lacks_the_constant(monkeypatch):
    option = getattr(socket, "TCP_NOTSENT_LOWAT", TCP_NOTSENT_LOWAT)
    monkeypatch.delattr(socket, "TCP_NOTSENT_LOWAT", raising=False)
    with create_listener("127.0.0.1", 0) as listener:
        assert listener.getsockopt(socket.IPPROTO_TCP, option) == BLOCK_BYTES


def test_connections_over_the_limit_get_503_and_idle_ones_time_out_sooner():
    with serve_site(limits=Limits(max_connections=10)) as site:
        active = site.connect(build_request("POST /wait", b"kept"))
        assert [site.request("GET /health").status for _ in range(9)] == [200] * 9
        rejected = site.request("GET /health")
        assert (rejected.status, rejected.headers["connection"]) == (503, "close")
        assert "10 connections" in rejected.error["message"]
        site.server.clock = lambda: time.monotonic() + 6
        wait_until(lambda: len(site.server.connections) <= 9)
        assert site.request("GET /health").status == 200
        site.release_handlers()
        assert active.read_response().body == b"kept"


def test_connections_far_beyond_the_limit_wait_in_the_backlog(caplog):
    with serve_site(limits=Limits(max_connections=4)) as site:
        clients = [site.connect() for _ in range(MAX_OVER_LIMIT_CONNECTIONS + 20)]
        wait_until(lambda: "must wait" in caplog.text)
        assert len(site.server.connections) <= 4 + MAX_OVER_LIMIT_CONNECTIONS
        for client in clients[:-1]:
            client.socket.close()
        assert clients[-1].send(build_request("GET /health")).read_response().status in (200, 503)


def test_the_soft_descriptor_limit_is_raised(set_descriptor_limit):
    set_descriptor_limit(256)
    with serve_site(limits=Limits(max_connections=800)):
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 800


def test_the_server_survives_descriptor_exhaustion(site, caplog, set_descriptor_limit):
    old_client = site.connect(build_request("GET /health"))
    assert old_client.read_response().status == 200
    with socket.socket() as new_socket:
        set_descriptor_limit(1)
        new_socket.connect(("127.0.0.1", site.port))
        wait_until(lambda: caplog.records)
        assert old_client.send(build_request("GET /health")).read_response().status == 200
        set_descriptor_limit(None)
        assert RawClient(new_socket).send(build_request("GET /health")).read_response().status == 200
    assert caplog.messages == ["new connections must wait: Too many open files"]


def test_buffered_bytes_are_limited_and_small_requests_still_pass():
    body = bytes(1 << 20)
    with serve_site(limits=Limits(max_body=len(body), max_buffered_bytes=4 * len(body))) as site:
        pending = site.connect(build_request("POST /wait", body))
        uploads = [site.connect(build_request("POST /echo", body)[:-1]) for _ in range(2)]
        wait_until(lambda: site.server.buffer_budget.used_bytes == 3 * len(body) - 2)
        rejected = site.request("POST /echo", body)
        assert rejected.status == 503 and "buffered bytes" in rejected.error["message"]
        small = site.connect(build_request("POST /echo", Content_Length=1, Expect="100-continue")).read_until(
            b"Continue"
        )
        assert small.send(b"a").read_response().body == b"a"
        site.release_handlers()
        assert pending.read_response().body == body
        assert [upload.send(b"\0").read_response().body == body for upload in uploads] == [True, True]
        assert site.request("POST /echo", body).status == 200


def test_a_stalled_reader_blocks_no_other_client_and_times_out():
    with serve_site(limits=Limits(send_timeout=0.5)) as site:
        site.connect(build_request("GET /flood"))
        assert site.request("GET /large").body == LARGE_BODY
        wait_until(lambda: site.cancelled_count)
        assert site.sent_bytes < 2 << 20


def test_other_work_gets_equal_time_after_a_slow_callback(site):
    order = []

    def run_slow_callback():
        deadline = time.thread_time() + 4 * SLOW_CALLBACK_SECONDS
        while time.thread_time() < deadline:
            pass
        site.loop.call_later(SLOW_CALLBACK_SECONDS, order.append, "other work")

    async def defer_callbacks():
        site.server.call_later(0, run_slow_callback)
        site.server.call_later(0, lambda: order.append("next callback"))

    site.run_coroutine(defer_callbacks())
    wait_until(lambda: len(order) == 2)
    assert order == ["other work", "next callback"]


def test_draining_completes_accepted_requests_and_rejects_new_ones(site):
    idle, non_streaming, streaming = (
        site.connect(),
        site.connect(build_request("POST /wait", b"a")),
        site.connect(build_request("GET /events")),
    )
    wait_until(lambda: site.running_count == 2)
    drain_future = site.run_coroutine(site.server.drain(60))
    wait_until(lambda: site.server.draining)
    assert site.request("POST /echo", b"b").error["code"] == "shutting_down"
    assert site.request("GET /health").status == 200 and not drain_future.done()
    site.release_handlers()
    response = non_streaming.read_response()
    assert (response.body, response.headers["connection"]) == (b"a", "close")
    assert streaming.read_response().body.endswith(b"data: 2\n\n")
    drain_future.result(30)
    assert idle.read_until_close() == b""
    with pytest.raises(ConnectionRefusedError):
        site.connect()


def test_requests_that_exceed_the_grace_period_get_an_error(site):
    non_streaming, streaming, _ = (
        site.connect(build_request(request_line)) for request_line in ("POST /wait", "GET /events", "GET /flood")
    )
    wait_until(lambda: site.running_count == 3)
    site.run_coroutine(site.server.drain(0.1)).result(30)
    assert non_streaming.read_response().error["code"] == "shutting_down"
    assert streaming.read_response().body.endswith(b'"code":"shutting_down"}}\n\n')
    wait_until(lambda: site.cancelled_count == 3)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"), "localhost")


def test_tls(certificate):
    with serve_site(tls=create_tls_context(*certificate), limits=Limits(send_timeout=2)) as site:

        def connect_tls(data):
            client = site.connect()
            client.socket = wrap_tls_client(client.socket, certificate[0], "localhost")
            return client.send(data)

        assert site.server.url == f"https://127.0.0.1:{site.port}"
        assert b"HTTP" not in site.connect(build_request("GET /health")).read_until_close()
        client = connect_tls(
            build_request("POST /echo", LARGE_BODY[: 8 << 20]) + build_request("GET /health", Connection="close")
        )
        assert (
            client.read_response().body == LARGE_BODY[: 8 << 20],
            client.read_response().body,
            client.read_until_close(),
        ) == (True, b"ok", b"")
        assert connect_tls(build_request("POST /echo", bytes(30 << 20))).read_response().status == 413
        connect_tls(build_request("GET /events")).read_until(b"data: 1").socket.close()
        connect_tls(build_request("GET /flood"))
        wait_until(lambda: site.cancelled_count == 2)
        assert site.sent_bytes < 2 << 20
        site.release_handlers()
        assert connect_tls(b"GET /events HTTP/1.0\r\n\r\n").read_until_close().endswith(b"data: 2\n\n")


def test_an_invalid_certificate_is_a_startup_error(certificate):
    cert, key = certificate
    with pytest.raises(StartupError, match="matching pair"):
        create_tls_context(key, cert)
    with pytest.raises(StartupError, match="No such file"):
        create_tls_context(cert, key.with_name("missing"))
