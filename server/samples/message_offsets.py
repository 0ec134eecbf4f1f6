"""Locate the text of every message in a rendered conversation, by rendering it again with markers in that text."""

import re
import secrets
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from ..tokenization.chat_history import MEDIA_SENTINEL_PATTERN, REASONING_KEYS, THINKING_PART_KEY, MessageDict

TEXT_KEYS = ("content", *REASONING_KEYS, THINKING_PART_KEY, "tool_plan")
MARKER_PREFIX = str(secrets.randbits(96))  # digits, which no Jinja filter changes
MARKER_PATTERN = re.compile(rf"{MARKER_PREFIX}_(\d+)_")
# Templates trim whitespace and branch on a leading or trailing tag or media part, so the markers go inside those.
INNER_TEXT_PATTERN = re.compile(rf"\s+|<[^<>]*>|{MEDIA_SENTINEL_PATTERN.pattern}|(?P<text>[a-z]+|\S)")

MessageOffset = tuple[int, int]  # a message's index, and the offset of the start or end of one of its texts


def find_message_offsets(
    messages: list[MessageDict], text: str, render: Callable[[list[MessageDict]], str]
) -> list[MessageOffset]:
    """Return the offsets in `text` of each content, reasoning and string argument that the template renders."""

    def find_offsets(indices: range) -> list[MessageOffset]:
        marked = [_mark_message(each, index) if index in indices else each for index, each in enumerate(messages)]
        parts = MARKER_PATTERN.split(render(marked))
        if "".join(parts[::2]) == text:
            return list(zip(map(int, parts[1::2]), accumulate(map(len, parts[::2])), strict=False))
        if len(indices) == 1:
            return []  # the template branches on this message's exact text
        middle = len(indices) // 2
        return find_offsets(indices[:middle]) + find_offsets(indices[middle:])

    return find_offsets(range(len(messages)))


def replace_arguments(message: MessageDict, replace: Callable[[Any], Any]) -> MessageDict:
    """Return `message` with `replace` applied to the arguments of each call."""
    if "tool_calls" not in message:
        return message
    calls = [
        {**call, "function": {**call["function"], "arguments": replace(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}


def _mark_message(message: MessageDict, index: int) -> MessageDict:
    marker = f"{MARKER_PREFIX}_{index}_"

    def mark_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: mark_value(item) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        matches = [match for match in INNER_TEXT_PATTERN.finditer(value) if match["text"]]
        if not matches:
            return value
        start, end = matches[0].start(), matches[-1].end()
        return f"{value[:start]}{marker}{value[start:end]}{marker}{value[end:]}"

    texts = {key: mark_value(message[key]) for key in TEXT_KEYS if key in message}
    return replace_arguments(message | texts, mark_value)
