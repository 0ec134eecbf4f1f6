"""The fields that constrain the output to a schema or grammar, under the names that other servers give them."""

from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from ..errors import build_field_error
from ..serving.params import Constraint, ConstraintKind
from .request_body import parse_json

Schema = dict[str, Any] | str  # a string holds the schema as JSON
Choices = Annotated[list[str], Meta(min_length=1)]

CONSTRAINT_KINDS: dict[str, ConstraintKind] = {
    "json_schema": "json",
    "grammar": "gbnf",
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "gbnf",
    "regex": "regex",
    "ebnf": "gbnf",
}
STRUCTURED_OUTPUT_KINDS: dict[str, ConstraintKind] = {
    "json": "json",
    "regex": "regex",
    "choice": "choice",
    "grammar": "gbnf",
}


class StructuredOutputs(Struct):
    json: Schema | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    json_object: bool | None = None


def read_constraints(fields: Struct, kinds: dict[str, ConstraintKind], prefix: str = "") -> Iterator[Constraint]:
    """Yield a constraint for each field in `kinds` that is set. Clients send an empty string for no constraint."""
    for name, kind in kinds.items():
        value = getattr(fields, name)
        if value is not None and value != "":
            yield Constraint(prefix + name, kind, parse_schema(value, prefix + name) if kind == "json" else value)


def parse_schema(schema: Schema, param: str) -> dict[str, Any]:
    try:
        parsed = parse_json(schema.encode()) if isinstance(schema, str) else schema
    except ValueError as error:
        raise build_field_error(param, f"is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise build_field_error(param, "must be a JSON schema, which is an object")
    return parsed
