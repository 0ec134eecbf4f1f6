"""Multi-string search in text that arrives in chunks."""

from bisect import bisect_right
from collections.abc import Iterable
from functools import cache


class StringMatcher:
    """Finds the leftmost match, and the shortest at that offset, so the result is independent of the chunking."""

    def __init__(self, strings: Iterable[str]) -> None:
        # Sorted and prefix-free, so that one bisection decides each offset.
        self._strings: list[str] = []
        for string in sorted(filter(None, strings)):
            if not self._strings or not string.startswith(self._strings[-1]):
                self._strings.append(string)
        self._first_characters = frozenset(string[0] for string in self._strings)
        self._max_length = max(map(len, self._strings), default=0)

    def find_match(self, text: str, is_final: bool = False, start: int = 0) -> tuple[int, str | None]:
        """Return the offset and text of the first match, or else the offset of a partial match at the end and None."""
        if not start and self._first_characters.isdisjoint(text):
            return len(text), None
        strings = self._strings
        for offset in range(start, len(text)):
            if text[offset] in self._first_characters:
                window = text[offset : offset + self._max_length]
                index = bisect_right(strings, window)
                if index and window.startswith(strings[index - 1]):
                    return offset, strings[index - 1]
                if not is_final and index < len(strings) and strings[index].startswith(window):
                    return offset, None
        return len(text), None


@cache
def get_marker_matcher(*markers: str, max_line_breaks: int = 2) -> StringMatcher:
    """Return a matcher for a format's `markers`, which includes the line breaks before a marker in its match."""
    return StringMatcher("\n" * count + marker for marker in markers if marker for count in range(max_line_breaks + 1))
