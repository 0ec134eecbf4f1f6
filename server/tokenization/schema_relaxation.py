"""Rewrites a JSON schema that llguidance rejects into one that it enforces.

A keyword that has an equivalent is replaced by it. Any other is removed from a non-strict schema, and is an error in a
strict one. llguidance itself decides which keywords it supports, so no list here has to follow its releases.
"""

import copy
import json
from collections.abc import Iterator
from functools import lru_cache
from itertools import permutations
from typing import Any

from ..output.schema_types import ANNOTATIONS, Schema, coerce_to, expand_alternatives, resolve_reference
from .grammar_checks import MAX_CACHED_CHECKS, MAX_CACHED_GRAMMAR_LENGTH
from .json_grammar import detach_subschema, find_schema_error, prepare_schema
from .string_formats import PATTERN_FORMATS, STANDARD_FORMATS, UNCONSTRAINED_FORMATS

SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties")
SCHEMA_KEYWORDS = ("items", "prefixItems", "additionalItems", "additionalProperties")
COMBINATORS = ("anyOf", "oneOf", "allOf")
# Without the first keyword, the second would apply to more values than it did.
DEPENDENT_KEYWORDS = {
    "properties": "additionalProperties",
    "patternProperties": "additionalProperties",
    "prefixItems": "items",
}
MAX_ENUMERATED_SET_SIZE = 5  # five values give 326 ordered subsets


class UnenforceableSchemaError(ValueError):
    def __init__(self, path: str, reason: object) -> None:
        super().__init__(f"at {path[:500]}: {reason}")


def make_enforceable(schema: Schema, is_strict: bool) -> Schema:
    """Return the schema to enforce for `schema`, which the caller must not modify."""
    text = json.dumps(schema)
    return (_make_enforceable if len(text) > MAX_CACHED_GRAMMAR_LENGTH else _make_enforceable_cached)(text, is_strict)


def _make_enforceable(schema_text: str, is_strict: bool) -> Schema:
    schema: Schema = json.loads(schema_text)
    try:
        return prepare_schema(schema)
    except ValueError:
        _SchemaRewriter(schema, is_strict).rewrite_schema()
    try:
        return prepare_schema(schema)
    except ValueError as error:  # no single keyword is the cause
        if is_strict:
            raise UnenforceableSchemaError("$", error) from None
        return {"type": "object"} if schema.get("type") == "object" else {}


_make_enforceable_cached = lru_cache(MAX_CACHED_CHECKS)(_make_enforceable)


class _SchemaRewriter:
    """Modifies the subschemas that the root reaches, in place."""

    def __init__(self, root: Schema, is_strict: bool) -> None:
        self._root, self._is_strict = root, is_strict
        self._visited: dict[int, Schema] = {}  # by id()
        self._unions: list[tuple[Schema, str]] = []  # each subschema with oneOf and its path, the inner ones first

    def rewrite_schema(self) -> None:
        self._rewrite_node(self._root, "$")
        for node, _ in self._unions:
            self._rewrite_tagged_union(node)
        for node, path in self._unions:
            if "oneOf" in node and (error := find_schema_error(detach_subschema(node, self._root))):
                options = node["oneOf"]
                self._remove_keyword(node, "oneOf", path, error)
                node.setdefault("anyOf", options)

    def _rewrite_node(self, node: Any, path: str) -> None:
        if not isinstance(node, dict) or id(node) in self._visited:
            return
        self._visited[id(node)] = node
        _replace_format(node)
        self._replace_unique_items(node)
        self._replace_property_names(node)
        self._remove_unsupported_keywords(node, path)
        for container, key, child_path in _iterate_children(node, path):
            if not isinstance(container[key], dict | bool):
                self._raise_if_strict(child_path, "a schema must be an object or a boolean.")
                container[key] = True
            self._rewrite_node(container[key], child_path)
        if "$ref" in node:
            target = resolve_reference(self._root, node["$ref"])
            if target is None:
                self._remove_keyword(node, "$ref", path, "it is not a JSON pointer to a part of this schema.")
            else:
                self._rewrite_node(target, "$" + node["$ref"][1:].replace("/", "."))
        if "oneOf" in node:
            self._unions.append((node, path))

    def _remove_unsupported_keywords(self, node: Schema, path: str) -> None:
        """Check the node without its subschemas. If it fails, add its keywords one by one to find the causes."""
        shallow = {key: value for key, value in node.items() if key not in ANNOTATIONS and key != "$ref"}
        shallow = copy.deepcopy(shallow)
        for container, key, _ in _iterate_children(shallow, path):
            container[key] = True
        for keyword in COMBINATORS:
            if coerce_to(list, shallow.get(keyword)):
                del shallow[keyword]
        if not find_schema_error(shallow):
            return
        supported: Schema = {}
        # These come first because they decide whether other keywords are supported, or apply at all.
        for keyword in dict.fromkeys(["type", "required", *SCHEMA_MAP_KEYWORDS, "prefixItems", *shallow]):
            if keyword in shallow and keyword in node:
                if error := find_schema_error(supported | {keyword: shallow[keyword]}):
                    self._remove_keyword(node, keyword, path, error)
                else:
                    supported[keyword] = shallow[keyword]

    def _remove_keyword(self, node: Schema, keyword: str, path: str, reason: str) -> None:
        self._raise_if_strict(f"{path}.{keyword}", reason)
        del node[keyword]
        node.pop(DEPENDENT_KEYWORDS.get(keyword, ""), None)

    def _raise_if_strict(self, path: str, reason: str) -> None:
        if self._is_strict:
            raise UnenforceableSchemaError(path, reason)

    def _list_values(self, schema: Any) -> list[Any] | None:
        """Return the values of a schema that is only an enumeration, and None for any other schema."""
        alternatives = expand_alternatives(schema, self._root)
        if not alternatives or any(alternative.keys() != {"type", "enum"} for alternative in alternatives):
            return None
        values = [value for alternative in alternatives for value in alternative["enum"]]
        return values if len(values) > 64 else [each for index, each in enumerate(values) if each not in values[:index]]

    def _replace_unique_items(self, node: Schema) -> None:
        if "uniqueItems" not in node:
            return
        if node["uniqueItems"] is False or node.get("maxItems") in (0, 1):
            del node["uniqueItems"]
        elif node.get("type") == "array" and not node.keys() & {"prefixItems", "enum", "const"}:
            values = self._list_values(node.get("items"))
            if values and len(values) <= MAX_ENUMERATED_SET_SIZE:
                # minItems and maxItems remain, and select among these.
                node["enum"] = [list(each) for size in range(len(values) + 1) for each in permutations(values, size)]
                del node["uniqueItems"]

    def _replace_property_names(self, node: Schema) -> None:
        if "propertyNames" not in node:
            return
        alternatives = expand_alternatives(node["propertyNames"], self._root)
        strings = [alternative for alternative in alternatives if alternative["type"] == "string"]
        for alternative in strings:
            _replace_format(alternative)
        if {"type": "string"} in strings:
            del node["propertyNames"]
            return
        if node.keys() & {*SCHEMA_MAP_KEYWORDS, "required"} or not strings:
            return
        value_schema = node.get("additionalProperties", True)
        if keys := self._list_values({"anyOf": strings}):
            node["properties"] = {key: copy.deepcopy(value_schema) for key in keys}
        elif len(strings) == 1 and (pattern := _convert_to_pattern(strings[0])):
            node["patternProperties"] = {pattern: value_schema}
        else:
            return
        node["additionalProperties"] = False
        del node["propertyNames"]

    def _rewrite_tagged_union(self, node: Schema) -> None:
        """Require the tag of a union whose options have distinct tags. Its options are then mutually exclusive."""
        options = [list(self._find_variants(option, set())) for option in node["oneOf"]]
        if "anyOf" in node or not all(options):
            return
        for tag in coerce_to(dict, options[0][0].get("properties")):
            tag_sets = [self._collect_tags(variants, tag) for variants in options]
            if all(tag_sets) and len(set().union(*tag_sets)) == sum(map(len, tag_sets)):
                for variant in (variant for variants in options for variant in variants):
                    variant["required"] = list(dict.fromkeys([*variant.get("required", []), tag]))
                node["anyOf"] = node.pop("oneOf")
                return

    def _find_variants(self, schema: Any, visited_ids: set[int]) -> Iterator[Schema]:
        """Yield the subschemas at the leaves of nested references and unions."""
        schema = coerce_to(dict, schema)
        if id(schema) in visited_ids:
            return
        visited_ids.add(id(schema))
        if "$ref" in schema:
            yield from self._find_variants(resolve_reference(self._root, schema["$ref"]), visited_ids)
        elif options := schema.get("oneOf") or schema.get("anyOf"):
            for option in options:
                yield from self._find_variants(option, visited_ids)
        else:
            yield schema

    def _collect_tags(self, variants: list[Schema], tag: str) -> set[str]:
        """Return the JSON of each value of the property `tag`, or an empty set unless all variants enumerate them."""
        tags: set[str] = set()
        for variant in variants:
            values = self._list_values(coerce_to(dict, variant.get("properties")).get(tag))
            if variant.get("type") != "object" or not values:
                return set()
            tags.update(map(json.dumps, values))
        return tags


def _replace_format(node: Schema) -> None:
    name = node.get("format")
    if name in UNCONSTRAINED_FORMATS:
        del node["format"]
    elif isinstance(name, str) and name in PATTERN_FORMATS and "pattern" not in node:
        node["pattern"] = f"^({PATTERN_FORMATS[node.pop('format')]})$"


def _convert_to_pattern(string_schema: Schema) -> str | None:
    """Return one pattern that is equivalent to the constraints of `string_schema`, if there is one."""
    keywords = string_schema.keys() - {"type"}
    if keywords == {"pattern"}:
        return coerce_to(str, string_schema["pattern"]) or None
    if keywords == {"format"} and str(string_schema["format"]) in STANDARD_FORMATS:
        return f"^({STANDARD_FORMATS[string_schema['format']]})$"
    if keywords <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{string_schema.get('minLength', 0)},{string_schema.get('maxLength', '')}}}$"
    return None


def _iterate_children(node: Schema, path: str) -> Iterator[tuple[Any, Any, str]]:
    """Yield the container, the key in it and the path of each direct subschema."""
    for keyword, value in list(node.items()):
        if keyword in SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            yield from ((value, key, f"{path}.{keyword}.{key}") for key in list(value))
        elif keyword in (*COMBINATORS, "items", "prefixItems") and isinstance(value, list):
            yield from ((value, index, f"{path}.{keyword}[{index}]") for index in range(len(value)))
        elif keyword in SCHEMA_KEYWORDS:
            yield node, keyword, f"{path}.{keyword}"
