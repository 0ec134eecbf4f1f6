"""Render a chat template as transformers does, and detect its capabilities by rendering sample conversations."""

import contextlib
from functools import cached_property
from typing import Any

from ..errors import InvalidRequestError, RequestError
from .chat_history import (
    MEDIA_PART_TYPES,
    MEDIA_SENTINEL,
    MEDIA_SENTINEL_PATTERN,
    THINKING_PART_KEY,
    MessageDict,
    ToolDict,
)
from .format_detection import ToolSupport, detect_reasoning_markers, detect_tool_support
from .history_adapter import HistoryAdapter, build_probe
from .template_sandbox import compile_template
from .thinking_options import ThinkingOptions
from .tool_history import render_with_tools, restart_turn

CONTINUATION_SENTINEL = "TOKENWEIR_CONTINUES_HERE"


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens
        self._compiled = compile_template(source)
        self.reasoning_markers = detect_reasoning_markers(source)
        self.thinking_options = ThinkingOptions(lambda kwargs: self._try_render(build_probe("user"), [], kwargs))
        self._history_adapters: dict[bool, HistoryAdapter] = {}  # by whether there are tools

    def render(
        self, messages: list[MessageDict], tools: list[ToolDict], kwargs: dict[str, Any], prompt: bool = True
    ) -> str:
        """Return the template's output for normalized messages. `prompt` is its add_generation_prompt variable."""
        messages = [
            self._split_into_parts(message)
            if self._requires_content_parts or MEDIA_SENTINEL in message["content"] or THINKING_PART_KEY in message
            else message
            for message in messages
        ]
        text = render_with_tools(lambda some_tools: self._run_template(messages, some_tools, kwargs, prompt), tools)
        return restart_turn(text, self.tool_support) if prompt and messages and messages[-1]["role"] == "tool" else text

    def render_continuation(self, messages: list[MessageDict], tools: list[ToolDict], kwargs: dict[str, Any]) -> str:
        """Render a prompt that ends inside the last message, an assistant message that the model is to continue."""
        *history, last = messages
        reasoning = last.get("reasoning_content")
        if not last["content"] and reasoning and self.reasoning_markers:
            text, start_marker = self.render(history, tools, kwargs), self.reasoning_markers[0]
            is_open = text.rstrip().endswith(start_marker)
            return f"{text}{reasoning}" if is_open else f"{text}{start_marker}\n{reasoning}"
        marked = {**last, "content": f"{last['content']}{CONTINUATION_SENTINEL} "}
        rendered = self.render([*history, marked], tools, kwargs, prompt=False)
        text, sentinel, remainder = rendered.rpartition(CONTINUATION_SENTINEL)
        if not sentinel:
            raise InvalidRequestError("The chat template omits the message that is to be continued.", "messages")
        strips_whitespace = not remainder.startswith(" ")
        return text.rstrip() if strips_whitespace else text

    def adapt_messages(
        self, messages: list[MessageDict], tools: list[ToolDict], add_generation_prompt: bool = False
    ) -> tuple[list[MessageDict], list[ToolDict]]:
        """Rewrite the messages and tools that this template would reject or omit."""
        has_tools = bool(tools)
        if has_tools not in self._history_adapters:
            self._history_adapters[has_tools] = HistoryAdapter(self._try_render, self.tool_support, has_tools)
        return self._history_adapters[has_tools].adapt_history(messages, tools, add_generation_prompt)

    @cached_property
    def tool_support(self) -> ToolSupport:
        return detect_tool_support(self._render_tool_sample)

    def _render_tool_sample(self, messages: list[MessageDict], tools: list[ToolDict]) -> str:
        try:
            return self._run_template(list(map(self._split_into_parts, messages)), tools, {}, True)
        except RequestError:
            return ""

    @cached_property
    def media_placeholders(self) -> dict[str, str]:
        """The text, such as <image>, that the template writes for each type of media part that it supports."""
        placeholders = {}
        for media_type in MEDIA_PART_TYPES:
            parts = [{"type": "text", "text": "BEFORE"}, {"type": media_type}, {"type": "text", "text": "AFTER"}]
            placeholder = self._try_content(parts).partition("BEFORE")[2].rpartition("AFTER")[0].strip()
            if placeholder.startswith(("<", "[")):  # special-token escaping keeps only such text out of messages
                placeholders[media_type] = placeholder
        return placeholders

    def _run_template(
        self, messages: list[MessageDict], tools: list[ToolDict], kwargs: dict[str, Any], add_generation_prompt: bool
    ) -> str:
        variables = {"documents": None, **self._special_tokens, **kwargs}
        variables |= {"messages": messages, "tools": tools or None, "add_generation_prompt": add_generation_prompt}
        try:
            with contextlib.suppress(TypeError):
                return self._compiled.render(variables)
            return self._compiled.render(variables, tools=tools)  # a few templates iterate over tools=None
        except (RequestError, MemoryError):
            raise
        except Exception as error:  # a template is a program, and can raise any exception
            message = f"The chat template cannot render this conversation: {str(error)[:300]}"
            raise InvalidRequestError(message, "messages") from None

    def _split_into_parts(self, message: MessageDict) -> MessageDict:
        """Convert string content to content parts. Media that the template omits stays in the text as sentinels."""
        text, offset = message["content"], 0
        parts: list[dict[str, str]] = []
        if THINKING_PART_KEY in message and "reasoning_content" in message and self._reads_thinking_parts:
            parts.append({"type": "thinking", "thinking": message[THINKING_PART_KEY]})
        for match in MEDIA_SENTINEL_PATTERN.finditer(text):
            if (message["role"], match["type"]) in self._rendered_media:
                if offset < match.start():
                    parts.append({"type": "text", "text": text[offset : match.start()]})
                parts.append({"type": match["type"]})
                offset = match.end()
        if not parts and not self._requires_content_parts:
            return message
        if offset < len(text) or not parts:
            parts.append({"type": "text", "text": text[offset:]})
        return {**message, "content": parts}

    @cached_property
    def _rendered_media(self) -> set[tuple[str, str]]:
        """The (role, media type) pairs for which the template renders a content part as its placeholder."""
        pairs = {("user", media_type) for media_type in self.media_placeholders}
        for description, index in (("system user", 0), ("user assistant user", 1), ("user call result", 2)):
            for media_type, placeholder in self.media_placeholders.items():
                probe = list(map(self._split_into_parts, build_probe(description)))
                probe[index]["content"] = [{"type": "text", "text": "BEFORE"}, {"type": media_type}]
                with contextlib.suppress(RequestError):
                    text = self._run_template(probe, [], {}, True)
                    if "BEFORE" in text and text.count(placeholder) == 1:
                        pairs.add((probe[index]["role"], media_type))
        return pairs

    @cached_property
    def _reads_thinking_parts(self) -> bool:
        """Other templates omit such a part, or print the whole list of parts."""
        parts = [{"type": "thinking", "thinking": "THOUGHT", "unread": "UNREAD"}, {"type": "text", "text": "ANSWER"}]
        with contextlib.suppress(RequestError):
            text = self._run_template([*build_probe("user"), {"role": "assistant", "content": parts}], [], {}, False)
            return "THOUGHT" in text and "UNREAD" not in text
        return False

    @cached_property
    def _requires_content_parts(self) -> bool:
        parts = [{"type": "text", "text": "QUESTION"}]
        return "QUESTION" not in self._try_content("QUESTION") and "QUESTION" in self._try_content(parts)

    def _try_content(self, content: object) -> str:
        """Render one user message with `content` unchanged, or return "" if the template rejects it."""
        try:
            return self._run_template([{"role": "user", "content": content}], [], {}, True)
        except RequestError:
            return ""

    def _try_render(
        self, messages: list[MessageDict], tools: list[ToolDict], kwargs: dict[str, Any] | None = None
    ) -> str:
        """Render a probe history, or return "" if the template rejects it."""
        try:
            return self.render(messages, tools, kwargs or {})
        except RequestError:
            return ""
