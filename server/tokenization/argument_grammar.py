"""Compiles a JSON schema into Lark rules for arguments in a syntax other than JSON.

Numbers, and values that the syntax writes as JSON, are left to llguidance's `%json`.
"""

import json
import re
from typing import Any

from llguidance import regex_to_lark

from ..output.format_table import LiteralSyntax, TaggedSyntax
from ..output.schema_types import CONFLICTS, Schema, expand_alternatives, get_item_schemas, get_property_schema
from ..output.tagged_arguments import ARRAY_ITEM_KEY, get_element_layout
from .json_grammar import build_json_rule, detach_subschema, find_schema_error
from .lark_rules import ANY_TEXT, LarkRules, Rule, Symbol, Terminal, exclude_markers, join_alternatives, quote_literal
from .schema_relaxation import UnenforceableSchemaError
from .string_formats import STANDARD_FORMATS

Syntax = LiteralSyntax | TaggedSyntax

KEY_CHARACTER = r"[^\x00-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\x7f]"  # a letter, digit, underscore or non-ASCII character
UNDECLARED_KEY = f"/{KEY_CHARACTER}([ .\\-]?{KEY_CHARACTER})*/"
BARE_KEY = re.compile(r"[\w$@]([\w$@ ./\-]*[\w$@])?")
# Templates print these constants as Python does.
CONSTANT_SPELLINGS = {True: ("true", "True"), False: ("false", "False"), None: ("null", "None")}
FIRST_CHARACTERS = {"integer": r"0-9\-", "number": r"0-9\-", "array": r"\[", "object": r"\{"}
STRING_KEYWORDS = {"enum", "minLength", "maxLength", "pattern", "format"}
BOUND_KEYWORDS = {"minItems", "maxItems", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
START_ANCHOR = re.compile(r"(?<![\[\\])\^")


class ArgumentGrammarBuilder:
    """Each `_add_*` method returns a Lark expression. `path` is the subschema's JSON path, for errors."""

    def __init__(self, rules: LarkRules, schema: Schema, is_strict: bool) -> None:
        self._rules, self._root, self._is_strict = rules, schema, is_strict
        self._container_rules: dict[tuple[Syntax, str], str] = {}  # by syntax and schema; ends a recursive schema

    def add_arguments(self, syntax: Syntax) -> str:
        objects = [each for each in self._expand_schema(self._root, "$") if each["type"] == "object"]
        if not objects:
            self._raise_if_strict("$.type", "the arguments must be an object.")
        return join_alternatives(*(self._add_container(syntax, each, "$") for each in objects or [{"type": "object"}]))

    def _expand_schema(self, schema: Any, path: str) -> list[Schema]:
        """Return the alternatives of `schema`, with one for each array or object that it enumerates."""
        alternatives: list[Schema] = []
        for alternative in expand_alternatives(schema, self._root):
            for keyword in alternative.pop(CONFLICTS, ()):
                self._raise_if_strict(f"{path}.{keyword}", "the combined subschemas have different values for it.")
            if alternative["type"] in ("array", "object") and "enum" in alternative:
                alternatives += map(_describe_container, alternative["enum"])
            elif not _is_unsatisfiable(alternative):
                alternatives.append(alternative)
        return alternatives

    def _raise_if_strict(self, path: str, reason: str) -> None:
        if self._is_strict:
            raise UnenforceableSchemaError(path, f"in this model's tool-call format, {reason}")

    def _add_container(self, syntax: Syntax, schema: Schema, path: str) -> str:
        cache_key = (syntax, json.dumps(schema))
        if cache_key not in self._container_rules:
            name = self._container_rules[cache_key] = self._rules.reserve_name()
            is_object = schema["type"] == "object"
            body = self._add_members(syntax, schema, path) if is_object else self._add_items(syntax, schema, path)
            if isinstance(syntax, LiteralSyntax):
                opening, closing = map(quote_literal, syntax.brackets if is_object else "[]")
                body = f"{opening} {body} {closing}"
            self._rules.define_rule(name, body or '""')
        return self._container_rules[cache_key]

    def _add_members(self, syntax: Syntax, schema: Schema, path: str) -> str:
        required = schema.get("required", [])
        keys = list(dict.fromkeys([*schema.get("properties", {}), *required]))
        if isinstance(syntax, LiteralSyntax) and syntax.sorts_keys:
            keys.sort(key=str.lower)
        members = []  # each an expression, and "" if it is required, "?" if optional or "*" if repeated
        for key in keys:
            member = self._add_member(syntax, key, get_property_schema(schema, key), f"{path}.properties.{key}")
            if member:
                members.append((member, "" if key in required else "?"))
            elif key in required:
                self._raise_if_strict(f"{path}.properties.{key}", "this property cannot be written.")
        for key_expression, value_schema, value_path in self._list_undeclared_keys(schema, keys, path):
            if member := self._add_member(syntax, Terminal(key_expression), value_schema, value_path):
                members.append((member, "*"))
        if "maxProperties" in schema and (len(members) > schema["maxProperties"] or "*" in dict(members).values()):
            self._raise_if_strict(f"{path}.maxProperties", "the number of properties cannot be limited.")
        return self._join_members(members, _get_separator(syntax), may_be_empty=not schema.get("minProperties"))

    def _list_undeclared_keys(self, schema: Schema, keys: list[str], path: str) -> list[tuple[str, Any, str]]:
        """Return a terminal expression, the values' schema and its path for each kind of key that is not in `keys`."""
        undeclared = UNDECLARED_KEY + (f" & ~{join_alternatives(*map(quote_literal, keys))}" if keys else "")
        patterns = schema.get("patternProperties", {})
        if patterns and keys:
            self._raise_if_strict(f"{path}.patternProperties", "it cannot be combined with `properties`.")
        if patterns:
            return [
                (f"({undeclared} & {_convert_pattern(pattern)})", value_schema, f"{path}.patternProperties")
                for pattern, value_schema in patterns.items()
            ]
        return [(f"({undeclared})", schema.get("additionalProperties", True), f"{path}.additionalProperties")]

    def _join_members(self, members: list[tuple[str, str]], separator: str, may_be_empty: bool) -> str:
        """Return an expression for `members` in order, with `separator` between those that are present."""
        starts: list[str] = []  # the alternatives for the first member that is present, each with what may follow it
        tail = ""
        for member, quantifier in reversed(members):
            tail_with_member = self._rules.add_rule(f"({separator} {member}){quantifier} {tail}")
            start = f"{member} {tail_with_member if quantifier == '*' else tail}"
            starts = [start, *starts] if quantifier else [start]
            may_be_empty = may_be_empty and bool(quantifier)
            tail = tail_with_member
        return join_alternatives(*starts) + ("?" if may_be_empty else "") if starts else ""

    def _add_items(self, syntax: Syntax, schema: Schema, path: str) -> str:
        def add_item(item_schema: Any) -> str:
            if isinstance(syntax, TaggedSyntax):
                return self._add_member(syntax, ARRAY_ITEM_KEY, item_schema, f"{path}.items")
            return self._add_literal_value(syntax.nested or syntax, item_schema, f"{path}.items")

        first_schemas, later_schema = get_item_schemas(schema)
        min_count, max_count = int(schema.get("minItems", 0)), schema.get("maxItems")
        separator, later_item = _get_separator(syntax), add_item(later_schema)
        items = [*map(add_item, first_schemas)] or [later_item]
        items = items[: None if max_count is None else int(max_count)]
        if "" in items:  # no value is valid at that index
            items, later_item = items[: items.index("")], ""
        expression = ""
        if later_item and (max_count is None or max_count > len(items)):
            max_later_count = "" if max_count is None else int(max_count) - len(items)
            expression = f"({separator} {later_item}){{{max(min_count - len(items), 0)},{max_later_count}}}"
        for index, item in reversed(list(enumerate(items))):
            rule = self._rules.add_rule(f"{separator if index else ''} {item} {expression}")
            expression = rule if index < min_count else f"{rule}?"
        return expression

    def _add_member(self, syntax: Syntax, key: str | Terminal, schema: Any, path: str) -> str:
        """Return an expression for one property, or "" if it has no valid value or its key cannot be written."""
        if isinstance(syntax, TaggedSyntax):
            return self._add_element(syntax, key, schema, path)
        value = self._add_literal_value(syntax.nested or syntax, schema, path)
        quotes = [""]
        if syntax.quotes_keys or (isinstance(key, str) and not BARE_KEY.fullmatch(key)):
            quotes = [syntax.string_delimiter] if syntax.string_delimiter else ['"', "'"]
            quotes = [quote for quote in quotes if isinstance(key, Terminal) or (quote not in key and "\\" not in key)]
        keys = [self._rules.add_pattern(f"{quote}$key{quote}{syntax.assignment}", key=key) for quote in quotes]
        return self._rules.add_rule(f"{join_alternatives(*keys)} {value}") if value and keys else ""

    def _add_literal_value(self, syntax: LiteralSyntax, schema: Any, path: str) -> str:
        options = []
        for alternative in self._expand_schema(schema, path):
            if alternative["type"] in ("array", "object"):
                options.append(self._add_container(syntax, alternative, path))
            elif alternative["type"] in ("boolean", "null"):
                options.append(_spell_constants(alternative))
            elif alternative["type"] == "string":
                options += self._add_quoted_strings(syntax, alternative)
            else:
                options.append(self._add_json([alternative]))
        return self._rules.add_rule(" | ".join(options)) if options else ""

    def _add_quoted_strings(self, syntax: LiteralSyntax, schema: Schema) -> list[str]:
        def add_string(quote: str, text_expression: str) -> str:
            return self._rules.add_pattern(f"{quote}$value{quote}", value=Terminal(text_expression))

        if delimiter := syntax.string_delimiter:
            return [add_string(delimiter, _describe_raw_string(schema, delimiter))]
        if schema.keys() & STRING_KEYWORDS:
            return [self._add_json([schema]), add_string("'", _describe_raw_string(schema, "'", "\\"))]
        return [add_string(quote, rf"""/([^{quote}\\]|\\[\\'"bfnrt])*/""") for quote in "\"'"]

    def _add_element(self, syntax: TaggedSyntax, key: str | Terminal, schema: Any, path: str) -> str:
        if isinstance(key, str) and (key != key.strip() or get_element_layout(syntax).key_end.find_match(key, True)[1]):
            return ""
        options = [
            self._rules.add_pattern(
                syntax.parameter,
                key=key,
                value=value,
                type="number" if type_name == "integer" else type_name,
                is_string=json.dumps(type_name == "string"),
            )
            for type_name, value in self._list_element_values(syntax, self._expand_schema(schema, path), path)
        ]
        return self._rules.add_rule(" | ".join(options)) if options else ""

    def _list_element_values(
        self, syntax: TaggedSyntax, alternatives: list[Schema], path: str
    ) -> list[tuple[str, Symbol]]:
        """Return each type that an element's value may have, with the symbol for values of that type."""
        layout = get_element_layout(syntax)
        types = list(dict.fromkeys(alternative["type"] for alternative in alternatives))
        # Without a type in the tag, the parser decides by the text whether a value is a string.
        is_ambiguous = "string" in types and not layout.header_words
        is_unconstrained = is_ambiguous and all(alternative.keys() == {"type"} for alternative in alternatives)
        nested_syntax = syntax if syntax.nested == "tags" else None if is_ambiguous else syntax.nested
        values: list[tuple[str, Symbol]] = []
        json_schemas: dict[
            str, list[Schema]
        ] = {}  # by the type in the tag; llguidance fails on two %json at one offset
        for type_name in types:
            schemas = [alternative for alternative in alternatives if alternative["type"] == type_name]
            if type_name == "string":
                markers = (layout.closing, layout.opening if syntax.nested == "tags" else "")
                expression = join_alternatives(*(_describe_raw_string(schema, *markers) for schema in schemas))
                first_characters = "".join(FIRST_CHARACTERS.get(name, "") for name in types)
                if is_ambiguous and first_characters and not is_unconstrained:
                    expression = rf"({expression} & ~/\s*[{first_characters}](?s:.*)/)"
                values.append((type_name, Terminal(expression, starts_lexeme=True)))
            elif type_name in ("boolean", "null"):
                expression = join_alternatives(*map(_spell_constants, schemas))
                may_be_empty = type_name == "null" and syntax.nested == "tags"
                values.append((type_name, Terminal(expression + "?" * may_be_empty, starts_lexeme=True)))
            elif type_name in ("array", "object") and isinstance(nested_syntax, Syntax):
                containers = (self._add_container(nested_syntax, schema, path) for schema in schemas)
                values.append((type_name, Rule(join_alternatives(*containers))))
            elif not is_unconstrained:  # otherwise the string's lexeme matches this type's text too
                json_schemas.setdefault(type_name if "$type" in layout.header_words else "object", []).extend(schemas)
        return values + [(type_name, Rule(self._add_json(schemas))) for type_name, schemas in json_schemas.items()]

    def _add_json(self, schemas: list[Schema]) -> str:
        schema = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
        return self._rules.add_rule(build_json_rule(detach_subschema(schema, self._root)))


def _get_separator(syntax: Syntax) -> str:
    return quote_literal(syntax.separator) if isinstance(syntax, LiteralSyntax) else ""


def _spell_constants(schema: Schema) -> str:
    values = schema.get("enum", [None] if schema["type"] == "null" else [True, False])
    return join_alternatives(*(quote_literal(word) for value in values for word in CONSTANT_SPELLINGS[value]))


def _describe_container(value: list[Any] | dict[str, Any]) -> Schema:
    """Return a schema without `enum` that only `value` satisfies."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}


def _describe_raw_string(schema: Schema, *excluded_markers: str) -> str:
    """Return a terminal expression for the unescaped strings that satisfy `schema` and contain no excluded marker."""
    conjuncts = [exclude_markers(*excluded_markers)]
    if schema.keys() & STRING_KEYWORDS - {"enum"}:
        conjuncts = list(map(_exclude_without_complement, filter(None, excluded_markers)))
    if "enum" in schema:
        conjuncts.append(join_alternatives(*map(quote_literal, schema["enum"])))
    if schema.keys() & {"minLength", "maxLength"}:
        max_length = int(schema["maxLength"]) if "maxLength" in schema else ""
        conjuncts.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{max_length}}})/")
    if "pattern" in schema:
        conjuncts.append(_convert_pattern(schema["pattern"]))
    if schema.get("format") in STANDARD_FORMATS:
        conjuncts.append(f"/{regex_to_lark(STANDARD_FORMATS[schema['format']], '')}/")
    return f"({' & '.join(conjuncts)})"


def _exclude_without_complement(marker: str) -> str:
    """Return a terminal expression for text without `marker`, up to the second occurrence of its first character.

    llguidance exceeds its lexer limits when it must prove that a complement and a length bound have no common string.
    """
    first, *rest = (f"\\x{{{ord(character):x}}}" for character in marker[0] + marker[1:].partition(marker[0])[0])
    if not rest:
        return f"/[^{first}]*/"
    after_first = f"([^{first}{rest[-1]}][^{first}]*)?"
    for character in reversed(rest[:-1]):
        after_first = f"([^{first}{character}][^{first}]*|{character}{after_first})?"
    return f"/[^{first}]*({first}{after_first})*/"


def _is_unsatisfiable(schema: Schema) -> bool:
    """Return whether the bounds of one alternative contradict each other. The schema may have other alternatives."""
    constraints = {keyword: value for keyword, value in schema.items() if keyword in STRING_KEYWORDS | BOUND_KEYWORDS}
    return len(constraints) > 1 and bool(find_schema_error({"type": schema["type"], **constraints}))


def _convert_pattern(pattern: str) -> str:
    """A JSON Schema pattern matches anywhere in the string, while a Lark regular expression matches all of it."""
    prefix = "" if START_ANCHOR.search(pattern) else ANY_TEXT
    suffix = "" if "$" in pattern.replace("\\$", "") else ANY_TEXT
    return f"({prefix} /{regex_to_lark(pattern, 'dw')}/ {suffix})" if pattern else ANY_TEXT
