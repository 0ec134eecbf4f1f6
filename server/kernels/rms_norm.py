"""Operator fusion of the three nodes between two GEMMs: the residual add, the RMS norm and its scale.

Each thread takes consecutive tokens, as in the GEMM, so a token's values tend to stay in one core's cache.
"""

import operator
from functools import cache
from typing import Any

import numpy as np

from . import ggml
from .codegen import compile_custom_op, float32_at, jit_kernel, simd_function
from .ggml import ADD, MUL, OP_PARAMS_OFFSET, RMS_NORM
from .simd import F32, F64, Accumulator, SimdBuilder, Value
from .weight_formats import BLOCK_SIZE
from .workspace import custom_params_at, tensor_at


@jit_kernel
def _get_matrix_bytes(tensor: Any) -> int:
    """Return the size of a contiguous F32 matrix whose rows are whole blocks, or 0 for any other tensor."""
    is_contiguous = tensor.type == ggml.F32 and tensor.nb[0] == 4 and tensor.nb[1] == 4 * tensor.ne[0]
    is_matrix = tensor.ne[2] * tensor.ne[3] == 1 and tensor.ne[0] % BLOCK_SIZE == 0
    return int(tensor.nb[1] * tensor.ne[1]) if is_contiguous and is_matrix else 0


@jit_kernel
def can_fuse_norm(node: Any, previous_node: int) -> bool:
    """Whether node scales previous_node, an RMS norm, in place.

    ggml works in place only where no other node reads the input, so the unscaled norm need never be stored.
    """
    if node.op != MUL or node.src[0] != previous_node or tensor_at(previous_node).op != RMS_NORM:
        return False
    norm, weights = tensor_at(previous_node), tensor_at(node.src[1])
    has_input_shape = 0 < _get_matrix_bytes(node) == _get_matrix_bytes(tensor_at(norm.src[0]))
    return bool(has_input_shape and _get_matrix_bytes(weights) == node.nb[1] and node.address == norm.address)


@jit_kernel
def can_fuse_add(node: Any, node_before_norm: int) -> bool:
    """Whether the input of the norm that node scales is node_before_norm, an ADD that can run token by token."""
    if tensor_at(node.src[0]).src[0] != node_before_norm or tensor_at(node_before_norm).op != ADD:
        return False
    size_bytes = _get_matrix_bytes(node)
    for address in tensor_at(node_before_norm).src[:2]:
        term = tensor_at(address)
        # The result may reuse a term's memory. At an offset, one token's result would overwrite another's input.
        if _get_matrix_bytes(term) != size_bytes or 0 < abs(term.address - node.address) < size_bytes:
            return False
    return True


def _load_block(simd: SimdBuilder, row: Value, block: Value) -> Value:
    return simd.load(row + block * (4 * BLOCK_SIZE), F32, BLOCK_SIZE)


@simd_function
def _add_rows(simd: SimdBuilder, left: Value, right: Value, target: Value, block_count: Value) -> None:
    with simd.emit_loop(block_count) as block:
        simd.store(target + block * (4 * BLOCK_SIZE), _load_block(simd, left, block) + _load_block(simd, right, block))


@simd_function
def _compute_mean_square(simd: SimdBuilder, row: Value, block_count: Value) -> Value:
    """Sums in double precision as ggml does, so that the fused and the unfused norm give the same bits."""
    total = Accumulator(simd.broadcast_constant(F64, 0, BLOCK_SIZE))
    with simd.emit_loop(block_count) as block:
        values = _load_block(simd, row, block)
        total.value += (values * values).convert_to(F64)
    return (total.value.reduce_lanes(operator.add) / (block_count * BLOCK_SIZE).convert_to(F64)).convert_to(F32)


@simd_function
def _scale_row(simd: SimdBuilder, row: Value, factor: Value, weights: Value, target: Value, block_count: Value) -> None:
    with simd.emit_loop(block_count) as block:
        scaled = _load_block(simd, row, block) * factor * _load_block(simd, weights, block)
        simd.store(target + block * (4 * BLOCK_SIZE), scaled)


@cache
def compile_rms_norm(isa_name: str) -> Any:
    """Compile the custom operation that replaces the MUL node, and computes the one or two nodes before it too."""

    def run_rms_norm(node_address: int, thread: int, thread_count: int, _: int) -> None:
        node = tensor_at(node_address)
        x, weights = tensor_at(tensor_at(node.src[0]).src[0]), tensor_at(node.src[1]).address
        epsilon = float32_at(node.src[0] + OP_PARAMS_OFFSET)[0]
        token_count, block_count = node.ne[1], node.ne[0] // BLOCK_SIZE
        for token in range(token_count * thread // thread_count, token_count * (thread + 1) // thread_count):
            offset = token * node.nb[1]
            if custom_params_at(node_address + OP_PARAMS_OFFSET).fuses_add:
                left, right = tensor_at(x.src[0]).address, tensor_at(x.src[1]).address
                _add_rows(isa_name, left + offset, right + offset, x.address + offset, block_count)
            factor = np.float32(1) / np.sqrt(_compute_mean_square(isa_name, x.address + offset, block_count) + epsilon)
            _scale_row(isa_name, x.address + offset, factor, weights, node.address + offset, block_count)

    return compile_custom_op(run_rms_norm, isa_name)
