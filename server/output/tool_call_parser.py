"""Splits a chat completion's answer into content and tool calls, in any format of the format table."""

import re

import msgspec
import orjson

from ..ipc.output_format import OutputFormat
from .format_table import LiteralSyntax, TaggedSyntax, ToolCallFormat, get_accepted_formats, split_pattern
from .incremental_reader import IncrementalReader, Parsing
from .literal_arguments import LiteralArgumentsParser
from .output_delta import OutputDelta
from .string_matcher import get_marker_matcher
from .surrogates import replace_lone_surrogates
from .tagged_arguments import TaggedArgumentsParser, get_element_layout

IDENTIFIER = re.compile(r"[\w.:/\-]*")
ARGUMENTS_KEYS = ("arguments", "parameters")


class ToolCallParser:
    """Text is recorded from an opener until the call has the name of an offered tool. Otherwise it is content."""

    def __init__(self, output_format: OutputFormat) -> None:
        self.is_finished = False  # the only call that single_tool_call allows is complete
        self._output_format = output_format
        self._formats = get_accepted_formats(output_format.tool_call_format, output_format.reasoning_format)
        self._reader = IncrementalReader()
        self._deltas: list[OutputDelta] = []
        self._argument_parts: list[list[str]] = []  # by call index
        self._ended_before_name = False  # the output ended inside a call whose name was not yet known
        self._parsing = self._parse_answer()

    @property
    def call_count(self) -> int:
        return len(self._argument_parts)

    @property
    def has_complete_calls(self) -> bool:
        """Whether there is at least one call, and the arguments of each are a complete JSON object."""
        arguments = map("".join, self._argument_parts)
        return bool(self.call_count) and not self._ended_before_name and all(map(_is_json_object, arguments))

    def feed(self, text: str, is_final: bool) -> list[OutputDelta]:
        self._reader.append_text(text, is_final)
        self._deltas = []
        next(self._parsing, None)
        return self._deltas

    def _parse_answer(self) -> Parsing[None]:
        reader, primary = self._reader, self._formats[0]
        openers = get_marker_matcher(*(call_format.opener for call_format in self._formats))
        whitespace = yield from reader.read_whitespace()
        if primary.is_opener_optional:
            yield from self._parse_calls(whitespace, [primary])
        elif not (yield from reader.peek_literal(primary.opener)):
            reader.unread_text(whitespace)
        while not self.is_finished and (match := (yield from reader.read_until(openers, self._emit_content))):
            yield from self._parse_calls(match, [each for each in self._formats if each.opener == match.lstrip()])

    def _parse_calls(self, opener: str, candidates: list[ToolCallFormat]) -> Parsing[None]:
        """Parse the calls after `opener` in the first of `candidates` in which the first call parses."""
        reader, longest_attempt = self._reader, ""
        for call_format in candidates:
            reader.recorded = []
            yield from self._skip_words(split_pattern(call_format.start))
            if (yield from self._parse_call(call_format)):
                yield from self._parse_later_calls(call_format)
                return
            attempt = reader.stop_recording()
            reader.unread_text(attempt)
            longest_attempt = max(longest_attempt, attempt, key=len)
        yield from self._reject_call(opener + (yield from reader.read_literal(longest_attempt)))

    def _parse_later_calls(self, call_format: ToolCallFormat) -> Parsing[None]:
        reader, end_words = self._reader, split_pattern(call_format.end)
        while not self.is_finished:
            has_comma = yield from reader.read_word(",")
            if not has_comma:
                yield from self._skip_words(_split_call_pattern(call_format)[1])
                if (yield from reader.peek_after_whitespace()) == "," and "," in call_format.separator:
                    continue
                if call_format.repeats_opener or (yield from reader.peek_literal(*end_words)):
                    yield from self._skip_words(end_words)
                    yield from reader.read_whitespace()
                    return
            reader.recorded = []
            if not (yield from self._parse_call(call_format)):
                if (attempt := reader.stop_recording()) or has_comma:
                    yield from self._reject_call(attempt)
                return

    def _reject_call(self, text: str) -> Parsing[None]:
        self._emit_content(text)
        self._ended_before_name = not (yield from self._reader.peek_character())

    def _skip_words(self, words: tuple[str, ...]) -> Parsing[None]:
        """Consume those of `words` that are present. Models omit markup that carries no information."""
        for word in words:
            yield from self._reader.read_word(word)

    def _parse_call(self, call_format: ToolCallFormat) -> Parsing[bool]:
        """Parse one call up to the end of its arguments, and return whether it names an offered tool."""
        if call_format.call_object:
            return (yield from self._parse_call_object(call_format))
        reader, syntax = self._reader, call_format.syntax
        header_words, footer_words = _split_call_pattern(call_format)
        name = yield from self._parse_header(header_words)
        if name is None:
            return False
        if isinstance(syntax, TaggedSyntax):
            yield from reader.read_whitespace()
            if not (yield from reader.peek_literal(get_element_layout(syntax).opening, footer_words[0])):
                return False
            self._start_call(name)
            schema = msgspec.json.decode(self._output_format.parameter_schemas.get(name, b"{}"))
            yield from TaggedArgumentsParser(reader, syntax, schema, self._emit_arguments).parse_arguments(footer_words)
        elif isinstance(syntax, LiteralSyntax):
            if (yield from reader.peek_after_whitespace()) != syntax.brackets[0]:
                return False
            self._start_call(name)
            yield from LiteralArgumentsParser(reader, syntax, self._emit_arguments).parse_arguments()
        else:
            self._start_call(name)
            yield from self._parse_json_arguments()
        self.is_finished = self._output_format.single_tool_call
        return True

    def _parse_header(self, words: tuple[str, ...]) -> Parsing[str | None]:
        """Return the tool's name, or None if the text does not match `words` or the tool is not offered."""
        reader, name = self._reader, None
        for word, next_word in zip(words, [*words[1:], ""], strict=True):
            if word == "$name":
                yield from reader.read_whitespace()
                name = yield from reader.read_while(IDENTIFIER)
                if next_word and IDENTIFIER.fullmatch(next_word):  # such as the colon in Kimi's functions.name:0
                    name, delimiter, suffix = name.rpartition(next_word)
                    reader.unread_text(delimiter + suffix)
                if name not in self._output_format.tool_names:
                    return None
            elif word in ("$id", "$index"):
                yield from reader.read_while(IDENTIFIER)
            elif not (yield from reader.read_word(word)):
                return None
        return name

    def _parse_call_object(self, call_format: ToolCallFormat) -> Parsing[bool]:
        """Parse a JSON object that has the name and the arguments as members, in any order."""
        reader, has_name, arguments = self._reader, False, None
        if not (yield from reader.read_word("{")):
            return False
        while (yield from reader.peek_after_whitespace()) == '"':
            key = _decode_string((yield from reader.read_json_value()))
            if not (yield from reader.read_word(":")):
                break
            if not has_name and f'"{key}": "$name"' in call_format.call_object:
                name = _decode_string((yield from reader.read_json_value()))
                if name not in self._output_format.tool_names:
                    return False
                self._start_call(name)
                has_name = True
            elif key not in ARGUMENTS_KEYS or arguments is not None:
                yield from reader.read_json_value()
            elif has_name:
                arguments = ""
                yield from self._parse_json_arguments()
                self.is_finished = self._output_format.single_tool_call
            else:
                arguments = _decode_string((yield from reader.read_json_value()))
            yield from reader.read_word(",")
        is_closed = yield from reader.read_literal("}")
        if has_name:
            self._emit_arguments("{}" if arguments is None and is_closed else arguments or "")
            self.is_finished = self._output_format.single_tool_call
        return has_name

    def _parse_json_arguments(self) -> Parsing[None]:
        if (yield from self._reader.peek_after_whitespace()) == '"':  # some models encode the object as a string
            self._emit_arguments(_decode_string((yield from self._reader.read_json_value())))
        else:
            yield from self._reader.stream_json_value(self._emit_arguments)

    def _start_call(self, name: str) -> None:
        self._reader.stop_recording()
        self._deltas.append(OutputDelta("call", name, self.call_count))
        self._argument_parts.append([])

    def _emit_arguments(self, text: str) -> None:
        self._argument_parts[-1].append(text)
        if self._deltas and self._deltas[-1].kind == "arguments":
            text = self._deltas.pop().text + text
        if text:
            self._deltas.append(OutputDelta("arguments", text, self.call_count - 1))

    def _emit_content(self, text: str) -> None:
        if text and not self._output_format.tool_calls_only:
            self._deltas.append(OutputDelta("content", text))


def _split_call_pattern(call_format: ToolCallFormat) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the words before and after the arguments."""
    header, _, footer = call_format.call.partition("$call_object" if call_format.call_object else "$arguments")
    return split_pattern(header), split_pattern(footer)


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(orjson.loads(replace_lone_surrogates(text.encode())), dict)
    except orjson.JSONDecodeError:
        return False


def _decode_string(json_value: str) -> str:
    """Return the text of a JSON string, and any other value unchanged."""
    try:
        return msgspec.json.decode(replace_lone_surrogates(json_value.encode()), type=str)
    except msgspec.DecodeError:
        return json_value
