"""The HTTP status of each kind of error, and the errors that only HTTP has."""

from collections.abc import Mapping

from ..errors import (
    InternalError,
    InvalidRequestError,
    RateLimitError,
    RequestError,
    RequestTimeoutError,
    UnavailableError,
)

ERROR_STATUSES: dict[type[RequestError], int] = {
    InvalidRequestError: 400,
    RateLimitError: 429,
    InternalError: 500,
    UnavailableError: 503,
    RequestTimeoutError: 504,
}


class HttpError(RequestError):
    """An error of framing, routing or access, whose response may need `headers` such as Allow."""

    def __init__(
        self, status: int, message: str, headers: Mapping[str, str] | None = None, code: str | None = None
    ) -> None:
        super().__init__(message, code=code)
        self.status, self.headers = status, headers or {}


def get_error_status(error: RequestError) -> int:
    return error.status if isinstance(error, HttpError) else ERROR_STATUSES[type(error)]
