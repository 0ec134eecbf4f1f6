"""Runs an asynchronous handler as a task, and converts handlers' exceptions to errors for the client."""

import asyncio
import logging
import traceback
from collections.abc import Callable

from ..errors import InternalError, RequestError
from .handler_types import ErrorFormatter, PendingResponse, Request, Response, build_error_response
from .limits import BLOCK_BYTES
from .writer import ResponseWriter

log = logging.getLogger("tokenweir.http")


def to_client_error(error: BaseException, request: Request) -> RequestError:
    """Return a RequestError unchanged. Log any other `error`, and return an InternalError with no details."""
    if isinstance(error, RequestError):
        return error
    # The exception's text may quote a prompt, so only its type and frames are logged.
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    log.error("request %s failed with %s\n%s", request.id, type(error).__name__, frames)
    return InternalError(f"The server failed. Its log has the cause under the id {request.id}.", code="internal_error")


class HandlerTask:
    """Awaits a handler's `result` and writes the response.

    `on_done` is called exactly once, with the response, or with None if it was streamed.
    """

    def __init__(
        self,
        result: PendingResponse | Response,
        request: Request,
        survives_half_close: bool,
        format_error: ErrorFormatter,
        writer: ResponseWriter,
        on_done: Callable[[Response | None], None],
    ) -> None:
        self.survives_half_close = survives_half_close
        self.buffered_bytes = len(request.body)
        self._request, self._writer, self._format_error = request, writer, format_error
        self._cancel_reason: RequestError | None = None
        self._task = asyncio.create_task(self._run(result, on_done))

    def cancel(self, reason: RequestError) -> None:
        """Cancel the handler, and send `reason` as the error. The first reason wins."""
        if not self._cancel_reason:
            self._cancel_reason = reason
            # Deferred, because a task that is cancelled before its first step never runs its `finally`.
            self._task.get_loop().call_soon(self._task.cancel)

    async def _run(self, result: PendingResponse | Response, on_done: Callable[[Response | None], None]) -> None:
        request, writer = self._request, self._writer
        response = error = None
        try:
            response = result if isinstance(result, Response) else await result
            if bool(response) == bool(writer.stream):
                raise TypeError("A handler must either return a response or start a stream.")
            if response and len(response.body) > BLOCK_BYTES:
                self.survives_half_close = True  # no computation is left to cancel
                self.buffered_bytes += len(response.body)
                await writer.send_in_blocks(response, request.id)
        except (Exception, asyncio.CancelledError) as exception:
            error = self._cancel_reason or to_client_error(exception, request)
        if stream := writer.stream:
            response = None
            if not error:
                writer.end_stream(stream)
            elif stream.content_type and (error_event := self._encode_stream_error(error, stream.content_type)):
                stream.put(error_event)
                writer.end_stream(stream)
            else:
                writer.abort_stream()
        else:
            response = build_error_response(error, self._format_error) if error else response
            assert response
            writer.send_response(response, request.id)
        on_done(response)

    def _encode_stream_error(self, error: RequestError, content_type: str) -> bytes:
        encode_error = self._request.encode_stream_error
        return encode_error(error) if encode_error else self._format_error(error, content_type)
