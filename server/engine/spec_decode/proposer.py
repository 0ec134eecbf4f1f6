"""The interface of a source of draft tokens for speculative decoding.

A draft token is accepted only if it equals the token that is sampled at its position, so drafts never change an output.
"""

from typing import NamedTuple, Protocol

from ..sequence import Sequence, SequenceT

MAX_DRAFT_TOKENS = 16  # for one sequence in one step


class DraftProposal(NamedTuple):
    tokens: list[int]
    acceptance_probabilities: list[float]  # for each token, that it and all before it are accepted


class Proposer(Protocol):
    def propose(self, sequences: list[SequenceT], max_lengths: list[int]) -> dict[SequenceT, DraftProposal]:
        """Return up to `max_lengths[i]` draft tokens to follow `sequences[i].tokens`, omitting empty drafts.

        It is called once in each step, and its time counts as the step's. A sequence's tokens only grow between calls.
        """

    def release(self, sequence: Sequence) -> None:
        """Free any state of `sequence`, which has finished or was cancelled."""
