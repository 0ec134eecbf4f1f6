import ctypes

import numpy as np
import pytest

from server.kernels import ggml
from server.kernels.graph_hook import KernelHook


def draw_qkv(query_count, cell_count, heads=6, kv_heads=2, key_size=64, value_size=64, query_scale=1.0):
    random = np.random.default_rng(0)
    q = query_scale * random.standard_normal((heads, query_count, key_size), np.float32)
    k, v = (random.standard_normal((kv_heads, cell_count, size)).astype(np.float16) for size in (key_size, value_size))
    return q, k, v


def compute_expected(q, k, v, visible):
    k, v = (np.repeat(each.astype(np.float64), len(q) // len(k), axis=0) for each in (k, v))
    scores = np.where(visible, q @ k.transpose(0, 2, 1) * q.shape[-1] ** -0.5, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return (weights / weights.sum(axis=-1, keepdims=True) @ v).transpose(1, 0, 2)


def run_attention(isa_name, q, k, v, visible, thread_count=1, alibi=0.0, soft_cap=0.0, sinks=False):
    """Returns None if the hook leaves the node to ggml."""
    hook = KernelHook(isa_name, [], kv_cache_tokens=k.shape[1], max_batch_tokens=q.shape[1], thread_count=thread_count)
    with ggml.GraphBuilder(1 << 25) as builder:
        mask = np.where(visible, 0, -np.inf).astype(np.float16)
        inputs = [
            builder.add_constant(ggml.F16 if x.dtype == np.float16 else ggml.F32, x.shape, x) for x in (q, k, v, mask)
        ]
        node = builder.add_node("flash_attn_ext", *inputs, *map(ctypes.c_float, (q.shape[-1] ** -0.5, alibi, soft_cap)))
        if sinks:
            sink_scores = builder.add_constant(ggml.F32, (len(q),), q[:, 0, 0])
            ggml.call_function("ggml_flash_attn_ext_add_sinks", node, sink_scores)
        hook.visit_node(node)
        if hook.workspace.ggml_node_count:
            assert ggml.view_tensor(node).op == ggml.FLASH_ATTN_EXT
            return None
        builder.run(builder.build_graph(node), thread_count)
        shape = q.shape[1], len(q), v.shape[-1]
        return ggml.view_memory(ggml.view_tensor(node).address, np.float32, np.prod(shape)).reshape(shape).copy()


def build_causal_mask(query_count, cell_count, window=10**6):
    distance = np.arange(cell_count - query_count, cell_count)[:, None] - np.arange(cell_count)
    return (distance >= 0) & (distance < window)


def build_shared_prefix_mask(query_count, cell_count):
    """Sequences with a common prefix, whose own cells are interleaved."""
    columns = np.arange(cell_count)
    return (columns < 2 * cell_count // 3) | (columns % query_count == np.arange(query_count)[:, None])


def build_random_mask(query_count, cell_count):
    diagonal = build_causal_mask(query_count, cell_count, window=1)
    return (np.random.default_rng(1).random((query_count, cell_count)) < 0.3) | diagonal


MASKS = {
    "causal": build_causal_mask,
    "window": lambda *size: build_causal_mask(*size, 21),
    "shared": build_shared_prefix_mask,
    "scattered": build_random_mask,
}


@pytest.mark.parametrize("build_mask", MASKS.values(), ids=MASKS)
def test_odd_shapes_match_numpy(isa_name, build_mask):
    for shape in [(1, 1, 1, 1, 16, 16), (5, 67, 9, 3, 64, 64), (37, 301, 4, 4, 80, 48), (19, 200, 48, 1, 128, 144)]:
        inputs = *draw_qkv(*shape), build_mask(*shape[:2])
        np.testing.assert_allclose(
            run_attention(isa_name, *inputs, thread_count=3), compute_expected(*inputs), atol=2e-5
        )


def test_a_sink_takes_its_share_of_the_weight(isa_name):
    (q, k, v), visible = draw_qkv(9, 128), build_causal_mask(9, 128, 16)
    q[0, 0, 0] = 200  # it outweighs every score
    scores = np.where(visible, q @ np.repeat(k, 3, axis=0).transpose(0, 2, 1).astype(float) / 8, -np.inf)
    non_sink_share = 1 / (1 + np.exp(q[:, :1, 0] - np.logaddexp.reduce(scores, axis=2)))
    actual = run_attention(isa_name, q, k, v, visible, sinks=True)
    np.testing.assert_allclose(actual, compute_expected(q, k, v, visible) * non_sink_share.T[..., None], atol=2e-5)


def test_a_query_with_no_cells_gives_zeros(isa_name):
    visible = build_causal_mask(3, 20) & np.array([[True], [False], [True]])
    actual = run_attention(isa_name, *draw_qkv(3, 20), visible)
    assert not actual[1].any() and np.isfinite(actual).all() and actual[2].all()


def test_scores_far_apart_stay_finite(isa_name):
    inputs = *draw_qkv(9, 130, query_scale=300.0), build_causal_mask(9, 130)
    np.testing.assert_allclose(run_attention(isa_name, *inputs), compute_expected(*inputs), atol=2e-3)


@pytest.mark.parametrize("build_mask", MASKS.values(), ids=MASKS)
def test_a_query_gives_the_same_bits_alone_with_only_its_own_cells(isa_name, build_mask):
    (q, k, v), visible = draw_qkv(40, 333), build_mask(40, 333)
    batched = run_attention(isa_name, q, k, v, visible, thread_count=2)
    for query in (0, 17, 39):
        own_cells = visible[query]
        alone = run_attention(
            isa_name, q[:, [query]], k[:, own_cells], v[:, own_cells], np.ones((1, own_cells.sum()), bool)
        )
        assert np.array_equal(alone[0], batched[query])


@pytest.mark.parametrize("build_mask", MASKS.values(), ids=MASKS)
def test_a_thread_group_gives_the_same_bits_as_one_thread(isa_name, build_mask):
    for shape in [(1, 999, 4, 1, 256, 256), (1, 700, 9, 3, 64, 64), (3, 701, 2, 1, 80, 48), (7, 1103, 5, 5, 16, 144)]:
        inputs = *draw_qkv(*shape), build_mask(*shape[:2])
        alone = run_attention(isa_name, *inputs, sinks=True)
        for thread_count in (2, 3, 7, 16):
            assert np.array_equal(run_attention(isa_name, *inputs, thread_count=thread_count, sinks=True), alone)


@pytest.mark.parametrize("options", [{"alibi": 8.0}, {"soft_cap": 30.0}])
def test_unsupported_options_are_left_to_ggml(options):
    assert run_attention("avx2", *draw_qkv(2, 8), build_causal_mask(2, 8), **options) is None


def test_other_caches_and_head_sizes_are_left_to_ggml():
    q, k, v = draw_qkv(2, 8)
    assert run_attention("avx2", q, k.astype(np.float32), v.astype(np.float32), build_causal_mask(2, 8)) is None
    assert run_attention("avx2", *draw_qkv(2, 8, key_size=40, value_size=40), build_causal_mask(2, 8)) is None


@pytest.mark.parametrize(("slice_count", "ggml_node_count"), [(1, 0), (64, 1)])
def test_a_cache_that_is_split_by_sequence_is_left_to_ggml(slice_count, ggml_node_count):
    hook = KernelHook("avx2", [], kv_cache_tokens=32, max_batch_tokens=1, thread_count=1)
    q, k, _ = draw_qkv(1, 32, 1, 1)
    with ggml.GraphBuilder(1 << 22) as builder:
        cache = builder.add_constant(ggml.F16, (slice_count, 32, 64), k)
        cell = builder.add_constant(ggml.get_type_id("i64"), (1,), np.array([32 * slice_count - 1]))
        flat = builder.add_node("reshape_2d", cache, 64, 32 * slice_count)
        hook.visit_node(builder.add_node("set_rows", flat, builder.add_constant(ggml.F32, (1, 64), q), cell))
        last = builder.add_node("view_2d", cache, 64, 32, 128, (slice_count - 1) * 32 * 128)
        mask = builder.add_constant(ggml.F16, (1, 32), np.zeros(8))
        inputs = builder.add_constant(ggml.F32, q.shape, q), last, last, mask
        hook.visit_node(builder.add_node("flash_attn_ext", *inputs, *map(ctypes.c_float, (1, 0, 0))))
    assert hook.workspace.ggml_node_count == ggml_node_count
