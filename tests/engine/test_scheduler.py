from random import Random

import pytest

from server.engine import scheduler
from server.engine.prefix_cache import BLOCK_TOKENS, count_common_prefix
from server.engine.scheduler import CHECKPOINT_MARGIN
from tests.engine.simulation import Simulation

MEMORY_KINDS = {"attention": {}, "window": {"sliding_window": 8}, "recurrent": {"supports_rollback": False}}


def make_tokens(seed, length):
    """Return `length` token ids. Different seeds give different first tokens."""
    return [seed, *Random(seed).choices(range(256), k=length - 1)]


def test_common_prefix_length_matches_a_plain_loop():
    random = Random(0)
    for _ in range(2000):
        a, b = (random.choices((0, 1), (9, 1), k=random.randrange(20)) for _ in range(2))
        differences = [index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y]
        assert count_common_prefix(a, b) == min([*differences, len(a), len(b)])


@pytest.mark.parametrize("kind", MEMORY_KINDS)
def test_random_traffic_in_a_small_kv_cache_leaks_nothing_and_all_sequences_finish(kind, monkeypatch):
    monkeypatch.setattr(scheduler, "MIN_CHECKPOINT_TOKENS", 4)
    preemption_count = reused_count = 0
    for seed in range(24):
        random = Random(seed)
        kv_cache_tokens, max_sequences = random.choice((40, 200, 200, 300)), random.choice((1, 2, 5, 8, 8))
        options = {"max_logit_rows": 8, "random": random, "query_block": (1, 1, 12)[seed % 3], **MEMORY_KINDS[kind]}
        simulation = Simulation(kv_cache_tokens, max_sequences, random.choice((8, 64)), **options)
        for _ in range(120):
            for _ in range(random.choices((0, 1, 3), (20, 2, 1))[0]):
                start = random.choice(
                    [make_tokens(1, 100), make_tokens(2, 30), *(each.tokens for each in simulation.finished[-2:])]
                )
                start = start[: random.choice((None, random.randrange(100)))]
                prompt = (start + random.choices(range(4), k=random.randrange(20)))[: kv_cache_tokens - 1] or [0]
                simulation.add(
                    prompt,
                    random.choice((1, 10, 120, 200)),
                    random.choice("aaab"),
                    prompt_logprobs=random.random() < 0.15,
                    group_id=random.choice((None, None, 1, 2)),
                )
            if simulation.max_lengths and random.random() < 0.08:
                simulation.cancel(random.choice(list(simulation.max_lengths)))
            simulation.step(random.choice((1, 16)), random.choice((5, 64)))
        simulation.drain()
        for sequence in set(simulation.finished) & set(simulation.logprob_positions):
            assert simulation.logprob_positions[sequence] == list(range(1, simulation.prompt_lengths[sequence]))
        assert simulation.cache.live_cell_count == 0
        while simulation.cache.idle:
            simulation.cache.evict_lru()
        assert simulation.cache.used_cell_count == 0 and not any(simulation.memory.cells)
        preemption_count, reused_count = (
            preemption_count + simulation.preemption_count,
            reused_count + sum(each.cached_token_count for each in simulation.finished),
        )
    assert preemption_count > 10 and reused_count > 200, "the traffic must reach the hard cases"


@pytest.mark.parametrize("kind", ["attention", "recurrent"])
def test_concurrent_sequences_prefill_their_common_prefix_once(kind):
    simulation = Simulation(**MEMORY_KINDS[kind])
    sequences = [
        simulation.add(make_tokens(1, 150) + make_tokens(10 + n, 10), max_tokens=5, boundaries=[150]) for n in range(6)
    ]
    simulation.drain()
    assert [sequence.cached_token_count for sequence in sequences] == [0] + [150] * 5
    assert simulation.computed_counts.total() == simulation.cache.used_cell_count == 150 + 6 * (10 + 4)


@pytest.mark.parametrize("kind", ["attention", "recurrent"])
@pytest.mark.parametrize("length", [2, 12])
def test_the_choices_of_a_short_prompt_prefill_it_once(kind, length):
    simulation = Simulation(**MEMORY_KINDS[kind])
    sequences = [simulation.add(make_tokens(1, length), max_tokens=5) for _ in range(6)]
    simulation.drain()
    assert [sequence.cached_token_count for sequence in sequences] == [0] + [length - 1] * 5
    assert all(
        sequence.tokens == Simulation().run_request(make_tokens(1, length), max_tokens=5).tokens
        for sequence in sequences
    )


def test_followers_continue_when_their_prefix_leader_is_cancelled():
    simulation = Simulation()
    first, *others = (simulation.add([*make_tokens(1, 200), n], boundaries=[200]) for n in range(4))
    simulation.step()
    simulation.cancel(first)
    simulation.drain()
    assert simulation.finished == others and simulation.computed_counts.total() == 200 + 3


def test_sequences_fit_together_because_they_share_cells():
    simulation = Simulation(kv_cache_tokens=700)
    sequences = [simulation.add([*make_tokens(1, 400), n], max_tokens=20) for n in range(6)]
    for _ in range(10):
        simulation.step()
    assert simulation.scheduler.running == sequences


def test_different_cache_salts_share_no_prefix():
    simulation = Simulation()
    together = [simulation.add(make_tokens(1, 100), cache_salt=cache_salt) for cache_salt in "ab"]
    simulation.drain()
    later = [simulation.run_request(make_tokens(1, 100), cache_salt=cache_salt) for cache_salt in "cb"]
    assert [sequence.cached_token_count for sequence in together + later] == [0, 0, 0, 99]


def test_a_recurrent_state_is_reused_only_whole():
    simulation = Simulation(supports_rollback=False)
    first = simulation.run_request(make_tokens(1, 50), max_tokens=10)
    assert simulation.run_request(make_tokens(1, 50)).cached_token_count == 0
    assert simulation.run_request([*first.tokens, 7]).cached_token_count == 59


def test_a_recurrent_checkpoint_serves_the_next_turn_although_the_template_rewrites_the_last():
    simulation, history = Simulation(kv_cache_tokens=4000, supports_rollback=False), make_tokens(1, 300)
    for turn in range(6):
        # The last three tokens stand for an empty reasoning block, which the next turn omits.
        sequence = simulation.run_request([*history, 250, 251, 252], max_tokens=20)
        assert (
            simulation.computed_counts[sequence] <= (100 + CHECKPOINT_MARGIN + BLOCK_TOKENS if turn else 300) + 3 + 20
        )
        history = history + make_tokens(turn, 100)


def test_a_recurrent_checkpoint_serves_a_system_prompt_and_a_repeated_prompt():
    simulation = Simulation(kv_cache_tokens=4000, max_sequences=20, supports_rollback=False)
    prompts = [make_tokens(1, 300) + make_tokens(10 + n, 30) for n in range(12)]
    assert [simulation.run_request(prompt, boundaries=[300]).cached_token_count for prompt in prompts] == [0, 0] + [
        300
    ] * 10
    assert simulation.run_request(prompts[0]).cached_token_count == 320
    assert simulation.run_request(prompts[0], cache_salt="other").cached_token_count == 0


def test_a_prefix_that_left_the_sliding_window_is_not_reused():
    simulation = Simulation(sliding_window=8)
    first = simulation.run_request(make_tokens(1, 50), max_tokens=30)
    assert simulation.run_request(make_tokens(1, 50)).cached_token_count == 0
    assert simulation.run_request([*first.tokens, 7]).cached_token_count == 79


@pytest.mark.parametrize("limit", [{"kv_cache_tokens": 200}, {"max_sequences": 4}])
def test_the_least_recently_used_prefix_is_evicted_first(limit):
    simulation = Simulation(**limit)
    for seed in (1, 2, 3, 4, 1, 5) if "kv_cache_tokens" in limit else (1, 2, 3, 1, 5):
        simulation.run_request(make_tokens(seed, 45))
    kept = [seed for seed in (1, 2, 3, 5) if simulation.cache.match(make_tokens(seed, 45), "", 44)[1] == 44]
    assert kept == [1, 3, 5]


def test_a_small_request_evicts_only_the_end_of_a_long_prefix():
    simulation = Simulation(kv_cache_tokens=1000)
    simulation.run_request(make_tokens(1, 990))
    simulation.run_request(make_tokens(2, 20))
    assert simulation.run_request(make_tokens(1, 990)).cached_token_count == 896


def test_a_preempted_sequence_resumes_from_its_cached_prefix():
    simulation = Simulation(kv_cache_tokens=1000)
    older, newer = (
        simulation.add(make_tokens(1, 450), max_tokens=70),
        simulation.add(make_tokens(2, 450), max_tokens=200),
    )
    simulation.drain()
    assert simulation.preemption_count == 1 and simulation.finished == [older, newer]
    assert simulation.computed_counts[newer] < 650 + 100


def test_small_requests_do_not_starve_a_large_one():
    simulation = Simulation(kv_cache_tokens=300)
    simulation.add(make_tokens(1, 20), max_tokens=30)
    large = simulation.add(make_tokens(2, 280))
    for seed in range(10, 50):
        simulation.add(make_tokens(seed, 5), max_tokens=10)
        simulation.step()
    assert large in simulation.finished


def test_decodes_advance_in_every_step_of_a_chunked_prefill():
    simulation = Simulation()
    decodes = [simulation.add(make_tokens(seed, 5), max_tokens=100) for seed in range(3)]
    simulation.step()
    prefill = simulation.add(make_tokens(9, 160))
    for _ in range(10):
        sizes = {sequence: len(chunk.tokens) for sequence, chunk in simulation.step(mixed_prefill_budget=16).items()}
        assert sizes == dict.fromkeys(decodes, 1) | {prefill: 16}
    assert simulation.finished == [prefill]


def test_a_single_prompt_is_prefilled_in_full_batches():
    simulation = Simulation()
    simulation.run_request(make_tokens(1, 640))
    assert simulation.step_count == 10


def test_short_prompts_pass_a_long_one_but_never_starve_it():
    simulation = Simulation(kv_cache_tokens=5000)
    long = simulation.add(make_tokens(1, 640))
    for seed in range(10, 30):
        short = simulation.add(make_tokens(seed, 30))
        simulation.add(make_tokens(seed + 100, 30))
        simulation.step()
        assert seed > 10 or short in simulation.finished
    assert long in simulation.finished
