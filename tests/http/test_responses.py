"""Requests and responses over real sockets."""

import socket
import struct

import h11
import pytest

from server.http.handler_types import Response
from server.http.limits import Limits
from tests.http.sites import LARGE_BODY, build_request, serve_site, wait_until


def test_pipelined_requests_run_one_at_a_time_and_are_answered_in_order(site):
    echoes = [build_request("POST /echo", b"%d" % number) for number in range(100)]
    client = site.connect(build_request("POST /wait", b"first") + b"".join(echoes))
    wait_until(lambda: site.running_count)
    assert site.bodies == []
    site.release_handlers()
    assert [client.read_response().body for _ in range(101)] == [b"first", *(b"%d" % number for number in range(100))]


def test_a_repeated_request_gets_the_same_response(site):
    client = site.connect()
    first, repeated = (client.send(build_request("GET /health")).read_response() for _ in range(2))
    assert (repeated.body, repeated.headers.keys()) == (first.body, first.headers.keys())
    # A body whose bytes equal a cached head must not take the fast path.
    client.send(build_request("POST /echo", Content_Length=len(build_request("GET /health")), Expect="100-continue"))
    assert client.read_until(b"\r\n\r\n").send(build_request("GET /health")).read_response().body == build_request(
        "GET /health"
    )


def test_routing(site):
    assert site.request("GET /health/?a=b").body == site.request("GET http://localhost/%68ealth").body == b"ok"
    assert site.request("GET /names/org/model").body == b"/names/org/model"
    assert site.request("GET /namesake").error["type"] == "not_found_error"
    wrong_method = site.request("GET /echo")
    assert (wrong_method.status, wrong_method.headers["allow"]) == (405, "POST, OPTIONS")
    assert {site.request(f"{method} /echo").status for method in ("PUT", "PATCH", "DELETE", "QUERY", "TRACE")} == {405}
    options = site.request("OPTIONS *")
    assert options.status == 204 and not {"content-length", "transfer-encoding"} & options.headers.keys()


@pytest.mark.parametrize("path", ["/health", "/large", "/events", "/missing", "/echo", "/bug"])
def test_head_has_the_headers_of_get_and_no_body(site, path):
    site.release_handlers()
    client = site.connect(build_request(f"HEAD {path}") + build_request(f"GET {path}", Connection="close"))
    head, get = client.read_response("HEAD"), client.read_response()
    assert (head.status, head.headers.keys() | {"connection"}) == (get.status, get.headers.keys())
    assert head.headers.get("content-length") == get.headers.get("content-length")
    assert get.body and client.read_until_close() == b""


def test_a_malformed_head_request_gets_no_body(site):
    client = site.connect(b"HEAD / HTTP/1.1\r\n\r\n")
    assert (client.read_response("HEAD").status, client.read_until_close()) == (400, b"")


def test_expect_is_answered_before_the_body(site):
    client = site.connect(build_request("POST /echo", Content_Length=2, Expect="100-Continue")).read_until(b"\r\n\r\n")
    assert client.received == b"HTTP/1.1 100 Continue\r\n\r\n"
    assert client.send(b"hi").read_response().body == b"hi"
    for path, length, status in [("/echo", 10**9, b"413"), ("/missing", 2, b"404")]:
        assert (
            site.connect(
                build_request(f"POST {path}", Content_Length=length, Expect="100-continue")
            ).read_until_close()[9:12]
            == status
        )


def test_a_chunked_upload_split_inside_a_character_with_an_upgrade_offer(site):
    head = build_request("POST /echo", Transfer_Encoding="chunked", Upgrade="h2c", Connection="Upgrade, HTTP2-Settings")
    response = site.connect(head + b"1\r\n\xe2\r\n").send(b"2\r\n\x82\xac\r\n0\r\n\r\n").read_response()
    assert (response.status, response.body.decode()) == (200, "€")


def test_large_bodies_are_transferred_intact_in_both_directions(site):
    body = LARGE_BODY[: 8 << 20]
    client = site.connect(build_request("POST /echo", body))
    assert client.read_response().body == body
    client.send(build_request("POST /echo", Transfer_Encoding="chunked") + b"1\r\na\r\n" * 100_000 + b"0\r\n\r\n")
    assert client.read_response().body == b"a" * 100_000


@pytest.mark.parametrize(("path", "status"), [("/echo", 413), ("/missing", 404)])
def test_a_rejection_arrives_although_the_body_is_unread(site, path, status):
    response = site.request(f"POST {path}", bytes(30 << 20))
    assert (response.status, response.headers["connection"]) == (status, "close")


def test_http_1_0(site):
    site.release_handlers()
    head, _, body = (
        site.connect(b"GET /events HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
        .read_until_close()
        .partition(b"\r\n\r\n")
    )
    assert body == b"data: 1\n\ndata: 2\n\n" and b"chunked" not in head and b"Connection: close" in head
    client = site.connect(build_request("POST /echo HTTP/1.0", Content_Length=1, Expect="100-continue"))
    wait_until(lambda: any(head.is_http10 and head.content_length for head in list(site.server.head_cache.values())))
    assert client.send(b"a").read_until_close().startswith(b"HTTP/1.1 200")
    client = site.connect(build_request("GET /health HTTP/1.0", Connection="Keep-Alive") * 2)
    assert client.read_response().headers["connection"] == client.read_response().headers["connection"] == "keep-alive"


def test_nothing_runs_after_connection_close(site):
    client = site.connect(build_request("POST /echo", b"a", Connection="close") + build_request("POST /echo", b"b"))
    assert (client.read_response().body, client.read_until_close(), site.bodies) == (b"a", b"", [b"a"])


def test_a_truncated_body_is_not_dispatched(site):
    client = site.connect(build_request("POST /echo", b"abc")[:-1])
    client.socket.shutdown(socket.SHUT_WR)
    assert (client.read_until_close(), site.bodies) == (b"", [])


def test_each_event_is_sent_immediately(site):
    client = site.connect(build_request("GET /events")).read_until(b"data: 1\n\n")
    site.release_handlers()
    response = client.read_response()
    assert response.body == b"data: 1\n\ndata: 2\n\n" and response.headers["x-request-id"]
    assert (response.headers["x-accel-buffering"], response.headers["cache-control"]) == ("no", "no-cache")
    assert client.send(build_request("GET /health")).read_response().body == b"ok"


@pytest.mark.parametrize("disconnect", ["close", "reset", "half-close"])
@pytest.mark.parametrize("pipelined_count", [0, 10, 400_000])
@pytest.mark.parametrize("request_line", ["POST /wait", "GET /events"])
def test_a_disconnect_cancels_the_handler_even_with_pipelined_requests(site, request_line, pipelined_count, disconnect):
    client = site.connect(build_request(request_line))
    wait_until(lambda: site.running_count)
    client.send(build_request("POST /echo", b"a") * pipelined_count)
    if disconnect == "reset":
        client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    if disconnect == "half-close":
        client.socket.shutdown(socket.SHUT_WR)
        assert b"closed its sending side" in client.read_until_close()
    client.socket.close()
    wait_until(lambda: not site.server.connections)
    assert (site.cancelled_count, site.bodies) == (1, [])


def test_routes_that_survive_half_close_still_respond(site):
    client = site.connect(
        build_request("POST /half-close", b"a") + build_request("GET /large") + build_request("GET /health")
    )
    client.socket.shutdown(socket.SHUT_WR)
    wait_until(lambda: site.running_count)
    assert site.request("GET /health").status == 200  # the loop has seen the end of input by now
    site.release_handlers()
    assert [client.read_response().body for _ in range(3)] == [b"a", LARGE_BODY, b"ok"]
    assert client.read_until_close() == b""


def test_a_rejection_has_the_error_json_and_retry_after(site):
    response = site.request("GET /busy")
    assert response.error == {"message": "Full ?.", "type": "server_error", "param": "prompt", "code": "server_busy"}
    assert (response.status, response.headers["retry-after"]) == (503, "1")
    other = site.request("GET /busy?3")
    assert (other.status, other.headers["retry-after"]) == (429, "3")
    assert response.headers["x-request-id"] != other.headers["x-request-id"]


@pytest.mark.parametrize("path", ["/bug", "/late-bug"])
def test_an_exception_is_a_500_that_reveals_nothing(site, caplog, path):
    client = site.connect(build_request(f"GET {path}", X_Prompt="users' words"))
    response = client.read_response()
    assert response.status == 500 and b"KeyError" not in response.body and b".py" not in response.body
    assert response.headers["x-request-id"] in caplog.text and "KeyError" in caplog.text and "words" not in caplog.text
    assert client.send(build_request("GET /health")).read_response().status == 200


def test_a_failed_stream_is_distinguishable_from_a_complete_one(site):
    assert site.request("GET /late-bug?text/event-stream").body.startswith(b'data: 1\n\ndata: {"error":{')
    with pytest.raises(h11.RemoteProtocolError, match="incomplete"):
        site.request("GET /late-bug?text/plain")


def test_header_injection_is_rejected():
    with pytest.raises(ValueError, match="control character"):
        Response(headers={"Location": "/\r\nSet-Cookie: a=b"})


def test_the_body_limit_is_configurable():
    with serve_site(limits=Limits(max_body=10)) as site:
        assert site.request("POST /echo", bytes(10)).status == 200
        assert "10 bytes" in site.request("POST /echo", bytes(11)).error["message"]
