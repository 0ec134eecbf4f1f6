import random

import pytest
from msgspec.structs import replace

from server.ipc.output_format import OutputFormat
from server.ipc.tokenizer_messages import TokenizerInfo
from server.output.output_parser import OutputParser
from server.output.output_processor import OutputProcessor
from tests.output.outputs import JoinedOutput, join_deltas, parse_chunks, split_randomly
from tests.tokenization.vocabularies import get_tokenizer

TOOLS = frozenset(["f", "g"])
HERMES, LLAMA3, MISTRAL = (
    OutputFormat(tool_call_format=name, tool_names=TOOLS) for name in ("hermes", "llama3", "mistral")
)
HARMONY = OutputFormat("harmony", tool_names=TOOLS)
GEMMA = OutputFormat("gemma-4", tool_call_format="gemma-4", tool_names=TOOLS)
F, G = ("f", '{"a": "}\\"</tool_call>", "b": [{}]}'), ("g", "{}")
CALL_F, CALL_G = (f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in (F, G))
TAGGED = OutputFormat(tool_names=TOOLS, parameter_schemas={"f": b'{"properties": {"a": {"type": "string"}}}'})
CASES = [
    (OutputFormat(), "  Hello <think> a < b\n", JoinedOutput("  Hello <think> a < b\n")),
    (OutputFormat(), "<thi", JoinedOutput("<thi")),
    (OutputFormat(), "\n<think>\nHm.\n</think>\n\nYes </think>", JoinedOutput("Yes </think>", "Hm.")),
    (OutputFormat(), "<think>Cut </thi", JoinedOutput("", "Cut </thi")),
    (OutputFormat(start_state="reasoning"), "Hm.</think>Yes", JoinedOutput("Yes", "Hm.")),
    (OutputFormat(start_state="content"), " <think>", JoinedOutput(" <think>")),
    (OutputFormat(strip_leading_space=True), "  Hi", JoinedOutput(" Hi")),
    (OutputFormat("gemma-4"), "<|channel>thought\nHm.<channel|>Yes", JoinedOutput("Yes", "Hm.")),
    (
        HARMONY,
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes",
        JoinedOutput("Yes", "Hm."),
    ),
    (HARMONY, f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{F[1]}", JoinedOutput(calls=(F,))),
    (
        HARMONY,
        f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.g<|channel|>x<|message|>{G[1]}",
        JoinedOutput("Wait.", calls=(G,)),
    ),
    (OutputFormat("k2-horizon-fast", "reasoning"), "Hm.</ifm|think>Yes", JoinedOutput("Yes", "Hm.")),
    (OutputFormat("minimax-m3"), "</mm:think>Yes", JoinedOutput("Yes")),
    (OutputFormat("granite-3"), "<think>Hm.</think> <response>Yes</response>", JoinedOutput("Yes", "Hm.")),
    (OutputFormat("granite-3"), "<response>Yes</response>", JoinedOutput("<response>Yes</response>")),
    (OutputFormat("cohere-response"), "<|START_RESPONSE|>Yes<|END_RESPONSE|>", JoinedOutput("Yes")),
    (
        OutputFormat("kimi-k3", "reasoning"),
        "Hm.<|close|>think<|sep|><|open|>response<|sep|>Yes<|close|>response<|sep|><|close|>message<|sep|>",
        JoinedOutput("Yes", "Hm."),
    ),
    (GEMMA, "<|channel>thought\nHm.<|tool_call>call:g{}<tool_call|>", JoinedOutput("", "Hm.", (G,))),
    (
        GEMMA,
        """<|tool_call>call:f{ "a": 'b', <|"|>c<|"|>:[None, word,], d:{}}<tool_call|>""",
        JoinedOutput(calls=(("f", '{"a": "b", "c": [null, "word"], "d": {}}'),)),
    ),
    (GEMMA, "<|tool_call>call:h{}<tool_call|>", JoinedOutput("<|tool_call>call:h{}<tool_call|>")),
    (
        OutputFormat(tool_call_format="lfm2", tool_names=TOOLS),
        r"<|tool_call_start|>[f(a='it's \x41\u00e9\n\d', b=(True, 1e3)), g()]<|tool_call_end|>Wait.",
        JoinedOutput("Wait.", calls=(("f", r"""{"a": "it's \u0041\u00e9\n\\d", "b": [true, 1e3]}"""), G)),
    ),
    (
        OutputFormat(tool_call_format="command-r", tool_names=TOOLS),
        "Action: none",
        JoinedOutput("Action: none"),
    ),
    (OutputFormat(), f"<tool_call>{CALL_G}</tool_call>", JoinedOutput(f"<tool_call>{CALL_G}</tool_call>")),
    (
        HERMES,
        f"<think><tool_call></think>Wait.\n<tool_call>\n{CALL_F}\n</tool_call>\n<tool_call>{CALL_G}</tool_call>\n",
        JoinedOutput("Wait.", "<tool_call>", (F, G)),
    ),
    (HERMES, '<tool_call>{"arguments": {"é":1}, "x": [], "name": "f"}', JoinedOutput(calls=(("f", '{"é":1}'),))),
    (HERMES, '<tool_call>{"name": "g"}</tool_call>Done', JoinedOutput("Done", calls=(G,))),
    (HERMES, '<tool_call>{"name": "g", "arguments": "{}"}</tool_call>', JoinedOutput(calls=(G,))),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "cu', JoinedOutput(calls=(("f", '{"a": "cu'),))),
    (HERMES, '<tool_call>\n{"name": "other"}</tool_call>', JoinedOutput('<tool_call>\n{"name": "other"}</tool_call>')),
    (OutputFormat(tool_names=TOOLS, tool_calls_only=True), '<tool_call>\n{"na', JoinedOutput()),
    (
        TAGGED,
        'So\n<tool_call>\n<function=f>\n<parameter=a>\n 1"\n\n</parameter>\n<parameter=b>\n1\n</parameter>\n</function>'
        "\n</tool_call>\n<tool_call><function=g></function></tool_call>",
        JoinedOutput("So", calls=(("f", '{"a": " 1\\"\\n", "b": 1}'), G)),
    ),
    (
        TAGGED,
        "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>\n1</arg_value>\n</tool_call><tool_call>g</tool_call>Done",
        JoinedOutput("Done", calls=(("f", '{"a": "\\n1"}'), G)),
    ),
    (TAGGED, "<tool_call><function=f><parameter=a>cu", JoinedOutput(calls=(("f", '{"a": "cu'),))),
    (TAGGED, "<tool_call><function=h></function>", JoinedOutput("<tool_call><function=h></function>")),
    (TAGGED, "<tool_call>f(a=1)</tool_call>", JoinedOutput("<tool_call>f(a=1)</tool_call>")),
    (HERMES, "Write <tool_call> first", JoinedOutput("Write <tool_call> first")),
    (
        OutputFormat(tool_names=TOOLS, single_tool_call=True),
        f"<tool_call>{CALL_G}</tool_call><tool_call>{CALL_F}",
        JoinedOutput(calls=(G,)),
    ),
    (LLAMA3, f' {{"type": "function", "name": "f", "parameters": {F[1]}}}', JoinedOutput(calls=(F,))),
    (LLAMA3, f"<|python_tag|>{CALL_G}", JoinedOutput(calls=(G,))),
    (LLAMA3, ' {"name": "Ada", "age": 36}', JoinedOutput(' {"name": "Ada", "age": 36}')),
    (LLAMA3, "[1, 2] is a list", JoinedOutput("[1, 2] is a list")),
    (MISTRAL, f"[TOOL_CALLS] [{CALL_F}, {CALL_G}]", JoinedOutput(calls=(F, G))),
    (
        MISTRAL,
        f"So[TOOL_CALLS]f[ARGS]{F[1]}[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{{}}",
        JoinedOutput("So", calls=(F, G)),
    ),
]


def create_processor(pieces, control=(), **options):
    return OutputProcessor(TokenizerInfo(pieces, frozenset(control), True, None, {}), **options)


def process_pieces(pieces, **options):
    """Return the text of each token and of the flush, and the processor."""
    processor = create_processor([piece.encode() if isinstance(piece, str) else piece for piece in pieces], **options)
    steps = [*map(processor.process_token, range(len(pieces))), processor.flush()]
    return ["".join(delta.text for delta in deltas) for deltas in steps], processor


@pytest.mark.parametrize(("output_format", "text", "expected"), CASES)
def test_an_output_parses_the_same_in_any_split(output_format, text, expected):
    assert parse_chunks(output_format, text) == expected
    for offset in range(len(text) + 1):
        assert parse_chunks(output_format, [text[:offset], text[offset:]]) == expected


def test_mutated_outputs_parse_the_same_in_any_split():
    rng = random.Random(1)
    for _ in range(4000):
        output_format, text, _ = rng.choice(CASES)
        chunks = split_randomly(text, rng)
        chunks[rng.randrange(len(chunks))] = rng.choice(split_randomly(rng.choice(CASES)[1], rng))
        text = "".join(chunks)
        expected = parse_chunks(output_format, [text])
        assert (
            parse_chunks(output_format, text) == parse_chunks(output_format, split_randomly(text, rng)) == expected
        ), text
        if output_format in (OutputFormat(), HERMES, LLAMA3, MISTRAL) and not expected.calls and "<think>" not in text:
            assert expected.content == text


def test_a_call_is_named_first_and_its_arguments_stream():
    parser = OutputParser(HERMES)
    assert parser.feed('<tool_call>{"name": "g"') == [("call", "g", 0)]
    assert parser.feed(', "arguments": {"a') == [("arguments", '{"a', 0)]
    assert parser.feed('": 1}}</tool_call><tool_call>{"name": "f"') == [("arguments", '": 1}', 0), ("call", "f", 1)]


def test_arguments_that_come_before_the_name_lose_nothing():
    arguments = '{"a": 1e400, "b": "\\ud83d"}'
    assert parse_chunks(HERMES, [f'<tool_call>{{"arguments": {arguments}, "name": "f"}}']).calls == (("f", arguments),)


@pytest.mark.parametrize("name", ["byte-level", "llama-spm"])
def test_a_truncated_output_has_no_partial_character(name):
    tokenizer, text = get_tokenizer(name), " 🦙🦙龘靐👩‍👩‍👧 é"
    pieces = list(map(tokenizer.get_piece, tokenizer.encode(text[tokenizer.adds_prefix_space :])))
    for count in range(1, len(pieces)):
        assert text.startswith("".join(process_pieces(pieces[:count])[0]))
    assert "".join(process_pieces(pieces)[0]) == text


def test_a_stray_byte_becomes_a_replacement_character():
    assert process_pieces([b"\x80", b"\xf0\x9f", "a"])[0] == ["\ufffd", "", "\ufffda", ""]


def test_a_raw_completion_keeps_its_leading_space_and_its_markers():
    assert process_pieces([get_tokenizer("llama-spm").get_piece(1775), "<think>"])[0] == [" mat", "<think>", ""]


def test_no_part_of_a_stop_string_is_sent():
    texts, processor = process_pieces(["One E", "N", "D two", " three"], stop=["END"])
    assert (texts, processor.stopped) == (["One ", "", "", "", ""], True)


def test_buffered_text_that_never_matches_is_flushed():
    texts, processor = process_pieces(["a EN", "d EN"], stop=["END"])
    assert (texts, processor.stopped) == (["a ", "ENd ", "EN"], False)


def test_stop_strings_match_where_a_plain_search_does():
    rng = random.Random(2)
    for _ in range(3000):
        text = "".join(rng.choices("abc", k=12))
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(rng.randint(1, 6))]
        texts, processor = process_pieces(split_randomly(text, rng), stop=stops)
        first = min((text.find(stop) for stop in stops if stop in text), default=None)
        assert ("".join(texts), processor.stopped) == (text[:first], first is not None)


def test_a_stop_string_may_contain_a_hidden_token_which_stays_hidden_if_the_rest_differs():
    pieces = ["a", "<|x|>", "use", "d", "<|x|>", "<|x|>", "user", "b"]
    steps, processor = process_pieces(pieces, control=[1, 4, 5], stop=["<|x|>user"])
    assert "".join(steps) == "aused" and processor.stopped
    assert "".join(process_pieces(pieces[:3], control=[1], stop=["<|x|>user"])[0]) == "ause"
    assert "".join(process_pieces(pieces[:4], stop=["<|x|>user"])[0]) == "a<|x|>used"  # spelt out in ordinary tokens


def test_control_tokens_are_hidden_unless_requested_or_part_of_the_format():
    pieces = ["a", "<|x|>", "[TOOL_CALLS]", "g", "[ARGS]", "{}"]
    assert "".join(process_pieces(pieces, control=[1, 2, 4])[0]) == "ag{}"
    assert "".join(process_pieces(pieces, control=[1, 2, 4], skip_special_tokens=False)[0]) == "".join(pieces)
    assert "".join(process_pieces(pieces, control=[1, 2, 4], stop=["<|x|>"])[0]) == "a"
    assert process_pieces(pieces, control=[1, 2, 4], output_format=MISTRAL)[1].has_complete_calls


def test_reasoning_tokens_are_counted_with_their_markers():
    assert (
        process_pieces(["<think>", "a", b"\xc3", b"\xa9", "</think>", "\n\n", "Yes"], output_format=OutputFormat())[
            1
        ].reasoning_tokens
        == 5
    )
    assert (
        process_pieces(["a", "</", "think>", "Yes"], output_format=OutputFormat(start_state="reasoning"))[
            1
        ].reasoning_tokens
        == 3
    )


def test_a_token_beyond_the_tokenizers_vocabulary_has_no_text():
    assert create_processor([b"a"]).process_token(1) == []


@pytest.mark.parametrize("single_tool_call", [False, True])
@pytest.mark.parametrize(("output_format", "text", "expected"), [case for case in CASES if case[2].calls])
def test_calls_are_complete_only_if_all_arguments_are_complete(output_format, text, expected, single_tool_call):
    output_format = replace(output_format, single_tool_call=single_tool_call or output_format.single_tool_call)
    for length in range(len(text) + 1):
        processor = create_processor([text[:length].encode()], output_format=output_format)
        deltas, stopped_by_call = processor.process_token(0), processor.stopped
        calls = join_deltas(deltas + processor.flush()).calls
        assert processor.stopped == stopped_by_call  # or max_tokens would be reported as "stop"
        if processor.has_complete_calls:
            assert calls and calls == expected.calls[: len(calls)]
    assert processor.has_complete_calls == expected.calls[-1][1].endswith("}")


def test_a_call_that_ends_before_its_name_makes_the_calls_incomplete():
    assert not process_pieces([f'<tool_call>{CALL_G}</tool_call><tool_call>{{"na'], output_format=HERMES)[
        1
    ].has_complete_calls


def test_a_stop_string_leaves_a_call_complete_only_after_its_arguments():
    pieces = [f"<tool_call>{CALL_G}", "</tool_call>"]
    assert process_pieces(pieces, output_format=HERMES, stop=["</tool_call>"])[1].has_complete_calls
    assert not process_pieces(pieces, output_format=HERMES, stop=["}"])[1].has_complete_calls


def test_stop_strings_apply_only_after_min_tokens():
    assert "".join(process_pieces(["a", ".", "b", ".", "c"], stop=["."], min_tokens=2)[0]) == "a.b"


@pytest.mark.parametrize(
    ("output_format", "text", "stop_string", "expected"),
    [
        (OutputFormat(start_state="reasoning"), "a b\n</think>\n\nc d", " ", JoinedOutput("c", "a b")),
        (OutputFormat(), "\n<think>\na\nb\n</think>\n\nc\nd", "\n", JoinedOutput("c", "a\nb")),
        (OutputFormat(), "<think>a</think>b", "ab", JoinedOutput("b", "a")),
        (OutputFormat(), "\nc", "\n", JoinedOutput()),
        (
            HARMONY,
            "<|channel|>analysis<|message|>a b<|end|><|channel|>final<|message|>c d",
            " ",
            JoinedOutput("c", "a b"),
        ),
        (HARMONY, "<|channel|>commentary to=functions.g <|message|>{}", " ", JoinedOutput(calls=(G,))),
    ],
)
def test_stop_strings_apply_to_the_answer_and_not_to_the_reasoning(output_format, text, stop_string, expected):
    assert parse_chunks(output_format, [text], [stop_string]) == expected
    assert parse_chunks(output_format, text, [stop_string]) == expected


def test_a_hidden_token_matches_a_stop_string_only_outside_the_reasoning():
    options = {"output_format": OutputFormat(), "stop": ["<|x|>"]}
    texts, processor = process_pieces(
        ["<think>", "a", "<|x|>", "</think>", "b", "<|x|>", "c"], control=[2, 5], **options
    )
    assert ("".join(texts), processor.stop_string) == ("ab", "<|x|>")
    assert "".join(process_pieces(["\n", "<|x|>", "c"], control=[1], **options)[0]) == "\n"


def test_deeply_nested_arguments_are_an_incomplete_call():
    processor = process_pieces(["<|tool_call>call:f{a:" + "[" * 5000 + "]" * 5000 + "}"], output_format=GEMMA)[1]
    assert not processor.has_complete_calls
