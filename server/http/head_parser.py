"""Parses and validates a request head: the request line and the headers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import unquote

from ..errors import InvalidRequestError
from .http_errors import HttpError
from .limits import MAX_HEADER_COUNT

METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY", "TRACE"}
TOKEN_REGEX = r"[-!#$%&'*+.^_`|~0-9A-Za-z]+"
FIELD_TEXT_REGEX = r"[\t\x20-\x7e\x80-\xff]*"
REQUEST_LINE = re.compile(rf"({TOKEN_REGEX}) ([\x21\x22\x24-\x7e]+) HTTP/([0-9])\.([0-9])")
HEADER_LINE = re.compile(rf"({TOKEN_REGEX}):({FIELD_TEXT_REGEX})")
ABSOLUTE_TARGET = re.compile(r"https?://([^/?]*)(.*)", re.IGNORECASE)
HOST_PATTERN = re.compile(r"(\[[0-9a-f:.]+\]|[-a-z0-9._~%!$&'()*+;=]+)(:[0-9]*)?")
DIGITS = re.compile(r"[0-9]+")


@dataclass(frozen=True, slots=True, eq=False)
class RequestHead:
    """A request without its body. Requests with identical head bytes share one cached instance."""

    method: str
    path: str  # percent-decoded
    query: str
    host: str  # in lower case, with any port; empty if an HTTP/1.0 client sent none
    headers: Mapping[str, str]  # names in lower case, repeated fields joined by commas
    content_length: int | None  # None for a chunked body
    is_http10: bool
    keep_alive: bool
    expects_continue: bool
    size: int  # of the head, in bytes


def parse_head(data: bytes) -> RequestHead:
    """Parse `data`, which ends with the empty line that terminates the head."""
    # Latin-1 maps each byte to one character, so this is still a parse of bytes (RFC 9112, 2.2).
    request_line, *header_lines = data[:-4].decode("latin-1").split("\r\n", MAX_HEADER_COUNT + 1)
    if not (match := REQUEST_LINE.fullmatch(request_line)):
        raise InvalidRequestError("The request line is not of the form 'METHOD /percent-encoded-path HTTP/1.1'.")
    method, target, major, minor = match.groups()
    if major != "1":
        raise HttpError(505, f"HTTP/{major}.{minor} is not supported. Use HTTP/1.1.")
    is_http10 = minor == "0"
    headers = _parse_headers(header_lines)
    if method not in METHODS:
        raise HttpError(501, f"The method {method[:32]} is not supported.")

    host = _parse_host(headers.get("host", "")) if "host" in headers or not is_http10 else ""
    if absolute_target := ABSOLUTE_TARGET.fullmatch(target):  # its authority overrides Host (RFC 9112, 3.2.2)
        host, target = _parse_host(absolute_target[1]), "/" + absolute_target[2].removeprefix("/")
    if not target.startswith("/") and (method, target) != ("OPTIONS", "*"):
        raise InvalidRequestError("The request's path must start with '/'.")
    path, _, query = target.partition("?")

    content_length = _parse_content_length(headers, is_http10)
    expectations = set() if is_http10 else set(_split_list(headers.get("expect", ""))) - {""}
    if expectations - {"100-continue"}:
        raise HttpError(417, "The only supported value of Expect is 100-continue.")
    connection_options = _split_list(headers.get("connection", ""))
    keep_alive = "close" not in connection_options and (not is_http10 or "keep-alive" in connection_options)
    return RequestHead(
        method,
        unquote(path),
        query,
        host,
        headers,
        content_length,
        is_http10,
        keep_alive,
        bool(expectations),
        len(data),
    )


def parse_header_line(line: str) -> tuple[str, str]:
    """Return the lower-case name and the value of a header or trailer line."""
    if not (match := HEADER_LINE.fullmatch(line)):
        raise InvalidRequestError("A header is not one line of the form 'Name: value', or holds a control character.")
    return match[1].lower(), match[2].strip(" \t")


def _parse_headers(header_lines: list[str]) -> dict[str, str]:
    if len(header_lines) > MAX_HEADER_COUNT:
        raise HttpError(431, f"The request has more than {MAX_HEADER_COUNT} headers.")
    headers: dict[str, str] = {}
    for name, value in map(parse_header_line, header_lines):
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def _split_list(value: str) -> list[str]:
    return [item.strip(" \t") for item in value.lower().split(",", MAX_HEADER_COUNT)]


def _parse_host(value: str) -> str:
    if not HOST_PATTERN.fullmatch(host := value.lower()):
        raise InvalidRequestError("The request needs exactly one Host header, holding a host and an optional port.")
    return host


def _parse_content_length(headers: dict[str, str], is_http10: bool) -> int | None:
    """Return the body length, or None if chunked. Reject framing that a proxy may misread (RFC 9112, 6.1 and 6.3)."""
    if "transfer-encoding" in headers:
        if is_http10 or "content-length" in headers:
            raise InvalidRequestError("Transfer-Encoding cannot be used with Content-Length or HTTP/1.0.")
        *other_codings, final_coding = _split_list(headers["transfer-encoding"])
        if final_coding != "chunked" or "chunked" in other_codings or "" in other_codings:
            raise InvalidRequestError("Transfer-Encoding must end with 'chunked', and name it once.")
        if other_codings:
            raise HttpError(501, "The only supported Transfer-Encoding is 'chunked'.")
        return None
    value, *conflicting_values = set(_split_list(headers.get("content-length", "0")))
    if conflicting_values or not DIGITS.fullmatch(value):
        raise InvalidRequestError("Content-Length must be one whole number.")
    return int(value) if len(value) <= 18 else 10**18  # above any body limit, and cheap to convert
