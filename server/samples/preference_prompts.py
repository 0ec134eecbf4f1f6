"""Find a preference pair's prompt under the keys that datasets use, and reject records that would lose text."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from .record_fields import SYSTEM_KEYS, Record, find_first_key, quote_value, read_messages, read_text

PROMPT_KEYS = ("prompt", "question", "instruction", "query")
INPUT_KEYS = ("input", "context")  # text that the instruction refers to
MESSAGE_KEYS = ("messages", "conversations")
METADATA_KEY = re.compile(r"(^|[-_])(id|uuid|model)$", re.IGNORECASE)


def read_prompt(record: Record, text_keys: Sequence[str]) -> tuple[list[Record], bool]:
    """Return the prompt's messages, if any, and whether it is raw text that needs no chat template."""
    key = find_first_key(record, text_keys) if text_keys else next(filter(record.get, PROMPT_KEYS), None)
    if key and not isinstance(record[key], str):
        return read_messages(record, [key]), False
    text = read_text(record, [key]) if key else ""
    for input_key in INPUT_KEYS:
        if isinstance(value := record.get(input_key), str) and value.strip() not in text:
            text = "\n\n".join(filter(None, [text, read_text(record, [input_key])]))
    if not text and any(map(record.get, MESSAGE_KEYS)):
        messages = read_messages(record, list(filter(record.get, MESSAGE_KEYS)))
        # With a final assistant message, the list is a copy of one side and not the prompt.
        return ([], True) if messages[-1].get("role") == "assistant" else (messages, False)
    messages = _read_history(record) + [{"role": "user", "content": text}] * bool(text)
    has_system = any(read_text(record, [name]).strip() not in text for name in filter(record.get, SYSTEM_KEYS))
    needs_template = has_system or record.get("history") or record.get("tools") or (text and key != "prompt")
    return messages, not needs_template


def _read_history(record: Record) -> list[Record]:
    """Alpaca stores earlier turns as [user, assistant] pairs."""
    history = record.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) for pair in history):
        return read_messages(record, ["history"])
    if not all(len(pair) == 2 and all(isinstance(text, str) for text in pair) for pair in history):
        raise ValueError(f"`history` must hold [user, assistant] pairs of strings, not {quote_value(history)}.")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]


def prepend_prompt(prompt: list[Record], side: list[Record]) -> list[Record]:
    """Insert `prompt` after the side's system messages, unless the side repeats it, as many datasets do."""
    start = next((index for index, message in enumerate(side) if message.get("role") != "system"), len(side))
    if not prompt or prompt in (side[: len(prompt)], side[start : start + len(prompt)]):
        return side
    if prompt[-1].get("role") == "user" and start < len(side) and side[start].get("role") == "user":
        return side  # the side has its own wording of the same user turn
    return [message for message in side[:start] if message not in prompt] + prompt + side[start:]


def has_user_message(messages: list[Record]) -> bool:
    return any(message.get("role") == "user" for message in messages)


def reject_unread_text(record: Record, read_keys: Collection[str], remedy: str) -> None:
    """Call for a record with no prompt: any text field outside `read_keys` may be that prompt."""
    ignored = {*read_keys, *SYSTEM_KEYS, "tools"}
    unread = [key for key, value in record.items() if key not in ignored and _is_text_field(key, value)]
    if unread:
        names = ", ".join(map(quote_value, unread[:10]))
        raise ValueError(f"The record has no prompt, and its text in {names} would be lost. {remedy}")


def _is_text_field(key: str, value: Any) -> bool:
    return not METADATA_KEY.search(key) and _contains_text(value)


def _contains_text(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_contains_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(value.strip())
