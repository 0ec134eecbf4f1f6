import json
from contextlib import closing

import numpy as np
import pytest

from server.backend.batch import ScheduledChunk
from server.backend.llama import ContextConfig
from server.backend.numba_jit import read_cache_file
from server.engine import model_loader
from server.ipc.engine_messages import EngineConfig
from server.kernels import autotune, ggml, workspace
from tests.models.tiny import write_tiny_model


def load_and_run(shards, kernels="auto"):
    """Return the loaded model, and the logits of 20 tokens."""
    model = model_loader.load_model(shards, EngineConfig(shards, kernels=kernels), thread_count=1)
    context = model.create_context(
        ContextConfig(kv_cache_tokens=256, max_sequences=1, max_batch_tokens=64, thread_count=1)
    )
    with closing(context):
        context.decode([ScheduledChunk(0, 0, list(range(5, 25)), 20)])
        return model, context.get_logits(20).copy()


def assert_close_to_ggml(logits, shards):
    _, expected = load_and_run(shards, "stock")
    assert np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)) < 0.06


def set_time_ratio(monkeypatch, get_ratio):
    monkeypatch.setattr(autotune.Autotuner, "_measure_time_ratio", lambda _, matrix, __: get_ratio(matrix))


@pytest.fixture(autouse=True)
def isolate_autotuning(tmp_path, monkeypatch):
    """Start with an empty autotune cache, and with the custom GEMM the faster."""
    monkeypatch.setattr(autotune, "CACHE_DIRECTORY", tmp_path)
    monkeypatch.setattr(model_loader, "CACHE_DIRECTORY", tmp_path)
    set_time_ratio(monkeypatch, lambda _: 0.5)


@pytest.mark.parametrize("dtype", ["q8_0", "q4_0"])  # llama.cpp repacks its own copy of the second
def test_a_sharded_model_is_packed_from_its_files(tmp_path, dtype):
    write_tiny_model(tmp_path / "model.gguf", width=256, dtype=dtype, tensors_per_shard=6)
    shards = sorted(map(str, tmp_path.glob("model-*.gguf")))
    model, logits = load_and_run(shards)
    assert len(shards) > 2 and model.packed_weights.matrix_count == 15
    assert_close_to_ggml(logits, shards)


def test_llama_cpp_repacks_its_copy_unless_the_last_start_left_it_no_matrix(tmp_path, monkeypatch):
    requested, create_model = [], model_loader.LlamaModel

    def record_request(shards, repack_weights):
        requested.append(repack_weights)
        return create_model(shards, 0, repack_weights)

    shards = [str(write_tiny_model(tmp_path / "model.gguf", "qwen3moe", width=256, dtype="q4_0"))]
    with monkeypatch.context() as patch:
        patch.setattr(model_loader, "LlamaModel", record_request)
        assert np.array_equal(load_and_run(shards)[1], load_and_run(shards)[1])
        patch.setattr(model_loader, "get_free_memory", lambda: 1 << 20)  # which leaves the experts to ggml
        results = load_and_run(shards), load_and_run(shards)
    assert requested == [True, False, False, True]
    for _, logits in results:
        assert_close_to_ggml(logits, shards)


def test_matrices_are_packed_on_a_linux_without_huge_pages(tmp_path, monkeypatch):
    monkeypatch.setattr(workspace, "MADV_HUGEPAGE", 9999)  # rejected with the same error
    model, _ = load_and_run([str(write_tiny_model(tmp_path / "model.gguf", width=256, dtype="q8_0"))])
    assert model.packed_weights.matrix_count == 15


def test_a_matrix_that_is_in_no_file_is_left_to_ggml(tmp_path, monkeypatch):
    shards = [str(write_tiny_model(tmp_path / "model.gguf", width=256))]
    offsets = ggml.read_tensor_offsets(shards[0])
    del offsets[b"blk.0.attn_q.weight"]  # like a rotation matrix that llama.cpp computes itself
    monkeypatch.setattr(ggml, "read_tensor_offsets", lambda _: offsets)
    model, logits = load_and_run(shards)
    assert model.packed_weights.matrix_count == 14 and "(f32); stock runs 1 other" in model.kernel_note
    assert_close_to_ggml(logits, shards)


def test_ggml_keeps_the_shapes_where_it_is_faster_and_the_result_is_cached(tmp_path, monkeypatch):
    set_time_ratio(monkeypatch, lambda matrix: 3 if ggml.view_tensor(matrix).ne[1] == 512 else 0.5)
    shards = [str(write_tiny_model(tmp_path / "model.gguf", width=256, dtype="q4_0"))]
    model, logits = load_and_run(shards)
    assert model.packed_weights.matrix_count == 11 and "stock runs 4 other" in model.kernel_note
    assert_close_to_ggml(logits, shards)
    (cache_file,) = tmp_path.glob("*.autotune")
    assert json.loads(read_cache_file(cache_file))["q4_0 256x512"] is False

    set_time_ratio(monkeypatch, lambda _: 0.5)
    assert np.array_equal(load_and_run(shards)[1], logits)

    cache_file.write_bytes(b"")  # a damaged file is measured again
    assert load_and_run(shards)[0].packed_weights.matrix_count == 15


@pytest.mark.parametrize("dtype", ["q8_0", "q4_0"])
def test_experts_are_packed_unless_the_model_exceeds_memory(tmp_path, monkeypatch, dtype):
    shards = [str(write_tiny_model(tmp_path / "model.gguf", "qwen3moe", width=256, dtype=dtype))]
    for free_bytes, matrix_count in (1 << 40, 17), (1 << 20, 11):
        monkeypatch.setattr(model_loader, "get_free_memory", lambda free_bytes=free_bytes: free_bytes)
        model, logits = load_and_run(shards)
        assert model.packed_weights.matrix_count == matrix_count
        assert model.batch_invariant == (matrix_count == 17)
        assert_close_to_ggml(logits, shards)
