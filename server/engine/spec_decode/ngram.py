"""Speculative decoding by n-gram lookup: the draft is what followed an earlier occurrence of the last tokens."""

from ..sequence import Sequence, SequenceT
from .proposer import DraftProposal

MAX_NGRAM_LENGTH = 16
LOOKUP_WINDOW = 8192  # tokens searched, so that a step's cost does not grow with the context
MIN_ACCEPTANCE_PROBABILITY = 0.1  # a less probable draft token never pays for its verification
ACCEPTANCE_RATE_SMOOTHING = 0.03


class NgramMatcher:
    """Tracks the longest earlier occurrence of one sequence's suffix."""

    __slots__ = ("_acceptance_rates", "_draft_start", "_match_length", "_text", "token_count")

    def __init__(self, tokens: list[int], acceptance_rates: list[float]) -> None:
        """`acceptance_rates` is indexed by match length. Every appended token updates it, even with no draft."""
        self.token_count = len(tokens)
        self._text = "".join(map(chr, tokens[-LOOKUP_WINDOW:]))  # a string, for the speed of str.rfind
        self._acceptance_rates = acceptance_rates
        self._draft_start = self._match_length = 0  # the match ends at _draft_start

    def append_token(self, token: int) -> None:
        self.token_count += 1
        self._text = text = self._text + chr(token)
        if length := self._match_length:
            is_hit = text[self._draft_start] == text[-1]
            self._acceptance_rates[length] += ACCEPTANCE_RATE_SMOOTHING * (is_hit - self._acceptance_rates[length])
            if is_hit:
                self._draft_start += 1
                self._match_length = min(length + 1, MAX_NGRAM_LENGTH)
                return
        if len(text) > 2 * LOOKUP_WINDOW:
            self._text = text = text[-LOOKUP_WINDOW:]
        length, end = 0, len(text) - 1
        while length < MAX_NGRAM_LENGTH and (match_start := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            length += 1
            self._draft_start = end = match_start + length
        self._match_length = length

    def estimate_acceptance(self, max_length: int) -> list[float]:
        """Return, for up to `max_length` draft tokens, the probability that each and all before it are accepted."""
        probabilities: list[float] = []
        probability, length = 1.0, self._match_length
        while length and len(probabilities) < max_length:
            probability *= self._acceptance_rates[length]
            if probability <= MIN_ACCEPTANCE_PROBABILITY:
                break
            probabilities.append(probability)
            length = min(length + 1, MAX_NGRAM_LENGTH)
        return probabilities

    def build_draft(self, count: int) -> list[int]:
        """Return the `count` tokens after the match. If the sequence ends before that, they repeat cyclically."""
        text = self._text[self._draft_start : self._draft_start + count]
        return [ord(text[index % len(text)]) for index in range(count)]


class NgramProposer:
    """The speculative decoding Proposer that needs no draft model."""

    def __init__(self) -> None:
        initial_rates = [length / (length + 5) for length in range(MAX_NGRAM_LENGTH + 1)]
        self._acceptance_rates = {is_greedy: initial_rates.copy() for is_greedy in (False, True)}
        self._matchers: dict[Sequence, NgramMatcher] = {}

    def propose(self, sequences: list[SequenceT], max_lengths: list[int]) -> dict[SequenceT, DraftProposal]:
        proposals = {}
        for sequence, max_length in zip(sequences, max_lengths, strict=True):
            if (matcher := self._matchers.get(sequence)) is None:
                matcher = NgramMatcher(sequence.tokens[:-1], self._acceptance_rates[sequence.is_greedy])
                self._matchers[sequence] = matcher
            for token in sequence.tokens[matcher.token_count :]:
                matcher.append_token(token)
            if probabilities := matcher.estimate_acceptance(max_length):
                proposals[sequence] = DraftProposal(matcher.build_draft(len(probabilities)), probabilities)
        return proposals

    def release(self, sequence: Sequence) -> None:
        self._matchers.pop(sequence, None)
