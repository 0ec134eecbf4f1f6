"""Every error of a route is encoded by that route's `format_error`."""

import h11
import pytest

from server.errors import InvalidRequestError
from server.http.access import AccessControl
from server.http.handler_types import Route
from server.http.http_errors import get_error_status
from server.http.limits import Limits
from tests.http.sites import serve_site

CONTENT_TYPE_NDJSON = "application/x-ndjson"
AUTHORIZED = {"Authorization": "Bearer k"}


def format_custom_error(error, stream_content_type):
    if stream_content_type is None:
        return b'{"custom":%d}' % get_error_status(error)
    return b'{"failed":"%b"}\n' % error.code.encode() if stream_content_type == CONTENT_TYPE_NDJSON else b""


def fail_synchronously(request):
    raise InvalidRequestError("Invalid.", code="invalid_value")


async def fail_asynchronously(request):
    """Fail during a stream of the content type in the query, or before any response if the query is empty."""
    if request.head.query:
        await request.start_stream(request.head.query).send(b"{}\n")
    fail_synchronously(request)


@pytest.fixture(scope="module")
def site():
    routes = [
        Route("POST", "/custom", fail_synchronously, format_error=format_custom_error),
        Route("PUT", "/custom", fail_synchronously),
        Route("GET", "/custom/*", fail_asynchronously, format_error=format_custom_error),
    ]
    with serve_site(extra_routes=routes, access=AccessControl(keys=["k"]), limits=Limits(max_body=10)) as site:
        yield site


@pytest.mark.parametrize(
    ("request_line", "body", "headers", "status"),
    [
        ("POST /custom", None, AUTHORIZED, 400),
        ("GET /custom/async", None, AUTHORIZED, 400),
        ("POST /custom", None, {}, 401),
        ("POST /custom", b"{}", {}, 401),
        ("POST /custom", None, {"Host": "other.example"}, 403),
        ("POST /custom", None, {"Origin": "https://other.example"}, 403),
        ("DELETE /custom", None, AUTHORIZED, 405),
        ("POST /custom", bytes(11), AUTHORIZED, 413),
    ],
)
def test_an_error_response_has_the_format_of_its_route(site, request_line, body, headers, status):
    response = site.request(request_line, body, **headers)
    assert (response.status, response.body) == (status, b'{"custom":%d}' % status)


def test_an_error_during_a_stream_has_the_format_of_its_route(site):
    response = site.request(f"GET /custom/stream?{CONTENT_TYPE_NDJSON}", **AUTHORIZED)
    assert (response.status, response.body) == (200, b'{}\n{"failed":"invalid_value"}\n')


def test_a_stream_is_aborted_if_its_format_has_no_error_event(site):
    with pytest.raises(h11.RemoteProtocolError, match="incomplete"):
        site.request("GET /custom/stream?text/event-stream", **AUTHORIZED)


def test_other_routes_and_unknown_paths_have_the_default_format(site):
    assert site.request("PUT /custom", **AUTHORIZED).error["code"] == "invalid_value"
    assert site.request("POST /echo").error["code"] == "invalid_api_key"
    assert site.request("GET /missing").error["type"] == "not_found_error"
