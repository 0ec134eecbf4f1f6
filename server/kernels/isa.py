"""All that differs between instruction sets: the int8 dot product, widening, table look-up and the tile shapes.

Each kernel has one body, which calls the methods of an `Isa`. To add an instruction set, add an entry to ISAS.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from llvmlite import binding, ir

from .simd import I8, I16, I32, SimdBuilder, Value
from .weight_formats import PANEL_VECTORS, WeightFormat


@dataclass(frozen=True)
class Isa(ABC):
    cpu_features: tuple[str, ...]  # by LLVM's names
    lanes: int  # 32-bit values in a vector register
    register_count: int

    # Whether widen_sums multiplies by integer activation scales. activations.py quantizes accordingly.
    scales_while_widening: ClassVar[bool]
    # Whether the first tile of a panel stores the unpacked weights for the other tiles to load.
    caches_unpacked_panel: ClassVar[bool]
    # Whether the last tiles of a panel prefetch the next panel.
    prefetches_next_panel: ClassVar[bool]
    # Whether threads divide the tokens of a small GEMM, rather than each quantizing all of them.
    splits_small_batches: ClassVar[bool]

    @property
    def panel_rows(self) -> int:
        """Weight rows in a GEMM tile: MR in BLIS."""
        return PANEL_VECTORS * self.lanes

    def get_tile_tokens(self, weight_format: WeightFormat) -> int:
        """Return the tokens in a GEMM tile, NR in BLIS: as many as the registers have accumulators for."""
        return 6 if self.register_count == 32 or not weight_format.is_quantized else 4

    @property
    def attention_tile_vectors(self) -> int:
        """Vectors in each row of a tile of the QK or PV product."""
        return self.register_count // 8

    @abstractmethod
    def get_product_shift(self, weight_format: WeightFormat) -> int:
        """Return how many low bits accumulate_dot must drop from the products, so that the partial sums fit."""

    @abstractmethod
    def get_steps_per_widening(self, weight_format: WeightFormat) -> int:
        """Return how many accumulate_dot calls may add to a partial sum before widen_sums must take it."""

    @abstractmethod
    def accumulate_dot(self, partial: Value | None, weights: Value, activations: Value, shift: int, sign: int) -> Value:
        """Add sign * (the dot product of four uint8 weights and four int8 activations >> shift) to each lane."""

    @abstractmethod
    def widen_sums(self, partial: Value, activation_scales: Value) -> Value:
        """Convert a partial sum of accumulate_dot to one int32 in each lane."""

    def look_up_bytes(self, table: Sequence[int], indexes: Value) -> Value:
        """Replace each byte of indexes, from 0 to 15, by its entry in table."""
        index_bytes = indexes.bitcast_to(I8).ir
        entries = index_bytes.type([entry & 255 for entry in table] * (indexes.lanes // 4))
        name = "x86.avx512.pshuf.b.512" if indexes.lanes == 16 else "x86.avx2.pshuf.b"
        return indexes.simd.call_intrinsic(name, index_bytes.type, entries, index_bytes).bitcast_to(I32)


class VnniIsa(Isa):
    """vpdpbusd adds four byte products to an int32, so partial sums need no shift and no widening."""

    scales_while_widening = False
    caches_unpacked_panel = False  # unpacking runs on execution ports that would be idle
    prefetches_next_panel = True
    splits_small_batches = False

    def get_product_shift(self, weight_format: WeightFormat) -> int:
        return 0

    def get_steps_per_widening(self, weight_format: WeightFormat) -> int:
        return weight_format.steps_per_group

    def accumulate_dot(self, partial: Value | None, weights: Value, activations: Value, shift: int, sign: int) -> Value:
        assert shift == 0 and sign == 1
        simd, operands = weights.simd, (weights.bitcast_to(I8).ir, activations.bitcast_to(I8).ir)
        total = (partial or simd.broadcast_constant(I32, 0)).ir
        return simd.call_intrinsic(f"x86.avx512.vpdpbusd.{32 * self.lanes}", total.type, total, *operands)

    def widen_sums(self, partial: Value, activation_scales: Value) -> Value:
        return partial


class Avx2Isa(Isa):
    """A lane of a partial sum is two int16 sums, which vpmaddubsw feeds and vpmaddwd widens.

    Each step adds two products to each. That pair must not saturate, whereas the running sum may wrap around.
    """

    scales_while_widening = True
    caches_unpacked_panel = True
    prefetches_next_panel = False  # unmeasured on these CPUs, whose L2 cache may not hold a second panel
    splits_small_batches = True

    def get_product_shift(self, weight_format: WeightFormat) -> int:
        return 3 if weight_format.zero_point == 128 else 0

    def get_steps_per_widening(self, weight_format: WeightFormat) -> int:
        max_weight = weight_format.zero_point or 2**weight_format.quant_bits - 1
        max_step_sum = 2 * 127 * (max_weight >> self.get_product_shift(weight_format))
        return min(weight_format.steps_per_group, 2**15 // max_step_sum)

    def accumulate_dot(self, partial: Value | None, weights: Value, activations: Value, shift: int, sign: int) -> Value:
        simd, operands = weights.simd, (weights.bitcast_to(I8).ir, activations.bitcast_to(I8).ir)
        sums = simd.call_intrinsic("x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), *operands).shift_right_signed(shift)
        if partial:
            sums = partial.bitcast_to(I16) + sums if sign > 0 else partial.bitcast_to(I16) - sums
        return simd.prevent_reassociation(sums)

    def widen_sums(self, partial: Value, activation_scales: Value) -> Value:
        scales = partial.simd.broadcast_scalar(activation_scales).bitcast_to(I16)
        return partial.simd.call_intrinsic("x86.avx2.pmadd.wd", ir.VectorType(I32, 8), partial.ir, scales.ir)


class IsaBuilder(SimdBuilder):
    """The SimdBuilder that a kernel gets, with the ISA that it is compiled for."""

    def __init__(self, builder: Any, isa: Isa) -> None:
        super().__init__(builder, isa.lanes)
        self.isa = isa


_AVX2_FEATURES = ("avx2", "fma", "f16c")
ISAS: dict[str, Isa] = {  # the fastest first
    "avx512-vnni": VnniIsa((*_AVX2_FEATURES, "avx512f", "avx512bw", "avx512vnni"), lanes=16, register_count=32),
    "avx-vnni": VnniIsa((*_AVX2_FEATURES, "avxvnni"), lanes=8, register_count=16),
    "avx2": Avx2Isa(_AVX2_FEATURES, lanes=8, register_count=16),
}
MAX_LANES = max(isa.lanes for isa in ISAS.values())


def list_supported_isas() -> list[str]:
    """Return the names of the ISAs that this CPU runs, the fastest first."""
    host_features = binding.get_host_cpu_features()
    return [name for name, isa in ISAS.items() if all(map(host_features.get, isa.cpu_features))]
