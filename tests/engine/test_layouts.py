"""Under prefix reuse, preemption and batching, each architecture must match a single forward pass."""

from random import Random

import numpy as np
import pytest

from tests.engine.driver import Driver, make_request, make_tokens, open_model
from tests.models.loaded import load_llama
from tests.models.tiny import write_tiny_model

RANDOM = {"temperature": 1.5, "seed": 1}
TOLERANCE = 0.1  # the F16 cache rounds differently from one batch to another


@pytest.fixture(scope="module", params=["llama", "qwen3moe", "gemma2", "gemma3", "gemma4", "mamba", "lfm2"])
def path(request, tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("layout") / "model.gguf", request.param)


@pytest.fixture(scope="module", params=["stock", "auto"])
def model(request, path):
    with open_model(path, request.param) as model:
        assert (model.kernel_name == "stock") == (request.param == "stock"), model.kernel_note
        yield model


@pytest.fixture
def assert_matches_reference(path):
    def compare_logprobs(requests, results):
        for each, result in zip(requests, results, strict=True):
            assert (result.finish_reason, len(result.new_tokens)) == ("length", each.max_tokens)
            tokens = each.prompt_tokens + result.new_tokens
            with load_llama(path, logits_all=True, n_ctx=len(tokens)) as reference:
                reference.eval(tokens)
                logits = np.array(reference.scores[: len(tokens) - 1])
            expected = logits[np.arange(len(logits)), tokens[1:]] - np.logaddexp.reduce(logits, axis=1)
            actual = [logprob.value for logprob in result.prompt_logprobs + result.logprobs]
            first = 0 if each.prompt_logprobs else len(each.prompt_tokens) - 1
            np.testing.assert_allclose(actual, expected[first:], atol=TOLERANCE)

    return compare_logprobs


def test_concurrent_requests_with_a_common_prefix(model, assert_matches_reference):
    requests = [
        make_request(
            n,
            make_tokens(1, 70) + make_tokens(10 + n, 1 + 7 * n),
            20,
            RANDOM,
            top_logprob_count=0,
            message_boundaries=[70],
        )
        for n in range(5)
    ]
    requests.append(make_request(5, make_tokens(1, 90), 3, top_logprob_count=0, prompt_logprobs=True))
    with Driver(model, drafts=True) as driver:
        results = driver.run(*requests)
    assert_matches_reference(requests, results)
    assert [result.cached_token_count for result in results] == [0, 70, 70, 70, 70, 0]


def test_later_turns_and_branches_in_a_kv_cache_that_evicts(model, assert_matches_reference):
    with Driver(model, kv_cache_tokens=256, max_sequences=4, drafts=True) as driver:
        conversation = make_tokens(1, 30)
        for turn in range(3):
            requests = [
                make_request(0, conversation + make_tokens(2 + turn, 5), 30, top_logprob_count=0),
                make_request(1, conversation[:20] + make_tokens(20 + turn, 9), 30, RANDOM, top_logprob_count=0),
            ]
            results = driver.run(*requests, steps_between=3)
            assert_matches_reference(requests, results)
            assert results[0].cached_token_count == (len(conversation) - 1 if turn else 0)
            conversation = requests[0].prompt_tokens + results[0].new_tokens


def test_a_prefix_of_two_prompts_is_not_prefilled_a_third_time(model, assert_matches_reference):
    requests = [
        make_request(n, make_tokens(1, 90) + make_tokens(10 + n, 12), 4, top_logprob_count=0, message_boundaries=[90])
        for n in range(4)
    ]
    with Driver(model) as driver:
        results = [driver.run(each)[0] for each in requests]
    assert_matches_reference(requests, results)
    assert min(result.cached_token_count for result in results[2:]) == 90


def test_requests_that_outgrow_the_kv_cache_are_preempted_and_resumed(model, assert_matches_reference):
    requests = [
        make_request(n, make_tokens(1, 20) + make_tokens(10 + n, 5), 130, RANDOM, top_logprob_count=0) for n in range(3)
    ]
    with Driver(model, kv_cache_tokens=256) as driver:
        results = driver.run(*requests)
    assert_matches_reference(requests, results)
    assert driver.computed_token_count > 3 * (25 + 130), "some tokens were recomputed"


def test_random_arrivals_and_cancellations(model, assert_matches_reference):
    random, requests = Random(0), {}
    with Driver(model, kv_cache_tokens=256, max_sequences=random.choice((3, 6)), drafts=True) as driver:
        for request_id in range(12):
            earlier = [
                make_tokens(1, 60),
                *(each.prompt_tokens + driver.results[n].new_tokens for n, each in requests.items()),
            ]
            start = random.choice(earlier)[: random.choice((150, random.randrange(60)))]
            prompt = start + make_tokens(request_id, random.randrange(1, 9))
            requests[request_id] = make_request(
                request_id, prompt, random.choice((1, 20, 90)), random.choice((RANDOM, {})), top_logprob_count=0
            )
            driver.submit(requests[request_id])
            for _ in range(random.choice((0, 2, 30))):
                driver.step()
            if random.random() < 0.2:
                driver.runner.cancel(requests.pop(random.choice(list(requests))).id)
        driver.run()
    assert_matches_reference(requests.values(), [driver.results[request_id] for request_id in requests])
