"""Replays the requests that record.py captured from lm-eval and guidellm, and reads the responses as they do."""

import json
from pathlib import Path

import pytest

from tests.servers import MODEL

RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())


def get_recorded_requests(client, method):
    requests = [(request["path"], request["body"]) for request in RECORDED[client] if request["method"] == method]
    assert requests
    return requests


def test_lm_eval_gets_the_scores_that_transformers_gives(server):
    expected, actual_scores = RECORDED["transformers"]["scores"], {}
    for path, body in get_recorded_requests("lm-eval", "POST"):
        for ids, choice in zip(body["prompt"], server.post(path, body).json()["choices"], strict=True):
            text = server.post("/detokenize", {"ids": ids}).json()["text"]
            answer_token_count = server.post("/tokenize", {"text": expected[text][0]}).json()["count"]
            logprobs, top_logprobs = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
            assert len(logprobs) == len(ids) + 1  # lm-eval drops the last, which is the generated token
            assert all(logprob in top.values() for logprob, top in zip(logprobs[1:], top_logprobs[1:], strict=True))
            actual_scores[text] = sum(logprobs[len(ids) - answer_token_count : -1])
    scores = {text: score for text, (_, score) in expected.items()}
    assert actual_scores == pytest.approx(scores, abs=0.5, rel=0.1)  # Q8_0 against float32, summed over an answer


def test_lm_eval_tokenizer_probes_get_404(server):
    assert {server.get(path).status for path, _ in get_recorded_requests("lm-eval", "GET")} == {404}


def test_guidellm_finds_the_model_and_gets_the_requested_lengths(server):
    responses = {path: server.get(path) for path, _ in get_recorded_requests("guidellm", "GET")}
    assert {response.status for response in responses.values()} == {200}
    assert responses["/v1/models"].json()["data"][0]["id"] == MODEL
    for path, body in get_recorded_requests("guidellm", "POST")[:2]:
        *chunks, usage_chunk = server.stream(path, body)
        assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
        assert usage_chunk["usage"]["completion_tokens"] == body["max_completion_tokens"]
