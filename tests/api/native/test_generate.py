"""/generate on the real model."""

import contextlib
import json

import pytest

from server.api.native.generate import GenerateRequest
from tests.api.native.native_requests import generate_completion, tokenize_text
from tests.servers import wait_until

QUESTION = {"prompt": "What is the capital of France?", "temperature": 0, "max_tokens": 12}
STORY = {"prompt": "Once upon a time", "raw": True, "max_tokens": 12}
UNLIMITED = {"max_tokens": -1, "ignore_eos": True}


def test_the_text_is_the_same_as_json_as_events_and_as_plain_text(server):
    unstreamed = generate_completion(server, QUESTION)
    assert "Paris" in unstreamed["text"]
    assert unstreamed.keys() == {"text", "finish_reason", "usage", "timings"}
    assert unstreamed["usage"].keys() == {"prompt_tokens", "completion_tokens", "cached_tokens"}
    timings = unstreamed["timings"]
    assert timings["queue_ms"] <= timings["first_token_ms"] and timings["tokens_per_second"]
    *pieces, last = server.stream("/generate", QUESTION)
    assert "".join(piece["text"] for piece in pieces) == unstreamed["text"]
    assert last.keys() == {"finish_reason", "usage", "timings"}
    for stream in (False, True):
        plain = server.post("/generate", QUESTION | {"stream": stream}, {"Accept": "text/plain"})
        assert (plain.body.decode(), plain.headers["Content-Type"]) == (unstreamed["text"], "text/plain; charset=utf-8")
    assert server.post("/generate", QUESTION, {"Accept": "application/json, text/plain, */*"}).json()["text"]


def test_a_stream_tells_proxies_not_to_buffer(server):
    headers = server.post("/generate", QUESTION | {"stream": True}).headers
    assert (headers["X-Accel-Buffering"], headers["Cache-Control"]) == ("no", "no-cache")
    assert headers["Content-Type"].startswith("text/event-stream") and headers["X-Request-Id"]


def test_a_bom_crlf_nulls_and_a_form_content_type_are_accepted(server):
    expected = generate_completion(server, QUESTION)["text"]
    nulls = dict.fromkeys(GenerateRequest.__struct_fields__) | QUESTION
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION["prompt"]}]}]
    for body in (nulls, QUESTION | {"max_tokens": 12.0}, QUESTION | {"prompt": None, "messages": parts}):
        data = b"\xef\xbb\xbf" + json.dumps(body, indent=1).replace("\n", "\r\n").encode()
        response = server.post("/generate/", data, {"Content-Type": "application/x-www-form-urlencoded"})
        assert response.json()["text"] == expected


def test_a_repeated_prompt_hits_the_prefix_cache(server):
    body = {"prompt": "Name three rivers of South America, and say which is the longest.", "max_tokens": 1}
    first, second = generate_completion(server, body)["usage"], generate_completion(server, body)["usage"]
    assert first["prompt_tokens"] == second["prompt_tokens"]
    assert first["cached_tokens"] < second["cached_tokens"] <= second["prompt_tokens"]


def test_only_equal_seeds_give_equal_completions(server):
    def generate_texts(seeds):
        return {generate_completion(server, STORY | {"temperature": 1.5, "seed": seed})["text"] for seed in seeds}

    generate_completion(
        server, STORY | {"max_tokens": 1}
    )  # ggml's kernels give equal logits only from equal cache states
    assert [len(generate_texts(seeds)) for seeds in ([7, 7], [7, 2**64 - 2], [None, None], [-1, -1])] == [1, 2, 2, 2]


@pytest.mark.parametrize("sampling_filter", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-300}])
def test_each_filter_at_its_narrowest_is_greedy(server, sampling_filter):
    story = STORY | {"max_tokens": 5}
    filtered = generate_completion(server, story | {"temperature": 2} | sampling_filter)
    greedy = generate_completion(server, story | {"temperature": 0})
    assert filtered["text"] == greedy["text"]


@pytest.mark.parametrize("penalty", [{"repeat_penalty": 10}, {"presence_penalty": 2}, {"frequency_penalty": 2}])
def test_each_penalty_changes_a_repetitive_completion(server, penalty):
    body = {"prompt": "New York, United", "raw": True, "temperature": 0, "max_tokens": 2}
    (token_id,) = tokenize_text(server, " States")
    forced = generate_completion(server, body | {"logit_bias": {token_id: 100}, "logprobs": 1})["logprobs"][1]
    logit_gap = forced["top_logprobs"][0]["logprob"] - forced["logprob"]
    body["logit_bias"] = {token_id: logit_gap + 1}  # the repeated token wins by 1, which each penalty exceeds
    assert generate_completion(server, body)["text"] == " States States"
    assert generate_completion(server, body | penalty)["text"] != " States States"


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_max_tokens_is_exact(server, max_tokens):
    response = generate_completion(server, STORY | {"max_tokens": max_tokens, "ignore_eos": True})
    assert (response["usage"]["completion_tokens"], response["finish_reason"]) == (max_tokens, "length")


def test_unlimited_max_tokens_runs_until_the_end_token(server):
    assert generate_completion(server, QUESTION | {"max_tokens": -1})["finish_reason"] == "stop"


@pytest.mark.parametrize("max_tokens", range(1, 13))
def test_multibyte_characters_are_never_split(server, max_tokens):
    body = {"prompt": "🦜𠮷" * 6, "raw": True, "temperature": 0, "max_tokens": max_tokens}
    unstreamed = generate_completion(server, body)["text"]
    assert "".join(event.get("text", "") for event in server.stream("/generate", body)) == unstreamed
    assert "\ufffd" not in unstreamed


def test_a_lone_continuation_byte_is_valid_json_with_its_bytes(server):
    byte = tokenize_text(server, "𠮷")[-1]
    body = STORY | {"logit_bias": {str(byte): 100}, "logprobs": 2, "max_tokens": 3}
    unstreamed = generate_completion(server, body)
    assert set(unstreamed["text"]) == {"\ufffd"}
    assert len(unstreamed["logprobs"]) == 3
    for entry in unstreamed["logprobs"]:
        assert entry["id"] == byte and 0x80 <= entry["bytes"][0] < 0xC0 and len(entry["top_logprobs"]) == 2
    streamed = [entry["id"] for event in server.stream("/generate", body) for entry in event.get("logprobs", [])]
    assert streamed == [byte] * 3
    assert server.post("/v1/completions", body).json()["choices"][0]["logprobs"]["tokens"][0].startswith("bytes:\\x")


def test_a_raw_completion_keeps_its_leading_space_with_a_text_or_token_prompt(server):
    body = {"prompt": "The cat sat on the", "raw": True, "temperature": 0, "max_tokens": 2}
    text = generate_completion(server, body)["text"]
    assert text.startswith(" ")
    assert generate_completion(server, body | {"prompt": tokenize_text(server, body["prompt"])})["text"] == text


def test_a_final_assistant_message_is_continued(server):
    messages = [{"role": "user", "content": "Count to ten."}, {"role": "assistant", "content": "1, 2, 3, 4,"}]
    assert generate_completion(server, {"messages": messages, "temperature": 0, "max_tokens": 2})["text"] == " 5"
    pieces = server.post("/tokenize", {"messages": messages, "continue_final_message": False, "pieces": True})
    assert "".join(pieces.json()["pieces"]).endswith("4,<|im_end|>\n<|im_start|>assistant\n")


def test_a_schema_is_enforced(server):
    schema = {"type": "object", "properties": {"sky": {"enum": ["blue", "grey"]}}, "required": ["sky"]}
    response = generate_completion(server, {"prompt": "Hello", "json_schema": schema | {"additionalProperties": False}})
    assert json.loads(response["text"]) in ({"sky": "blue"}, {"sky": "grey"}) and response["finish_reason"] == "stop"


def test_prefill_progress_is_reported(server):
    events = list(server.stream("/generate", {"prompt": "Progress is slow. " * 40, "max_tokens": 2, "progress": True}))
    progress, usage = [event["progress"] for event in events if "progress" in event], events[-1]["usage"]
    prefilled_counts = [step["read"] for step in progress]
    assert prefilled_counts == sorted(set(prefilled_counts))
    assert (prefilled_counts[0], prefilled_counts[-1]) == (0, usage["prompt_tokens"])
    assert all("progress" in event for event in events[: len(progress)])
    assert (progress[-1]["total"], progress[-1]["cached"]) == (usage["prompt_tokens"], usage["cached_tokens"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["Go", "Read this slowly. " * 700])
def test_a_client_disconnect_cancels_the_request_and_frees_its_kv_cells(server, prompt, stream):
    connection = server.send("POST", "/generate", {"prompt": prompt, "stream": stream, **UNLIMITED})
    wait_until(lambda: server.get_load()["kv_used"])
    connection.close()
    wait_until(lambda: not (load := server.get_load())["running"] and not load["kv_used"])
    assert "outcome=cancelled" in server.read_log().splitlines()[-1]


def test_health_responds_during_a_long_prefill_and_a_large_upload(server):
    """tests/bench/idle.py measures the latency of these calls."""
    prefilling_stream = server.stream("/generate", {"prompt": "Health goes on. " * 900, "progress": True})
    next(prefilling_stream)
    body = json.dumps({"prompt": "a " * 4_000_000}).encode()
    with contextlib.closing(server.send("POST", "/generate", None, {"Content-Length": len(body)})) as upload:
        for start in range(0, len(body), 1 << 20):
            upload.send(body[start : start + (1 << 20)])
            assert server.get("/health").status == 200
        assert json.load(upload.getresponse())["error"]["code"] == "context_length_exceeded"
    prefilling_stream.close()
    wait_until(lambda: not server.get_load()["kv_used"])
