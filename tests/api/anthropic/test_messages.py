"""The Messages API through the anthropic package, with only its base URL changed."""

import base64

import anthropic
import pydantic
import pytest

from tests.api.canned_server import KEEP_ALIVE_SECONDS, format_tool_call, start_canned_server
from tests.multimodal.media_inputs import make_noise_image, to_data_url

QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
REQUEST = {"model": "claude-any", "max_tokens": 100, "messages": [QUESTION]}
CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "get_weather", "description": "The weather in a city", "input_schema": CITY_SCHEMA}]


def create_client(server, api_key="unused"):
    return anthropic.Anthropic(base_url=server.url, api_key=api_key, max_retries=0)


@pytest.fixture(params=["whole", "streamed"])
def create_message(request, canned):
    def send_request(**fields):
        with create_client(canned[0]) as client:
            if request.param == "whole":
                return client.messages.create(**REQUEST | fields)
            with client.messages.stream(**REQUEST | fields) as stream:
                return stream.get_final_message()

    return send_request


def test_a_real_model_answers_and_the_second_request_is_cached(server):
    request = REQUEST | {
        "messages": [{"role": "user", "content": "Name the capital of France."}],
        "system": "Be brief.",
    }
    with create_client(server) as client:
        first, second = (client.messages.create(**request, extra_body={"temperature": 0}) for _ in range(2))
        token_count = client.messages.count_tokens(
            **{k: v for k, v in request.items() if k != "max_tokens"}
        ).input_tokens
    assert "Paris" in first.content[0].text and first.stop_reason == "end_turn"
    assert (second.usage.input_tokens, second.usage.cache_read_input_tokens) == (1, token_count - 1)


def test_structured_output_on_a_real_model(server):
    class Capital(pydantic.BaseModel):
        is_in_europe: bool

    with create_client(server) as client:
        assert isinstance(client.messages.parse(**REQUEST, output_format=Capital).parsed_output, Capital)


def test_the_tool_runner_completes_a_tool_loop(canned):
    server, engine = canned
    cities = []

    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """The weather in a city."""
        cities.append(city)
        return "Snow, -3 degrees"

    engine.enqueue(format_tool_call("get_weather", {"city": "Oslo"}))
    engine.enqueue("It is snowing.")
    with create_client(server) as client:
        message = client.beta.messages.tool_runner(**REQUEST, tools=[get_weather]).until_done()
    assert (cities, message.content[0].text) == (["Oslo"], "It is snowing.")
    first_prompt, second_prompt = (engine.get_request(index)["prompt"] for index in (-2, -1))
    assert second_prompt.startswith(first_prompt) and "Snow, -3 degrees" in second_prompt


def test_reasoning_text_and_parallel_calls_become_blocks(canned, create_message):
    calls = "\n".join(format_tool_call("get_weather", {"city": city}) for city in ("Oslo", "Tromsø"))
    canned[1].enqueue(f"<think>Two cities.</think>Checking.\n{calls}")
    message = create_message(tools=TOOLS, thinking={"type": "adaptive"}, max_tokens=500)
    thinking, text, *tool_uses = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == ("Two cities.", "Checking.", "tool_use")
    assert [(block.name, block.input["city"]) for block in tool_uses] == [
        ("get_weather", "Oslo"),
        ("get_weather", "Tromsø"),
    ]
    assert tool_uses[0].id != tool_uses[1].id


def test_stop_reasons(canned, create_message):
    canned[1].enqueue("one two three")
    stopped = create_message(stop_sequences=[" four", " three"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "one two",
        "stop_sequence",
        " three",
    )
    canned[1].enqueue("one two three")
    cut = create_message(max_tokens=2)
    assert (cut.content[0].text, cut.stop_reason, cut.usage.output_tokens) == ("one two", "max_tokens", 2)


def test_a_truncated_call_is_not_offered_for_running(canned):
    server, engine = canned
    engine.enqueue(format_tool_call("get_weather", {"city": "Oslo " * 50}))
    with create_client(server) as client:
        message = client.messages.create(**REQUEST | {"max_tokens": 30}, tools=TOOLS)
    assert ([block.type for block in message.content], message.stop_reason) == (["text"], "max_tokens")


def build_agent_request(billing_id):
    """The shape of a coding agent's request in the middle of a tool loop."""
    hint = {"cache_control": {"type": "ephemeral"}}
    png = to_data_url(make_noise_image(1)).partition(",")[2]
    result_blocks = [
        {"type": "text", "text": "RESULT"},
        {"type": "tool_reference", "tool_name": "REFERENCED"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png}},
        {"type": "document", "source": {"type": "base64", "data": base64.b64encode(b"%PDF").decode()}},
    ]
    document = {"type": "document", "title": "TITLE", "source": {"type": "text", "data": "DOCUMENT"}}
    return {
        "model": "claude-any",
        "max_tokens": 32000,
        "stream": True,
        "system": [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cch={billing_id};"},
            {"type": "text", "text": "SYSTEM", **hint},
        ],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "REMINDER"}, document]},
            {"role": "system", "content": [{"type": "text", "text": "ENVIRONMENT", **hint}]},
            {"role": "system", "content": [], "output_config": {"effort": "medium"}},
            {
                "role": "assistant",
                "content": [
                    {"type": "redacted_thinking", "data": "opaque"},
                    {"type": "tool_use", "id": "toolu_1", "name": "get_weather", "input": {"city": "ARGUMENT"}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "toolu_1", "content": result_blocks, "is_error": False},
                    {"type": "text", "text": "FOLLOW-UP"},
                ],
            },
        ],
        "tools": [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}],
        "metadata": {"user_id": "user"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "max"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }


def test_an_agents_request_loses_no_text_and_its_billing_line_changes_no_token(canned):
    server, engine = canned
    for billing_id in ("00a11", "b22c3"):
        engine.enqueue("Done.")
        assert server.post("/v1/messages?beta=true", build_agent_request(billing_id)).status == 200
    prompt = engine.get_request()["prompt"]
    assert prompt == engine.get_request(-2)["prompt"] and "billing" not in prompt and prompt.count("cannot read") == 2
    assert "system\n<|im_end|>" not in prompt
    expected = (
        "SYSTEM",
        "REMINDER",
        "TITLE",
        "DOCUMENT",
        "ENVIRONMENT",
        "ARGUMENT",
        "RESULT",
        "REFERENCED",
        "FOLLOW-UP",
    )
    assert [text for text in expected if text not in prompt] == []


def test_a_last_assistant_message_is_continued(canned, create_message):
    canned[1].enqueue(" cold.")
    create_message(messages=[QUESTION, {"role": "assistant", "content": "It is"}])
    assert canned[1].get_request()["prompt"].endswith("It is")


@pytest.mark.parametrize("content", ["", [], [{"type": "text", "text": ""}]])
def test_an_empty_user_message_starts_a_new_turn(canned, create_message, content):
    canned[1].enqueue("Anything else?")
    create_message(messages=[QUESTION, {"role": "assistant", "content": "Snow."}, {"role": "user", "content": content}])
    assert canned[1].get_request()["prompt"].endswith("assistant\n")


def test_a_silent_stream_gets_pings_and_a_failure_is_an_error_event(canned):
    server, engine = canned
    engine.enqueue("Hello", delay=4 * KEEP_ALIVE_SECONDS)
    assert b"event: ping\n" in server.post("/v1/messages", REQUEST | {"stream": True}).body.partition(b"Hello")[0]
    engine.enqueue("Hello", error=True)
    with create_client(server) as client, pytest.raises(anthropic.APIStatusError) as raised:
        list(client.messages.create(**REQUEST, stream=True))
    assert raised.value.body["error"]["type"] == "api_error"


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"messages": []}, "invalid_value"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "unsupported_parameter"),
        ({"mcp_servers": [{"url": "https://example.com"}]}, "unsupported_parameter"),
        ({"messages": [{"role": "user", "content": " a" * 70_000}]}, "context_length_exceeded"),
    ],
)
def test_errors_have_anthropics_shape(canned, fields, code):
    response = canned[0].post("/v1/messages", REQUEST | fields)
    body = response.json()
    assert (response.status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert body["error"]["code"] == code
    assert ("prompt is too long" in body["error"]["message"]) == (code == "context_length_exceeded")


def test_the_key_goes_in_x_api_key():
    with start_canned_server("--api-key", "secret", headers={"x-api-key": "secret"}) as (server, engine):
        engine.enqueue("Hello")
        with create_client(server, "secret") as client:
            assert client.messages.create(**REQUEST).content[0].text == "Hello"
        with create_client(server, "wrong") as client, pytest.raises(anthropic.AuthenticationError) as raised:
            client.messages.create(**REQUEST)
    assert raised.value.body["error"]["type"] == "authentication_error"
