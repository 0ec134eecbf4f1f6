"""Validate the messages and tools of a request, and convert them to the shape that chat templates expect."""

import contextlib
import hashlib
import json
import re
import secrets
from collections.abc import Iterator
from itertools import count
from typing import Any

import msgspec

from ..errors import InvalidRequestError
from ..output.surrogates import replace_lone_surrogates

MessageDict = dict[str, Any]
ToolDict = dict[str, Any]

ROLE_ALIASES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
MEDIA_PART_TYPES = ("image", "video", "audio")
# Normalized content is a string, in which a media part is this random sentinel, followed by the part's type and index.
MEDIA_SENTINEL = f"MEDIA{secrets.token_hex(12)}"
MEDIA_SENTINEL_PATTERN = re.compile(rf"{MEDIA_SENTINEL}(?P<type>[a-z]+)(?P<index>\d+);")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
THINKING_PART_KEY = "_thinking_part"  # reasoning that the template reads from a content part, as Ministral's does
LABEL_ERROR_KEY = "_label_error"  # why a rewritten assistant message cannot be labelled in a training sample
TOOL_NAME_PATTERN = re.compile(r"[\w.:/\-]{1,128}")
TOOLS_PROMPT = """\
You can call these functions, each given with the JSON schema of its arguments:
<tools>
{tools}
</tools>
To call one, reply with its name and arguments in this form:
<tool_call>
{{"name": <function name>, "arguments": <arguments as a JSON object>}}
</tool_call>"""


def normalize_messages(messages: list[Any]) -> list[MessageDict]:
    if not messages:
        raise InvalidRequestError("messages is empty; it needs at least one message.", "messages")
    media_indices = count()
    return [_normalize_message(message, f"messages[{index}]", media_indices) for index, message in enumerate(messages)]


def drop_empty_last_messages(messages: list[MessageDict]) -> list[MessageDict]:
    """Drop trailing assistant messages with no text and no calls, which some clients add for the coming response."""
    end = len(messages)
    while end > 1 and messages[end - 1]["role"] == "assistant":
        if any(messages[end - 1].get(key) for key in ("content", "reasoning_content", "tool_calls")):
            break
        end -= 1
    return messages[:end]


def build_assistant_message(source: MessageDict, content: str) -> MessageDict:
    """Return a new message for a part of `source`, with the same weight in a training sample."""
    return {"role": "assistant", "content": content} | ({"weight": source["weight"]} if "weight" in source else {})


def find_media_items(messages: list[MessageDict]) -> list[tuple[int, str]]:
    """Return the index in the request and the type of each image, video and audio part of normalized messages."""
    matches = (match for message in messages for match in MEDIA_SENTINEL_PATTERN.finditer(message["content"]))
    return [(int(match["index"]), match["type"]) for match in matches]


def normalize_tools(tools: list[Any]) -> list[ToolDict]:
    tools_by_name: dict[str, ToolDict] = {}
    for index, tool in enumerate(tools):
        path = f"tools[{index}].function"
        function = _copy_object(_copy_object(tool, f"tools[{index}]").get("function"), path)
        name = function.get("name")
        if not isinstance(name, str) or not TOOL_NAME_PATTERN.fullmatch(name):
            raise InvalidRequestError(f"{path}.name must be 1 to 128 letters, digits or any of _ - . : /", "tools")
        if name in tools_by_name:
            raise InvalidRequestError(f"Two tools are named {name}.", "tools")
        parameters = function.get("parameters") or {"type": "object", "properties": {}}
        function["parameters"] = _copy_object(parameters, f"{path}.parameters")
        tools_by_name[name] = {"type": "function", "function": {"name": name, "description": "", **function}}
    return list(tools_by_name.values())


def inline_tools(messages: list[MessageDict], tools: list[ToolDict]) -> list[MessageDict]:
    """Describe `tools` in the system prompt, and write calls and results as message text in the Hermes format."""
    turns: list[MessageDict] = []
    for index, message in enumerate(messages):
        role, parts = message["role"], [message["content"]]
        for call in message.get("tool_calls", []):
            parts.append(f"<tool_call>\n{_dump_json(call['function'])}\n</tool_call>")
        if role == "tool":
            role, parts = "user", [f"<tool_response>\n{message['content']}\n</tool_response>"]
        if role == "user" and index and messages[index - 1]["role"] == "tool":  # many templates need roles to alternate
            turns[-1]["parts"] += parts
        else:
            turns.append({**message, "role": role, "parts": parts})
    for turn in turns:
        turn["content"] = "\n".join(filter(None, turn.pop("parts")))
        turn.pop("tool_calls", None)
    if not tools:
        return turns
    described = TOOLS_PROMPT.format(tools="\n".join(map(_dump_json, tools)))
    if turns[0]["role"] == "system":
        return [{**turns[0], "content": f"{turns[0]['content']}\n\n{described}"}, *turns[1:]]
    return [{"role": "system", "content": described}, *turns]


def shorten_call_ids(messages: list[MessageDict]) -> list[MessageDict]:
    """Hash call ids to nine alphanumeric characters, which Mistral's templates require."""

    def shorten_id(holder: dict[str, Any], key: str) -> dict[str, Any]:
        id = str(holder.get(key, ""))
        short = id if len(id) == 9 and id.isalnum() else hashlib.sha256(id.encode()).hexdigest()[:9]
        return {**holder, key: short}

    turns = [shorten_id(turn, "tool_call_id") if turn["role"] == "tool" else turn for turn in messages]
    return [
        {**t, "tool_calls": [shorten_id(c, "id") for c in t["tool_calls"]]} if "tool_calls" in t else t for t in turns
    ]


def _normalize_message(value: Any, path: str, media_indices: Iterator[int]) -> MessageDict:
    message = _copy_object(value, path)
    role = message.get("role")
    if not isinstance(role, str) or role not in ROLE_ALIASES:
        raise InvalidRequestError(f"{path}.role must be one of {', '.join(ROLE_ALIASES)}.", "messages")
    message |= {
        "role": ROLE_ALIASES[role],
        "content": _join_content(message.get("content", ""), f"{path}.content", media_indices),
    }
    if isinstance(refusal := message.pop("refusal", None), str) and refusal not in message["content"]:
        message["content"] += refusal
    texts = (message.get(key) for key in REASONING_KEYS)
    if reasoning := next((text for text in texts if text and isinstance(text, str)), None):
        message |= {"reasoning_content": reasoning, "thinking": reasoning}  # templates read either key
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise InvalidRequestError(f"{path}.tool_calls must be a list.", "messages")
        message["tool_calls"] = [_normalize_call(call, f"{path}.tool_calls[{i}]") for i, call in enumerate(calls)]
    return message


def _join_content(content: Any, path: str, media_indices: Iterator[int]) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        texts = [_get_part_text(_copy_object(part, path), media_indices) for part in content]
        if all(isinstance(text, str) for text in texts):
            return "".join(texts)
    raise InvalidRequestError(f"{path} must be a string or a list of text parts.", "messages")


def _get_part_text(part: dict[str, Any], media_indices: Iterator[int]) -> Any:
    part_type = part.get("type")
    if part_type in MEDIA_PART_TYPES:
        return f"{MEDIA_SENTINEL}{part_type}{next(media_indices)};"
    return part.get("refusal" if part_type == "refusal" else "text")


def _normalize_call(call: Any, path: str) -> dict[str, Any]:
    call = _copy_object(call, path)
    function = _copy_object(call.get("function"), f"{path}.function")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # The arguments of a truncated call stay a string: an error would block every later message.
        with contextlib.suppress(msgspec.DecodeError):
            arguments = msgspec.json.decode(replace_lone_surrogates(arguments.encode()))
    return {**call, "type": "function", "function": {"name": function.get("name", ""), "arguments": arguments}}


def _copy_object(value: Any, path: str) -> dict[str, Any]:
    """Return a copy of the JSON object `value` without its null fields."""
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{path} must be an object.", path.partition("[")[0])
    return {key: field for key, field in value.items() if field is not None}


def _dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
