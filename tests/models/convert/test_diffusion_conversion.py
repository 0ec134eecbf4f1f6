"""Conversion of a checkpoint in the layout that Dream is published in."""

import json
import shutil

import pytest
from gguf import GGUFReader

from server.errors import StartupError
from server.models.resolver import resolve_model
from server.workers.tokenizer_worker import load_tokenizer
from tests.diffusion import task


@pytest.fixture
def dream_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENWEIR_CACHE", str(tmp_path / "cache"))
    directory = shutil.copytree(task.SHIFTED, tmp_path / "dream")
    tokenizer = json.loads((directory / "tokenizer.json").read_text())
    (directory / "tokenizer.json").unlink()
    (directory / "vocab.json").write_text(json.dumps(tokenizer["model"]["vocab"]))
    (directory / "merges.txt").write_bytes(b"#version: 0.2\r\na b\r\n")
    added = {token.pop("id"): token for token in tokenizer["added_tokens"]}
    config = {"tokenizer_class": "DreamTokenizer", "added_tokens_decoder": added, "mask_token": "<mask>"}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    return directory


def test_vocab_json_and_merges_txt_replace_tokenizer_json(dream_directory):
    model = resolve_model(str(dream_directory))
    fields = {name: field.contents() for name, field in GGUFReader(model.shards[0]).fields.items()}
    assert (fields["general.architecture"], fields["diffusion.shift_logits"]) == ("dream", True)
    assert (fields["tokenizer.ggml.pre"], fields["tokenizer.ggml.mask_token_id"]) == ("qwen2", task.MASK)
    assert load_tokenizer(model).encode("<begin>ab12<answer>") == [
        task.BEGIN,
        256,
        *task.encode_digits("12"),
        task.ANSWER,
    ]


def test_bpe_files_of_an_unknown_tokenizer_class_are_rejected(dream_directory):
    (dream_directory / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    with pytest.raises(StartupError, match=r"no tokenizer\.json"):
        resolve_model(str(dream_directory))
