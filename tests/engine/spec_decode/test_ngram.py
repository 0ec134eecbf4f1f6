from random import Random

import pytest

from server.engine.sequence import Sequence
from server.engine.spec_decode.ngram import LOOKUP_WINDOW, MAX_NGRAM_LENGTH, NgramMatcher, NgramProposer
from server.engine.spec_decode.proposer import MAX_DRAFT_TOKENS, DraftProposal
from server.engine.spec_decode.speculation_policy import SpeculationPolicy

REPEATED = Random(0).sample(range(50000), 40) * 100
EDITED = [t if r < 0.8 else n for n, (t, r) in enumerate(zip(REPEATED, iter(Random(0).random, 1), strict=False))]
RANDOM = Random(0).choices(range(30), k=4000)  # it has many matches, which do not predict the next token


def simulate_decode(proposer, policy, output, draft_cost):
    """Decode `output`, where a step with no draft takes 1 s. Returns the seconds and the draft tokens per token."""
    sequence, seconds, draft_count = Sequence(0, [], is_greedy=True), 0.0, 0
    while len(sequence.tokens) < len(output):
        proposals = proposer.propose([sequence], [MAX_DRAFT_TOKENS])
        draft = policy.select_drafts(proposals, 1, MAX_DRAFT_TOKENS).get(sequence, [])
        policy.record_step(1, len(draft), 1 + len(draft) * draft_cost)
        seconds, draft_count = seconds + 1 + len(draft) * draft_cost, draft_count + len(draft)
        for draft_token, token in zip([*draft, None], output[len(sequence.tokens) :], strict=False):
            sequence.tokens.append(token)
            if draft_token != token:
                break
    return seconds / len(output), draft_count / len(output)


def make_matcher(tokens):
    return NgramMatcher(tokens, [0.5] * (MAX_NGRAM_LENGTH + 1))


def test_drafts_speed_up_a_repeated_output_when_they_are_cheap():
    assert simulate_decode(NgramProposer(), SpeculationPolicy(), REPEATED, 0.1)[0] < 0.2


@pytest.mark.parametrize(("output", "draft_cost"), [(RANDOM, 0.2), (EDITED, 1.0)], ids=["low acceptance", "high cost"])
def test_drafts_are_disabled_when_they_give_no_speedup(output, draft_cost):
    proposer, policy = NgramProposer(), SpeculationPolicy()
    simulate_decode(proposer, policy, output[:500], draft_cost)
    seconds, draft_count = simulate_decode(proposer, policy, output, draft_cost)
    assert seconds < 1.05 and draft_count < 0.15


def test_drafts_are_enabled_again_when_their_cost_falls():
    proposer, policy = NgramProposer(), SpeculationPolicy()
    simulate_decode(proposer, policy, REPEATED, 1.5)
    assert simulate_decode(proposer, policy, REPEATED, 0.1)[0] < 0.4


def test_the_draft_budget_goes_to_the_highest_acceptance_probabilities():
    policy = SpeculationPolicy()
    policy.record_step(2, 0, 1.0)
    proposals = {"likely": DraftProposal([1, 2, 3], [0.9, 0.8, 0.7]), "unlikely": DraftProposal([4, 5], [0.75, 0.2])}
    assert policy.select_drafts(proposals, 2, 3) == {"likely": [1, 2], "unlikely": [4]}
    assert policy.select_drafts(proposals, 2, 0) == {}


def test_the_draft_follows_the_longest_match_and_repeats_a_cycle():
    matcher = make_matcher([1, 2, 3, 0xD800, 260000, 9, 3, 7, 1])
    for token in (2, 3):
        matcher.append_token(token)
    assert matcher.build_draft(2) == [0xD800, 260000]
    for token in (5, 6, 5):
        matcher.append_token(token)
    assert matcher.build_draft(5) == [6, 5, 6, 5, 6]


def test_drafts_stay_correct_when_old_tokens_leave_the_lookup_window():
    matcher = make_matcher(list(range(3 * LOOKUP_WINDOW)))
    for token in [*range(50000, 50002 + LOOKUP_WINDOW), 55000]:
        matcher.append_token(token)
    assert matcher.build_draft(2) == [55001, 55002]


def test_a_batch_gets_drafts_within_max_lengths_and_release_frees_the_state():
    sequences = [Sequence(0, [1, 2, 3] * 9), Sequence(1, [4, 5, 6]), Sequence(2, [7] * 30), Sequence(3, [8] * 30)]
    proposer = NgramProposer()
    proposals = proposer.propose(sequences, [2, 2, 1, 0])
    assert {sequence.request_id: proposal.tokens for sequence, proposal in proposals.items()} == {0: [1, 2], 2: [7]}
    for sequence in [*sequences, Sequence(4, [])]:
        proposer.release(sequence)
    assert not proposer._matchers
