"""Build the token ids of a chat request: validate, render, expand media, and truncate to the token limit."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress, count
from typing import Any

import msgspec

from ..errors import InvalidRequestError
from ..ipc.engine_messages import PlaceholderSpans
from ..ipc.tokenizer_messages import ChatPromptRequest, TokenizedPrompt
from .chat_history import (
    MEDIA_SENTINEL_PATTERN,
    MessageDict,
    ToolDict,
    drop_empty_last_messages,
    find_media_items,
    normalize_messages,
    normalize_tools,
)
from .chat_template import ChatTemplate
from .output_constraints import build_chat_grammar, build_output_format, has_constraint
from .prompt_length import check_token_count, reject_oversized_text
from .special_tokens import MEDIA_TOKEN, MEDIA_TOKEN_ID, render_and_encode
from .thinking_options import close_reasoning
from .tokenizer import Tokenizer

RESERVED_TEMPLATE_VARIABLES = ("messages", "tools", "add_generation_prompt")
MediaSpans = list[tuple[int, PlaceholderSpans]]  # as TokenizedPrompt.media_spans


@dataclass
class _EncodedChat:
    text: str
    ids: list[int]
    media_spans: MediaSpans


@dataclass
class _ChatEncoder:
    """Encodes a request's messages, or the subsets of them that truncation tries."""

    tokenizer: Tokenizer
    template: ChatTemplate
    request: ChatPromptRequest
    tools: list[ToolDict]

    def encode(self, messages: list[MessageDict], max_tokens: int | None = None) -> _EncodedChat:
        """Render and tokenize `messages`. A text that is far above `max_tokens` is rejected early."""
        template, request = self.template, self.request
        is_new_turn = not request.continue_final_message
        messages, tools = template.adapt_messages(messages, self.tools, is_new_turn)
        media_items = find_media_items(messages) if request.media_layouts else []
        render_template = template.render if is_new_turn else template.render_continuation

        def render(arguments: list[Any]) -> str:
            text = render_template(*arguments)
            if is_new_turn and request.template_kwargs.get("enable_thinking") is False:
                text = close_reasoning(template.source, text)
            reject_oversized_text(self.tokenizer, text, max_tokens, "messages")
            if not media_items:
                return text
            for placeholder in template.media_placeholders.values():
                text = text.replace(placeholder, MEDIA_TOKEN)
            return MEDIA_SENTINEL_PATTERN.sub(MEDIA_TOKEN, text)

        arguments = [messages, tools, template.thinking_options.translate_variables(request.template_kwargs)]
        text, ids = render_and_encode(self.tokenizer, render, arguments, has_media=bool(media_items))
        if not media_items:
            return _EncodedChat(text, ids, [])
        return _EncodedChat(text, *self._expand_media(ids, media_items))

    def _expand_media(self, ids: list[int], media_items: list[tuple[int, str]]) -> tuple[list[int], MediaSpans]:
        """Replace each MEDIA_TOKEN_ID by its item's layout. As in transformers, spans repeat the placeholder token."""
        offsets = [offset for offset, token_id in enumerate(ids) if token_id == MEDIA_TOKEN_ID]
        if len(offsets) != len(media_items):
            message = f"The messages have {len(media_items)} media items, but the chat template renders {len(offsets)}."
            raise InvalidRequestError(message, "messages")
        expanded, media_spans = ids[: offsets[0]], []
        next_offsets = [*offsets[1:], len(ids)]
        for (item_index, media_type), offset, next_offset in zip(media_items, offsets, next_offsets, strict=True):
            placeholder_ids = self.tokenizer.encode(self.template.media_placeholders.get(media_type, "")) or [0]
            fill_id = placeholder_ids[len(placeholder_ids) // 2]  # the outer ones are start and end markers
            spans = []
            for length_or_ids in self.request.media_layouts[item_index]:
                if isinstance(length_or_ids, int):
                    spans.append((len(expanded), length_or_ids))
                    expanded += [fill_id] * length_or_ids
                else:
                    expanded += length_or_ids
            expanded += ids[offset + 1 : next_offset]
            media_spans.append((item_index, spans))
        last_start, last_length = spans[-1]
        if last_start + last_length == len(expanded):
            raise InvalidRequestError("The prompt ends with an image or audio, and text must follow it.", "messages")
        return expanded, media_spans


def tokenize_chat(tokenizer: Tokenizer, template: ChatTemplate, request: ChatPromptRequest) -> TokenizedPrompt:
    return _build_prompt(tokenizer, template, request)[0]


def render_chat(tokenizer: Tokenizer, template: ChatTemplate, request: ChatPromptRequest) -> str:
    """Return the text of the prompt. With media, it has the placeholder tokens that each item expands to."""
    prompt, text = _build_prompt(tokenizer, template, request)
    return tokenizer.decode(prompt.tokens, skip_special_tokens=False) if prompt.media_spans else text


def _build_prompt(
    tokenizer: Tokenizer, template: ChatTemplate, request: ChatPromptRequest
) -> tuple[TokenizedPrompt, str]:
    messages, tools = drop_empty_last_messages(normalize_messages(request.messages)), normalize_tools(request.tools)
    if len(messages) < len(request.messages) and not _can_continue(messages[-1]):
        request = msgspec.structs.replace(request, continue_final_message=False)
    callable_tools, requires_call = _resolve_tool_choice(request.tool_choice, tools)
    if not callable_tools:  # a model that sees tools writes calls, even if their start marker is masked
        tools = []
    _validate_request(request, messages, requires_call)

    encoder = _ChatEncoder(tokenizer, template, request, tools)
    truncate_length = request.truncate_prompt_tokens
    chat = encoder.encode(messages, request.max_prompt_tokens if truncate_length is None else None)
    full_length, kept_messages = len(chat.ids), messages
    if truncate_length is not None and full_length > truncate_length:
        kept_messages = _drop_oldest_turns(messages, lambda subset: len(encoder.encode(subset).ids) <= truncate_length)
        chat = encoder.encode(kept_messages)
    check_token_count(len(chat.ids), request.max_prompt_tokens, "messages")
    for tool in tools:
        if (name := tool["function"]["name"]) not in chat.text:
            raise InvalidRequestError(f"The chat template omits the tool {name} from this conversation.", "tools")

    output_format = build_output_format(
        tokenizer, template, request, chat.text, messages[-1], callable_tools, requires_call
    )
    prompt = TokenizedPrompt(
        chat.ids,
        truncated_tokens=full_length - len(chat.ids),
        truncated_messages=len(messages) - len(kept_messages),
        grammar=build_chat_grammar(tokenizer, template, request, output_format, callable_tools),
        output_format=output_format,
        media_spans=chat.media_spans,
        message_boundaries=_find_boundaries(tokenizer, chat),
    )
    return prompt, chat.text


def _can_continue(message: MessageDict) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _validate_request(request: ChatPromptRequest, messages: list[MessageDict], requires_call: bool) -> None:
    if request.continue_final_message:
        if not _can_continue(messages[-1]):
            raise InvalidRequestError("Only a last assistant message with no tool calls can be continued.", "messages")
        if requires_call or has_constraint(request):
            param = "tool_choice" if requires_call else request.constraint_param
            raise InvalidRequestError(f"`{param}` cannot be enforced on a continued message.", "messages")
    if requires_call and request.text_grammar:
        message = f"`{request.constraint_param}` conflicts with a `tool_choice` that requires a call."
        raise InvalidRequestError(message, request.constraint_param, "invalid_value")
    for name in RESERVED_TEMPLATE_VARIABLES:
        if name in request.template_kwargs:
            raise InvalidRequestError(f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs")
    if len(find_media_items(messages)) != len(request.media_layouts):
        raise InvalidRequestError("Only text parts can be used here.", "messages")


def _resolve_tool_choice(tool_choice: Any, tools: list[ToolDict]) -> tuple[list[ToolDict], bool]:
    """Return the tools that the model may call, and whether it must call one."""
    mode = tool_choice
    if tool_choice not in (None, "auto", "none", "required"):
        choice = tool_choice if isinstance(tool_choice, dict) else {}
        function = choice.get("function")
        mode = choice.get("mode", "required")
        names = choice.get("names", [function.get("name") if isinstance(function, dict) else None])
        tools = [tool for tool in tools if tool["function"]["name"] in names]
        known_names = [tool["function"]["name"] for tool in tools]
        for name in names:
            if name not in known_names:
                message = f"tool_choice names {str(name)[:128]}, which is not among the tools."
                raise InvalidRequestError(message, "tool_choice")
    if mode == "required" and not tools:
        raise InvalidRequestError("tool_choice is required, but there are no tools.", "tool_choice")
    return [] if mode == "none" else tools, mode == "required"


def _drop_oldest_turns(messages: list[MessageDict], fits: Callable[[list[MessageDict]], bool]) -> list[MessageDict]:
    """Keep the system messages and as many of the newest turns as fit, at least one. A user message starts a turn."""
    user_indices = [index for index, message in enumerate(messages) if index and message["role"] == "user"]
    turn_starts = user_indices[::-1] or [0]  # newest first

    def keep_from(start: int) -> list[MessageDict]:
        return [message for message in messages[:start] if message["role"] == "system"] + messages[start:]

    # An exponential search keeps each attempt near the context length, however long the history is.
    bound = 1
    while bound < len(turn_starts) and fits(keep_from(turn_starts[bound])):
        bound *= 2
    low, high = bound // 2 + 1, min(bound, len(turn_starts))
    turn_count = bisect_left(turn_starts, True, low, high, key=lambda start: not fits(keep_from(start)))
    return keep_from(turn_starts[turn_count - 1])


def _find_boundaries(tokenizer: Tokenizer, chat: _EncodedChat) -> list[int]:
    """Return the offset after each control token, except those that fill the cells of an image or audio span.

    Reuse up to such an offset requires the cached prompt to have the same control token there. So a client that ends
    its own message early gains no boundary inside the text of another request's message.
    """
    offsets = compress(count(1), map(tokenizer.control_ids.__contains__, chat.ids))
    inside_media = {
        offset
        for _, spans in chat.media_spans
        for start, length in spans
        for offset in range(start + 1, start + length)
    }
    return [offset for offset in offsets if offset not in inside_media]
