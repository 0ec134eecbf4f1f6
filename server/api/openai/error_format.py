"""OpenAI's error shape, which the native routes use too."""

from typing import Any

import orjson
from msgspec import Struct

from ...errors import RequestError
from ...http.handler_types import CONTENT_TYPE_SSE
from ...http.http_errors import get_error_status

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


class Error(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(Struct):  # /openapi.json shows this name
    error: Error


def format_error_fields(error: RequestError) -> dict[str, Any]:
    status = get_error_status(error)
    error_type = ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": error.message, "type": error_type, "param": error.param, "code": error.code}}


def format_openai_error(error: RequestError, stream_content_type: str | None) -> bytes:
    body = orjson.dumps(format_error_fields(error))
    if stream_content_type is None:
        return body
    return b"data: %b\n\n" % body if stream_content_type == CONTENT_TYPE_SSE else b""
