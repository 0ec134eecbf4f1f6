"""Weight packing, as in BLIS: rearranges the rows of a GGUF matrix into the layout that the GEMM microkernel reads.

A *panel* is two vectors of rows, one row in each lane. A *block* is 32 columns. Quants are split into bit planes of 8,
4, 2 or 1 bits, so that one load, shift and mask give four columns of a vector of rows. Each block is cut into equal
*slices*, and slice i of every block goes to *strip* i, because a core reads several streams from memory half as fast
again as one. For Q8_0 on AVX2, with 16 rows in a panel:

    matrix   | strip 0 | strip 1 | strip 2 | strip 3 | scales |
    strip i  | panel 0: block 0, block 1, ... | panel 1: block 0, ... | ...         slice i of each
    slice i  | word 2i: row 0, row 1, ... row 15 | word 2i+1: row 0, ... row 15 |   a word is 4 columns, in 32 bits
    scales   | panel 0: super-block 0, super-block 1, ... | panel 1: ... | ...
      each   | int8 sub-scales, 16 rows each (K-quants only) | F16 scale, 16 rows | F16 min, 16 rows (if any) |

With narrower quants a word holds one bit plane of 8, 16 or 32 columns. A slice of a float type is eight columns, one
after another, and it has no scales.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend.numba_jit import jit
from .isa import Isa
from .weight_formats import BLOCK_SIZE, STEPS_PER_BLOCK, ByteArray, WeightFormat
from .workspace import round_up


def get_strip_bytes(slice_count: int, slice_bytes: int) -> int:
    """Round a strip's size up to an odd multiple of 128 bytes, so that the strips map to different cache sets."""
    return ((slice_count * slice_bytes + 127) & -128) | 128


def get_packed_bytes(weight_format: WeightFormat, isa: Isa, row_count: int, column_count: int) -> int:
    block_count = round_up(row_count, isa.panel_rows) * (column_count // BLOCK_SIZE)
    scales_bytes = get_strip_bytes(block_count // weight_format.blocks_per_super_block, weight_format.scale_bytes)
    return weight_format.strip_count * get_strip_bytes(block_count, weight_format.slice_bytes) + scales_bytes


def pack_rows(
    weight_format: WeightFormat, isa: Isa, rows: ByteArray, packed: ByteArray, first_row: int, total_rows: int
) -> None:
    """Write GGUF rows to a packed matrix of total_rows rows. first_row starts a panel, and zeros pad the last panel."""
    panel_rows, slice_bytes, scale_bytes = isa.panel_rows, weight_format.slice_bytes, weight_format.scale_bytes
    if padding := -len(rows) % panel_rows:
        rows = np.pad(rows, ((0, padding), (0, 0)))
    super_block_count = rows.shape[1] // weight_format.gguf_bytes
    block_count = super_block_count * weight_format.blocks_per_super_block
    strip_bytes = get_strip_bytes(round_up(total_rows, panel_rows) * block_count, slice_bytes)

    if weight_format.decode:
        quants, f16_scales, sub_scales = weight_format.decode(rows.reshape(-1, weight_format.gguf_bytes))
        items = _split_bit_planes(quants.view(np.uint32).reshape(-1, STEPS_PER_BLOCK), weight_format.bit_planes)
        offset = weight_format.strip_count * strip_bytes + first_row * super_block_count * scale_bytes
        for scales in (sub_scales, f16_scales.view(np.uint16)):
            if scales is not None:
                source = np.ascontiguousarray(scales).reshape(-1, panel_rows, super_block_count, 1, scales[0].size)
                block_stride = scale_bytes * panel_rows // source.itemsize
                _transpose_panels(source, packed[offset:].view(source.dtype), block_stride, 0)
                offset += panel_rows * scales[0].nbytes
    else:
        items = rows.view(f"u{weight_format.gguf_bytes // BLOCK_SIZE}")

    items_per_slice = slice_bytes // items.itemsize
    source = items.reshape(-1, panel_rows, block_count, weight_format.strip_count, items_per_slice)
    target = packed[first_row * block_count * slice_bytes :].view(source.dtype)
    _transpose_panels(source, target, items_per_slice * panel_rows, strip_bytes // source.itemsize)


def _split_bit_planes(quants: NDArray[np.uint32], bit_planes: tuple[int, ...]) -> NDArray[np.uint32]:
    """Convert each block from eight words of four one-byte quants to its bit planes, with one word for each bit."""
    if bit_planes == (8,):
        return quants
    planes, low_bit = np.zeros((len(quants), sum(bit_planes)), np.uint32), 0
    for bits in bit_planes:
        _fill_bit_plane(quants, planes, low_bit, bits)
        low_bit += bits
    return planes


@jit
def _fill_bit_plane(quants: NDArray[np.uint32], planes: NDArray[np.uint32], low_bit: int, bits: int) -> None:
    """Gather `bits` bits of every quant, from low_bit up, into as many words of each block, from word low_bit on."""
    mask = (2**bits - 1) * 0x01010101
    for step in range(STEPS_PER_BLOCK):
        word, shift = divmod(step * bits, 8)
        for block in range(len(quants)):
            planes[block, np.uintp(low_bit + word)] |= ((quants[block, step] >> low_bit) & mask) << shift


@jit
def _transpose_panels(source: NDArray[Any], target: NDArray[Any], block_stride: int, strip_stride: int) -> None:
    """Copy source to target with the rows of each panel as the innermost axis. The strides count items."""
    panel_count, panel_rows, block_count, strip_count, items_per_slice = source.shape
    for panel in range(panel_count):
        for block in range(block_count):
            for strip in range(strip_count):
                for item in range(items_per_slice):
                    start = (panel * block_count + block) * block_stride + strip * strip_stride + item * panel_rows
                    for row in range(panel_rows):  # an unsigned index skips numba's test for a negative one
                        target[np.uintp(start + row)] = source[panel, row, block, strip, item]
