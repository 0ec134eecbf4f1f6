"""Reasoning, tool calls and control tokens in the output, on a scripted engine."""

import json

import openai
import pytest

TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("weather", "time")
]
TWO_CALLS = (
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "time", "arguments": {"zone": "UTC"}}\n</tool_call>'
)
REASONING_OUTPUT = "<think>\nTwo and two.\n</think>\n\nFour."


@pytest.fixture
def create_chat_completion(scripted):
    server, scripts = scripted
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield lambda text, **fields: client.chat.completions.create(model="any", **scripts.write_script(text), **fields)


def test_tokens_of_one_engine_step_get_one_event_each(scripted):
    server, scripts = scripted
    *text_events, _ = server.stream("/generate", scripts.write_script("one two three four"))
    assert text_events == [{"text": word} for word in ("one", " two", " three", " four")]


def test_reasoning_is_separated_from_the_text_and_counted(scripted, create_chat_completion):
    server, scripts = scripted
    request = scripts.write_script(REASONING_OUTPUT)
    unstreamed, events = server.post("/generate", request).json(), list(server.stream("/generate", request))
    for key, expected in [("reasoning_content", "Two and two."), ("text", "Four.")]:
        assert unstreamed[key] == "".join(event.get(key, "") for event in events) == expected
    assert 4 <= unstreamed["usage"]["reasoning_tokens"] < unstreamed["usage"]["completion_tokens"]
    assert server.post("/generate", request | {"stream": True}, {"Accept": "text/plain"}).body == b"Four."
    completion = create_chat_completion(REASONING_OUTPUT)
    message = completion.choices[0].message
    assert (message.reasoning_content, message.content) == ("Two and two.", "Four.")
    assert completion.usage.completion_tokens_details.reasoning_tokens == unstreamed["usage"]["reasoning_tokens"]


def test_two_tool_calls_without_streaming(create_chat_completion):
    choice = create_chat_completion(TWO_CALLS, tools=TOOLS).choices[0]
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
    assert calls == [("weather", {"city": "Zürich"}), ("time", {"zone": "UTC"})]
    assert len({call.id for call in choice.message.tool_calls}) == 2


def test_two_tool_calls_streamed(create_chat_completion):
    choices = [chunk.choices[0] for chunk in create_chat_completion(TWO_CALLS, tools=TOOLS, stream=True)]
    deltas = [call for choice in choices for call in choice.delta.tool_calls or []]
    for index, (name, arguments) in enumerate([("weather", {"city": "Zürich"}), ("time", {"zone": "UTC"})]):
        first, *later_deltas = [delta for delta in deltas if delta.index == index]
        assert first.id and first.function.name == name
        assert later_deltas and not any(delta.id or delta.function.name for delta in later_deltas)
        assert json.loads("".join(delta.function.arguments for delta in [first, *later_deltas])) == arguments
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["tool_calls"]


def test_parallel_tool_calls_false_ends_the_completion_after_one_call(create_chat_completion):
    choice = create_chat_completion(TWO_CALLS, tools=TOOLS, parallel_tool_calls=False).choices[0]
    assert (choice.finish_reason, len(choice.message.tool_calls)) == ("tool_calls", 1)


def test_control_tokens_appear_only_with_skip_special_tokens_false(scripted):
    server, scripts = scripted
    request = scripts.write_script("a<|im_start|>b")
    assert server.post("/generate", request).json()["text"] == "ab"
    assert server.post("/generate", request | {"skip_special_tokens": False}).json()["text"] == "a<|im_start|>b"
