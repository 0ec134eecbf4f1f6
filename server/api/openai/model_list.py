"""GET /v1/models and /v1/models/NAME."""

import time
from typing import Any

import orjson

from ...http.handler_types import Request, Response
from ...serving.model_registry import ModelRegistry
from ...serving.served_model import ServedModel

START_TIME = int(time.time())


def handle_model_list(registry: ModelRegistry, request: Request) -> Response:
    model = registry.get_default_model()
    cards = [format_model_card(model, description.name) for description in model.descriptions]
    return Response(orjson.dumps({"object": "list", "data": cards}))


def handle_model_card(registry: ModelRegistry, request: Request) -> Response:
    model, name = registry.get_default_model(), request.head.path.removeprefix("/v1/models/").rstrip("/")
    return Response(orjson.dumps(format_model_card(model, name if name == model.embedding_name else model.name)))


def format_model_card(model: ServedModel, name: str) -> dict[str, Any]:
    card = {"id": name, "object": "model", "created": START_TIME, "owned_by": "tokenweir"}
    return card | {"max_model_len": model.get_context_length(name)}
