"""The GEMM of packed weights and a batch of tokens: cache blocking, and the loops around the microkernel.

The tokens are cut into *partitions* whose quantized activations fit in the L2 cache. A work item is one partition times
one panel, and threads balance the items by work stealing. An MoE's experts are packed as one matrix, each token-expert
assignment counts as a token, and a partition has one expert.
"""

from functools import cache
from typing import Any

import numpy as np

from .activations import TOKEN_HEADER_BYTES, quantize_activations
from .codegen import ceil_divide, compile_custom_op, define_pointer_cast, float32_at, jit_kernel
from .gemm_microkernel import (
    BYPASS_UNPACKED,
    LOAD_UNPACKED,
    STORE_UNPACKED,
    Panel,
    Tile,
    compute_tile,
    get_unpacked_block_bytes,
    plan_prefetch,
)
from .isa import ISAS
from .moe import get_assignment_table_bytes, get_expert_partition, get_sorted_assignment, sort_assignments
from .weight_formats import BLOCK_SIZE, WEIGHT_FORMATS
from .weight_packing import get_strip_bytes
from .work_stealing import claim_first_chunk, claim_next_chunk
from .workspace import tensor_at, workspace_at

# A thread's scratch memory:
#   | ACTIVATION_KEY | staging tile | unpacked panel, quantized activations | MoE assignment table |
STAGING_OFFSET, L2_BLOCK_OFFSET = 64, 1 << 10
L2_BLOCK_BYTES = 384 << 10  # of the unpacked panel and the quantized activations
MIN_CHUNK_TILE_BLOCKS = 72  # the work, in tiles times blocks, that is worth one atomic claim
MIN_ITEMS_TO_STEAL = 4  # where the thief may first have to quantize another partition
MIN_TOKENS_PER_THREAD = 24  # for threads to divide the tokens
MAX_SMALL_GEMM_ROWS = 1024

# Identifies the quantized activations in a thread's scratch memory, since the next GEMM often has the same input.
# Attention overwrites the activations, and this key with them.
ACTIVATION_KEY = np.dtype(
    [(name, "i8") for name in ("tensor", "expert_ids", "weight_type", "visit_count", "first_token", "token_count")]
)
_activation_key_at, _get_strip_bytes = define_pointer_cast(ACTIVATION_KEY), jit_kernel(get_strip_bytes)


def get_gemm_scratch_bytes(max_batch_tokens: int) -> int:
    return L2_BLOCK_OFFSET + L2_BLOCK_BYTES + get_assignment_table_bytes(max_batch_tokens)


@jit_kernel
def _load_activation_key(scratch: int, node: Any, visit_count: int) -> Any:
    """Return this thread's ACTIVATION_KEY, emptied unless it is for the same input, weight type and graph run."""
    key = _activation_key_at(scratch)
    expected = node.src[1], node.src[2], tensor_at(node.src[0]).type, visit_count
    if (key.tensor, key.expert_ids, key.weight_type, key.visit_count) != expected:
        key.tensor, key.expert_ids, key.weight_type, key.visit_count = expected
        key.token_count = 0
    return key


@jit_kernel
def _count_partitions(token_count: int, max_partition_tokens: int, thread_count: int, is_small_gemm: bool) -> int:
    """Return into how many partitions of at most max_partition_tokens the tokens of a dense GEMM are cut.

    Threads that share a partition each load and quantize its tokens. Threads with different partitions each read all
    the weights, which the memory bandwidth allows only if each has enough tokens.
    """
    min_tokens = min(MIN_TOKENS_PER_THREAD, 2 * thread_count) if is_small_gemm else MIN_TOKENS_PER_THREAD
    parallel_partitions = max(1, min(thread_count, token_count // min_tokens))
    while thread_count % parallel_partitions:
        parallel_partitions -= 1
    return parallel_partitions * ceil_divide(token_count, parallel_partitions * max_partition_tokens)


@jit_kernel
def _get_partition(assignments: int, index: int, partition_count: int, token_count: int) -> tuple[int, int, int]:
    """Return a partition's first token, token count and expert. assignments is 0 in a dense GEMM."""
    if assignments:
        return get_expert_partition(assignments, index)
    first_token = token_count * index // partition_count
    return first_token, token_count * (index + 1) // partition_count - first_token, 0


@jit_kernel
def _get_output_row(assignments: int, token: int) -> int:
    return get_sorted_assignment(assignments, token) if assignments else token


@jit_kernel
def _get_input_address(node: Any, output_row: int) -> int:
    """Return the address of the activations for a row of the result. A token's assignments may share one input."""
    x = tensor_at(node.src[1])
    outer, inner = divmod(output_row, node.ne[1])
    return int(x.address + inner % x.ne[1] * x.nb[1] + outer % x.ne[2] * x.nb[2] + outer // x.ne[2] * x.nb[3])


@jit_kernel
def _choose_cache_mode(tile_index: int, full_tile_count: int) -> int:
    """The first full_tile_count tiles of a panel can share its unpacked weights."""
    if full_tile_count < 2 or tile_index >= full_tile_count:
        return BYPASS_UNPACKED
    return LOAD_UNPACKED if tile_index else STORE_UNPACKED


@cache
def compile_gemm(isa_name: str, format_name: str) -> Any:
    """Compile the custom operation that replaces MUL_MAT and MUL_MAT_ID for weights of format_name."""
    isa, weight_format = ISAS[isa_name], WEIGHT_FORMATS[format_name]
    panel_rows, max_tile_tokens = isa.panel_rows, isa.get_tile_tokens(weight_format)
    activation_block_bytes, slice_bytes = weight_format.activation_block_bytes, weight_format.slice_bytes * panel_rows
    unpacked_block_bytes = get_unpacked_block_bytes(isa, weight_format)
    splits_small_batches, prefetches_next_panel = isa.splits_small_batches, isa.prefetches_next_panel

    def run_gemm(node_address: int, thread: int, thread_count: int, workspace_address: int) -> None:
        node, workspace = tensor_at(node_address), workspace_at(workspace_address)
        weights, expert_ids = tensor_at(node.src[0]), node.src[2]
        total_tokens = node.ne[1] * node.ne[2] * node.ne[3]
        if total_tokens == 0:
            return
        matrix, block_count, row_count = weights.user_data, weights.ne[0] // BLOCK_SIZE, weights.ne[1]
        panel_count = ceil_divide(row_count, panel_rows)  # of each expert
        strip_bytes = _get_strip_bytes(weights.ne[2] * panel_count * block_count, slice_bytes)

        # Lay out the scratch memory.
        scratch = workspace.scratch + thread * workspace.scratch_bytes
        key = _load_activation_key(scratch, node, workspace.visit_count)
        staging, unpacked_cache = scratch + STAGING_OFFSET, scratch + L2_BLOCK_OFFSET
        unpacked_bytes = block_count * unpacked_block_bytes
        if unpacked_bytes > L2_BLOCK_BYTES // 2:
            unpacked_bytes = 0
        activations = unpacked_cache + unpacked_bytes
        token_bytes = TOKEN_HEADER_BYTES + block_count * activation_block_bytes

        # Partition the tokens.
        max_partition_tokens = (L2_BLOCK_BYTES - unpacked_bytes) // token_bytes
        if expert_ids:
            assignments = unpacked_cache + L2_BLOCK_BYTES
            partition_count = sort_assignments(assignments, node, max_partition_tokens, thread == 0)
        else:
            assignments = 0
            is_small_gemm = splits_small_batches and row_count <= MAX_SMALL_GEMM_ROWS
            partition_count = _count_partitions(total_tokens, max_partition_tokens, thread_count, is_small_gemm)
        mean_tile_count = ceil_divide(total_tokens, max(partition_count, 1) * max_tile_tokens)
        chunk_size = ceil_divide(MIN_CHUNK_TILE_BLOCKS, block_count * mean_tile_count)
        min_steal = MIN_ITEMS_TO_STEAL if partition_count > 1 else 1

        item_count, prefetched_item = partition_count * panel_count, -1
        item, chunk_end, range_end = claim_first_chunk(workspace, thread, thread_count, item_count, chunk_size)
        while item < chunk_end:
            partition, first_panel = divmod(item, panel_count)
            first_token, token_count, expert = _get_partition(assignments, partition, partition_count, total_tokens)
            if (first_token, token_count) != (key.first_token, key.token_count):
                key.first_token, key.token_count = first_token, token_count
                for token in range(token_count):
                    source = _get_input_address(node, _get_output_row(assignments, first_token + token))
                    quantize_activations(isa_name, format_name, source, activations + token * token_bytes, block_count)

            # Tiles differ by at most one token, the larger ones first: a last tile of one token would be slow.
            tile_count = ceil_divide(token_count, max_tile_tokens)
            min_tile_tokens, larger_tile_count = divmod(token_count, tile_count)
            full_tile_count = token_count - tile_count * (max_tile_tokens - 1) if unpacked_bytes else 0
            prefetch_tile_count = tile_count if prefetches_next_panel else 1

            for panel_index in range(first_panel, min(panel_count, first_panel + chunk_end - item)):
                panel = Panel(matrix, strip_bytes, expert * panel_count + panel_index, block_count, unpacked_cache)
                panel_output = node.address + 4 * panel_index * panel_rows
                valid_rows = min(panel_rows, row_count - panel_index * panel_rows)
                is_staged = (
                    valid_rows < panel_rows or expert_ids != 0
                )  # the results are not a whole, evenly spaced tile
                is_cold = item != prefetched_item or panel_index == 0
                has_next = item + 1 < range_end and panel_index + 1 < panel_count
                token = 0
                for tile_index in range(tile_count):
                    tile_tokens = min_tile_tokens + (tile_index < larger_tile_count)
                    variant = tile_tokens + _choose_cache_mode(tile_index, full_tile_count)
                    if is_staged:
                        output, output_stride = staging, 4 * panel_rows
                    else:
                        output, output_stride = panel_output + 4 * (first_token + token) * row_count, 4 * row_count
                    tile = Tile(variant, activations + token * token_bytes, output, output_stride)
                    prefetch = plan_prefetch(panel, is_cold, has_next, tile_index, prefetch_tile_count)
                    compute_tile(isa_name, format_name, panel, tile, prefetch)
                    if is_staged:
                        for offset in range(tile_tokens):
                            start = _get_output_row(assignments, first_token + token + offset) * row_count
                            for row in range(valid_rows):
                                float32_at(panel_output)[start + row] = float32_at(staging)[offset * panel_rows + row]
                    token += tile_tokens
                item = prefetched_item = item + 1

            if item == chunk_end:
                item, chunk_end, range_end = claim_next_chunk(workspace, thread, thread_count, chunk_size, min_steal)

    return compile_custom_op(run_gemm, isa_name, format_name)
