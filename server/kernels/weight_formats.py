"""The weight types: how to decode each from GGUF, and the sizes of its parts in the layout of weight_packing.py.

In every quantized type a weight is `scale * (quant - zero_point) + min`, with one scale and min for each group of 16 or
32 columns. K-quants store these as int8 sub-scales, to be multiplied by F16 scales that a super-block of 8 blocks
shares. In the other types a super-block is one block.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ByteArray = NDArray[np.uint8]
BLOCK_SIZE = 32  # columns
STEPS_PER_BLOCK = BLOCK_SIZE // 4  # a step is the four columns that one int8 dot product takes
PANEL_VECTORS = 2  # a panel has one weight row for each lane of this many vectors
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
DOUBLED_FP4_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class SuperBlocks(NamedTuple):
    """Decoded super-blocks. Each array has one row for each super-block."""

    quants: ByteArray  # one byte for each weight
    f16_scales: ByteArray  # the F16 of the scales, then that of the mins
    sub_scales: ByteArray | None = None  # for each block: an int8 for each group's scale, then one for its min


@dataclass(frozen=True)
class WeightFormat:
    decode: Callable[[ByteArray], SuperBlocks] | None  # None for a float type
    gguf_bytes: int  # of one super-block in a GGUF file
    bit_planes: tuple[int, ...] = ()  # the widths in bits that a quant is split into, lowest first
    zero_point: int = 0
    blocks_per_super_block: int = 1
    groups_per_block: int = 1
    has_min: bool = False
    codebook: tuple[int, ...] = ()  # the value of each quant, in a non-linear type

    @property
    def is_quantized(self) -> bool:
        return self.decode is not None

    @property
    def quant_bits(self) -> int:
        return sum(self.bit_planes)

    @property
    def steps_per_group(self) -> int:
        return STEPS_PER_BLOCK // self.groups_per_block

    @property
    def group_columns(self) -> list[range]:
        """The columns of each group in a block."""
        group_size = BLOCK_SIZE // self.groups_per_block
        return [range(start, start + group_size) for start in range(0, BLOCK_SIZE, group_size)]

    @property
    def sub_scales_per_block(self) -> int:
        return self.groups_per_block + self.has_min if self.blocks_per_super_block > 1 else 0

    @property
    def strip_count(self) -> int:
        """The strips that hold quants or floats. Each holds one slice of every block."""
        return 4 if self.quant_bits % 4 == 0 else self.quant_bits

    @property
    def slice_bytes(self) -> int:
        """Bytes that one block of one row has in each strip."""
        block_bytes = BLOCK_SIZE * self.quant_bits // 8 if self.is_quantized else self.gguf_bytes
        return block_bytes // self.strip_count

    @property
    def scale_bytes(self) -> int:
        """Bytes that one super-block of one row has in the strip of scales."""
        if not self.is_quantized:
            return 0
        return self.blocks_per_super_block * self.sub_scales_per_block + 2 * (1 + self.has_min)

    @property
    def activation_block_bytes(self) -> int:
        """Bytes of one block of one token, in the layout of activations.py."""
        return 48 if self.is_quantized else 4 * BLOCK_SIZE


def _unpack_bits(data: ByteArray, bits: int, run_length: int) -> ByteArray:
    """Return a byte for each field of `bits` bits.

    GGUF keeps run_length values in the lowest bits of run_length bytes, the next run_length above them, and so on.
    """
    run_type = f"V{run_length}"  # numpy is slow on short rows, so each run is moved as one item
    runs = np.ascontiguousarray(data.view(run_type)).view(np.uint8)
    fields = [((runs >> shift) & (2**bits - 1)).view(run_type) for shift in range(0, 8, bits)]
    return np.stack(fields, axis=2).reshape(len(data), -1).view(np.uint8)


def _join_bits(low: ByteArray, high: ByteArray, low_bits: int = 4) -> ByteArray:
    return low | high * np.uint8(2**low_bits)  # numpy multiplies bytes faster than it shifts them


def _unpack_five_bits(data: ByteArray) -> ByteArray:
    return _join_bits(_unpack_bits(data[:, 4:], 4, 16), np.unpackbits(data[:, :4], axis=1, bitorder="little"))


def _unpack_k_scales(data: ByteArray) -> ByteArray:
    """Unpack the eight scales and eight mins, of six bits each, that Q4_K and Q5_K keep in twelve bytes."""
    head, tail = data[:, 4:12].reshape(-1, 2, 4), _unpack_bits(data[:, 12:16], 4, 4).reshape(-1, 2, 4)
    sub_scales = np.concatenate([head & 63, tail | (head >> 6 << 4)], axis=2).astype(np.uint8)
    sub_scales[:, 1] = -sub_scales[:, 1]  # GGUF subtracts a min
    return sub_scales.transpose(0, 2, 1)


def _decode_q8_0(data: ByteArray) -> SuperBlocks:
    return SuperBlocks(data[:, 2:] ^ np.uint8(128), data[:, :2])


def _decode_q4_0(data: ByteArray) -> SuperBlocks:
    return SuperBlocks(_unpack_bits(data[:, 2:], 4, 16), data[:, :2])


def _decode_q4_1(data: ByteArray) -> SuperBlocks:
    return SuperBlocks(_unpack_bits(data[:, 4:], 4, 16), data[:, :4])


def _decode_q5_0(data: ByteArray) -> SuperBlocks:
    return SuperBlocks(_unpack_five_bits(data[:, 2:]), data[:, :2])


def _decode_q5_1(data: ByteArray) -> SuperBlocks:
    return SuperBlocks(_unpack_five_bits(data[:, 4:]), data[:, :4])


def _decode_iq4_xs(data: ByteArray) -> SuperBlocks:
    sub_scales = _join_bits(_unpack_bits(data[:, 4:8], 4, 1), _unpack_bits(data[:, 2:4], 2, 1)) - np.uint8(32)
    return SuperBlocks(_unpack_bits(data[:, 8:], 4, 16), data[:, :2], sub_scales)


def _decode_mxfp4(data: ByteArray) -> SuperBlocks:
    """The scale is a power of two, which an F16 holds exactly for any weights from a millionth to 400,000."""
    scales = np.ldexp(1.0, np.minimum(data[:, :1].astype(int) - 128, 15)).astype(np.float16)
    return SuperBlocks(_unpack_bits(data[:, 1:], 4, 16), scales.view(np.uint8))


def _decode_q3_k(data: ByteArray) -> SuperBlocks:
    quants = _join_bits(_unpack_bits(data[:, 32:96], 2, 32), _unpack_bits(data[:, :32], 1, 32), low_bits=2)
    sub_scales = _join_bits(_unpack_bits(data[:, 96:104], 4, 8), _unpack_bits(data[:, 104:108], 2, 4)) - np.uint8(32)
    return SuperBlocks(quants, data[:, 108:], sub_scales)


def _decode_q4_k(data: ByteArray) -> SuperBlocks:
    return SuperBlocks(_unpack_bits(data[:, 16:], 4, 32), data[:, :4], _unpack_k_scales(data))


def _decode_q5_k(data: ByteArray) -> SuperBlocks:
    quants = _join_bits(_unpack_bits(data[:, 48:], 4, 32), _unpack_bits(data[:, 16:48], 1, 32))
    return SuperBlocks(quants, data[:, :4], _unpack_k_scales(data))


def _decode_q6_k(data: ByteArray) -> SuperBlocks:
    quants = _join_bits(_unpack_bits(data[:, :128], 4, 64), _unpack_bits(data[:, 128:192], 2, 32))
    return SuperBlocks(quants, data[:, 208:], data[:, 192:208])


WEIGHT_FORMATS = {  # by ggml's type names
    "f32": WeightFormat(None, 4 * BLOCK_SIZE),
    "f16": WeightFormat(None, 2 * BLOCK_SIZE),
    "bf16": WeightFormat(None, 2 * BLOCK_SIZE),
    "q8_0": WeightFormat(_decode_q8_0, 34, (8,), zero_point=128),
    "q4_0": WeightFormat(_decode_q4_0, 18, (4,), zero_point=8),
    "q4_1": WeightFormat(_decode_q4_1, 20, (4,), has_min=True),
    "q5_0": WeightFormat(_decode_q5_0, 22, (4, 1), zero_point=16),
    "q5_1": WeightFormat(_decode_q5_1, 24, (4, 1), has_min=True),
    "iq4_nl": WeightFormat(_decode_q4_0, 18, (4,), zero_point=128, codebook=IQ4_VALUES),
    "iq4_xs": WeightFormat(_decode_iq4_xs, 136, (4,), zero_point=128, blocks_per_super_block=8, codebook=IQ4_VALUES),
    "mxfp4": WeightFormat(_decode_mxfp4, 17, (4,), zero_point=12, codebook=DOUBLED_FP4_VALUES),
    "q3_K": WeightFormat(_decode_q3_k, 110, (2, 1), zero_point=4, blocks_per_super_block=8, groups_per_block=2),
    "q4_K": WeightFormat(_decode_q4_k, 144, (4,), blocks_per_super_block=8, has_min=True),
    "q5_K": WeightFormat(_decode_q5_k, 176, (4, 1), blocks_per_super_block=8, has_min=True),
    "q6_K": WeightFormat(_decode_q6_k, 210, (4, 2), zero_point=32, blocks_per_super_block=8, groups_per_block=2),
}
