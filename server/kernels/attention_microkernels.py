"""The SIMD microkernels of attention: the transpose of keys, the QK product, the softmax and the PV product.

Keys and values are gathered through lists of addresses, which extend PREFETCH_CELLS past the cells that a call reads.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from .codegen import simd_function
from .isa import IsaBuilder
from .simd import CACHE_LINE_BYTES, F16, F32, I32, I64, Accumulator, Value

MAX_TILE_ROWS = 6
PREFETCH_CELLS = 48


class MatrixView(NamedTuple):
    """Rows of F32. A field is an int in compiled code, and a Value in a microkernel."""

    address: Any
    row_stride: Any  # bytes


def _load_address(simd: IsaBuilder, address_list: Value, index: Value | int) -> Value:
    return simd.load_scalar(address_list + index * 8, I64)


def _accumulate_tile(
    simd: IsaBuilder,
    sums: list[list[Accumulator]],
    left: MatrixView,
    load_right_row: Callable[[Value], list[Value]],
    depth: Value,
) -> None:
    """Add left times the right-hand matrix to sums, as `depth` outer products."""
    with simd.emit_loop(depth) as index:
        right_row = load_right_row(index)
        for row, row_sums in enumerate(sums):
            factor = simd.load_scalar(left.address + left.row_stride * row + index * 4, F32)
            for vector, total in zip(right_row, row_sums, strict=True):
                total.value = simd.multiply_add(vector, factor, total.value)


@simd_function
def transpose_keys(simd: IsaBuilder, key_addresses: Value, head_size: Value, key_count: Value, tile: Value) -> None:
    """Gather up to one tile of F16 keys as F32, with one key in each lane and one channel in each row."""
    lanes, log2_lanes = simd.lanes, simd.lanes.bit_length() - 1
    row_bytes = simd.vector_bytes * simd.isa.attention_tile_vectors
    with simd.emit_loop((key_count + (lanes - 1)) >> log2_lanes) as vector:
        addresses = key_addresses + vector * (8 * lanes)
        with simd.emit_loop((head_size + 31) >> 5) as line:  # a cache line holds 32 channels
            for lane in range(lanes):
                simd.prefetch_line(_load_address(simd, addresses, lane + PREFETCH_CELLS) + line * CACHE_LINE_BYTES)
        with simd.emit_loop(head_size >> log2_lanes) as square:
            keys = [
                simd.load(_load_address(simd, addresses, lane) + square * (2 * lanes), F16).convert_to(F32)
                for lane in range(lanes)
            ]
            for index, channel in enumerate(simd.transpose_square(keys)):
                simd.store(tile + (square * lanes + index) * row_bytes + vector * simd.vector_bytes, channel)


@simd_function
def compute_qk_tile(
    simd: IsaBuilder, row_count: Value, queries: Value, head_size: Value, key_tile: Value, scores: MatrixView
) -> None:
    """Store the QK product of row_count contiguous queries and a tile of transposed keys to scores."""
    offsets = [simd.vector_bytes * vector for vector in range(simd.isa.attention_tile_vectors)]

    def load_channel(channel: Value) -> list[Value]:
        return [simd.load(key_tile + channel * (simd.vector_bytes * len(offsets)) + offset, F32) for offset in offsets]

    for rows in simd.emit_switch(row_count, MAX_TILE_ROWS):
        sums = [[Accumulator(simd.broadcast_constant(F32, 0)) for _ in offsets] for _ in range(rows)]
        _accumulate_tile(simd, sums, MatrixView(queries, head_size * 4), load_channel, head_size)
        for row, row_sums in enumerate(sums):
            for offset, total in zip(offsets, row_sums, strict=True):
                simd.store(scores.address + scores.row_stride * row + offset, total.value)


class ValueTile(NamedTuple):
    """The right-hand side of a PV product."""

    addresses: Any  # the address of a list with each cell's value
    cell_count: Any
    first_channel: Any


@simd_function
def accumulate_pv_tile(
    simd: IsaBuilder, width: str, row_count: Value, probabilities: MatrixView, values: ValueTile, output: MatrixView
) -> None:
    """Add the PV product to row_count rows of output. width is "tile" or "vector": how many channels it covers."""
    channels = [simd.lanes * vector for vector in range(simd.isa.attention_tile_vectors if width == "tile" else 1)]

    def locate_value(cell: Value) -> Value:
        return _load_address(simd, values.addresses, cell) + values.first_channel * 2  # type: ignore[no-any-return]

    def load_value(cell: Value) -> list[Value]:
        for line in range(0, 2 * simd.lanes * len(channels), CACHE_LINE_BYTES):
            simd.prefetch_line(locate_value(cell + PREFETCH_CELLS) + line)
        return [simd.load(locate_value(cell) + 2 * channel, F16).convert_to(F32) for channel in channels]

    for rows in simd.emit_switch(row_count, MAX_TILE_ROWS):
        targets = [
            [output.address + output.row_stride * row + 4 * channel for channel in channels] for row in range(rows)
        ]
        sums = [[Accumulator(simd.load(target, F32)) for target in row_targets] for row_targets in targets]
        _accumulate_tile(simd, sums, probabilities, load_value, values.cell_count)
        for row_targets, row_sums in zip(targets, sums, strict=True):
            for target, total in zip(row_targets, row_sums, strict=True):
                simd.store(target, total.value)


def _compute_exp2(simd: IsaBuilder, x: Value) -> Value:
    """Return 2**x for x <= 0, within 2e-7, by a Taylor series. Below 2**-64 it is 0, since denormals are slow."""
    exponent = simd.round_to_nearest(x)
    fraction, series = x - exponent, simd.broadcast_constant(F32, math.log(2) ** 6 / 720)
    for degree in range(5, -1, -1):
        series = simd.multiply_add(series, fraction, math.log(2) ** degree / math.factorial(degree))
    result = (series.bitcast_to(I32) + (exponent.convert_to(I32) << 23)).bitcast_to(F32)
    return simd.select_where(x < -64.0, simd.broadcast_constant(F32, 0), result)


@simd_function
def compute_softmax(simd: IsaBuilder, scores: Value, count: Value) -> Value:
    """Replace base-2 scores by unnormalized probabilities, and return their sum. Overwrites one vector past the end."""
    minus_infinity = simd.broadcast_constant(F32, -math.inf)
    simd.store(scores + count * 4, minus_infinity)
    vector_count = (count + (simd.lanes - 1)) >> (simd.lanes.bit_length() - 1)
    max_scores, sums = Accumulator(minus_infinity), Accumulator(simd.broadcast_constant(F32, 0))
    with simd.emit_loop(vector_count) as vector:
        max_scores.value = simd.select_max(max_scores.value, simd.load(scores + vector * simd.vector_bytes, F32))
    max_score = max_scores.value.reduce_lanes(simd.select_max)
    with simd.emit_loop(vector_count) as vector:
        probabilities = _compute_exp2(simd, simd.load(scores + vector * simd.vector_bytes, F32) - max_score)
        simd.store(scores + vector * simd.vector_bytes, probabilities)
        sums.value += probabilities
    return sums.value.reduce_lanes(operator.add)
