"""The declaration of one route, from which both its HTTP handler and its OpenAPI entry are made."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from ..http.handler_types import CONTENT_TYPE_JSON, ErrorFormatter, PendingResponse, Request, Response, Route
from ..serving.model_registry import ModelRegistry
from .request_body import read_body


@dataclass(frozen=True)
class Endpoint:
    """One route of the API.

    A GET handler takes (registry, request). A POST handler is a coroutine that takes (model, request, body).
    """

    path: str
    operation_id: str
    summary: str
    handler: Callable[..., Any]
    body_type: type[msgspec.Struct] | None = None  # None: a GET
    queued: bool = False  # it goes through the admission queue
    public: bool = False  # it needs no API key
    content_types: tuple[str, ...] = (CONTENT_TYPE_JSON,)
    format_error: ErrorFormatter | None = None  # None: OpenAI's shape
    error_type: type[msgspec.Struct] | None = None  # what `format_error` gives, for /openapi.json

    def build_route(self, registry: ModelRegistry) -> Route:
        return Route(
            "POST" if self.body_type else "GET",
            self.path,
            partial(self._handle_post, registry) if self.body_type else partial(self.handler, registry),
            format_error=self.format_error,
            public=self.public,
            survives_half_close=not self.queued,
        )

    def _handle_post(self, registry: ModelRegistry, request: Request) -> PendingResponse:
        """Check admission, then parse the body. A rejection creates no task, so that overload costs little."""
        assert self.body_type
        if self.queued:
            registry.check_admission(request.client_id)
        elif registry.default_model is None:
            raise registry.build_unavailable_error()
        return self._run_handler(registry, request, read_body(request.body, self.body_type))

    async def _run_handler(self, registry: ModelRegistry, request: Request, body: msgspec.Struct) -> Response | None:
        async with registry.acquire(getattr(body, "model", None)) as model:
            response: Response | None = await self.handler(model, request, body)
            return response
