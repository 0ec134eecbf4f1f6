"""Attention metadata: once a step, converts llama.cpp's dense attention mask to lists of KV cells for all layers.

A *run* is consecutive queries that read one cell list, each within its own bounds, as in a causal prefill.
A *query group* is runs whose lists have a common prefix, which is read once for all of them (cascade attention).

A list is in the order in which its cells were written, which within a sequence is the order of position. So a query
sums over its keys in the same order, wherever they are stored and whatever else is in the batch.
"""

from typing import Any

import numpy as np

from .codegen import ceil_divide, define_pointer_cast, int32_at, int64_at, jit_kernel, uint16_at
from .ggml import NONE
from .workspace import tensor_at

MASKED_F16 = 0xFC00  # minus infinity
MAX_GROUP_ROWS = 48  # queries times heads in a query group, so that their scores stay in cache
MIN_SHARED_PREFIX = 64  # cells
CELL_INDEX_BITS = 24  # the low bits of a sort key. The others hold the cell's timestamp.
NO_CACHE = -1  # the keys are computed in the graph, as in an encoder

ATTENTION_METADATA = np.dtype(
    [
        ("group_count", "i8"),
        # The addresses of arrays.
        ("timestamps", "i8"),  # those of the KV cache's WRITE_LOG
        ("sort_keys", "i8"),  # int64 scratch, two for each cell
        ("cell_lists", "i8"),  # int32 cell indexes of all runs
        ("query_bounds", "i8"),  # two int32 for each query: the start and end of what it reads of its run's list
        ("runs", "i8"),
        ("groups", "i8"),
    ]
)
RUN = np.dtype(
    [
        ("first_query", "i8"),
        ("query_count", "i8"),
        ("list_start", "i8"),  # an index into cell_lists
        ("list_length", "i8"),
        ("next_run", "i8"),  # in its query group, or -1
        ("is_grouped", "i8"),
    ]
)
QUERY_GROUP = np.dtype([("first_run", "i8"), ("prefix_length", "i8")])
# When each cell of one KV cache was written. `timestamps` is the address of an int64 for each cell.
WRITE_LOG = np.dtype([("kv_cache", "i8"), ("clock", "i8"), ("timestamps", "i8")])
metadata_at, _run_at, _group_at, _write_log_at = map(
    define_pointer_cast, (ATTENTION_METADATA, RUN, QUERY_GROUP, WRITE_LOG)
)
RUN_BYTES, GROUP_BYTES = RUN.itemsize, QUERY_GROUP.itemsize


def get_metadata_array_bytes(max_cells: int, max_batch_tokens: int) -> dict[str, int]:
    """Return the size of each array that ATTENTION_METADATA owns, by field."""
    return {
        "sort_keys": 16 * max_cells,
        "cell_lists": 4 * (max_batch_tokens + 1) * max_cells,  # at worst a list for each query, and one cell more
        "query_bounds": 8 * max_batch_tokens,
        "runs": RUN_BYTES * max_batch_tokens,
        "groups": GROUP_BYTES * max_batch_tokens,
    }


@jit_kernel
def get_run(metadata: Any, index: int) -> Any:
    return _run_at(metadata.runs + index * RUN_BYTES)


@jit_kernel
def get_query_group(metadata: Any, index: int) -> Any:
    return _group_at(metadata.groups + index * GROUP_BYTES)


@jit_kernel
def _merge_sort(items: Any, buffer: Any, count: int) -> None:
    """A natural merge sort, since a cell list is usually one or two ascending ranges."""
    while True:
        start = merge_count = 0
        while start < count:
            middle = start + 1
            while middle < count and items[middle - 1] < items[middle]:
                middle += 1
            if middle == count:
                break
            end = middle + 1
            while end < count and items[end - 1] < items[end]:
                end += 1
            for index in range(start, middle):
                buffer[index] = items[index]
            left, right = start, middle
            while left < middle:
                if right < end and items[right] < buffer[left]:
                    items[left + right - middle] = items[right]
                    right += 1
                else:
                    items[left + right - middle] = buffer[left]
                    left += 1
            start, merge_count = end, merge_count + 1
        if merge_count == 0:
            return


@jit_kernel
def _diff_mask_rows(previous_row: int, row: int, column_count: int) -> tuple[int, int, int, int]:
    """Return how many columns row adds to and removes from previous_row's visible ones, and the last of each kind.

    It stops early once either count exceeds 1.
    """
    added_count = removed_count = added_column = removed_column = 0
    for start in range(0, column_count, 64):
        if start + 64 <= column_count:  # skip 64 equal columns at a time
            different_bits = 0
            for word in range(16):
                different_bits |= int64_at(previous_row + 2 * start)[word] ^ int64_at(row + 2 * start)[word]
            if not different_bits:
                continue
        for column in range(start, min(start + 64, column_count)):
            was_visible = uint16_at(previous_row)[column] != MASKED_F16
            is_visible = uint16_at(row)[column] != MASKED_F16
            if is_visible and not was_visible:
                added_count, added_column = added_count + 1, column
            elif was_visible and not is_visible:
                removed_count, removed_column = removed_count + 1, column
        if added_count > 1 or removed_count > 1:
            break
    return added_count, removed_count, added_column, removed_column


@jit_kernel
def _append_cell_list(metadata: Any, mask_row: int, column_count: int, column_cells: int, end: int) -> int:
    """Write the visible cells of mask_row to cell_lists from index end, oldest first, and return the new end.

    column_cells is the address of each column's cell index, or 0 if column i is cell i.
    """
    sort_keys, count = int64_at(metadata.sort_keys), 0
    for column in range(column_count):
        cell = int32_at(column_cells)[column] if column_cells else column
        if uint16_at(mask_row)[column] != MASKED_F16 and cell >= 0:
            sort_keys[count] = (int64_at(metadata.timestamps)[cell] << CELL_INDEX_BITS) | cell
            count += 1
    _merge_sort(sort_keys, int64_at(metadata.sort_keys + 8 * column_count), count)
    for index in range(count):
        int32_at(metadata.cell_lists)[end + index] = sort_keys[index] & ((1 << CELL_INDEX_BITS) - 1)
    return end + count


@jit_kernel
def _build_runs(metadata: Any, node: Any, max_queries: int) -> int:
    """Fill cell_lists, query_bounds and runs of at most max_queries queries. Returns the count of runs."""
    q, mask = tensor_at(node.src[0]), tensor_at(node.src[3])
    cells, timestamps = int32_at(metadata.cell_lists), int64_at(metadata.timestamps)
    bounds = int32_at(metadata.query_bounds)
    run_count = query = 0
    list_start = window_start = list_end = 0  # indexes into cells: of the run's list, and of the query's part of it
    for batch_slice in range(q.ne[3]):
        column_cells = 0
        if node.src[5]:
            column_cells = tensor_at(node.src[5]).address + batch_slice * tensor_at(node.src[5]).nb[1]
        for row in range(q.ne[1]):
            mask_row = mask.address + row * mask.nb[1] + batch_slice % mask.ne[3] * mask.nb[3]

            # A query extends the previous one's list if it adds at most a newer cell and removes at most the oldest.
            extends_list = False
            if row:
                added, removed, added_cell, removed_cell = _diff_mask_rows(mask_row - mask.nb[1], mask_row, mask.ne[0])
                if column_cells:
                    added_cell, removed_cell = int32_at(column_cells)[added_cell], int32_at(column_cells)[removed_cell]
                extends_list = added <= 1 and removed <= 1 and list_end - window_start > removed
                if extends_list and added:
                    newest_cell = cells[list_end - 1]
                    extends_list = (timestamps[added_cell], added_cell) > (timestamps[newest_cell], newest_cell)
                if extends_list and removed:
                    extends_list = removed_cell == cells[window_start]
                if extends_list:
                    cells[list_end] = added_cell
                    window_start, list_end = window_start + removed, list_end + added
            if not extends_list:
                window_start = list_end
                list_end = _append_cell_list(metadata, mask_row, mask.ne[0], column_cells, list_end)

            if not extends_list or get_run(metadata, run_count - 1).query_count == max_queries:
                list_start, run = window_start, get_run(metadata, run_count)
                run.first_query, run.query_count, run.list_start = query, 0, list_start
                run.next_run, run.is_grouped = -1, 0
                run_count += 1
            run = get_run(metadata, run_count - 1)
            run.query_count, run.list_length = run.query_count + 1, list_end - list_start
            bounds[2 * query], bounds[2 * query + 1] = window_start - list_start, list_end - list_start
            query += 1
    return run_count


@jit_kernel
def _build_query_groups(metadata: Any, run_count: int, max_queries: int) -> int:
    """Greedily link runs with a common prefix into groups of at most max_queries. Returns the count of groups."""
    cells, group_count = int32_at(metadata.cell_lists), 0
    for first_index in range(run_count - 1, -1, -1):
        first_run = get_run(metadata, first_index)
        if first_run.is_grouped:
            continue
        group = get_query_group(metadata, group_count)
        group.first_run, group.prefix_length = first_index, first_run.list_length
        group_count += 1
        query_count, last_index = first_run.query_count, first_index
        for index in range(first_index - 1, -1, -1):
            run = get_run(metadata, index)
            if run.is_grouped or query_count + run.query_count > max_queries:
                continue
            length, max_length = 0, min(group.prefix_length, run.list_length)
            while length < max_length and cells[first_run.list_start + length] == cells[run.list_start + length]:
                length += 1
            if length >= max(MIN_SHARED_PREFIX, first_run.list_length // 2):
                get_run(metadata, last_index).next_run, run.is_grouped = index, 1
                group.prefix_length = length
                query_count, last_index = query_count + run.query_count, index
    return group_count


@jit_kernel
def find_write_log(k: Any, workspace: Any) -> int:
    """Return the address of the WRITE_LOG of the KV cache that k views, or 0 if the kernel cannot track that cache.

    A cache's user_data is the tensor of the cell indexes that this step writes. Layers that share it share a log.
    """
    kv_cache = k.view_src if k.view_src and tensor_at(k.view_src).op == NONE else NO_CACHE
    if kv_cache != NO_CACHE:
        cache_tensor = tensor_at(kv_cache)
        # A cache that is split by sequence has cell indexes beyond those that attention sees.
        if cache_tensor.user_data == 0 or cache_tensor.ne[1] * cache_tensor.ne[2] > workspace.max_cells:
            return 0
        written_cells = tensor_at(cache_tensor.user_data)
        written_cells.user_data = written_cells.user_data or kv_cache  # the first layer's cache identifies the log
        kv_cache = written_cells.user_data
    for address in workspace.write_logs:
        write_log = _write_log_at(address)
        if write_log.kv_cache == 0 or write_log.kv_cache == kv_cache:
            write_log.kv_cache = kv_cache
            return int(address)
    return 0


@jit_kernel
def build_attention_metadata(node: Any, workspace: Any) -> None:
    """Log this step's writes to the KV cache, and fill the metadata of the attention node's mask."""
    q, k, metadata = tensor_at(node.src[0]), tensor_at(node.src[1]), metadata_at(tensor_at(node.src[3]).user_data)
    write_log = _write_log_at(find_write_log(k, workspace))
    metadata.timestamps = write_log.timestamps
    if write_log.kv_cache != NO_CACHE:
        written_cells = tensor_at(tensor_at(write_log.kv_cache).user_data)
        for index in range(written_cells.ne[0]):
            write_log.clock += 1
            int64_at(metadata.timestamps)[int64_at(written_cells.address)[index]] = write_log.clock
    # Smaller groups share fewer reads, but every thread needs a task.
    queries_per_thread = ceil_divide(q.ne[1] * q.ne[3] * k.ne[2], workspace.thread_count)
    max_queries = max(1, min(queries_per_thread, MAX_GROUP_ROWS * k.ne[2] // q.ne[2]))
    metadata.group_count = _build_query_groups(metadata, _build_runs(metadata, node, max_queries), max_queries)
