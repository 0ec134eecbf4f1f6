"""Reads a request body into the Struct that declares it, or says what is wrong with it."""

import codecs
import gc
import re
from typing import Any, TypeVar

import msgspec
import orjson
from msgspec import inspect

from ..errors import InvalidRequestError, RequestError, build_field_error
from ..output.surrogates import replace_lone_surrogates
from .unsupported_fields import reject_unsupported_fields

Body = TypeVar("Body", bound=msgspec.Struct)
PATH_STEP = re.compile(r"\.(\w+)|\[(\d+|\.\.\.)\]")
UNKNOWN_FIELD = re.compile(r"Object contains unknown field `(.*)`", re.DOTALL)
MISSING_FIELD = re.compile(r"Object missing required field `(.*)`")
MAX_QUOTED_CHARACTERS = 60  # characters of a client's value that an error repeats


def read_body(data: bytes, body_type: type[Body]) -> Body:
    gc.disable()  # JSON has no cycles, and collections would make a body of many small lists seven times as slow
    try:
        return _parse_body(data, body_type)
    finally:
        gc.enable()


def parse_json(data: bytes) -> Any:
    """Parse JSON, reading a lone surrogate as U+FFFD. Only a document that fails to parse is searched for one."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return orjson.loads(replace_lone_surrogates(data))


def _parse_body(data: bytes, body_type: type[Body]) -> Body:
    try:
        document = parse_json(data.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"The body must be a JSON object in UTF-8: {error}.", code="invalid_json") from None
    try:
        body = msgspec.convert(document, body_type, strict=False)  # not strict, so that 20.0 is 20
    except msgspec.ValidationError as error:
        raise convert_validation_error(str(error), document, body_type) from None
    reject_unsupported_fields(document, getattr(body_type, "UNSUPPORTED_FIELDS", {}))
    return body


def convert_validation_error(message: str, document: Any, body_type: type) -> RequestError:
    """Rewrite msgspec's `message` so that it starts with the field, and gives the value and what is allowed."""
    if unknown := UNKNOWN_FIELD.fullmatch(message):  # first, since the client's name may look like any other message
        return build_field_error(
            unknown[1][:MAX_QUOTED_CHARACTERS],
            "is not a field of this route; /openapi.json lists them",
            "unknown_field",
        )
    match = re.fullmatch(r"(.*?)(?: - at (`key` in )?`\$([\w.\[\]]*)`)?", message, re.DOTALL)
    assert match
    problem, in_key, path = match.groups("")
    if missing := MISSING_FIELD.fullmatch(problem):
        return build_field_error(f"{path}.{missing[1]}".removeprefix("."), "is required", "missing_field")
    if not path:
        return InvalidRequestError("The body must be a JSON object.", code="invalid_json")

    steps = PATH_STEP.findall(path)
    if problem.startswith("Invalid enum"):
        problem = "expected " + " or ".join(
            map(repr, list_literal_values(inspect.type_info(body_type), [n for n, _ in steps if n]))
        )
    problem = problem[0].lower() + re.sub(r"`| \| null", "", problem[1:])
    value = get_value_at(document, steps)
    if isinstance(value, str | int | float):
        problem = f"{problem.partition(', got')[0]}, got {orjson.dumps(value).decode()[:MAX_QUOTED_CHARACTERS]}"
    return build_field_error(
        path[1:].removesuffix("[...]"), f"{'has a bad key' if in_key else 'is not valid'}: {problem}"
    )


def get_value_at(value: Any, steps: list[tuple[str, str]]) -> Any:
    for name, index in steps:
        if index == "...":  # msgspec does not say which entry of a mapping
            return None
        value = value[name or int(index)]
    return value


def list_literal_values(body_type: inspect.Type, names: list[str]) -> list[Any]:
    """Return the literal values allowed for the field that the path `names` leads to."""
    match body_type:
        case inspect.Metadata(type=inner) | inspect.ListType(item_type=inner):
            return list_literal_values(inner, names)
        case inspect.UnionType(types=members):
            return [value for member in members for value in list_literal_values(member, names)]
        case inspect.StructType(fields=fields) if names:
            return [
                value
                for field in fields
                if field.name == names[0]
                for value in list_literal_values(field.type, names[1:])
            ]
        case inspect.LiteralType(values=values) if not names:
            return list(values)
    return []
