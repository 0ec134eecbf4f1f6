"""The parser's invariants for arbitrary input, shared by the property tests and the fuzzer."""

from itertools import pairwise
from urllib.parse import unquote

import h11

from server.errors import RequestError
from server.http.http_errors import get_error_status
from server.http.parser import RequestParser


def parse_requests(fragments, max_body=1000):
    """Return each request as (head, body), and the status of the error that ended parsing, or None."""
    parser, head, requests = RequestParser(max_body, {}), None, []
    try:
        for fragment in fragments:
            parser.buffer += fragment
            while head := head or parser.read_head():
                if (body := parser.read_body(head)) is not None:
                    requests.append((head, body))
                    head = None
                elif not parser.yielded:
                    break
    except RequestError as error:
        return requests, get_error_status(error)
    return requests, None


def check_against_h11(data, split_offsets):
    """Assert that splitting `data` changes nothing and that h11 agrees. Return the count of accepted requests."""
    boundaries = [0, *sorted(split_offsets), len(data)]
    requests, status = parse_requests([data])
    split_requests, split_status = parse_requests(data[start:end] for start, end in pairwise(boundaries))
    assert ([repr(request) for request in split_requests], split_status) == (
        [repr(request) for request in requests],
        status,
    )
    for head, body in requests:
        data = _assert_h11_agrees(data.lstrip(b"\r\n"), head, body)
    return len(requests)


def _assert_h11_agrees(data, head, body):
    """Assert that h11 parses the same request from the start of `data`. Return the remaining bytes."""
    reader = h11.Connection(h11.SERVER)
    reader.receive_data(data)
    h11_request, h11_body = reader.next_event(), b""
    try:
        while isinstance(event := reader.next_event(), h11.Data):
            h11_body += event.data
        assert isinstance(event, h11.EndOfMessage)
    except h11.RemoteProtocolError as error:
        # h11 interprets framing fields even among trailers, which RequestParser drops.
        assert head.content_length is None and any(
            name in str(error) for name in ("Content-Length", "Transfer-Encoding")
        )
    assert (h11_request.method.decode(), h11_request.http_version == b"1.0", h11_body) == (
        head.method,
        head.is_http10,
        body,
    )
    if h11_request.target.startswith(b"/"):
        path, _, query = h11_request.target.decode().partition("?")
        assert (unquote(path), query) == (head.path, head.query)
    headers = {}
    for name, value in h11_request.headers:
        headers.setdefault(name.decode(), []).append(value.decode("latin-1"))
    assert headers.keys() == head.headers.keys()
    for name in headers.keys() - {"content-length", "transfer-encoding"}:  # h11 rewrites those two
        assert ", ".join(headers[name]) == head.headers[name]
    return reader.trailing_data[0]


def generate_request(random):
    """Return a valid request with a random method, target, version, headers and framing."""
    body = random.randbytes(random.choice([0, 1, 5, 40]))
    target = random.choice([b"/", b"/a/b?c=%20", b"/%E2%82%AC", b"http://example.com:80/x?y", b"HTTPS://[::1]"])
    headers = [b"Host: localhost:8080"]
    headers += random.sample([b"A:", b"a: \t1 2\t", b"B: \xff\x85", b"Connection: close", b"Expect: 100-continue"], 2)
    version = b"1.1"
    if random.random() < 0.5:
        version = random.choice([b"1.0", b"1.1", b"1.2"])
        headers += [b"Content-Length: %d" % len(body)] * random.choice([1, 1, 2])
    else:
        headers.append(random.choice([b"Transfer-Encoding: chunked", b"transfer-encoding:CHUNKED "]))
        size = random.randint(1, 20)
        line = random.choice([b"%x\r\n%b\r\n", b'00%X;a="b"\r\n%b\r\n'])
        chunks = [body[start : start + size] for start in range(0, len(body), size)]
        body = b"".join(line % (len(chunk), chunk) for chunk in chunks)
        body += random.choice([b"0\r\n\r\n", b"0;last\r\nSum: 1\r\n\r\n"])
    random.shuffle(headers)
    request_line = b"%b %b HTTP/%b" % (random.choice([b"GET", b"POST", b"\r\nPUT"]), target, version)
    return b"\r\n".join([request_line, *headers, b"", body])
