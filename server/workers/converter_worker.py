"""The converter worker: a short-lived child process that runs one download or conversion for the API server."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import msgspec

from ..ipc.converter_messages import ConverterResponse, ConvertRequest, DownloadFileRequest, DownloadRequest
from ..models import model_cache
from ..models.hub_timeouts import clamp_hub_timeouts

CLEANUP_TIMEOUT = 1  # seconds


def main() -> None:
    request = msgspec.json.decode(
        sys.stdin.buffer.readline(), type=DownloadRequest | DownloadFileRequest | ConvertRequest
    )
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with os.fdopen(os.dup(1), "wb") as response_pipe:
        os.dup2(2, 1)  # keep libraries' prints out of the response
        try:
            response = _handle_request(request)
        except Exception as error:
            action = (
                f"convert {request.name}" if isinstance(request, ConvertRequest) else f"get {request.repository.id}"
            )
            reason = f"its files lack {error}" if isinstance(error, KeyError) else str(error) or repr(error)
            response = ConverterResponse(" ".join(f"Cannot {action}: {reason}".split()))
        response_pipe.write(msgspec.json.encode(response))


def _handle_request(request: DownloadRequest | DownloadFileRequest | ConvertRequest) -> ConverterResponse:
    # Import lazily, so that each request type loads only the libraries that it uses.
    clamp_hub_timeouts()
    if isinstance(request, DownloadFileRequest):
        from ..models.download import download_file

        download_file(request.repository, request.file)
        return ConverterResponse()
    if isinstance(request, DownloadRequest):
        from ..models.download import download_snapshot

        return ConverterResponse(snapshot=download_snapshot(request.repository, request.dtype, request.with_weights))
    from ..models.convert.converter import convert_model

    with model_cache.write_atomically(Path(request.output_path)) as path:
        if path:
            convert_model(request, path)
    return ConverterResponse()


def _exit_with_parent() -> None:
    """Wait for EOF on stdin, then interrupt the request and exit after at most CLEANUP_TIMEOUT."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(CLEANUP_TIMEOUT)
    os._exit(1)


def _handle_sigterm(*_: object) -> None:
    """Unwind the request, which deletes its temporary files. Ignore further SIGTERMs during that cleanup."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, _handle_sigterm)
    try:
        main()
    except KeyboardInterrupt:
        os._exit(1)  # skips the traceback and the join of threads in native code
