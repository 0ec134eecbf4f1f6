"""Stop strings and the default max_tokens, on a scripted engine."""

import pytest


@pytest.mark.parametrize(
    ("stop", "text", "token_count"),
    [
        ("ne two thr", "o", 3),  # starts inside one token and spans three
        (" two", "one", 2),  # the token after it arrives in the same engine step, and is not counted
        (" four five", "one two three four", 4),  # the output ends with a prefix of the stop string
        (["four", "wo", ""], "one t", 2),
    ],
)
def test_no_part_of_a_stop_string_is_sent_and_buffered_text_is_flushed(scripted, stop, text, token_count):
    server, scripts = scripted
    request = scripts.write_script("one two three four") | {"stop": stop}
    unstreamed, (*text_events, last) = server.post("/generate", request).json(), server.stream("/generate", request)
    assert unstreamed["text"] == "".join(event["text"] for event in text_events) == text
    for final in (unstreamed, last):
        assert (final["finish_reason"], final["usage"]["completion_tokens"]) == ("stop", token_count)


def test_logprobs_exclude_the_stop_string(scripted):
    server, scripts = scripted
    request = scripts.write_script("one two three four five") | {"stop": [" two two", " three four"], "logprobs": True}
    assert [entry["token"] for entry in server.post("/generate", request).json()["logprobs"]] == ["one", " two"]


def test_a_stop_string_cancels_the_engine_request(scripted):
    server, scripts = scripted
    assert server.post("/generate", scripts.write_script(wait=5) | {"stop": "two"}).json()["text"] == "one "
    assert server.get_load()["running"] == 0


@pytest.mark.parametrize(
    ("path", "token_count", "reason"), [("/generate", 200, "length"), ("/v1/chat/completions", 250, "stop")]
)
def test_the_default_max_tokens_of_each_route(scripted, path, token_count, reason):
    server, scripts = scripted
    completion = server.post(path, scripts.write_script(" a" * 250)).json()
    assert completion["usage"]["completion_tokens"] == token_count
    assert completion.get("choices", [completion])[0]["finish_reason"] == reason
