"""Reads items, content parts and tools, which arrive as plain objects because newer clients add types to them."""

from typing import Any

import msgspec
import orjson

from ....errors import InvalidRequestError, build_field_error
from ...request_body import Body, convert_validation_error

JsonObject = dict[str, Any]


def read_object(fields: JsonObject, struct_type: type[Body], param: str) -> Body:
    """Validate `fields`, which are at the path `param` of the request."""
    try:
        return msgspec.convert(fields, struct_type, strict=False)
    except msgspec.ValidationError as validation_error:
        error = convert_validation_error(str(validation_error), fields, struct_type)
    raise InvalidRequestError(error.message.replace("`", f"`{param}.", 1), f"{param}.{error.param}", error.code)


def dump_field(value: Any, param: str) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # orjson parses deeper nesting than it writes
        raise build_field_error(param, "is nested too deeply") from None
