"""Grammars for JSON content and tool calls. Sampled outputs are parsed, and checked by an independent validator."""

import json
from itertools import product

import jsonschema
import pytest

from server.errors import RequestError
from server.http.http_errors import get_error_status
from server.tokenization import grammar_checks, json_grammar
from tests.tokenization.constrained_sampling import is_accepted, sample_output
from tests.tokenization.samples import CLOCK, WEATHER, make_tool, make_user_turn
from tests.tokenization.vocabularies import MARKER_VOCABULARIES, build_chat_prompt, get_tokenizer

PAIR = {
    "type": "object",
    "properties": {"a": {"enum": [1, "<think>"]}, "b": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
STRICT_TOOLS = [{"function": {**each["function"], "strict": True}} for each in (WEATHER, CLOCK)]
TEMPLATES = [
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "meta-llama-Llama-3.1-8B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "openai-gpt-oss-120b",
]
# In llama-spm the markers are ordinary text.
MODELS = [*product(TEMPLATES, ["llama-spm", *MARKER_VOCABULARIES]), ("google-gemma-4-31B-it", "gemma-4")]


@pytest.mark.parametrize("vocabulary", MARKER_VOCABULARIES)
def test_special_tokens_are_referenced_by_id(vocabulary):
    prompt = build_chat_prompt(
        [make_user_turn("Hi")], "Qwen-Qwen3-0.6B", vocabulary, tools=[CLOCK], tool_choice="required"
    )
    for marker in ("<think>", "</think>", "<tool_call>", "</tool_call>"):
        assert f"<[{get_tokenizer(vocabulary).added_tokens[marker]}]>" in prompt.grammar


def check_calls(calls):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in (WEATHER, CLOCK)}
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), {**schemas[name], "additionalProperties": False})


@pytest.mark.parametrize(("name", "vocabulary"), MODELS)
def test_content_satisfies_the_schema_after_any_reasoning(name, vocabulary):
    prompt = build_chat_prompt([make_user_turn("Hi")], name, vocabulary, json_schema=PAIR)
    for seed in range(8):
        jsonschema.validate(json.loads(sample_output(prompt, vocabulary, seed).content), PAIR)


@pytest.mark.parametrize(("name", "vocabulary"), MODELS)
def test_a_required_call_is_made_with_valid_arguments(name, vocabulary):
    required = build_chat_prompt(
        [make_user_turn("Hi")], name, vocabulary, tools=[WEATHER, CLOCK], tool_choice="required"
    )
    named = build_chat_prompt(
        [make_user_turn("Hi")], name, vocabulary, tools=[WEATHER, CLOCK], tool_choice={"function": {"name": "clock"}}
    )
    for seed in range(6):
        output = sample_output(required, vocabulary, seed)
        assert output.calls and not output.content
        check_calls(output.calls)
        assert [name for name, _ in sample_output(named, vocabulary, seed).calls] == ["clock"]


@pytest.mark.parametrize(("name", "vocabulary"), MODELS)
def test_strict_tools_leave_the_choice_free_but_not_the_arguments(name, vocabulary):
    prompt = build_chat_prompt([make_user_turn("Hi")], name, vocabulary, tools=STRICT_TOOLS)
    outputs = [sample_output(prompt, vocabulary, seed) for seed in range(30)]
    check_calls(call for output in outputs for call in output.calls)
    assert any(output.content and not output.calls for output in outputs)
    assert any(output.calls for output in outputs) or prompt.output_format.tool_call_format == "llama3"


def build_closed_schema(required=True, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) * required}


@pytest.mark.parametrize(
    ("schema", "value", "is_multi_line"),
    [
        (build_closed_schema(a={"type": ["integer", "null"]}, b={"enum": [[1], 2]}), {"a": 1, "b": 2}, False),
        (
            build_closed_schema(a={"$ref": "#/$defs/b"}) | {"$defs": {"b": build_closed_schema(b={"type": "string"})}},
            {"a": {"b": ""}},
            False,
        ),
        (build_closed_schema(a={"anyOf": [{"type": "string"}, {"type": "null"}]}), {"a": None}, False),
        ({"type": "object"}, {"a": [1, {"b": 2}]}, True),
        ({}, {"a": 1}, True),
        (build_closed_schema(False, a={"type": "integer"}), {"a": 1}, True),
        (build_closed_schema(a={}), {"a": [1]}, True),
        (build_closed_schema(a={"type": "array", "items": {"type": "string"}}), {"a": ["b", "c"]}, True),
        (build_closed_schema(a={"$ref": "#/$defs/b"}) | {"$defs": {"b": {"type": "array"}}}, {"a": [1]}, True),
        ({"allOf": [{"type": "array"}]}, [1], True),
    ],
)
def test_json_may_break_lines_if_the_model_has_a_choice_after_a_bracket(schema, value, is_multi_line):
    """On one line, SmolLM2-360M answers "List three planets" with [], and starts open objects with the key ""."""
    prompt = build_chat_prompt([make_user_turn("Hi")], "Qwen-Qwen2.5-7B-Instruct", "qwen35", json_schema=schema)
    assert is_accepted(prompt, "qwen35", json.dumps(value))
    for indent in (2, 4, "\t"):
        assert is_accepted(prompt, "qwen35", json.dumps(value, indent=indent)) == is_multi_line


def test_whitespace_is_bounded():
    prompt = build_chat_prompt(
        [make_user_turn("Hi")], "Qwen-Qwen2.5-7B-Instruct", "qwen35", json_schema={"type": "object"}
    )
    assert not any(is_accepted(prompt, "qwen35", text) for text in ["{\n\n}", "{  }", "{\n" + " " * 41 + "}", "{}\n"])


def test_json_may_follow_reasoning():
    prompt = build_chat_prompt([make_user_turn("Hi")], "Qwen-Qwen3-0.6B", "qwen35", json_schema=PAIR)
    assert is_accepted(prompt, "qwen35", '{"a": 1, "b": [true, false]}')
    assert is_accepted(prompt, "qwen35", '<think>\nHm.\n</think>\n\n{"a": 1, "b": []}')
    assert not is_accepted(prompt, "qwen35", '\n{"a": 1, "b": []}')


def test_a_schema_beside_tools_allows_either():
    prompt = build_chat_prompt(
        [make_user_turn("Hi")], "Qwen-Qwen2.5-7B-Instruct", "qwen35", json_schema=PAIR, tools=[CLOCK]
    )
    assert is_accepted(prompt, "qwen35", '{"a": 1, "b": []}')
    assert is_accepted(prompt, "qwen35", '<tool_call>\n{"name": "clock", "arguments": {"zone": 1}}\n</tool_call>')
    assert not is_accepted(prompt, "qwen35", "Hello")


def test_a_schema_that_refers_to_itself_is_enforced():
    schema = {"type": "array", "items": {"$ref": "#"}}
    prompt = build_chat_prompt([make_user_turn("Hi")], "Qwen-Qwen2.5-7B-Instruct", "qwen35", json_schema=schema)
    assert is_accepted(prompt, "qwen35", "[[], [[]]]")
    assert not is_accepted(prompt, "qwen35", "[[1]]")


def test_an_object_gets_only_the_properties_that_it_names():
    def accepts_text(schema, text):
        return is_accepted(
            build_chat_prompt([make_user_turn("Hi")], "Qwen-Qwen2.5-7B-Instruct", "qwen35", json_schema=schema),
            "qwen35",
            text,
        )

    a, b = ({"type": "object", "properties": {name: {"type": "integer"}}} for name in "ab")
    listed = {"type": "array", "items": {"$ref": "#/$defs/a"}, "$defs": {"a": a}}
    assert accepts_text(listed, '[{"a": 1}]') and not accepts_text(listed, '[{"a": 1, "b": 2}]')
    for schema in [
        {"type": "object"},
        {**a, "additionalProperties": True},
        {**a, "required": ["b"]},
        {"allOf": [a, b]},
    ]:
        assert accepts_text(schema, '{"a": 1, "b": 2}')


def test_a_model_with_no_native_format_makes_one_required_call():
    call = '<tool_call>\n{"name": "clock", "arguments": {"zone": 1}}\n</tool_call>'
    for name, parallel in [("Qwen-Qwen2.5-7B-Instruct", True), ("microsoft-Phi-3.5-mini-instruct", False)]:
        prompt = build_chat_prompt([make_user_turn("Hi")], name, "qwen35", tools=[CLOCK], tool_choice="required")
        assert is_accepted(prompt, "qwen35", call) and is_accepted(prompt, "qwen35", f"{call}\n{call}") == parallel


def test_the_bounds_of_a_64_bit_integer_are_enforced():
    schema = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    prompt = build_chat_prompt([make_user_turn("Hi")], "Qwen-Qwen2.5-7B-Instruct", "qwen35", json_schema=schema)
    assert is_accepted(prompt, "qwen35", "-123456789012")
    assert not is_accepted(prompt, "qwen35", str(2**63))


def build_nested_schema(depth):
    return {"type": "array", "items": build_nested_schema(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": "(?<=a)b"},
        {"type": "string", "pattern": "(["},
        {"type": "string", "format": "no-such-format"},
        {"type": "array", "uniqueItems": True},
        {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
        {"oneOf": [{"type": "integer"}, {"type": "number"}]},
        {"not": {"type": "string"}},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"type": "nothing"},
        {"type": "object", "minProperties": 2},
        {"enum": [2**60 + 1]},
        {"type": "integer", "minimum": 2**60 + 1},
        {"$ref": "#"},
        {"properties": {"a": {"$ref": "#/properties/a"}}, "required": ["a"], "type": "object"},
        {"$ref": "#/$defs/missing"},
        {"$ref": "other.json"},
        build_nested_schema(200),
    ],
    ids=lambda schema: str(schema)[:50],
)
def test_a_schema_that_cannot_be_enforced_is_rejected(schema):
    with pytest.raises(RequestError, match=r"at \$") as raised:
        build_chat_prompt([make_user_turn("Hi")], json_schema=schema)
    assert (get_error_status(raised.value), raised.value.param) == (400, "json_schema")


def test_a_short_schema_is_checked_once_and_a_long_one_is_not_cached(monkeypatch):
    def count_checks(schema):
        checked_grammars.clear()
        build_chat_prompt([make_user_turn("Hi")], json_schema=schema)
        return len(checked_grammars)

    checked_grammars = []
    monkeypatch.setattr(json_grammar, "check_generation", lambda grammar: checked_grammars.append(grammar))
    short_schema = PAIR | {"description": "In no other test"}
    long_schema = PAIR | {"description": "a" * grammar_checks.MAX_CACHED_GRAMMAR_LENGTH}
    assert list(map(count_checks, [short_schema, short_schema, long_schema, long_schema])) == [1, 0, 1, 1]


def test_the_error_for_a_strict_tool_names_the_tool():
    odd_tool = {"function": {**make_tool("odd", "", a={"pattern": "(["})["function"], "strict": True}}
    with pytest.raises(RequestError, match="tool odd"):
        build_chat_prompt([make_user_turn("Hi")], tools=[CLOCK, odd_tool], tool_choice="required")


def test_the_error_for_too_many_optional_properties_names_the_limit():
    def build_prompt(count):
        schema = build_closed_schema(False, **{f"field_{index}": {"type": "integer"} for index in range(count)})
        return build_chat_prompt([make_user_turn("Hi")], json_schema=schema)

    assert build_prompt(500).grammar
    with pytest.raises(RequestError, match="may have 500 optional properties"):
        build_prompt(501)
