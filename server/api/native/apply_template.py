"""POST /apply-template: the prompt that a chat completion request would give, as text."""

from ...http.handler_types import Request, Response
from ...ipc.tokenizer_messages import RenderChatRequest
from ...serving.preprocessing import build_unqueued_chat_request
from ...serving.served_model import ServedModel
from ..openai.chat_completions import ChatRequest


async def handle_apply_template(model: ServedModel, request: Request, body: ChatRequest) -> Response:
    chat_request = await build_unqueued_chat_request(model, request.client_id, body.to_conversation(model))
    return Response(await model.tokenizer_pool.request_json(RenderChatRequest(chat_request), request.client_id))
