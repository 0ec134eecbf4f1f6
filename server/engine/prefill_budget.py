"""The prefill token budget of a step, from the measured prefill throughput and a target duration."""

MIXED_STEP_SECONDS = 0.08  # of prefill in a step that decodes wait for
BLOCK_STEP_SECONDS = 0.35  # the limit of such a step, if it is extended to one or two whole query blocks
PREFILL_ONLY_STEP_SECONDS = 1.0  # long enough for full throughput, and short enough to cancel
MIN_MIXED_TOKENS = 16
MIN_PREFILL_ONLY_TOKENS = 64
MIN_MEASURED_TOKENS = 64  # a shorter prefill underestimates the throughput


class PrefillBudget:
    """`mixed_tokens` is the token budget of a step that also decodes, and `prefill_only_tokens` that of any other."""

    def __init__(self, tokens_per_second: float, query_block: int) -> None:
        self._query_block = query_block
        self.set_throughput(tokens_per_second)

    def set_throughput(self, tokens_per_second: float) -> None:
        self._tokens_per_second = tokens_per_second
        self.mixed_tokens = max(MIN_MIXED_TOKENS, int(tokens_per_second * MIXED_STEP_SECONDS))
        self.prefill_only_tokens = max(MIN_PREFILL_ONLY_TOKENS, int(tokens_per_second * PREFILL_ONLY_STEP_SECONDS))
        max_mixed_tokens = int(tokens_per_second * BLOCK_STEP_SECONDS)
        if max_mixed_tokens >= self._query_block > 1:
            self.mixed_tokens = min(max_mixed_tokens, max(self.mixed_tokens, 2 * self._query_block))

    def record_step(self, token_count: int, decode_count: int, seconds: float) -> None:
        """Update the throughput from a step of `token_count` tokens, of which `decode_count` were decodes."""
        if token_count - decode_count >= min(MIN_MEASURED_TOKENS, self.mixed_tokens):
            self.set_throughput(self._tokens_per_second + 0.5 * (token_count / seconds - self._tokens_per_second))
