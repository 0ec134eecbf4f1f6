"""The register-blocked GEMM microkernel. It computes one tile: a panel of packed weights times a few tokens.

Each output is summed block by block in one lane of one register, so it does not depend on the batch or on the thread
count. One body serves every weight format and ISA.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from .activations import SCALE_OFFSET, SUM_OFFSET, TOKEN_HEADER_BYTES, ZERO_POINT_OFFSET
from .codegen import ceil_divide, jit_kernel, simd_function
from .isa import Isa, IsaBuilder
from .simd import CACHE_LINE_BYTES, F16, F32, I8, I16, I32, Accumulator, Value
from .weight_formats import BLOCK_SIZE, PANEL_VECTORS, STEPS_PER_BLOCK, WEIGHT_FORMATS, WeightFormat

PREFETCH_DISTANCE = 4  # blocks
PREFETCH_FRACTION_BITS = 8  # of a Prefetch's fixed-point numbers
PREFETCHING_TILES = 4  # the last tiles of a panel, which prefetch the next panel
# What a tile does with the cache of its panel's unpacked weights. Only a tile with the maximum of tokens may use it.
BYPASS_UNPACKED, STORE_UNPACKED, LOAD_UNPACKED = range(3)

TileSums = list[list[Accumulator]]  # by token, then by vector of the panel


# A field of these structs is an int in compiled code, and a Value in the microkernel.
class Panel(NamedTuple):
    matrix: Any  # the address of the packed matrix
    strip_bytes: Any
    number: Any  # among the matrix's panels
    block_count: Any  # in a row
    unpacked_cache: Any  # an address


class Tile(NamedTuple):
    variant: Any  # the token count plus BYPASS_UNPACKED, STORE_UNPACKED or LOAD_UNPACKED
    activations: Any  # the address of the first token's quantized activations
    output: Any  # the address of the first token's results
    output_stride: Any  # bytes from one token's results to the next


class Prefetch(NamedTuple):
    """Which weights a tile prefetches, as fixed-point counts of blocks."""

    start: Any  # from the start of the matrix
    advance: Any  # for each block that the tile computes


def get_unpacked_block_bytes(isa: Isa, weight_format: WeightFormat) -> int:
    """Return the size of one unpacked block of a panel, or 0 where caching it does not pay."""
    is_slow_to_unpack = (
        len(weight_format.bit_planes) > 1 or weight_format.sub_scales_per_block or weight_format.codebook
    )
    if not (is_slow_to_unpack and isa.caches_unpacked_panel):
        return 0
    return 4 * isa.panel_rows * (STEPS_PER_BLOCK + weight_format.groups_per_block + weight_format.has_min)


@dataclass
class _QuantizedBlock:
    """Emits the loads of one block of a panel. Each method returns one Value for each vector of the panel."""

    simd: IsaBuilder
    weight_format: WeightFormat
    slices: list[Value]  # the block's address in each strip
    scales: Value  # the super-block's address in the strip of scales
    index_in_super_block: Value
    cache_mode: int
    cache_cursor: Value  # every tile asks for the vectors in the same order

    def load_quants(self, step: int) -> list[Value]:
        """Return four columns of each row, as unsigned bytes."""
        return self._load_vectors(I32, partial(self._unpack_quants, step))

    def load_scales(self, group: int) -> list[Value]:
        return self._load_vectors(F32, partial(self._unpack_scale, 0, group))

    def load_mins(self) -> list[Value]:
        return self._load_vectors(F32, partial(self._unpack_scale, 1, self.weight_format.groups_per_block))

    def _load_vectors(self, element_type: Any, unpack: Callable[[int], Value]) -> list[Value]:
        simd, values = self.simd, []
        for vector in range(PANEL_VECTORS):
            value = simd.load(self.cache_cursor, element_type) if self.cache_mode == LOAD_UNPACKED else unpack(vector)
            if self.cache_mode == STORE_UNPACKED:
                simd.store(self.cache_cursor, value)
            self.cache_cursor += simd.vector_bytes
            values.append(value)
        return values

    def _unpack_quants(self, step: int, vector: int) -> Value:
        simd, weight_format = self.simd, self.weight_format
        quants, low_bit = None, 0
        for bits in weight_format.bit_planes:
            word_in_plane, field = divmod(step, 8 // bits)
            strip, word = divmod(low_bit + word_in_plane, weight_format.slice_bytes // 4)
            plane = simd.load(self.slices[strip] + simd.vector_bytes * (PANEL_VECTORS * word + vector), I32)
            if bits < 8:
                shift = field * bits - low_bit
                mask = ((2**bits - 1) << low_bit) * 0x01010101
                plane = (plane >> shift if shift >= 0 else plane << -shift) & mask
            quants = quants | plane if quants else plane
            low_bit += bits
        assert quants
        if not weight_format.codebook:
            return quants
        return simd.isa.look_up_bytes([value + weight_format.zero_point for value in weight_format.codebook], quants)

    def _unpack_scale(self, f16_index: int, sub_scale_index: int, vector: int) -> Value:
        simd, panel_rows, first_row = self.simd, self.simd.isa.panel_rows, vector * self.simd.lanes
        sub_scale_count = self.weight_format.sub_scales_per_block
        f16_scales = self.scales + self.weight_format.blocks_per_super_block * sub_scale_count * panel_rows
        scale = simd.load(f16_scales + 2 * (f16_index * panel_rows + first_row), F16).convert_to(F32)
        if sub_scale_count:
            sub_scales = self.scales + (self.index_in_super_block * sub_scale_count + sub_scale_index) * panel_rows
            scale *= simd.load(sub_scales + first_row, I8).convert_to(F32)
        return scale


def _compute_group_dots(block: _QuantizedBlock, activations: list[Value], group: int) -> list[list[Value]]:
    """Return the int32 dot products over one group of columns, by token and then by vector of the panel."""
    simd, isa, weight_format = block.simd, block.simd.isa, block.weight_format
    shift, steps_per_widening = isa.get_product_shift(weight_format), isa.get_steps_per_widening(weight_format)

    def load_initial_sum(token: Value) -> Value | None:
        if not weight_format.zero_point:
            return None
        return simd.broadcast_scalar(simd.load_scalar(token + (ZERO_POINT_OFFSET + 4 * group), I32))

    partial_sums = [[load_initial_sum(token)] * PANEL_VECTORS for token in activations]
    dots: list[list[Any]] = [[None] * PANEL_VECTORS for _ in activations]
    for step in range(group * weight_format.steps_per_group, (group + 1) * weight_format.steps_per_group):
        weights = block.load_quants(step)
        # A shift always rounds down. Odd steps have negated activations and are subtracted, which cancels that bias.
        sign = -1 if shift and step % 2 else 1
        for token, token_sums, token_dots in zip(activations, partial_sums, dots, strict=True):
            four_columns = simd.broadcast_scalar(simd.load_scalar(token + 4 * step, I32))
            for vector in range(PANEL_VECTORS):
                total = isa.accumulate_dot(token_sums[vector], weights[vector], four_columns, shift, sign)
                if (step + 1) % steps_per_widening:
                    token_sums[vector] = total
                    continue
                total = isa.widen_sums(total, simd.load_scalar(token + SCALE_OFFSET, I32))
                token_dots[vector] = (
                    simd.prevent_reassociation(token_dots[vector] + total) if token_dots[vector] else total
                )
                token_sums[vector] = None
    return dots


def _accumulate_quantized_block(block: _QuantizedBlock, activations: list[Value], sums: TileSums) -> None:
    simd = block.simd
    for group in range(block.weight_format.groups_per_block):
        dots, weight_scales = _compute_group_dots(block, activations, group), block.load_scales(group)
        for token, token_dots, token_sums in zip(activations, dots, sums, strict=True):
            for dot, scale, total in zip(token_dots, weight_scales, token_sums, strict=True):
                if not simd.isa.scales_while_widening:
                    scale *= simd.load_scalar(token + SCALE_OFFSET, F32)
                total.value = simd.multiply_add(dot.convert_to(F32), scale, total.value)
    if block.weight_format.has_min:
        for vector, mins in enumerate(block.load_mins()):
            for token, token_sums in zip(activations, sums, strict=True):
                total = token_sums[vector]
                total.value = simd.multiply_add(mins, simd.load_scalar(token + SUM_OFFSET, F32), total.value)


def _accumulate_float_block(
    simd: IsaBuilder, format_name: str, slices: list[Value], activations: list[Value], sums: TileSums
) -> None:
    def load_weights(address: Value) -> Value:
        if format_name == "f32":
            return simd.load(address, F32)
        if format_name == "f16":
            return simd.load(address, F16).convert_to(F32)
        return (simd.load(address, I16).convert_to(I32) << 16).bitcast_to(F32)

    slice_columns = BLOCK_SIZE // len(slices)
    vector_bytes = WEIGHT_FORMATS[format_name].gguf_bytes // BLOCK_SIZE * simd.lanes
    for strip, address in enumerate(slices):
        with simd.emit_loop(slice_columns) as column:
            weights = [
                load_weights(address + (column * PANEL_VECTORS + vector) * vector_bytes)
                for vector in range(PANEL_VECTORS)
            ]
            for token, token_sums in zip(activations, sums, strict=True):
                for weight, total in zip(weights, token_sums, strict=True):
                    activation = simd.load_scalar(token + (column + strip * slice_columns) * 4, F32)
                    total.value = simd.multiply_add(weight, activation, total.value)


def _prefetch_block(simd: IsaBuilder, weight_format: WeightFormat, panel: Panel, position: Value) -> None:
    """Prefetch one block's bytes of each strip, at a fixed-point position."""
    slice_bytes = weight_format.slice_bytes * simd.isa.panel_rows
    scale_bytes = weight_format.scale_bytes * simd.isa.panel_rows // weight_format.blocks_per_super_block
    for strip, block_bytes in enumerate([slice_bytes] * weight_format.strip_count + [scale_bytes]):
        # Scales are fetched a super-block sooner, since its first block needs its last bytes.
        lead_bytes = 8 * block_bytes if strip == weight_format.strip_count else 0
        offset = ((position * block_bytes) >> PREFETCH_FRACTION_BITS) + lead_bytes
        for line in range(0, block_bytes, CACHE_LINE_BYTES):
            simd.prefetch_line(panel.matrix + panel.strip_bytes * strip + offset + line, non_temporal=True)


@simd_function
def compute_tile(simd: IsaBuilder, format_name: str, panel: Panel, tile: Tile, prefetch: Prefetch) -> None:
    """Multiply a panel by the tile's tokens. Each variant of tile gets its own unrolled loop."""
    weight_format, panel_rows = WEIGHT_FORMATS[format_name], simd.isa.panel_rows
    max_tokens, unpacked_bytes = (
        simd.isa.get_tile_tokens(weight_format),
        get_unpacked_block_bytes(simd.isa, weight_format),
    )
    blocks_per_super_block = weight_format.blocks_per_super_block
    super_block_count = panel.block_count >> (blocks_per_super_block.bit_length() - 1)

    for variant in simd.emit_switch(tile.variant, max_tokens + LOAD_UNPACKED if unpacked_bytes else max_tokens):
        token_count, cache_mode = min(variant, max_tokens), max(variant - max_tokens, BYPASS_UNPACKED)
        sums = [
            [Accumulator(simd.broadcast_constant(F32, 0)) for _ in range(PANEL_VECTORS)] for _ in range(token_count)
        ]
        token_bytes = panel.block_count * weight_format.activation_block_bytes + TOKEN_HEADER_BYTES
        tokens = [tile.activations + token_bytes * token for token in range(token_count)]

        with simd.emit_loop(super_block_count) as super_block, simd.emit_loop(blocks_per_super_block) as sub_block:
            block = super_block * blocks_per_super_block + sub_block
            activations = [
                token + TOKEN_HEADER_BYTES + block * weight_format.activation_block_bytes for token in tokens
            ]
            slice_index = panel.number * panel.block_count + block
            first_slice = panel.matrix + slice_index * (weight_format.slice_bytes * panel_rows)
            slices = [first_slice + panel.strip_bytes * strip for strip in range(weight_format.strip_count)]
            if cache_mode != LOAD_UNPACKED:
                _prefetch_block(simd, weight_format, panel, prefetch.start + block * prefetch.advance)
            if weight_format.is_quantized:
                scales = panel.matrix + panel.strip_bytes * weight_format.strip_count
                scales += (panel.number * super_block_count + super_block) * (weight_format.scale_bytes * panel_rows)
                cached_block = panel.unpacked_cache + block * unpacked_bytes
                weights = _QuantizedBlock(simd, weight_format, slices, scales, sub_block, cache_mode, cached_block)
                _accumulate_quantized_block(weights, activations, sums)
            else:
                _accumulate_float_block(simd, format_name, slices, activations, sums)

        has_token_scale = weight_format.is_quantized and simd.isa.scales_while_widening
        for token, token_sums in enumerate(sums):
            token_scale = simd.load_scalar(tokens[token], F32) if has_token_scale else 1.0
            for vector, total in enumerate(token_sums):
                simd.store(
                    tile.output + tile.output_stride * token + simd.vector_bytes * vector, total.value * token_scale
                )


@jit_kernel
def plan_prefetch(panel: Panel, is_cold: bool, has_next: bool, tile_index: int, tile_count: int) -> Prefetch:
    """Return what a tile prefetches. is_cold: no tile prefetched this panel. has_next: the next panel follows it.

    The last tiles of a panel each prefetch a share of the next. Otherwise the first tile would stall on memory, and the
    memory bus would be idle during the others.
    """
    one_block = 1 << PREFETCH_FRACTION_BITS
    own_panel_tiles = max(int(is_cold), tile_count - PREFETCHING_TILES)
    if tile_count == 1 or tile_index < own_panel_tiles:
        return Prefetch((panel.number * panel.block_count + PREFETCH_DISTANCE) * one_block, one_block)
    advance = ceil_divide(one_block, tile_count - own_panel_tiles) if has_next else 0
    next_panel = ((panel.number + 1) * panel.block_count + PREFETCH_DISTANCE) * one_block
    return Prefetch(next_panel + (tile_index - own_panel_tiles) * panel.block_count * advance, advance)
