"""Invalid input gets a 400 that names the field, the problem and the limit, and does not affect other requests."""

import pytest

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
USER_MESSAGES = [{"role": "user", "content": "Hi"}]
FILE_MESSAGES = [{"role": "user", "content": [{"type": "file", "file": {"file_id": "a"}}]}]
VALID_BODIES = {
    "/generate": {"prompt": "Hi"},
    CHAT: {"messages": USER_MESSAGES},
    COMPLETIONS: {"prompt": "Hi"},
    "/v1/embeddings": {"input": "Hi"},
    "/tokenize": {"text": "Hi"},
    "/detokenize": {"ids": [1]},
}
SAMPLING_CASES = [
    ({"temperature": -1}, "temperature", [">= 0", "got -1"]),
    ({"temperature": "warm"}, "temperature", ["float", '"warm"']),
    ({"temperature": "nan"}, "temperature", ["nan"]),
    ({"top_p": 1.5}, "top_p", ["<= 1", "got 1.5"]),
    ({"max_tokens": -2}, "max_tokens", [">= -1"]),
    ({"max_tokens": 2.5}, "max_tokens", ["int", "2.5"]),
    ({"logprobs": 21}, "logprobs", ["<= 20"]),
    ({"logit_bias": {"-1": 1}}, "logit_bias", ["-1", "49151"]),
    ({"logit_bias": {"9999999": 1}}, "logit_bias", ["9999999", "49151"]),
    ({"logit_bias": {"cat": 1}}, "logit_bias", ["key", "int"]),
    ({"logit_bias": {"5": 101}}, "logit_bias", ["<= 100"]),
    ({"stop": ["a", 1]}, "stop[1]", ["str"]),
    ({"stop": "a" * 1001}, "stop", ["1000"]),
    ({"chat_template": "{{ 1 }}"}, "chat_template", []),
    ({"json_schema": {"type": "string", "pattern": "(?<=a)b"}}, "json_schema", []),
    ({"json_schema": {"type": "string", "pattern": "("}}, "json_schema", []),
]
CASES = [(path, *case) for path in ("/generate", CHAT, COMPLETIONS) for case in SAMPLING_CASES] + [
    *[(path, {"prompt": empty}, "prompt", []) for path in ("/generate", COMPLETIONS) for empty in ("", [], None)],
    *[(path, {"prompt": [""]}, "prompt[0]", []) for path in ("/generate", COMPLETIONS)],
    *[(path, {"prompt": [1, -1]}, "prompt[1]", [">= 0"]) for path in ("/generate", COMPLETIONS)],
    *[(path, {"prompt": [9999999]}, "prompt", ["9999999", "49151"]) for path in ("/generate", COMPLETIONS)],
    ("/generate", {"max_token": 5}, "max_token", ["not a field"]),
    (
        "/generate",
        {"a - at `$.b": 5},
        "a - at `$.b",
        ["not a field"],
    ),  # imitates the syntax of msgspec's error messages
    ("/generate", {"messages": USER_MESSAGES}, "messages", ["`prompt`"]),
    ("/generate", {"raw": True, "system": "Be kind."}, "system", ["raw"]),
    (CHAT, {"messages": []}, "messages", ["length >= 1"]),
    *[(path, {"messages": USER_MESSAGES * 16_385}, "messages", ["length <= 16384"]) for path in (CHAT, "/generate")],
    (CHAT, {"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role", ["'user'", '"robot"']),
    (CHAT, {"messages": [{"role": "user", "contents": "a"}]}, "messages[0]", ["needs content"]),
    (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role", ["required"]),
    (CHAT, {"messages": FILE_MESSAGES}, "messages[0].content[0].type", ["'text'", '"file"']),
    (CHAT, {"logit_bias": [[5, True]]}, "logit_bias", ["false"]),
    (CHAT, {"n": 129}, "n", ["<= 128"]),
    (CHAT, {"top_logprobs": 2}, "top_logprobs", ["`logprobs`"]),
    (CHAT, {"tool_choice": "required"}, "tool_choice", ["no tools"]),
    (CHAT, {"tool_choice": "any"}, "tool_choice", ["'required'"]),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema", ["required"]),
    (CHAT, {"continue_final_message": True}, "continue_final_message", ["assistant"]),
    (CHAT, {"modalities": ["audio"]}, "modalities", ["not supported"]),
    (CHAT, {"functions": [{"name": "f"}]}, "functions", ["`tools`"]),
    (COMPLETIONS, {"suffix": "end"}, "suffix", ["not supported"]),
    (COMPLETIONS, {"best_of": 2}, "best_of", ["not supported"]),
    (COMPLETIONS, {"prompt": ["a", 1]}, "prompt", ["mixes"]),
    (COMPLETIONS, {"prompt": ["a"] * 17, "n": 128}, "n", ["2176", "2048"]),
    ("/v1/embeddings", {}, "model", ["--embedding-model"]),
    ("/tokenize", {"text": None}, "text", ["`messages`"]),
    ("/tokenize", {"content": "Hi"}, "content", ["not a field"]),
    ("/detokenize", {"ids": [9999999]}, "ids", ["49151"]),
]


def get_error(response):
    assert response.status == 400, response.body
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"} and error["type"] == "invalid_request_error"
    return error


@pytest.mark.parametrize(("path", "fields", "param", "message_fragments"), CASES, ids=lambda value: str(value)[:40])
def test_an_invalid_field_is_rejected_by_name_before_the_stream_starts(server, path, fields, param, message_fragments):
    stream_fields = {"stream": True} if path in ("/generate", CHAT, COMPLETIONS) else {}
    error = get_error(server.post(path, VALID_BODIES[path] | stream_fields | fields))
    assert error["param"] == param
    assert all(fragment in error["message"] for fragment in message_fragments), error["message"]


@pytest.mark.parametrize("path", VALID_BODIES)
def test_a_body_that_is_not_a_json_object_is_rejected(server, path):
    for body in (
        b"",
        b"[]",
        b"null",
        b"prompt=Hi",
        b'{"prompt": "\\ud800',
        b'{"a": "\xff"}',
        b"[" * 5000 + b"]" * 5000,
    ):
        assert get_error(server.post(path, body))["code"] == "invalid_json"


@pytest.mark.parametrize("path", ["/generate", CHAT, COMPLETIONS])
def test_a_prompt_above_the_context_length_is_rejected_with_both_lengths(server, path):
    messages = [{"role": "user", "content": " a" * 8192}]
    prompt = {"prompt": " a" * 8192} if path == COMPLETIONS else {"messages": messages}
    token_count = 8192 if path == COMPLETIONS else server.post("/tokenize", prompt).json()["count"]
    error = get_error(server.post(path, prompt | {"stream": True}))
    assert error["code"] == "context_length_exceeded"
    assert str(token_count) in error["message"] and "4095" in error["message"]


def test_pathological_input_does_not_affect_a_running_stream(server):
    stream = server.stream("/generate", {"prompt": "Tell a story.", "max_tokens": 60, "ignore_eos": True})
    next(stream)
    nested_schema = b'{"type":"array","items":' * 900 + b"{}" + b"}" * 900
    for body in (
        {"prompt": [9999999]},
        {"prompt": "a", "logit_bias": {"-1": 1}},
        {"prompt": "a", "json_schema": {"$ref": "#"}},
        b'{"prompt": "a", "json_schema": %b}' % nested_schema,
        *({"prompt": character * 100_000} for character in "a1界🦜"),
    ):
        response = server.post("/generate", body)
        assert response.status == 400, (str(body)[:80], response.body)
    assert list(stream)[-1]["usage"]["completion_tokens"] == 60
    assert server.get_load()["restarts"] == 0
