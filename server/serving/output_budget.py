"""Bounds the generated output that the API server holds for responses that it has not sent yet."""

from collections.abc import Callable

from ..errors import InvalidRequestError, RequestError, UnavailableError

MAX_REQUEST_BYTES = 128 << 20
MAX_TOTAL_BYTES = 256 << 20
MAX_STREAM_BYTES = 256 << 10  # of events that wait for a slow reader
# Estimates that cover both the Python objects and their JSON.
ECHO_BYTES, TOKEN_BYTES, LOGPROB_BYTES = 8, 150, 150

SetSuspended = Callable[[bool], None]


def estimate_token_bytes(top_logprobs: int | None) -> int:
    """Estimate the buffered bytes of one token. `top_logprobs` is None for a request with no log-probabilities."""
    return TOKEN_BYTES + (0 if top_logprobs is None else LOGPROB_BYTES * (top_logprobs + 1))


def build_too_large_error(param: str) -> RequestError:
    message = (
        f"The response would exceed the limit of {MAX_REQUEST_BYTES >> 20} MiB of buffered output. "
        "Set `stream`, send fewer prompts, or lower `n`, `max_tokens` or the number of log-probabilities."
    )
    return InvalidRequestError(message, param, "response_too_large")


class OutputBudget:
    """Above MAX_TOTAL_BYTES, every request but the oldest is suspended, so that one can finish and free its bytes.

    A request is identified by the function that suspends and resumes it.
    """

    def __init__(self) -> None:
        self.total_bytes = 0
        self._request_bytes: dict[SetSuspended, int] = {}  # oldest first
        self._suspended: list[SetSuspended] = []

    def reserve(self, request: SetSuspended, byte_count: int) -> None:
        """Count output whose size is known before generation starts, or reject the request."""
        if byte_count > MAX_REQUEST_BYTES:
            raise build_too_large_error("echo")
        if self.total_bytes + byte_count > MAX_TOTAL_BYTES:
            raise UnavailableError("The server's output buffers are full. Try again soon.", code="server_busy")
        self.add(request, byte_count)

    def add(self, request: SetSuspended, byte_count: int) -> bool:
        """Count new output. Return whether the request is still within MAX_REQUEST_BYTES."""
        self.total_bytes += byte_count
        request_bytes = self._request_bytes[request] = self._request_bytes.get(request, 0) + byte_count
        if self.total_bytes > MAX_TOTAL_BYTES and request != next(iter(self._request_bytes)):
            self._suspended.append(request)
            request(True)
        return request_bytes <= MAX_REQUEST_BYTES

    def release(self, request: SetSuspended) -> None:
        if request not in self._request_bytes:
            return
        self.total_bytes -= self._request_bytes.pop(request)
        suspended, self._suspended = self._suspended, []
        for other in suspended:
            if self.total_bytes <= MAX_TOTAL_BYTES or other == next(iter(self._request_bytes)):
                other(False)
            elif other in self._request_bytes:
                self._suspended.append(other)
