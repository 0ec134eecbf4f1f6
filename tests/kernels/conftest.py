"""The `isa_name` fixture runs a test on each ISA. One that this CPU lacks is emulated in AVX2."""

import llama_cpp
import pytest

from server.kernels.isa import ISAS, VnniIsa, list_supported_isas
from server.kernels.simd import I16, I32

llama_cpp.llama_backend_init()


def apply_per_256_bits(operation, *values):
    if values[0].lanes == 8:
        return operation(*values)
    low, high = (operation(*(value.shuffle_lanes(lanes) for value in values)) for lanes in (range(8), range(8, 16)))
    return low.shuffle_lanes(range(16), high)


def emulate_vpdpbusd(total, weights, activations):
    simd, weights, activations = total.simd, weights.bitcast_to(I16), activations.bitcast_to(I16)
    even_bytes = weights & 255, (activations << 8).shift_right_signed(8)
    odd_bytes = weights >> 8, activations.shift_right_signed(8)
    for left, right in even_bytes, odd_bytes:
        products = simd.call_intrinsic("x86.avx2.pmadd.wd", total.ir.type, left.ir, right.ir)
        total = simd.prevent_reassociation(total + products)
    return total


class EmulatedVnniIsa(VnniIsa):
    def accumulate_dot(self, partial, weights, activations, shift, sign):
        total = partial or weights.simd.broadcast_constant(I32, 0)
        return apply_per_256_bits(emulate_vpdpbusd, total, weights, activations)

    def look_up_bytes(self, table, indexes):
        return apply_per_256_bits(lambda half: VnniIsa.look_up_bytes(self, table, half), indexes)


@pytest.fixture(params=ISAS)
def isa_name(request, monkeypatch):
    if request.param in list_supported_isas():
        return request.param
    native = ISAS[request.param]
    emulated = EmulatedVnniIsa(native.cpu_features, native.lanes, register_count=16)  # smaller tiles compile sooner
    monkeypatch.setitem(ISAS, name := f"emulated-{request.param}", emulated)
    return name


@pytest.fixture(autouse=True)
def require_avx2():
    if not list_supported_isas():
        pytest.skip("the kernels need x86-64 with AVX2")
