"""Tests of the diffusion sampler on synthetic logits."""

import random

import numpy as np
import pytest

from server.engine.runners import diffusion_canvas
from server.engine.runners.diffusion_canvas import DiffusionState, compute_entropies, select_rows_to_unmask
from server.ipc.engine_messages import MASKED_TOKEN, DenoisingParams, EngineGenerateRequest, SamplingParams

END, MASK, VOCABULARY_SIZE = 10, 11, 12
ONE_AT_A_TIME = {"entropy_bound": 0, "confidence_threshold": 0}


def make_state(length, sampling=None, canvas=None, output_tokens=(), **params):
    request = EngineGenerateRequest(
        1, [0], length, sampling or SamplingParams(seed=1), output_tokens=list(output_tokens), canvas=canvas
    )
    return DiffusionState(request, DenoisingParams(**params), 1000, MASK, frozenset([END]), frozenset())


def run_to_completion(state, logits):
    outputs = []
    while state.candidates:
        outputs.append(state.unmask_tokens(logits[state.candidates]))
    return outputs


def make_peaked_logits(tokens, heights):
    logits = np.zeros((len(tokens), VOCABULARY_SIZE), np.float32)
    logits[range(len(tokens)), tokens] = heights
    return logits


def get_unmasking_order(outputs):
    masks = np.array([output.canvas.tokens for output in outputs]) == MASKED_TOKEN
    return masks.sum(0).argsort(kind="stable").tolist()


def test_entropy_equals_its_definition():
    logits = np.random.default_rng(0).normal(0, 3, (5, diffusion_canvas.ENTROPY_CHUNK_SIZE // 2)).astype(np.float32)
    probabilities = np.exp(logits.astype(float) / 0.7)
    probabilities /= probabilities.sum(1, keepdims=True)
    assert compute_entropies(logits, 0.7) == pytest.approx(-(probabilities * np.log(probabilities)).sum(1), abs=1e-3)


@pytest.mark.parametrize(
    ("min_count", "params", "expected"),
    [
        (1, {}, [3, 1, 0]),
        (1, {"entropy_bound": 0.05}, [3, 1]),
        (1, {"entropy_bound": 0}, [3]),
        (2, {"entropy_bound": 0}, [3, 1]),
        (1, {"entropy_bound": 0, "confidence_threshold": 0.15}, [3, 1, 0, 2]),
        (1, {"entropy_bound": 0, "confidence_threshold": 0.14}, [3]),
    ],
)
def test_the_lowest_entropies_are_unmasked_while_their_sum_is_within_the_bound(min_count, params, expected):
    entropy = np.array([0.05, 0.03, 0.5, 0.01], np.float32)
    assert select_rows_to_unmask(entropy, np.zeros(4, int), min_count, DenoisingParams(**params)).tolist() == expected


@pytest.mark.parametrize(("block", "order"), [(0, [4, 3, 2, 1, 0]), (2, [1, 0, 3, 2, 4]), (1, [0, 1, 2, 3, 4])])
def test_blocks_are_filled_from_left_to_right(block, order):
    outputs = run_to_completion(
        make_state(5, block_length=block, **ONE_AT_A_TIME), make_peaked_logits([1] * 5, [3, 4, 5, 6, 7])
    )
    assert get_unmasking_order(outputs) == order


def test_the_temperature_falls_from_the_first_step_to_the_last(monkeypatch):
    temperatures = []
    monkeypatch.setattr(
        diffusion_canvas, "sample_token", lambda _, temperature, *_arguments: temperatures.append(temperature) or 1
    )
    run_to_completion(make_state(5, max_steps=5), make_peaked_logits([1] * 5, 0))
    assert temperatures == pytest.approx([0.8, 0.7, 0.6, 0.5, 0.4])


def test_a_temperature_of_zero_is_greedy():
    outputs = run_to_completion(make_state(9, t_max=0, t_min=0), make_peaked_logits(list(range(9)), 0.01))
    assert outputs[-1].canvas.tokens == list(range(9))


def test_end_tokens_are_masked_before_min_tokens():
    last = run_to_completion(make_state(9, SamplingParams(min_tokens=4)), make_peaked_logits([END] * 9, 50))[-1]
    assert (last.canvas.end_index, last.finish_reason) == (4, "stop")


def test_nan_logits_fail_the_request():
    assert make_state(2).unmask_tokens(np.full((2, VOCABULARY_SIZE), np.nan, np.float32)).finish_reason == "error"


@pytest.mark.parametrize("seed", range(10))
def test_any_params_finish_within_max_steps_with_no_mask_and_resume_from_any_step(seed):
    rng = random.Random(seed)
    for _ in range(20):
        length, sampling = rng.randint(1, 40), SamplingParams(seed=rng.getrandbits(64), ignore_eos=rng.random() < 0.5)
        params = {
            "max_steps": rng.randint(1, 20),
            "block_length": rng.randint(0, 9),
            "entropy_bound": rng.choice([0, 0.1, 5]),
        }
        logits = np.random.default_rng(rng.getrandbits(32)).normal(0, 2, (length, VOCABULARY_SIZE)).astype(np.float32)
        logits[:, MASK] = 50
        outputs = run_to_completion(make_state(length, sampling, **params), logits)

        last, tokens = outputs[-1], [token for output in outputs for token in output.new_tokens]
        assert len(outputs) == last.canvas.step <= params["max_steps"]
        assert tokens == last.canvas.tokens[: last.canvas.end_index]
        assert not {MASKED_TOKEN, MASK, END} & set(tokens)
        assert [output.finish_reason for output in outputs[:-1]] == [None] * (len(outputs) - 1)
        assert last.finish_reason == ("length" if len(tokens) == length else "stop")
        assert len(tokens) == length or not sampling.ignore_eos

        step_count = rng.randint(1, len(outputs))
        output_tokens = [token for output in outputs[:step_count] for token in output.new_tokens]
        assert (
            run_to_completion(
                make_state(length, sampling, outputs[step_count - 1].canvas, output_tokens, **params), logits
            )
            == outputs[step_count:]
        )
