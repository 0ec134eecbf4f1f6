"""Readers for a dataset record's fields, in the formats that datasets use. An invalid field raises ValueError."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ..tokenization.chat_history import ROLE_ALIASES

Record = dict[str, Any]

SHAREGPT_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(["gpt", "chatgpt", "model"], "assistant")
SYSTEM_KEYS = ("system", "system_prompt")
CLASS_LABEL = re.compile(r"\s*\+?(\d{1,9})(\.0*)?\s*", re.ASCII)
MAX_QUOTED_CHARS = 60  # of a value quoted in an error message


def read_record(line: bytes) -> Record:
    try:
        record = json.loads(line.decode())
    except UnicodeError:
        raise ValueError("The line is not valid UTF-8. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        if line.startswith(b"["):
            raise ValueError("The line is a JSON array. Write one record per line, as `jq -c '.[]'` does.") from None
        raise ValueError(f"A line must be one whole JSON object. {error.msg}: column {error.pos + 1}.") from None
    if not isinstance(record, dict):
        raise ValueError(f"A record must be a JSON object, not {quote_value(record)}.")
    return record


def find_first_key(record: Record, keys: Sequence[str]) -> str:
    """Return the first of `keys` whose value is not null. Tabular datasets write null for a missing column."""
    for key in keys:
        if record.get(key) is not None:
            return key
    present_keys = [key for key, value in record.items() if value is not None]
    raise ValueError(
        f"The record needs {' or '.join(f'`{key}`' for key in keys)}. Its keys are {quote_value(present_keys)}."
    )


def read_text(record: Record, keys: Sequence[str]) -> str:
    key = find_first_key(record, keys)
    if not isinstance(text := record[key], str):
        raise ValueError(f"`{key}` must be a string, not {quote_value(text)}.")
    text.encode()  # an unpaired surrogate fails here, with a clearer error than the tokenizer's
    return text


def read_class(record: Record, key: str) -> int:
    value = record[find_first_key(record, [key])]
    if not (match := CLASS_LABEL.fullmatch(str(int(value) if isinstance(value, bool) else value))):
        raise ValueError(f"`{key}` must be a class number from 0 to 999999999, not {quote_value(value)}.")
    return int(match[1])


def read_messages(record: Record, keys: Sequence[str]) -> list[Record]:
    """Read the message list under the first of `keys`, converting ShareGPT messages to OpenAI's format."""
    key = find_first_key(record, keys)
    messages = _parse_object_list(record[key], key)
    if not messages:
        raise ValueError(f"`{key}` has no messages.")
    return [_convert_message(message, f"{key}[{index}]") for index, message in enumerate(messages)]


def merge_system_prompt(record: Record, messages: list[Record]) -> list[Record]:
    """Merge the record's top-level system prompt, which ShareGPT stores separately, into `messages`."""
    for key in filter(record.get, SYSTEM_KEYS):
        system, first = read_text(record, [key]), messages[0]
        if first.get("role") != "system":
            messages = [{"role": "system", "content": system}, *messages]
        elif isinstance(content := first.get("content"), str) and system.strip() not in content:
            messages = [{**first, "content": f"{system}\n\n{content}"}, *messages[1:]]
    return messages


def read_tools(record: Record) -> list[Record]:
    tools = _parse_object_list(record.get("tools") or [], "tools")
    return [tool if "function" in tool else {"function": tool} for tool in tools]


def quote_value(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= MAX_QUOTED_CHARS else f"{text[:MAX_QUOTED_CHARS]}..."


def _convert_message(message: Record, field_path: str) -> Record:
    if isinstance(role := message.get("role"), str):
        message = message if role in ROLE_ALIASES else {**message, "role": _normalize_role(role)}
    elif isinstance(speaker := message.get("from"), str):
        role, value = _normalize_role(speaker), message.get("value")
        other_fields = {key: field for key, field in message.items() if key not in ("from", "value")}
        message = other_fields | {"role": role, "content": value, "weight": message.get("weight")}
        if role == "function_call":
            calls = [{"function": call} for call in _parse_object_list(value, f"{field_path}.value", allow_single=True)]
            message |= {"role": "assistant", "content": None, "tool_calls": calls}
    # Otherwise a misspelled key would train the model on an empty response.
    if message.get("content") is None and not message.get("tool_calls"):
        raise ValueError(f"`{field_path}` needs `role` and `content`, or `from` and `value`.")
    return message


def _normalize_role(speaker: str) -> str:
    name = speaker.strip().lower()
    return SHAREGPT_ROLES.get(name, name)


def _parse_object_list(value: Any, field_path: str, allow_single: bool = False) -> list[Record]:
    """Parse a list of objects, which tabular datasets often store as a JSON string.

    With `allow_single`, one object is accepted as a list of one.
    """
    try:
        items = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        items = None
    if allow_single and isinstance(items, dict):
        return [items]
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ValueError(f"`{field_path}` must be a list of objects, not {quote_value(value)}.")
    return items
