"""/v1/chat/completions on the real model."""

from typing import Literal

import openai
import pydantic
import pytest

from server.api.openai.chat_completions import ChatRequest
from tests import servers
from tests.servers import MODEL
from tests.tokenization.vocabularies import MARKER_VOCABULARIES, get_model_files, get_tokenizer, read_template_source

QUESTION = {"role": "user", "content": "What is the capital of France?"}
CHAT_BODY = {"model": "any", "messages": [QUESTION], "temperature": 0, "stop": "Paris is"}


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    metric: bool


TOOL = openai.pydantic_function_tool(Weather, name="weather")


def test_chat_with_and_without_streaming(client):
    unstreamed = client.chat.completions.create(**CHAT_BODY)
    choice, usage = unstreamed.choices[0], unstreamed.usage
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    assert (unstreamed.object, unstreamed.model) == ("chat.completion", MODEL)
    assert unstreamed.id == f"chatcmpl-{unstreamed._request_id}"
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    *chunks, last = client.chat.completions.create(**CHAT_BODY, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].choices[0].finish_reason == "stop"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    assert not last.choices and last.usage.total_tokens == usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens >= usage.prompt_tokens - 1
    assert all(chunk.choices for chunk in client.chat.completions.create(**CHAT_BODY, stream=True, max_tokens=2))


def test_nulls_parts_and_unknown_fields_change_nothing(server):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    plain = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "Looking.", "tool_calls": [call]},
        {"role": "tool", "content": "Rain", "tool_call_id": "a"},
    ]
    parts = [message | {"content": [{"type": "text", "text": message["content"]}], "name": None} for message in plain]
    parts[0]["role"] = "developer"
    sampling_fields = {"temperature": 0, "max_tokens": 4}
    decorated_body = dict.fromkeys(ChatRequest.__struct_fields__) | {"messages": parts, "user": "u", "novelty": 1}
    first, second = (
        server.post("/v1/chat/completions", body | sampling_fields).json()
        for body in ({"messages": plain}, decorated_body)
    )
    assert (first["choices"], first["usage"]["total_tokens"]) == (second["choices"], second["usage"]["total_tokens"])


@pytest.mark.parametrize("limits", [{"max_completion_tokens": 2}, {"max_completion_tokens": 9, "max_tokens": 2}])
def test_the_lower_token_limit_applies(client, limits):
    response = client.chat.completions.create(**CHAT_BODY, **limits)
    assert (response.usage.completion_tokens, response.choices[0].finish_reason) == (2, "length")


def test_chat_logprobs(client):
    choice = client.chat.completions.create(**CHAT_BODY, max_tokens=4, logprobs=True, top_logprobs=3).choices[0]
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        values = [other.logprob for other in entry.top_logprobs]
        assert len(values) == 3 and values == sorted(values, reverse=True) and values[0] == entry.logprob <= 0


def test_parse_and_json_object(client):
    response = client.chat.completions.parse(**CHAT_BODY, response_format=Weather)
    assert isinstance(response.choices[0].message.parsed, Weather)
    response = client.chat.completions.create(**CHAT_BODY, response_format={"type": "json_object"}, max_tokens=3)
    assert response.choices[0].message.content.startswith("{")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_forced_tool_call_and_its_result(client, choice):
    response = client.chat.completions.parse(
        **CHAT_BODY, tools=[TOOL], tool_choice=choice, parallel_tool_calls=False
    ).choices[0]
    (call,) = response.message.tool_calls
    assert response.finish_reason == "tool_calls" and isinstance(call.function.parsed_arguments, Weather)
    history = [QUESTION, response.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    answer = client.chat.completions.create(**CHAT_BODY | {"messages": history}, tools=[TOOL], max_tokens=2)
    assert answer.usage.completion_tokens == 2


def test_a_truncated_tool_call_finishes_with_length(client):
    response = client.chat.completions.create(**CHAT_BODY, tools=[TOOL], tool_choice="required", max_tokens=5)
    assert (response.choices[0].finish_reason, response.usage.completion_tokens) == ("length", 5)


@pytest.mark.parametrize("vocabulary", MARKER_VOCABULARIES)
def test_schemas_and_forced_calls_where_markers_are_tokens(tmp_path, vocabulary):
    (tmp_path / "template").write_text(read_template_source("Qwen-Qwen3-0.6B"))
    flags = ["--chat-template", tmp_path / "template", "--tokens", 2048]
    with servers.start_server(*flags, model=get_model_files(vocabulary).shards[0]) as server:
        body = {"messages": [QUESTION], "logit_bias": {str(get_tokenizer(vocabulary).added_tokens["</think>"]): 100}}
        tool_body = body | {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
        (call,) = server.post("/v1/chat/completions", tool_body).json()["choices"][0]["message"]["tool_calls"]
        assert Weather.model_validate_json(call["function"]["arguments"])
        assert server.post("/generate", body | {"json_schema": {"const": "a<think>"}}).json()["text"] == '"a<think>"'
