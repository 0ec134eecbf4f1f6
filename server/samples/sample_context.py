"""The `context` argument of a sample type. `chat`, `tokenizer`, `eos` and `options` are the --sample-types API."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

from ..ipc.tokenizer_messages import ChatPromptRequest, TransformBatchRequest
from ..tokenization.chat_history import find_media_items, normalize_messages, normalize_tools
from ..tokenization.chat_template import ChatTemplate
from ..tokenization.special_tokens import render_and_encode
from ..tokenization.token_pieces import split_text_by_tokens
from ..tokenization.tokenizer import Tokenizer
from .assistant_spans import RenderedConversation, TextSpan
from .record_fields import Record, read_tools

IGNORE_INDEX = -100  # the ignore_index of PyTorch's cross-entropy loss
MEDIA_KEY = "_media"  # internal sample key, for scoring: (ids before zero_placeholders, decoded media)
Sample = dict[str, Any]


@dataclass
class SampleContext:
    tokenizer: Tokenizer
    find_template: Callable[[ChatPromptRequest], ChatTemplate]
    config_directory: str | None  # the model's Hugging Face directory
    options: TransformBatchRequest

    @cached_property
    def eos(self) -> int:
        if "eos_token" not in self.tokenizer.special_tokens:
            raise ValueError("The model defines no EOS token.")
        return self.tokenizer.encode(self.tokenizer.special_tokens["eos_token"])[-1]

    def chat(self, record: Record, messages: list[Record], media: bool = False) -> Sample:
        """Render and tokenize `messages`, label the assistant's tokens, and truncate to max_seq_len.

        Tools are read from `record`. Media parts are rejected unless `media` is true.
        """
        tokenizer, tools = self.tokenizer, normalize_tools(read_tools(record))
        template = self.find_template(ChatPromptRequest([], tools=tools))
        adapted_messages, tools = template.adapt_messages(normalize_messages(messages), tools)
        has_content_parts = any(isinstance(message.get("content"), list) for message in messages)
        if not media and has_content_parts and find_media_items(adapted_messages):
            raise ValueError(
                "A message contains an image, video or audio part, which only the multimodal type accepts."
            )
        text, ids = render_and_encode(
            tokenizer, lambda data: template.render(data[0], data[1], {}, False), [adapted_messages, tools]
        )
        rendered = RenderedConversation(
            adapted_messages,
            text,
            lambda subset, add_generation_prompt: template.render(subset, tools, {}, add_generation_prompt),
            tokenizer.control_pattern,
            template.reasoning_markers[1] if template.reasoning_markers else None,
        )
        return self.label_spans(text, ids, rendered.iter_assistant_spans)

    def label_spans(self, text: str, ids: list[int], find_spans: Callable[[int], Iterable[TextSpan]]) -> Sample:
        """Truncate `ids` to max_seq_len, and label every token that overlaps a span of `text`.

        `find_spans` receives the byte offset of the truncation, so that it can omit later spans.
        """
        kept_ids = ids[: self.options.max_seq_len]
        token_offsets = self._compute_token_offsets(text, ids)[: len(kept_ids) + 1]
        labels = [IGNORE_INDEX] * len(kept_ids)
        char_offset = byte_offset = 0  # one position in `text`, in both units
        for start, end in find_spans(token_offsets[-1]):
            span_byte_start = byte_offset + len(text[char_offset:start].encode())
            byte_offset = span_byte_start + len(text[max(char_offset, start) : end].encode())
            char_offset = max(char_offset, end)
            if byte_offset > span_byte_start:
                first_token = min(
                    bisect_left(token_offsets, span_byte_start), bisect_right(token_offsets, span_byte_start) - 1
                )
                end_token = bisect_left(token_offsets, byte_offset)
                labels[first_token:end_token] = kept_ids[first_token:end_token]
        return {"input_ids": kept_ids, "labels": labels, "truncated": len(kept_ids) < len(ids)}

    def _compute_token_offsets(self, text: str, ids: list[int]) -> list[int]:
        """Return each token's start offset in the UTF-8 bytes of `text`, followed by the last token's end offset."""
        pieces = list(map(self.tokenizer.pieces.__getitem__, ids))
        if b"".join(pieces) != text.encode():  # the tokenizer adds spaces or normalizes
            pieces = [piece.encode() for piece in split_text_by_tokens(self.tokenizer, text, ids)]
        return list(accumulate(map(len, pieces), initial=0))
