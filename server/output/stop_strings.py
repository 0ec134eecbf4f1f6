"""Truncates streamed text at the first stop string."""

from collections.abc import Sequence
from itertools import compress

from .string_matcher import StringMatcher


class StopStringFilter:
    def __init__(self, stop_strings: Sequence[str]) -> None:
        self.is_enabled = True
        self.matched_string: str | None = None
        self.buffered_text = ""  # a possible start of a stop string, or the match and what follows it
        self._matcher = StringMatcher(stop_strings)
        self._visibility: list[bool] = []  # by character of buffered_text

    def feed(self, text: str, is_final: bool, hidden_length: int = 0) -> str:
        """Return the text that is certain to precede any stop string.

        The last `hidden_length` characters of `text` take part in matching, but are never returned.
        """
        visibility = self._visibility + [True] * (len(text) - hidden_length) + [False] * hidden_length
        text = self.buffered_text + text
        offset = len(text)
        if self.is_enabled:
            offset, self.matched_string = self._matcher.find_match(text, is_final)
        self.buffered_text, self._visibility = text[offset:], visibility[offset:]
        return "".join(compress(text[:offset], visibility))
