"""The start-up self-check of the custom kernels: a few tokens of two sequences must give what ggml's kernels give."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backend.batch import ScheduledChunk
from ..backend.llama import ContextConfig, GraphHook, LlamaContext, LlamaModel

if TYPE_CHECKING:  # kernels/ is optional, and slow to import
    from ..kernels.graph_hook import KernelHook
    from ..kernels.packed_weights import GraphInspector, PackedWeights

PREFILL_TOKENS = 12  # of each sequence
LOGIT_ROWS = 8  # of each sequence: not all, since some models run their last layers only for the rows with logits
KV_CACHE_TOKENS, MAX_BATCH_TOKENS = 256, 64
# Relative to the standard deviation of a row of outputs. Both sides quantize their activations, in different ways.
MAX_ROW_ERROR = 0.2
MAX_ATTENTION_ERROR = 0.01  # relative to a query's largest output. Both sides compute in float32.
MAX_CHECK_ATTEMPTS = 4


class SelfCheckError(Exception):
    """The custom kernels failed the self-check. The message holds no path, so clients may read it."""


class ReferenceRun(NamedTuple):
    """The results of the check's batches on ggml's kernels."""

    seed: int  # of the tokens
    rows: NDArray[np.float32]
    routing: list[bytes]
    mask_count: int  # of the graph with the most attention masks


def run_reference(model: LlamaModel, inspector: GraphInspector, thread_count: int, seed: int = 0) -> ReferenceRun:
    """Run the check's batches on a model that is not packed yet, and let inspector visit their graphs."""
    from ..kernels.check_hook import CheckHook

    hook, batches, mask_count = CheckHook(inspector.visit_node, record_routing=True), [], 0
    for rows in _run_batches(model, hook, thread_count, seed):
        batches.append(rows)
        mask_count = max(mask_count, len(inspector.masks))
        inspector.masks.clear()
    return ReferenceRun(seed, np.concatenate(batches), hook.routing, mask_count)


def check_kernels(model: LlamaModel, packed_weights: PackedWeights, reference: ReferenceRun, thread_count: int) -> int:
    """Raise SelfCheckError on a mismatch. Returns how many matmul and attention nodes of a graph are left to ggml."""
    from ..kernels.packed_weights import GraphInspector

    row_errors, ggml_node_count = _compare_with_reference(model, packed_weights, reference, thread_count)
    # A real model amplifies rounding on a few inputs, whereas a fault shows in the same row on any input.
    for seed in range(1, MAX_CHECK_ATTEMPTS):
        if row_errors.max() < MAX_ROW_ERROR:
            break
        with closing(LlamaModel(model.shards, repack_weights=False)) as unpacked_model:
            reference = run_reference(unpacked_model, GraphInspector(), thread_count, seed)
        new_errors, _ = _compare_with_reference(model, packed_weights, reference, thread_count)
        row_errors = np.minimum(row_errors, new_errors)
    if not row_errors.max() < MAX_ROW_ERROR:
        raise SelfCheckError(f"their results differ from stock's by {row_errors.max():.0%}")
    if model.sliding_window:
        _check_window_edge(model, packed_weights, thread_count)
    return ggml_node_count


def _compare_with_reference(
    model: LlamaModel, packed_weights: PackedWeights, reference: ReferenceRun, thread_count: int
) -> tuple[NDArray[np.float32], int]:
    """Return each output row's relative error, and the count of nodes that are left to ggml."""
    from ..kernels.check_hook import CheckHook

    hook = create_kernel_hook(packed_weights, _build_context_config(thread_count))
    batches, ggml_node_count = [], 0
    check_hook = CheckHook(hook.visit_node, replayed_routing=reference.routing)
    for rows in _run_batches(model, check_hook, thread_count, reference.seed):
        hook.finish_batch()
        batches.append(rows)
        ggml_node_count = max(ggml_node_count, int(hook.workspace.ggml_node_count))
        hook.workspace.ggml_node_count = 0
    if not np.isfinite(actual := np.concatenate(batches)).all():
        raise SelfCheckError("their results are not finite")
    _check_attention_errors(check_hook.attention_errors)
    return (actual - reference.rows).std(axis=1) / reference.rows.std(axis=1), ggml_node_count


def _check_window_edge(model: LlamaModel, packed_weights: PackedWeights, thread_count: int) -> None:
    """Check attention under narrowed masks. The model's outputs are too unstable under those to be compared."""
    from ..kernels.check_hook import CheckHook, MaskNarrower

    hook = create_kernel_hook(packed_weights, _build_context_config(thread_count))
    narrower = MaskNarrower(hook.visit_node, PREFILL_TOKENS if model.is_embedding_model or model.is_diffusion else None)
    check_hook = CheckHook(narrower.visit_node)
    for _ in _run_batches(model, check_hook, thread_count, seed=0):
        narrower.masks.clear()
    _check_attention_errors(check_hook.attention_errors)


def _check_attention_errors(errors: list[float]) -> None:
    if not (error := np.max(errors, initial=0)) < MAX_ATTENTION_ERROR:
        raise SelfCheckError(f"their attention differs from the reference by {error:.0%}")


def create_kernel_hook(packed_weights: PackedWeights, config: ContextConfig) -> KernelHook:
    """Return a hook whose workspace fits a context of `config`."""
    return packed_weights.create_hook(
        kv_cache_tokens=config.kv_cache_tokens, max_batch_tokens=config.batch_capacity, thread_count=config.thread_count
    )


def _build_context_config(thread_count: int) -> ContextConfig:
    return ContextConfig(
        kv_cache_tokens=KV_CACHE_TOKENS, max_sequences=2, max_batch_tokens=MAX_BATCH_TOKENS, thread_count=thread_count
    )


def _run_batches(model: LlamaModel, hook: GraphHook, thread_count: int, seed: int) -> Iterator[NDArray[np.float32]]:
    """Yield the output rows of a prefill of two sequences and then, for a causal model, of a decode step of both."""
    token_range = model.vocabulary_size // 40, model.vocabulary_size // 4  # common tokens, past the special ones
    token_table = np.random.default_rng(seed).integers(*token_range, size=(2, PREFILL_TOKENS + 1))
    if model.bos_token >= 0:  # some models are unstable without it
        token_table[:, 0] = model.bos_token
    sequences = list(enumerate(token_table.tolist()))
    output_count = PREFILL_TOKENS if model.is_embedding_model else LOGIT_ROWS
    prefill = [ScheduledChunk(seq_id, 0, tokens[:PREFILL_TOKENS], output_count) for seq_id, tokens in sequences]
    decode = [ScheduledChunk(seq_id, PREFILL_TOKENS, tokens[PREFILL_TOKENS:], 1) for seq_id, tokens in sequences]

    # A context of its own, because a graph that a hook has rewritten stays rewritten.
    context = LlamaContext(model, _build_context_config(thread_count), hook)
    with closing(context):
        context.decode(prefill)
        if model.is_embedding_model:
            yield np.array([context.get_embedding(seq_id) for seq_id, _ in sequences])
            return
        yield context.get_logits(len(sequences) * LOGIT_ROWS).copy()
        if not model.is_diffusion:
            context.decode(decode)
            yield context.get_logits(len(sequences)).copy()
