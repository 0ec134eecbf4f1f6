import json

import pytest

from server.errors import StartupError
from server.http.access import AccessControl
from server.http.static import StaticFiles
from tests.http.sites import build_request, serve_site

APP = "https://app.example"


def test_a_foreign_host_is_rejected_on_loopback(site):
    for host in ("localhost:8080", "LOCALHOST.", "chat.localhost", "127.0.0.1:1", "[::1]:8080"):
        assert site.request("GET /health", Host=host).status == 200
    for host in ("evil.example", "localhost.evil.example", "127.0.0.1.evil.example", "notlocalhost", "10.0.0.1", "."):
        assert "--allow-host" in site.request("GET /health", Host=host).error["message"]
    assert site.request("GET http://evil.example/health").status == 403
    assert site.request("GET http://localhost/health", Host="evil.example").status == 200


@pytest.mark.parametrize(
    ("access", "other_status"),
    [
        (AccessControl(hosts=["Chat.Example:443"]), 403),
        (AccessControl(hosts=["*"]), 200),
        (AccessControl(loopback=False), 200),
    ],
)
def test_hosts_can_be_allowed(access, other_status):
    with serve_site(access=access) as site:
        assert site.request("GET /health", Host="chat.example:8080").status == 200
        assert site.request("GET /health", Host="other.example").status == other_status


def test_other_origins_are_rejected(site):
    for origin in (APP, "null", "", "http://localhost:3000", "http://localhost.evil.example"):
        response = site.request("POST /echo", b"{}", Origin=origin, Content_Type="text/plain")
        assert response.status == 403 and "access-control-allow-origin" not in response.headers
    assert site.request("OPTIONS /echo", Origin=APP, Access_Control_Request_Method="POST").status == 403
    assert site.bodies == []
    assert site.request("POST /echo", b"{}", Host="localhost:8080", Origin="http://localhost:8080").status == 200


@pytest.mark.parametrize(("allowed", "other_status"), [(APP, 403), ("HTTPS://App.Example:443/", 403), ("*", 200)])
def test_an_allowed_origin_passes_preflight_and_gets_cors_headers_on_every_response(allowed, other_status):
    with serve_site(access=AccessControl(origins=[allowed], keys=["k"])) as site:
        preflight_headers = {
            "Access_Control_Request_Method": "POST",
            "Access_Control_Request_Headers": "authorization,x-a",
        }
        preflight = site.request("OPTIONS /echo", Origin=APP, **preflight_headers)
        assert "POST" in preflight.headers["access-control-allow-methods"]
        assert preflight.headers["access-control-allow-headers"] == "authorization, x-a"
        site.release_handlers()
        responses = [
            preflight,
            site.request("GET /events", Origin=APP, Authorization="Bearer k"),
            site.request("POST /echo", b"{}", Origin=APP),
            site.request("POST /echo", Content_Length=10**9, Origin=APP, Authorization="Bearer k"),
        ]
        assert [response.status for response in responses] == [204, 200, 401, 413]
        for response in responses:
            assert (response.headers["access-control-allow-origin"], response.headers["vary"]) == (APP, "Origin")
        assert site.request("GET /health", Origin="https://other.example").status == other_status


@pytest.mark.parametrize(
    "options",
    [
        {"origins": ["app.example"]},
        {"origins": [APP + "/chat"]},
        {"origins": ["https://*.example"]},
        {"hosts": [APP]},
        {"hosts": ["*.example"]},
    ],
)
def test_an_unmatchable_host_or_origin_is_a_startup_error(options):
    with pytest.raises(StartupError, match="--allow-"):
        AccessControl(**options)


def test_a_key_is_required_except_for_public_routes_and_files(tmp_path):
    (tmp_path / "index.html").write_text("page")
    with serve_site(access=AccessControl(keys=["first", "second"]), file_handler=StaticFiles(tmp_path)) as site:
        assert (site.request("GET /health").body, site.request("GET /").body) == (b"ok", b"page")
        for value in ("", "Bearer", "Bearer firs", "Bearer first1", "Basic first", "first", "Bearer \xff"):
            response = site.request("GET /who/", Authorization=value)
            assert (response.error["code"], response.headers["www-authenticate"]) == ("invalid_api_key", "Bearer")
        # Authentication does not carry over to the connection's next request.
        client = site.connect(build_request("GET /who", Authorization="Bearer first") + build_request("GET /who"))
        assert (client.read_response().status, client.read_response().status) == (200, 401)


def test_the_client_id_is_the_key_digest_or_else_the_address(site):
    assert json.loads(site.request("GET /who", Authorization="Bearer made-up").body) == ["127.0.0.1", ""]
    with serve_site(access=AccessControl(keys=["first", "second"])) as site:
        values = ("Bearer first", "bearer  first", "Bearer second")
        first, repeated, second = (json.loads(site.request("GET /who", Authorization=value).body) for value in values)
        assert first == repeated != second and first[0] == first[1] and "first" not in first[0]


def test_a_key_is_accepted_in_x_api_key_or_in_either_of_both_headers():
    with serve_site(access=AccessControl(keys=["first", "second"])) as site:
        expected_identity = site.request("GET /who", Authorization="Bearer first").body
        for headers in (
            {"X_Api_Key": "first"},
            {"X_Api_Key": "first", "Authorization": "Bearer placeholder"},
            {"X_Api_Key": "placeholder", "Authorization": "Bearer first"},
            {"X_Api_Key": "second", "Authorization": "Bearer first"},
        ):
            response = site.request("GET /who", **headers)
            assert (response.status, response.body) == (200, expected_identity)
        for headers in (
            *({"X_Api_Key": value} for value in ("", "firs", "Bearer first", "\xff")),
            {"X_Api_Key": "wrong", "Authorization": "Bearer wrong"},
        ):
            response = site.request("GET /who", **headers)
            assert (response.status, response.error["code"]) == (401, "invalid_api_key")


PROXY_HEADERS = ["X-Forwarded-For", "Forwarded", "Via", "X-Real-IP", "X-Forwarded-Host", "X-Forwarded-Proto"]
PROXY_HEADERS += ["CF-Connecting-IP", "True-Client-IP", "Fly-Client-IP", "X-Original-Forwarded-For", "CDN-Loop"]


def test_a_proxied_request_is_rejected_without_keys_except_on_public_routes(tmp_path):
    (tmp_path / "index.html").write_text("page")
    with serve_site(file_handler=StaticFiles(tmp_path)) as site:
        for name in PROXY_HEADERS:
            response = site.request("POST /echo", b"{}", **{name: "127.0.0.1"})
            assert (response.status, response.error["code"]) == (403, "proxy_not_allowed")
            assert "--api-key" in response.error["message"] and "--no-auth" in response.error["message"]
        assert site.bodies == []
        assert [site.request(f"GET {path}", Via="").status for path in ("/who", "/health", "/")] == [403, 200, 200]
        assert site.request("GET /who", X_Request_Id="1", X_Stainless_Lang="python").status == 200


@pytest.mark.parametrize("access", [AccessControl(keys=["k"]), AccessControl(no_auth=True)])
def test_a_proxied_request_is_served_with_a_key_or_no_auth(access):
    with serve_site(access=access) as site:
        assert site.request("GET /who", Authorization="Bearer k", **dict.fromkeys(PROXY_HEADERS, "a")).status == 200
