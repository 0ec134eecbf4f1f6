"""Completes what a template with a native tool-call format omits from a history, or would reject in it."""

import json
import re
import secrets
from collections.abc import Callable
from itertools import count
from typing import Any

from ..errors import RequestError
from ..output.format_table import PLACEHOLDER, TOOL_CALL_FORMATS, LiteralSyntax, ToolCallFormat
from ..output.schema_types import coerce_to, expand_alternatives
from .chat_history import REASONING_KEYS, MessageDict, ToolDict, build_assistant_message
from .format_detection import ToolSupport
from .json_grammar import detach_subschema

# Control tokens in a message are escaped as text. So the markup of a call is in hexadecimal, behind a prefix that no
# client can guess, until the template has rendered the message.
MARKUP_PREFIX = f"MARKUP{secrets.token_hex(12)}"
ENCODED_MARKUP = re.compile(rf"{MARKUP_PREFIX}([0-9a-f]*);")
SIMPLE_TYPES = ("string", "number", "integer", "boolean")
TOOLS_PROMPT = """\
You can call these functions, each given with the JSON schema of its arguments:
{tools}
To call one, write its name and its arguments as JSON in exactly this format:
{example}"""


def adapt_tool_history(
    messages: list[MessageDict], tools: list[ToolDict], support: ToolSupport
) -> tuple[list[MessageDict], list[ToolDict]]:
    if support.call_format is None:
        return messages, tools
    call_format = TOOL_CALL_FORMATS[support.call_format]
    if support.omits_truncated_calls:
        messages = list(map(_wrap_truncated_arguments, messages))
    if call_format.call_content != "unchanged":
        messages = [each for message in messages for each in _move_call_content(message, call_format)]
    if call_format.history_id:
        messages = _number_call_ids(messages, call_format.history_id)
    if call_format.message_patterns:
        messages = split_parallel_calls(messages)
    if support.omits_calls:
        messages = [_move_calls_to_content(message, call_format) for message in messages]
    if tools and support.omits_tools:
        return _add_tools_prompt(messages, tools, call_format), []
    return messages, tools


def render_with_tools(render: Callable[[list[ToolDict]], str], tools: list[ToolDict]) -> str:
    """Render a history that `adapt_tool_history` returned. `render` takes the tools, and runs the template."""
    try:
        text = render(tools)
    except RequestError:
        if not tools:
            raise
        text = render(list(map(_simplify_tool, tools)))
    return ENCODED_MARKUP.sub(lambda match: bytes.fromhex(match[1]).decode(), text) if MARKUP_PREFIX in text else text


def restart_turn(prompt: str, support: ToolSupport) -> str:
    """Complete a prompt that ends with tool results.

    Gemma 4's template ends the model's turn after a message with both content and calls, and starts no new one.
    """
    ending, generation_prompt = TOOL_CALL_FORMATS[support.call_format or "hermes"].turn_restart
    return prompt + generation_prompt if prompt.endswith(ending) else prompt


def _simplify_tool(tool: ToolDict) -> ToolDict:
    """Move each parameter's schema into its description. Templates that translate schemas fail on many valid ones."""
    schema = tool["function"]["parameters"]
    root = next((each for each in expand_alternatives(schema, schema) if each["type"] == "object"), {})
    properties = {}
    for key, subschema in coerce_to(dict, root.get("properties")).items():
        details = detach_subschema(coerce_to(dict, subschema), schema)
        properties[key] = {"type": details.pop("type")} if details.get("type") in SIMPLE_TYPES else {}
        description = str(details.pop("description", ""))
        properties[key]["description"] = (
            f"{description} Schema: {_encode_json(details)}".strip() if details else description
        )
    parameters = {"type": "object", "properties": properties, "required": coerce_to(list, root.get("required"))}
    return {**tool, "function": {**tool["function"], "parameters": parameters}}


def _move_call_content(message: MessageDict, call_format: ToolCallFormat) -> list[MessageDict]:
    if "tool_calls" not in message or not message["content"]:
        return [message]
    if call_format.call_content == "own_message":
        return [build_assistant_message(message, message["content"]), {**message, "content": ""}]
    reasoning = f"{message.get('reasoning_content', '')}\n\n{message['content']}".lstrip()
    return [{**message, "content": "", **dict.fromkeys(REASONING_KEYS, reasoning)}]


def split_parallel_calls(messages: list[MessageDict]) -> list[MessageDict]:
    """Give each call a message of its own, followed by its result, for a template that takes only one."""
    adapted: list[MessageDict] = []
    pending_calls: list[dict[str, Any]] = []
    pending_fields: MessageDict = {}  # for the next of the messages that replace one

    def append_call(index: int) -> None:
        nonlocal pending_fields
        adapted.append({**pending_fields, "tool_calls": [pending_calls.pop(index)]})
        pending_fields = build_assistant_message(pending_fields, "")

    for message in messages:
        if message["role"] == "tool" and pending_calls:
            call_ids = [call.get("id") for call in pending_calls]
            append_call(call_ids.index(message.get("tool_call_id")) if message.get("tool_call_id") in call_ids else 0)
        while message["role"] != "tool" and pending_calls:
            append_call(0)
        if "tool_calls" not in message:
            adapted.append(message)
            continue
        pending_calls += message["tool_calls"]
        pending_fields = message
    while pending_calls:
        append_call(0)
    return adapted


def _wrap_truncated_arguments(message: MessageDict) -> MessageDict:
    """A template that iterates over the arguments needs an object. A truncated call has a string instead."""

    def wrap_arguments(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, dict):
            return call
        return {**call, "function": {**call["function"], "arguments": {"arguments": arguments}}}

    return (
        {**message, "tool_calls": list(map(wrap_arguments, message["tool_calls"]))}
        if "tool_calls" in message
        else message
    )


def _number_call_ids(messages: list[MessageDict], id_pattern: str) -> list[MessageDict]:
    """Replace each call id with `id_pattern`, in which $index counts the calls of the whole history."""
    adapted, new_ids, call_indices = [], dict[str, str](), count()
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            new_id = id_pattern.replace("$index", str(next(call_indices))).replace(
                "$name", str(call["function"]["name"])
            )
            new_ids[str(call.get("id"))] = new_id
            calls.append({**call, "id": new_id})
        if calls:
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool" and (result_id := new_ids.get(str(message.get("tool_call_id")))):
            message = {**message, "tool_call_id": result_id}
        adapted.append(message)
    return adapted


def _move_calls_to_content(message: MessageDict, call_format: ToolCallFormat) -> MessageDict:
    if "tool_calls" not in message:
        return message
    adapted = dict(message)
    functions = [call["function"] for call in adapted.pop("tool_calls")]
    adapted["content"] += _render_calls(call_format, functions)
    return adapted


def _add_tools_prompt(
    messages: list[MessageDict], tools: list[ToolDict], call_format: ToolCallFormat
) -> list[MessageDict]:
    example = _render_calls(call_format, [{"name": "function_name", "arguments": {"parameter": "value"}}])
    prompt = TOOLS_PROMPT.format(tools="\n".join(_encode_json(tool["function"]) for tool in tools), example=example)
    if messages[0]["role"] == "system":
        return [{**messages[0], "content": f"{messages[0]['content']}\n\n{prompt}"}, *messages[1:]]
    return [{"role": "system", "content": prompt}, *messages]


def _render_calls(call_format: ToolCallFormat, functions: list[dict[str, Any]]) -> str:
    """Render calls in a format whose arguments are JSON or a Python call."""
    pattern, syntax = call_format.call.replace("$call_object", call_format.call_object), call_format.syntax
    calls = []
    for function in functions:
        arguments = _encode_json(function["arguments"])
        if isinstance(syntax, LiteralSyntax):
            members = (f"{key}{syntax.assignment}{_encode_json(value)}" for key, value in function["arguments"].items())
            arguments = syntax.brackets[0] + syntax.separator.join(members) + syntax.brackets[1]
        fields = {"$name": str(function["name"]), "$arguments": arguments}
        calls.append("".join(fields.get(part, _encode_markup(part)) for part in PLACEHOLDER.split(pattern)))
    body = _encode_markup(call_format.separator).join(calls)
    return _encode_markup(call_format.opener + call_format.start) + body + _encode_markup(call_format.end)


def _encode_markup(markup: str) -> str:
    return f"{MARKUP_PREFIX}{markup.encode().hex()};"


def _encode_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
