import re
import zlib
from pathlib import Path

import pytest

from server.errors import RequestError
from server.http.http_errors import get_error_status
from server.ipc.tokenizer_messages import ChatPromptRequest
from server.output.format_table import REASONING_FORMATS
from server.tokenization.chat_history import normalize_messages
from server.tokenization.chat_prompt import tokenize_chat
from server.tokenization.chat_template import ChatTemplate
from tests.archive import get_llama_cpp_source
from tests.tokenization.samples import (
    CALL,
    CLOCK,
    CONVERSATIONS,
    FIXED_DATE,
    TOOL_TURNS,
    WEATHER,
    make_assistant_turn,
    make_system_turn,
    make_user_turn,
)
from tests.tokenization.vocabularies import (
    REFERENCE,
    build_chat_prompt,
    chat_text,
    get_template,
    get_tokenizer,
    read_template_source,
)

REAL_TEMPLATES = [name for name in REFERENCE if " " not in name]
DOCS = (Path(__file__).parents[2] / "docs" / "templates.md").read_text()
DOCUMENTED_TEMPLATES = re.findall(r"`([\w.\-]+)`", DOCS.partition("## Templates that do not render")[2])
QWEN3, GEMMA2 = "Qwen-Qwen3-0.6B", "google-gemma-2-2b-it"
LLAMA3, NEMO = "meta-llama-Llama-3.1-8B-Instruct", "mistralai-Mistral-Nemo-Instruct-2407"
TAGGED_CALLS = {  # by template name prefix; all others write JSON
    ("Qwen3-Coder", "Qwen3.5", "NVIDIA-Nemotron-3", "LFM3", "StepFun3.5"): "<parameter=city>\nÅrhus\n</parameter>",
    ("GLM-4.", "Spark2.5", "inclusionai-ling-3", "poolside-Laguna"): "<arg_value>Århus</arg_value>",
    ("ByteDance", "MiniMax-M2"): ">Århus</parameter>",
    ("deepseek-ai-DeepSeek-V3.2", "deepseek-ai-DeepSeek-V4"): 'string="true">Århus</',
    ("CohereForAI-c4ai-command-r-plus",): '"city": "Århus"\n',
    ("google-gemma-4",): '{city:<|"|>Århus<|"|>}',
    ("IFM-K2",): ">Århus</ifm|arg_value>",
    ("Kimi-K3",): "<|sep|>Århus<|close|>",
    ("LFM2.5-8B",): "weather(city='Århus')",
    ("LFM2",): 'weather(city="Århus")',
    ("MiniMax-M3",): "<city>Århus]",
    ("tencent-Hy3",): ">Århus</arg_value:opensource>",
}


def tokenize_with_source(source, messages, **options):
    return tokenize_chat(get_tokenizer("byte-level"), ChatTemplate(source, {}), ChatPromptRequest(messages, **options))


def test_the_reference_covers_every_template_in_the_archive():
    assert sorted(REAL_TEMPLATES) == sorted(
        path.stem for path in (get_llama_cpp_source() / "models" / "templates").glob("*.jinja")
    )


@pytest.mark.parametrize("name", REAL_TEMPLATES)
def test_a_real_template_renders_as_in_transformers(name):
    chat_template = ChatTemplate(FIXED_DATE + read_template_source(name), get_tokenizer("byte-level").special_tokens)
    for (label, options), expected in zip(CONVERSATIONS.items(), REFERENCE[name], strict=True):
        if expected is not None:
            render = chat_template.render_continuation if label == "continued" else chat_template.render
            kwargs = {key: options[key] for key in ["enable_thinking"] if key in options}
            text = render(normalize_messages(options["messages"]), options.get("tools", []), kwargs)
            assert zlib.crc32(text.encode()) == expected, f"{label}: {text}"


@pytest.mark.parametrize("name", REAL_TEMPLATES)
def test_a_real_template_renders_tools_calls_and_results_or_is_documented(name):
    if name in DOCUMENTED_TEMPLATES:
        with pytest.raises(RequestError):
            build_chat_prompt(TOOL_TURNS, name, tools=[WEATHER])
    else:
        assert "Is a[0] < 2?" in chat_text(CONVERSATIONS["turns"]["messages"], name)
        text = chat_text(TOOL_TURNS, name, tools=[WEATHER, CLOCK])
        call = next((call_text for start, call_text in TAGGED_CALLS.items() if name.startswith(start)), 'rhus"}')
        assert all(word in text for word in ["Today's <weather>", "The time", call, "Drizzle"]), text
        truncated_call = {**CALL, "function": {"name": "weather", "arguments": '{"city": "Reykj'}}
        assert "Reykj" in chat_text(
            [TOOL_TURNS[0], {**TOOL_TURNS[1], "tool_calls": [truncated_call]}, TOOL_TURNS[2]], name
        )


@pytest.mark.parametrize(
    ("name", "call_format"),
    [
        (None, None),
        (QWEN3, "hermes"),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "hermes"),
        (LLAMA3, "llama3"),
        (NEMO, "mistral"),
        ("Mistral-Small-3.2-24B-Instruct-2506", "mistral-call-id"),
        ("Qwen3-Coder", "qwen-xml"),
        ("GLM-4.6", "glm"),
        ("MiniMax-M2", "minimax-m2"),
    ],
)
def test_the_tool_call_format_is_detected_from_the_template(name, call_format):
    assert get_template(name).tool_support.call_format == call_format
    assert build_chat_prompt([make_user_turn("Hi")], name, tools=[WEATHER]).output_format.tool_call_format == (
        call_format or "hermes"
    )


@pytest.mark.parametrize(
    ("name", "kwargs", "start_marker", "start"),
    [
        (QWEN3, {}, "<think>", "fresh"),
        (QWEN3, {"enable_thinking": False}, "<think>", "content"),
        ("Qwen3.5-4B", {}, "<think>", "reasoning"),
        ("openai-gpt-oss-120b", {}, "<|channel|>analysis<|message|>", "fresh"),
        ("google-gemma-4-31B-it", {"enable_thinking": True}, "<|channel>thought", "fresh"),
        ("microsoft-Phi-3.5-mini-instruct", {}, "<think>", "fresh"),
    ],
)
def test_the_parser_start_state_matches_the_end_of_the_prompt(name, kwargs, start_marker, start):
    output_format = build_chat_prompt([make_user_turn("Hi <think>")], name, template_kwargs=kwargs).output_format
    assert (REASONING_FORMATS[output_format.reasoning_format].opener, output_format.start_state) == (
        start_marker,
        start,
    )


def test_a_last_assistant_message_is_continued():
    assert chat_text([make_user_turn("Count"), make_assistant_turn("One, ")], continue_final_message=True).endswith(
        "assistant\nOne, "
    )
    assert (
        build_chat_prompt(
            [make_user_turn("Count"), make_assistant_turn("One, ")], QWEN3, continue_final_message=True
        ).output_format.start_state
        == "content"
    )


@pytest.mark.parametrize("name", [QWEN3, "Qwen3.5-4B"])
def test_a_message_truncated_in_its_reasoning_continues_the_reasoning(name):
    messages = [make_user_turn("Count"), {**make_assistant_turn(""), "reasoning_content": "First I"}]
    assert chat_text(messages, name, continue_final_message=True).endswith("assistant\n<think>\nFirst I")
    assert build_chat_prompt(messages, name, continue_final_message=True).output_format.start_state == "reasoning"


def test_a_template_without_tool_support_gets_tools_in_the_hermes_format():
    text = chat_text([make_system_turn("Be brief."), *TOOL_TURNS], tools=[WEATHER])
    assert text.startswith("<|im_start|>system\nBe brief.\n\nYou can call")
    assert text.endswith(
        'assistant\n<tool_call>\n{"name": "weather", "arguments": {"city": "Århus"}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\nDrizzle\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_template_that_omits_past_calls_keeps_its_own_tool_prompt():
    source = '{{ tools }} Write <tool_call>\n{"name": ...} {% for m in messages %}{{ m.content }}{% endfor %}'
    text = get_tokenizer("byte-level").decode(tokenize_with_source(source, TOOL_TURNS, tools=[WEATHER]).tokens, False)
    assert "Today's <weather>" in text and "You can call" not in text
    assert '{"name": "weather", "arguments": {"city": "Århus"}}' in text and "<tool_response>\nDrizzle" in text


@pytest.mark.parametrize("name", [None, QWEN3, LLAMA3, NEMO])
def test_tool_choice_none_omits_the_tools(name):
    text = chat_text(TOOL_TURNS, name, tools=[WEATHER, CLOCK], tool_choice="none")
    assert "Drizzle" in text and "clock" not in text
    assert not build_chat_prompt(TOOL_TURNS, name, tools=[WEATHER], tool_choice="none").output_format.tool_names


def test_tools_that_a_template_omits_are_rejected():
    with pytest.raises(RequestError, match="omits the tool weather"):
        tokenize_with_source("{% for m in messages %}{{ m.role }}{% endfor %}", [make_user_turn("Hi")], tools=[WEATHER])


def test_a_system_prompt_that_a_template_would_drop_joins_the_first_user_turn():
    source = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    assert (
        get_tokenizer("byte-level").decode(
            tokenize_with_source(source, [make_system_turn("A"), make_user_turn("B")]).tokens, False
        )
        == "A\n\nB"
    )


def test_mistral_takes_the_call_ids_that_clients_send():
    turns = [TOOL_TURNS[0], {**TOOL_TURNS[1], "tool_calls": [{**CALL, "id": "call_1"}]}]
    text = chat_text([*turns, {**TOOL_TURNS[2], "tool_call_id": "call_1"}], NEMO, tools=[WEATHER])
    called, answered = re.findall(r'id": "(\w+)"', text)
    assert called == answered


def test_an_exception_raised_by_a_template_is_a_400_with_its_message():
    with pytest.raises(RequestError, match="Only French") as raised:
        tokenize_with_source("{{ raise_exception('Only French') }}", [make_user_turn("Hi")])
    assert get_error_status(raised.value) == 400


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.json }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'README.md' %}", "no loader"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("\n{% if %}", "line 2"),
        ("", "no tokens"),
    ],
)
def test_a_bad_template_is_a_400(source, reason):
    with pytest.raises(RequestError, match=reason) as raised:
        tokenize_with_source(source, [make_user_turn("Hi")])
    assert get_error_status(raised.value) == 400


def test_a_template_cannot_define_a_hook_that_a_library_calls():
    source = "{% macro hook() %}called{% endmacro %}{{ namespace(__html__=hook) | escape }}"
    assert ChatTemplate(source, {}).render([], [], {}) != "called"


def test_nothing_that_a_template_changes_reaches_the_next_request():
    source = "{% for m in messages %}{{ dict.update(m, content='changed') }}{% endfor %}{{ tools }}"
    tokenize_with_source(source, [make_user_turn("Hi")], template_kwargs={"bos_token": "changed"})
    assert ChatTemplate(read_template_source(QWEN3), {}).tool_support.call_format == "hermes"
    assert "changed" not in chat_text([make_user_turn("Hi")], LLAMA3)


@pytest.mark.parametrize(
    ("source", "contents"),
    [
        ("{{ messages[0].content }}{{ messages[1].content }}", ["<|im_", "end|>"]),
        ("{{ messages[0].content.replace('/think', '') }}", ["<|im_/thinkend|>"]),
        ("{{ messages[0].content.split('</think>') | join }}", ["<|im_</think>end|>"]),
        ("{{ messages[0].content | lower }}", ["<|IM_END|>"]),
        ("{{ messages | tojson(ensure_ascii=true) }} {{ messages }}", ["<|im_end|>"]),
    ],
)
def test_a_template_that_joins_or_edits_text_makes_no_control_token_of_it(source, contents):
    tokenizer = get_tokenizer("byte-level")
    ids = tokenize_with_source(source + "<|im_start|>", list(map(make_user_turn, contents))).tokens
    assert [id for id in ids if id in tokenizer.control_tokens.values()] == [tokenizer.control_tokens["<|im_start|>"]]
    assert "1342" not in tokenizer.decode(ids, False) and tokenizer.decode(ids, False).isascii()
