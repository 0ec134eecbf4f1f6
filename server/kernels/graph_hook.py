"""Graph rewriting: llama.cpp's eval callback sees each node before the graph runs, and points it at a custom kernel."""

from typing import Any

import numpy as np

from ..backend.numba_jit import compile_callback
from . import ggml
from .attention import HEAD_SIZE_MULTIPLE, MAX_HEAD_SIZE, compile_attention, get_attention_scratch_bytes
from .attention_metadata import (
    ATTENTION_METADATA,
    MAX_GROUP_ROWS,
    WRITE_LOG,
    build_attention_metadata,
    find_write_log,
    get_metadata_array_bytes,
)
from .codegen import define_pointer_cast, jit_kernel
from .gemm import compile_gemm, get_gemm_scratch_bytes
from .ggml import CUSTOM, F16, F32, FLASH_ATTN_EXT, MUL_MAT, MUL_MAT_ID, NONE, OP_PARAMS_OFFSET, SET_ROWS
from .rms_norm import can_fuse_add, can_fuse_norm, compile_rms_norm
from .workspace import (
    MAX_ATTENTION_MASKS,
    SYNC_SLOT_BYTES,
    WORKSPACE,
    custom_params_at,
    get_address,
    reserve_memory,
    round_up,
    tensor_at,
    workspace_at,
)

_attention_params_at = define_pointer_cast(ggml.ATTENTION_PARAMS)


@jit_kernel
def _replace_with_custom_op(node_address: int, function: int, workspace_address: int) -> Any:
    """Overwrite the node's op and op_params, and return the latter."""
    tensor_at(node_address).op = CUSTOM
    params = custom_params_at(node_address + OP_PARAMS_OFFSET)
    params.function, params.thread_count, params.workspace = function, ggml.ALL_THREADS, workspace_address
    return params


@jit_kernel
def _supports_kv_tensor(tensor: Any) -> bool:
    head_size = tensor.ne[0]
    has_f16_rows = tensor.type == F16 and tensor.nb[0] == 2 and tensor.ne[3] == 1
    return bool(has_f16_rows and head_size % HEAD_SIZE_MULTIPLE == 0 and head_size <= MAX_HEAD_SIZE)


@jit_kernel
def _supports_attention(node_address: int, workspace: Any) -> bool:
    """The kernel needs an F16 KV cache, no ALiBi or soft cap, and one mask for all heads that is a graph input."""
    node, params = tensor_at(node_address), _attention_params_at(node_address + OP_PARAMS_OFFSET)
    if params.alibi != 0 or params.soft_cap != 0 or node.src[3] == 0:
        return False
    q, k, v, mask = tensor_at(node.src[0]), tensor_at(node.src[1]), tensor_at(node.src[2]), tensor_at(node.src[3])
    if q.type != F32 or q.nb[0] != 4 or not _supports_kv_tensor(k) or not _supports_kv_tensor(v):
        return False
    if k.ne[2] != v.ne[2] or q.ne[2] % k.ne[2] or q.ne[2] // k.ne[2] > MAX_GROUP_ROWS:
        return False
    if node.src[5] and tensor_at(node.src[5]).op != NONE:  # the cells of the mask's columns must be an input too
        return False
    if max(k.ne[1], mask.ne[0]) > workspace.max_cells or not 0 < q.ne[1] * q.ne[3] <= workspace.max_batch_tokens:
        return False
    return bool(mask.type == F16 and mask.op == NONE and mask.ne[2] == 1)


@jit_kernel
def _rewrite_attention(node_address: int, workspace_address: int) -> None:
    node, workspace = tensor_at(node_address), workspace_at(workspace_address)
    mask, scale = tensor_at(node.src[3]), _attention_params_at(node_address + OP_PARAMS_OFFSET).scale
    is_first_use = mask.user_data == 0  # the first layer to use a mask builds the metadata for all
    if is_first_use and find_write_log(tensor_at(node.src[1]), workspace):
        # Round robin, since all the metadata of a graph is built before any node runs.
        mask.user_data = workspace.attention_metadata[workspace.mask_count % MAX_ATTENTION_MASKS]
        workspace.mask_count += 1
    if mask.user_data:
        params = _replace_with_custom_op(node_address, workspace.attention_kernel, workspace_address)
        params.scale, params.builds_metadata = scale, is_first_use


def _visit_node(node_address: int, _: bool, workspace_address: int) -> bool:
    node, workspace = tensor_at(node_address), workspace_at(workspace_address)
    previous_nodes = workspace.previous_nodes
    workspace.visit_count += 1

    if node.op == MUL_MAT or node.op == MUL_MAT_ID:
        weights, x = tensor_at(node.src[0]), tensor_at(node.src[1])
        if weights.user_data and workspace.gemm_kernels[weights.type] and x.type == F32 and x.nb[0] == 4:
            _replace_with_custom_op(node_address, workspace.gemm_kernels[weights.type], workspace_address)
    elif can_fuse_norm(node, previous_nodes[0]):
        fuses_add = can_fuse_add(node, previous_nodes[1])
        for index in range(1 + fuses_add):
            tensor_at(previous_nodes[index]).op = NONE
        _replace_with_custom_op(node_address, workspace.rms_norm_kernel, workspace_address).fuses_add = fuses_add
    elif node.op == SET_ROWS:  # a write to a KV cache: record the tensor of its cell indexes
        tensor_at(node.view_src).user_data = node.src[1]
    elif node.op == FLASH_ATTN_EXT and workspace.attention_kernel and _supports_attention(node_address, workspace):
        _rewrite_attention(node_address, workspace_address)

    # A graph that llama.cpp reuses is rewritten already, but its masks have new values.
    params = custom_params_at(node_address + OP_PARAMS_OFFSET)
    if node.op == CUSTOM and params.function == workspace.attention_kernel:
        if params.builds_metadata:
            build_attention_metadata(node, workspace)
    elif node.op == MUL_MAT or node.op == MUL_MAT_ID or node.op == FLASH_ATTN_EXT:
        workspace.ggml_node_count += 1

    for index in range(1 if node.op == CUSTOM else 0, len(node.src)):  # the custom GEMM reads src[0]'s packed copy
        if node.src[index] and tensor_at(node.src[index]).flags & ggml.FLAG_ZEROED:
            workspace.zeroed_source = node.src[index]
    previous_nodes[1], previous_nodes[0] = previous_nodes[0], node_address
    return False  # True would split the graph here


_visit_callback = compile_callback(_visit_node, "boolean(int64, boolean, int64)")


class KernelHook:
    """The eval callback and the workspace of one llama.cpp context. It must live as long as that context."""

    def __init__(
        self, isa_name: str, format_names: list[str], *, kv_cache_tokens: int, max_batch_tokens: int, thread_count: int
    ) -> None:
        self.buffers: list[Any] = []  # keeps alive all the memory that rewritten nodes point to
        self.callback, self.data = _visit_callback.address, self._allocate_buffer(WORKSPACE.itemsize)
        self.workspace = workspace = ggml.view_memory(self.data, WORKSPACE).view(np.recarray)[0]
        self._zeroed_source = ggml.view_memory(self.data, WORKSPACE)["zeroed_source"]  # faster to read than a record

        max_cells = max(kv_cache_tokens, max_batch_tokens) + 256  # llama.cpp pads the KV cache
        workspace.max_cells, workspace.max_batch_tokens = max_cells, max_batch_tokens
        workspace.thread_count = thread_count
        scratch_bytes = max(get_attention_scratch_bytes(max_cells), get_gemm_scratch_bytes(max_batch_tokens))
        workspace.scratch_bytes = round_up(scratch_bytes, 4096)
        workspace.scratch = self._allocate_buffer(thread_count * workspace.scratch_bytes)
        workspace.sync_slots = self._allocate_buffer(thread_count * SYNC_SLOT_BYTES)

        workspace.attention_kernel = compile_attention(isa_name).address
        workspace.rms_norm_kernel = compile_rms_norm(isa_name).address
        for format_name in format_names:
            workspace.gemm_kernels[ggml.get_type_id(format_name)] = compile_gemm(isa_name, format_name).address

        metadata_array_bytes = get_metadata_array_bytes(max_cells, max_batch_tokens)
        for index in range(MAX_ATTENTION_MASKS):
            workspace.attention_metadata[index] = self._allocate_record(ATTENTION_METADATA, metadata_array_bytes)
            workspace.write_logs[index] = self._allocate_record(WRITE_LOG, {"timestamps": 8 * max_cells})

    def _allocate_buffer(self, size_bytes: int) -> int:
        self.buffers.append(memory := reserve_memory(int(size_bytes)))
        return get_address(memory)

    def _allocate_record(self, dtype: np.dtype[Any], array_bytes: dict[str, int]) -> int:
        """Allocate a record of dtype, whose fields in array_bytes point to new arrays of those sizes."""
        address = self._allocate_buffer(dtype.itemsize)
        for field, size_bytes in array_bytes.items():
            ggml.view_memory(address, dtype)[field] = self._allocate_buffer(size_bytes)
        return address

    def visit_node(self, node_address: int) -> None:
        """Call the eval callback from Python."""
        _visit_callback.ctypes(node_address, True, self.data)

    def finish_batch(self) -> None:
        """Raise if one of ggml's kernels was given a matrix whose data was released after packing."""
        if matrix := self._zeroed_source[0]:
            name = ggml.get_tensor_name(matrix).decode()
            raise RuntimeError(
                f"A ggml kernel reads {name}, whose data was released after packing: use --kernels stock"
            )
