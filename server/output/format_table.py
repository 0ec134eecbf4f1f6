"""The reasoning and tool-call formats of each model family, as data.

The parsers, the grammar builder and the format detection all read these tables, so a new family needs only a new row.
A pattern is literal text with the placeholders below. Grammars enforce its whitespace, and the parsers ignore it.

    $name, $arguments   the function's name and arguments
    $call_object        the row's `call_object`
    $id, $index         a call id of nine letters or digits, and a decimal call number
    $key, $value        a parameter's name and value
    $type, $is_string   the value's JSON type, and `true` or `false` for whether that is string
    $gap, $indent       up to two line breaks, and up to nine line breaks or spaces
"""

import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

PLACEHOLDER = re.compile(r"(\$(?:name|arguments|call_object|id|index|key|value|type|is_string|gap|indent))")
WHITESPACE_PLACEHOLDERS = ("$gap", "$indent")


@dataclass(frozen=True, eq=False)
class ReasoningFormat:
    opener: str
    closer: str
    extra_closers: tuple[str, ...] = ()  # other markers with which the model ends its reasoning
    allows_lone_closer: bool = False  # the model skips its reasoning by starting with `closer`
    signature: str = ""  # identifies the format in a template's source; the default is `closer`
    content_opener: str = ""  # these three surround the content and are not part of it
    content_closer: str = ""
    message_closer: str = ""
    wraps_only_after_reasoning: bool = False  # content_opener is ordinary text in an output that has no reasoning
    next_message: str = ""  # Harmony: the output is a series of messages, and this starts each after the first


@dataclass(frozen=True, eq=False)
class LiteralSyntax:
    """Arguments as an object literal of a language other than JSON."""

    brackets: str
    assignment: str
    separator: str
    string_delimiter: str = ""  # surrounds a string that has no escapes; if empty, strings are as in Python
    quotes_keys: bool = False
    sorts_keys: bool = False
    nested: "LiteralSyntax | None" = None  # the syntax of nested objects, if it differs


@dataclass(frozen=True, eq=False)
class TaggedSyntax:
    """Arguments as a series of elements in which a string has neither quotes nor escapes."""

    parameter: str  # the pattern of one element
    nested: LiteralSyntax | Literal["json", "tags"] = "json"  # the syntax of arrays and objects


@dataclass(frozen=True, eq=False)
class ToolCallFormat:
    """The calls of one output are `opener start call (separator call)* end`."""

    opener: str  # the marker that ends the content
    call: str
    separator: str = ""  # whitespace, with a comma or a final `opener` if the format has one
    start: str = ""
    end: str = ""
    syntax: LiteralSyntax | TaggedSyntax | None = None  # of $arguments; None is JSON
    call_object: str = ""  # a JSON object that holds $name and $arguments, whose members are parsed in any order
    message_patterns: tuple[str, ...] = ()  # Harmony: the spellings of a call, which is a message of its own
    is_opener_optional: bool = False  # at the start of the content
    is_single_call: bool = False  # the model or its template supports one call in a message
    ends_reasoning: bool = False  # the model may write `opener` without closing its reasoning
    indents_json: bool = False
    needs_tools_prompt: bool = False  # the family's templates render calls and results, but not the tools
    # Where a history keeps the content of a message with calls, if the template renders no content beside calls.
    call_content: Literal["unchanged", "reasoning", "own_message"] = "unchanged"
    needs_short_ids: bool = False  # the template rejects a call id that is not nine letters or digits
    history_id: str = ""  # the pattern of the call ids that the model expects in earlier messages
    signature: str = ""  # identifies the format in the output of a template that renders no calls
    turn_restart: tuple[str, str] = ("", "")  # if a prompt ends with the first, the template omitted the second

    @property
    def repeats_opener(self) -> bool:
        return self.is_single_call or self.separator.endswith(self.opener)


HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    signature="<|channel|>",
    content_opener="<|channel|>final<|message|>",
    next_message="<|start|>assistant",
)
COHERE = ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>")

# Detection takes the first row that matches.
REASONING_FORMATS = {
    "harmony": HARMONY,
    "gemma-4": ReasoningFormat("<|channel>thought", "<channel|>"),
    "seed-oss": ReasoningFormat("<seed:think>", "</seed:think>"),
    "minimax-m3": ReasoningFormat("<mm:think>", "</mm:think>", allows_lone_closer=True),
    "k2-horizon": ReasoningFormat("<ifm|think>", "</ifm|think>", signature="<ifm|think>"),
    "k2-horizon-fast": ReasoningFormat(
        "<ifm|think_fast>", "</ifm|think_fast>", ("</ifm|think>",), signature="<ifm|think_fast>"
    ),
    "k2-horizon-faster": ReasoningFormat(
        "<ifm|think_faster>", "</ifm|think_faster>", ("</ifm|think>",), signature="<ifm|think_faster>"
    ),
    "cohere-response": replace(
        COHERE, signature="<|START_RESPONSE|>", content_opener="<|START_RESPONSE|>", content_closer="<|END_RESPONSE|>"
    ),
    "cohere-text": replace(COHERE, content_opener="<|START_TEXT|>", content_closer="<|END_TEXT|>"),
    "kimi-k3": ReasoningFormat(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        signature="open_tag('think')",
        content_opener="<|open|>response<|sep|>",
        content_closer="<|close|>response<|sep|>",
        message_closer="<|close|>message<|sep|>",
    ),
    "hy3": ReasoningFormat("<think:opensource>", "</think:opensource>", signature="</think{}>"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "granite-3": ReasoningFormat(
        "<think>",
        "</think>",
        signature="<response></response>",
        content_opener="<response>",
        content_closer="</response>",
        wraps_only_after_reasoning=True,
    ),
    "think": ReasoningFormat("<think>", "</think>"),
}

PYTHON_DICT = LiteralSyntax("{}", ": ", ", ", quotes_keys=True)
NAME_AND_ARGUMENTS = '{"name": "$name", "arguments": $arguments}'
DSML = ToolCallFormat(
    "<｜DSML｜tool_calls>",
    '<｜DSML｜invoke name="$name">\n$gap$arguments</｜DSML｜invoke>\n',
    start="\n",
    end="</｜DSML｜tool_calls>",
    syntax=TaggedSyntax('<｜DSML｜parameter name="$key" string="$is_string">$value</｜DSML｜parameter>\n'),
)

# Detection takes the first row that matches. The parser also accepts the other rows with the same opener.
TOOL_CALL_FORMATS = {
    "qwen-xml": ToolCallFormat(
        "<tool_call>",
        "\n<function=$name>\n$arguments</function>\n</tool_call>",
        separator="$gap<tool_call>",
        end="$gap",
        syntax=TaggedSyntax("<parameter=$key>\n$value\n</parameter>\n"),
    ),
    "glm": ToolCallFormat(
        "<tool_call>",
        "$name$gap$arguments</tool_call>",
        separator="$gap<tool_call>",
        end="$gap",
        syntax=TaggedSyntax("<arg_key>$key</arg_key>$gap<arg_value>$value</arg_value>$gap"),
    ),
    "hermes": ToolCallFormat(
        "<tool_call>", "\n$call_object\n</tool_call>", separator="\n<tool_call>", call_object=NAME_AND_ARGUMENTS
    ),
    "llama3": ToolCallFormat(
        "<|python_tag|>",
        "$call_object",
        call_object='{"name": "$name", "parameters": $arguments}',
        is_opener_optional=True,
        is_single_call=True,
    ),
    "mistral-call-id": ToolCallFormat(
        "[TOOL_CALLS]", "$name[CALL_ID]$id[ARGS]$arguments", separator="[TOOL_CALLS]", needs_short_ids=True
    ),
    "mistral-args": ToolCallFormat(
        "[TOOL_CALLS]", "$name[ARGS]$arguments", separator="[TOOL_CALLS]", needs_short_ids=True
    ),
    "mistral": ToolCallFormat(
        "[TOOL_CALLS]", "$call_object", ", ", start="[", end="]", call_object=NAME_AND_ARGUMENTS, needs_short_ids=True
    ),
    "harmony": ToolCallFormat(
        "<|channel|>commentary to=functions.",
        "$name<|message|>$arguments",
        message_patterns=(
            "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
            "<|channel|>commentary to=functions.$name<|constrain|>json<|message|>$arguments",
            " to=functions.$name<|channel|>commentary json<|message|>$arguments",
            " to=functions.$name<|channel|>commentary <|constrain|>json<|message|>$arguments",
            " to=functions.$name<|channel|>commentary <|constrain|> json<|message|>$arguments",
        ),
        is_single_call=True,
        call_content="reasoning",
    ),
    "gemma-4": ToolCallFormat(
        "<|tool_call>",
        "call:$name$arguments<tool_call|>",
        separator="<|tool_call>",
        syntax=LiteralSyntax("{}", ":", ",", string_delimiter='<|"|>', sorts_keys=True),
        ends_reasoning=True,
        turn_restart=("<turn|>\n", "<|turn>model\n"),
    ),
    "deepseek-r1": ToolCallFormat(
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
        separator="\n",
        end="<｜tool▁calls▁end｜>",
        needs_tools_prompt=True,
        signature="<｜tool▁outputs▁begin｜>",
    ),
    "deepseek-v3.1": ToolCallFormat(
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
        end="<｜tool▁calls▁end｜>",
        needs_tools_prompt=True,
    ),
    "deepseek-v3.2": replace(DSML, opener="<｜DSML｜function_calls>", end="</｜DSML｜function_calls>"),
    "deepseek-v4": DSML,
    "kimi-k2": ToolCallFormat(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        end="<|tool_calls_section_end|>",
        ends_reasoning=True,
        history_id="functions.$name:$index",
    ),
    "kimi-k3": ToolCallFormat(
        "<|open|>tools<|sep|>",
        '<|open|>call tool="$name" index="$index"<|sep|>$arguments<|close|>call<|sep|>',
        end="<|close|>tools<|sep|>",
        syntax=TaggedSyntax('<|open|>argument key="$key" type="$type"<|sep|>$value<|close|>argument<|sep|>'),
    ),
    "minimax-m1": ToolCallFormat(
        "<tool_calls>",
        "$call_object\n",
        start="\n",
        end="</tool_calls>",
        call_object=NAME_AND_ARGUMENTS,
        call_content="own_message",
    ),
    "minimax-m2": ToolCallFormat(
        "<minimax:tool_call>",
        '<invoke name="$name">\n$arguments</invoke>\n',
        start="\n",
        end="</minimax:tool_call>",
        syntax=TaggedSyntax('<parameter name="$key">$value</parameter>\n'),
    ),
    "minimax-m3": ToolCallFormat(
        "]<]minimax[>[<tool_call>",
        ']<]minimax[>[<invoke name="$name">$arguments]<]minimax[>[</invoke>\n',
        start="\n",
        end="]<]minimax[>[</tool_call>",
        syntax=TaggedSyntax("]<]minimax[>[<$key>$value]<]minimax[>[</$key>", nested="tags"),
    ),
    "lfm2": ToolCallFormat(
        "<|tool_call_start|>",
        "$name$arguments",
        separator=", ",
        start="[",
        end="]<|tool_call_end|>",
        syntax=LiteralSyntax("()", "=", ", ", nested=PYTHON_DICT),
        signature="List of tools: ",
    ),
    "granite-3": ToolCallFormat(
        "<|tool_call|>",
        "$call_object",
        separator=", ",
        start="[",
        end="]",
        call_object=NAME_AND_ARGUMENTS,
        signature="<|tool_call|> followed by a JSON list",
    ),
    "seed-oss": ToolCallFormat(
        "<seed:tool_call>",
        "\n<function=$name>\n$arguments</function>\n</seed:tool_call>",
        separator="\n<seed:tool_call>",
        syntax=TaggedSyntax("<parameter=$key>$value</parameter>\n", nested=PYTHON_DICT),
    ),
    "command-r7b": ToolCallFormat(
        "<|START_ACTION|>",
        "\n    $call_object",
        separator=",",
        start="[",
        end="\n]<|END_ACTION|>",
        call_object='{"tool_call_id": "$index", "tool_name": "$name", "parameters": $arguments}',
        ends_reasoning=True,
        call_content="reasoning",
    ),
    "command-r": ToolCallFormat(
        "Action:",
        "\n    $call_object",
        separator=",",
        start="$indent```json\n[",
        end="\n]$gap```$gap",
        call_object='{\n        "tool_name": "$name",\n        "parameters": $arguments\n    }',
        indents_json=True,
    ),
    "k2-horizon": ToolCallFormat(
        "<ifm|tool_calls>",
        "<ifm|tool_call>$name\n$arguments</ifm|tool_call>\n",
        start="\n",
        end="</ifm|tool_calls>",
        syntax=TaggedSyntax("<ifm|arg_key>$key</ifm|arg_key>\n<ifm|arg_value>$value</ifm|arg_value>\n"),
    ),
    "hy3": ToolCallFormat(
        "<tool_calls:opensource>",
        "<tool_call:opensource>$name<tool_sep:opensource>\n$arguments</tool_call:opensource>\n",
        start="\n",
        end="</tool_calls:opensource>",
        syntax=TaggedSyntax(
            "<arg_key:opensource>$key</arg_key:opensource>\n<arg_value:opensource>$value</arg_value:opensource>\n"
        ),
    ),
    "nemotron-2": ToolCallFormat(
        "<TOOLCALL>", "$call_object", ", ", start="[", end="]</TOOLCALL>", call_object=NAME_AND_ARGUMENTS
    ),
    "apertus": ToolCallFormat("<|tools_prefix|>", '{"$name": $arguments}', ", ", start="[", end="]<|tools_suffix|>"),
}


@cache
def split_pattern(pattern: str) -> tuple[str, ...]:
    """Return the placeholders of `pattern` and the words between them, without whitespace."""
    words = (word for part in PLACEHOLDER.split(pattern) for word in part.split())
    return tuple(word for word in words if word not in WHITESPACE_PLACEHOLDERS)


@cache
def get_accepted_formats(tool_call_format: str, reasoning_format: str) -> tuple[ToolCallFormat, ...]:
    """Return the formats in which the parser accepts a call, in the order in which it tries them."""
    primary = TOOL_CALL_FORMATS[tool_call_format]
    openers = {primary.opener}
    if REASONING_FORMATS[reasoning_format] is HARMONY:
        openers.add(TOOL_CALL_FORMATS["harmony"].opener)
    others = [other for other in TOOL_CALL_FORMATS.values() if other.opener in openers and other is not primary]
    return primary, *others


@cache
def join_markers(tool_call_format: str | None, reasoning_format: str) -> str:
    """Return a string that contains the text of each control token that the parsers must see."""
    reasoning = REASONING_FORMATS[reasoning_format]
    markers = [reasoning.opener, reasoning.closer, *reasoning.extra_closers, reasoning.next_message]
    markers += [reasoning.content_opener, reasoning.content_closer, reasoning.message_closer]
    if reasoning is HARMONY:
        markers += TOOL_CALL_FORMATS["harmony"].message_patterns
    for call_format in get_accepted_formats(tool_call_format, reasoning_format) if tool_call_format else ():
        markers += [call_format.opener, call_format.start, call_format.call, call_format.end]
        if isinstance(call_format.syntax, TaggedSyntax):
            markers.append(call_format.syntax.parameter)
        elif call_format.syntax:
            markers.append(call_format.syntax.string_delimiter)
    return " ".join(markers)
