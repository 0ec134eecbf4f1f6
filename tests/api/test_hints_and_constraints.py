"""Hints have no effect, and constraints are honoured or rejected by name."""

import json
import re

import pytest

from server.api.openai.chat_completions import ChatRequest
from tests import servers
from tests.archive import get_llama_cpp_source
from tests.servers import MODEL

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
USER = {"role": "user", "content": "Hi"}
BODIES = {"/generate": {"prompt": "Hi"}, CHAT: {"messages": [USER]}, COMPLETIONS: {"prompt": "Hi"}}
SCHEMA = {"const": [1, 2]}
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
LONG_STRING = {"type": "object", "properties": {"a": {"type": "string", "minLength": 200}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": LONG_STRING}}]
COMPLEX_STRING = {"type": "string", "pattern": r"^(\w+\s?){1,200}$", "minLength": 100}
CONSTRAINTS = [
    ({"grammar": 'root ::= "yes" | "no"'}, "yes|no"),
    ({"guided_grammar": 'root ::= "x" [0-9]{2}'}, r"x\d\d"),
    ({"ebnf": 'root ::= "(" root ")" | "a"', "logit_bias": [[81, 100]]}, "a"),
    ({"guided_json": SCHEMA}, r"\[1, 2\]"),
    ({"guided_json": json.dumps(SCHEMA), "json_schema": SCHEMA, "grammar": ""}, r"\[1, 2\]"),
    ({"guided_regex": r"\d/\d"}, r"\d/\d"),
    ({"regex": "^[xy]z$"}, "[xy]z"),
    ({"guided_choice": ['a"b', "c|d"]}, r'a"b|c\|d'),
    ({"structured_outputs": {"choice": ["left", "right"], "disable_any_whitespace": False}}, "left|right"),
    ({"structured_outputs": {"json": SCHEMA}}, r"\[1, 2\]"),
]


def post_greedy(server, path, **fields):
    response = server.post(path, BODIES[path] | {"temperature": 0} | fields)
    assert response.status == 200, response.body
    return response.json()


def get_text(body):
    choice = body.get("choices", [body])[0]
    return (choice.get("message") or choice.get("delta") or {}).get("content") or choice.get("text", "")


def get_error(server, path, **fields):
    response = server.post(path, BODIES[path] | {"stream": True, "max_tokens": 4} | fields)
    assert response.status == 400, response.body
    return response.json()["error"]


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(("fields", "pattern"), CONSTRAINTS, ids=lambda value: str(value)[:30])
def test_a_constraint_is_honoured(server, path, fields, pattern):
    fields = fields | {"max_tokens": 10}
    assert re.fullmatch(pattern, get_text(post_greedy(server, path, **fields)))
    assert re.fullmatch(pattern, "".join(map(get_text, server.stream(path, BODIES[path] | fields))))


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("key", ["schema", "value"])
def test_a_schema_beside_json_object_is_honoured(server, path, key):
    response_format = {"type": "json_object", key: SCHEMA}
    assert get_text(post_greedy(server, path, response_format=response_format, max_tokens=9)) == "[1, 2]"


@pytest.mark.parametrize("path", BODIES)
def test_aliases_are_honoured(server, path):
    assert post_greedy(server, path, n_predict=2, ignore_eos=True)["usage"]["completion_tokens"] == 2
    plain, penalized, aliased = (
        get_text(post_greedy(server, path, max_tokens=4, **fields))
        for fields in ({}, {"repeat_penalty": 0.1}, {"repetition_penalty": 0.1})
    )
    assert plain != penalized == aliased


@pytest.mark.parametrize("path", BODIES)
def test_min_tokens_delays_the_end_token(server, path):
    (end_token,) = server.post("/tokenize", {"text": "<|im_end|>"}).json()["ids"]
    body = post_greedy(server, path, min_tokens=3, max_tokens=9, logit_bias={end_token: 100})
    assert body["usage"]["completion_tokens"] == 3


def test_max_completion_tokens_limits_a_text_completion(server):
    assert post_greedy(server, COMPLETIONS, max_completion_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2


def test_logit_bias_is_accepted_as_pairs(server):
    token = post_greedy(server, "/generate", max_tokens=1, logprobs=True)["logprobs"][0]["id"]
    banned = post_greedy(server, "/generate", max_tokens=1, logprobs=True, logit_bias=[[token, False]])
    neutral = post_greedy(server, "/generate", max_tokens=1, logprobs=True, logit_bias=[[token, 0], [81, 1]])
    assert banned["logprobs"][0]["id"] != token == neutral["logprobs"][0]["id"]
    assert get_text(post_greedy(server, CHAT, max_tokens=2, logit_bias=[[81, 100]])) == "aa"


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("fields", "params"),
    [
        ({"grammar": 'root ::= "a"', "json_schema": SCHEMA}, ["json_schema", "grammar"]),
        ({"structured_outputs": {"regex": "a", "json_object": True}}, ["structured_outputs.regex", "json_object"]),
        ({"n_predict": 3}, ["n_predict", "max_tokens"]),
        ({"repetition_penalty": 1.1, "repeat_penalty": 1.2}, ["repetition_penalty", "repeat_penalty"]),
        ({"min_tokens": 5}, ["min_tokens", "max_tokens"]),
        ({"min_tokens": 2, "guided_regex": "a"}, ["min_tokens", "guided_regex"]),
        ({"grammar": "root ::= missing"}, ["grammar"]),
        ({"guided_regex": "("}, ["guided_regex"]),
        ({"guided_json": "{"}, ["guided_json"]),
        ({"guided_json": COMPLEX_STRING}, ["guided_json"]),
        ({"json_schema": {"type": "object", "properties": {"a": COMPLEX_STRING}}}, ["json_schema"]),
        ({"structured_outputs": {"whitespace_pattern": " "}}, ["structured_outputs.whitespace_pattern"]),
        ({"mirostat": 2}, ["mirostat"]),
        ({"stop_token_ids": [5]}, ["stop_token_ids"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_rejection_names_every_field_involved(server, path, fields, params):
    error = get_error(server, path, **fields)
    assert error["param"] == params[0] and all(param in error["message"] for param in params[1:])


def test_chat_fields_that_conflict_with_a_grammar_are_rejected(server):
    assert get_error(server, CHAT, regex="a", tools=TOOLS, tool_choice="required")["param"] == "regex"
    assert get_error(server, CHAT, regex="a", response_format={"type": "json_object"})["param"] == "response_format"


def test_every_field_of_llama_server_is_classified():
    hints = {"backend_sampling", "cache_prompt", "include_usage", "n_cache_reuse", "n_discard", "n_keep"}
    hints |= {"return_progress", "sse_ping_interval", "timings_per_token", "verbose"}
    # These tune a feature whose own switch is rejected, or speculation, which does not change the output.
    tuning = re.compile(r"(adaptive|dry|dynatemp|mirostat|xtc|reasoning_budget)_|speculative\.")
    internal = {
        "chat_format",
        "chat_parser",
        "generation_prompt",
        "grammar_type",
        "parse_tool_calls",
        "reasoning_in_content",
    }
    speech = {"cfg_scale", "flow_steps", "loudness", "speed"}  # for its text-to-speech route
    source = (get_llama_cpp_source() / "tools" / "server" / "server-schema.cpp").read_text()
    names = set(re.findall(r'(?:field_\w+(?:<\w+>)?|add_alias)\("([\w.]+)"', source))
    classified = {*ChatRequest.__struct_fields__, *ChatRequest.UNSUPPORTED_FIELDS, *hints, *internal, *speech}
    assert len(names) > 40 and {name for name in names - classified if not tuning.match(name)} == set()


def test_hints_and_neutral_values_have_no_effect(server):
    hints = {"store": True, "verbosity": "low", "reasoning_effort": "high", "metadata": {"a": "b"}}
    hints |= {"web_search_options": {}, "tools": [{"type": "web_search_preview"}], "prompt_cache_key": "a"}
    hints |= {"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "stop_token_ids": [], "bad_words": None}
    hints["messages"] = [USER | {"content": [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]}]
    plain, hinted = post_greedy(server, CHAT, max_tokens=3), post_greedy(server, CHAT, max_tokens=3, **hints)
    assert (plain["choices"], plain["usage"]["total_tokens"]) == (hinted["choices"], hinted["usage"]["total_tokens"])
    assert get_error(server, CHAT, tools=[TOOLS[0] | {"type": "functoin"}])["param"] == "tools[0]"


def build_call(arguments):
    return {"role": "assistant", "tool_calls": [CALL | {"function": {"name": "f", "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("message", "equivalent"),
    [
        ({"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}, {"content": "No."}),
        ({"role": "assistant", "content": None, "refusal": "No."}, {"content": "No.", "refusal": None}),
        ({"role": "tool", "content": None, "tool_call_id": "a"}, {"content": ""}),
        ({"role": "assistant", "content": "cut \ud83d"}, {"content": "cut \ufffd"}),
        (build_call('{"a": "cut \\ud83d"}'), build_call({"a": "cut \ufffd"})),
    ],
)
def test_a_history_that_clients_send_back_is_accepted(server, message, equivalent):
    histories = [[USER, turn, USER] for turn in (message, message | equivalent)]
    actual, expected = (server.post("/tokenize", {"messages": history}).json()["ids"] for history in histories)
    assert actual == expected
    for path in (CHAT, "/generate"):
        assert server.post(path, {"messages": histories[0], "max_tokens": 0}).status == 200


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "f"}}])
@pytest.mark.parametrize(("fields", "expected"), [({}, "length"), ({"stop": '"a": "'}, "stop")])
def test_a_truncated_call_is_not_reported_as_tool_calls(server, tool_choice, fields, expected):
    fields = fields | {"tools": TOOLS, "tool_choice": tool_choice, "max_tokens": 28}
    (choice,) = post_greedy(server, CHAT, **fields)["choices"]
    assert choice["message"]["tool_calls"] and choice["finish_reason"] == expected
    assert list(server.stream(CHAT, BODIES[CHAT] | fields))[-1]["choices"][0]["finish_reason"] == expected


def test_token_ids_for_a_hosted_openai_model_are_rejected(server):
    assert get_error(server, COMPLETIONS, model="gpt-3.5-turbo-instruct", prompt=[[9906]])["param"] == "prompt"
    assert get_error(server, CHAT, model="gpt-4o", logit_bias={"9906": 5})["param"] == "logit_bias"
    for model in (MODEL, "my-alias", "gpt-oss-20b", None):
        assert post_greedy(server, COMPLETIONS, model=model, prompt=[9906], max_tokens=0)["usage"]["prompt_tokens"] == 1
    assert post_greedy(server, CHAT, model="gpt-4o", max_tokens=0)["model"] == MODEL


def test_embeddings_reject_foreign_token_ids_and_unsupported_fields():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    with servers.start_server("--kernels", "stock", model=name) as embedding_server:
        body = {"model": "text-embedding-3-small", "input": [[9906, 1917]]}
        error = embedding_server.post("/v1/embeddings", body).json()["error"]
        assert error["param"] == "input" and "check_embedding_ctx_length=False" in error["message"]
        for fields in ({"model": name}, {"model": "all-MiniLM-L6-v2"}, {"model": None}, {"input": "cut \ud83d"}):
            assert embedding_server.post("/v1/embeddings", body | fields).status == 200
        error = embedding_server.post("/v1/embeddings", {"input": "a", "embd_normalize": -1}).json()["error"]
        assert (error["param"], error["code"]) == ("embd_normalize", "unsupported_parameter")
