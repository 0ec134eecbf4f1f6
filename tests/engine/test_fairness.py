"""The scheduler's fairness between requests, and what the prefix cache reveals of other requests."""

from random import Random

import pytest

from server.engine.prefix_cache import BLOCK_TOKENS
from server.engine.scheduler import MAX_PASS_COUNT
from tests.engine.simulation import Simulation
from tests.engine.test_scheduler import MEMORY_KINDS, make_tokens

MAX_START_STEPS = 4


def count_steps_until_decode(simulation, sequence, **budgets):
    first_step = simulation.step_count
    while not sequence.is_decoding:
        assert simulation.step_count < first_step + 2000
        simulation.step(**budgets)
    return simulation.step_count - first_step


def add_random_request(simulation, random, group_id):
    """Add a request with many choices, many prompts or one long prompt. No sequence fills the KV cache."""
    prompt_length = random.choice((10, 40, simulation.memory.kv_cache_tokens // 3))
    shared_prompt, options = random.random() < 0.5, {"prompt_logprobs": random.random() < 0.2, "group_id": group_id}
    for index in range(random.choice((1, 1, 4, 12))):
        prompt = make_tokens(group_id if shared_prompt else 100 + index, prompt_length)
        simulation.add(prompt, max_tokens=random.choice((20, 100)), **options)


@pytest.mark.parametrize("kind", MEMORY_KINDS)
@pytest.mark.parametrize("seed", range(12))
def test_a_short_request_starts_within_a_few_steps_and_nothing_starves(kind, seed):
    random = Random(seed)
    kv_cache_tokens, max_sequences = random.choice((400, 1500)), random.choice((2, 4, 8))
    simulation = Simulation(
        kv_cache_tokens, max_sequences, max_logit_rows=8, query_block=random.choice((1, 16)), **MEMORY_KINDS[kind]
    )
    for group_id in range(1, 4):
        add_random_request(simulation, random, group_id)
        for _ in range(random.randrange(6)):
            simulation.step()
    accepted = set(simulation.max_lengths)
    for index in range(3000):  # short requests never stop coming
        short = simulation.add([255, index % 256, index // 256, *make_tokens(1, 4)], max_tokens=1)
        assert count_steps_until_decode(simulation, short) <= MAX_START_STEPS
        if accepted.isdisjoint(simulation.max_lengths):
            return
    raise AssertionError("the long requests starved")


def test_a_small_prompt_passes_one_that_does_not_fit():
    simulation = Simulation(kv_cache_tokens=2048)
    simulation.add(make_tokens(1, 700), max_tokens=300)
    large = simulation.add(make_tokens(2, 1500))
    for _ in range(12):
        simulation.step()
    assert count_steps_until_decode(simulation, simulation.add(make_tokens(3, 5), max_tokens=100)) == 1
    assert large in simulation.scheduler.waiting


def test_a_prompt_that_does_not_fit_is_passed_a_bounded_number_of_times():
    simulation = Simulation(kv_cache_tokens=2048)
    simulation.add(make_tokens(1, 700), max_tokens=300)
    large = simulation.add(make_tokens(2, 1500))
    while large in simulation.scheduler.waiting:
        simulation.add(make_tokens(10 + simulation.step_count % 200, 5), max_tokens=5)
        simulation.step()
    assert len(simulation.finished) == MAX_PASS_COUNT + 1


def test_a_request_preempts_the_extra_choices_of_one_that_fills_the_kv_cache():
    simulation = Simulation(kv_cache_tokens=1000)
    choices = [simulation.add(make_tokens(1, 10), max_tokens=600, group_id=1) for _ in range(8)]
    for _ in range(110):
        simulation.step()
    assert count_steps_until_decode(simulation, simulation.add(make_tokens(2, 48), max_tokens=100)) <= MAX_START_STEPS
    simulation.drain()
    assert all(choice.tokens == choices[0].tokens for choice in choices)


@pytest.mark.parametrize("kind", MEMORY_KINDS)
@pytest.mark.parametrize("victim_steps", [1, 2, 4, 50], ids=["in prefill", "prefilled", "decoding", "finished"])
def test_cached_tokens_do_not_tell_a_right_guess_from_a_wrong_one(kind, victim_steps):
    prompt, secret_offset = make_tokens(1, 120), 101

    def probe_cache(guess):
        simulation = Simulation(**MEMORY_KINDS[kind])
        simulation.add(prompt, max_tokens=10, boundaries=[70])
        for _ in range(victim_steps):
            simulation.step()
        # The first probe can leave a recurrent checkpoint, which the later ones would find.
        suffixes = ([], [250] * 20, [251] * 20)
        return [
            simulation.run_request([*prompt[:secret_offset], *guess, *suffix]).cached_token_count for suffix in suffixes
        ]

    right, wrong = (
        prompt[secret_offset : secret_offset + 3],
        [(token + 1) % 256 for token in prompt[secret_offset:][:3]],
    )
    assert probe_cache(right) == probe_cache(wrong)


def test_reuse_ends_at_a_message_a_block_or_the_end_of_a_prompt_or_completion():
    prompt = make_tokens(1, 120)
    expected = {69: 2 * BLOCK_TOKENS, 70: 70, 95: 70, 119: 3 * BLOCK_TOKENS, 120: 120, 125: 120, 129: 3 * 43}
    for shared_length, cached in expected.items():
        simulation = Simulation()
        first = simulation.run_request(prompt, max_tokens=10, boundaries=[70])
        assert simulation.run_request([*first.tokens[:shared_length], 250, 250]).cached_token_count == cached
