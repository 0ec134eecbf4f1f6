"""Creates the listening sockets and the TLS context."""

import errno
import os
import socket
import ssl
import sys
from pathlib import Path

from ..errors import StartupError
from .limits import BLOCK_BYTES

BACKLOG = 65535  # the kernel lowers this to net.core.somaxconn
TCP_NOTSENT_LOWAT = 0x201 if sys.platform == "darwin" else 25  # conda's Python lacks the name
IPV4_LOOPBACK, IPV6_LOOPBACK = "127.0.0.1", "::1"
IPV6_UNAVAILABLE = (errno.EAFNOSUPPORT, errno.EPROTONOSUPPORT, errno.EADDRNOTAVAIL)
EPHEMERAL_PORT_ATTEMPTS = 16


class ListenError(StartupError):
    def __init__(self, host: str, port: int, error_number: int) -> None:
        reason = os.strerror(error_number).lower()
        super().__init__(f"Cannot listen on {host} port {port}: {reason}. Change --port or --host.")
        self.errno = error_number


def create_listeners(host: str, port: int) -> list[socket.socket]:
    """Listen on `host`. Clients resolve localhost to either loopback address, so it gets both, on the same port."""
    if host.lower() != "localhost":
        return [create_listener(host, port)]
    attempts_left = 1 if port else EPHEMERAL_PORT_ATTEMPTS  # a port that is free for IPv4 may be in use for IPv6
    while True:
        ipv4_listener = create_listener(IPV4_LOOPBACK, port)
        try:
            return [ipv4_listener, create_listener(IPV6_LOOPBACK, ipv4_listener.getsockname()[1])]
        except ListenError as error:
            if error.errno in IPV6_UNAVAILABLE:
                return [ipv4_listener]
            ipv4_listener.close()
            attempts_left -= 1
            if not attempts_left:
                raise


def create_listener(host: str, port: int) -> socket.socket:
    try:
        # IPv4 sorts first, for a name such as localhost that has both kinds of address.
        family, _, _, _, address = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
        dual_stack = address[0] == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=dual_stack)
    except (socket.gaierror, UnicodeError):
        raise StartupError(f"Cannot listen on {host!r}: no such host. Choose another with --host.") from None
    except OSError as error:
        raise ListenError(host, port, error.errno or 0) from None
    # Connections inherit this. Without it the kernel buffers megabytes for each client that stops reading.
    listener.setsockopt(socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, BLOCK_BYTES)
    listener.setblocking(False)
    return listener


def create_tls_context(cert: Path | str, key: Path | str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(cert, key, password="")  # never prompt for one
    except OSError as error:
        reason = (
            "they must be a matching pair of unencrypted PEM files"
            if isinstance(error, ssl.SSLError)
            else error.strerror
        )
        raise StartupError(f"Cannot load the TLS certificate {cert} and key {key or cert}: {reason}.") from None
    return context
