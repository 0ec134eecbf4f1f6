"""Converts arguments that are a series of tagged elements, as in Qwen3.5 and GLM, to JSON while they stream.

A string has no quotes there, so unless the element states its type, only the tool's schema distinguishes "12" from 12.
"""

import re
from functools import cache
from typing import Any, NamedTuple

import msgspec

from .format_table import PLACEHOLDER, TaggedSyntax, split_pattern
from .incremental_reader import SCALAR, IncrementalReader, Parsing, TextSink
from .literal_arguments import MAX_NESTING_DEPTH, PYTHON_CONSTANTS, convert_python_literal, encode_json_string
from .schema_types import JSON_TYPES, Schema, expand_alternatives, get_item_schemas, get_property_schema
from .string_matcher import StringMatcher, get_marker_matcher

ARRAY_ITEM_KEY = "item"
CLOSED_STRING = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)


class ElementLayout(NamedTuple):
    """A TaggedSyntax's pattern, split at its placeholders."""

    opening: str  # the text before $key
    key_end: StringMatcher
    header_words: tuple[str, ...]  # between key_end and $value
    value_padding: str  # the whitespace before $value
    closing: str  # the marker after $value
    value_end: StringMatcher
    closing_key_end: StringMatcher | None  # set if the closing tag repeats $key


@cache
def get_element_layout(syntax: TaggedSyntax) -> ElementLayout:
    header, _, footer = syntax.parameter.partition("$value")
    opening, _, after_key = header.partition("$key")
    key_end, *header_words = split_pattern(after_key)
    padded_closing = PLACEHOLDER.split(footer)[0].rstrip()
    closing_key_end = footer.partition("$key")[2].strip()
    return ElementLayout(
        opening,
        StringMatcher([key_end]),
        tuple(header_words),
        header[len(header.rstrip()) :],
        padded_closing.lstrip(),
        StringMatcher([padded_closing, padded_closing.lstrip()]),
        get_marker_matcher(closing_key_end, max_line_breaks=0) if closing_key_end else None,
    )


class TaggedArgumentsParser:
    """Each method returns whether its input was complete. Truncated or malformed input gives truncated JSON."""

    def __init__(self, reader: IncrementalReader, syntax: TaggedSyntax, schema: Any, sink: TextSink) -> None:
        self._reader, self._syntax, self._root, self._sink = reader, syntax, schema, sink
        self._layout = get_element_layout(syntax)

    def parse_arguments(self, terminators: tuple[str, ...]) -> Parsing[bool]:
        """Parse up to any of `terminators`, which is not consumed."""
        return self._parse_elements(expand_alternatives(self._root, self._root), terminators, depth=0)

    def _parse_elements(self, alternatives: list[Schema], terminators: tuple[str, ...], depth: int) -> Parsing[bool]:
        reader, layout = self._reader, self._layout
        types = {alternative["type"] for alternative in alternatives}
        is_array = False
        if depth and "array" in types:
            is_array = bool((yield from reader.peek_literal(f"{layout.opening}{ARRAY_ITEM_KEY}>")))
        self._sink("[" if is_array else "{")
        index = 0
        while not (yield from reader.peek_literal(*terminators)):
            key_parts: list[str] = []
            if depth > MAX_NESTING_DEPTH or not (yield from reader.read_literal(layout.opening)):
                return False
            if not (yield from reader.read_until(layout.key_end, key_parts.append)):
                return False
            key = "".join(key_parts).strip()
            self._sink(", " if index else "")
            self._sink("" if is_array else f"{encode_json_string(key)}: ")
            if not (yield from self._parse_value(self._expand_child(alternatives, index if is_array else key), depth)):
                return False
            if layout.closing_key_end:
                yield from reader.read_until(layout.closing_key_end, lambda closing_key: None)
            yield from reader.read_whitespace()
            index += 1
        self._sink("]" if is_array else "}")
        return True

    def _expand_child(self, alternatives: list[Schema], key: int | str) -> list[Schema]:
        """Return the alternatives for an item or a property. One that the schema forbids may have any type."""
        children = []
        for alternative in alternatives:
            if isinstance(key, str) and alternative["type"] == "object":
                children.append(get_property_schema(alternative, key))
            elif isinstance(key, int) and alternative["type"] == "array":
                first_items, later_items = get_item_schemas(alternative)
                children.append(first_items[key] if key < len(first_items) else later_items)
        declared = [child for child in children if child is not True]
        return expand_alternatives({"anyOf": declared}, self._root) or expand_alternatives(True, self._root)

    def _parse_value(self, alternatives: list[Schema], depth: int) -> Parsing[bool]:
        reader, layout = self._reader, self._layout
        types = {alternative["type"] for alternative in alternatives}
        for word in layout.header_words:
            if word not in ("$type", "$is_string"):
                yield from reader.read_word(word)
            elif (yield from reader.read_while(SCALAR)) in ("string", "true"):
                types = {"string"}
            else:
                types -= {"string"}
        yield from reader.read_literal(layout.value_padding)

        if self._syntax.nested == "tags":
            tag = yield from reader.peek_literal(layout.closing, layout.opening)
            if tag == layout.opening:
                is_complete = yield from self._parse_elements(alternatives, (layout.closing,), depth + 1)
                return is_complete and bool((yield from reader.read_literal(layout.closing)))
            if tag and "string" not in types:
                self._sink("[]" if "array" in types else "{}" if "object" in types else "null")
                return bool((yield from reader.read_literal(layout.closing)))
        if types == {"string"}:
            return (yield from self._stream_string())
        return (yield from self._parse_buffered_value(types))

    def _stream_string(self) -> Parsing[bool]:
        self._sink('"')
        value_end = self._layout.value_end
        match = yield from self._reader.read_until(value_end, lambda text: self._sink(encode_json_string(text)[1:-1]))
        self._sink('"' if match else "")
        return bool(match)

    def _parse_buffered_value(self, types: set[str]) -> Parsing[bool]:
        parts: list[str] = []
        while match := (yield from self._reader.read_until(self._layout.value_end, parts.append)):
            text = "".join(parts)
            if "string" in types or not _ends_inside_json_string(text):
                self._sink(_convert_to_json(text, types))
                return True
            parts = [text, match]
        return False


def _ends_inside_json_string(text: str) -> bool:
    """Return whether `text` starts an array or object in which one string is not closed."""
    return text.lstrip().startswith(("[", "{")) and '"' in CLOSED_STRING.sub("", text)


def _convert_to_json(text: str, types: set[str]) -> str:
    """Return `text` as JSON. It becomes a string unless it is a literal of one of `types`, or no string is allowed."""
    literal = PYTHON_CONSTANTS.get(text.strip(), text.strip())
    try:
        literal_type = JSON_TYPES[type(msgspec.json.decode(literal))]
    except (msgspec.DecodeError, RecursionError):
        is_container = "string" not in types and literal.startswith(("[", "{"))
        return (is_container and convert_python_literal(literal)) or encode_json_string(text)
    is_allowed = literal_type in types or (literal_type == "integer" and "number" in types) or "string" not in types
    return literal if is_allowed and literal_type != "string" else encode_json_string(text)
