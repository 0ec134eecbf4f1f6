"""tokenweir's own routes."""

from ...http.handler_types import CONTENT_TYPE_JSON, CONTENT_TYPE_SSE
from ..endpoint import Endpoint
from ..openai.chat_completions import ChatRequest
from .apply_template import handle_apply_template
from .generate import GenerateRequest, handle_generate
from .infill import InfillRequest, handle_infill
from .status import handle_health, handle_info, handle_metrics
from .tokenize import DetokenizeRequest, TokenizeRequest, handle_detokenize, handle_tokenize
from .transform_route import TransformRequest, handle_transform

NATIVE_ENDPOINTS = [
    Endpoint(
        "/generate",
        "generate",
        "Generate one reply to a prompt or a conversation.",
        handle_generate,
        GenerateRequest,
        queued=True,
        content_types=(CONTENT_TYPE_JSON, CONTENT_TYPE_SSE, "text/plain"),
    ),
    Endpoint(
        "/transform",
        "transform",
        "Dataset records as training samples.",
        handle_transform,
        TransformRequest,
        queued=True,
    ),
    Endpoint(
        "/tokenize",
        "tokenize",
        "The token ids of a text, or of messages in the chat template.",
        handle_tokenize,
        TokenizeRequest,
    ),
    Endpoint("/detokenize", "detokenize", "The text of token ids.", handle_detokenize, DetokenizeRequest),
    Endpoint(
        "/apply-template",
        "apply_template",
        "The prompt of a chat completion request, as text.",
        handle_apply_template,
        ChatRequest,
    ),
    Endpoint(
        "/infill",
        "infill",
        "Fill in the text between a prefix and a suffix.",
        handle_infill,
        InfillRequest,
        queued=True,
        content_types=(CONTENT_TYPE_JSON, CONTENT_TYPE_SSE),
    ),
    Endpoint("/health", "health", "200 only when a request could be served.", handle_health, public=True),
    Endpoint("/info", "info", "The model, limits, defaults, kernel and load.", handle_info),
    Endpoint("/metrics", "metrics", "Prometheus metrics.", handle_metrics, content_types=("text/plain",)),
]
