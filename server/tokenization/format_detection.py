"""Finds the rows of the format table that a chat template uses, from its source and from a rendered sample call."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from ..ipc.output_format import OutputFormat, OutputStartState
from ..output.format_table import (
    HARMONY,
    PLACEHOLDER,
    REASONING_FORMATS,
    TOOL_CALL_FORMATS,
    TaggedSyntax,
    ToolCallFormat,
    split_pattern,
)
from ..output.output_parser import OutputParser
from .chat_history import MessageDict, ToolDict

# Renders messages and tools with the generation prompt. Returns "" if the template rejects them.
RenderFunction = Callable[[list[MessageDict], list[ToolDict]], str]

SAMPLE_ARGUMENTS = {"city": "Oslo"}
HERMES_INSTRUCTION = '<tool_call>\n{"name"'


@dataclass(frozen=True)
class ToolSupport:
    """All that history normalization needs to know about a template's tool-call format."""

    call_format: str | None  # a key of TOOL_CALL_FORMATS. None: tools, calls and results become message text
    renders_calls: bool = True  # False: past calls and results become message text, in the Hermes format
    renders_truncated_calls: bool = True  # the same, for a history with a call whose arguments are invalid JSON
    needs_short_ids: bool = False  # call ids must be nine alphanumeric characters
    # adapt_tool_history makes up for these in the native format.
    omits_tools: bool = False
    omits_calls: bool = False
    omits_truncated_calls: bool = False


def detect_reasoning_markers(source: str) -> tuple[str, str] | None:
    """Return the opener and closer of the template's default reasoning format."""
    for name in _detect_reasoning_formats(source):
        return REASONING_FORMATS[name].opener, REASONING_FORMATS[name].closer
    return None


def detect_start_state(source: str, prompt: str) -> tuple[str, OutputStartState]:
    """Return the reasoning format that applies after `prompt`, and the part of the output in which the prompt ends."""
    names, prompt = _detect_reasoning_formats(source), prompt.rstrip()
    for name in names:
        row = REASONING_FORMATS[name]
        if prompt.endswith(row.opener):
            return name, "reasoning"
        if prompt.endswith((row.closer, row.content_opener) if row.message_closer else row.closer):
            return name, "content"
    return names[0] if names else "think", "fresh"


def detect_tool_support(render: RenderFunction) -> ToolSupport:
    sample = _render_sample_call(render, SAMPLE_ARGUMENTS)
    name = _detect_call_format(render, sample)
    if name is None:
        return ToolSupport(None)
    renders_calls = "Oslo" in sample
    renders_truncated_calls = "Oslo" in _render_sample_call(render, '{"city": "Oslo')
    if name == "hermes":
        return ToolSupport(name, renders_calls, renders_truncated_calls)
    return ToolSupport(
        name,
        needs_short_ids=TOOL_CALL_FORMATS[name].needs_short_ids,
        omits_tools="DESCRIPTION" not in sample,
        omits_calls=not renders_calls,
        omits_truncated_calls=not renders_truncated_calls,
    )


@lru_cache(8)
def _detect_reasoning_formats(source: str) -> tuple[str, ...]:
    """Return the names of the reasoning formats that the template may use, with its default first."""
    names = (name for name, row in REASONING_FORMATS.items() if (row.signature or row.closer) in source)
    return tuple(name for name in names if name != "harmony" or "<|message|>" in source)


def _detect_call_format(render: RenderFunction, sample: str) -> str | None:
    """Return None unless the template renders tool results and uses a format of the table."""
    if "RESULT" not in sample:
        return None
    if "Oslo" in sample:
        # Kimi K2's own template writes the call id in place of the name.
        samples = (sample, _render_sample_call(render, SAMPLE_ARGUMENTS, "functions.probe:0"))
        names = (name for text in samples for name in TOOL_CALL_FORMATS if _parses_sample(name, text))
    elif HERMES_INSTRUCTION in sample:
        return "hermes" if "DESCRIPTION" in sample else None
    else:
        names = (name for name, row in TOOL_CALL_FORMATS.items() if row.signature and row.signature in sample)
    name = next(names, None)
    return name if name and ("DESCRIPTION" in sample or TOOL_CALL_FORMATS[name].needs_tools_prompt) else None


def _render_sample_call(render: RenderFunction, arguments: object, call_id: str = "a1b2c3d4e") -> str:
    properties = {"city": {"type": "string", "description": "Where"}}
    schema = {"type": "object", "properties": properties, "required": ["city"]}
    tool = {"type": "function", "function": {"name": "probe", "description": "DESCRIPTION", "parameters": schema}}
    call = {"id": call_id, "type": "function", "function": {"name": "probe", "arguments": arguments}}
    messages: list[MessageDict] = [
        {"role": "user", "content": "QUESTION"},
        {"role": "assistant", "content": "", "reasoning_content": "THOUGHT", "tool_calls": [call]},
        {"role": "tool", "content": "RESULT", "tool_call_id": call_id},
    ]
    return render(messages, [tool])


def _parses_sample(name: str, text: str) -> bool:
    """Return whether the sample call in `text` has the markup of the format `name`, and parses back."""
    call_format, turn = TOOL_CALL_FORMATS[name], text.partition("QUESTION")[2]
    output_format = OutputFormat(start_state="content", tool_call_format=name, tool_names=frozenset(["probe"]))
    if call_format.message_patterns:
        output_format = OutputFormat("harmony", tool_call_format=name, tool_names=output_format.tool_names)
        turn = turn.partition(HARMONY.closer)[2]
    elif call_format.is_opener_optional:  # Llama 3's call must be the whole message
        turn = turn.partition("<|end_header_id|>")[2]
    elif not all(word in turn for word in _list_markup_words(call_format)):
        return False  # the parser would also accept another format with the same opener
    deltas = OutputParser(output_format).feed(turn, is_final=True)
    arguments = "".join(delta.text for delta in deltas if delta.kind == "arguments")
    return "".join(arguments.split()) == '{"city":"Oslo"}'


def _list_markup_words(call_format: ToolCallFormat) -> list[str]:
    header = call_format.call.partition("$call_object" if call_format.call_object else "$arguments")[0]
    parameter = call_format.syntax.parameter if isinstance(call_format.syntax, TaggedSyntax) else ""
    words = split_pattern(f"{call_format.opener} {header} {parameter}")
    return [word for word in words if not PLACEHOLDER.fullmatch(word)]
