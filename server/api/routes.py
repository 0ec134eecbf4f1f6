"""The route table."""

import dataclasses
from functools import cache

from ..http.handler_types import Request, Response, Route
from ..serving.model_registry import ModelRegistry
from .anthropic.anthropic_routes import ANTHROPIC_ENDPOINTS
from .endpoint import Endpoint
from .native.native_routes import NATIVE_ENDPOINTS
from .ollama.ollama_routes import OLLAMA_ENDPOINTS
from .openai.openai_routes import OPENAI_ENDPOINTS
from .openai.responses.responses_routes import RESPONSES_ENDPOINTS
from .openapi import build_openapi_document

# These also answer without /v1, as in llama-server, so that a base URL works with or without it.
PATHS_WITH_OPTIONAL_VERSION = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/responses",
    "/v1/models",
)


def handle_openapi(registry: ModelRegistry, request: Request) -> Response:
    return get_openapi_response()


@cache
def get_openapi_response() -> Response:
    return Response(build_openapi_document(ENDPOINTS))


ENDPOINTS = [
    *NATIVE_ENDPOINTS,
    *OPENAI_ENDPOINTS,
    *RESPONSES_ENDPOINTS,
    *ANTHROPIC_ENDPOINTS,
    *OLLAMA_ENDPOINTS,
    Endpoint("/openapi.json", "openapi", "This description.", handle_openapi),
]


def build_routes(registry: ModelRegistry) -> list[Route]:
    routes = [endpoint.build_route(registry) for endpoint in ENDPOINTS]
    aliased_routes = (route for route in routes if route.path in PATHS_WITH_OPTIONAL_VERSION)
    return routes + [dataclasses.replace(route, path=route.path.removeprefix("/v1")) for route in aliased_routes]
