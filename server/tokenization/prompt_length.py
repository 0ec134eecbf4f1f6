"""Enforce the token limit of a prompt or an embedding input."""

from ..errors import InvalidRequestError
from .tokenizer import Tokenizer

ESTIMATE_CHUNK_CHARACTERS = 1 << 16


def check_token_count(token_count: int, max_tokens: int | None, path: str, is_estimate: bool = False) -> None:
    """Reject a `token_count` of 0 or above `max_tokens`. `path` is the request field, such as "input[2]"."""
    param = path.partition("[")[0]
    subject = path if param == "input" else "The prompt"
    if not token_count:
        raise InvalidRequestError(f"{subject} has no tokens.", param)
    if max_tokens is not None and token_count > max_tokens:
        # Clients recognise this error by its words, not by its code: LangChain by "prompt is too long", LiteLLM by
        # "This model's maximum context length is", and Claude Code parses "X tokens > Y maximum".
        message = (
            f"{subject} is too long: {token_count} tokens > {max_tokens} maximum{' (estimated)' * is_estimate}. "
            f"This model's maximum context length is {max_tokens} tokens of input."
        )
        raise InvalidRequestError(message, param, "context_length_exceeded")


def reject_oversized_text(tokenizer: Tokenizer, text: str, max_tokens: int | None, path: str) -> None:
    """Reject a very long `text` once a prefix of it has twice `max_tokens` tokens, without tokenizing the remainder."""
    if max_tokens is None or len(text) < 4 * ESTIMATE_CHUNK_CHARACTERS + 8 * max_tokens:
        return
    token_count = 0
    for start in range(0, len(text), ESTIMATE_CHUNK_CHARACTERS):
        end = min(start + ESTIMATE_CHUNK_CHARACTERS, len(text))
        token_count += len(tokenizer.encode(text[start:end]))
        if token_count > 2 * max_tokens:
            check_token_count(token_count * len(text) // end, max_tokens, path, is_estimate=True)
