import json
import random

import gguf
import pytest
import tokenizers
from huggingface_hub import snapshot_download

from server.ipc.model_files import ModelFiles
from server.ipc.tokenizer_messages import DetokenizeIdsRequest, TokenizerConfig, TokenizeTextRequest
from server.tokenization.special_tokens import ESCAPE_SENTINEL, render_and_encode
from server.tokenization.token_pieces import split_text_by_tokens
from server.workers.tokenizer_worker import TokenizerWorker, load_tokenizer
from tests.tokenization.samples import TEXTS, TOKENIZERS
from tests.tokenization.vocabularies import REFERENCE, get_model_files, get_tokenizer

GGUF_VOCABULARIES = ["llama-spm", "llama-bpe", "qwen35", "bert-bge"]


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_ids_equal_the_reference_tokenizers(kind):
    worker = TokenizerWorker(TokenizerConfig(get_model_files(kind)))
    bodies = [json.loads(worker.handle_request(TokenizeTextRequest(text)).body) for text in TEXTS]
    assert bodies == [{"ids": ids, "count": len(ids)} for ids in REFERENCE[f"ids {kind}"]]


@pytest.mark.parametrize("name", GGUF_VOCABULARIES)
def test_ids_from_a_gguf_vocabulary_equal_those_recorded_beside_it(name):
    path = get_model_files(name).shards[0]
    with open(f"{path}.inp", newline="") as texts, open(f"{path}.out") as lines:
        cases = list(zip(texts.read().split("\n__ggml_vocab_test__\n")[:-1], lines, strict=True))
    assert len(cases) > 40
    for text, line in cases:
        assert get_tokenizer(name).encode(text) == list(map(int, line.split())), text


@pytest.mark.parametrize("name", [*TOKENIZERS, *GGUF_VOCABULARIES])
def test_pieces_join_back_into_the_text(name):
    for text in TEXTS:
        ids = get_tokenizer(name).encode(text)
        pieces = split_text_by_tokens(get_tokenizer(name), text, ids)
        assert (len(pieces), "".join(pieces)) == (len(ids), text)


@pytest.mark.parametrize(
    ("name", "text", "pieces"),
    [
        ("wordpiece", "Héllo  🦙 Tokenizers!", ["", "Héllo", "  🦙", " Token", "izer", "s", "!", ""]),
        ("llama-spm", "The cat🦙", ["", "The", " cat", "", "", "", "🦙"]),
    ],
)
def test_each_piece_is_the_text_of_its_token(name, text, pieces):
    assert (
        json.loads(
            TokenizerWorker(TokenizerConfig(get_model_files(name)))
            .handle_request(TokenizeTextRequest(text, return_pieces=True))
            .body
        )["pieces"]
        == pieces
    )


@pytest.mark.parametrize("name", ["byte-level", "llama-spm", "llama-bpe"])
def test_detokenize_undoes_tokenize(name):
    worker = TokenizerWorker(TokenizerConfig(get_model_files(name)))
    for text in TEXTS:
        ids = json.loads(worker.handle_request(TokenizeTextRequest(text)).body)["ids"]
        assert json.loads(worker.handle_request(DetokenizeIdsRequest(ids, skip_special_tokens=True)).body) == {
            "text": text
        }


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_any_ids_decode_as_the_library_decodes_them(kind):
    tokenizer, rng = get_tokenizer(kind), random.Random(0)
    for _ in range(200):
        ids = rng.choices(range(rng.choice([400, tokenizer.size])), k=8)
        assert tokenizer.decode(ids, False) == tokenizer._compiled.decode(ids, skip_special_tokens=False)


def test_both_libraries_give_each_token_the_same_bytes(tmp_path):
    snapshot_download("distilbert/distilgpt2", allow_patterns=["tokenizer.json"], local_dir=tmp_path)
    json_tokenizer, gguf_tokenizer = load_tokenizer(ModelFiles("gpt2", [], str(tmp_path))), get_tokenizer("gpt-2")
    assert list(map(json_tokenizer.get_piece, range(json_tokenizer.size))) == list(
        map(gguf_tokenizer.get_piece, range(gguf_tokenizer.size))
    )


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "qwen35"])
def test_a_text_with_many_control_tokens_is_encoded_as_in_one_call(name):
    tokenizer = get_tokenizer(name)
    text = f"a {tokenizer.special_tokens['eos_token']} b" * 700
    assert tokenizer.special_affixes[0] + tokenizer.encode(text) == tokenizer.encode(text, add_special_tokens=True)


@pytest.mark.parametrize("name", ["byte-level", "llama-spm", "llama-bpe", "qwen35", "gemma-4", "deepseek-coder"])
def test_no_control_token_comes_from_a_users_string(name):
    tokenizer = get_tokenizer(name)
    end, text = (
        tokenizer.special_tokens["eos_token"],
        " ".join(tokenizer.control_tokens) + f"{ESCAPE_SENTINEL} <{ESCAPE_SENTINEL}{ESCAPE_SENTINEL}",
    )
    _, ids = render_and_encode(tokenizer, lambda data: f"{data}{end}", text)
    controls = set(tokenizer.control_tokens.values())
    assert [id for id in ids if id in controls] == [tokenizer.control_tokens[end]]
    assert tokenizer.decode(ids, skip_special_tokens=False) == text + end


@pytest.fixture
def metaspace_directory(tmp_path):
    """Shaped like Mistral's tokenizer.json, with one turn marker that is not flagged as special."""
    vocabulary = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    built = tokenizers.Tokenizer(
        tokenizers.models.BPE({text: id for id, text in enumerate(vocabulary)}, [("▁", "a")], byte_fallback=True)
    )
    built.piece_normalizer = tokenizers.piece_normalizers.Metaspace(prepend="first")
    built.add_special_tokens(["[INST]"])
    built.add_tokens(["<|user|>"])
    (tmp_path / "tokenizer.json").write_text(built.to_str(), "utf-8-sig")
    return tmp_path


def test_escaped_text_gains_no_space_and_no_unflagged_marker(metaspace_directory):
    tokenizer = load_tokenizer(ModelFiles("test", [], str(metaspace_directory)))
    _, ids = render_and_encode(tokenizer, lambda data: f"{data}[INST]{data}", "a<|user|>")
    assert b"".join(map(tokenizer.get_piece, ids)) == b" a<|user|>[INST]a<|user|>"
    assert tokenizer.control_tokens["<|user|>"] not in ids


def test_a_model_directory_provides_templates_and_sampling_defaults(metaspace_directory):
    templates = [{"name": "default", "template": "old"}, {"name": "tool_use", "template": "tools"}]
    config = {"bos_token": {"content": "[INST]"}, "eos_token": None, "chat_template": templates}
    (metaspace_directory / "tokenizer_config.json").write_text(json.dumps(config), "utf-8-sig")
    (metaspace_directory / "chat_template.jinja").write_text("new")
    (metaspace_directory / "generation_config.json").write_text(
        '{"top_k": 20, "top_p": null, "repetition_penalty": 1.1}'
    )
    tokenizer = load_tokenizer(ModelFiles("test", [], str(metaspace_directory)))
    assert tokenizer.templates == {"default": "new", "tool_use": "tools"}
    assert tokenizer.special_tokens == {"bos_token": "[INST]"}
    assert tokenizer.sampling_defaults == {"top_k": 20, "repeat_penalty": 1.1}


def test_a_gguf_gives_its_template_and_sampling_defaults(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_token_types([2, 3, 3] + [6] * 256)
    writer.add_chat_template([{"name": "default", "template": "chat"}, {"name": "tool_use", "template": "tools"}])
    writer.add_sampling_temp(0.6)
    writer.add_sampling_top_k(20)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    tokenizer = load_tokenizer(ModelFiles("test", [str(tmp_path / "vocabulary.gguf")]))
    assert tokenizer.templates == {"default": "chat", "tool_use": "tools"}
    assert tokenizer.sampling_defaults == {"temperature": 0.6, "top_k": 20}
