"""Histories and schemas that a template with a native format would reject or drop."""

import re

import pytest

from tests.tokenization.test_tool_call_formats import (
    QUESTION,
    TEMPLATES_BY_FORMAT,
    TOOLS,
    build_tool,
    render_history,
)
from tests.tokenization.vocabularies import chat_text

TEMPLATES = [names[0] for names in TEMPLATES_BY_FORMAT.values()]
GPT_OSS = "openai-gpt-oss-120b"


def build_call(index, arguments):
    return {"id": f"call_{index}", "function": {"name": "save", "arguments": arguments}}


def build_result(index):
    return {"role": "tool", "tool_call_id": f"call_{index}", "content": f"RESULT{index}"}


CALLS = [build_call(1, '{"text": "ARGUMENT1"}'), build_call(2, '{"text": "ARGUMENT2"}')]


@pytest.mark.parametrize("name", TEMPLATES)
def test_all_text_of_a_history_is_in_the_prompt(name):
    histories = [
        [{"role": "assistant", "content": "CONTENT1", "tool_calls": CALLS}, build_result(1), build_result(2)],
        [{"role": "assistant", "tool_calls": [build_call(1, '{"text": "ARGUMENT1')]}, build_result(1)],
        [build_result(1)],
    ]
    for history in histories:
        text = chat_text([QUESTION, *history], name, tools=TOOLS)
        assert all(word in text for word in re.findall(r"[A-Z]+\d", str(history))), text
        assert "MARKUP" not in text


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_gets_every_valid_schema_in_a_form_that_it_renders(name):
    schemas = [{"type": "integer", "enum": [1, 2], "default": 1}, {"type": "object"}, {"type": "null"}, {}]
    for schema in schemas:
        tool = build_tool("save", {"type": "object", "properties": {"parameter_1": schema}}, strict=False)
        assert "parameter_1" in chat_text([QUESTION], name, tools=[tool])
    assert "save" in chat_text([QUESTION], name, tools=[build_tool("save", {"type": "object"}, strict=False)])


@pytest.mark.parametrize(
    "name", [GPT_OSS, "google-gemma-4-31B-it", "deepseek-ai-DeepSeek-V4", "MiniMax-M2", "Kimi-K2-Thinking"]
)
def test_reasoning_is_kept_in_a_tool_loop(name):
    message = {"role": "assistant", "content": "CONTENT", "reasoning_content": "THOUGHT", "tool_calls": CALLS[:1]}
    options = {"tools": TOOLS, "template_kwargs": {"enable_thinking": True}}
    assert "THOUGHT" in chat_text([QUESTION, message, build_result(1)], name, **options)


def test_each_harmony_result_follows_its_own_call():
    history = [QUESTION, {"role": "assistant", "tool_calls": CALLS}, build_result(2), build_result(1)]
    words = re.findall(r"[A-Z]+\d", chat_text(history, GPT_OSS, tools=TOOLS))
    assert words == ["ARGUMENT2", "RESULT2", "ARGUMENT1", "RESULT1"]


def test_kimi_results_refer_to_their_calls_by_numbered_ids():
    assert "## Return of functions.save:1" in render_history("moonshotai-Kimi-K2", [("save", {}), ("save", {})])


def test_gemma_4_gets_a_new_turn_after_a_call_with_content():
    assert render_history("google-gemma-4-31B-it", [("save", {})], content="Wait.").endswith("<|turn>model\n")
