"""Quantizes activations to int8 in blocks of 32, for the GEMM microkernel. For float weights they are only copied.

    token  | header: F32 token scale, padding | block 0 | block 1 | ...
    block  | 32 int8 quants | scale | F32 sum of the values | for each group, -zero_point * the sum of its quants |

With VNNI a block has one F32 scale, as in ggml's Q8_0. AVX2 sums the columns 0, 1, 4, 5 ... and 2, 3, 6, 7 ... apart,
and widens the two sums with an instruction that also multiplies. So there each half of a block has its own scale at no
cost: an int16 multiple of the token scale.
"""

import operator
from collections.abc import Callable

from .codegen import simd_function
from .isa import IsaBuilder
from .simd import F32, I8, I16, I32, Accumulator, Value
from .weight_formats import BLOCK_SIZE, WEIGHT_FORMATS, WeightFormat

TOKEN_HEADER_BYTES = 16
SCALE_OFFSET, SUM_OFFSET, ZERO_POINT_OFFSET = 32, 36, 40  # in a block
MAX_INTEGER_SCALE = 16000  # four int16 sums times this fit in an int32
ADJACENT_LANES = [lane ^ 1 for lane in range(BLOCK_SIZE)]


def _compute_reciprocal(simd: IsaBuilder, x: Value) -> Value:
    """Return 1 / x, or 0 where that would overflow."""
    return simd.select_where(x < 1e-36, Value(simd, F32(0)), Value(simd, F32(1)) / x)


def _quantize_with_float_scale(simd: IsaBuilder, weight_format: WeightFormat, x: Value, target: Value) -> None:
    scale = simd.compute_abs(x).reduce_lanes(simd.select_max) * (1 / 127)
    quants = simd.round_to_nearest(x * _compute_reciprocal(simd, scale)).convert_to(I32)
    simd.store(target, quants.convert_to(I8))
    simd.store(target + SCALE_OFFSET, scale)
    for group, columns in enumerate(weight_format.group_columns):
        group_sum = quants.shuffle_lanes(columns).reduce_lanes(operator.add)
        simd.store(target + (ZERO_POINT_OFFSET + 4 * group), group_sum * -weight_format.zero_point)
    if weight_format.has_min:
        simd.store(target + SUM_OFFSET, quants.reduce_lanes(operator.add).convert_to(F32) * scale)


def _reduce_halves(values: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Return four lanes: twice the reduction of the columns 0, 1, 4, 5 ..., then twice that of 2, 3, 6, 7 ..."""
    four_lanes = values.reduce_lanes(combine, 4)
    return combine(four_lanes, four_lanes.shuffle_lanes(ADJACENT_LANES[:4]))


def _quantize_with_integer_scales(
    simd: IsaBuilder, weight_format: WeightFormat, x: Value, target: Value, inverse_token_scale: Value
) -> None:
    magnitudes, shift = simd.compute_abs(x), simd.isa.get_product_shift(weight_format)
    if shift:  # the sum of two adjacent quants, times weights of up to 255, must fit in an int16
        magnitudes = simd.select_max(magnitudes, simd.compute_abs(x + x.shuffle_lanes(ADJACENT_LANES)))
    max_magnitudes = _reduce_halves(magnitudes, simd.select_max)
    scales = (max_magnitudes * (inverse_token_scale * (1 / 127))).convert_to(I32) + 1
    inverse_scales = inverse_token_scale / scales.convert_to(F32)
    inverse_scales = inverse_scales.shuffle_lanes([column % 4 for column in range(BLOCK_SIZE)])
    quants = stored_quants = simd.round_to_nearest(x * inverse_scales).convert_to(I32)
    if shift:  # negate every odd step, which the microkernel subtracts
        lanes = [column if column & 4 else BLOCK_SIZE + column for column in range(BLOCK_SIZE)]
        stored_quants = (quants * -1).shuffle_lanes(lanes, quants)
    simd.store(target, stored_quants.convert_to(I8))
    simd.store(target + SCALE_OFFSET, scales.shuffle_lanes([0, 2]).convert_to(I16))
    for group, columns in enumerate(weight_format.group_columns):
        terms = _reduce_halves(quants.shuffle_lanes(columns), operator.add) * -(weight_format.zero_point >> shift)
        simd.store(target + (ZERO_POINT_OFFSET + 4 * group), terms.shuffle_lanes([0, 2]).convert_to(I16))
    if weight_format.has_min:
        scaled_sums = quants.reduce_lanes(operator.add, 4) * scales
        simd.store(target + SUM_OFFSET, scaled_sums.reduce_lanes(operator.add).convert_to(F32))


@simd_function
def quantize_activations(simd: IsaBuilder, format_name: str, source: Value, target: Value, block_count: Value) -> None:
    """Write the F32 activations of one token at source to target, as weights of format_name need them."""
    weight_format = WEIGHT_FORMATS[format_name]

    def load_block(block: Value) -> Value:
        return simd.load(source + block * (4 * BLOCK_SIZE), F32, BLOCK_SIZE)

    if weight_format.is_quantized and simd.isa.scales_while_widening:
        max_magnitudes = Accumulator(simd.broadcast_constant(F32, 0, BLOCK_SIZE))
        with simd.emit_loop(block_count) as block:
            max_magnitudes.value = simd.select_max(max_magnitudes.value, simd.compute_abs(load_block(block)))
        shift = simd.isa.get_product_shift(weight_format)
        headroom = 2 if shift else 1  # with a shift, a scale also covers the sum of two adjacent values
        token_scale = max_magnitudes.value.reduce_lanes(simd.select_max) * (headroom / (127 * MAX_INTEGER_SCALE))
        inverse_token_scale = _compute_reciprocal(simd, token_scale)
        simd.store(target, token_scale * 2.0**shift)

    with simd.emit_loop(block_count) as block:
        x = load_block(block)
        block_target = target + TOKEN_HEADER_BYTES + block * weight_format.activation_block_bytes
        if not weight_format.is_quantized:
            simd.store(block_target, x)
        elif simd.isa.scales_while_widening:
            _quantize_with_integer_scales(simd, weight_format, x, block_target, inverse_token_scale)
        else:
            _quantize_with_float_scale(simd, weight_format, x, block_target)
