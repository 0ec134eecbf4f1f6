"""Schemas that llguidance rejects as they are written."""

import enum
import ipaddress
import json
import random
import re
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from server.errors import RequestError
from server.http.http_errors import get_error_status
from server.tokenization.string_formats import STANDARD_FORMATS
from tests.tokenization.constrained_sampling import is_accepted, sample_output
from tests.tokenization.test_tool_call_formats import QUESTION, build_object_schema, build_tool
from tests.tokenization.vocabularies import build_chat_prompt

VOCABULARY, HERMES_TEMPLATE = "no markers", "Qwen-Qwen2.5-7B-Instruct"
UUID4 = "123e4567-e89b-42d3-a456-426614174000"


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Annotated[int, pydantic.Field(ge=0, le=9)]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    barks: bool = True


def build_model(annotation):
    return pydantic.create_model("Arguments", value=(annotation, ...))


def build_prompt(schema, strict, name=HERMES_TEMPLATE, **options):
    options = {"tools": [build_tool("f", schema, strict)], "tool_choice": {"function": {"name": "f"}}} | options
    return build_chat_prompt([QUESTION], name, VOCABULARY, **options)


def accepts_value(prompt, value):
    call = {"name": "f", "arguments": {"value": value}}
    return is_accepted(prompt, VOCABULARY, f"<tool_call>\n{json.dumps(call)}\n</tool_call>")


SmallInteger = Annotated[int, pydantic.Field(ge=0, le=9)]
PYDANTIC_CASES = {  # an annotation, a valid value and invalid values
    "dict[Enum, int]": (dict[Color, SmallInteger], {"blue": 1}, [{"green": 1}, {"red": "a"}]),
    "dict[UUID4, int]": (dict[pydantic.UUID4, SmallInteger], {UUID4: 1}, [{"a": 1}]),
    "set[Enum]": (set[Color], ["blue", "red"], [["red", "red"], ["green"]]),
    "UUID4": (pydantic.UUID4, UUID4, [UUID4.replace("-4", "-1"), "a"]),
    "Path": (Path, "a/b.txt", [1]),
    "bytes": (bytes, "abc", [1]),
    "Base64Bytes": (pydantic.Base64Bytes, "YQ==", ["YQ="]),
    "tagged union": (
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
        {"kind": "dog"},
        [{"lives": 1}, {"kind": "dog", "lives": 1}],
    ),
}


@pytest.mark.parametrize(("annotation", "valid", "invalid_values"), PYDANTIC_CASES.values(), ids=PYDANTIC_CASES)
def test_a_pydantic_schema_that_has_an_equivalent_is_enforced_when_strict(annotation, valid, invalid_values):
    model = build_model(annotation)
    prompt = build_prompt(model.model_json_schema(), strict=True)
    assert accepts_value(prompt, valid)
    assert not any(accepts_value(prompt, value) for value in invalid_values)
    for name in (HERMES_TEMPLATE, "Qwen3-Coder", "google-gemma-4-31B-it"):
        prompt = build_prompt(model.model_json_schema(), strict=True, name=name)
        for seed in range(3):
            model.model_validate_json(sample_output(prompt, VOCABULARY, seed).calls[0][1])


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "object", "propertyNames": {"type": "string"}}, {"a": 1}, []),
        ({"type": "object", "propertyNames": {"pattern": "^a"}}, {"ab": 1}, {"b": 1}),
        ({"type": "object", "propertyNames": {"maxLength": 1}}, {"a": 1}, {"ab": 1}),
        ({"type": "array", "uniqueItems": False}, [1, 1], {}),
        ({"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True, "minItems": 2}, [2, 1], [1]),
    ],
)
def test_a_keyword_that_has_an_equivalent_is_enforced_when_strict(schema, valid, invalid):
    prompt = build_prompt(build_object_schema(value=schema), strict=True)
    assert accepts_value(prompt, valid) and not accepts_value(prompt, invalid)


@pytest.mark.parametrize(
    ("schema", "path", "valid", "invalid"),
    [
        (pydantic.TypeAdapter(set[str]).json_schema(), "uniqueItems", ["a", "b"], [1]),
        ({"type": "string", "pattern": "^(?!-)[a-z]+$", "maxLength": 3}, "pattern", "abc", "abcd"),
        ({"type": "string", "pattern": r"^(\w+\s?){1,200}$", "minLength": 100}, "minLength", "abc", "!"),
        ({"type": "string", "format": "no-such-format"}, "format", "a", 1),
        ({"type": "integer", "not": {"const": 1}, "minimum": 0}, "not", 2, -1),
        ({"type": "object", "required": True}, "required", {}, "a"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf", 1.5, "a"),
        ({"type": "integer", "$ref": "other.json"}, "$ref", 1, "a"),
        ({"type": "array", "items": {"anyOf": [{"type": "null"}, {"type": "str"}]}}, "items.anyOf[1].type", ["a"], 1),
        ({"type": "object", "properties": {"a": 3}}, "properties.a", {"a": 1}, {"b": 1}),
        (
            {"type": "object", "patternProperties": {"(?=a)": {}}, "additionalProperties": False},
            "patternProperties",
            {"a": 1},
            [],
        ),
    ],
)
def test_other_keywords_are_relaxed_unless_strict_and_then_the_error_has_their_path(schema, path, valid, invalid):
    schema = build_object_schema(value=schema)
    prompt = build_prompt(schema, strict=False)
    assert accepts_value(prompt, valid) and not accepts_value(prompt, invalid)
    assert build_prompt(schema, strict=False, name="google-gemma-4-31B-it").grammar
    with pytest.raises(RequestError, match=re.escape(f"$.properties.value.{path}:")) as raised:
        build_prompt(schema, strict=True)
    assert (get_error_status(raised.value), raised.value.param) == (400, "tools")


def test_a_non_strict_tool_is_relaxed_beside_a_strict_one():
    schema = build_object_schema(value={"type": "string", "pattern": "^(?!-)[a-z]+$"})
    tools = [build_tool("f", schema, strict=False), build_tool("g", build_object_schema())]
    prompt = build_prompt(schema, strict=False, tools=tools, tool_choice="auto")
    assert accepts_value(prompt, "a") and not accepts_value(prompt, 1)


def test_a_non_strict_schema_that_no_value_satisfies_allows_any_object():
    assert accepts_value(build_prompt(build_object_schema(value={"$ref": "#"}), strict=False), 1)


def test_the_path_of_an_error_follows_references():
    schema = {"$ref": "#/$defs/Tags", "$defs": {"Tags": {"type": "array", "uniqueItems": True}, "Unused": {"not": {}}}}
    with pytest.raises(RequestError, match=re.escape("$.$defs.Tags.uniqueItems:")):
        build_chat_prompt([QUESTION], json_schema=schema)
    prompt = build_chat_prompt([QUESTION], HERMES_TEMPLATE, VOCABULARY, json_schema=schema, is_schema_strict=False)
    assert is_accepted(prompt, VOCABULARY, "[1]") and not is_accepted(prompt, VOCABULARY, "1")


@pytest.mark.parametrize("format_name", STANDARD_FORMATS)
def test_a_format_outside_json_allows_only_what_it_allows_in_json(format_name):
    schema = build_object_schema(value={"type": "string", "format": format_name})
    tagged_prompt, json_prompt = build_prompt(schema, True, "Qwen3-Coder"), build_prompt(schema, True)
    for seed in range(5):
        value = json.loads(sample_output(tagged_prompt, VOCABULARY, seed).calls[0][1])["value"]
        assert accepts_value(json_prompt, value), value


def test_the_ipv6_pattern_matches_compressed_addresses():
    rng = random.Random(0)
    for _ in range(200):
        address = ipaddress.IPv6Address(":".join(rng.choices(["0", "0", "1", "abcd"], k=8)))
        assert re.fullmatch(STANDARD_FORMATS["ipv6"], address.compressed)
