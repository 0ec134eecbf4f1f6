"""Checks that llguidance can enforce a grammar. Each raises ValueError with the reason."""

import re
from collections.abc import Callable
from functools import cache, lru_cache

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

BYTE_TOKENIZER = LLTokenizer("byte")
GENERATION_CHECK_STEPS = 64
LEXER_CHECK_STEPS = 16
MAX_CACHED_CHECKS = 512
MAX_CACHED_GRAMMAR_LENGTH = 1 << 15


def run_checks(grammar: str, *checks: Callable[[str], None]) -> None:
    """Run `checks` on `grammar`, with a cache: each takes milliseconds, and clients repeat their schemas."""
    for check in checks:
        if len(grammar) > MAX_CACHED_GRAMMAR_LENGTH:
            check(grammar)
        else:
            _run_cached_check(check, grammar)


@lru_cache(MAX_CACHED_CHECKS)
def _run_cached_check(check: Callable[[str], None], grammar: str) -> None:
    check(grammar)


def check_compilation(grammar: str) -> None:
    _, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    # A warning means that a constraint would be ignored, except "no tokenizer": the token ids come from the tokenizer.
    if errors := [message for message in messages if not message.startswith("no tokenizer")]:
        reason = " ".join(re.split(r"\n +\d+ \|| Enable '", errors[0])[0].split())
        reason = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", reason)
        raise ValueError(reason[:300])


def check_generation(grammar: str) -> None:
    """Generate the start of a short value. Compilation alone accepts a $ref that leads only to itself."""
    matcher = LLMatcher(BYTE_TOKENIZER, grammar, log_level=0)
    for _ in range(GENERATION_CHECK_STEPS):
        matcher.consume_tokens(matcher.compute_ff_tokens())
        allowed = matcher.compute_logit_bias()
        if matcher.is_stopped() or matcher.is_accepting():
            break
        matcher.consume_token(next(byte for byte in (*b'"}],', *range(len(allowed))) if allowed[byte]))
    if "Current row has" in matcher.get_error():  # llguidance's limit on the Earley items of one step
        raise ValueError("it has too many alternatives at one point. An object may have 500 optional properties.")
    if matcher.is_error():
        raise ValueError("no value satisfies it.")


def check_lexer_cost(grammar: str) -> None:
    """Reject a pattern that exceeds llguidance's limit on the work for one mask, which only long tokens reveal."""
    matcher = LLMatcher(_build_probe_tokenizer(), grammar, log_level=0)
    for _ in range(LEXER_CHECK_STEPS):
        allowed = matcher.compute_logit_bias()
        if matcher.is_stopped():
            break
        words = range(len(allowed) - 1, ProbeVocabulary.eos_token_id, -1)
        matcher.consume_token(next(token for token in (*words, *b"a0", *range(len(allowed))) if allowed[token]))
    if "lexer error" in matcher.get_error():
        raise ValueError("a pattern is too complex. Remove its nested repetition, or the length limits beside it.")


class ProbeVocabulary:
    """Every byte, an end token, and words up to a length that any real vocabulary exceeds."""

    eos_token_id, bos_token_id = 256, None

    def __init__(self) -> None:
        words = [prefix + b"a" * length for length in range(2, 13) for prefix in (b" ", b"")]
        self.tokens = [*(bytes([byte]) for byte in range(256)), b"\xff<end>", *words]

    def __call__(self, text: str) -> list[int]:
        return list(text.encode())


@cache
def _build_probe_tokenizer() -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(ProbeVocabulary()), slices=[])
