"""The Responses API through the openai package, with only its base URL changed."""

import json
import re
from pathlib import Path

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.api.canned_server import CONTEXT_LENGTH, KEEP_ALIVE_SECONDS, format_tool_call, start_canned_server
from tests.multimodal.media_inputs import make_noise_image, to_data_url

QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
REQUEST = {"model": "gpt-5", "input": [QUESTION]}
CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER_TOOL = {"type": "function", "name": "get_weather", "parameters": CITY_SCHEMA}
PATCH_TOOL = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "x+y"}}
NAMESPACE = {"type": "namespace", "name": "mcp__sky__", "description": "Forecasts", "tools": [WEATHER_TOOL, PATCH_TOOL]}
WEATHER_CALL = format_tool_call("get_weather", {"city": "Oslo"})
PASSAGE = re.compile(r"Passage \d+")
EVENT_ADAPTER = pydantic.TypeAdapter(ResponseStreamEvent)


def create_client(server, api_key="unused"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=api_key, max_retries=0)


def stream_events(server, **fields):
    """Return the events of a stream, after checking their names and sequence numbers."""
    response = server.post("/v1/responses", REQUEST | fields | {"stream": True})
    assert response.status == 200, response.body
    events = []
    for index, chunk in enumerate(response.body.decode().removesuffix("\n\n").split("\n\n")):
        name_line, data_line = chunk.split("\n")
        events.append(event := json.loads(data_line.removeprefix("data: ")))
        assert (name_line, event["sequence_number"]) == (f"event: {event['type']}", index)
    return events


def check_item_life_cycles(events):
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    for index, item in enumerate(output):
        first, *inner, last = (event for event in events if event.get("output_index") == index)
        assert (first["type"], first["item"]["id"], last["item"]) == ("response.output_item.added", item["id"], item)
        assert all(event["item_id"] == item["id"] for event in inner)
        text = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        assert "".join(event.get("delta", "") for event in inner) == text
        if "content" in item:
            assert (inner[0]["type"], inner[-1]["part"]) == ("response.content_part.added", item["content"][0])


@pytest.fixture(params=["whole", "streamed"])
def create_response(request, canned):
    """Every response and event is validated against the openai package's types."""

    def send_request(**fields):
        if request.param == "whole":
            response = canned[0].post("/v1/responses", REQUEST | fields)
            assert response.status == 200, response.body
            return Response.model_validate(response.json())
        events = stream_events(canned[0], **fields)
        check_item_life_cycles(events)
        first, *_, last = map(EVENT_ADAPTER.validate_python, events)
        assert (first.type, last.type) == ("response.created", f"response.{last.response.status}")
        return last.response

    return send_request


def render_request(canned, **fields):
    """Return the engine request that `fields` give."""
    canned[1].enqueue("Done.")
    response = canned[0].post("/v1/responses", REQUEST | fields)
    assert response.status == 200, response.body
    return canned[1].get_request()


def test_a_real_model_answers_and_the_second_request_is_cached(client):
    request = {"model": "gpt-5", "input": "Name the capital of France.", "instructions": "Be brief."}
    first, second = (client.responses.create(**request, temperature=0, max_output_tokens=20) for _ in range(2))
    token_count = client.responses.input_tokens.count(**request).input_tokens
    assert "Paris" in first.output_text
    assert (second.usage.input_tokens, second.usage.input_tokens_details.cached_tokens) == (
        token_count,
        token_count - 1,
    )


def test_structured_output_on_a_real_model(client):
    class Capital(pydantic.BaseModel):
        is_in_europe: bool

    assert isinstance(client.responses.parse(**REQUEST, text_format=Capital).output_parsed, Capital)


def test_a_tool_loop_by_previous_response_id(canned):
    server, engine = canned
    for completion in (WEATHER_CALL, "It is snowing.", "Yes."):
        engine.enqueue(completion)
    with create_client(server) as client:
        fields = {"model": "gpt-5", "tools": [WEATHER_TOOL]}
        first = client.responses.create(**fields, input=[QUESTION], instructions="Speak like a sailor.")
        result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "Snow, -3 degrees"}
        with client.responses.stream(**fields, input=[result], previous_response_id=first.id) as stream:
            second = stream.get_final_response()
        third = client.responses.create(**fields, input="Really?", previous_response_id=second.id)
    assert (second.output_text, third.output_text) == ("It is snowing.", "Yes.")
    first_prompt, second_prompt, third_prompt = (engine.get_request(index)["prompt"] for index in (-3, -2, -1))
    assert "sailor" in first_prompt and "sailor" not in second_prompt
    assert all(text in second_prompt for text in (QUESTION["content"], WEATHER_CALL, "Snow, -3 degrees"))
    assert third_prompt.startswith(second_prompt + "It is snowing.")


def test_reasoning_text_and_calls_become_items(canned, create_response):
    calls = [
        WEATHER_CALL,
        format_tool_call("mcp__sky__get_weather", {"city": "Bergen"}),
        format_tool_call("mcp__sky__patch", {"input": 'a "b"\n'}),
    ]
    canned[1].enqueue("<think>Two cities.</think>Checking.\n" + "\n".join(calls))
    tools = [WEATHER_TOOL, NAMESPACE, {"type": "web_search"}]
    response = create_response(tools=tools)
    reasoning, _, plain_call, namespaced_call, custom_call = response.output
    assert (reasoning.content[0].text, response.output_text, response.status) == (
        "Two cities.",
        "Checking.",
        "completed",
    )
    assert (plain_call.namespace, plain_call.name, plain_call.arguments) == (None, "get_weather", '{"city": "Oslo"}')
    assert (namespaced_call.namespace, namespaced_call.name) == ("mcp__sky__", "get_weather")
    assert (custom_call.namespace, custom_call.name, custom_call.input) == ("mcp__sky__", "patch", 'a "b"\n')
    assert response.usage.output_tokens_details.reasoning_tokens > 0
    first_prompt = canned[1].get_request()["prompt"]
    assert "x+y" in first_prompt and first_prompt.count("Forecasts") == 1 and "web_search" not in first_prompt

    results = [
        {"type": f"{call.type}_output", "call_id": call.call_id, "output": "Fine"} for call in response.output[2:]
    ]
    replayed = [item.to_dict() for item in response.output]
    references = [{"type": "item_reference", "id": item.id} for item in response.output]
    prompts = {
        render_request(canned, tools=tools, **fields)["prompt"]
        for fields in (
            {"input": [QUESTION, *replayed, *results]},
            {"input": [QUESTION, *references, *results]},
            {"input": results, "previous_response_id": response.id},
        )
    }
    (prompt,) = prompts
    assert prompt.startswith(first_prompt) and all(call in prompt for call in calls)


@pytest.mark.parametrize("tool_name", ["get_weather", "patch"])
def test_a_truncated_call_is_not_offered_as_complete(canned, create_response, tool_name):
    canned[1].enqueue(format_tool_call(tool_name, {"input": "very " * 50}))
    response = create_response(tools=[WEATHER_TOOL, PATCH_TOOL], max_output_tokens=30)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    (item,) = response.output
    assert (item.type, item.status) == ("message" if tool_name == "patch" else "function_call", "incomplete")


def test_logprobs_cover_the_text_and_not_the_reasoning(canned, create_response):
    canned[1].enqueue("<think>Snow or rain.</think>Snow in Tromsø ☃")
    (part,) = create_response(top_logprobs=2).output[1].content
    assert bytes(byte for entry in part.logprobs for byte in entry.bytes).decode() == part.text == "Snow in Tromsø ☃"
    assert {len(entry.top_logprobs) for entry in part.logprobs} == {2}


def test_a_waiting_stream_gets_events_and_a_failure_ends_it(canned):
    canned[1].enqueue(WEATHER_CALL[:-20], delay=KEEP_ALIVE_SECONDS * 5, error=True)
    events = stream_events(canned[0], tools=[WEATHER_TOOL])
    event_types = [event["type"] for event in events]
    assert event_types.count("response.in_progress") > 1 and "response.output_item.done" not in event_types
    assert EVENT_ADAPTER.validate_python(events[-2]).code == "engine_error"
    response = events[-1]["response"]
    assert (event_types[-1], response["status"], response["output"]) == ("response.failed", "failed", [])
    assert (response["id"], response["error"]["code"]) == (events[0]["response"]["id"], "engine_error")


def test_unknown_items_and_tools_lose_no_text(canned):
    image = {"type": "input_image", "image_url": to_data_url(make_noise_image(0))}
    output = [{"type": "input_text", "text": "text-4"}, image, {"type": "input_file", "file_data": "opaque"}]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "text-0"}, {"type": "new", "body": ["text-1"]}]},
        {"type": "local_shell_call", "call_id": "a", "action": {"command": ["text-2"]}},
        {"type": "local_shell_call_output", "call_id": "a", "output": "text-3"},
        {"type": "function_call", "call_id": "b", "name": "removed_tool", "arguments": "{"},
        {"type": "function_call_output", "call_id": "b", "output": output},
        {"type": "reasoning", "summary": [], "encrypted_content": "opaque"},
        {"type": "web_search_call", "id": "opaque", "action": {"query": "text-5"}},
        {"type": "compaction", "encrypted_content": "opaque"},
        {"type": "agent_message", "content": [{"type": "input_text", "text": "text-6"}], "arguments": 5},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "text-7"}]},
    ]
    prompt = render_request(canned, input=items, tools=[{"type": "newer_tool"}, WEATHER_TOOL])["prompt"]
    offsets = [prompt.index(f"text-{index}") for index in range(8)]
    assert offsets == sorted(offsets) and "opaque" not in prompt and prompt.endswith("assistant\n")


def test_a_request_of_codex(canned):
    """The file has the structure of Codex 0.182's request after two tool calls, with other text."""
    request = json.loads(Path(__file__).with_name("codex_request.json").read_text())
    render_request(canned, **request | {"input": request["input"][:-2], "stream": False})
    canned[1].enqueue(format_tool_call("goals__get_goal", {}))
    events = stream_events(canned[0], **request)
    response = EVENT_ADAPTER.validate_python(events[-1]).response
    (call,) = response.output
    assert (call.namespace, call.name, call.arguments, call.status) == ("goals", "get_goal", "{}", "completed")
    previous_request, last_request = canned[1].get_request(-2), canned[1].get_request()
    assert response.usage.input_tokens_details.cached_tokens >= len(previous_request["ids"])
    visible_items = [item for item in request["input"] if item["type"] != "reasoning"]  # this template has no reasoning
    assert PASSAGE.findall(last_request["prompt"]) == PASSAGE.findall(json.dumps(visible_items)) != []


def test_reasoning_reaches_the_template_and_a_shutdown_fails_the_stream():
    template = "{% for m in messages %}{{ m.role }}:{{ m.reasoning_content or '' }}|{{ m.content }};{% endfor %}"
    with start_canned_server("--allow-request-templates", "--grace", 0) as (server, engine):
        engine.enqueue("<think>It is winter.</think>Snow.")
        response_id = server.post("/v1/responses", REQUEST).json()["id"]
        fields = {"previous_response_id": response_id, "chat_template": template}
        assert "assistant:It is winter.|Snow.;" in render_request((server, engine), **fields)["prompt"]
        prompt = render_request((server, engine), **fields, reasoning={"context": "current_turn"})["prompt"]
        assert "assistant:|Snow.;" in prompt

        engine.enqueue("Never sent.", delay=600)
        with create_client(server) as client, client.responses.create(**REQUEST, stream=True) as stream:
            next(stream)
            server.process.terminate()
            with pytest.raises(openai.APIError) as raised:
                list(stream)
    assert raised.value.code == "shutting_down"


def test_items_change_the_tools(canned):
    update = {"remove": [{"type": "function", "name": "get_weather"}, {"type": "namespace", "name": "mcp__sky__"}]}
    update["add"] = [
        {"definition": WEATHER_TOOL | {"name": "get_tide"}},
        {"reference": {"type": "custom", "name": "patch", "namespace": "mcp__sky__"}},
    ]
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [NAMESPACE]},
        {"type": "configuration_update", "tools": update},
        QUESTION,
    ]
    prompt = render_request(canned, input=items, tools=[WEATHER_TOOL])["prompt"]
    assert "get_tide" in prompt and "mcp__sky__patch" in prompt and "get_weather" not in prompt


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "custom", "name": "patch"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "mcp__sky__"}]},
    ],
)
def test_a_tool_choice_limits_the_grammar(canned, choice):
    request = render_request(canned, tools=[WEATHER_TOOL | {"name": "get_tide"}, NAMESPACE], tool_choice=choice)
    assert "mcp__sky__patch" in request["grammar"] and "get_tide" not in request["grammar"]
    assert "get_tide" in request["prompt"]


def test_hints_have_no_effect_and_sampling_fields_do(canned):
    hints = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "a", "background": False}
    hints |= {"text": {"verbosity": "low"}, "reasoning": {"effort": "high", "summary": "auto"}, "service_tier": "flex"}
    fields = {"temperature": 0.25, "top_p": 0.5, "seed": 3}
    request = render_request(canned, **fields, max_output_tokens=9)
    assert render_request(canned, **fields, max_output_tokens=9, **hints) == request
    assert request.items() >= (fields | {"max_tokens": 9}).items()


def test_overflow_is_an_error_unless_truncation_is_auto(canned):
    items = [
        {"role": "user", "content": "a b " * (CONTEXT_LENGTH // 2)},
        {"role": "assistant", "content": "c"},
        QUESTION,
    ]
    response = canned[0].post("/v1/responses", {"input": items, "stream": True})
    error = response.json()["error"]
    assert (response.status, error["code"], error["param"]) == (400, "context_length_exceeded", "input")
    assert QUESTION["content"] in render_request(canned, input=items, truncation="auto")["prompt"]


@pytest.mark.parametrize(
    ("fields", "code", "param"),
    [
        ({"conversation": "conv_1"}, "unsupported_parameter", "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "unsupported_parameter", "prompt"),
        ({"background": True}, "unsupported_parameter", "background"),
        ({"moderation": {"model": "a"}}, "unsupported_parameter", "moderation"),
        ({"prompt_cache_options": {"prewarm": True}}, "unsupported_parameter", "prompt_cache_options.prewarm"),
        ({"tool_choice": {"type": "web_search"}}, "unsupported_parameter", "tool_choice.type"),
        ({"previous_response_id": "resp_1"}, "previous_response_not_found", "previous_response_id"),
        ({"input": [{"id": "msg_1_0"}]}, "item_not_found", "input[0].id"),
        ({"input": []}, "missing_field", "input"),
        ({"input": [{"role": "robot", "content": "a"}]}, "invalid_value", "input[0].role"),
        ({"input": [QUESTION, {"type": "function_call"}]}, "missing_field", "input[1].name"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "a"}]}]},
            "unsupported_parameter",
            "input[0].content[0]",
        ),
        ({"input": [{"type": "newer_item", "values": [0] * 200_000}]}, "invalid_value", "input"),
        ({"tools": [{"type": "function"}]}, "missing_field", "tools[0].name"),
        ({"tools": [NAMESPACE, PATCH_TOOL | {"name": "mcp__sky__patch"}]}, "invalid_value", "tools[1].name"),
        ({"text": {"format": {"type": "json_schema"}}}, "missing_field", "text.format.schema"),
        ({"metadata": {"a": json.loads("[" * 300 + "]" * 300)}}, "invalid_value", "metadata"),
    ],
)
def test_errors_name_the_field(canned, fields, code, param):
    response = canned[0].post("/v1/responses", REQUEST | fields)
    error = response.json()["error"]
    assert (response.status, error["code"], error["param"]) == (400, code, param)


def test_stored_responses_belong_to_one_key_and_obey_the_body_limit(tmp_path):
    (key_file := tmp_path / "keys").write_text("first-key\nsecond-key\n")
    flags, headers = ("--api-key-file", key_file, "--max-body", 2048), {"Authorization": "Bearer first-key"}
    with start_canned_server(*flags, headers=headers) as (server, engine):

        def get_error_code(api_key, **fields):
            with create_client(server, api_key) as client, pytest.raises(openai.BadRequestError) as caught:
                client.responses.create(**REQUEST | fields)
            return caught.value.code

        with create_client(server, "first-key") as client:
            for _ in range(3):
                engine.enqueue("Snow. " * 50)
            stored, unstored = (client.responses.create(**REQUEST, store=store) for store in (True, False))
            assert client.responses.create(**REQUEST, previous_response_id=stored.id).status == "completed"
        references = [{"type": "item_reference", "id": stored.output[0].id}]
        assert get_error_code("second-key", previous_response_id=stored.id) == "previous_response_not_found"
        assert get_error_code("second-key", input=references) == "item_not_found"
        assert get_error_code("first-key", previous_response_id=unstored.id) == "previous_response_not_found"
        assert get_error_code("first-key", input=references * 10) == "context_length_exceeded"
