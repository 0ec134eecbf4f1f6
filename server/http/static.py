"""Serves the files of one directory, and nothing outside it."""

import asyncio
import errno
import mimetypes
import os
import stat
import time
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote

from ..errors import StartupError, UnavailableError
from .handler_types import PendingResponse, Request, Response
from .http_errors import HttpError
from .limits import BLOCK_BYTES

MAX_CACHED_BLOCKS = 128  # a file is cached only if it needs at most a quarter of them
MIN_CACHED_FILE_AGE = 2  # seconds; timestamps are coarse, so a newer file could change and keep its ETag
PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
}
# Python's built-in table, because the system's varies, and browsers reject a module with the wrong content type.
CONTENT_TYPES = mimetypes.MimeTypes().types_map[True] | {
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".map": "application/json",
    ".md": "text/markdown",
    ".webp": "image/webp",
    ".woff": "font/woff",
    ".woff2": "font/woff2",
    ".ttf": "font/ttf",
    ".otf": "font/otf",
}


class StaticFiles:
    """A handler that reads files block by block in the event loop, which is faster than a thread for cached pages."""

    def __init__(self, directory: Path | str, headers: Mapping[str, str] | None = None) -> None:
        self._directory = os.path.realpath(directory).rstrip("/")
        if not os.path.isdir(directory):
            raise StartupError(f"The web directory {directory} does not exist, or is not a directory.")
        self._headers = {"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff", **(headers or {})}
        self._read_block_cached = lru_cache(MAX_CACHED_BLOCKS)(self._read_block)

    def __call__(self, request: Request) -> Response | PendingResponse:
        head = request.head
        url_path = head.path + "index.html" if head.path.endswith("/") else head.path
        try:
            path, file_stat = self._resolve_path(url_path)
            if stat.S_ISDIR(file_stat.st_mode):  # relative links in its index.html need the slash
                location = f"./{quote(url_path.rpartition('/')[2])}/{'?' if head.query else ''}{head.query}"
                return Response(b"", "text/plain", 302, {"Location": location})
            etag = _compute_etag(file_stat)
            if etag in (client_etags := head.headers.get("if-none-match", "")) or client_etags == "*":
                return Response(status=304, headers={**self._headers, "ETag": etag})
            cacheable = (
                file_stat.st_size <= MAX_CACHED_BLOCKS * BLOCK_BYTES // 4
                and time.time() - file_stat.st_ctime > MIN_CACHED_FILE_AGE
            )
            read_block = self._read_block_cached if cacheable else self._read_block
            first_block = read_block(url_path, path, etag, 0)
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
                raise UnavailableError("The server has run out of file descriptors.", code="server_busy") from None
            raise HttpError(404, f"There is no route or file {head.path[:100]}.") from None

        async def send_blocks() -> None:
            stream = request.start_stream(_get_content_type(url_path), first_block.headers, file_stat.st_size)
            await stream.send(first_block.body)
            for offset in range(BLOCK_BYTES, 0 if head.method == "HEAD" else file_stat.st_size, BLOCK_BYTES):
                await asyncio.sleep(0)  # a fast client would otherwise monopolize the event loop
                await stream.send(read_block(url_path, path, etag, offset).body)

        return first_block if file_stat.st_size <= BLOCK_BYTES else send_blocks()

    def _resolve_path(self, url_path: str) -> tuple[str, os.stat_result]:
        """Return the real path and its stat. Hidden files and symlinks that leave the directory are not found."""
        if "/." in url_path:
            raise FileNotFoundError
        path = self._directory
        for segment in url_path[1:].split("/"):
            file_stat = os.lstat(path := f"{path}/{segment}")
            if stat.S_ISLNK(file_stat.st_mode):
                file_stat = os.lstat(path := os.path.realpath(path, strict=True))
                if not f"{path}/".startswith(f"{self._directory}/") or "/." in path[len(self._directory) :]:
                    raise FileNotFoundError
        if not (stat.S_ISREG(file_stat.st_mode) or stat.S_ISDIR(file_stat.st_mode)):
            raise FileNotFoundError
        return path, file_stat

    def _read_block(self, url_path: str, path: str, etag: str, offset: int) -> Response:
        """Read the block at `offset`. The file is reopened each time, so that a slow client holds no descriptor."""
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            block = os.pread(descriptor, BLOCK_BYTES, offset)
            if _compute_etag(os.fstat(descriptor)) != etag:
                raise UnavailableError("The file changed while it was being read.")
        finally:
            os.close(descriptor)
        return Response(block, _get_content_type(url_path), headers={**self._headers, "ETag": etag})


def _get_content_type(url_path: str) -> str:
    content_type = CONTENT_TYPES.get(os.path.splitext(url_path)[1].lower(), "application/octet-stream")
    return f"{content_type}; charset=utf-8" if content_type.startswith("text/") else content_type


def _compute_etag(file_stat: os.stat_result) -> str:
    # Unlike mtime, ctime cannot be copied to a new version of the file.
    return f'"{file_stat.st_ino:x}-{file_stat.st_ctime_ns:x}-{file_stat.st_size:x}"'
