import time
import tracemalloc
from random import Random

import msgspec
import pytest
from msgspec.structs import replace

from server.engine import request_state, sampling_ops
from server.engine.runners import causal
from server.engine.spec_decode.proposer import DraftProposal
from server.ipc.engine_messages import EngineGenerateRequest
from tests.engine.driver import Driver, make_request, make_tokens, open_model, write_suppressed_tokens
from tests.models.tiny import EOS, write_tiny_model

SEEDED = {"seed": 7, "temperature": 0.9, "top_k": 40, "top_p": 0.95, "repeat_penalty": 1.1}


def summarize_result(result):
    return result.new_tokens, result.logprobs, result.finish_reason


@pytest.mark.parametrize("seed", range(4))
def test_seeded_outputs_are_bit_identical_under_batching_preemption_and_drafts(tiny_model, seed):
    random, requests, alone = Random(seed), [], []
    for n in range(10):
        prompt = make_tokens(random.randrange(2), 100)[: random.randrange(100)] + make_tokens(
            10 + n, random.randrange(1, 20)
        )
        requests.append(
            make_request(n, prompt, random.randrange(1, 90), random.choice((SEEDED, {})), top_logprob_count=2)
        )
        with Driver(tiny_model) as driver:
            alone.append(summarize_result(*driver.run(requests[-1])))
    with Driver(
        tiny_model, kv_cache_tokens=(256, 2048)[seed % 2], max_sequences=(3, 16)[seed // 2], drafts=True
    ) as driver:
        for steps_between in (0, 4):
            assert list(map(summarize_result, driver.run(*requests, steps_between=steps_between))) == alone


def test_the_real_model_gives_the_same_seeded_output_alone_cached_and_batched(real_model):
    assert "do not depend on the batch" in real_model.kernel_note
    request = make_request(0, make_tokens(1, 24), 8, SEEDED, top_logprob_count=1)
    with Driver(real_model, drafts=True) as driver:
        (alone,), (cached,) = driver.run(request), driver.run(request)
        others = [make_request(n, make_tokens(n, 3 * n), 6) for n in (2, 3, 4)]
        *_, batched = driver.run(*others, replace(request, cache_salt="other"), steps_between=1)
    assert (alone.cached_token_count, cached.cached_token_count, batched.cached_token_count) == (0, 23, 0)
    assert summarize_result(alone) == summarize_result(cached) == summarize_result(batched)


@pytest.mark.parametrize("sampling", [{}, SEEDED | {"top_k": 2, "temperature": 0.3, "repeat_penalty": 0.3}])
def test_speculative_decoding_saves_steps_and_changes_no_output(tiny_model, sampling):
    # A repeat_penalty under 1 makes the output repeat.
    request = make_request(0, make_tokens(1, 10), 150, {"repeat_penalty": 0.7} | sampling, top_logprob_count=1)
    with Driver(tiny_model) as baseline, Driver(tiny_model, drafts=True) as speculative:
        assert summarize_result(*baseline.run(request)) == summarize_result(*speculative.run(request))
        stats = speculative.runner.stats
    assert 0 < stats.accepted_draft_count < stats.draft_token_count
    assert len(baseline.batches) - len(speculative.batches) == stats.accepted_draft_count


def test_a_seeded_output_is_the_same_while_the_thread_count_changes(tiny_model):
    request = make_request(0, make_tokens(1, 90), 30, SEEDED, top_logprob_count=2)
    with Driver(tiny_model) as fixed, Driver(tiny_model, thread_count=3) as changing:
        result = changing.submit(request)
        while changing.runner.has_requests:
            changing.context.set_thread_count(1 + len(changing.batches) % 3)
            changing.step()
        assert summarize_result(result) == summarize_result(*fixed.run(request))


def test_a_request_resumes_from_its_output_tokens(tiny_model):
    request = make_request(0, make_tokens(1, 10), 40, SEEDED | {"frequency_penalty": 0.5})
    with Driver(tiny_model) as driver:
        (complete,) = driver.run(request)
    for sent_count in (1, 39, 40):
        with Driver(tiny_model) as driver:
            (resumed,) = driver.run(replace(request, output_tokens=complete.new_tokens[:sent_count]))
        assert (resumed.new_tokens, resumed.finish_reason) == (complete.new_tokens[sent_count:], "length")


def test_finish_reasons_and_output_lengths(tiny_model):
    favor_eos = {"logit_bias": {EOS: 100}}
    with Driver(tiny_model, kv_cache_tokens=100) as driver:
        results = driver.run(
            make_request(0, make_tokens(1, 5), 9, favor_eos | {"ignore_eos": False}),
            make_request(1, make_tokens(1, 5), 9, favor_eos),
            make_request(2, make_tokens(1, 5), 0),
            make_request(3, make_tokens(2, 90), 500),
            make_request(4, make_tokens(3, 100), 500),
        )
    ends = [(result.finish_reason, len(result.new_tokens), result.prefilled_token_count) for result in results]
    assert ends == [("stop", 0, 5), ("length", 9, 5), ("length", 0, 5), ("length", 10, 90), ("length", 0, 100)]


def test_no_position_exceeds_the_trained_context_length_even_in_a_draft(tmp_path):
    with (
        open_model(write_tiny_model(tmp_path / "short.gguf", context_length=64)) as short,
        Driver(short, drafts=True) as driver,
    ):
        (result,) = driver.run(make_request(0, [5] * 10, 500, {"logit_bias": {5: 100}}))
    assert (result.new_tokens, result.finish_reason) == ([5] * 54, "length") and len(driver.batches) < 54
    assert max(chunk.start + len(chunk.tokens) for batch in driver.batches for chunk in batch) == 63


def test_a_request_with_no_possible_token_fails_alone(tiny_model):
    with Driver(tiny_model) as driver:
        bad, good = driver.run(
            make_request(0, [5], 3, {"logit_bias": dict.fromkeys(range(384), -1e400)}), make_request(1, [5], 3)
        )
    assert (bad.finish_reason, good.finish_reason) == ("error", "length") and "probability of zero" in bad.error


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (make_request(0, [], 1), "1 to 100 tokens"),
        (make_request(0, [5] * 101, 1), "1 to 100 tokens"),
        (make_request(0, [384], 1), "0 to 383"),
        (make_request(0, [5], 2, output_tokens=[-1]), "0 to 383"),
        (make_request(0, [5], 1, {"logit_bias": {384: 1}}), "0 to 383"),
    ],
)
def test_requests_that_would_crash_llama_cpp_are_rejected(tiny_model, bad, message):
    with Driver(tiny_model, kv_cache_tokens=100) as driver:
        with pytest.raises(ValueError, match=message):
            driver.submit(bad)
        assert not driver.runner.has_requests


def test_cancelling_frees_a_running_or_waiting_request_at_once(tiny_model):
    with Driver(tiny_model, max_sequences=1) as driver:
        running, waiting = (
            driver.submit(make_request(0, make_tokens(1, 20), 99)),
            driver.submit(make_request(1, make_tokens(2, 20), 99)),
        )
        driver.step()
        for request_id in (1, 0, 0, 99):
            driver.runner.cancel(request_id)
        stats = driver.runner.stats
        assert not driver.runner.has_requests and (stats.kv_used, stats.kv_cached) == (0, 20)
        driver.run(make_request(2, make_tokens(3, 5), 5))
    assert (len(running.new_tokens), running.finish_reason, waiting.new_tokens, waiting.finish_reason) == (
        1,
        None,
        [],
        None,
    )


@pytest.mark.parametrize("length", [1, 2, 33, 200])
def test_prompt_logprobs_equal_the_logprobs_from_generating_that_prompt(tiny_model, length):
    with Driver(tiny_model, kv_cache_tokens=256) as driver:
        (generated,) = driver.run(make_request(0, [5], length - 1, SEEDED, top_logprob_count=3))
        scoring = make_request(1, [5, *generated.new_tokens], 0, top_logprob_count=3, prompt_logprobs=True)
        _, *scored = driver.run(make_request(2, make_tokens(1, 10), 60), scoring, replace(scoring, id=3))
    assert [result.prompt_logprobs for result in scored] == [generated.logprobs] * 2


@pytest.mark.parametrize(("throughput", "size"), [(50, 16), (500, 40), (2000, 160)])
def test_the_mixed_prefill_budget_follows_the_throughput(tiny_model, monkeypatch, throughput, size):
    with Driver(tiny_model, kv_cache_tokens=2048, max_batch_tokens=256) as driver:
        clock = type(
            "Clock", (), {"perf_counter": lambda: driver.computed_token_count / throughput, "monotonic": time.monotonic}
        )
        monkeypatch.setattr(causal, "time", clock)
        driver.runner.prefill_budget.set_throughput(1.0)  # replaces the measurement on the real clock
        driver.run(make_request(0, [5], 130), make_request(1, make_tokens(1, 1900), 1), steps_between=1)
    chunk_lengths = [len(batch[1].tokens) for batch in driver.batches if len(batch) == 2]
    assert chunk_lengths[-2] == pytest.approx(size, abs=1)


@pytest.mark.parametrize(("throughput", "sizes"), [(100, [1, 16]), (250, [64]), (1000, [128]), (2500, [192])])
def test_ggml_attention_gets_whole_query_blocks_in_a_batch_without_decodes(tiny_path, monkeypatch, throughput, sizes):
    requests = make_request(0, [5], 130), make_request(1, make_tokens(1, 1900), 3)
    with open_model(tiny_path) as ggml_model, Driver(ggml_model, kv_cache_tokens=2048, max_batch_tokens=256) as driver:
        clock = type(
            "Clock", (), {"perf_counter": lambda: driver.computed_token_count / throughput, "monotonic": time.monotonic}
        )
        monkeypatch.setattr(causal, "time", clock)
        driver.runner.prefill_budget.set_throughput(throughput + 1.0)  # replaces the measurement on the real clock
        results = driver.run(*requests, steps_between=1)
    prefill_batches = [batch for batch in driver.batches if batch[-1].seq_id != driver.batches[0][0].seq_id]
    assert [len(chunk.tokens) for chunk in prefill_batches[1]] == sizes  # the first takes the partial block
    assert [len(result.new_tokens) for result in results] == [130, 3] and driver.computed_token_count == 130 + 1902


def test_a_step_of_several_batches_samples_each_sequence_from_its_own_rows_in_one_call(tiny_path, monkeypatch):
    requests = [
        make_request(n, make_tokens(n, length), 1, top_logprob_count=0) for n, length in enumerate((64, 5, 128))
    ]
    row_counts, sample_batch = [], sampling_ops.sample_batch
    with open_model(tiny_path) as model, Driver(model, max_batch_tokens=256) as driver:
        expected = [driver.run(replace(request, cache_salt="alone"))[0] for request in requests]
        driver.batches.clear()
        driver.runner.prefill_budget.set_throughput(1000)
        monkeypatch.setattr(sampling_ops, "sample_batch", lambda *a: row_counts.append(len(a[0])) or sample_batch(*a))
        results = driver.run(*requests)
    assert (len(driver.batches), row_counts) == (3, [3])
    for result, alone in zip(results, expected, strict=True):
        assert result.new_tokens == alone.new_tokens
        assert result.logprobs[0].value == pytest.approx(alone.logprobs[0].value, abs=0.1)


def test_a_proposer_gets_all_decodes_at_once_is_timed_with_the_step_and_is_released(tiny_model, monkeypatch):
    requests = [make_request(n, make_tokens(n, 5), 30, SEEDED) for n in range(3)]
    with Driver(tiny_model) as driver:
        expected = [result.new_tokens for result in driver.run(*requests)]
    calls, released_ids, step_seconds = [], [], []

    class OracleProposer:
        def propose(self, sequences, max_lengths):
            calls.append(max_lengths)
            drafts = [expected[each.request_id][len(each.tokens) - 5 :] for each in sequences]
            proposals = [DraftProposal(draft[:n], [1.0] * n) for draft, n in zip(drafts, max_lengths, strict=True)]
            return dict(zip(sequences, proposals, strict=True))

        def release(self, sequence):
            released_ids.append(sequence.request_id)

    with Driver(tiny_model, max_sequences=64, drafts=True, proposer=OracleProposer()) as driver:
        monkeypatch.setattr(causal, "time", type("Clock", (), {"perf_counter": lambda: len(calls)}))
        driver.runner.speculation_policy.record_step = lambda _batch_size, _count, seconds: step_seconds.append(seconds)
        results = [driver.submit(request) for request in requests]
        driver.step()
        driver.step()
        driver.runner.cancel(1)
        driver.run()
    assert calls == [[], [16, 16, 16], [11, 11]] and step_seconds == [1, 1] and released_ids == [1, 0, 2]
    assert [result.new_tokens for result in results] == [expected[0], expected[1][:18], expected[2]]


def test_one_compiled_call_samples_all_rows_of_a_step(tiny_model, monkeypatch):
    row_counts, sample_batch = [], sampling_ops.sample_batch
    with Driver(tiny_model, drafts=True) as driver:
        monkeypatch.setattr(sampling_ops, "sample_batch", lambda *a: row_counts.append(len(a[0])) or sample_batch(*a))
        driver.run(*(make_request(n, make_tokens(n, 5), 30, SEEDED | {"logit_bias": {5: 100}}) for n in range(4)))
    assert len(row_counts) == len(driver.batches) and max(row_counts) > 4


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize("resumed_count", [0, 4])
def test_end_tokens_are_masked_until_min_tokens(tiny_model, drafts, resumed_count):
    sampling = {"logit_bias": {EOS: 100, 5: 50}, "ignore_eos": False, "min_tokens": 9}
    with Driver(tiny_model, drafts=drafts) as driver:
        (result,) = driver.run(make_request(0, [5] * 20, 50, sampling, output_tokens=[5] * resumed_count))
        assert (driver.runner.stats.accepted_draft_count > 0) == drafts
    assert (result.new_tokens, result.finish_reason) == ([5] * (9 - resumed_count), "stop")


@pytest.mark.parametrize(("pattern", "length"), [("a+", 6), ("a{1,3}", 3)])
def test_min_tokens_holds_for_as_long_as_a_grammar_can_continue(tiny_model, pattern, length):
    sampling = {"logit_bias": {EOS: 100}, "min_tokens": 6}
    with Driver(tiny_model) as driver:
        (result,) = driver.run(make_request(0, [5], 50, sampling, grammar=f"start: /{pattern}/"))
    assert (len(result.new_tokens), result.finish_reason) == (length, "stop")


def test_suppressed_tokens_are_never_generated(tmp_path):
    with write_suppressed_tokens([7, 300]):
        path = write_tiny_model(tmp_path / "suppressing.gguf")
    bias = {"logit_bias": {7: 100, 300: 100, 8: 50}}
    with open_model(path) as model, Driver(model, drafts=True) as driver:
        *results, forced = driver.run(
            make_request(0, [7] * 9, 4, bias),
            make_request(1, [300] * 9, 4, bias | {"temperature": 1}),
            make_request(2, [7], 4, bias, grammar="start: (<[7]> | <[8]>)+"),
            make_request(3, [7], 4, grammar="start: <[7]> <[8]>"),
        )
    assert [result.new_tokens for result in results] == [[8] * 4] * 3
    assert (forced.new_tokens, forced.finish_reason) == ([], "error")


def test_choices_share_one_logit_bias_and_hold_no_vocabulary_sized_array(tmp_path):
    size = 50_000
    message = msgspec.msgpack.encode(make_request(0, [5], 9, {"logit_bias": dict.fromkeys(range(size), -1) | {9: 100}}))
    with (
        open_model(write_tiny_model(tmp_path / "wide.gguf", vocabulary_size=size)) as model,
        Driver(model, max_sequences=32) as driver,
    ):
        driver.run(make_request(999, [5], 1))
        tracemalloc.start()
        try:
            results = [
                driver.submit(replace(msgspec.msgpack.decode(message, type=EngineGenerateRequest), id=n))
                for n in range(128)
            ]
            for _ in range(3):
                driver.step()
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert results[0].new_tokens == [9] * 3 and peak_bytes < 5 * len(message)


def test_waiting_for_kv_cells_counts_as_queue_time(tiny_model, monkeypatch):
    with Driver(tiny_model, kv_cache_tokens=256) as driver:
        monkeypatch.setattr(request_state, "time", type("Clock", (), {"monotonic": lambda: len(driver.batches)}))
        running, blocked = driver.run(make_request(0, make_tokens(1, 60), 10), make_request(1, make_tokens(2, 200), 5))
    first_step = next(
        n for n, batch in enumerate(driver.batches) if any(p.tokens[:9] == make_tokens(2, 9) for p in batch)
    )
    assert running.queue_seconds == 0 and blocked.queue_seconds == first_step > 0


def test_no_request_waits_for_the_sampler_to_compile(tiny_model):
    compiled = [sampling_ops.sample_batch, sampling_ops.select_top_k, sampling_ops.compute_log_sum_exp]
    with Driver(tiny_model) as driver:
        before = [len(each.signatures) for each in compiled]
        sampling = [{"seed": 2**64 - 1, "temperature": 1}, SEEDED, {"top_k": 2**31 - 1, "temperature": 2, "min_p": 1}]
        driver.run(
            *(
                make_request(n, [5], 2, each, top_logprob_count=n, grammar="start: /[a-z]+/")
                for n, each in enumerate(sampling)
            )
        )
    assert [len(each.signatures) for each in compiled] == before
