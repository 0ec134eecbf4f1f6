"""Converts arguments that are an object literal, as in Gemma 4 and LFM2, to JSON while they stream."""

import re

import msgspec

from .format_table import PYTHON_DICT, LiteralSyntax
from .incremental_reader import SCALAR, IncrementalReader, Parsing, TextSink
from .string_matcher import get_marker_matcher

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
BARE_KEY = re.compile(r"""[^:=,(){}\[\]<'"\n]*""")
HEX_DIGITS = "0123456789abcdefABCDEF"
CLOSING_BRACKETS = {"{": "}", "[": "]", "(": ")"}
MAX_NESTING_DEPTH = 100  # each level is two generator frames


def encode_json_string(text: str) -> str:
    return msgspec.json.encode(text).decode()


def convert_python_literal(text: str) -> str | None:
    """Return the JSON for a complete Python list or dict, or None if `text` is not one."""
    reader, parts = IncrementalReader(), list[str]()
    reader.append_text(text, is_final=True)
    try:
        next(LiteralArgumentsParser(reader, PYTHON_DICT, parts.append).parse_value(0))
    except StopIteration as result:
        if result.value and not reader.read_buffered():
            return "".join(parts)
    return None


class LiteralArgumentsParser:
    """Each method returns whether its input was complete. Truncated or malformed input gives truncated JSON."""

    def __init__(self, reader: IncrementalReader, syntax: LiteralSyntax, sink: TextSink) -> None:
        self._reader, self._syntax, self._sink = reader, syntax, sink

    def parse_arguments(self) -> Parsing[bool]:
        yield from self._reader.read_word(self._syntax.brackets[0])
        return (yield from self._parse_container("{}", self._syntax.brackets[1], 0))

    def parse_value(self, depth: int) -> Parsing[bool]:
        reader = self._reader
        yield from reader.read_whitespace()
        if bracket := (yield from reader.read_literal(*CLOSING_BRACKETS)):
            json_brackets = "{}" if bracket == "{" else "[]"
            return (yield from self._parse_container(json_brackets, CLOSING_BRACKETS[bracket], depth + 1))
        if quote := (yield from self._read_quote()):
            return (yield from self._parse_string(quote))
        word = yield from reader.read_while(SCALAR)
        if word:
            word = PYTHON_CONSTANTS.get(word, word)
            self._sink(word if JSON_SCALAR.fullmatch(word) else encode_json_string(word))
        return bool(word)

    def _parse_container(self, json_brackets: str, closing: str, depth: int) -> Parsing[bool]:
        self._sink(json_brackets[0])
        separator = ""
        while not (yield from self._reader.read_word(closing)):
            if depth > MAX_NESTING_DEPTH or not (yield from self._reader.peek_character()):
                return False
            self._sink(separator)
            if json_brackets == "{}" and not (yield from self._parse_key()):
                return False
            if not (yield from self.parse_value(depth)):
                return False
            separator = ", "
            if not (yield from self._reader.read_word(",")) and not (yield from self._reader.peek_literal(closing)):
                return False
        self._sink(json_brackets[1])
        return True

    def _parse_key(self) -> Parsing[bool]:
        if quote := (yield from self._read_quote()):
            yield from self._parse_string(quote)
        else:
            self._sink(encode_json_string((yield from self._reader.read_while(BARE_KEY)).strip()))
        yield from self._reader.read_whitespace()
        if not (yield from self._reader.read_literal(":", "=")):
            return False
        self._sink(": ")
        return True

    def _read_quote(self) -> Parsing[str]:
        return self._reader.read_literal(self._syntax.string_delimiter, '"', "'")

    def _parse_string(self, quote: str) -> Parsing[bool]:
        reader = self._reader
        has_escapes = quote != self._syntax.string_delimiter
        matcher = get_marker_matcher(quote, "\\" if has_escapes else "", max_line_breaks=0)
        self._sink('"')
        while match := (yield from reader.read_until(matcher, self._send_string_text)):
            if match == "\\":
                yield from self._parse_escape()
                continue
            if has_escapes:
                # Templates do not escape quotes, so a quote closes the string only before punctuation.
                whitespace = yield from reader.read_whitespace()
                if (yield from reader.peek_character()) not in ",:=)]}":
                    self._send_string_text(quote + whitespace)
                    continue
            self._sink('"')
            return True
        return False

    def _parse_escape(self) -> Parsing[None]:
        character = yield from self._reader.read_character()
        digit_count, digits = {"x": 2, "u": 4}.get(character, 0), ""
        while len(digits) < digit_count and (digit := (yield from self._reader.read_literal(*HEX_DIGITS))):
            digits += digit
        if digits and len(digits) == digit_count:
            self._sink(f"\\u{digits:0>4}")
        elif character == "'":
            self._sink(character)
        elif character and character in '"\\/bfnrt':
            self._sink(f"\\{character}")
        else:  # as in Python, an unknown escape keeps its backslash
            self._send_string_text(f"\\{character}{digits}")

    def _send_string_text(self, text: str) -> None:
        self._sink(encode_json_string(text)[1:-1])
