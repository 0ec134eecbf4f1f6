import gguf
import numpy as np
import pytest

from server.kernels import ggml
from server.kernels.graph_hook import KernelHook
from server.kernels.isa import ISAS, list_supported_isas
from server.kernels.weight_formats import BLOCK_SIZE, WEIGHT_FORMATS
from server.kernels.weight_packing import get_packed_bytes, pack_rows

# Only a few, since emulated code compiles slowly.
EMULATED_FORMATS = {"avx512-vnni": ["q8_0", "iq4_xs", "f16"], "avx-vnni": ["q5_K", "q6_K"]}
CASES = [
    (isa, format_name)
    for isa in ISAS
    for format_name in (WEIGHT_FORMATS if isa in list_supported_isas() else EMULATED_FORMATS.get(isa, []))
]
pytestmark = pytest.mark.parametrize(("isa_name", "format_name"), CASES, indirect=["isa_name"])


def get_row_bytes(format_name, column_count):
    weight_format = WEIGHT_FORMATS[format_name]
    return column_count // (BLOCK_SIZE * weight_format.blocks_per_super_block) * weight_format.gguf_bytes


def quantize_weights(format_name, weights):
    data = np.zeros((len(weights), get_row_bytes(format_name, weights.shape[1])), np.uint8)
    type_id = ggml.get_type_id(format_name)
    ggml.call_function("ggml_quantize_chunk", type_id, weights.ctypes.data, data.ctypes.data, 0, *weights.shape, 0)
    return data


def dequantize_weights(format_name, data):
    return gguf.dequantize(data, gguf.GGMLQuantizationType[format_name.upper()]).astype(np.float64)


def run_gemm(isa_name, format_name, data, x, thread_count=1, expert_ids=None, expert_count=1):
    """Return x times the transposed weights. With expert_ids, data has the rows of all the experts."""
    weight_format, row_count = WEIGHT_FORMATS[format_name], len(data)
    packed = np.zeros(get_packed_bytes(weight_format, ISAS[isa_name], row_count, x.shape[-1]), np.uint8)
    for first in range(0, row_count, 64):
        pack_rows(weight_format, ISAS[isa_name], data[first : first + 64], packed, first, row_count)
    hook = KernelHook(isa_name, [format_name], kv_cache_tokens=0, max_batch_tokens=len(x), thread_count=thread_count)
    with ggml.GraphBuilder(1 << 25) as builder:
        expert_rows = row_count // expert_count
        weights = builder.add_constant(ggml.get_type_id(format_name), (expert_count, expert_rows, x.shape[-1]), data)
        ggml.view_tensor(weights).user_data = packed.ctypes.data
        inputs = builder.add_constant(ggml.F32, x.shape, x)
        if expert_ids is None:
            node, shape = builder.add_node("mul_mat", weights, inputs), (*x.shape[:-1], row_count)
        else:
            ids_tensor = builder.add_constant(ggml.get_type_id("i32"), expert_ids.shape, expert_ids.astype(np.int32))
            node, shape = builder.add_node("mul_mat_id", weights, inputs, ids_tensor), (*expert_ids.shape, expert_rows)
        actual = ggml.view_memory(ggml.view_tensor(node).address, np.float32, np.prod(shape))
        actual[:] = np.nan
        hook.visit_node(node)
        assert ggml.view_tensor(node).op == ggml.CUSTOM
        builder.run(builder.build_graph(node), thread_count)
        return actual.reshape(shape).copy()


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def test_odd_shapes_match_numpy_within_the_quantization_error(isa_name, format_name):
    super_block_size = BLOCK_SIZE * WEIGHT_FORMATS[format_name].blocks_per_super_block
    shapes = [(1, 1, (1,)), (17, 3, (2,)), (33, 2, (7,)), (64, 5, (13,)), (95, 1, (2, 3, 5))]
    for row_count, super_block_count, batch_shape in shapes:
        column_count = super_block_count * super_block_size
        data = quantize_weights(format_name, draw_normal(row_count, column_count))
        x = draw_normal(*batch_shape, column_count, seed=1)
        error = run_gemm(isa_name, format_name, data, x) - x @ dequantize_weights(format_name, data).T
        assert np.abs(error).max() < 0.04 * column_count**0.5


def test_any_quants_are_unpacked_exactly(isa_name, format_name):
    """Random bytes reach quants and scales that a quantizer never writes. One-hot inputs read each weight back."""
    weight_format = WEIGHT_FORMATS[format_name]
    data = np.random.default_rng(2).integers(0, 256, (400, get_row_bytes(format_name, 256)), np.uint8)
    if not weight_format.is_quantized:
        data[:, 1::2] &= 0xBF  # finite
    if format_name == "mxfp4":
        data[:, ::17] = 104 + data[:, ::17] % 40  # scales from 2**-24 to 2**15
    with np.errstate(invalid="ignore"):
        data = data[np.isfinite(dequantize_weights(format_name, data)).all(axis=1)]
    weights = dequantize_weights(format_name, data)
    actual = run_gemm(isa_name, format_name, data, np.eye(256, dtype=np.float32)).T
    assert len(data) > 100
    if not (weight_format.is_quantized and ISAS[isa_name].scales_while_widening):  # a one-hot input stays exact
        assert (np.abs(actual - weights) <= 1e-5 * np.abs(weights).max(axis=1, keepdims=True)).all()
    actual, weights = (x.reshape(-1, BLOCK_SIZE * weight_format.blocks_per_super_block) for x in (actual, weights))
    assert (np.abs(actual - weights) <= 1e-3 * np.abs(weights).max(axis=1, keepdims=True)).all()  # an eighth of a quant


def test_the_largest_quants_do_not_overflow(isa_name, format_name):
    weight_format, row_bytes = WEIGHT_FORMATS[format_name], get_row_bytes(format_name, 256)
    filled = np.repeat(np.array([[0x00], [0x80], [0x7F], [0xFF], [0x0F], [0xF0]], np.uint8), row_bytes, axis=1)
    f16_offsets = {"q3_K": [108], "q6_K": [208]}.get(format_name, [0, 2] if weight_format.has_min else [0])
    for start in range(0, row_bytes, weight_format.gguf_bytes):  # the F16 scales become 1.0
        for offset in f16_offsets:
            filled[:, start + offset : start + offset + 2] = (128, 0x77) if format_name == "mxfp4" else (0x00, 0x3C)
    random_signs = quantize_weights(format_name, np.sign(draw_normal(8, 256)))
    data = np.concatenate([filled if weight_format.is_quantized else filled & 0x3F, random_signs])
    weights = dequantize_weights(format_name, data)
    patterns = [[1], [-1], [1, -1], [1, 1, 0, 0], [1, 1, 0, 0, 0, 0, 0, 0], [-1, -0.5, 0, 0, -0.5, 0, 0, 0]]
    x = np.array([*(np.resize(pattern, 256) for pattern in patterns), *np.sign(weights[6:])], np.float32)
    error = np.abs(run_gemm(isa_name, format_name, data, x) - x @ weights.T)
    magnitudes = np.abs(weights)
    magnitudes[:6] += 2 * ISAS[isa_name].get_product_shift(weight_format)  # dropped bits count beside a quant of 1
    assert (error <= 0.01 * np.abs(x) @ magnitudes.T).all()


def test_tiny_huge_and_zero_inputs_keep_their_scale(isa_name, format_name):
    data, x = quantize_weights(format_name, draw_normal(20, 256)), draw_normal(1, 256, seed=3)
    scales = np.array([[1], [2.0**-90], [2.0**90], [0], [1e-44]], np.float32)
    actual = run_gemm(isa_name, format_name, data, x * scales)
    np.testing.assert_allclose(actual[:4], actual[0] * scales[:4], rtol=1e-5)
    assert np.abs(actual[4]).max() < 1e-36


def test_a_token_gives_the_same_bits_in_any_batch_on_any_threads(isa_name, format_name):
    data = quantize_weights(format_name, draw_normal(70, 4096))
    x = draw_normal(131, 4096, seed=4)  # more tokens than one partition holds
    expected = run_gemm(isa_name, format_name, data, x)
    batches = [(1, 5, 1), (2, 9, 2), (3, 1, 3), (5, 0, 5), (2, 7, 49), (3, 0, 131), (8, 20, 100)]
    for thread_count, start, count in batches:
        actual = run_gemm(isa_name, format_name, data, x[start : start + count], thread_count)
        assert np.array_equal(actual, expected[start : start + count])


def test_rows_shared_among_threads_are_all_written(isa_name, format_name):
    data = quantize_weights(format_name, draw_normal(6200, 256))  # enough rows for work stealing
    x = draw_normal(2, 256, seed=5)
    assert np.array_equal(run_gemm(isa_name, format_name, data, x, 3), run_gemm(isa_name, format_name, data, x))


def test_each_expert_gives_the_bits_that_it_gives_as_a_dense_matrix(isa_name, format_name):
    data, random = quantize_weights(format_name, draw_normal(5 * 64, 4096)), np.random.default_rng(6)
    for thread_count, token_count, input_count in [(1, 1, 1), (2, 7, 3), (3, 90, 1), (2, 90, 3)]:
        x = draw_normal(token_count, input_count, 4096, seed=7)
        # Expert 2 gets more tokens than one partition holds and 3 gets none. -1 skips an assignment.
        expert_ids = random.choice([-1, 0, 1, 2, 4], (token_count, 3), p=[0.1, 0.1, 0.1, 0.6, 0.1])
        dense = np.broadcast_to(run_gemm(isa_name, format_name, data, x), (token_count, 3, 5 * 64))
        chosen = np.take_along_axis(dense.reshape(token_count, 3, 5, 64), expert_ids[..., None, None], axis=2)[:, :, 0]
        actual = run_gemm(isa_name, format_name, data, x, thread_count, expert_ids, expert_count=5)
        assert np.array_equal(actual, chosen * (expert_ids >= 0)[..., None])
    assert not run_gemm(isa_name, format_name, data, x, 2, np.full_like(expert_ids, -1), expert_count=5).any()
