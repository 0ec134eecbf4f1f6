"""Selects the log-probabilities of a message's text from those of all tokens, which include reasoning and calls."""

from bisect import bisect_left, bisect_right
from itertools import accumulate

from ....ipc.tokenizer_messages import TokenizerInfo
from ....serving.choice_decoder import get_token_bytes
from ....serving.events import ScoredToken
from ...logprobs import format_logprob_entries
from .item_fields import JsonObject


class TextLogprobs:
    def __init__(self, info: TokenizerInfo) -> None:
        self.pending: list[ScoredToken] = []  # the tokens that no text has taken yet
        self._info = info

    def take_tokens(self, text: str) -> list[ScoredToken] | None:
        """Remove the pending tokens up to the end of `text`, and return those that spell it, or None if none do."""
        pieces, data = [get_token_bytes(self._info, token) for token, _ in self.pending], text.encode()
        if (start := b"".join(pieces).find(data)) < 0:
            return None
        end_offsets = list(accumulate(map(len, pieces)))
        end_index = bisect_left(end_offsets, start + len(data)) + 1
        tokens, self.pending = self.pending[bisect_right(end_offsets, start) : end_index], self.pending[end_index:]
        return tokens

    def take_entries(self, text: str) -> list[JsonObject]:
        if (tokens := self.take_tokens(text)) is None:  # a hidden token or invalid UTF-8 lies inside the text
            tokens, self.pending = self.pending, []
        return format_logprob_entries(self._info, tokens)
