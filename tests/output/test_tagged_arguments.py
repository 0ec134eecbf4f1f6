import json

import pytest

from server.ipc.output_format import OutputFormat
from tests.output.outputs import parse_chunks
from tests.tokenization.samples import CALL, make_assistant_turn, make_tool, make_user_turn
from tests.tokenization.vocabularies import build_chat_prompt, get_template

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
# Each parameter's schema, and a value.
PARAMETERS = {
    "digits": (STRING, "007"),
    "json_text": (STRING, '{"a": true}'),
    "file": (STRING, '\n  if a < b:\n\tprint("é\\n")\n'),
    "empty": (STRING, ""),
    "count": (INTEGER, 2**70),
    "share": ({"type": "number"}, -0.5),
    "flag": ({"type": "boolean"}, False),
    "rows": ({"type": "array"}, [1, "two", {"three": None}]),
    "tags": ({"type": "array"}, ["</parameter>", "</arg_value>"]),
    "postcode": ({"anyOf": [STRING, NULL]}, "8000"),
    "absent": ({"type": ["string", "null"]}, None),
    "either": ({"type": ["string", "number"]}, 3),
    "level": ({"$ref": "#/$defs/Level"}, "1"),
    "described_level": ({"allOf": [{"$ref": "#/$defs/Level"}]}, "2"),
    "untyped": ({}, "two words"),
}


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "Qwen3-Coder", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "GLM-4.7-Flash"])
def test_the_schema_decides_the_type_of_each_value(name):
    save_tool = make_tool("save", "Saves", **{key: schema for key, (schema, _) in PARAMETERS.items()})
    save_tool["function"]["parameters"]["$defs"] = {"Level": {"enum": ["1", "2"]}}
    expected = [("save", {key: value for key, (_, value) in PARAMETERS.items()}), ("save", {})]
    calls = [{**CALL, "function": {"name": "save", "arguments": arguments}} for _, arguments in expected]
    text = get_template(name).render(
        [make_user_turn("Go"), {**make_assistant_turn(""), "tool_calls": calls}], [], {}, False
    )
    prompt = build_chat_prompt(
        [make_user_turn("Go")], name, tools=[save_tool], template_kwargs={"enable_thinking": False}
    )
    output = parse_chunks(prompt.output_format, text[text.index("<tool_call>") :])
    assert [(function_name, json.loads(arguments)) for function_name, arguments in output.calls] == expected


@pytest.mark.parametrize(
    "schema",
    [None, 3, {"type": {}}, {"type": [[]], "enum": 3}, {"anyOf": 1, "$ref": []}, {"$ref": "#/$defs/loop"}],
)
def test_a_malformed_schema_allows_any_type(schema):
    loop = {"anyOf": [{"$ref": "#/$defs/loop"}] * 10}
    root = {"properties": {"a": schema, "b": schema}, "$defs": {"loop": loop}, "definitions": 1}
    output_format = OutputFormat(tool_names=frozenset("f"), parameter_schemas={"f": json.dumps(root).encode()})
    text = "<tool_call><function=f><parameter=a>1</parameter><parameter=b>one</parameter></function>"
    assert parse_chunks(output_format, [text]).calls == (("f", '{"a": 1, "b": "one"}'),)
