"""Log-probabilities in the two shapes of the OpenAI API. A token may be only part of a UTF-8 character."""

import codecs
from collections.abc import Sequence
from typing import Any

from ..ipc.engine_messages import TokenLogprob
from ..ipc.tokenizer_messages import TokenizerInfo
from ..serving.choice_decoder import get_token_bytes
from ..serving.events import ScoredToken


def format_logprob_entries(info: TokenizerInfo, scored_tokens: Sequence[ScoredToken]) -> list[dict[str, Any]]:
    """Return the shape of chat completions: an object for each token."""

    def format_entry(token: int, value: float) -> dict[str, Any]:
        data = get_token_bytes(info, token)
        return {"id": token, "token": data.decode(errors="replace"), "logprob": value, "bytes": list(data)}

    return [
        format_entry(token, logprob.value) | {"top_logprobs": [format_entry(*other) for other in logprob.top_logprobs]}
        for token, logprob in scored_tokens
    ]


class LogprobColumnFormatter:
    """Gives the shape of text completions: a list for each property. It tracks the offset in one choice's text."""

    def __init__(self, info: TokenizerInfo, text_offset: int) -> None:
        self._info, self._text_offset = info, text_offset
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def copy(self) -> "LogprobColumnFormatter":
        formatter = LogprobColumnFormatter(self._info, self._text_offset)
        formatter._decoder.setstate(self._decoder.getstate())
        return formatter

    def format_columns(self, scored_tokens: Sequence[tuple[int, TokenLogprob | None]]) -> dict[str, list[Any]]:
        text_offsets = []
        for token, _ in scored_tokens:
            text_offsets.append(max(self._text_offset, 0))
            self._text_offset += len(self._decoder.decode(get_token_bytes(self._info, token)))
        return {
            "tokens": [self._format_token(token) for token, _ in scored_tokens],
            "token_logprobs": [logprob and logprob.value for _, logprob in scored_tokens],
            "top_logprobs": [logprob and self._format_top_logprobs(token, logprob) for token, logprob in scored_tokens],
            "text_offset": text_offsets,
        }

    def _format_top_logprobs(self, token: int, logprob: TokenLogprob) -> dict[str, float]:
        return {self._format_token(other): value for other, value in [*logprob.top_logprobs, (token, logprob.value)]}

    def _format_token(self, token: int) -> str:
        """The result is a JSON key, so two different partial characters must not get the same one."""
        data = get_token_bytes(self._info, token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
