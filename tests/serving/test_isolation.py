"""Isolation between requests on a real model: prefix cache side channels, preemption and head-of-line blocking."""

import secrets

from tests.servers import start_server, wait_until


def count_cached_tokens(server, content, **fields):
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **fields}
    return server.post("/v1/chat/completions", body).json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_cached_tokens_do_not_confirm_a_guess_at_a_pin(server):
    salt = {"cache_salt": secrets.token_hex()}
    prefix = "The note that I keep in my wallet says that the PIN is "
    count_cached_tokens(server, f"{prefix}4821.", **salt)
    assert len({count_cached_tokens(server, f"{prefix}{digit}000.", **salt) for digit in range(10)}) == 1


def test_a_cache_salt_separates_users_of_one_key(server):
    content, first, second = "Tell me about the tides.", secrets.token_hex(), secrets.token_hex()
    cached_counts = [count_cached_tokens(server, content, cache_salt=salt) for salt in (first, second, first)]
    assert cached_counts[0] == cached_counts[1] == 0 < cached_counts[2]


def test_the_choices_of_an_echoed_prompt_share_its_logprobs(server):
    body = {"prompt": ["One two three", "Red and blue"], "echo": True, "logprobs": 2, "max_tokens": 2, "temperature": 0}
    single_choices = server.post("/v1/completions", body).json()["choices"]
    multiple_choices = server.post("/v1/completions", body | {"n": 3}).json()["choices"]
    assert [(choice["text"], choice["logprobs"]["tokens"]) for choice in multiple_choices] == [
        (choice["text"], choice["logprobs"]["tokens"]) for choice in single_choices for _ in range(3)
    ]
    assert (
        multiple_choices[0]["logprobs"]["token_logprobs"][:3] == multiple_choices[2]["logprobs"]["token_logprobs"][:3]
    )
    streamed = [[] for _ in multiple_choices]
    for event in server.stream("/v1/completions", body | {"n": 3}):
        streamed[event["choices"][0]["index"]] += event["choices"][0]["logprobs"]["tokens"]
    assert streamed == [choice["logprobs"]["tokens"] for choice in multiple_choices]


def test_preempted_choices_give_the_same_text(server, threads):
    body = {"prompt": "Once upon a time", "n": 32, "max_tokens": 24, "ignore_eos": True, "seed": 5}
    expected = [choice["text"] for choice in server.post("/v1/completions", body).json()["choices"]]
    before = server.get_load()["generated_tokens"]
    response_future = threads.submit(server.post, "/v1/completions", body)
    wait_until(lambda: server.get_load()["generated_tokens"] > before + 32)
    assert server.post("/generate", {"prompt": "Hi", "raw": True, "max_tokens": 1}).status == 200
    assert server.get_load()["running"] >= 31
    texts = [choice["text"] for choice in response_future.result().json()["choices"]]
    assert texts == expected or not server.get("/info").json()["kernel"]["batch_invariant"]


def test_a_short_prompt_is_scheduled_before_one_that_waits_for_kv_cells(server):
    options = {"raw": True, "ignore_eos": True, "cache_salt": secrets.token_hex()}
    running = server.stream("/generate", {"prompt": " a" * 300, "max_tokens": 3000, **options})
    next(running)
    blocked = server.stream("/generate", {"prompt": " b" * 3800, "max_tokens": 1, "progress": True, **options})
    assert next(blocked)["progress"]["read"] == 0
    assert server.post("/generate", {"prompt": " c" * 5, "max_tokens": 40, **options}).status == 200
    assert server.get_load()["running"] == 2
    blocked.close()
    running.close()


def test_waiting_for_kv_cells_counts_in_queue_ms():
    options = {"raw": True, "ignore_eos": True}
    with start_server("--tokens", 256, "--kernels", "stock") as server:
        running = server.stream("/generate", {"prompt": " a" * 150, "max_tokens": 100, **options})
        next(running)
        timings = server.post("/generate", {"prompt": " b" * 150, "max_tokens": 33, **options}).json()["timings"]
        running.close()
    assert timings["queue_ms"] > timings["first_token_ms"] / 10  # it waited for about 100 steps, and its prefill took 3
