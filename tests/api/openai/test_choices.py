"""Requests with several choices: their seeds, their shared prefill and their encoding."""

import asyncio

import numpy as np
import orjson
import pytest

from server.api.openai.envelope import encode_cooperatively
from server.engine.sampler import Sampler
from server.ipc.engine_messages import SamplingParams
from server.serving.preprocessing import derive_seeds

QUESTION = {"role": "user", "content": "What is the capital of France?"}
CHAT_BODY = {"model": "any", "messages": [QUESTION], "temperature": 0, "stop": "Paris is"}


def test_three_choices_differ_and_the_prompt_counts_once(client):
    body = CHAT_BODY | {"temperature": 2, "seed": 1, "max_tokens": 10, "extra_body": {"ignore_eos": True}}
    one, three = client.chat.completions.create(**body), client.chat.completions.create(**body, n=3)
    assert [choice.index for choice in three.choices] == [0, 1, 2]
    assert len({choice.message.content for choice in three.choices}) == 3
    assert (three.usage.prompt_tokens, three.usage.completion_tokens) == (one.usage.prompt_tokens, 30)
    choices = [chunk.choices[0] for chunk in client.chat.completions.create(**body, n=3, stream=True)]
    assert sorted(choice.index for choice in choices if choice.finish_reason) == [0, 1, 2]


def test_choices_share_no_random_numbers():
    uniform_logits, seeds = np.zeros(1 << 16, np.float32), derive_seeds(1, 4)
    samplers = [Sampler(SamplingParams(seed, temperature=1), frozenset(), 0) for seed in seeds]
    tokens = {sampler.sample(uniform_logits, [0] * position) for sampler in samplers for position in range(8)}
    assert len(tokens) == 4 * 8


@pytest.mark.parametrize(("seed", "distinct_count"), [(None, 3), (5, 1)])
def test_equal_prompts_in_a_batch_get_equal_choices_only_with_a_seed(server, seed, distinct_count):
    high_entropy_fields = {"temperature": 5, "top_k": 0, "top_p": 1, "max_tokens": 4, "ignore_eos": True, "seed": seed}
    choices = server.post("/v1/completions", high_entropy_fields | {"prompt": ["Once"] * 3}).json()["choices"]
    assert len({choice["text"] for choice in choices}) == distinct_count


def test_three_choices_share_one_prefill(server):
    body = {"prompt": "Three readers share this page. " * 10, "n": 3, "max_tokens": 999, "ignore_eos": True}
    length = server.post("/tokenize", {"text": body["prompt"]}).json()["count"]
    before = server.get_load()["generated_tokens"]
    stream, started_indexes = server.stream("/v1/completions", body), set()
    while len(started_indexes) < 3:
        started_indexes.add(next(stream)["choices"][0]["index"])
    load = server.get_load()
    stream.close()
    assert length <= load["kv_used"] < 2 * length + load["generated_tokens"] - before


def test_encoding_yields_to_the_event_loop_between_choices():
    order = []

    def generate_choices():
        for index in range(3):
            order.append(index)
            asyncio.get_running_loop().call_soon(order.append, "other")
            yield {"index": index}

    encoded_choices = asyncio.run(encode_cooperatively(generate_choices()))
    assert orjson.dumps(encoded_choices) == b'[{"index":0},{"index":1},{"index":2}]'
    assert order == [0, "other", 1, "other", 2, "other"]


def test_only_the_first_choice_scores_an_echoed_prompt(canned):
    server, engine = canned
    for _ in range(3):
        engine.enqueue(" four")
    assert server.post("/v1/completions", {"prompt": "One two", "echo": True, "logprobs": 0, "n": 3}).status == 200
    assert [engine.get_request(index)["prompt_logprobs"] for index in (-3, -2, -1)] == [True, False, False]
