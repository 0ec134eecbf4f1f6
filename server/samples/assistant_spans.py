"""Locate the assistant's messages in a rendered conversation, by rendering it again with a sentinel in their place.

No role name or template marker is searched for, so a message's text cannot be mistaken for the start of a turn.
"""

import re
import secrets
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from ..errors import RequestError
from ..tokenization.chat_history import LABEL_ERROR_KEY, MessageDict
from .message_offsets import TEXT_KEYS, MessageOffset, find_message_offsets, replace_arguments

TextSpan = tuple[int, int]  # start and end offsets, in characters
SENTINEL = f"BLANK{secrets.token_hex(8)}"  # random, so that no record contains it
PREVIOUS_SENTINEL = f"PREVIOUS{secrets.token_hex(8)}"


@dataclass
class RenderedConversation:
    messages: list[MessageDict]
    text: str
    render: Callable[[list[MessageDict], bool], str]  # (messages, add_generation_prompt) -> text
    control_pattern: re.Pattern[str]
    reasoning_end_marker: str | None

    def iter_assistant_spans(self, max_offset: int) -> Iterator[TextSpan]:
        """Yield the spans of each assistant message, including its end-of-turn token, unless its weight is 0.

        Stops at the first span that starts at or after `max_offset`. Raises ValueError for a message whose text
        cannot be separated from that of the others.
        """
        assistant_indices = [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]
        plain_indices = [index for index in assistant_indices if self._is_plain_text(self.messages[index])]
        plain_spans = self._find_plain_spans(plain_indices)
        for index in assistant_indices:
            if cause := self.messages[index].get(LABEL_ERROR_KEY):
                raise ValueError(f"An assistant message cannot be labelled: {cause}.")
            if self.messages[index].get("weight") != 0:
                for span in [plain_spans[index]] if index in plain_spans else self._find_verified_spans(index):
                    if span[0] >= max_offset:
                        return
                    yield span

    def _find_verified_spans(self, index: int) -> list[TextSpan]:
        """Return the first candidate that covers all rendered text of message `index`, and none of another message."""
        for spans in self._iter_candidate_spans(index):
            if all(
                any(start <= offset <= end for start, end in spans)
                if owner == index
                else not any(start < offset < end for start, end in spans)
                for owner, offset in self._message_offsets
            ):
                return spans
        raise ValueError(
            "An assistant message cannot be labelled: the chat template omits it, repeats it, or does not separate it "
            "from the other messages."
        )

    def _iter_candidate_spans(self, index: int) -> Iterator[list[TextSpan]]:
        if span := self._find_span_by_prefix(index):
            yield [span]
        span, has_calls = self._find_span_by_diff(index), "tool_calls" in self.messages[index]
        if span and not has_calls:
            yield [span]
        field_spans = self._find_spans_by_fields(index)
        if span and has_calls:
            # Without the calls, the headers of their results can change too, and then the diff includes them.
            end = field_spans[-1][1] if field_spans else len(self.text)
            if span[1] <= end + self._measure_end_of_turn(self.text[end:]):
                yield [span]
        if field_spans:
            yield field_spans

    @cached_property
    def _message_offsets(self) -> list[MessageOffset]:
        return find_message_offsets(self.messages, self.text, self._try_render)

    def _is_plain_text(self, message: MessageDict) -> bool:
        if "tool_calls" in message or "reasoning_content" in message or not message["content"].strip():
            return False
        return not self.reasoning_end_marker or self.reasoning_end_marker not in message["content"]

    def _find_plain_spans(self, indices: list[int]) -> dict[int, TextSpan]:
        """Locate all messages at `indices` with one rendering. Return {} if the sentinels change any other text."""
        text, separators = self.text, self._render_separators(indices)
        if len(separators) != len(indices) + 1 or not text.startswith(separators[0]):
            return {}
        spans, start = {}, len(separators[0])
        for index, separator in zip(indices, separators[1:], strict=True):
            content = self.messages[index]["content"]
            variants = (content, content.strip(), content.lstrip(), content.rstrip())  # templates often trim
            rendered_content = next((item for item in variants if text.startswith(item + separator, start)), None)
            if rendered_content is None:
                return {}
            end = start + len(rendered_content)
            spans[index] = (start, end + self._measure_end_of_turn(separator))
            start = end + len(separator)
        return spans if start == len(text) else {}

    def _find_span_by_prefix(self, index: int) -> TextSpan | None:
        """Locate the text that follows the generation prompt of message `index`.

        Returns None if the template renders that text differently once later messages follow.
        """
        try:
            prompt = self.render(self.messages[:index], True)
            completed = self.render(self.messages[: index + 1], False)
        except RequestError:
            return None
        start = _measure_common_prefix(prompt, completed)
        control_ends = [match.end() for match in self.control_pattern.finditer(completed, start)]
        ends_with_control = control_ends and not completed[control_ends[-1] :].strip()
        end = control_ends[-1] if ends_with_control else len(completed.rstrip())
        return (start, end) if end > start and self.text.startswith(completed[:end]) else None

    def _find_span_by_diff(self, index: int) -> TextSpan | None:
        """Locate the text that changes when only message `index` is replaced by the sentinel."""
        separators = self._render_separators([index])
        if len(separators) != 2:
            return None
        before, after = separators
        after = after[self._measure_end_of_turn(after) :]
        start = _measure_common_prefix(before, self.text)
        suffix_length = _measure_common_prefix(after[::-1], self.text[start:][::-1])
        return start, len(self.text) - suffix_length

    def _find_spans_by_fields(self, index: int) -> list[TextSpan]:
        """Locate message `index` by replacing its texts and arguments, which preserves the rendering of its results.

        Content that the template renders after those results, as Gemma 4's does, gets a second span.
        """
        history, message, following = self.messages[:index], self.messages[index], self.messages[index + 1 :]
        blank = message | {key: SENTINEL for key in TEXT_KEYS if message.get(key)}
        blank = replace_arguments(blank, lambda _: {"key": SENTINEL})
        content_spans = []
        if "tool_calls" in message and message["content"]:
            content = self._try_render([*history, {**message, "content": SENTINEL}, *following]).split(SENTINEL)
            calls = self._try_render([*history, replace_arguments(message, lambda _: {"key": SENTINEL}), *following])
            if len(content) == 2 and len(content[1]) < len(calls.rpartition(SENTINEL)[2]) - len(message["content"]):
                end = len(self.text) - len(content[1]) + self._measure_end_of_turn(content[1])
                content_spans.append((len(content[0]), end))
                blank["content"] = message["content"]
        parts = self._try_render([*history, blank, *following]).split(SENTINEL)
        if not history or len(parts) < 2:
            return []
        opening = self._find_opening(history, [blank, *following])
        last_message = {**blank, "content": ""} if content_spans else blank
        before = parts[0].removesuffix(opening or "")
        after = parts[-1][self._measure_closing([*history, last_message], parts[-1]) :]
        if opening is None or not self.text.startswith(before) or not self.text.endswith(after):
            return []
        return [(len(before), len(self.text) - len(after)), *content_spans]

    def _find_opening(self, history: list[MessageDict], following: list[MessageDict]) -> str | None:
        """Return the text between the generation prompt of `history` and the first sentinel in `following`."""
        if "tool_calls" in history[-1]:
            previous = replace_arguments(history[-1], lambda _: {"key": PREVIOUS_SENTINEL})
        else:
            previous = {**history[-1], "content": PREVIOUS_SENTINEL}
        history = [*history[:-1], previous]
        prompt = self._try_render(history, add_generation_prompt=True)
        before = self._try_render(history + following).partition(SENTINEL)[0]
        if PREVIOUS_SENTINEL not in prompt or PREVIOUS_SENTINEL not in before:
            return None
        prompt, before = (text.rpartition(PREVIOUS_SENTINEL)[2] for text in (prompt, before))
        start = _measure_common_prefix(prompt, before)
        return before[self._extend_to_token(before, start)[0] :]

    def _measure_closing(self, messages: list[MessageDict], separator: str) -> int:
        """Return the length of the prefix of `separator` that closes the last of `messages`, after its sentinels."""
        # Some templates end with a generation prompt even if add_generation_prompt is false.
        user_closing = self._try_render([{"role": "user", "content": SENTINEL}]).rpartition(SENTINEL)[2]
        trailer = user_closing[self._measure_end_of_turn(user_closing) :]
        closing = self._try_render(messages).rpartition(SENTINEL)[2].removesuffix(trailer).rstrip()
        length = self._extend_to_token(separator, _measure_common_prefix(closing, separator))[1]
        has_control_token = self.control_pattern.search(separator, 0, length)
        return length if has_control_token else length + self._measure_end_of_turn(separator[length:])

    def _extend_to_token(self, text: str, offset: int) -> TextSpan:
        """Return the span of the control token that `offset` splits, or else the empty span at `offset`."""
        spans = (match.span() for match in self.control_pattern.finditer(text))
        return next((span for span in spans if span[0] < offset < span[1]), (offset, offset))

    def _try_render(self, messages: list[MessageDict], add_generation_prompt: bool = False) -> str:
        """Return "" if the template rejects `messages`."""
        with suppress(RequestError):
            return self.render(messages, add_generation_prompt)
        return ""

    def _render_separators(self, indices: list[int]) -> list[str]:
        """Return the rendered text before, between and after the messages at `indices`."""
        messages = self.messages.copy()
        for index in indices:
            messages[index] = {**messages[index], "content": SENTINEL}
            for key in ("tool_calls", "reasoning_content", "thinking", "reasoning"):
                messages[index].pop(key, None)
        return self._try_render(messages).split(SENTINEL)

    def _measure_end_of_turn(self, separator: str) -> int:
        """Return the end offset of a control token that starts `separator` after any whitespace, or 0 if none does."""
        match = self.control_pattern.match(separator, len(separator) - len(separator.lstrip()))
        return match.end() if match else 0


def _measure_common_prefix(first: str, second: str) -> int:
    """Return the length of the longest common prefix, by binary search."""
    return bisect_left(range(len(first)), True, key=lambda last: not second.startswith(first[: last + 1]))
