"""Each row of the format table against a real template: detection, parsing, and the grammar in both directions."""

import json
import random
import re

import jsonschema
import pytest
from msgspec.structs import replace

from server.errors import RequestError
from server.http.http_errors import get_error_status
from server.output.format_table import TOOL_CALL_FORMATS
from server.output.output_processor import OutputProcessor
from server.tokenization.chat_history import normalize_messages
from tests.output.outputs import join_deltas, parse_chunks, split_randomly
from tests.tokenization.constrained_sampling import (
    create_matcher,
    encode_exactly,
    is_accepted,
    load_engine_vocabulary,
    sample_output,
)
from tests.tokenization.vocabularies import MARKER_VOCABULARIES, build_chat_prompt, get_template, get_tokenizer

TEMPLATES_BY_FORMAT = {
    "qwen-xml": ["Qwen3.5-4B", "Qwen3-Coder", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "StepFun3.5-Flash", "LFM3"],
    "glm": ["GLM-4.7-Flash", "GLM-4.6", "inclusionai-ling-3.0-flash", "poolside-Laguna-XS-2.1", "Spark2.5"],
    "hermes": ["Qwen-Qwen3-0.6B", "ibm-granite-granite-4.0"],
    "llama3": ["meta-llama-Llama-3.1-8B-Instruct"],
    "mistral-call-id": ["Mistral-Small-3.2-24B-Instruct-2506"],
    "mistral-args": ["mistralai-Ministral-3-14B-Reasoning-2512"],
    "mistral": ["mistralai-Mistral-Nemo-Instruct-2407"],
    "harmony": ["openai-gpt-oss-120b", "llm-jp-llm-jp-4.1-8b-thinking"],
    "gemma-4": ["google-gemma-4-31B-it"],
    "deepseek-r1": ["deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"],
    "deepseek-v3.1": ["deepseek-ai-DeepSeek-V3.1"],
    "deepseek-v3.2": ["deepseek-ai-DeepSeek-V3.2"],
    "deepseek-v4": ["deepseek-ai-DeepSeek-V4", "deepseek-ai-DeepSeek-V4-Flash-0731"],
    "kimi-k2": ["Kimi-K2-Thinking", "Kimi-K2-Instruct", "moonshotai-Kimi-K2"],
    "kimi-k3": ["Kimi-K3"],
    "minimax-m1": ["MiniMax-M1"],
    "minimax-m2": ["MiniMax-M2"],
    "minimax-m3": ["MiniMax-M3"],
    "lfm2": ["LFM2.5-8B-A1B", "LFM2-8B-A1B", "LFM2.5-Instruct", "LFM2.5-VL"],
    "granite-3": ["ibm-granite-granite-3.3-2B-Instruct"],
    "seed-oss": ["ByteDance-Seed-OSS"],
    "command-r7b": ["CohereForAI-c4ai-command-r7b-12-2024-tool_use", "Cohere2MoE"],
    "command-r": ["CohereForAI-c4ai-command-r-plus-tool_use"],
    "k2-horizon": ["IFM-K2-Horizon"],
    "hy3": ["tencent-Hy3"],
    "nemotron-2": ["NVIDIA-Nemotron-Nano-v2"],
    "apertus": ["Apertus-8B-Instruct"],
}
ALL_TEMPLATES = [name for names in TEMPLATES_BY_FORMAT.values() for name in names]
FIRST_TEMPLATES = [names[0] for names in TEMPLATES_BY_FORMAT.values()]
VOCABULARIES = ["no markers", *MARKER_VOCABULARIES]
QUESTION = {"role": "user", "content": "QUESTION"}


def build_object_schema(required=None, **properties):
    properties = {key: {**schema, "description": key} for key, schema in properties.items()}
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def build_tool(name, parameters, strict=True):
    function = {"name": name, "description": "Does it", "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
# The keys are in alphabetical order, in which Gemma 4 writes them.
SAVE_SCHEMA = build_object_schema(
    ["count", "text"],
    count=INTEGER,
    digits=STRING,
    flag={"type": "boolean"},
    level={"type": "string", "enum": ["1", "two words"]},
    point=build_object_schema(["x"], label=STRING, x={"type": "number"}),
    rows={"type": "array", "items": STRING},
    text=STRING,
)
TOOLS = [build_tool("save", SAVE_SCHEMA), build_tool("save.all-2", build_object_schema())]
# Every value is bounded, so that random sampling ends.
SHORT_STRING = {"type": "string", "maxLength": 4}
SAMPLED_SCHEMA = build_object_schema(
    ["code", "rows"],
    code={"type": "string", "pattern": "^[a-c0-9]{2}$"},
    count={"type": "integer", "minimum": -3, "maximum": 12},
    day={"type": "string", "format": "date"},
    either={"anyOf": [SHORT_STRING, {"type": "integer", "minimum": 10, "maximum": 20}, {"type": "null"}]},
    fixed={"type": "object", "const": {"a": [1, "b"]}},
    flag={"type": "boolean"},
    level={"$ref": "#/$defs/level"},
    rows={"type": "array", "items": {"$ref": "#/$defs/row"}, "minItems": 1, "maxItems": 2},
    text=STRING,
) | {"$defs": {"level": {"enum": ["1", "two"]}, "row": build_object_schema(["y"], x=SHORT_STRING, y={"const": 1.5})}}


def generate_arguments(rng, alphabet):
    def generate_text():
        return "".join(rng.choices(alphabet, k=rng.randrange(6)))

    arguments = {
        "count": rng.randint(-(10**9), 10**9),
        "digits": rng.choice(["007", "12", "true", "[1]"]),
        "flag": rng.random() < 0.5,
        "level": rng.choice(["1", "two words"]),
        "point": rng.choice([{"x": -0.5}, {"label": generate_text(), "x": 3}]),
        "rows": [generate_text() for _ in range(rng.randrange(3))],
        "text": generate_text(),
    }
    return {key: value for key, value in arguments.items() if key in SAVE_SCHEMA["required"] or rng.random() < 0.6}


def render_history(name, calls, **message_fields):
    tool_calls = [
        {"id": f"a1b2c3d4{index}", "function": {"name": function_name, "arguments": arguments}}
        for index, (function_name, arguments) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": tool_calls}
    results = [{"role": "tool", "content": "RESULT", "tool_call_id": call["id"]} for call in tool_calls]
    messages = normalize_messages([QUESTION, message | message_fields, *results])
    return get_template(name).render(*get_template(name).adapt_messages(messages, TOOLS), {})


def render_calls(name, calls):
    """Return the calls as the template writes them in a history, and nothing around them."""
    call_format = TOOL_CALL_FORMATS[get_template(name).tool_support.call_format]
    text = render_history(name, calls).partition("QUESTION")[2].partition("RESULT")[0]
    if call_format.message_patterns:
        return text.partition("<|call|>")[0].rpartition("<|start|>assistant")[2]
    start = text.index("{" if call_format.is_opener_optional else call_format.opener)
    last_word = re.split(r"\$[a-z_]+|\s", f"{call_format.call} {call_format.end}".replace("$gap", "").strip())[-1]
    if len(last_word) < 2:  # the format has no end marker
        text = re.split(r"<\|eot_id\|>|<\|im_end\|>|<\|end_of_text\|>", text[start:])[0]
        return re.sub(r', "id": "\w+"', "", text)  # Mistral Nemo's grammar leaves the id to the server
    return text[start : text.rindex(last_word) + len(last_word)]


def decode_calls(output):
    return [(name, json.loads(arguments)) for name, arguments in output.calls]


def test_every_format_has_a_template():
    assert TEMPLATES_BY_FORMAT.keys() == TOOL_CALL_FORMATS.keys()


@pytest.mark.parametrize(("expected", "names"), TEMPLATES_BY_FORMAT.items(), ids=TEMPLATES_BY_FORMAT)
def test_the_format_is_detected_from_the_template(expected, names):
    for name in names:
        prompt = build_chat_prompt([QUESTION], name, tools=TOOLS, tool_choice="required")
        assert prompt.output_format.tool_call_format == expected, name


@pytest.mark.parametrize("name", ALL_TEMPLATES)
def test_rendered_calls_parse_back_in_any_split_and_satisfy_the_grammar(name):
    rng = random.Random(name)
    # LFM2.5's templates write a string between quotes without escaping it.
    alphabet = ["a", " ", "é", "🦙", "<", "{", "\n", "1"] + ([] if "LFM2.5-" in name else [*"\"'\\,:]}\t", "</"])
    for vocabulary in VOCABULARIES:
        prompt = build_chat_prompt([QUESTION], name, vocabulary, tools=TOOLS, tool_choice="required")
        output_format = replace(prompt.output_format, tool_calls_only=False, strip_leading_space=False)
        reasoning = ""
        if output_format.start_state == "reasoning":
            reasoning = f"Hm.{get_template(name).reasoning_markers[1]}"
        for _ in range(4):
            calls = [("save", generate_arguments(rng, alphabet)), ("save.all-2", {})]
            calls = rng.sample(calls, 1 if output_format.single_tool_call else rng.randint(1, 2))
            text = reasoning + render_calls(name, calls)
            expected = parse_chunks(output_format, [text])
            assert (decode_calls(expected), expected.content) == (calls, ""), text
            assert (
                parse_chunks(output_format, text) == parse_chunks(output_format, split_randomly(text, rng)) == expected
            )

            processor = OutputProcessor(load_engine_vocabulary(vocabulary)[1], output_format)
            deltas = [delta for token in encode_exactly(text, vocabulary) for delta in processor.process_token(token)]
            assert join_deltas(deltas + processor.flush()) == expected and processor.has_complete_calls
            assert is_accepted(prompt, vocabulary, text), (vocabulary, text)


@pytest.mark.parametrize("name", FIRST_TEMPLATES)
def test_the_grammar_rejects_rendered_calls_that_violate_the_schema(name):
    prompt = build_chat_prompt([QUESTION], name, "control markers", tools=TOOLS, tool_choice="required")
    reasoning = get_template(name).reasoning_markers[1] if prompt.output_format.start_state == "reasoning" else ""

    def accepts_call(function_name="save", **arguments):
        text = render_calls(name, [(function_name, dict(sorted(arguments.items())))])
        return is_accepted(prompt, "control markers", reasoning + text)

    assert accepts_call(count=1, text="a")
    assert not accepts_call("load", count=1, text="a")
    assert not accepts_call(count=1)
    for violation in [{"count": "x"}, {"level": "3"}, {"point": {"label": "a"}}, {"other": 1}]:
        assert not accepts_call(**{"count": 1, "text": "a"} | violation), violation


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("name", FIRST_TEMPLATES)
def test_whatever_the_grammar_generates_parses_to_valid_calls(name, vocabulary):
    tools = [build_tool("save", SAMPLED_SCHEMA), TOOLS[1]]
    validators = {
        tool["function"]["name"]: jsonschema.Draft202012Validator(tool["function"]["parameters"]) for tool in tools
    }
    for tool_choice, seed_count in [({"function": {"name": "save"}}, 4), ("required", 2), ("auto", 4)]:
        prompt = build_chat_prompt([QUESTION], name, vocabulary, tools=tools, tool_choice=tool_choice)
        for seed in range(seed_count):
            output = sample_output(prompt, vocabulary, seed)
            assert output.calls or tool_choice == "auto"
            for function_name, arguments in decode_calls(output):
                validators[function_name].validate(arguments)


@pytest.mark.parametrize("name", FIRST_TEMPLATES)
def test_mutated_calls_parse_the_same_in_any_split(name):
    rng = random.Random(name)
    output_format = build_chat_prompt([QUESTION], name, tools=TOOLS).output_format
    output_format = replace(output_format, start_state="fresh")
    original = "So. " + render_calls(name, [("save", generate_arguments(random.Random(4), "a\"'\\\n"))])
    for _ in range(100):
        chunks = split_randomly(original, rng)
        chunks[rng.randrange(len(chunks))] = rng.choice(split_randomly(original, rng))
        text = "".join(chunks)
        expected = parse_chunks(output_format, [text])
        assert parse_chunks(output_format, text) == parse_chunks(output_format, chunks) == expected, text
        assert expected.calls or expected.content == text


@pytest.mark.parametrize("name", FIRST_TEMPLATES)
def test_a_string_argument_streams_before_it_ends(name):
    output_format = build_chat_prompt([QUESTION], name, tools=TOOLS).output_format
    text = render_calls(name, [("save", {"count": 1, "text": "FIRST SECOND"})]).partition(" SECOND")[0]
    info = replace(load_engine_vocabulary("no markers")[1], pieces=[text.encode()], control_token_ids=frozenset())
    processor = OutputProcessor(info, replace(output_format, start_state="fresh"))
    assert processor.process_token(0)[-1].text.endswith('"FIRST')
    processor.flush()
    assert not processor.has_complete_calls


@pytest.mark.parametrize("name", ["LFM2-8B-A1B", "ibm-granite-granite-3.3-2B-Instruct", "deepseek-ai-DeepSeek-V3.1"])
def test_markup_that_the_server_writes_is_control_tokens_but_a_users_is_text(name):
    opener = TOOL_CALL_FORMATS[get_template(name).tool_support.call_format].opener
    opener_id = get_tokenizer("control markers").control_tokens[opener]

    def count_openers(text):
        call = {"id": "1", "function": {"name": "save", "arguments": {"text": text}}}
        messages = [{"role": "system", "content": text}, QUESTION, {"role": "assistant", "tool_calls": [call]}]
        messages.append({"role": "tool", "content": text, "tool_call_id": "1"})
        return build_chat_prompt(messages, name, "control markers", tools=TOOLS).tokens.count(opener_id)

    assert count_openers("a") == count_openers(opener) == (2 if "deepseek" in name else 1)


@pytest.mark.parametrize("name", ["google-gemma-4-31B-it", "Qwen3.5-4B", "MiniMax-M3"])
def test_recursive_and_free_form_values_are_enforced_outside_json(name):
    node = build_object_schema(["value"], children={"type": "array", "items": {"$ref": "#/$defs/node"}}, value=STRING)
    scores = {"type": "object", "additionalProperties": INTEGER}
    schema = build_object_schema(scores=scores, tree={"$ref": "#/$defs/node"}) | {"$defs": {"node": node}}
    prompt = build_chat_prompt(
        [QUESTION], name, "control markers", tools=[build_tool("save", schema)], tool_choice="required"
    )
    reasoning = "</think>" if prompt.output_format.start_state == "reasoning" else ""
    tree = {"children": [{"children": [{"value": "3"}], "value": "2"}], "value": "1"}
    valid = {"scores": {"New York": 1, "Århus": 2}, "tree": tree}
    text = reasoning + render_calls(name, [("save", valid)])
    assert is_accepted(prompt, "control markers", text)
    assert decode_calls(parse_chunks(prompt.output_format, text)) == [("save", valid)]
    for violation in [{"scores": {"a": "b"}}, {"tree": {"children": [{"children": []}], "value": "1"}}]:
        assert not is_accepted(prompt, "control markers", reasoning + render_calls(name, [("save", valid | violation)]))


def test_a_key_that_the_format_cannot_write_is_rejected_only_in_a_strict_tool():
    schema = build_object_schema(**{"a>b": INTEGER})
    with pytest.raises(RequestError, match=r"\$\.properties\.a>b") as raised:
        build_chat_prompt([QUESTION], "Qwen3-Coder", tools=[build_tool("save", schema)])
    assert (get_error_status(raised.value), raised.value.param) == (400, "tools")
    tools = [build_tool("save", schema, strict=False)]
    assert build_chat_prompt([QUESTION], "Qwen3-Coder", tools=tools, tool_choice="required").grammar


@pytest.mark.parametrize(
    ("name", "vocabulary"),
    [("Qwen3-Coder", "qwen35"), ("deepseek-ai-DeepSeek-V4", "qwen35"), ("google-gemma-4-31B-it", "gemma-4")],
)
def test_length_bounds_outside_json_stay_within_the_lexer_limits_on_a_real_vocabulary(name, vocabulary):
    schema = build_object_schema(text={"type": ["string", "integer"], "minLength": 10, "maxLength": 5000})
    prompt = build_chat_prompt([QUESTION], name, vocabulary, tools=[build_tool("save", schema)], tool_choice="required")
    matcher = create_matcher(prompt, vocabulary)
    for token in get_tokenizer(vocabulary).encode(render_calls(name, [("save", {"text": "if a<b: </p> <<"})])):
        assert matcher.compute_logit_bias()[token] and matcher.consume_token(token), matcher.get_error()
    assert matcher.is_accepting()
    assert not is_accepted(prompt, vocabulary, render_calls(name, [("save", {"text": "a" * 9})]))


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": [[1], {"a": ""}]},
        {"type": ["string", "integer"], "minLength": 2, "maxLength": 0, "enum": ["a", 1]},
        {"type": ["array", "null"], "minItems": 1, "maxItems": 0},
    ],
)
def test_unions_of_json_values_and_unsatisfiable_alternatives_generate_valid_values(schema):
    tools = [build_tool("save", build_object_schema(value=schema))]
    prompt = build_chat_prompt(
        [QUESTION], "deepseek-ai-DeepSeek-V4", "control markers", tools=tools, tool_choice="required"
    )
    for seed in range(6):
        jsonschema.validate(decode_calls(sample_output(prompt, "control markers", seed))[0][1]["value"], schema)
