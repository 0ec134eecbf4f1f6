"""Converted models match transformers. references.py generates the expected values."""

import json
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest

from server.errors import StartupError
from server.models.model_selection import DTYPES
from server.models.resolver import resolve_model
from tests.models.checkpoints import (
    BERT,
    GENERATORS,
    IDS,
    LLAMA,
    LLAMA3,
    QWEN2,
    YARN,
    make_weights,
    write_checkpoint,
    write_safetensors,
)
from tests.models.loaded import compute_logits, load_llama, read_metadata

REFERENCES = json.loads((Path(__file__).parents[1] / "references.json").read_text())
SMOL, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def compute_sampled_logits(path):
    return compute_logits(path, IDS)[9::10, :4].ravel()


def tensor_types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("name", GENERATORS)
def test_tiny_models_match_transformers(tmp_path, converted, name):
    path = converted(write_checkpoint(tmp_path / name, GENERATORS[name]))
    assert compute_sampled_logits(path) == pytest.approx(REFERENCES[name], abs=0.01)


@pytest.mark.parametrize(
    ("name", "dtype", "mean_error"), [(SMOL, "f16", 0.005), (SMOL, None, 0.12), (DISTILGPT2, None, 0.06)]
)
def test_real_models_match_transformers(name, dtype, mean_error):
    (path,) = resolve_model(name, dtype).shards
    ids = REFERENCES[name]["ids"]
    with load_llama(path, vocab_only=True) as model:
        assert model.tokenize(REFERENCES["text"].encode()) == ids
    rows = compute_logits(path, ids)
    logprobs = rows[range(len(ids) - 1), ids[1:]] - np.logaddexp.reduce(rows[:-1].astype(float), axis=1)
    assert np.abs(logprobs - REFERENCES[name]["logprobs"]).mean() < mean_error


def test_minilm_matches_sentence_transformers():
    with load_llama(resolve_model(MINILM).shards[0], embedding=True, n_ctx=512) as model:
        vectors = np.array([model.embed(sentence, normalize=True) for sentence in REFERENCES["sentences"]])
    assert (vectors * REFERENCES[MINILM]).sum(axis=1).min() > 0.9999


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_gives_its_type_and_nearly_the_same_logits(tmp_path, converted, dtype):
    # K-quants need rows of 256, and the scale keeps this wider model from amplifying their error.
    config = LLAMA | {"hidden_size": 256, "intermediate_size": 256}
    tensors = {name: values / values.ndim**2 for name, values in make_weights(config).items()}
    directory = write_checkpoint(tmp_path / "wide", config, tensors=tensors, stored="BF16")
    path = converted(directory, dtype)
    types = tensor_types(path)
    assert types["blk.0.ffn_up.weight"] == dtype.upper().removesuffix("_M")
    assert types["blk.0.attn_norm.weight"] == "F32"
    assert (
        np.corrcoef(compute_logits(path, IDS).ravel(), compute_logits(converted(directory), IDS).ravel())[0, 1] > 0.95
    )


@pytest.mark.parametrize(("stored", "error"), [("F16", 0.02), ("BF16", 0.2)])
def test_half_precision_weights_are_read(tmp_path, converted, stored, error):
    path = converted(write_checkpoint(tmp_path / "model", stored=stored))
    assert compute_sampled_logits(path) == pytest.approx(REFERENCES["llama"], abs=error)


def test_rows_that_do_not_divide_into_blocks_stay_f16(tmp_path, converted):
    types = tensor_types(converted(write_checkpoint(tmp_path / "model", LLAMA | {"intermediate_size": 40}), None))
    assert (types["blk.0.ffn_down.weight"], types["blk.0.ffn_up.weight"]) == ("F16", "Q8_0")


def test_shards_are_joined_and_a_missing_one_is_named(tmp_path, converted):
    tensors = list(make_weights(LLAMA).items())
    shards = {f"model-0000{part + 1}-of-00002.safetensors": dict(tensors[part::2]) for part in range(2)}
    index = {"weight_map": {name: shard for shard, tensor in shards.items() for name in tensor}}
    directory = write_checkpoint(tmp_path / "model", files={"model.safetensors.index.json": index})
    (directory / "model.safetensors").unlink()
    for shard, tensor in shards.items():
        write_safetensors(directory / shard, tensor)
    write_safetensors(directory / "model-00003-of-00003.safetensors", {"left.from.an.older.save": np.zeros(1)})
    assert compute_sampled_logits(converted(directory)) == pytest.approx(REFERENCES["llama"], abs=0.01)
    (directory / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(StartupError, match=r"model-00002-of-00002\.safetensors is missing"):
        converted(directory)


def test_an_output_layer_that_copies_the_embeddings_is_stored_once(tmp_path, converted):
    tensors = make_weights(LLAMA)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    path = converted(write_checkpoint(tmp_path / "model", tensors=tensors))
    assert "output.weight" not in tensor_types(path)
    assert compute_sampled_logits(path) == pytest.approx(REFERENCES["llama-tied"], abs=0.01)


def test_weights_are_streamed(tmp_path, converted):
    config = LLAMA | {"intermediate_size": 1 << 17, "num_hidden_layers": 1}  # three tensors of 32 MB as F32
    directory = write_checkpoint(tmp_path / "model", config, stored="F16")
    tracemalloc.start()
    try:
        converted(directory, "q8_0")
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("config", "length"),
    [
        (GENERATORS["mistral"], 64),
        (QWEN2 | {"sliding_window": 64, "use_sliding_window": False}, 128),
        (QWEN2 | {"sliding_window": 64, "use_sliding_window": True}, 64),
        (QWEN2 | {"rope_scaling": YARN | {"original_max_position_embeddings": 128}}, 512),
    ],
)
def test_context_length_follows_rope_scaling_and_the_sliding_window(tmp_path, converted, config, length):
    keys = read_metadata(converted(write_checkpoint(tmp_path / "model", config)))
    assert int(keys[keys["general.architecture"] + ".context_length"]) == length


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["FalconForCausalLM"]}, "FalconForCausalLM, and only LlamaForCausalLM.*GGUF copy"),
        ({"quantization_config": {"bits": 4}}, "already quantized"),
        ({"hidden_act": "relu"}, "hidden_act = relu"),
        ({"rope_scaling": {"type": "longrope"}}, "RoPE scaling of type longrope"),
        (QWEN2 | {"rope_scaling": LLAMA3 | {"rope_type": "llama3"}}, "RoPE scaling of type llama3"),
        ({"rope_scaling": YARN | {"beta_fast": 16}}, "beta_fast = 16"),
        ({"rope_scaling": YARN | {"mscale": 0.7}}, "mscale = 0.7"),
        ({"rope_scaling": {"factor": 2.0}}, "factor = 2.0"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"vocab_size": 200}, "ids up to 264, but the weights hold only 200"),
    ],
)
def test_unsupported_config_is_rejected(tmp_path, converted, change, message):
    with pytest.raises(StartupError, match=message):
        converted(write_checkpoint(tmp_path / "model", LLAMA | change))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("score.weight", np.zeros((1, 64)), "the tensor score.weight"),
        ("lm_head.weight", None, "lack lm_head.weight"),
        ("lm_head.weight", np.full((288, 64), 1e6), "not finite as F16"),
        ("model.norm.weight", np.full(64, np.nan), "not finite as F32"),
    ],
)
def test_unknown_missing_or_non_finite_weights_are_rejected(tmp_path, converted, name, values, message):
    tensors = {key: tensor for key, tensor in (make_weights(LLAMA) | {name: values}).items() if tensor is not None}
    with pytest.raises(StartupError, match=message):
        converted(write_checkpoint(tmp_path / "model", tensors=tensors), "f16")


def make_module_files(pooling, *more):
    listed = [{"path": "1_Pooling", "type": f"sentence_transformers.models.{kind}"} for kind in ("Pooling", *more)]
    return {"modules.json": listed, "1_Pooling/config.json": pooling}


@pytest.mark.parametrize(
    ("config", "files", "pooling"),
    [
        (BERT, {}, "MEAN"),
        (
            BERT,
            make_module_files({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "Normalize"),
            "CLS",
        ),
        (BERT, make_module_files({"pooling_mode": "cls"}), "CLS"),
        (GENERATORS["qwen3"], make_module_files({"pooling_mode_lasttoken": True}), "LAST"),
    ],
)
def test_pooling_comes_from_modules_json(tmp_path, converted, config, files, pooling):
    with load_llama(converted(write_checkpoint(tmp_path / "model", config, files=files)), embedding=True) as model:
        assert model.pooling_type() == gguf.PoolingType[pooling]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (make_module_files({"pooling_mode_max_tokens": True}), "pooling mode max_tokens"),
        (make_module_files({"pooling_mode": ["cls", "mean"]}), r"pooling mode cls\+mean"),
        (make_module_files({"pooling_mode": "mean"}, "Dense"), "Dense module"),
    ],
)
def test_pooling_that_llama_cpp_lacks_is_rejected(tmp_path, converted, files, message):
    with pytest.raises(StartupError, match=message):
        converted(write_checkpoint(tmp_path / "model", BERT, files=files))


def test_older_bert_names_convert_to_the_same_file(tmp_path, converted):
    def to_legacy_name(name):
        return "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    tensors = {to_legacy_name(name): values for name, values in make_weights(BERT).items()} | {
        "cls.predictions.bias": np.zeros(288)
    }
    older = converted(write_checkpoint(tmp_path / "old", BERT, tensors=tensors))
    assert older.read_bytes() == converted(write_checkpoint(tmp_path / "new", BERT)).read_bytes()
