"""The interface of a model's tokenizer, with the chat templates and sampling defaults that are stored beside it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import groupby
from operator import itemgetter

import msgspec

SPECIAL_TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# Matches turn markers that a vocabulary does not flag as special. DeepSeek's have full-width bars.
TURN_MARKER_PATTERN = re.compile(r"<[|｜].+>|<.+[|｜]>")
BRACKET_PATTERN = r"(?<=[<\[])"  # matches the empty string after each "<" or "["


class Tokenizer(ABC):
    size: int
    control_tokens: dict[str, int]  # the tokens that a user's text must never produce
    added_tokens: dict[str, int]  # control tokens and other tokens that are matched whole, such as <think>
    special_tokens: dict[str, str]  # template variables such as bos_token
    templates: dict[str, str]  # by name: "default" and "tool_use", if present
    sampling_defaults: dict[str, float]
    decodes_by_concatenation = True  # whether `decode` equals `join_pieces`

    @abstractmethod
    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Tokenize `text`, parsing control-token text as control tokens."""

    @abstractmethod
    def encode_plain(self, text: str, is_text_start: bool = True) -> list[int]:
        """Tokenize `text` with no control tokens. `is_text_start` is false if it follows a control token."""

    @abstractmethod
    def get_piece(self, token: int) -> bytes: ...

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        return join_pieces(self.pieces, ids, self.control_ids if skip_special_tokens else (), self.adds_prefix_space)

    @cached_property
    def pieces(self) -> list[bytes]:
        return list(map(self.get_piece, range(self.size)))

    @cached_property
    def special_affixes(self) -> tuple[list[int], list[int]]:
        """The ids that add_special_tokens puts before and after a text, such as BOS, or [CLS] and [SEP]."""
        plain_ids, wrapped_ids = self.encode("a"), self.encode("a", add_special_tokens=True)
        start = wrapped_ids.index(plain_ids[0]) if plain_ids else len(wrapped_ids)
        return wrapped_ids[:start], wrapped_ids[start + len(plain_ids) :]

    @cached_property
    def adds_prefix_space(self) -> bool:
        return b"".join(map(self.get_piece, self.encode("a"))) == b" a"

    @cached_property
    def control_ids(self) -> frozenset[int]:
        return frozenset(self.control_tokens.values())

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        return re.compile(f"({_build_trie_pattern(self.control_tokens) or '(?!)'})")

    @cached_property
    def control_first_characters(self) -> set[bytes]:
        """The first character of each control token, JSON-encoded."""
        return {msgspec.json.encode(token[0])[1:-1] for token in self.control_tokens if token}

    @cached_property
    def escape_pattern(self) -> re.Pattern[str]:
        """Matches the empty string after each "<" or "[", and after the first character of other control tokens."""
        alternatives = [
            f"(?<={re.escape(token[0])})(?={re.escape(token[1:])})"
            for token in self.control_tokens
            if token[1:] and token[0] not in "<["
        ]
        return re.compile("|".join([BRACKET_PATTERN, *alternatives]))


def join_pieces(pieces: list[bytes], ids: list[int], skipped_ids: Collection[int], strip_prefix_space: bool) -> str:
    """Decode `ids` by concatenating their entries of `pieces`."""
    if skipped_ids:
        ids = [token_id for token_id in ids if token_id not in skipped_ids]
    # itemgetter is faster than a loop, because its CPU cache misses overlap.
    selected = itemgetter(*ids)(pieces) if len(ids) > 1 else [pieces[token_id] for token_id in ids]
    text = b"".join(selected).decode(errors="replace")
    return text.removeprefix(" ") if strip_prefix_space else text


def _build_trie_pattern(words: Iterable[str]) -> str:
    """Return a regex for the longest match among `words`, as a trie so that its speed is independent of their count."""
    branches = [
        re.escape(first) + _build_trie_pattern(word[1:] for word in group) if first else ""
        for first, group in groupby(sorted(words, reverse=True), key=lambda word: word[:1])
    ]
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)
