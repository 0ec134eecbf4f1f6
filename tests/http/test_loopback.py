"""Listening on `localhost` binds both loopback addresses."""

import contextlib
import errno
import json
import os
import socket

import pytest

from server.errors import StartupError
from server.http.listeners import create_listeners
from tests.http.sites import RawClient, build_request, serve_site


@contextlib.contextmanager
def open_addresses(host, port=0):
    """Yield the (address, port) of each listener."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(listener).getsockname()[:2] for listener in create_listeners(host, port)]


def fail_ipv6_binds(monkeypatch, *error_numbers):
    remaining, create_server = list(error_numbers), socket.create_server

    def create_or_fail(address, family, **options):
        if family == socket.AF_INET6 and remaining:
            raise OSError(error_number := remaining.pop(), os.strerror(error_number))
        return create_server(address, family=family, **options)

    monkeypatch.setattr(socket, "create_server", create_or_fail)


def test_the_default_host_serves_both_loopback_addresses(server):
    for address in ("127.0.0.1", "::1"):
        with socket.create_connection((address, server.port)) as connection:
            assert (
                RawClient(connection)
                .send(build_request("GET /health", Host=f"[::1]:{server.port}"))
                .read_response()
                .status
                == 200
            )


def test_both_loopback_addresses_share_a_client_id_and_close_together():
    with serve_site(host="localhost") as site:
        with socket.create_connection(("::1", site.port)) as connection:
            ipv6_client = json.loads(RawClient(connection).send(build_request("GET /who")).read_response().body)
        assert ipv6_client == json.loads(site.request("GET /who").body)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("::1", site.port))


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_an_explicit_address_is_the_only_one(host):
    with open_addresses(host) as addresses:
        assert [address for address, _ in addresses] == [host]


@pytest.mark.parametrize("error_number", [errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL])
def test_localhost_works_without_ipv6(monkeypatch, error_number):
    fail_ipv6_binds(monkeypatch, error_number)
    with open_addresses("localhost") as addresses:
        assert [address for address, _ in addresses] == ["127.0.0.1"]


def test_port_0_retries_until_a_port_is_free_on_both(monkeypatch):
    fail_ipv6_binds(monkeypatch, errno.EADDRINUSE, errno.EADDRINUSE)
    with open_addresses("localhost") as (ipv4, ipv6):
        assert (ipv4[0], ipv6) == ("127.0.0.1", ("::1", ipv4[1]))


def test_a_port_in_use_on_ipv6_is_an_error():
    with open_addresses("::1") as [(_, port)], pytest.raises(StartupError, match=f"::1 port {port}"):
        create_listeners("localhost", port)
