"""With every real template, the labels cover the assistant's text and arguments, and no other message's text."""

import random
import re
from itertools import count

import pytest

from server.samples.assistant_spans import RenderedConversation
from server.tokenization.chat_history import normalize_messages, normalize_tools
from server.tokenization.history_rewrites import FILLER_TEXT
from tests.tokenization.random_histories import TOOLS
from tests.tokenization.test_histories import (
    CHAT_TEMPLATES,
    GEMMA2,
    GEMMA4,
    GPT_OSS,
    MINISTRAL,
    QUESTION,
    build_calls,
    build_result,
)
from tests.tokenization.vocabularies import get_template

CONTROL_PATTERN = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\]|\[e~\[)")  # most templates have no vocabulary here
WORD_PATTERN = re.compile(r"(?:LABELLED|IGNORED)\d+X")
TEXT_FORMATS = ["{}", "{}", " {}\n", '{{"key": "{}"}}', "<b>{}</b>"]


def render_conversation(name, messages, tools=TOOLS):
    template = get_template(name)
    messages, tools = template.adapt_messages(normalize_messages(messages), normalize_tools(tools))
    return RenderedConversation(
        messages,
        template.render(messages, tools, {}, False),
        lambda subset, add_generation_prompt: template.render(subset, tools, {}, add_generation_prompt),
        CONTROL_PATTERN,
        template.reasoning_markers and template.reasoning_markers[1],
    )


def get_labelled_texts(conversation):
    return [conversation.text[start:end] for start, end in conversation.iter_assistant_spans(len(conversation.text))]


def build_random_conversation(rng):
    """Each text is a unique word that says whether it must be labelled."""
    indices = count()

    def build_word(weight=0):
        return rng.choice(TEXT_FORMATS).format(f"{'LABELLED' if weight else 'IGNORED'}{next(indices)}X")

    def build_assistant_turn(call_count):
        weight = int(rng.random() < 0.75)
        calls = [
            {"id": f"call{next(indices):05}", "function": {"name": name, "arguments": {"text": build_word(weight)}}}
            for name in rng.choices(["save", "load"], k=call_count)
        ]
        message = {"role": "assistant", "tool_calls": calls, "weight": rng.choice([None, 1]) if weight else 0}
        message["content"] = build_word(weight) if rng.random() < (0.5 if calls else 0.95) else ""
        if (calls or message["content"]) and rng.random() < 0.5:
            message["reasoning_content"] = build_word(weight)
        return [message, *({"role": "tool", "tool_call_id": call["id"], "content": build_word()} for call in calls)]

    messages = [{"role": "system", "content": build_word()}] if rng.random() < 0.5 else []
    for _ in range(rng.randint(1, 2)):
        messages.append({"role": "user", "content": build_word()})
        for _ in range(rng.choice([0, 1, 1, 2])):
            messages += build_assistant_turn(rng.randint(1, 2))
        if rng.random() < 0.9:
            messages += build_assistant_turn(0)
    return messages


@pytest.mark.parametrize("name", CHAT_TEMPLATES)
def test_only_the_assistants_text_is_labelled_in_random_conversations(name):
    rng = random.Random(name)
    for _ in range(8):
        messages = build_random_conversation(rng)
        conversation = render_conversation(name, messages, rng.choice([TOOLS, TOOLS, []]))
        labelled = "\n".join(get_labelled_texts(conversation))
        expected = [word for word in WORD_PATTERN.findall(conversation.text) if word.startswith("LABELLED")]
        assert WORD_PATTERN.findall(labelled) == expected, conversation.text
        assert FILLER_TEXT not in labelled, conversation.text


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (GEMMA4, ["<|tool_call>call:save{}<tool_call|><|tool_response>", "Wait.<turn|>"]),
        (
            GPT_OSS,
            [
                "<|channel|>analysis<|message|>Wait.<|end|>"
                "<|start|>assistant to=functions.save<|channel|>commentary json<|message|>{}<|call|>"
            ],
        ),
    ],
)
def test_a_call_is_labelled_with_its_markers(name, expected):
    call = {"id": "call_1", "function": {"name": "save", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Question"},
        {"role": "assistant", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Result"},
    ]
    assert get_labelled_texts(render_conversation(name, messages)) == expected


def test_merged_messages_of_different_weights_are_an_error():
    answers = [{"role": "assistant", "content": "Answer", "weight": weight} for weight in (0, 1)]
    with pytest.raises(ValueError, match="weight"):
        get_labelled_texts(render_conversation(GEMMA2, [{"role": "user", "content": "Question"}, *answers], []))


def test_filler_content_is_not_labelled():
    question, empty = {"role": "user", "content": "Question"}, {"role": "assistant", "content": ""}
    conversation = render_conversation(MINISTRAL, [question, empty, question], [])
    assert FILLER_TEXT in conversation.text
    assert get_labelled_texts(conversation) == []
    with pytest.raises(ValueError, match="reasoning"):
        get_labelled_texts(render_conversation(MINISTRAL, [question, {**empty, "reasoning_content": "Thought"}], []))


@pytest.mark.parametrize("name", ["CohereForAI-c4ai-command-r7b-12-2024-tool_use", "Kimi-K2-Thinking", "tencent-Hy3"])
def test_the_header_of_a_result_is_not_labelled(name):
    messages = [
        QUESTION,
        build_calls("save"),
        build_result("save"),
        {"role": "assistant", "content": "Answer"},
        QUESTION,
    ]
    call_text = get_labelled_texts(render_conversation(name, messages))[0]
    assert call_text.endswith(("<|END_OF_TURN_TOKEN|>", "<|im_end|>", "<\uff5chy_eos:opensource\uff5c>"))
    assert not re.search("START_TOOL_RESULT|Return of|tool_responses", call_text)
