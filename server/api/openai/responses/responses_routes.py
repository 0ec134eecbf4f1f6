"""The routes of the OpenAI Responses API."""

from functools import partial

import orjson

from ....errors import RequestError
from ....http.handler_types import CONTENT_TYPE_JSON, CONTENT_TYPE_SSE, Request, Response
from ....serving.preprocessing import count_prompt_tokens
from ....serving.served_model import ServedModel
from ...endpoint import Endpoint
from ...generation_handler import serve_generation
from ..error_format import format_error_fields
from .item_history import ItemHistory
from .responses_encoder import ResponsesEncoder
from .responses_request import ResponsesRequest


def format_responses_error(error: RequestError, _stream_content_type: str | None) -> bytes:
    """Return the body of an error response. ResponsesEncoder encodes an error in a stream."""
    param = "input" if error.param == "messages" else error.param  # the tokenizer worker's name for a conversation
    fields = format_error_fields(error)
    fields["error"]["param"] = param
    return orjson.dumps(fields)


async def handle_responses(model: ServedModel, request: Request, body: ResponsesRequest) -> Response | None:
    history = ItemHistory(model.server, request.key_digest, body.previous_response_id, body.list_input_items())
    tools = body.apply_settings(history.items)
    params = body.to_params(model, history.items, tools)
    store_response = None if body.store is False else partial(history.store_response, history.dump_input())
    encoder = ResponsesEncoder(model, body.format_echoed_fields(), tools, store_response)
    request.encode_stream_error = encoder.encode_failure
    return await serve_generation(model, request, params, lambda _: encoder)


async def handle_input_tokens(model: ServedModel, request: Request, body: ResponsesRequest) -> Response:
    history = ItemHistory(model.server, request.key_digest, body.previous_response_id, body.list_input_items())
    conversation = body.to_conversation(model, history.items, body.apply_settings(history.items))
    token_count = await count_prompt_tokens(model, request.client_id, conversation)
    return Response(orjson.dumps({"object": "response.input_tokens", "input_tokens": token_count}))


RESPONSES_ENDPOINTS = [
    Endpoint(
        "/v1/responses",
        "responses",
        "OpenAI's responses.",
        handle_responses,
        ResponsesRequest,
        queued=True,
        content_types=(CONTENT_TYPE_JSON, CONTENT_TYPE_SSE),
        format_error=format_responses_error,
    ),
    Endpoint(
        "/v1/responses/input_tokens",
        "responses_input_tokens",
        "The number of tokens in the prompt of a request for a response.",
        handle_input_tokens,
        ResponsesRequest,
        format_error=format_responses_error,
    ),
]
