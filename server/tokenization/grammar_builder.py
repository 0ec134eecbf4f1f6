"""Builds the llguidance grammar for a completion: its reasoning, its constrained content and its tool calls."""

from llguidance import regex_to_lark

from ..errors import InvalidRequestError
from ..ipc.output_format import OutputFormat
from ..ipc.tokenizer_messages import TextGrammar
from ..output.format_table import HARMONY, REASONING_FORMATS, TOOL_CALL_FORMATS, ReasoningFormat, ToolCallFormat
from ..output.schema_types import Schema
from .argument_grammar import ArgumentGrammarBuilder
from .chat_history import ToolDict
from .gbnf import convert_gbnf
from .grammar_checks import check_compilation, check_generation, check_lexer_cost, run_checks
from .json_grammar import build_json_rule
from .lark_rules import LarkRules, Rule, Terminal, exclude_markers, join_alternatives, quote_literal
from .schema_relaxation import make_enforceable
from .tokenizer import Tokenizer

NO_LEADING_BRACE = r"/\s*([^{\s](?s:.*))?/"
HARMONY_PREAMBLE = "<|channel|>commentary<|message|>$value<|end|><|start|>assistant"


class GrammarBuilder:
    """Each `add_*` method returns a Lark expression, or raises InvalidRequestError for what cannot be enforced."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._rules = LarkRules(tokenizer)

    def build_grammar(self, start: str, param: str) -> str:
        grammar = "\n".join([f"start: {start}", *self._rules.lines])
        try:
            run_checks(grammar, check_compilation)
        except ValueError as error:
            raise InvalidRequestError(f"The schemas cannot be enforced together: {error}", param) from None
        return grammar

    def add_json_schema(self, schema: Schema, param: str, is_strict: bool = True) -> str:
        try:
            return self._rules.add_rule(build_json_rule(make_enforceable(schema, is_strict)))
        except ValueError as error:
            raise InvalidRequestError(f"The JSON schema cannot be enforced {error}", param) from None

    def add_text_grammar(self, text_grammar: TextGrammar, param: str) -> str:
        kind, sources = text_grammar.kind, text_grammar.sources
        try:
            if kind == "gbnf":
                start, lines = convert_gbnf(sources[0])
            elif kind == "regex":
                start, lines = "PATTERN", [f"PATTERN: /{regex_to_lark(sources[0], 'dw')}/"]
            else:
                start, lines = "CHOICE", [f"CHOICE: {' | '.join(map(quote_literal, sources))}"]
            run_checks("\n".join([f"start: {start}", *lines]), check_compilation, check_generation, check_lexer_cost)
        except ValueError as error:
            raise InvalidRequestError(f"`{param}` cannot be enforced: {error}", param, "invalid_value") from None
        self._rules.lines += lines
        return start

    def add_chat_output(
        self, output_format: OutputFormat, tools: list[ToolDict], content: str | None, may_reason: bool
    ) -> str:
        """Add a whole chat completion. `content` is the expression for its content, or None for free text."""
        reasoning_format = REASONING_FORMATS[output_format.reasoning_format]
        call_format = TOOL_CALL_FORMATS[output_format.tool_call_format]
        if call_format.message_patterns:
            answer = self._add_harmony_answer(output_format, tools, content)
        else:
            answer = self._add_answer(output_format, tools, content)
        if not may_reason or output_format.start_state == "content":
            return answer
        call_opener = call_format.opener if call_format.ends_reasoning and tools else ""
        reasoning = self._add_reasoning(reasoning_format, output_format.start_state == "fresh", call_opener)
        if reasoning_format is HARMONY and not call_format.message_patterns:
            reasoning += " " + self._rules.add_pattern(HARMONY.content_opener)
        return f"{reasoning} {answer}"

    def _add_reasoning(self, reasoning_format: ReasoningFormat, needs_opener: bool, call_opener: str) -> str:
        add_pattern = self._rules.add_pattern
        closers = (reasoning_format.closer, *reasoning_format.extra_closers)
        text = Terminal(exclude_markers(*closers, call_opener))
        suffix = add_pattern(reasoning_format.next_message or "$gap")
        reasoning = join_alternatives(*(add_pattern(f"$value{closer}", value=text) for closer in closers))
        if not needs_opener:
            return f"{reasoning} {suffix}"
        options = [f"{add_pattern(reasoning_format.opener)} {reasoning}"]
        if reasoning_format.allows_lone_closer:
            options.append(add_pattern(reasoning_format.closer))
        return f"({join_alternatives(*options)} {suffix})?"

    def _add_answer(self, output_format: OutputFormat, tools: list[ToolDict], content: str | None) -> str:
        add_pattern = self._rules.add_pattern
        reasoning_format = REASONING_FORMATS[output_format.reasoning_format]
        call_format = TOOL_CALL_FORMATS[output_format.tool_call_format]
        content_opener = content_closer = message_closer = ""
        if reasoning_format.content_closer and not reasoning_format.wraps_only_after_reasoning:
            content_opener = f"({add_pattern(reasoning_format.content_opener)})?"
            content_closer = f"({add_pattern(reasoning_format.content_closer)})?"
        if reasoning_format.message_closer:
            message_closer = f"({add_pattern(reasoning_format.message_closer)})?"

        options = []
        is_free_text = content is None and not output_format.tool_calls_only
        text = exclude_markers(call_format.opener)
        if is_free_text:
            condition = f" & {NO_LEADING_BRACE}" if call_format.is_opener_optional else ""
            content = self._rules.add_rule(text + condition, "TEXT")
        if not output_format.tool_calls_only:
            options.append(f"{content_opener} {content} {content_closer}")
        if tools:
            calls = self._add_calls(call_format, tools, output_format.single_tool_call)
            opener = "" if call_format.is_opener_optional else add_pattern(call_format.opener)
            if is_free_text and opener:
                text_and_opener = add_pattern(f"$value{call_format.opener}", value=Terminal(text))
                options.append(f"{content_opener} {text_and_opener} {calls}")
            if reasoning_format.message_closer:  # Kimi K3 writes a content block, even an empty one, before its calls
                options.append(f"{content_opener} {content if is_free_text else ''} {content_closer} {opener} {calls}")
            elif not (is_free_text and opener):
                options.append(f"{opener} {calls}")
        return f"{join_alternatives(*options)} {message_closer}"

    def _add_harmony_answer(self, output_format: OutputFormat, tools: list[ToolDict], content: str | None) -> str:
        """Add the last message, which has either the content or one call."""
        add_pattern, call_format = self._rules.add_pattern, TOOL_CALL_FORMATS["harmony"]
        text = exclude_markers(HARMONY.closer, call_format.opener)
        final_content = content or self._rules.add_rule(text, "TEXT")
        if output_format.start_state == "content":
            return final_content
        options = [] if output_format.tool_calls_only else [f"{add_pattern(HARMONY.content_opener)} {final_content}"]
        if tools:
            is_free_text = content is None and not output_format.tool_calls_only
            preamble = f"({add_pattern(HARMONY_PREAMBLE, value=Terminal(text))})?" if is_free_text else ""
            options.append(f"{preamble} {self._add_calls(call_format, tools, is_single_call=True)}")
        return join_alternatives(*options)

    def _add_calls(self, call_format: ToolCallFormat, tools: list[ToolDict], is_single_call: bool) -> str:
        """Add the text after the first opener."""
        add_pattern = self._rules.add_pattern
        patterns = call_format.message_patterns or [call_format.call.replace("$call_object", call_format.call_object)]
        options = []
        for tool in tools:
            arguments = Rule(self._add_arguments(call_format, tool))
            options += [add_pattern(each, name=tool["function"]["name"], arguments=arguments) for each in patterns]
        call = self._rules.add_rule(" | ".join(options))
        later_calls = "" if is_single_call else f"({add_pattern(call_format.separator)} {call})*"
        return self._rules.add_rule(
            f"{add_pattern(call_format.start)} {call} {later_calls} {add_pattern(call_format.end)}"
        )

    def _add_arguments(self, call_format: ToolCallFormat, tool: ToolDict) -> str:
        function = tool["function"]
        schema, is_strict = {"type": "object", **function["parameters"]}, bool(function.get("strict"))
        if schema.get("properties") == {} and schema.keys() <= {"type", "properties"}:
            schema["additionalProperties"] = False
        try:
            schema = make_enforceable(schema, is_strict)
            if call_format.syntax is None:
                return self._rules.add_rule(build_json_rule(schema, call_format.indents_json))
            return ArgumentGrammarBuilder(self._rules, schema, is_strict).add_arguments(call_format.syntax)
        except ValueError as error:
            message = f"The parameters of the tool {function['name']} cannot be enforced {error}"
            raise InvalidRequestError(message, "tools") from None
