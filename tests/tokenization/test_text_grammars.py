"""GBNF, regular expressions and choices, as the engine's matcher enforces them."""

import pytest

from server.errors import RequestError
from server.http.http_errors import get_error_status
from server.ipc.tokenizer_messages import TextGrammar
from tests.archive import get_llama_cpp_source
from tests.tokenization.constrained_sampling import is_accepted
from tests.tokenization.samples import make_user_turn
from tests.tokenization.vocabularies import build_chat_prompt

VOCABULARY = "added markers"


def build_prompt(kind, *sources):
    return build_chat_prompt(
        [make_user_turn("Hi")], "Qwen-Qwen3-0.6B", VOCABULARY, text_grammar=TextGrammar(kind, list(sources))
    )


@pytest.mark.parametrize(
    ("kind", "source", "valid", "invalid"),
    [
        ("gbnf", 'root ::= digits "1"\ndigits ::= [0-9]+', "2211", "22"),
        ("gbnf", 'root ::= start a-b a_b # comment\nstart ::= "s"\na-b ::= "1"\na_b ::= "2"', "s12", "s11"),
        ("gbnf", 'root ::= "(" root ")" | "a"', "((a))", "((a)"),
        ("gbnf", r'root ::= "\[\x41\u00e9\U0001F999\\[" [\]/]', "[Aé🦙\\[]", "["),
        ("gbnf", 'root ::= "a\tb"', "a\tb", "a b"),
        ("regex", r"\d+/\d", "12/3", "12/"),
        ("choice", 'a"\\\n/🦙', 'a"\\\n/🦙', "a"),
    ],
)
def test_a_grammar_accepts_its_language_with_or_without_reasoning(kind, source, valid, invalid):
    prompt = build_prompt(kind, source)
    assert is_accepted(prompt, VOCABULARY, valid) and is_accepted(prompt, VOCABULARY, f"<think>Hm.</think>{valid}")
    assert not is_accepted(prompt, VOCABULARY, invalid)


@pytest.mark.parametrize(
    ("name", "valid"),
    [("json", '{"a": [1, "b"]}'), ("arithmetic", "a+1=2\n"), ("list", "- a\n- b\n"), ("c", "int f(){return 1;}")],
)
def test_the_example_grammars_of_llama_cpp(name, valid):
    prompt = build_prompt("gbnf", (get_llama_cpp_source() / "grammars" / f"{name}.gbnf").read_text())
    assert is_accepted(prompt, VOCABULARY, valid) and not is_accepted(prompt, VOCABULARY, "?")


def test_every_prefix_of_a_grammar_compiles_or_is_a_400():
    source, statuses = 'root ::= ("\\x41\\n" | [^\\]a-z]){1,2} b* .\nb ::= "\\U0001F999" root?', set()
    for length in range(1, len(source) + 1):
        try:
            statuses.add(200 if build_prompt("gbnf", source[:length]).grammar else None)
        except RequestError as error:
            statuses.add(get_error_status(error))
    assert statuses == {200, 400}


@pytest.mark.parametrize("source", ['a ::= "a"', "root ::= root", 'root ::= "a"{3,1}', r'root ::= "\U0000d800"'])
def test_an_invalid_grammar_is_a_400(source):
    with pytest.raises(RequestError) as raised:
        build_prompt("gbnf", source)
    assert get_error_status(raised.value) == 400
