"""Resolves a JSON schema into alternatives of one type each, for the argument parsers and their grammars.

The schema comes from the client, and may be malformed anywhere.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
ANNOTATIONS = frozenset(
    """title description default examples deprecated readOnly writeOnly discriminator nullable
    $comment $schema $id $defs definitions x-guidance""".split()  # noqa: SIM905
)
CONFLICTS = "x-conflicts"  # lists the keywords of which a merged schema could keep only one value
MAX_EXPANSION_STEPS = 4096  # bounds the time that one parameter takes in the API server
MAX_EXPANSION_DEPTH = 32


def resolve_reference(root: Any, reference: Any) -> Any:
    """Return the subschema of `root` at the JSON pointer `reference`, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    node = root
    for segment in reference.split("/")[1:]:
        key = unquote(segment).replace("~1", "/").replace("~0", "~")
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = coerce_to(dict, node).get(key)
    return node if isinstance(node, dict | bool) else None


def expand_alternatives(schema: Any, root: Any) -> list[Schema]:
    """Return schemas whose union is `schema`. Each has one `type`, and no `$ref`, `const` or combinator."""
    expander = _Expander(root)
    flat_schemas = islice(expander.expand_schema(schema, 0), MAX_EXPANSION_STEPS)
    return [alternative for flat in flat_schemas for alternative in _split_by_type(flat)]


def get_property_schema(schema: Schema, key: str) -> Any:
    return coerce_to(dict, schema.get("properties")).get(key, schema.get("additionalProperties", True))


def get_item_schemas(schema: Schema) -> tuple[list[Any], Any]:
    """Return the schemas of an array's first items, and the schema of all later items."""
    if isinstance(schema.get("items"), list):  # draft 7
        return schema["items"], schema.get("additionalItems", True)
    return coerce_to(list, schema.get("prefixItems")), schema.get("items", True)


def coerce_to(expected_type: type, value: Any) -> Any:
    """Return `value` if it is an `expected_type`, and an empty instance otherwise."""
    return value if isinstance(value, expected_type) else expected_type()


class _Expander:
    def __init__(self, root: Any) -> None:
        self._root, self._step_count = root, 0

    def expand_schema(self, schema: Any, depth: int) -> Iterator[Schema]:
        self._step_count += 1
        if schema is False or depth > MAX_EXPANSION_DEPTH or self._step_count > MAX_EXPANSION_STEPS:
            return
        local = {key: value for key, value in coerce_to(dict, schema).items() if key not in ANNOTATIONS}
        if "const" in local:
            local["enum"] = [local.pop("const")]
        # Each conjunct is a list of options.
        conjuncts = [[part] for part in coerce_to(list, local.pop("allOf", None))]
        conjuncts += filter(None, [coerce_to(list, local.pop(keyword, None)) for keyword in ("anyOf", "oneOf")])
        if "$ref" in local:
            conjuncts.append([resolve_reference(self._root, local.pop("$ref"))])
        merged = [local]
        for options in conjuncts:
            expanded = [flat for option in options for flat in self.expand_schema(option, depth + 1)]
            products = (_merge_schemas(left, right) for left in merged for right in expanded)
            merged = list(islice(products, max(MAX_EXPANSION_STEPS - self._step_count, 1)))
            self._step_count += len(merged)
        yield from merged


def _merge_schemas(left: Schema, right: Schema) -> Schema:
    """Return the intersection of two schemas that have no combinator."""
    merged = left | right
    conflicts = [*coerce_to(list, left.get(CONFLICTS)), *coerce_to(list, right.get(CONFLICTS))]
    for keyword in left.keys() & right.keys() - {CONFLICTS, "properties"}:
        if keyword == "type":
            merged[keyword] = [name for name in _get_types(left) if name in _get_types(right)]
        elif keyword == "enum":
            merged[keyword] = [
                value for value in coerce_to(list, left[keyword]) if value in coerce_to(list, right[keyword])
            ]
        elif keyword == "required":
            merged[keyword] = coerce_to(list, left[keyword]) + coerce_to(list, right[keyword])
        elif keyword in ("items", "additionalProperties") and not isinstance(left[keyword], list):
            merged[keyword] = _intersect_subschemas(left[keyword], right[keyword])
        elif left[keyword] != right[keyword]:
            conflicts.append(keyword)
    if keys := coerce_to(dict, left.get("properties")) | coerce_to(dict, right.get("properties")):
        merged["properties"] = {
            key: _intersect_subschemas(get_property_schema(left, key), get_property_schema(right, key)) for key in keys
        }
    return merged | {CONFLICTS: conflicts} if conflicts else merged


def _intersect_subschemas(left: Any, right: Any) -> Any:
    if left is True or right is False or left == right:
        return right
    return left if right is True or left is False else {"allOf": [left, right]}


def _get_types(schema: Schema) -> list[str]:
    """Return the types that `schema` allows. "number" is listed together with "integer"."""
    declared = schema.get("type")
    names = declared if isinstance(declared, list) else [declared]
    types = [name for name in JSON_TYPES.values() if name in names or (name == "integer" and "number" in names)]
    return types if types or declared == [] else list(JSON_TYPES.values())


def _split_by_type(schema: Schema) -> Iterator[Schema]:
    types = _get_types(schema)
    for name in types:
        if isinstance(schema.get("enum"), list):
            if values := [value for value in schema["enum"] if JSON_TYPES[type(value)] == name]:
                yield schema | {"type": name, "enum": values}
        elif name != "integer" or "number" not in types:
            yield schema | {"type": name}
