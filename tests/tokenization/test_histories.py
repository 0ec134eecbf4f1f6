"""Any history is accepted, all of its text reaches the prompt, and other histories keep their exact tokens."""

import random

import pytest

from server.tokenization.chat_history import normalize_messages, normalize_tools
from server.tokenization.chat_template import ChatTemplate
from tests.tokenization.random_histories import TOOLS, build_random_history, find_words
from tests.tokenization.samples import make_assistant_turn, make_system_turn, make_user_turn
from tests.tokenization.test_chat_template import DOCUMENTED_TEMPLATES, GEMMA2, LLAMA3, NEMO, QWEN3, REAL_TEMPLATES
from tests.tokenization.vocabularies import build_chat_prompt, chat_text, get_template, get_tokenizer

CHAT_TEMPLATES = [name for name in REAL_TEMPLATES if name not in DOCUMENTED_TEMPLATES]
QWEN35, SMOLLM3, GPT_OSS, GEMMA4 = (
    "Qwen3.5-4B",
    "HuggingFaceTB-SmolLM3-3B",
    "openai-gpt-oss-120b",
    "google-gemma-4-31B-it",
)
MINISTRAL = "mistralai-Ministral-3-14B-Reasoning-2512"
QUESTION = make_user_turn("Question")
THINKING_OFF = {"reasoning_effort": "none", "enable_thinking": False}


def build_calls(*names, has_ids=True, **fields):
    calls = [
        {"id": f"call_{name}" if has_ids else None, "function": {"name": name, "arguments": "{}"}} for name in names
    ]
    return {"role": "assistant", "tool_calls": calls, **fields}


def build_result(name, content="Result", **fields):
    return {"role": "tool", "tool_call_id": f"call_{name}", "content": content, **fields}


@pytest.mark.parametrize("name", CHAT_TEMPLATES)
def test_all_text_of_a_random_history_is_in_the_prompt(name):
    rng = random.Random(name)
    for _ in range(40):
        history = build_random_history(rng)
        text = chat_text(history, name, tools=rng.choice([[], TOOLS]))
        assert [word for word in find_words(history) if word not in text] == [], history


@pytest.mark.parametrize("name", [name for name in CHAT_TEMPLATES if name != "IFM-K2-Horizon"])
def test_an_alternating_history_is_not_rewritten(name):
    messages = normalize_messages([QUESTION, make_assistant_turn("Answer"), make_user_turn("More")])
    assert get_template(name).adapt_messages(messages, [], add_generation_prompt=True) == (messages, [])


def test_a_template_that_renders_everything_gets_the_history_unchanged():
    history = [
        make_assistant_turn("Hi"),
        make_system_turn("A"),
        QUESTION,
        QUESTION,
        build_calls("save", "load", has_ids=False, content="B"),
    ]
    messages, tools = normalize_messages([*history, build_result("absent"), QUESTION]), normalize_tools(TOOLS)
    assert get_template(QWEN3).adapt_messages(messages, tools, add_generation_prompt=True) == (messages, tools)


def test_a_template_is_probed_once(monkeypatch):
    chat_template = ChatTemplate(get_template(NEMO).source, get_tokenizer("byte-level").special_tokens)
    chat_template.adapt_messages(normalize_messages([QUESTION]), [])
    monkeypatch.setattr(chat_template, "_compiled", None)  # any further rendering fails
    assert len(chat_template.adapt_messages(normalize_messages([QUESTION, QUESTION]), [])[0]) == 1


@pytest.mark.parametrize("name", [None, SMOLLM3, GEMMA2, LLAMA3, MINISTRAL, "Mistral-Small-3.2-24B-Instruct-2506"])
def test_each_prompt_of_an_agent_extends_the_previous_one(name):
    turns = [
        [
            make_system_turn("A"),
            {"role": "developer", "content": "B"},
            make_assistant_turn("Greeting"),
            QUESTION,
            QUESTION,
            make_system_turn("C"),
        ],
        [build_calls("save", "load", content="D"), build_result("save"), build_result("load"), make_system_turn("E")],
        [build_calls("save", has_ids=False), {"role": "tool", "content": "F"}, make_user_turn("G")],
        [make_assistant_turn("H"), make_system_turn("I"), make_user_turn("J")],
    ]
    history, previous = [], ""
    for turn in turns:
        history += turn
        text = chat_text(history, name)
        assert text.startswith(previous)
        previous = text


def test_a_later_system_message_joins_a_tool_result_and_keeps_the_reasoning_before_it():
    history = [QUESTION, build_calls("save", reasoning="Thought"), build_result("save"), make_system_turn("Reminder")]
    text = chat_text(history, QWEN35, tools=TOOLS)
    assert "Result\n\nReminder\n</tool_response>" in text and "Thought" in text


def test_repeated_roles_are_merged():
    text = chat_text(
        [
            make_system_turn("A"),
            QUESTION,
            make_user_turn("B"),
            make_assistant_turn("C"),
            make_assistant_turn("D"),
            QUESTION,
        ],
        GEMMA2,
    )
    assert "user\nA\n\nQuestion\n\nB<end_of_turn>" in text and "model\nC\n\nD<end_of_turn>" in text


def test_mistral_nemo_keeps_its_system_prompt_in_a_tool_loop():
    history = [make_system_turn("Rules"), QUESTION]
    text = chat_text([*history, build_calls("save"), build_result("save")], NEMO, tools=TOOLS)
    assert text.startswith(chat_text(history, NEMO, tools=TOOLS))


@pytest.mark.parametrize("name", [GEMMA4, GPT_OSS, "CohereForAI-c4ai-command-r7b-12-2024-tool_use"])
def test_results_without_ids_answer_the_calls_by_name_or_else_in_order(name):
    def render_results(calls, *results):
        return chat_text([QUESTION, calls, *results], name, tools=TOOLS)

    saved, loaded = {"role": "tool", "content": "A"}, {"role": "tool", "content": "B"}
    calls, bare_calls = build_calls("save", "load"), build_calls("save", "load", has_ids=False)
    linked = [build_result("save", "A"), build_result("load", "B")]
    assert render_results(bare_calls, saved, loaded) == render_results(calls, *linked)
    assert render_results(bare_calls, {**loaded, "name": "load"}, saved) == render_results(calls, *linked[::-1])


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
@pytest.mark.parametrize("name", [GPT_OSS, GEMMA4, "deepseek-ai-DeepSeek-V3.2", "MiniMax-M2", QWEN35, MINISTRAL])
def test_reasoning_beside_a_call_is_kept_under_either_key(name, key):
    calls = build_calls("save", **{"reasoning_content": "", key: "Thought"})
    options = {"tools": TOOLS, "template_kwargs": {"enable_thinking": True}}
    text = chat_text([QUESTION, calls, build_result("save")], name, **options)
    assert text.count("Thought") == 1 and "'thinking'" not in text


@pytest.mark.parametrize("name", [None, QWEN35, GEMMA4, MINISTRAL, GPT_OSS, "moonshotai-Kimi-K2"])
def test_images_in_results_and_system_messages_keep_their_order(name):
    def add_image(text):
        return [{"type": "text", "text": text}, {"type": "image"}]

    history = [make_system_turn(add_image("A")), make_user_turn(add_image("B")), build_calls("save")]
    history.append(build_result("save", add_image("Result")))
    prompt = build_chat_prompt(history, name, tools=TOOLS, media_layouts=[[2], [3], [4]])
    assert [(index, spans[0][1]) for index, spans in prompt.media_spans] == [(0, 2), (1, 3), (2, 4)]
    assert "Result" in get_tokenizer("byte-level").decode(prompt.tokens[: prompt.media_spans[2][1][0][0]], False)


def test_an_image_follows_its_result_when_results_are_reordered():
    image = [{"type": "image"}]
    history = [QUESTION, build_calls("save"), build_result("absent", image), build_result("save", image)]
    prompt = build_chat_prompt(history, GPT_OSS, media_layouts=[[2], [3]])
    assert [(index, spans[0][1]) for index, spans in prompt.media_spans] == [(1, 3), (0, 2)]


@pytest.mark.parametrize("continues", [False, True])
@pytest.mark.parametrize("options", [{}, {"json_schema": {"type": "object"}}])
def test_an_empty_last_assistant_message_has_no_effect(continues, options):
    prompt = build_chat_prompt([QUESTION, make_assistant_turn("")], QWEN35, continue_final_message=continues, **options)
    assert prompt == build_chat_prompt([QUESTION], QWEN35, **options)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ByteDance-Seed-OSS", "your thinking budget is 0"),
        ("MiniMax-M3", "Current thinking mode: disabled"),
        ("NVIDIA-Nemotron-Nano-v2", "Assistant\n<think></think>"),
        ("IFM-K2-Horizon", "<ifm|think_faster>\n</ifm|think_faster>"),
        ("tencent-Hy3", "reasoning_effort:no_think"),
        ("MiniMax-M2", "<think>\n</think>"),
    ],
)
def test_reasoning_effort_none_turns_thinking_off(name, expected):
    assert expected in chat_text([QUESTION], name, template_kwargs=THINKING_OFF)
    assert build_chat_prompt([QUESTION], name, template_kwargs=THINKING_OFF).output_format.start_state == "content"


def test_gpt_oss_gets_its_lowest_effort_for_none():
    assert "Reasoning: low" in chat_text([QUESTION], GPT_OSS, template_kwargs=THINKING_OFF)


@pytest.mark.parametrize("name", CHAT_TEMPLATES)
def test_every_reasoning_effort_is_accepted(name):
    for effort in ("none", "minimal", "low", "medium", "high", "xhigh"):
        template_kwargs = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        start_state = build_chat_prompt([QUESTION], name, template_kwargs=template_kwargs).output_format.start_state
        assert effort != "none" or start_state != "reasoning"
