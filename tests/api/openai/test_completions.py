"""/v1/completions on the real model."""

import json
from pathlib import Path

import pytest

from tests.servers import MODEL

REFERENCES = json.loads((Path(__file__).parents[2] / "models" / "references.json").read_text())
COMPLETION_BODY = {"model": "any", "prompt": "Once upon a time", "temperature": 0}
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client marks /v1/completions as deprecated


def test_batched_and_token_id_prompts(server, client):
    texts = ["One, two, three,", "Monday, Tuesday,"]
    ids = [server.post("/tokenize", {"text": text}).json()["ids"] for text in texts]
    for prompts in (texts, ids):
        response = client.completions.create(**COMPLETION_BODY | {"prompt": prompts}, max_tokens=1, n=2, echo=True)
        assert [choice.text for choice in response.choices] == [texts[0] + " four"] * 2 + [texts[1] + " Wednesday"] * 2
        assert response.usage.prompt_tokens == sum(map(len, ids))


def test_a_schema_applies_to_every_prompt_of_a_batch(server):
    body = COMPLETION_BODY | {"prompt": ["One,", "Two,", "Three,"], "json_schema": {"const": [1, 2]}}
    assert [choice["text"] for choice in server.post("/v1/completions", body).json()["choices"]] == ["[1, 2]"] * 3


def test_echoed_logprobs_match_transformers_with_and_without_a_cache_hit(client):
    text, expected = REFERENCES["text"], REFERENCES[MODEL]["logprobs"]
    for max_tokens in (0, 2):
        choice = client.completions.create(
            **COMPLETION_BODY | {"prompt": text}, max_tokens=max_tokens, echo=True, logprobs=1
        )
        logprobs, echoed = choice.choices[0].logprobs, choice.choices[0].text
        assert echoed.startswith(text) and "".join(logprobs.tokens) == echoed
        assert len(logprobs.token_logprobs) == len(logprobs.top_logprobs) == 1 + len(expected) + max_tokens
        assert logprobs.token_logprobs[0] is None is logprobs.top_logprobs[0]
        assert all(
            echoed.startswith(token, offset)
            for token, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True)
        )
        errors = [
            abs(actual - reference) for actual, reference in zip(logprobs.token_logprobs[1:], expected, strict=False)
        ]
        assert sum(errors) / len(errors) < 0.1 and max(errors) < 0.5  # Q8_0 against float32


def test_streamed_completions_concatenate_to_the_unstreamed_text(client):
    body = COMPLETION_BODY | {"max_tokens": 5, "echo": True, "logprobs": 0}
    unstreamed = client.completions.create(**body).choices[0]
    parts = [chunk.choices[0] for chunk in client.completions.create(**body, stream=True)]
    assert "".join(part.text for part in parts) == unstreamed.text and parts[-1].finish_reason == "length"
    assert [offset for part in parts for offset in part.logprobs.text_offset] == unstreamed.logprobs.text_offset


def test_a_scored_prompt_is_followed_by_one_entry_even_when_the_model_stops_at_once(server):
    (end_token,) = server.post("/tokenize", {"text": "<|im_end|>"}).json()["ids"]
    body = COMPLETION_BODY | {"max_tokens": 1, "echo": True, "logprobs": 1, "logit_bias": {end_token: 100}}
    (choice,) = server.post("/v1/completions", body).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == (COMPLETION_BODY["prompt"], "stop")
    assert choice["logprobs"]["tokens"] == ["Once", " upon", " a", " time", "<|im_end|>"]
    assert choice["logprobs"]["token_logprobs"][-1] < -5  # logprobs are computed before logit_bias
    parts = [event["choices"][0]["logprobs"] for event in server.stream("/v1/completions", body)]
    assert [token for part in parts for token in part["tokens"]] == choice["logprobs"]["tokens"]
