"""What agents rely on beside the protocols themselves: a reasoning budget, custom tools, infill and route aliases."""

import json

import pytest
from gguf import TokenType

from tests.api.canned_server import CONTEXT_LENGTH, format_tool_call, start_canned_server
from tests.models.tiny import write_tiny_model

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Hi"}]
FUNCTION_TOOL = {"type": "function", "function": {"name": "get_time"}}
GRAMMAR = {"type": "grammar", "grammar": {"syntax": "lark", "definition": 'start: "PATCH"'}}
CUSTOM_TOOL = {"type": "custom", "custom": {"name": "apply_patch", "description": "Edits", "format": GRAMMAR}}


@pytest.mark.parametrize("budget_field", [{"reasoning_budget_tokens": 4}, {"reasoning": {"max_tokens": 4}}])
def test_a_reasoning_budget_closes_the_reasoning_and_the_model_answers(canned, budget_field):
    server, engine = canned
    engine.enqueue("<think> one two three four five six seven")
    engine.enqueue("The answer.")
    message = server.post(CHAT, {"messages": MESSAGES, **budget_field}).json()["choices"][0]["message"]
    assert message["content"] == "The answer."
    assert message["reasoning_content"].startswith("one") and "five" not in message["reasoning_content"]


def test_a_real_engine_continues_after_the_reasoning_budget(server):
    body = {"messages": [*MESSAGES, {"role": "assistant", "content": "<think>First"}], "reasoning_budget_tokens": 5}
    body |= {"max_tokens": 20, "ignore_eos": True, "seed": 1}
    first, second = (server.post("/generate", body).json() for _ in range(2))
    assert first["text"] and first["usage"]["completion_tokens"] == 20 and first["usage"]["reasoning_tokens"] < 12
    assert first["text"] == second["text"] or not server.get("/info").json()["kernel"]["batch_invariant"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tool_takes_free_text(canned, stream):
    server, engine = canned
    patch = '*** Update "a.py"\n+print(1)\n'
    engine.enqueue(format_tool_call("apply_patch", {"input": patch}))
    body = {"messages": MESSAGES, "tools": [FUNCTION_TOOL, CUSTOM_TOOL]}
    if stream:
        deltas = [event["choices"][0]["delta"] for event in server.stream(CHAT, body)]
        (call,) = (call for delta in deltas for call in delta.get("tool_calls", ()))
    else:
        (call,) = server.post(CHAT, body).json()["choices"][0]["message"]["tool_calls"]
    assert (call["type"], call["custom"]) == ("custom", {"name": "apply_patch", "input": patch})
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Applied"}
    history = [*MESSAGES, {"role": "assistant", "tool_calls": [call]}, result]
    prompt = server.post("/apply-template", body | {"messages": history}).json()["prompt"]
    assert prompt.startswith(engine.get_request()["prompt"]) and json.dumps(patch) in prompt and "PATCH" in prompt


def test_custom_and_function_calls_are_streamed_in_order(canned):
    names = ["apply_patch", "get_time", "apply_patch", "apply_patch"]
    canned[1].enqueue("".join(format_tool_call(name, {"input": str(index)}) for index, name in enumerate(names)))
    events = canned[0].stream(CHAT, {"messages": MESSAGES, "tools": [FUNCTION_TOOL, CUSTOM_TOOL]})
    calls = [call for event in events for call in event["choices"][0]["delta"].get("tool_calls", ()) if "id" in call]
    assert [(call["index"], call[call["type"]]["name"]) for call in calls] == list(enumerate(names))
    assert [call["custom"]["input"] for call in calls if call["type"] == "custom"] == ["0", "2", "3"]


def test_arguments_sent_as_an_object_keep_large_integers(canned):
    server, engine = canned
    arguments = {"id": 2**70 + 1}
    for _ in range(2):
        engine.enqueue(f'<tool_call>{{"name": "get_time", "arguments": {json.dumps(arguments, indent=1)}}}</tool_call>')
    tools = [{"name": "get_time", "input_schema": {"type": "object"}}]
    message = server.post("/v1/messages", {"messages": MESSAGES, "tools": tools, "max_tokens": 100}).json()
    assert message["content"][0]["input"] == arguments
    model = server.get("/api/tags").json()["models"][0]["model"]
    lines = server.post("/api/chat", {"model": model, "messages": MESSAGES, "tools": [FUNCTION_TOOL]}).body.splitlines()
    calls = [call for line in lines for call in json.loads(line)["message"].get("tool_calls", ())]
    assert [call["function"]["arguments"] for call in calls] == [arguments]


def test_allowed_tools_limits_the_calls_but_not_the_prompt(server):
    other_tool = {"type": "function", "function": {"name": "get_date"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [other_tool]}}
    body = {"messages": MESSAGES, "tools": [FUNCTION_TOOL, other_tool]}
    prompts = [server.post("/apply-template", body | choice).json() for choice in ({}, {"tool_choice": allowed})]
    assert prompts[0] == prompts[1]
    calls = server.post(CHAT, body | {"tool_choice": allowed}).json()["choices"][0]["message"]["tool_calls"]
    assert {call["function"]["name"] for call in calls} == {"get_date"}


@pytest.mark.parametrize(("strict", "status"), [(False, 200), (True, 400), (None, 400)])
def test_only_a_schema_that_is_not_strict_is_relaxed(server, strict, status):
    schema = {"type": "string", "pattern": "^(?!-)[a-z]+$"}
    response_format = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
    body = {"messages": MESSAGES, "response_format": response_format, "max_tokens": 2}
    assert server.post(CHAT, body).status == status


def test_the_openai_routes_answer_without_v1_and_give_the_context_length(canned):
    server, engine = canned
    assert [card["max_model_len"] for card in server.get("/models").json()["data"]] == [CONTEXT_LENGTH]
    for path, body in ("/chat/completions", {"messages": MESSAGES}), ("/completions", {"prompt": "Hi"}):
        engine.enqueue("Hello")
        assert b"Hello" in server.post(path, body).body


def test_a_model_without_infill_tokens_rejects_a_suffix(canned):
    bodies = {"/v1/completions": {"prompt": "a", "suffix": "b"}, "/infill": {"input_prefix": "a", "input_suffix": "b"}}
    for path, body in bodies.items():
        assert canned[0].post(path, body).json()["error"]["code"] == "unsupported_parameter"


def test_every_infill_route_builds_the_same_prompt(tmp_path):
    path = tmp_path / "coder.gguf"
    write_tiny_model(
        path, added_tokens={f"<|fim_{part}|>": TokenType.CONTROL for part in ("prefix", "suffix", "middle")}
    )
    bodies = {
        "/v1/completions": {"prompt": "def add(", "suffix": "):"},
        "/api/generate": {"prompt": "def add(", "suffix": "):"},
        "/infill": {"input_prefix": "def ", "prompt": "add(", "input_suffix": "):", "n_indent": 4},
    }
    with start_canned_server(model=path) as (server, engine):
        for route, body in bodies.items():
            engine.enqueue("x")
            assert b'x"' in server.post(route, body).body
            assert engine.get_request()["prompt"] == "<s><|fim_prefix|> def add(<|fim_suffix|>):<|fim_middle|>"
