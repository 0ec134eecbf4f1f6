from tests.soak.run import run_soak


def test_a_short_soak_has_no_failures():
    counts, failures = run_soak(seconds=10, seed=1)
    assert failures == []
    outcomes = ("request_non_streaming", "request_streaming", "rejected", "engine kills", "tokenizer kills")
    assert all(counts[outcome] for outcome in outcomes), counts
