"""A converted file tokenizes as `tokenizers` does, and has the model's chat settings."""

import json
import random
from pathlib import Path

import llama_cpp
import pytest
import tokenizers

from server.errors import StartupError
from server.models.resolver import resolve_model
from tests.models.checkpoints import LLAMA, make_added_token, make_byte_tokenizer, write_checkpoint
from tests.models.loaded import load_vocabulary, read_metadata

FRAGMENTS = [
    *["the", "The", "THE", "cat", "camelCase", "unbelievable", "'s", "'LL", "n't", "1", "2024", "1000000", "3.14"],
    *[" ", " ", " ", "   ", "\n", "\n\n", "\t", ".", "...", "!/", "(", "é", "東京", "😀", "##"],
]
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def make_split_config(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, BYTES]}}


def assert_same_ids(path, directory):
    reference = tokenizers.Tokenizer.from_file(str(Path(directory, "tokenizer.json")))
    reference.padding = reference.truncation = None
    reference, choices = reference.compile(), random.Random(0).choices
    with load_vocabulary(path) as model:
        for text in ("".join(choices(FRAGMENTS, k=12)) for _ in range(200)):
            assert model.tokenize(text.encode()) == reference.encode(text, add_special_tokens=True).ids, text


@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_real_tokenizers(name):
    model = resolve_model(name)
    assert_same_ids(model.shards[0], model.config_directory)


@pytest.mark.parametrize(
    ("name", "change", "ignore_merges"),
    [
        ("qwen2", make_split_config(LLAMA3.replace("{1,3}", "")) | {"normalizer": {"type": "NFC"}}, False),
        ("llama-bpe", make_split_config(LLAMA3), True),
        ("dbrx", make_split_config(LLAMA3), False),
        ("tekken", make_split_config(TEKKEN), True),
    ],
)
def test_other_pre_tokenizers_over_a_real_vocabulary(tmp_path, converted, name, change, ignore_merges):
    tokenizer = (
        json.loads(Path(resolve_model("distilbert/distilgpt2").config_directory, "tokenizer.json").read_bytes())
        | change
    )
    tokenizer["model"] |= {"type": "BPE", "ignore_merges": ignore_merges}
    directory = write_checkpoint(tmp_path / "model", LLAMA | {"vocab_size": 50304}, tokenizer=tokenizer)
    path = converted(directory)
    assert read_metadata(path)["tokenizer.ggml.pre"] == name
    assert_same_ids(path, directory)


@pytest.mark.parametrize(
    "spaces",
    [
        {"normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, MARK_SPACES]}},
        {"normalizer": MARK_SPACES},
        {"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never", "split": False}},
    ],
)
def test_sentence_piece(tmp_path, converted, spaces):
    # The ids are not in the merges' order, which decides how "the" and "cat" are split.
    merges = [["h", "e"], ["▁", "t"], ["t", "h"], ["c", "a"], ["a", "t"], ["▁t", "he"], ["▁", "▁"]]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theca"]
    tokens += sorted("".join(pair) for pair in merges)
    text, begin = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "<s>", "type_id": 0}}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [make_added_token(index, token) for index, token in enumerate(tokens[:3])],
        **spaces,
        "post_processor": {"type": "TemplateProcessing", "single": [begin, text], "pair": [begin, text]}
        | {"special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}},
        "model": {"type": "BPE", "byte_fallback": True, "unk_token": "<unk>", "merges": merges}
        | {"vocab": {token: index for index, token in enumerate(tokens)}},
    }
    tokenizer["post_processor"]["pair"].append({"Sequence": {"id": "B", "type_id": 1}})
    directory = write_checkpoint(tmp_path / "model", tokenizer=tokenizer)
    assert_same_ids(converted(directory), directory)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (make_split_config(r"\w+"), "the pre-tokenizer .*Split"),
        ({"pre_tokenizer": BYTES | {"use_regex": True, "add_prefix_space": True}}, "the pre-tokenizer .*ByteLevel"),
        ({"pre_tokenizer": None}, "the pre-tokenizer null"),
        ({"normalizer": {"type": "Lowercase"}}, "the normalizer .*Lowercase"),
        ({"model": {"type": "Unigram"}}, "a Unigram tokenizer"),
    ],
)
def test_an_unknown_tokenizer_is_rejected(tmp_path, converted, change, message):
    with pytest.raises(StartupError, match=message):
        converted(write_checkpoint(tmp_path / "model", tokenizer=make_byte_tokenizer() | change))


def test_every_end_token_stops_generation(tmp_path, converted):
    files = {
        "tokenizer_config.json": {"eos_token": {"content": "<end>"}, "bos_token": "<begin>"},
        "generation_config.json": {"eos_token_id": [263, 258, 259, 260, 261, 262]},
    }
    with load_vocabulary(converted(write_checkpoint(tmp_path / "model", files=files))) as model:
        vocab = llama_cpp.llama_model_get_vocab(model.model)
        assert [index for index in range(288) if llama_cpp.llama_vocab_is_eog(vocab, index)] == list(range(258, 264))
        assert (model.token_bos(), model.token_eos()) == (257, 258)
    files["generation_config.json"]["eos_token_id"].append(264)
    with pytest.raises(StartupError, match="7 end tokens"):
        converted(write_checkpoint(tmp_path / "model", files=files))


NAMED = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
BOTH = {"": "plain", ".tool_use": "tools"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, {}),
        ({"tokenizer_config.json": '\ufeff{"chat_template": "plain"}'}, {"": "plain"}),
        ({"chat_template.json": {"chat_template": "plain"}}, {"": "plain"}),
        ({"tokenizer_config.json": {"chat_template": "old"}, "chat_template.jinja": "\ufeffé\r\n"}, {"": "é\n"}),
        ({"tokenizer_config.json": {"chat_template": NAMED}}, BOTH),
        ({"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": "tools"}, BOTH),
    ],
)
def test_chat_templates(tmp_path, converted, files, expected):
    keys, start = read_metadata(converted(write_checkpoint(tmp_path / "model", files=files))), "tokenizer.chat_template"
    assert {key.removeprefix(start): text for key, text in keys.items() if key.startswith(start)} == expected


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({"temperature": None}, {}),
        ({"do_sample": False, "temperature": 0.6}, {"temp": 0}),
        (
            {"temperature": 1, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.1},
            {"temp": 1, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "penalty_repeat": 1.1},
        ),
    ],
)
def test_sampling_defaults(tmp_path, converted, generation, expected):
    keys = read_metadata(converted(write_checkpoint(tmp_path / "model", files={"generation_config.json": generation})))
    start = "general.sampling."
    assert {key.removeprefix(start): float(text) for key, text in keys.items() if key.startswith(start)} == expected
