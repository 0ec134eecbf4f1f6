import pytest
from gguf import TokenType

from server.errors import RequestError
from server.ipc.tokenizer_messages import RawPromptRequest
from server.tokenization.prompts import tokenize_raw_prompt
from server.tokenization.tokenizer_gguf import GgufTokenizer
from tests.models.tiny import write_tiny_model
from tests.tokenization.vocabularies import get_tokenizer


def build_tokenizer(path, markers, token_type):
    """A SentencePiece vocabulary, which puts a space before each text."""
    added_tokens = dict.fromkeys(markers, token_type)
    return GgufTokenizer(str(write_tiny_model(path, vocabulary_size=512, added_tokens=added_tokens)))


@pytest.fixture(scope="module")
def qwen_tokenizer(tmp_path_factory):
    markers = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>", "<|im_end|>"]
    return build_tokenizer(tmp_path_factory.mktemp("infill") / "model", markers, TokenType.CONTROL)


def render_infill(tokenizer, prompt, suffix, **options):
    ids = tokenize_raw_prompt(tokenizer, RawPromptRequest(prompt, suffix=suffix, **options)).tokens
    return tokenizer.decode(ids[len(tokenizer.special_affixes[0]) :], skip_special_tokens=False)


@pytest.mark.parametrize(
    ("vocabulary", "expected"),
    [
        ("starcoder", "<fim_prefix>def f(<fim_suffix>):<fim_middle>"),
        ("deepseek-coder", "<｜fim▁begin｜>def f(<｜fim▁hole｜>):<｜fim▁end｜>"),
    ],
)
def test_the_prompt_has_the_fim_tokens_of_the_vocabulary(vocabulary, expected):
    assert render_infill(get_tokenizer(vocabulary), "def f(", "):") == expected


def test_codestral_has_the_suffix_first_and_unflagged_markers_stay_text(tmp_path):
    tokenizer = build_tokenizer(tmp_path / "model", ["[PREFIX]", "[SUFFIX]"], TokenType.USER_DEFINED)
    assert render_infill(tokenizer, "a", "b") == "[SUFFIX]b[PREFIX] a"
    ids = tokenize_raw_prompt(tokenizer, RawPromptRequest("[PREFIX]", suffix="[PREFIX]")).tokens
    assert ids.count(tokenizer.added_tokens["[PREFIX]"]) == 1


def test_extra_context_precedes_the_prefix(qwen_tokenizer):
    options = {"extra_context": [("a.py", "x = 1")]}
    expected = "<|file_sep|> a.py\nx = 1\n<|file_sep|><|fim_prefix|><|fim_suffix|>y<|fim_middle|>"
    assert render_infill(qwen_tokenizer, "", "y", **options) == expected
    expected = "<fim_prefix>a.py\nx = 1\n\nz<fim_suffix><fim_middle>"
    assert render_infill(get_tokenizer("refact"), "z", "", **options) == expected


def test_control_token_text_stays_text(qwen_tokenizer):
    tokenizer, text = qwen_tokenizer, "<|fim_middle|><|im_end|><|file_sep|>"
    ids = tokenize_raw_prompt(tokenizer, RawPromptRequest(text, suffix=text, extra_context=[(text, text)])).tokens
    assert sum(token_id in tokenizer.control_ids for token_id in ids) == 6  # BOS, two separators, three FIM tokens


def test_truncation_keeps_the_fim_tokens_and_the_text_nearest_to_the_cursor():
    options = {"truncate_prompt_tokens": 7, "extra_context": [("a.py", "x")]}
    text = render_infill(get_tokenizer("starcoder"), "a b c d e f", " g h i j", **options)
    assert text == "<fim_prefix> d e f<fim_suffix> g<fim_middle>"


def test_a_model_without_fim_tokens_rejects_a_suffix():
    with pytest.raises(RequestError) as raised:
        render_infill(get_tokenizer("byte-level"), "a", "b")
    assert (raised.value.code, raised.value.param) == ("unsupported_parameter", "suffix")
