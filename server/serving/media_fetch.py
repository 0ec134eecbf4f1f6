"""Fetches media URLs, only from the hosts that --allow-media-host names."""

import asyncio
import logging
import ssl
from collections.abc import Sequence
from functools import cache

import httpx2

from ..errors import InvalidRequestError, RequestError
from ..ipc.tokenizer_messages import MAX_MEDIA_BYTES

FETCH_TIMEOUT = 10.0  # seconds for one URL, redirects included
MAX_REDIRECTS = 3
DEFAULT_PORTS = {"http": 80, "https": 443}

logging.getLogger("httpx2").setLevel(logging.WARNING)  # it would log clients' URLs


async def fetch_media(address: str, allowed_hosts: Sequence[str]) -> bytes:
    try:
        url = _require_allowed_url(httpx2.URL(address), allowed_hosts)
        # The environment's proxies and passwords are the operator's, not the client's.
        client = httpx2.AsyncClient(verify=_get_ssl_context(), trust_env=False, timeout=None)
        async with asyncio.timeout(FETCH_TIMEOUT), client:
            for _ in range(MAX_REDIRECTS + 1):
                async with client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response:
                    if not response.has_redirect_location:
                        return await _read_body(response)
                    url = _require_allowed_url(
                        url.join(response.headers["Location"]), allowed_hosts, "The URL redirects to one that"
                    )
    except TimeoutError:
        raise _build_fetch_error(f"it took longer than the limit of {FETCH_TIMEOUT:g} seconds") from None
    except (httpx2.InvalidURL, ValueError):
        raise _build_fetch_error("it is not a valid URL") from None
    except (httpx2.HTTPError, OSError) as error:
        raise _build_fetch_error(f"the connection failed ({type(error).__name__})") from None
    raise _build_fetch_error(f"it redirects more than {MAX_REDIRECTS} times")


def _require_allowed_url(url: httpx2.URL, allowed_hosts: Sequence[str], subject: str = "The URL") -> httpx2.URL:
    """Return `url` if its host is allowed. The same object is then fetched, so no two parsers can disagree on it."""
    if url.scheme not in DEFAULT_PORTS:
        raise InvalidRequestError(f"{subject} is not a data:, http: or https: URL.", code="media_not_allowed")
    host = f"[{url.host}]" if ":" in url.host else url.host
    names = {f"{host}:{url.port or DEFAULT_PORTS[url.scheme]}", *([] if url.port is not None else [host])}
    if url.port == 0 or names.isdisjoint(name.lower() for name in allowed_hosts):
        problem = f"{subject} is on a host that --allow-media-host does not name. Send the file as a data: URL."
        raise InvalidRequestError(problem, code="media_not_allowed")
    return url


async def _read_body(response: httpx2.Response) -> bytes:
    if response.status_code != 200:
        raise _build_fetch_error(f"its host answered {response.status_code}")
    body, declared_length = bytearray(), int(response.headers.get("Content-Length", 0))
    async for chunk in response.aiter_raw():  # never inflated, so the limit holds for memory too
        body += chunk
        if max(len(body), declared_length) > MAX_MEDIA_BYTES:
            raise _build_fetch_error(f"the file is larger than the limit of {MAX_MEDIA_BYTES:,} bytes")
    return bytes(body)


@cache
def _get_ssl_context() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


def _build_fetch_error(reason: str) -> RequestError:
    return InvalidRequestError(f"The URL cannot be fetched: {reason}.", code="media_fetch_failed")
