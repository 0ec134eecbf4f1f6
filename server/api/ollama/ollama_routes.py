"""The routes of the Ollama API, and its error shape."""

import time
from array import array
from functools import partial

import msgspec
import orjson

from ...errors import InvalidRequestError, RequestError
from ...http.handler_types import CONTENT_TYPE_JSON, Request, Response
from ...http.http_errors import HttpError
from ...serving.embedding import compute_embeddings, get_embedding_name
from ...serving.events import Usage
from ...serving.params import EmbeddingParams
from ...serving.served_model import ServedModel
from ..endpoint import Endpoint
from ..generation_handler import get_request_origin, serve_generation
from .ollama_encoder import (
    CONTENT_TYPE_NDJSON,
    OllamaEncoder,
    OutputFormatter,
    encode_line,
    format_chat_output,
    format_generate_output,
    format_header,
)
from .ollama_models import find_description, handle_ps, handle_show, handle_tags, handle_version
from .ollama_requests import (
    OllamaChatRequest,
    OllamaEmbeddingsRequest,
    OllamaEmbedRequest,
    OllamaGenerateRequest,
    OllamaModelRequest,
    OllamaShowRequest,
)


class OllamaError(msgspec.Struct):
    error: str
    code: str | None  # tokenweir's, as on the other routes


def format_ollama_error(error: RequestError, stream_content_type: str | None) -> bytes:
    return msgspec.json.encode(OllamaError(error.message, error.code)) + b"\n"


async def handle_generation(
    format_output: OutputFormatter,
    model: ServedModel,
    request: Request,
    body: OllamaChatRequest | OllamaGenerateRequest,
) -> Response | None:
    served_name = find_description(model, body.model).name
    model_name = body.model or served_name  # clients match the response to their own spelling
    if (params := body.to_params(model)) is None:
        fields = format_header(model_name) | format_output("", {}) | {"done": True, "done_reason": "load"}
        return Response(encode_line(fields))
    if served_name != model.name:
        raise InvalidRequestError(f"{served_name} only makes embeddings.", "model", "model_not_supported")
    create_encoder = partial(OllamaEncoder, model_name=model_name, format_output=format_output)
    return await serve_generation(model, request, params, create_encoder)


async def embed_inputs(
    model: ServedModel, request: Request, name: str | None, params: EmbeddingParams
) -> tuple[list[orjson.Fragment | None], Usage]:
    embedding_name = get_embedding_name(model)
    if name and find_description(model, name).name != embedding_name:
        raise InvalidRequestError(
            f"This model makes no embeddings; use {embedding_name}.", "model", "model_not_supported"
        )
    vectors: list[orjson.Fragment | None] = [None] * len(params.inputs)

    def encode_vector(index: int, vector: "array[float]") -> None:
        vectors[index] = orjson.Fragment(orjson.dumps(vector.tolist()))

    usage = await compute_embeddings(model, get_request_origin(request), params, encode_vector) if vectors else Usage()
    return vectors, usage


async def handle_embed(model: ServedModel, request: Request, body: OllamaEmbedRequest) -> Response:
    start_ns = time.monotonic_ns()
    texts = [body.input] if isinstance(body.input, str) and body.input else body.input or []
    params = EmbeddingParams(list(texts), body.dimensions, truncate=body.truncate is not False)
    vectors, usage = await embed_inputs(model, request, body.model, params)
    counts = {"total_duration": time.monotonic_ns() - start_ns, "prompt_eval_count": usage.prompt_tokens}
    return Response(encode_line({"model": body.model or model.embedding_name, "embeddings": vectors, **counts}))


async def handle_legacy_embeddings(model: ServedModel, request: Request, body: OllamaEmbeddingsRequest) -> Response:
    params = EmbeddingParams([body.prompt] if body.prompt else [], truncate=True)
    vectors, _ = await embed_inputs(model, request, body.model, params)
    return Response(encode_line({"embedding": vectors[0] if vectors else []}))


async def handle_pull(model: ServedModel, request: Request, body: OllamaModelRequest) -> Response:
    message = "A request cannot start a download. On the server, run: tokenweir -p ORG/REPOSITORY"
    raise HttpError(403, message, code="pull_not_allowed")


make_endpoint = partial(Endpoint, format_error=format_ollama_error, error_type=OllamaError)
make_generation_endpoint = partial(make_endpoint, queued=True, content_types=(CONTENT_TYPE_NDJSON, CONTENT_TYPE_JSON))
handle_chat = partial(handle_generation, format_chat_output)
handle_generate = partial(handle_generation, format_generate_output)
OLLAMA_ENDPOINTS = [
    make_generation_endpoint("/api/chat", "ollama_chat", "Ollama's chat.", handle_chat, OllamaChatRequest),
    make_generation_endpoint(
        "/api/generate", "ollama_generate", "Ollama's completion of a prompt.", handle_generate, OllamaGenerateRequest
    ),
    make_endpoint("/api/embed", "ollama_embed", "Ollama's embeddings.", handle_embed, OllamaEmbedRequest, queued=True),
    make_endpoint(
        "/api/embeddings",
        "ollama_embeddings",
        "Ollama's earlier route for one embedding.",
        handle_legacy_embeddings,
        OllamaEmbeddingsRequest,
        queued=True,
    ),
    make_endpoint(
        "/api/show", "ollama_show", "A model's capabilities and context length.", handle_show, OllamaShowRequest
    ),
    make_endpoint(
        "/api/pull", "ollama_pull", "Always a 403: requests start no download.", handle_pull, OllamaModelRequest
    ),
    make_endpoint("/api/tags", "ollama_tags", "The served models.", handle_tags),
    make_endpoint("/api/ps", "ollama_ps", "The loaded models.", handle_ps),
    make_endpoint("/api/version", "ollama_version", "The version of Ollama whose API is served.", handle_version),
]
