"""Extracts the nginx and systemd examples from docs/operations.md, and tests them."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess

import pytest

from server.cli import build_parser, read_settings
from server.http.access import AccessControl
from tests import servers
from tests.http.certificates import make_certificate, wrap_tls_client
from tests.http.sites import RawClient, build_request, serve_site

OPERATIONS_DOC = (servers.ROOT / "docs/operations.md").read_text()
HOST_NAME = "chat.example.com"
UNIT_SETTINGS = read_settings(re.search(r"ExecStart=(.*)", OPERATIONS_DOC)[1].split()[1:], {})


@contextlib.contextmanager
def run_nginx(directory, upstream_port, preserve_host=True):
    """Run nginx with the documented configuration. Yield a function that sends one request through it."""
    program = shutil.which("nginx", path=os.environ["PATH"] + ":/usr/sbin") or pytest.skip("nginx is not installed")
    cert, _ = make_certificate(directory, HOST_NAME)
    with socket.create_server(("127.0.0.1", 0)) as port_probe:
        port = port_probe.getsockname()[1]
    server_block = re.search(r"```nginx\n(.*?)```", OPERATIONS_DOC, re.DOTALL)[1]
    for old, new in [
        ("listen 443", f"listen 127.0.0.1:{port}"),
        (":8080", f":{upstream_port}"),
        ("/etc/tokenweir", directory),
    ]:
        assert old in server_block
        server_block = server_block.replace(old, str(new))
    if not preserve_host:
        server_block = re.sub(r"proxy_set_header Host .*", "", server_block)
    paths = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    config = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {paths} {server_block} }}"
    (directory / "nginx.conf").write_text(config)

    def send(request_line, body=None, **headers):
        client = RawClient(wrap_tls_client(socket.create_connection(("127.0.0.1", port), timeout=60), cert, HOST_NAME))
        stack.callback(client.socket.close)
        origin = {"Origin": f"https://{HOST_NAME}:{port}"} if preserve_host else {}
        return client.send(build_request(request_line, body, Host=f"{HOST_NAME}:{port}", **origin, **headers))

    with contextlib.ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen([program, "-p", directory, "-c", "nginx.conf", "-e", "stderr"]))
        stack.callback(process.kill)

        def is_listening():
            assert process.poll() is None
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        servers.wait_until(is_listening)
        yield send


def test_nginx_does_not_buffer_events_and_forwards_a_disconnect(tmp_path):
    with (
        serve_site(access=AccessControl(hosts=UNIT_SETTINGS.allow_host, no_auth=True)) as site,
        run_nginx(tmp_path, site.port) as send,
    ):
        # The handler sends nothing more until it is released, so a proxy that buffered would hang here.
        connected, disconnecting = (send("GET /events").read_until(b"data: 1\n\n") for _ in range(2))
        disconnecting.socket.close()
        servers.wait_until(lambda: site.cancelled_count)
        site.release_handlers()
        assert connected.read_response().body == b"data: 1\n\ndata: 2\n\n"
        body = bytes(site.server.limits.max_body)
        assert send("POST /echo", body).read_response().body == body


def test_nginx_does_not_expose_a_server_with_no_key_even_without_the_host_line(tmp_path):
    with serve_site() as site, run_nginx(tmp_path, site.port, preserve_host=False) as send:
        response = send("POST /echo", b"{}").read_response()
        assert response.status == 403 and response.error["code"] == "proxy_not_allowed"


def test_the_real_server_streams_through_nginx_with_the_flags_of_the_unit(tmp_path):
    (tmp_path / "keys").write_text("a-key\n")
    flags = ["--allow-host", *UNIT_SETTINGS.allow_host, "--api-key-file", tmp_path / "keys", "--tokens", 4096]
    body = json.dumps({"prompt": "Count.", "max_tokens": 3000, "ignore_eos": True, "stream": True}).encode()
    with servers.start_server(*flags) as server, run_nginx(tmp_path, server.port) as send:
        assert send("GET /").read_response().status == 200
        assert send("POST /generate", body).read_response().status == 401
        client = send("POST /generate", body, Authorization="Bearer a-key").read_until(b'data: {"text"')
        assert json.loads(send("GET /info", Authorization="Bearer a-key").read_response().body)["load"]["running"] == 1
        client.socket.close()
        server.wait_until(lambda: "outcome=cancelled" in server.read_log())


def test_the_proxy_and_unit_timeouts_exceed_those_of_the_server():
    assert int(re.search(r"proxy_read_timeout (\d+)s", OPERATIONS_DOC)[1]) > UNIT_SETTINGS.request_timeout
    assert int(re.search(r"TimeoutStopSec=(\d+)", OPERATIONS_DOC)[1]) > UNIT_SETTINGS.grace


def test_every_documented_flag_exists():
    assert set(re.findall(r"`(--[a-z-]+)", OPERATIONS_DOC)) <= set(
        re.findall(r"--[a-z-]+", build_parser().format_help())
    )


def test_the_documented_metrics_equal_the_exported_ones(server):
    table = OPERATIONS_DOC.partition("## Metrics")[2].partition("\n## ")[0]
    documented = {
        name for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for name in re.findall(r"\w+", cell)
    }
    served = re.findall(r"# TYPE tokenweir_(\w+)", server.get("/metrics").body.decode())
    assert documented == {name for name in served if not name.endswith("_created")}
