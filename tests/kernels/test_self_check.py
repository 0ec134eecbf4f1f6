"""The start-up self-check, and the guard on matrices whose original was released."""

from contextlib import closing

import gguf
import numpy as np
import pytest

from server.backend import llama
from server.backend.batch import ScheduledChunk
from server.engine import kernel_self_check
from server.kernels import ggml
from server.kernels.packed_weights import PackedWeights
from tests.engine.driver import open_model
from tests.models import tiny
from tests.models.tiny import write_tiny_model


def inject_fault(monkeypatch, edit_node):
    """Call edit_node on each node of a graph that runs on the custom kernels, before their hook sees it."""
    create_hook = PackedWeights.create_hook

    def create_faulty_hook(self, **sizes):
        hook = create_hook(self, **sizes)
        visit_node = hook.visit_node
        hook.visit_node = lambda address: (edit_node(ggml.view_tensor(address)), visit_node(address))[1]
        return hook

    monkeypatch.setattr(PackedWeights, "create_hook", create_faulty_hook)


def corrupt_row(monkeypatch, row, max_context_count=100):
    """Negate one row of each batch's outputs, in the first max_context_count contexts on packed weights."""
    get_logits, get_embedding, contexts = llama.LlamaContext.get_logits, llama.LlamaContext.get_embedding, []

    def get_sign(context):
        if context not in contexts and (not contexts or context.model is contexts[0].model):
            contexts.append(context)  # the first runs before packing
        return -1 if context in contexts[1 : 1 + max_context_count] else 1

    def get_wrong_logits(context, row_count):
        logits = get_logits(context, row_count).copy()
        logits[row] *= get_sign(context)
        return logits

    def get_wrong_embedding(context, seq_id):
        return get_embedding(context, seq_id) * (get_sign(context) if seq_id == row % 2 else 1)

    monkeypatch.setattr(llama.LlamaContext, "get_logits", get_wrong_logits)
    monkeypatch.setattr(llama.LlamaContext, "get_embedding", get_wrong_embedding)


@pytest.mark.parametrize(("pooling", "row"), [(None, 0), (None, -1), (gguf.PoolingType.MEAN, -1)])
def test_one_wrong_row_of_either_sequence_fails_the_check(tmp_path, monkeypatch, pooling, row):
    corrupt_row(monkeypatch, row)
    with open_model(write_tiny_model(tmp_path / "model.gguf", pooling=pooling), "auto") as model:
        assert model.kernel_name == "stock" and "differ" in model.kernel_note


def test_a_row_that_differs_on_one_input_only_passes_the_check(tmp_path, monkeypatch):
    corrupt_row(monkeypatch, 0, max_context_count=1)
    with open_model(write_tiny_model(tmp_path / "model.gguf"), "auto") as model:
        assert model.batch_invariant, model.kernel_note


@pytest.mark.parametrize("architecture", ["gemma3", "gemma-embedding"])
def test_a_fault_that_shows_only_past_a_large_window_fails_the_check(tmp_path, monkeypatch, architecture):
    monkeypatch.setattr(tiny, "WINDOW", 1024)
    pooling = gguf.PoolingType.MEAN if "embedding" in architecture else None
    path = write_tiny_model(tmp_path / "model.gguf", architecture, pooling=pooling)
    with open_model(path, "auto") as model:
        assert model.kernel_name != "stock", model.kernel_note
    first_mask = []

    def share_first_masks_metadata(node):
        if node.op == ggml.FLASH_ATTN_EXT:
            mask = ggml.view_tensor(node.src[3])
            if mask.user_data:
                first_mask[:] = [mask.user_data]
            elif first_mask:  # the one full-attention layer is the last
                mask.user_data = first_mask.pop()

    inject_fault(monkeypatch, share_first_masks_metadata)
    with open_model(path, "auto") as model:
        assert model.kernel_name == "stock" and "attention differs" in model.kernel_note


@pytest.mark.parametrize("seed", range(3))
def test_routing_that_rounding_flips_passes_the_first_attempt(tmp_path, monkeypatch, seed):
    """With one of 64 experts for each token, near ties are common and a flip replaces the whole layer's output."""
    monkeypatch.setattr(kernel_self_check, "MAX_CHECK_ATTEMPTS", 1)
    path = write_tiny_model(tmp_path / "model.gguf", "qwen3moe", dtype="q8_0", layers=4, experts=(64, 1), seed=seed)
    with open_model(path, "auto") as model:
        assert model.batch_invariant, model.kernel_note


@pytest.mark.parametrize(("dtype", "is_zeroed"), [("q4_0", True), ("q8_0", False)])
def test_a_released_matrix_that_the_hook_declines_raises_unless_its_file_restores_it(tmp_path, dtype, is_zeroed):
    """llama.cpp repacks Q4_0 into anonymous memory, and maps Q8_0 from the file."""

    def compute_logits(model, decline):
        hook = model.packed_weights.create_hook(kv_cache_tokens=256, max_batch_tokens=64, thread_count=1)
        if decline:
            hook.workspace.gemm_kernels[:] = 0
        with closing(
            llama.LlamaContext(
                model.weights,
                llama.ContextConfig(kv_cache_tokens=256, max_sequences=1, max_batch_tokens=64, thread_count=1),
                hook,
            )
        ) as context:
            context.decode([ScheduledChunk(0, 0, [5, 6, 7], 1)])
            return context.get_logits(1).copy()

    with open_model(write_tiny_model(tmp_path / "model.gguf", width=256, dtype=dtype), "auto") as model:
        expected = compute_logits(model, decline=False)
        if is_zeroed:
            with pytest.raises(RuntimeError, match=r"output\.weight"):
                compute_logits(model, decline=True)
        else:
            assert np.std(compute_logits(model, decline=True) - expected) < 0.1 * expected.std()
