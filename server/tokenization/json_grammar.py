"""Turns a JSON schema into a `%json` rule of llguidance."""

import json
from collections.abc import Iterator
from typing import Any

from ..output.schema_types import Schema, resolve_reference
from .grammar_checks import check_compilation, check_generation, check_lexer_cost, run_checks

# One spelling, so that punctuation is forced and the engine can process it in a single step.
SINGLE_LINE_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# A model often follows a bracket with a line break. If that is masked, it closes the bracket or invents a key.
MULTI_LINE_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,40}", "item_separator": ",", "key_separator": ": "}
SCALAR_TYPES = ["string", "number", "integer", "boolean", "null"]
MAX_EXACT_INTEGER = 2**53


def prepare_schema(schema: Schema) -> Schema:
    """Return the copy of `schema` that is enforced. Raise ValueError if llguidance cannot enforce it."""
    prepared: Schema = _copy_with_exact_bounds(schema)
    _close_objects(prepared)
    run_checks(f"start: {build_json_rule(prepared)}", check_compilation, check_generation)
    for subschema in _iterate_subschemas(prepared):
        if isinstance(subschema.get("pattern"), str):
            constraints = {key: subschema[key] for key in ("pattern", "minLength", "maxLength") if key in subschema}
            run_checks(f"start: %json {json.dumps(constraints | {'type': 'string'})}", check_lexer_cost)
    return prepared


def find_schema_error(schema: Schema) -> str | None:
    """Return the reason why llguidance cannot enforce `schema`, or None if it can."""
    try:
        prepare_schema(schema)
    except ValueError as error:
        return str(error)
    return None


def build_json_rule(schema: Schema, is_multi_line: bool = False) -> str:
    is_multi_line = is_multi_line or not all(map(_has_fixed_start, _iterate_subschemas(schema)))
    # These options replace the client's, which could loosen the schema.
    return "%json " + json.dumps(
        {**schema, "x-guidance": MULTI_LINE_JSON_OPTIONS if is_multi_line else SINGLE_LINE_JSON_OPTIONS}
    )


def detach_subschema(subschema: Schema, root: Schema) -> Schema:
    """Return a self-contained copy of `subschema`, with the parts of `root` that it references in its `$defs`."""
    references: list[str] = []

    def rewrite_references(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(rewrite_references, node))
        if not isinstance(node, dict):
            return node
        rewritten = {key: rewrite_references(value) for key, value in node.items()}
        if resolve_reference(root, node.get("$ref")) is not None:
            if node["$ref"] not in references:
                references.append(node["$ref"])
            rewritten["$ref"] = f"#/$defs/{references.index(node['$ref'])}"
        return rewritten

    def copy_schema(schema: Any) -> Any:
        if isinstance(schema, dict):
            schema = {key: value for key, value in schema.items() if key not in ("$defs", "definitions", "$id")}
        return rewrite_references(schema)

    detached: Schema = copy_schema(subschema)
    # Copying a definition may append to references.
    definitions = {str(index): copy_schema(resolve_reference(root, each)) for index, each in enumerate(references)}
    return detached | {"$defs": definitions} if definitions else detached


def _close_objects(schema: Schema) -> None:
    """Forbid other properties in each object that declares some. A model that may invent them may never stop."""
    subschemas = list(_iterate_subschemas(schema))
    for keywords in (subschema.keys() for subschema in subschemas):
        if keywords & {"allOf", "oneOf"} or (keywords & {"anyOf", "$ref"} and keywords & {"properties", "required"}):
            return  # where subschemas combine, closing one changes the meaning of the others
    for subschema in subschemas:
        properties, required = subschema.get("properties"), subschema.get("required", [])
        is_well_formed = isinstance(properties, dict) and isinstance(required, list)
        if is_well_formed and properties and set(map(str, required)) <= set(properties):
            subschema.setdefault("additionalProperties", False)


def _has_fixed_start(schema: Schema) -> bool:
    """Return whether the text after an opening bracket of `schema` is forced. Its subschemas are not examined."""
    types, properties, required = schema.get("type"), schema.get("properties"), schema.get("required")
    if schema.keys() & {"enum", "const"}:
        return True
    if types is None and properties is None and schema.keys() & {"$ref", "anyOf"}:
        return True
    is_first_key_fixed = False
    if schema.get("additionalProperties") is False and isinstance(properties, dict):
        is_first_key_fixed = not properties or (isinstance(required, list) and next(iter(properties)) in required)
    types = types if isinstance(types, list) else [types]
    return all(name in SCALAR_TYPES or (name == "object" and is_first_key_fixed) for name in types)


def _iterate_subschemas(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, list):
        for item in schema:
            yield from _iterate_subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in ("properties", "patternProperties", "$defs", "definitions") and isinstance(value, dict):
                yield from _iterate_subschemas(list(value.values()))
            elif keyword in ("items", "prefixItems", "additionalProperties", "anyOf"):
                yield from _iterate_subschemas(value)


def _copy_with_exact_bounds(node: Any, keyword: str = "") -> Any:
    """Copy a schema, avoiding two faults of llguidance: it rounds large integers, and counts a repeated key twice."""
    if isinstance(node, dict):
        min_properties, required = node.get("minProperties"), node.get("required")
        required_count = len(required) if isinstance(required, list) else 0
        if isinstance(min_properties, int) and min_properties > max(1, required_count):
            raise ValueError("minProperties is above 1 and above the number of required properties.")
        return {key: _copy_with_exact_bounds(value, key) for key, value in node.items()}
    if isinstance(node, list):
        return [_copy_with_exact_bounds(item, keyword) for item in node]
    if isinstance(node, int) and abs(node) > MAX_EXACT_INTEGER:
        if keyword in (("maximum", "exclusiveMaximum") if node > 0 else ("minimum", "exclusiveMinimum")):
            return MAX_EXACT_INTEGER if node > 0 else -MAX_EXACT_INTEGER  # narrows the bounds of a 64-bit type
        if keyword not in ("default", "examples"):
            raise ValueError(f"{node} is beyond 2**53.")
    return node
