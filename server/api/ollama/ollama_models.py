"""Ollama's view of the served models: their names, and the routes that describe them."""

import hashlib
from datetime import UTC, datetime
from typing import Any

from ...http.handler_types import Request, Response
from ...http.http_errors import HttpError
from ...models.description import ModelDescription
from ...serving.model_registry import ModelRegistry
from ...serving.served_model import ServedModel
from ..fields import matches_model_name
from .ollama_encoder import encode_line
from .ollama_requests import OllamaShowRequest

API_VERSION = "0.14.0"  # of Ollama. Clients compare it with the version that added a feature.
NEVER = datetime(9999, 1, 1, tzinfo=UTC)


def find_description(model: ServedModel, name: str | None) -> ModelDescription:
    """Ollama's clients read a 404 as "not installed", so here a name must be that of a served model."""
    for description in model.descriptions:
        if not name or any(matches_model_name(each, description.name) for each in (name, name.removesuffix(":latest"))):
            return description
    names = ", ".join(description.name for description in model.descriptions)
    raise HttpError(404, f"model '{str(name)[:100]}' not found. This server has: {names}", code="model_not_found")


def format_details(description: ModelDescription) -> dict[str, Any]:
    return {
        "parent_model": "",
        "format": "gguf",
        "family": description.architecture,
        "families": [description.architecture],
        "parameter_size": description.size_label,
        "quantization_level": description.file_type,
    }


def format_entry(description: ModelDescription) -> dict[str, Any]:
    return {
        "name": description.name,
        "model": description.name,
        "modified_at": datetime.fromtimestamp(description.modified_time, UTC),
        "size": description.byte_count,
        "digest": hashlib.sha256(repr(description).encode()).hexdigest(),  # clients use it only to tell models apart
        "details": format_details(description),
    }


def handle_tags(registry: ModelRegistry, request: Request) -> Response:
    return Response(encode_line({"models": list(map(format_entry, registry.get_default_model().descriptions))}))


def handle_ps(registry: ModelRegistry, request: Request) -> Response:
    model = registry.get_default_model()
    entries = [
        format_entry(description) | {"expires_at": NEVER, "context_length": model.get_context_length(description.name)}
        for description in model.descriptions
    ]
    return Response(encode_line({"models": entries}))


def handle_version(registry: ModelRegistry, request: Request) -> Response:
    return Response(encode_line({"version": API_VERSION}))


async def handle_show(model: ServedModel, request: Request, body: OllamaShowRequest) -> Response:
    description = find_description(model, body.model or body.name)
    model_info: dict[str, Any] = {
        "general.architecture": description.architecture,
        "general.basename": description.name.rpartition("/")[2],
        f"{description.architecture}.context_length": model.get_context_length(description.name),
    }
    if description.name == model.embedding_name:
        capabilities = ["embedding"]
        model_info[f"{description.architecture}.embedding_length"] = model.engine.info.embedding_dimensions
    else:
        capabilities = list_generation_capabilities(model)
    fields = {"modified_at": format_entry(description)["modified_at"], "details": format_details(description)}
    return Response(encode_line(fields | {"model_info": model_info, "capabilities": capabilities}))


def list_generation_capabilities(model: ServedModel) -> list[str]:
    tokenizer_info = model.tokenizer_pool.info
    capabilities = {
        "completion": True,
        "tools": tokenizer_info.has_chat_template,  # a template that knows no tools gets them as text
        "thinking": tokenizer_info.reasoning_start_marker is not None,
        "vision": "image" in model.engine.info.modalities,
    }
    return [name for name, is_supported in capabilities.items() if is_supported]
