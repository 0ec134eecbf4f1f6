"""The routes of the Anthropic Messages API, and its error shape."""

from functools import partial
from typing import Literal

import msgspec
import orjson

from ...errors import RequestError
from ...http.handler_types import CONTENT_TYPE_JSON, CONTENT_TYPE_SSE, Request, Response
from ...http.http_errors import get_error_status
from ...serving.preprocessing import count_prompt_tokens
from ...serving.served_model import ServedModel
from ..endpoint import Endpoint
from ..generation_handler import serve_generation
from ..sse import encode_named_sse
from .messages_encoder import MessagesEncoder
from .messages_request import CountTokensRequest, MessagesRequest

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class AnthropicErrorDetail(msgspec.Struct):
    type: str
    message: str
    code: str | None  # tokenweir's, as on the other routes
    details: dict[str, str] | None


class AnthropicError(msgspec.Struct):
    type: Literal["error"]
    error: AnthropicErrorDetail


def format_anthropic_error(error: RequestError, stream_content_type: str | None) -> bytes:
    error_type = ERROR_TYPES.get(get_error_status(error), "invalid_request_error")
    # On this code, clients stop asking the server to hold the conversation, and send the whole history.
    details = {"error_code": "thread_unsupported_request"} if error.param == "thread" else None
    detail = AnthropicErrorDetail(error_type, error.message, error.code, details)
    fields = msgspec.to_builtins(AnthropicError("error", detail))
    return encode_named_sse(fields) if stream_content_type else orjson.dumps(fields)


async def handle_messages(model: ServedModel, request: Request, body: MessagesRequest) -> Response | None:
    return await serve_generation(model, request, body.to_params(), MessagesEncoder)


async def handle_count_tokens(model: ServedModel, request: Request, body: CountTokensRequest) -> Response:
    token_count = await count_prompt_tokens(model, request.client_id, body.build_conversation())
    return Response(orjson.dumps({"input_tokens": token_count}))


make_endpoint = partial(Endpoint, format_error=format_anthropic_error, error_type=AnthropicError)
ANTHROPIC_ENDPOINTS = [
    make_endpoint(
        "/v1/messages",
        "anthropic_messages",
        "Anthropic's messages.",
        handle_messages,
        MessagesRequest,
        queued=True,
        content_types=(CONTENT_TYPE_JSON, CONTENT_TYPE_SSE),
    ),
    make_endpoint(
        "/v1/messages/count_tokens",
        "anthropic_count_tokens",
        "The number of tokens in the prompt of an Anthropic request.",
        handle_count_tokens,
        CountTokensRequest,
    ),
]
