"""The routes of the OpenAI API."""

from ...http.handler_types import CONTENT_TYPE_JSON, CONTENT_TYPE_SSE
from ..endpoint import Endpoint
from .chat_completions import ChatRequest, handle_chat_completions
from .completions import CompletionRequest, handle_completions
from .embeddings import EmbeddingRequest, handle_embeddings
from .model_list import handle_model_card, handle_model_list

OPENAI_ENDPOINTS = [
    Endpoint(
        "/v1/chat/completions",
        "chat_completions",
        "OpenAI's chat completions.",
        handle_chat_completions,
        ChatRequest,
        queued=True,
        content_types=(CONTENT_TYPE_JSON, CONTENT_TYPE_SSE),
    ),
    Endpoint(
        "/v1/completions",
        "completions",
        "OpenAI's text completions.",
        handle_completions,
        CompletionRequest,
        queued=True,
        content_types=(CONTENT_TYPE_JSON, CONTENT_TYPE_SSE),
    ),
    Endpoint("/v1/embeddings", "embeddings", "OpenAI's embeddings.", handle_embeddings, EmbeddingRequest, queued=True),
    Endpoint("/v1/models", "models", "OpenAI's list of models.", handle_model_list),
    Endpoint("/v1/models/*", "model", "The model that answers to a name. Any name is accepted.", handle_model_card),
]
