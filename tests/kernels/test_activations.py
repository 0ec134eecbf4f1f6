import numpy as np
import pytest

from server.kernels import ggml
from server.kernels.graph_hook import KernelHook
from server.kernels.isa import ISAS
from server.kernels.weight_formats import BLOCK_SIZE, WEIGHT_FORMATS
from server.kernels.weight_packing import get_packed_bytes, pack_rows
from tests.kernels.test_gemm import dequantize_weights, draw_normal, quantize_weights, run_gemm


def quantize_like_ggml(x):
    blocks = x.reshape(-1, BLOCK_SIZE)
    scales = np.abs(blocks).max(axis=1, keepdims=True) / 127
    return (np.rint(blocks / scales) * scales).reshape(x.shape)


@pytest.mark.parametrize(("power", "max_error_ratio"), [(1, 1.15), (3, 1.02)], ids=["normal", "with outliers"])
def test_quantization_is_about_as_precise_as_ggmls_and_has_no_bias(isa_name, power, max_error_ratio):
    data, x = quantize_weights("q8_0", draw_normal(64, 4096)), draw_normal(64, 4096, seed=1) ** power
    weights = dequantize_weights("q8_0", data)
    error = run_gemm(isa_name, "q8_0", data, x) - x @ weights.T
    assert error.std() < max_error_ratio * ((quantize_like_ggml(x) - x) @ weights.T).std()
    assert abs(error.mean()) < 0.05 * error.std()


def test_one_huge_input_leaves_the_other_blocks_precise(isa_name):
    weights, x = draw_normal(32, 256), draw_normal(4, 256, seed=1)
    weights[:, :BLOCK_SIZE], x[:, 0] = 0, 10_000
    data = quantize_weights("q8_0", weights)
    assert (run_gemm(isa_name, "q8_0", data, x) - x @ dequantize_weights("q8_0", data).T).std() < 0.2


@pytest.mark.parametrize(("token_count", "thread_count"), [(1, 2), (16, 2), (60, 2), (131, 3)])
def test_gemms_share_quantized_activations_only_if_type_tensor_and_run_are_the_same(token_count, thread_count):
    gemms = [("q8_0", 0), ("q8_0", 0), ("q4_0", 0), ("q4_0", 1), ("q4_0", 1)]
    row_counts = [40, 1040, 40, 40, 40]  # the threads partition the tokens differently for a tall matrix
    hook = KernelHook("avx2", ["q8_0", "q4_0"], kv_cache_tokens=0, max_batch_tokens=1, thread_count=thread_count)
    with ggml.GraphBuilder(1 << 25) as builder:
        inputs = [builder.add_constant(ggml.F32, (token_count, 4096), draw_normal(token_count, 4096)) for _ in range(2)]
        matrices, nodes = [], []
        for seed, ((format_name, source), row_count) in enumerate(zip(gemms, row_counts, strict=True)):
            matrices.append(data := quantize_weights(format_name, draw_normal(row_count, 4096, seed=seed)))
            packed = np.zeros(get_packed_bytes(WEIGHT_FORMATS[format_name], ISAS["avx2"], row_count, 4096), np.uint8)
            pack_rows(WEIGHT_FORMATS[format_name], ISAS["avx2"], data, packed, 0, row_count)
            hook.buffers.append(packed)
            matrix = builder.add_constant(ggml.get_type_id(format_name), (row_count, 4096), data)
            ggml.view_tensor(matrix).user_data = packed.ctypes.data
            nodes.append(builder.add_node("mul_mat", matrix, inputs[source]))
        for seed, first in (10, 0), (20, 3):  # the second run starts on the tensor that the first ended with
            values = [draw_normal(token_count, 4096, seed=seed + n) for n in range(2)]
            for tensor, x in zip(inputs, values, strict=True):
                ggml.view_memory(ggml.view_tensor(tensor).address, np.float32, x.size)[:] = x.flat
            for node in nodes[first:]:
                hook.visit_node(node)
            builder.run(builder.build_graph(*nodes[first:]), thread_count)
            for (format_name, source), data, node in list(zip(gemms, matrices, nodes, strict=True))[first:]:
                actual = ggml.view_memory(ggml.view_tensor(node).address, np.float32, len(data) * token_count)
                assert np.array_equal(actual, run_gemm("avx2", format_name, data, values[source]).ravel())
