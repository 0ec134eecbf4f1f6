from random import Random

import pytest

from server.http.limits import MAX_CACHED_HEADS, MAX_HEAD_BYTES, MAX_HEADER_COUNT, MAX_REQUEST_LINE_BYTES
from server.http.parser import RequestParser
from tests.http.oracle import check_against_h11, generate_request, parse_requests

GET = b"GET / HTTP/1.1\r\nHost: localhost\r\n"
POST = b"POST /echo HTTP/1.1\r\nHost: localhost\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
INVALID_REQUESTS = {
    "bare LF after the request line": (400, b"GET / HTTP/1.1\nHost: a\n\n"),
    "bare LF ending the head": (400, GET + b"\n"),
    "bare CR": (400, GET + b"A: b\rc\r\n\r\n"),
    "NUL in a value": (400, GET + b"A: b\0\r\n\r\n"),
    "vertical tab around a value": (400, POST + b"Transfer-Encoding: \x0bchunked\r\n\r\n"),
    "endless blank lines": (400, b"\r\n" * 20),
    "TLS hello": (400, b"\x16\x03\x01"),
    "two spaces": (400, b"GET  / HTTP/1.1\r\nHost: a\r\n\r\n"),
    "no version": (400, b"GET /\r\n\r\n"),
    "lower-case version": (400, b"GET / http/1.1\r\nHost: a\r\n\r\n"),
    "relative target": (400, b"GET a HTTP/1.1\r\nHost: a\r\n\r\n"),
    "star without OPTIONS": (400, b"GET * HTTP/1.1\r\nHost: a\r\n\r\n"),
    "user in the target": (400, b"GET http://me@a/ HTTP/1.1\r\nHost: a\r\n\r\n"),
    "bad field name": (400, GET + b"A(: b\r\n\r\n"),
    "empty field name": (400, GET + b": b\r\n\r\n"),
    "space before the first field": (400, b"GET / HTTP/1.1\r\n Host: a\r\n\r\n"),
    "space before the colon": (400, GET + b"A : b\r\n\r\n"),
    "folded line": (400, GET + b"A: b\r\n c: d\r\n\r\n"),
    "long target": (414, b"GET /" + b"a" * MAX_REQUEST_LINE_BYTES + b" HTTP/1.1\r\nHost: a\r\n\r\n"),
    "long field": (431, GET + b"A: " + b"b" * MAX_HEAD_BYTES),
    "many fields": (431, GET + b"A: b\r\n" * MAX_HEADER_COUNT + b"\r\n"),
    "HTTP/2.0": (505, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"),
    "unknown method": (501, b"BREW / HTTP/1.1\r\nHost: a\r\n\r\n"),
    "lower-case method": (501, b"get / HTTP/1.1\r\nHost: a\r\n\r\n"),
    "no Host": (400, b"GET / HTTP/1.1\r\n\r\n"),
    "no Host with an absolute target": (400, b"GET http://a/ HTTP/1.1\r\n\r\n"),
    "two Hosts": (400, GET + b"Host: localhost\r\n\r\n"),
    "two Hosts on 1.0": (400, b"GET / HTTP/1.0\r\nHost: a\r\nHost: a\r\n\r\n"),
    "bad Host on 1.0": (400, b"GET / HTTP/1.0\r\nHost: a/b\r\n\r\n"),
    **{
        f"length {value}": (400, POST + b"Content-Length: %b\r\n\r\n" % value)
        for value in (b"", b"+1", b"-1", b"1_0", b"0x1", b"1 1", b"1.0", b"\xb2", b"1, 2", b"1\r\nContent-Length: 2")
    },
    "huge length": (413, POST + b"Content-Length: " + b"9" * 5000 + b"\r\n\r\n"),
    "both framings": (400, POST + b"Content-Length: 0\r\nTransfer-Encoding: chunked\r\n\r\n"),
    "chunked not last": (400, POST + b"Transfer-Encoding: chunked, gzip\r\n\r\n"),
    "chunked twice": (400, POST + b"Transfer-Encoding: chunked\r\n" * 2 + b"\r\n"),
    "unknown coding": (501, POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n"),
    "chunked on 1.0": (400, b"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n"),
    **{f"chunk size {size}": (400, CHUNKED + size + b"\r\n") for size in (b"", b"0x1", b"+1", b"1_0", b" 1", b"1;\r")},
    "bare LF after a size": (400, CHUNKED + b"1\na\r\n"),
    "bare LF after data": (400, CHUNKED + b"1\r\na\n0\r\n\r\n"),
    "bare LF ending the trailers": (400, CHUNKED + b"0\r\n\n"),
    "overlong chunk": (400, CHUNKED + b"1\r\nab\r\n"),
    "bad trailer": (400, CHUNKED + b"0\r\nGET / HTTP/1.1\r\n\r\n"),
    "huge chunk": (413, CHUNKED + b"f" * 40 + b"\r\n"),
    "one long extension": (413, CHUNKED + b"1;" + b"a" * 2 * MAX_HEAD_BYTES),
    "many extensions": (413, CHUNKED + (b"1;" + b"a" * 1000 + b"\r\nx\r\n") * 100),
    "many trailers": (413, CHUNKED + b"0\r\n" + b"A: bcdefgh\r\n" * 7000),
    "other expectation": (417, POST + b"Expect: 200-ok\r\n\r\n"),
}


@pytest.mark.parametrize("name", INVALID_REQUESTS)
def test_an_invalid_request_is_rejected_in_any_split_and_closes_the_connection(site, name):
    status, data = INVALID_REQUESTS[name]
    assert (
        parse_requests([data])
        == parse_requests(data[offset : offset + 1] for offset in range(len(data)))
        == ([], status)
    )
    client = site.connect(data)
    response = client.read_response()
    assert (response.status, response.headers["connection"], client.read_until_close()) == (status, "close", b"")
    assert response.error["message"] and "date" in response.headers


def parse_single_request(data):
    [(head, body)], status = parse_requests([data])
    assert status is None
    return head, body


def test_the_limits_are_exact():
    padding = MAX_HEAD_BYTES - len(GET + b"A: \r\n\r\n")
    assert parse_single_request(GET + b"A: %b\r\n\r\n" % (b"b" * padding))[0].size == MAX_HEAD_BYTES
    assert parse_requests([GET + b"A: %b\r\n\r\n" % (b"b" * (padding + 1))]) == ([], 431)
    assert len(parse_single_request(POST + b"Content-Length: 1000\r\n\r\n" + bytes(1000))[1]) == 1000
    assert parse_requests([POST + b"Content-Length: 1001\r\n\r\n"]) == ([], 413)
    assert parse_single_request(CHUNKED + b"1\r\na\r\n" * 1000 + b"0\r\n\r\n")[1] == b"a" * 1000
    assert parse_requests([CHUNKED + b"1\r\na\r\n" * 1001]) == ([], 413)


def test_unusual_valid_requests_are_accepted():
    assert parse_single_request(b"\r\n" + GET + b"\r\n")[0].path == "/"
    assert len(parse_single_request(b"GET /%b HTTP/1.1\r\nHost: a\r\n\r\n" % (b"a" * 8000))[0].path) == 8001
    assert parse_single_request(b"GET / HTTP/1.2\r\nHost: a\r\n\r\n")[0].keep_alive
    assert parse_single_request(POST + b"\r\n")[1] == b""
    assert parse_single_request(POST + b"Content-Length: 1\r\nContent-Length: 1\r\n\r\na")[1] == b"a"
    head, _ = parse_single_request(b"GET http://Other:1?q HTTP/1.1\r\nHost: a\r\n\r\n")
    assert (head.host, head.path, head.query) == ("other:1", "/", "q")


def test_extensions_and_trailers_are_dropped():
    head, body = parse_single_request(
        CHUNKED + b"A;x=y\r\n0123456789\r\n0\r\nAuthorization: Bearer k\r\nContent-Length: 9\r\n\r\n"
    )
    assert (body, set(head.headers)) == (b"0123456789", {"host", "transfer-encoding"})


def test_the_parser_yields_during_many_small_chunks():
    parser = RequestParser(10**6, {})
    parser.buffer += CHUNKED + b"1\r\na\r\n" * 10_000 + b"0\r\n\r\n"
    assert parser.read_body(parser.read_head()) is None
    assert parser.yielded and 0 < len(parser.decoded_chunks) < 1000


def test_the_head_cache_is_bounded():
    head_cache = {}
    parser = RequestParser(0, head_cache)
    for number in range(3 * MAX_CACHED_HEADS):
        parser.buffer += GET + b"A: %d%b\r\n\r\n" % (number, b"b" * (number % 2 * 5000))
        parser.read_head()
    assert 0 < len(head_cache) <= MAX_CACHED_HEADS and max(map(len, head_cache)) < 5000


def test_valid_requests_parse_the_same_in_any_split_and_as_h11_does():
    random = Random(1)
    for _ in range(500):
        data = b"".join(generate_request(random) for _ in range(3))
        assert check_against_h11(data, random.sample(range(len(data)), random.choice([1, 10, len(data)]))) == 3


def test_mutated_requests_parse_the_same_in_any_split_and_as_h11_does():
    random, accepted_counts = Random(2), []
    for _ in range(5000):
        data = bytearray(generate_request(random) + generate_request(random))
        for _ in range(random.randint(1, 3)):
            offset = random.randrange(len(data))
            mutation = random.choice([b"", b"\r", b"\n", b"\r\n", b" ", b"\t", b",", b"0", b";", random.randbytes(1)])
            data[offset : offset + random.randint(0, 1)] = mutation
        accepted_counts.append(check_against_h11(bytes(data), random.sample(range(len(data)), 8)))
    assert min(accepted_counts.count(count) for count in (0, 1, 2)) > 200
