import ctypes

import numpy as np
import pytest

from server.kernels import ggml
from server.kernels.graph_hook import KernelHook


def run_norm(isa_name, shape, *, thread_count=1, addend_shape=None, inplace=True, overlap_offset=None):
    """Return the sum and its scaled norm, and each node's op. With isa_name=None, ggml's kernels run."""
    rng = np.random.default_rng(0)
    with ggml.GraphBuilder(1 << 22) as builder:
        first, second, weights = (
            builder.add_constant(ggml.F32, size, rng.standard_normal(size, np.float32) ** 3)
            for size in (shape, addend_shape or shape, shape[-1:])
        )
        total = builder.add_node("add", first, second)
        norm = builder.add_node("rms_norm", total, ctypes.c_float(1e-5))
        nodes = total, norm, builder.add_node("mul", norm, weights)
        if overlap_offset is not None:
            ggml.view_tensor(norm).address = ggml.view_tensor(first).address + overlap_offset
        if inplace:
            ggml.view_tensor(nodes[2]).address = ggml.view_tensor(norm).address
        graph = builder.build_graph(nodes[2])
        if isa_name:
            hook = KernelHook(isa_name, [], kv_cache_tokens=0, max_batch_tokens=1, thread_count=thread_count)
            for node in nodes * 2:  # a graph that is reused is visited again
                hook.visit_node(node)
        builder.run(graph, thread_count)
        results = [
            ggml.view_memory(ggml.view_tensor(node).address, np.float32, np.prod(shape)).copy() for node in nodes[::2]
        ]
        return results, [ggml.view_tensor(node).op for node in nodes]


@pytest.mark.parametrize(("shape", "thread_count"), [((1, 32), 1), ((1, 576), 3), ((7, 960), 2), ((50, 96), 8)])
@pytest.mark.parametrize("overlap_offset", [None, 0])
def test_three_nodes_fuse_into_one_that_gives_ggmls_bits(isa_name, shape, thread_count, overlap_offset):
    actual, ops = run_norm(isa_name, shape, thread_count=thread_count, overlap_offset=overlap_offset)
    assert ops == [ggml.NONE, ggml.NONE, ggml.CUSTOM]
    assert np.array_equal(actual, run_norm(None, shape)[0])


@pytest.mark.parametrize("options", [{"addend_shape": (64,)}, {"overlap_offset": 128}], ids=["bias", "overlap"])
def test_an_add_that_cannot_run_token_by_token_is_not_fused(options):
    actual, ops = run_norm("avx2", (5, 64), thread_count=2, **options)
    assert ops == [ggml.ADD, ggml.NONE, ggml.CUSTOM]
    assert np.array_equal(actual[1], run_norm(None, (5, 64), addend_shape=options.get("addend_shape"))[0][1])


@pytest.mark.parametrize(("shape", "inplace"), [((4, 40), True), ((2, 3, 64), True), ((4, 64), False)])
def test_other_shapes_and_norms_that_are_read_elsewhere_are_left_to_ggml(shape, inplace):
    assert run_norm("avx2", shape, inplace=inplace)[1] == [ggml.ADD, ggml.RMS_NORM, ggml.MUL]
