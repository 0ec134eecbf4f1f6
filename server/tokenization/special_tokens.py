"""Special-token escaping: control-token text in a user's string is encoded as ordinary text.

A sentinel is inserted after every character of the user's strings that could start a control token. However the
template then joins or slices those strings, each control token in its output comes from the template itself. The
sentinels are removed before the text between the control tokens is encoded.
"""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from .tokenizer import BRACKET_PATTERN, Tokenizer

ESCAPE_SENTINEL = "\U0001342e"  # a hieroglyph: rare, caseless and printable, so no Jinja filter changes it
MEDIA_TOKEN, MEDIA_TOKEN_ID = "<|media|goes|here|>", -1  # a pseudo-token for the position of one media item


def render_and_encode(
    tokenizer: Tokenizer, render: Callable[[Any], str], data: Any, has_media: bool = False
) -> tuple[str, list[int]]:
    """Return the text `render(data)` and its token ids, in which no control token comes from a string in `data`.

    With `has_media`, MEDIA_TOKEN counts as one more control token.
    """
    text, pattern = render(data), tokenizer.control_pattern
    serialized = msgspec.json.encode(data)  # one search of this is much faster than a search of each string
    may_need_escaping = has_media or any(map(serialized.__contains__, tokenizer.control_first_characters))
    escaped_data = _escape_strings(data, tokenizer.escape_pattern) if may_need_escaping else data
    if has_media:
        pattern = re.compile(f"({re.escape(MEDIA_TOKEN)}|{pattern.pattern[1:-1]})")
    if escaped_data != data:
        escaped_text = render(escaped_data)
        unescaped_text = _unescape_text(escaped_text)
        # Sentinels can change a template's behaviour, so they are used only if `data` does produce a control token.
        if not pattern.findall(text) == pattern.findall(escaped_text) == pattern.findall(unescaped_text):
            return unescaped_text, _encode_segments(tokenizer, pattern.split(escaped_text), _unescape_text)
    return text, _encode_segments(tokenizer, pattern.split(text), str) if has_media else tokenizer.encode(text)


def _encode_segments(tokenizer: Tokenizer, segments: list[str], unescape: Callable[[str], str]) -> list[int]:
    """Encode `segments`, which has plain text at even indices and control tokens at odd indices."""
    ids: list[int] = []
    for index, segment in enumerate(segments):
        if index % 2:
            ids.append(tokenizer.control_tokens.get(segment, MEDIA_TOKEN_ID))
        else:
            ids += tokenizer.encode_plain(unescape(segment), is_text_start=index == 0)
    return ids


def _escape_strings(value: Any, escape_pattern: re.Pattern[str]) -> Any:
    """Insert the sentinel at each match of `escape_pattern` in all nested strings, and double literal sentinels."""
    if isinstance(value, str):
        if escape_pattern.pattern == BRACKET_PATTERN and not ("<" in value or "[" in value or ESCAPE_SENTINEL in value):
            return value  # much faster than the pattern, whose lookbehind is tried at every offset
        return escape_pattern.sub(ESCAPE_SENTINEL, value.replace(ESCAPE_SENTINEL, ESCAPE_SENTINEL * 2))
    if isinstance(value, dict):
        return {
            _escape_strings(key, escape_pattern): _escape_strings(item, escape_pattern) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_escape_strings(item, escape_pattern) for item in value]
    return value


def _unescape_text(text: str) -> str:
    return ESCAPE_SENTINEL.join(part.replace(ESCAPE_SENTINEL, "") for part in text.split(ESCAPE_SENTINEL * 2))
