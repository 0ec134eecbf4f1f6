"""POST /tokenize and /detokenize. They bypass the admission queue, so they answer while it is full."""

import orjson
from msgspec import Struct

from ...errors import build_field_error
from ...http.handler_types import Request, Response
from ...ipc.tokenizer_messages import ChatPromptRequest, DetokenizeIdsRequest, TokenizeTextRequest
from ...serving.preprocessing import build_unqueued_chat_request
from ...serving.served_model import ServedModel
from ...tokenization.tokenizer import join_pieces
from ..chat_fields import Messages, TemplateFields, Tool
from ..fields import TokenId

MAX_INLINE_IDS = 16_384  # joining this many in the API server delays other responses by about a millisecond


class TokenizeRequest(TemplateFields, kw_only=True, forbid_unknown_fields=True):
    text: str | None = None
    messages: Messages | None = None
    tools: list[Tool] | None = None
    add_special_tokens: bool | None = None
    pieces: bool | None = None


class DetokenizeRequest(Struct, forbid_unknown_fields=True):
    ids: list[TokenId]
    skip_special_tokens: bool | None = None


async def handle_tokenize(model: ServedModel, request: Request, body: TokenizeRequest) -> Response:
    source: str | ChatPromptRequest
    if body.messages and body.text is None:
        conversation = body.build_conversation(model.server.settings, body.messages, body.tools)
        source = await build_unqueued_chat_request(model, request.client_id, conversation)
    elif body.text is not None and not body.messages and not body.tools:
        body.reject_template_fields("with `text`")
        source = body.text
    else:
        raise build_field_error("text", "must be given, or else `messages` with any `tools`, but not both")
    tokenizer_request = TokenizeTextRequest(source, body.add_special_tokens is not False, bool(body.pieces))
    return Response(await model.tokenizer_pool.request_json(tokenizer_request, request.client_id))


async def handle_detokenize(model: ServedModel, request: Request, body: DetokenizeRequest) -> Response:
    info, ids, skip_special_tokens = model.tokenizer_pool.info, body.ids, bool(body.skip_special_tokens)
    if info.decodes_by_concatenation and len(ids) <= MAX_INLINE_IDS and max(ids, default=0) < len(info.pieces):
        hidden_ids = info.control_token_ids if skip_special_tokens else ()
        return Response(orjson.dumps({"text": join_pieces(info.pieces, ids, hidden_ids, info.adds_prefix_space)}))
    tokenizer_request = DetokenizeIdsRequest(ids, skip_special_tokens)
    return Response(await model.tokenizer_pool.request_json(tokenizer_request, request.client_id))
