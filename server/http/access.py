"""Access control: the Host and Origin checks, CORS, and API keys."""

import hmac
import ipaddress
import re
import secrets
import socket
from collections.abc import Iterable

from ..errors import StartupError
from .handler_types import Response, encode_headers
from .head_parser import HOST_PATTERN, RequestHead
from .http_errors import HttpError

ORIGIN = re.compile(rf"[a-z][-+.a-z0-9]*://{HOST_PATTERN.pattern}|null|\*")
DEFAULT_PORT = re.compile(r"(https://.*):443|(http://.*):80")

# Request headers that reverse proxies, tunnels and CDNs add.
PROXY_HEADER = re.compile(
    r"forwarded|via|cdn-loop|x-real-ip|x-(original-)?forwarded(-.*)?|(.*-)?client-?ip|.*-connecting-ip(v6)?"
    r"|cf-ray|x-envoy-external-address|tailscale-(user-login|funnel-request)"
)


def is_loopback(listener: socket.socket) -> bool:
    return _is_loopback_host(listener.getsockname()[0])


class AccessControl:
    def __init__(
        self,
        loopback: bool = True,
        keys: Iterable[str] = (),
        origins: Iterable[str] = (),
        hosts: Iterable[str] = (),
        no_auth: bool = False,
    ) -> None:
        self._no_auth = no_auth
        self._origins = {_parse_allowed_origin(origin) for origin in origins}
        self._hosts = {_parse_allowed_host(host) for host in hosts}
        self._allow_any_host = not loopback or "*" in self._hosts
        # Digests have a fixed length, and the salt prevents an offline attack on one that appears in a log.
        self._salt = secrets.token_bytes(32)
        self._key_digests = [self._hash_key(key.encode()) for key in keys]

    def check_host(self, head: RequestHead) -> None:
        """Reject a Host that is not allowed. This stops DNS rebinding, which passes the Origin check."""
        name = _strip_port(head.host)
        if name and not (self._allow_any_host or name in self._hosts or _is_loopback_host(name)):
            message = f"The host {name[:100]} is not allowed. Start the server with --allow-host to allow it."
            raise HttpError(403, message, code="host_not_allowed")

    def check_origin(self, head: RequestHead) -> bytes:
        """Reject an Origin that is not allowed, and return the response's encoded CORS headers."""
        origin = head.headers.get("origin", "").lower()
        if "origin" not in head.headers or origin in (f"http://{head.host}", f"https://{head.host}"):
            return b"Vary: Origin\r\n" if self._origins else b""
        if not (origin in self._origins or ("*" in self._origins and ORIGIN.fullmatch(origin))):
            message = f"The origin {origin[:100]} is not allowed. Start the server with --allow-origin to allow it."
            raise HttpError(403, message, code="origin_not_allowed")
        return encode_headers(
            {
                "Access-Control-Allow-Origin": head.headers["origin"],
                "Access-Control-Expose-Headers": "Retry-After, X-Request-Id",
                "Vary": "Origin",
            }
        )

    def check_key(self, head: RequestHead) -> str:
        """Reject a request without a valid API key. Return the key's digest, or "" if the server has no keys."""
        if not self._key_digests:
            if not self._no_auth:
                _reject_proxied_request(head)
            return ""
        provided_keys = _get_provided_keys(head)
        for key in provided_keys:
            digest = self._hash_key(key.encode("latin-1"))
            # `any` would short-circuit, and its timing would reveal which key matched.
            if sum(hmac.compare_digest(digest, key_digest) for key_digest in self._key_digests):
                return "key-" + digest[:12].hex()
        if provided_keys:
            message = "The API key is wrong."
        else:
            message = "This server needs an API key, sent as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        raise HttpError(401, message, {"WWW-Authenticate": "Bearer"}, "invalid_api_key")

    def _hash_key(self, key: bytes) -> bytes:
        return hmac.digest(self._salt, key, "sha256")


def build_options_response(head: RequestHead, allowed_methods: str) -> Response:
    """Respond to OPTIONS, including a CORS preflight, which has passed the Origin check and carries no API key."""
    headers = {"Allow": allowed_methods}
    if "access-control-request-method" in head.headers:
        headers["Access-Control-Allow-Methods"] = allowed_methods
        headers["Access-Control-Max-Age"] = "600"
        # Listed explicitly, because "*" does not cover Authorization.
        if header_names := re.findall(r"[-\w]+", head.headers.get("access-control-request-headers", ""), re.ASCII):
            headers["Access-Control-Allow-Headers"] = ", ".join(header_names)
        if "access-control-request-private-network" in head.headers:
            headers["Access-Control-Allow-Private-Network"] = "true"
    return Response(status=204, headers=headers)


def _get_provided_keys(head: RequestHead) -> list[str]:
    """Return the bearer token and the x-api-key. Some clients send both, with a placeholder in one of them."""
    scheme, _, token = head.headers.get("authorization", "").partition(" ")
    bearer_token = token.lstrip(" ") if scheme.lower() == "bearer" else ""
    return [key for key in (bearer_token, head.headers.get("x-api-key")) if key]


def _reject_proxied_request(head: RequestHead) -> None:
    """A proxy connects from loopback and may rewrite Host, so only its headers show that the client is remote."""
    if name := next(filter(PROXY_HEADER.fullmatch, head.headers), None):
        message = (
            f"The {name[:100]} header shows that this request came through a proxy, and the server has no API key. "
            "Start the server with --api-key, or with --no-auth to serve proxied requests without one."
        )
        raise HttpError(403, message, code="proxy_not_allowed")


def _strip_port(host: str) -> str:
    match = HOST_PATTERN.fullmatch(host)
    return (match[1].rstrip(".") or ".") if match else ""


def _is_loopback_host(name: str) -> bool:
    try:
        return ipaddress.ip_address(name.strip("[]")).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")


def _parse_allowed_host(text: str) -> str:
    name = _strip_port(text.strip().lower())
    if not name or ("*" in name and name != "*"):
        raise StartupError(f"--allow-host takes a name such as chat.example.com, or *, not {text!r}.")
    return name


def _parse_allowed_origin(text: str) -> str:
    """Validate an --allow-origin value, and normalize it to the form that browsers send."""
    origin = text.strip().lower().removesuffix("/")
    if not ORIGIN.fullmatch(origin) or ("*" in origin and origin != "*"):
        raise StartupError(f"--allow-origin takes an origin such as https://chat.example.com, or *, not {text!r}.")
    match = DEFAULT_PORT.fullmatch(origin)
    return (match[1] or match[2]) if match else origin
