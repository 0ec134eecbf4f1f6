"""A cursor over text that arrives in chunks.

A method that needs more text yields, and resumes after `append_text`. A parser that is written as generators on top of
it reads like a recursive-descent parser, and its result does not depend on the chunking.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from .string_matcher import StringMatcher

T = TypeVar("T")
Parsing = Generator[None, None, T]
TextSink = Callable[[str], object]

WHITESPACE = re.compile(r"\s*")
SCALAR = re.compile(r"[\w.+\-]*")
STRING_DELIMITER = re.compile(r'["\\]')
VALUE_DELIMITER = re.compile(r'["{}\[\]]')


class IncrementalReader:
    def __init__(self) -> None:
        self.recorded: list[str] | None = None  # while this is a list, consumed text is appended to it
        self._text, self._offset, self._is_final = "", 0, False

    def append_text(self, text: str, is_final: bool) -> None:
        self._text, self._offset, self._is_final = self._text[self._offset :] + text, 0, is_final

    def unread_text(self, text: str) -> None:
        """Undo the consumption of `text`."""
        self._text, self._offset = text + self._text[self._offset :], 0
        if self.recorded:
            self.recorded = ["".join(self.recorded).removesuffix(text)]

    def stop_recording(self) -> str:
        text, self.recorded = "".join(self.recorded or ()), None
        return text

    def read_buffered(self) -> str:
        return self._advance_to(len(self._text))

    def peek_character(self) -> Parsing[str]:
        """Return the next character, or "" at the end of the text."""
        while self._offset == len(self._text) and not self._is_final:
            yield
        return self._text[self._offset : self._offset + 1]

    def peek_after_whitespace(self) -> Parsing[str]:
        """Consume whitespace, and return the next character."""
        yield from self.read_whitespace()
        return (yield from self.peek_character())

    def read_whitespace(self) -> Parsing[str]:
        return self.read_while(WHITESPACE)

    def peek_literal(self, *literals: str) -> Parsing[str]:
        """Return the first of `literals` that is at the cursor, or ""."""
        for literal in filter(None, literals):
            while literal.startswith(lookahead := self._text[self._offset : self._offset + len(literal)]):
                if lookahead == literal:
                    return literal
                if self._is_final:
                    break
                yield
        return ""

    def read_literal(self, *literals: str) -> Parsing[str]:
        """Consume and return the first of `literals` that is at the cursor, or return ""."""
        literal = yield from self.peek_literal(*literals)
        return self._advance_to(self._offset + len(literal))

    def read_word(self, word: str) -> Parsing[str]:
        """Consume whitespace, and then `word` if it follows."""
        yield from self.read_whitespace()
        return (yield from self.read_literal(word))

    def read_character(self) -> Parsing[str]:
        character = yield from self.peek_character()
        return self._advance_to(self._offset + len(character))

    def read_while(self, character_class: re.Pattern[str]) -> Parsing[str]:
        """Consume the longest run of `character_class`, which is a pattern of the form `[...]*`."""
        parts = []
        while True:
            match = character_class.match(self._text, self._offset)
            assert match
            parts.append(self._advance_to(match.end()))
            if self._offset < len(self._text) or self._is_final:
                return "".join(parts)
            yield

    def read_until(self, matcher: StringMatcher, sink: TextSink) -> Parsing[str | None]:
        """Send the text before a match to `sink`. Consume and return the match, or return None at the end."""
        while True:
            offset, match = matcher.find_match(self._text, self._is_final, self._offset)
            if offset > self._offset:
                sink(self._text[self._offset : offset])
            self._offset = offset + len(match or "")
            if match or self._is_final:
                return match
            yield

    def stream_json_value(self, sink: TextSink) -> Parsing[None]:
        """Send one JSON value to `sink`. Only its brackets and quotes are checked."""
        if (yield from self.peek_after_whitespace()) not in ('"', "{", "["):
            sink((yield from self.read_while(SCALAR)))
            return
        depth, is_in_string = 0, False
        while (yield from self.peek_character()):
            delimiter = (STRING_DELIMITER if is_in_string else VALUE_DELIMITER).search(self._text, self._offset)
            sink(self._advance_to(delimiter.end() if delimiter else len(self._text)))
            if not delimiter:
                continue
            if delimiter[0] == "\\":
                sink((yield from self.read_character()))
            elif delimiter[0] == '"':
                is_in_string = not is_in_string
            else:
                depth += 1 if delimiter[0] in "{[" else -1
            if not depth and not is_in_string:
                return

    def read_json_value(self) -> Parsing[str]:
        parts: list[str] = []
        yield from self.stream_json_value(parts.append)
        return "".join(parts)

    def _advance_to(self, end: int) -> str:
        text, self._offset = self._text[self._offset : end], end
        if self.recorded is not None:
            self.recorded.append(text)
        return text
