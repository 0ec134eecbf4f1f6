"""Accumulates the rules of a grammar in llguidance's Lark dialect."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from ..output.format_table import PLACEHOLDER
from .tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"
TAG = re.compile(r"(<[^<>]+>)")


class Terminal(NamedTuple):
    """A regular expression, which becomes one lexeme with the text around it."""

    expression: str
    starts_lexeme: bool = False  # it joins only the text after it


class Rule(NamedTuple):
    expression: str


Symbol = str | Terminal | Rule  # a str is literal text, and never a special token

DEFAULT_FIELDS: dict[str, Symbol] = {
    "id": Terminal("/[a-zA-Z0-9]{9}/"),
    "index": Terminal("/[0-9]{1,4}/"),
    "gap": Terminal(r"/\n{0,2}/"),
    "indent": Terminal(r"/[ \n]{0,9}/"),
}


def quote_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def exclude_markers(*markers: str) -> str:
    """Return a terminal expression for any text that contains none of `markers`."""
    alternatives = " | ".join(map(quote_literal, filter(None, markers)))
    return f"({ANY_TEXT} & ~({ANY_TEXT} ({alternatives}) {ANY_TEXT}))"


def join_alternatives(*expressions: str) -> str:
    return f"({' | '.join(expressions)})"


class LarkRules:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.lines: list[str] = []
        self._tokenizer = tokenizer
        self._names: dict[tuple[str, str], str] = {}  # by prefix and body
        self._name_count = 0

    def reserve_name(self, prefix: str = "rule") -> str:
        self._name_count += 1
        return f"{prefix}_{self._name_count}"

    def define_rule(self, name: str, body: str) -> None:
        self.lines.append(f"{name}: {body}")

    def add_rule(self, body: str, prefix: str = "rule") -> str:
        """Return the name of a rule for `body`. With an upper-case `prefix` it is a terminal."""
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.reserve_name(prefix)
            self.define_rule(self._names[prefix, body], body)
        return self._names[prefix, body]

    def add_pattern(self, pattern: str, **fields: Symbol) -> str:
        """Return an expression for a pattern of the format table, with `fields` for its placeholders.

        llguidance's lexer is greedy and does not backtrack. So the text between two rules or special tokens becomes one
        lexeme, which ends where the pattern does.
        """
        expressions: list[str] = []
        lexeme: list[str | Terminal] = []
        for symbol in self._split_into_symbols(pattern, DEFAULT_FIELDS | fields):
            if isinstance(symbol, Rule) or (isinstance(symbol, Terminal) and symbol.starts_lexeme):
                expressions.append(self._add_lexeme(lexeme))
                lexeme = []
            if isinstance(symbol, Rule):
                expressions.append(symbol.expression)
            elif symbol:
                lexeme.append(symbol)
        return " ".join(filter(None, [*expressions, self._add_lexeme(lexeme)]))

    def _split_into_symbols(self, pattern: str, fields: dict[str, Symbol]) -> Iterator[Symbol]:
        """llguidance never matches a special token as text, so each in `pattern` is given by its id."""
        tokenizer = self._tokenizer
        for part in PLACEHOLDER.split(pattern):
            if PLACEHOLDER.fullmatch(part):
                yield fields[part[1:]]
                continue
            for text in tokenizer.control_pattern.split(part):
                for word in [text] if text in tokenizer.control_tokens else TAG.split(text):
                    is_special = word in tokenizer.control_tokens or (
                        word in tokenizer.added_tokens and TAG.match(word)
                    )
                    yield Rule(f"<[{tokenizer.added_tokens[word]}]>") if is_special else word

    def _add_lexeme(self, symbols: list[str | Terminal]) -> str:
        if all(isinstance(symbol, str) for symbol in symbols):
            return quote_literal("".join(map(str, symbols))) if symbols else ""
        parts = [quote_literal(symbol) if isinstance(symbol, str) else symbol.expression for symbol in symbols]
        return self.add_rule(" ".join(parts), "TEXT")
