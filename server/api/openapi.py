"""Builds /openapi.json from the declarations that validate requests."""

from collections.abc import Sequence
from typing import Any

import msgspec
import orjson

from .. import __version__
from ..http.handler_types import CONTENT_TYPE_JSON
from .endpoint import Endpoint
from .openai.error_format import ErrorReply


def build_openapi_document(endpoints: Sequence[Endpoint]) -> bytes:
    declared_types = (each for endpoint in endpoints for each in (endpoint.error_type, endpoint.body_type) if each)
    types = list(dict.fromkeys([ErrorReply, *declared_types]))
    references, schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    contents = {each: {CONTENT_TYPE_JSON: {"schema": ref}} for each, ref in zip(types, references, strict=True)}
    paths = {}
    for endpoint in endpoints:
        success_content: dict[str, Any] = {content_type: {} for content_type in endpoint.content_types}
        operation: dict[str, Any] = {
            "operationId": endpoint.operation_id,
            "summary": endpoint.summary,
            "security": [] if endpoint.public else [{"key": []}, {}],
            "responses": {
                "200": {"description": "Success", "content": success_content},
                "default": {"description": "An error", "content": contents[endpoint.error_type or ErrorReply]},
            },
        }
        if endpoint.body_type:
            operation["requestBody"] = {"required": True, "content": contents[endpoint.body_type]}
        if endpoint.path.endswith("*"):
            operation["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}]
        paths[endpoint.path.replace("*", "{name}")] = {"post" if endpoint.body_type else "get": operation}
    components = {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    info = {"title": "tokenweir", "version": __version__}
    return orjson.dumps({"openapi": "3.1.0", "info": info, "paths": paths, "components": components})
