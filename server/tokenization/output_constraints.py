"""Derives from a prompt request how its completion is parsed and which grammar constrains it."""

import msgspec

from ..ipc.output_format import OutputFormat
from ..ipc.tokenizer_messages import ChatPromptRequest, RawPromptRequest
from ..output.format_table import REASONING_FORMATS, TOOL_CALL_FORMATS, TaggedSyntax, get_accepted_formats
from .chat_history import MessageDict, ToolDict
from .chat_template import ChatTemplate
from .format_detection import detect_start_state
from .grammar_builder import GrammarBuilder
from .tokenizer import Tokenizer


def has_constraint(request: ChatPromptRequest | RawPromptRequest) -> bool:
    return request.json_schema is not None or request.text_grammar is not None


def build_output_format(
    tokenizer: Tokenizer,
    template: ChatTemplate,
    request: ChatPromptRequest,
    prompt_text: str,
    last_message: MessageDict,
    tools: list[ToolDict],
    requires_call: bool,
) -> OutputFormat:
    """`tools` are those that the model may call."""
    reasoning_format, start_state = detect_start_state(template.source, prompt_text)
    if request.continue_final_message:
        markers, content = REASONING_FORMATS[reasoning_format], last_message["content"]
        if content:
            is_in_reasoning = content.lstrip().startswith(markers.opener) and markers.closer not in content
            start_state = "reasoning" if is_in_reasoning else "content"
        elif template.reasoning_markers and last_message.get("reasoning_content"):
            start_state = "reasoning"

    native_format = template.tool_support.call_format if tools else None
    call_format = native_format or "hermes"
    single_tool_call = (
        not request.parallel_tool_calls
        or (isinstance(request.tool_choice, dict) and "function" in request.tool_choice)
        or TOOL_CALL_FORMATS[call_format].is_single_call
        or (requires_call and not native_format)  # a model that was not trained on the format repeats it without end
    )
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    accepted_formats = get_accepted_formats(call_format, reasoning_format)
    needs_schemas = any(isinstance(each.syntax, TaggedSyntax) for each in accepted_formats)
    is_text_verbatim = request.continue_final_message or request.text_grammar is not None
    return OutputFormat(
        reasoning_format,
        start_state,
        call_format,
        frozenset(schemas),
        single_tool_call,
        strip_leading_space=tokenizer.adds_prefix_space and not is_text_verbatim,
        tool_calls_only=requires_call,
        parameter_schemas={name: msgspec.json.encode(schema) for name, schema in schemas.items() if needs_schemas},
    )


def build_chat_grammar(
    tokenizer: Tokenizer,
    template: ChatTemplate,
    request: ChatPromptRequest,
    output_format: OutputFormat,
    tools: list[ToolDict],
) -> str | None:
    builder, content, param = GrammarBuilder(tokenizer), None, "tools"
    has_disallowed_tools = 0 < len(tools) < len(request.tools)
    if not output_format.tool_calls_only:
        if has_constraint(request):
            content, param = _add_constraint(builder, request), request.constraint_param
        elif not has_disallowed_tools and not any(tool["function"].get("strict") for tool in tools):
            return None
    start = builder.add_chat_output(output_format, tools, content, may_reason=bool(template.reasoning_markers))
    return builder.build_grammar(start, param)


def build_raw_grammar(tokenizer: Tokenizer, request: RawPromptRequest) -> str | None:
    if not has_constraint(request):
        return None
    builder = GrammarBuilder(tokenizer)
    return builder.build_grammar(_add_constraint(builder, request), request.constraint_param)


def _add_constraint(builder: GrammarBuilder, request: ChatPromptRequest | RawPromptRequest) -> str:
    if request.text_grammar:
        return builder.add_text_grammar(request.text_grammar, request.constraint_param)
    assert request.json_schema is not None
    return builder.add_json_schema(request.json_schema, request.constraint_param, request.is_schema_strict)
