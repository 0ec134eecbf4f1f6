"""/transform on the real model."""

import codecs
import json
import math

import pytest

from tests import servers
from tests.samples.examples import CONVERSATIONS, PAIR, TEXTS
from tests.samples.workers import REFERENCE, convert_to_samples

CHATS = [{"messages": messages} for messages in CONVERSATIONS[:2]]


def post_transform(server, sample_type, records, **fields):
    return server.post("/transform", {"type": sample_type, "records": records, **fields})


def score_records(server, sample_type, *records, **fields):
    return post_transform(server, sample_type, records, score=True, **fields).json()["samples"]


def assert_score_matches(sample, expected, key_prefix=""):
    """The tolerance covers Q8_0, which changes a summed logprob by a few percent with ggml's kernels too."""
    logprob, count = sample[f"{key_prefix}logprob"], sample[f"{key_prefix}scored_tokens"]
    assert logprob == pytest.approx(expected, rel=0.05, abs=0.3)
    assert sample[f"{key_prefix}perplexity"] == pytest.approx(math.exp(-logprob / count))


def test_the_route_returns_the_same_samples_as_the_worker(server):
    assert post_transform(server, "conversation", CHATS, max_seq_len=None).json() == {
        "samples": convert_to_samples("conversation", *CHATS)
    }
    body = {"type": "classification", "records": [{"a": "x y z", "b": 1}], "text_keys": "a", "label_key": "b"}
    windows_body = codecs.BOM_UTF8 + json.dumps({**body, "max_seq_len": 2.0}, indent=1).replace("\n", "\r\n").encode()
    assert server.post("/transform", windows_body).json()["samples"][0]["labels"] == [-100, 1]
    assert score_records(server, "plaintext") == []


def test_scores_match_transformers_within_the_quantization_error(server):
    expected = REFERENCE["scores"]
    for sample, logprob in zip(score_records(server, "conversation", *CHATS), expected["conversation"], strict=True):
        assert sample["scored_tokens"] == sum(label >= 0 for label in sample["labels"])
        assert_score_matches(sample, logprob)
    assert_score_matches(score_records(server, "plaintext", {"text": TEXTS[0]})[0], expected["plaintext"])
    (pair,) = score_records(server, "dpo", PAIR)
    assert_score_matches(pair, expected["chosen"], "chosen_")
    assert_score_matches(pair, expected["rejected"], "rejected_")


def test_sequences_above_the_concurrency_limit_go_through_the_queue(server):
    def count_admitted_requests():
        lines = server.get("/metrics").body.decode().splitlines()
        return next(float(line.split()[1]) for line in lines if "queue_wait" in line and "_count" in line)

    before, samples = count_admitted_requests(), score_records(server, "plaintext", {"text": " a" * 80}, max_seq_len=2)
    assert count_admitted_requests() - before == len(samples) == 41
    assert (samples[-1]["scored_tokens"], samples[-1]["perplexity"]) == (0, None)  # the last sample is one EOS token
    assert server.get_load()["running"] == server.get_load()["waiting"] == 0


def test_a_client_disconnect_cancels_running_and_queued_sequences(server):
    body = {"type": "plaintext", "records": [{"text": " a" * 50}] * 2000, "score": True}
    connection = server.send("POST", "/transform", body)
    servers.wait_until(lambda: server.get_load()["running"])
    connection.close()
    servers.wait_until(lambda: "route=/transform client=127.0.0.1 outcome=cancelled" in server.read_log())
    assert server.get_load()["running"] == server.get_load()["waiting"] == 0


def test_skip_bad_lists_what_it_skipped(server):
    response = post_transform(server, "plaintext", [7, {"text": "a"}], skip_bad=True).json()
    assert [sample["record"] for sample in response["samples"]] == [1]
    assert response["skipped"] == [{"record": 0, "error": "A record must be a JSON object, not 7."}]


@pytest.mark.parametrize(
    ("sample_type", "records", "fields", "param", "message_fragment"),
    [
        ("plaintext", [{"text": "a"}, {}], {}, "records[1]", "needs `text`"),
        ("plaintext", json.loads("[" * 300 + "]" * 300), {}, "records", "nested too deeply"),
        ("chat", [], {}, "type", "Choose from: plaintext, conversation"),
        ("plaintext", [], {"max_seq_len": 0}, "max_seq_len", ">= 1"),
        ("plaintext", [], {"types_file": "a.py"}, "types_file", "not a field"),
        ("classification", [], {"score": True}, "score", "cannot be scored"),
        ("multimodal", [], {"score": True}, "score", "requires image input"),
        ("plaintext", [{"text": " a" * 5000}], {"score": True, "max_seq_len": 9999}, "records[0]", "holds 4096"),
        ("plaintext", [{"text": " a" * 5000}], {"score": True, "max_seq_len": 2}, "records", "limit is 2048"),
    ],
)
def test_a_rejection_names_its_cause(server, sample_type, records, fields, param, message_fragment):
    response = post_transform(server, sample_type, records, **fields)
    assert (response.status, response.json()["error"]["param"]) == (400, param)
    assert message_fragment in response.json()["error"]["message"]
