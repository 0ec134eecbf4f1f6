"""Paged, grouped-query attention over an F16 KV cache. A task is one KV head for one query group of the metadata.

A task computes the whole QK product, then each row's softmax, then the PV product in order of position. No sum depends
on where a tile or a group ends, so a query's result is the same in any batch.

One sequence may have fewer tasks than there are threads. A *thread group* then shares a task, with the scores in its
leader's scratch memory: the threads divide the keys, then the rows, then the channels of the values, with a barrier
after each phase. That splits no sum either.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numba import literally

from .attention_metadata import MAX_GROUP_ROWS, get_query_group, get_run, metadata_at
from .attention_microkernels import (
    MAX_TILE_ROWS,
    PREFETCH_CELLS,
    MatrixView,
    ValueTile,
    accumulate_pv_tile,
    compute_qk_tile,
    compute_softmax,
    transpose_keys,
)
from .barrier import wait_at_barrier
from .codegen import ceil_divide, compile_custom_op, define_pointer_cast, float32_at, int32_at, int64_at, jit_kernel
from .ggml import OP_PARAMS_OFFSET
from .isa import ISAS, MAX_LANES
from .simd import CACHE_LINE_BYTES
from .work_stealing import claim_first_chunk, claim_next_chunk
from .workspace import custom_params_at, round_up, tensor_at, workspace_at

HEAD_SIZE_MULTIPLE = 16
MAX_HEAD_SIZE = 1024
MAX_TILE_CELLS = 64
F16_PER_CACHE_LINE = CACHE_LINE_BYTES // 2
NO_SINK_SCORE = -1e30  # finite, so that a row with no cells gives zeros
BALANCED_TASKS_PER_THREAD = 3  # from this many on, work stealing balances the threads without thread groups
MIN_CELLS_PER_THREAD = 64  # in a thread group

# A row is one head of one query. A segment is a range of a cell list, and the rows that read it: segment 0 is the query
# group's common prefix, and each later one is the rest of one run's list.
MAX_SEGMENTS = MAX_GROUP_ROWS + 1
ATTENTION_TASK = np.dtype(
    [
        *((name, "i8") for name in ("key_size", "value_size", "row_count", "segment_count")),
        # The addresses of the arrays that follow this record in scratch memory, in their order there.
        *((name, "i8") for name in ("key_tile", "queries", "pv_sums", "scores", "key_addresses", "value_addresses")),
        ("score_stride", "i8"),
        # The thread group.
        *((name, "i8") for name in ("group_size", "rank", "leader")),
        # For each segment.
        *((name, "i8", MAX_SEGMENTS) for name in ("cell_list", "cell_start", "cell_end", "row_start", "row_end")),
        # For each row. It attends to the cells from window_start to window_end of a list of list_length.
        *((name, "i8", MAX_GROUP_ROWS) for name in ("output", "window_start", "window_end", "list_length")),
        *((name, "f4", MAX_GROUP_ROWS) for name in ("sink_score", "softmax_sums")),
    ]
)
TASK_BYTES = round_up(ATTENTION_TASK.itemsize, CACHE_LINE_BYTES)
_task_at = define_pointer_cast(ATTENTION_TASK)


def get_attention_scratch_bytes(max_cells: int) -> int:
    float_count = MAX_TILE_CELLS * MAX_HEAD_SIZE + MAX_GROUP_ROWS * (2 * MAX_HEAD_SIZE + max_cells + 160)
    address_count = 2 * MAX_GROUP_ROWS * max_cells + MAX_LANES + PREFETCH_CELLS
    return TASK_BYTES + 4 * float_count + 8 * address_count


@jit_kernel
def _fill_zeros(address: int, count: int) -> None:
    for index in range(count):
        float32_at(address)[index] = 0


@jit_kernel
def _copy_scaled(target: int, source: int, count: int, factor: float) -> None:
    for index in range(count):
        float32_at(target)[index] = float32_at(source)[index] * np.float32(factor)


@jit_kernel
def _prepare_task(scratch: int, node: Any, metadata: Any, task_index: int, scale: float) -> Any:
    """Lay out a task in a thread's scratch memory, and gather its queries, multiplied by scale."""
    task, q, k, v = _task_at(scratch), tensor_at(node.src[0]), tensor_at(node.src[1]), tensor_at(node.src[2])
    group, kv_head = get_query_group(metadata, task_index // k.ne[2]), task_index % k.ne[2]
    heads_per_kv_head, bounds = q.ne[2] // k.ne[2], int32_at(metadata.query_bounds)
    sinks = tensor_at(node.src[4]).address if node.src[4] else 0
    task.key_size, task.value_size = k.ne[0], v.ne[0]
    task.key_tile = scratch + TASK_BYTES
    task.queries = task.key_tile + 4 * MAX_TILE_CELLS * k.ne[0]

    row, segment, max_list_length, run_index = 0, 1, 0, group.first_run
    while run_index >= 0:
        run = get_run(metadata, run_index)
        task.cell_list[segment] = metadata.cell_lists + 4 * run.list_start
        task.cell_start[segment], task.cell_end[segment] = group.prefix_length, run.list_length
        task.row_start[segment], task.row_end[segment] = row, row + run.query_count * heads_per_kv_head
        for query in range(run.first_query, run.first_query + run.query_count):
            source = q.address + query % q.ne[1] * q.nb[1] + query // q.ne[1] * q.nb[3]
            for head in range(kv_head * heads_per_kv_head, (kv_head + 1) * heads_per_kv_head):
                _copy_scaled(task.queries + 4 * row * k.ne[0], source + head * q.nb[2], k.ne[0], scale)
                task.output[row] = node.address + 4 * v.ne[0] * (query * q.ne[2] + head)
                task.window_start[row], task.window_end[row] = bounds[2 * query], bounds[2 * query + 1]
                task.list_length[row] = run.list_length
                task.sink_score[row] = float32_at(sinks)[head] / math.log(2) if sinks else NO_SINK_SCORE
                row += 1
        max_list_length = max(max_list_length, run.list_length)
        segment, run_index = segment + 1, run.next_run
    task.cell_list[0], task.cell_start[0], task.cell_end[0] = task.cell_list[1], 0, group.prefix_length
    task.row_start[0], task.row_end[0] = 0, row
    task.row_count, task.segment_count = row, segment

    task.pv_sums = task.queries + 4 * task.row_count * k.ne[0]
    task.scores = task.pv_sums + 4 * task.row_count * v.ne[0]
    # A row has padding for a last tile. Its line count is odd, so that the rows map to different cache sets.
    line_count = ((max_list_length + MAX_TILE_CELLS) // 16 + 1) | 1
    task.score_stride = line_count * CACHE_LINE_BYTES
    task.key_addresses = task.scores + task.row_count * task.score_stride
    return task


@jit_kernel
def _write_cell_addresses(target: int, kv_tensor: Any, task_index: int, cells: int, count: int) -> int:
    """Write the address of the task's KV head in each of count cells to target, and return the end of the list."""
    head_address, cell_stride = kv_tensor.address + task_index % kv_tensor.ne[2] * kv_tensor.nb[2], kv_tensor.nb[1]
    for index in range(count):
        int64_at(target)[index] = head_address + int32_at(cells)[index] * cell_stride
    return target + 8 * count


@jit_kernel
def _write_segment_addresses(target: int, kv_tensor: Any, task_index: int, task: Any) -> int:
    for segment in range(task.segment_count):
        start, end = task.cell_start[segment], task.cell_end[segment]
        target = _write_cell_addresses(target, kv_tensor, task_index, task.cell_list[segment] + 4 * start, end - start)
    return target


@jit_kernel
def _build_address_lists(task: Any, node: Any, metadata: Any, task_index: int, next_task_index: int) -> None:
    """List all keys, all values and the next task's first keys, so that prefetching runs on from each to the next."""
    k, v = tensor_at(node.src[1]), tensor_at(node.src[2])
    end = _write_segment_addresses(task.key_addresses, k, task_index, task)
    for index in range(MAX_LANES):  # padding, since keys are read a whole vector at a time
        int64_at(end)[index] = k.address
    task.value_addresses = end + 8 * MAX_LANES
    end = _write_segment_addresses(task.value_addresses, v, task_index, task)
    next_run = get_run(metadata, get_query_group(metadata, next_task_index // k.ne[2]).first_run)
    next_cells = metadata.cell_lists + 4 * next_run.list_start
    _write_cell_addresses(end, k, next_task_index, next_cells, min(next_run.list_length, PREFETCH_CELLS))


@jit_kernel
def _get_rank_range(task: Any, count: int, alignment: int) -> tuple[int, int]:
    """Return this thread's part of range(count), which its thread group divides at multiples of alignment."""
    unit_count = ceil_divide(count, alignment)
    start = unit_count * task.rank // task.group_size * alignment
    end = unit_count * (task.rank + 1) // task.group_size * alignment
    return start, min(count, end)


@jit_kernel
def _compute_qk_product(isa_name: str, task: Any, workspace: Any, tile_width: int) -> None:
    literally(isa_name)
    key_size, key_tile, stride, key_addresses = task.key_size, task.key_tile, task.score_stride, task.key_addresses
    for segment in range(task.segment_count):
        start, end, row_end = task.cell_start[segment], task.cell_end[segment], task.row_end[segment]
        rank_start, rank_end = _get_rank_range(task, end - start, tile_width)
        for column in range(start + rank_start, start + rank_end, tile_width):
            key_count = min(tile_width, end - column)
            transpose_keys(isa_name, key_addresses + 8 * (column - start), key_size, key_count, key_tile)
            for row in range(task.row_start[segment], row_end, MAX_TILE_ROWS):
                queries = task.queries + 4 * row * key_size
                scores = MatrixView(task.scores + row * stride + 4 * column, stride)
                compute_qk_tile(isa_name, min(MAX_TILE_ROWS, row_end - row), queries, key_size, key_tile, scores)
        key_addresses += 8 * (end - start)
        if start < end:  # the last tile writes into the next segment's columns
            wait_at_barrier(workspace, task.leader, task.group_size)


@jit_kernel
def _apply_softmax(isa_name: str, task: Any, softmax_sums: Any) -> None:
    literally(isa_name)
    for row in range(*_get_rank_range(task, task.row_count, 1)):
        scores, start, end = task.scores + row * task.score_stride, task.window_start[row], task.window_end[row]
        float32_at(scores)[end] = task.sink_score[row]  # an attention sink is one more score, with no value
        softmax_sums[row] = compute_softmax(isa_name, scores + 4 * start, end + 1 - start)
        _fill_zeros(scores, start)
        _fill_zeros(scores + 4 * end, task.list_length[row] - end)


@jit_kernel
def _compute_pv_product(isa_name: str, task: Any, softmax_sums: Any, tile_width: int, lanes: int) -> None:
    """Write the normalized results of this thread's channels."""
    literally(isa_name)
    value_size, stride, value_addresses = task.value_size, task.score_stride, task.value_addresses
    channel_start, channel_end = _get_rank_range(task, value_size, F16_PER_CACHE_LINE)
    _fill_zeros(task.pv_sums, task.row_count * value_size)
    for segment in range(task.segment_count):
        end, row_end = task.cell_end[segment], task.row_end[segment]
        for column in range(task.cell_start[segment], end, MAX_TILE_CELLS):
            cell_count, channel = min(MAX_TILE_CELLS, end - column), channel_start
            while channel < channel_end:
                is_full_tile = channel + tile_width <= channel_end
                values = ValueTile(value_addresses, cell_count, channel)
                for row in range(task.row_start[segment], row_end, MAX_TILE_ROWS):
                    row_count = min(MAX_TILE_ROWS, row_end - row)
                    probabilities = MatrixView(task.scores + row * stride + 4 * column, stride)
                    output = MatrixView(task.pv_sums + 4 * (row * value_size + channel), 4 * value_size)
                    if is_full_tile:
                        accumulate_pv_tile(isa_name, "tile", row_count, probabilities, values, output)
                    else:
                        accumulate_pv_tile(isa_name, "vector", row_count, probabilities, values, output)
                channel += tile_width if is_full_tile else lanes
            value_addresses += 8 * cell_count
    for row in range(task.row_count):
        sums = task.pv_sums + 4 * (row * value_size + channel_start)
        _copy_scaled(task.output[row] + 4 * channel_start, sums, channel_end - channel_start, 1 / softmax_sums[row])


@jit_kernel
def _plan_thread_groups(metadata: Any, task_count: int, thread_count: int) -> tuple[int, int]:
    """Return how many of the last tasks, which would leave threads idle, get a thread group, and its size."""
    leftover_count = task_count % thread_count if task_count < BALANCED_TASKS_PER_THREAD * thread_count else 0
    cell_count = get_query_group(metadata, metadata.group_count - 1).prefix_length
    group_size = min(thread_count // max(leftover_count, 1), cell_count // MIN_CELLS_PER_THREAD)
    return (leftover_count, group_size) if group_size > 1 else (0, 1)


@cache
def compile_attention(isa_name: str) -> Any:
    """Compile the custom operation that replaces FLASH_ATTN_EXT."""
    lanes = ISAS[isa_name].lanes
    tile_width = lanes * ISAS[isa_name].attention_tile_vectors

    def run_attention(node_address: int, thread: int, thread_count: int, workspace_address: int) -> None:
        node, workspace = tensor_at(node_address), workspace_at(workspace_address)
        metadata = metadata_at(tensor_at(node.src[3]).user_data)
        scale = custom_params_at(node_address + OP_PARAMS_OFFSET).scale / math.log(2)  # the softmax uses base 2
        scratch = workspace.scratch + thread * workspace.scratch_bytes
        task_count = metadata.group_count * tensor_at(node.src[1]).ne[2]
        shared_task_count, group_size = _plan_thread_groups(metadata, task_count, thread_count)
        unshared_task_count = task_count - shared_task_count

        # A thread does its thread group's task first, if it has one, and then tasks of its own.
        if thread < shared_task_count * group_size:
            index = unshared_task_count + thread // group_size
            chunk_end = range_end = index + 1
        else:
            group_size = 1
            index, chunk_end, range_end = claim_first_chunk(workspace, thread, thread_count, unshared_task_count, 1)
        while index < chunk_end:
            task = _prepare_task(scratch, node, metadata, index, scale)
            task.group_size, task.rank, task.leader = group_size, thread % group_size, thread - thread % group_size
            distance_to_leader = task.rank * workspace.scratch_bytes
            task.scores -= distance_to_leader
            softmax_sums = _task_at(scratch - distance_to_leader).softmax_sums
            _build_address_lists(task, node, metadata, index, min(index + 1, range_end - 1))

            _compute_qk_product(isa_name, task, workspace, tile_width)
            _apply_softmax(isa_name, task, softmax_sums)
            wait_at_barrier(workspace, task.leader, group_size)
            _compute_pv_product(isa_name, task, softmax_sums, tile_width, lanes)

            if group_size == 1:
                index, chunk_end, range_end = claim_next_chunk(workspace, thread, thread_count, 1, 1)
            else:
                wait_at_barrier(workspace, task.leader, group_size)  # the leader's next task overwrites the scores
                group_size = 1
                index, chunk_end, range_end = claim_first_chunk(workspace, thread, thread_count, unshared_task_count, 1)

    return compile_custom_op(run_attention, isa_name)
