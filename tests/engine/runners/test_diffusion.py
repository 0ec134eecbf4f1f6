"""Runs DiffusionRunner on the trained test models, in the test process."""

import json
from dataclasses import replace

import numpy as np
import pytest
from gguf import MODEL_ARCH

from server.engine.runners.diffusion import split_at_logit_rows
from server.engine.startup import start_runners
from server.ipc.converter_messages import ConvertRequest
from server.ipc.engine_messages import (
    DenoisingParams,
    EngineConfig,
    EngineGenerateRequest,
    SamplingParams,
    pack_logit_bias,
)
from server.models.convert.architectures import ARCHITECTURES, LLAMA
from server.models.convert.converter import convert_model
from server.models.resolver import resolve_model
from tests.diffusion import task
from tests.engine.driver import write_suppressed_tokens

SLOW = DenoisingParams(entropy_bound=0, confidence_threshold=0)


def load_runner(directory, dtype="q8_0", kernels="auto", max_sequences=4):
    runners = start_runners(
        EngineConfig(
            resolve_model(str(directory), dtype).shards, thread_count=1, max_sequences=max_sequences, kernels=kernels
        )
    )
    return runners.generation_runner


def make_digits_request(request_id, text):
    return EngineGenerateRequest(
        request_id, task.build_prompt(text), 12, SamplingParams(seed=request_id), denoising_params=SLOW
    )


def run_step(runner):
    runner.step()
    return [output.id for output in runner.take_outputs()]


@pytest.mark.parametrize("directory", [task.SHIFTED, task.UNSHIFTED], ids=lambda directory: directory.name)
@pytest.mark.parametrize(("dtype", "kernels", "tolerance"), [("f32", "stock", 0.02), ("q8_0", "auto", 0.5)])
def test_the_logits_of_a_step_match_transformers_alone_and_in_a_batch(directory, dtype, kernels, tolerance):
    reference = json.loads((directory / "reference.json").read_text())
    tokens, context = reference["tokens"], load_runner(directory, dtype, kernels)._context
    for others in ([], split_at_logit_rows(1, [*task.build_prompt("999"), task.MASK], [])):
        context.decode(others + split_at_logit_rows(0, tokens, list(range(len(tokens)))))
        actual = context.get_logits(len(tokens))[:, [*task.encode_digits("0123456789"), task.END]]
        assert np.abs(actual - reference["logits"]).max() < tolerance


def test_a_llada_file_is_recognized_and_generates(tmp_path, monkeypatch):
    """LLaDA differs from the unshifted model only in its name and in how it pairs rows for RoPE."""
    name = "A2DQwen2LMHeadModel"
    monkeypatch.setitem(
        ARCHITECTURES, name, replace(LLAMA, gguf=MODEL_ARCH.LLADA, write_metadata=ARCHITECTURES[name].write_metadata)
    )
    files = [file.name for file in task.UNSHIFTED.iterdir()]
    convert_model(ConvertRequest("llada", str(task.UNSHIFTED), files, "q8_0"), tmp_path / "llada.gguf")
    runner = load_runner(tmp_path / "llada.gguf")
    runner.submit(make_digits_request(1, "31415"))
    while runner.has_requests:
        runner.step()
    assert [token for output in runner.take_outputs() for token in output.new_tokens] == task.encode_digits("51413")


def test_suppressed_tokens_are_never_unmasked(tmp_path):
    seven, eight = task.encode_digits("78")
    files = [file.name for file in task.SHIFTED.iterdir()]
    with write_suppressed_tokens([seven]):
        convert_model(ConvertRequest("suppressing", str(task.SHIFTED), files, "q8_0"), tmp_path / "suppressing.gguf")
    runner = load_runner(tmp_path / "suppressing.gguf", kernels="stock")
    sampling = SamplingParams(logit_bias=pack_logit_bias({seven: 100, eight: 60}))
    runner.submit(EngineGenerateRequest(1, task.build_prompt("777"), 4, sampling, denoising_params=SLOW))
    while runner.has_requests:
        runner.step()
    assert [token for output in runner.take_outputs() for token in output.new_tokens] == [eight] * 4


def test_a_group_gets_a_share_of_each_batch_beside_one_with_many_requests():
    runner = load_runner(task.SHIFTED, kernels="stock", max_sequences=2)
    for request_id in range(33):
        runner.submit(
            EngineGenerateRequest(
                request_id, task.build_prompt("31415"), 12, denoising_params=SLOW, group_id=request_id // 32
            )
        )
    assert [sorted(run_step(runner)) for _ in range(3)] == [[0, 32], [1, 32], [2, 32]]


def test_requests_share_batches_in_round_robin_and_stop_when_cancelled(monkeypatch):
    runner, batches = load_runner(task.SHIFTED, max_sequences=3), []
    decode = runner._context.decode
    monkeypatch.setattr(runner._context, "decode", lambda chunks: batches.append(chunks) or decode(chunks))
    for request_id, text in enumerate(task.sample_held_out(4)):
        runner.submit(make_digits_request(request_id, text))
    assert [run_step(runner), run_step(runner)] == [[0, 1, 2], [3, 0, 1]]
    assert len(batches) == 2
    for request_id in (0, 1, 2):
        runner.cancel(request_id)
    assert run_step(runner) == [3]
    runner.cancel(3)
    assert not runner.has_requests


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"prompt_tokens": []},
        {"prompt_tokens": [1] * 33},
        {"prompt_tokens": [261]},
        {"denoising_params": None},
        {"top_logprob_count": 0},
    ],
)
def test_a_request_that_would_abort_llama_cpp_or_is_unsupported_is_rejected(invalid_fields):
    fields = {
        "id": 1,
        "prompt_tokens": [1],
        "max_tokens": 4,
        "sampling_params": SamplingParams(),
        "denoising_params": SLOW,
    }
    runner = load_runner(task.SHIFTED, kernels="stock")
    with pytest.raises(ValueError, match=r"must|needs"):
        runner.submit(EngineGenerateRequest(**fields | invalid_fields))
    assert not runner.has_requests
