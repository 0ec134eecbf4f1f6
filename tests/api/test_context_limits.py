"""Requests that fill or exceed a KV cache of 256 tokens."""

from tests.api.small_server import FIRST_KEY


def test_four_requests_that_exceed_the_kv_cache_all_finish(small_server, threads):
    bodies = [{"prompt": f"{n} " * 20, "raw": True, "max_tokens": 50, "ignore_eos": True} for n in range(4)]
    responses = threads.map(lambda body: small_server.post("/generate", body, FIRST_KEY).json(), bodies)
    usages = [response["usage"] for response in responses]
    assert [usage["completion_tokens"] for usage in usages] == [50] * 4
    assert sum(usage["prompt_tokens"] + 50 for usage in usages) > 256


def test_a_short_request_starts_although_others_fill_the_kv_cache(small_server):
    options = {"raw": True, "ignore_eos": True, "max_tokens": 200}
    streams = [
        small_server.stream("/generate", {"prompt": f" {letter}" * 30, **options}, FIRST_KEY) for letter in "xyz"
    ]
    for stream in streams:
        next(stream)
    assert small_server.post("/generate", {"prompt": " s" * 60, "raw": True, "max_tokens": 1}, FIRST_KEY).status == 200
    assert small_server.get("/info", FIRST_KEY).json()["load"]["running"] == 3
    for stream in streams:
        stream.close()


def test_a_completion_finishes_with_length_at_the_end_of_the_context(small_server):
    response = small_server.post("/generate", {"prompt": " a" * 250, "raw": True, "ignore_eos": True}, FIRST_KEY).json()
    assert (response["finish_reason"], response["usage"]["completion_tokens"]) == ("length", 6)
    assert "truncated" not in response


def test_a_prompt_is_truncated_only_with_truncate_and_the_amount_is_reported(small_server):
    raw_body = {"prompt": " a" * 300, "raw": True, "max_tokens": 6}
    assert small_server.post("/generate", raw_body, FIRST_KEY).json()["error"]["code"] == "context_length_exceeded"
    response = small_server.post("/generate", raw_body | {"truncate": True}, FIRST_KEY).json()
    assert (response["truncated"]["tokens"], response["usage"]["prompt_tokens"]) == (50, 250)
    turns = [{"role": "user", "content": " a" * 300}, {"role": "assistant", "content": "Yes"}]
    chat_body = {"messages": [*turns, {"role": "user", "content": "Hi"}], "truncate": True, "max_tokens": 1}
    assert small_server.post("/v1/chat/completions", chat_body, FIRST_KEY).json()["truncated"]["messages"] == 2
    assert list(small_server.stream("/v1/chat/completions", chat_body, FIRST_KEY))[-1]["truncated"]["messages"] == 2
