"""MoE (mixture of experts): a counting sort of the token-expert assignments, so that each expert is read once.

An assignment is identified by its row in the result of MUL_MAT_ID. Each thread sorts into its own table, which spares
the GEMM a barrier.
"""

from typing import Any

import numpy as np

from .codegen import ceil_divide, define_pointer_cast, float32_at, int32_at, jit_kernel
from .workspace import tensor_at

MAX_EXPERTS = 1024
NO_EXPERT = -1  # an assignment that is skipped, whose row is zeros
PARTITION_BYTES = 12

ASSIGNMENT_TABLE = np.dtype(
    [
        ("sorted_rows", "i8"),  # the address of the assignments, as int32, sorted by expert
        ("partitions", "i8"),  # the address of three int32 for each partition: start in sorted_rows, length, expert
        ("offsets", "i4", MAX_EXPERTS),  # for each expert: first its count, then its next index in sorted_rows
    ]
)
TABLE_HEADER_BYTES = ASSIGNMENT_TABLE.itemsize
_table_at = define_pointer_cast(ASSIGNMENT_TABLE)


def get_assignment_table_bytes(token_count: int) -> int:
    return TABLE_HEADER_BYTES + (4 + PARTITION_BYTES) * token_count * MAX_EXPERTS


@jit_kernel
def _get_expert(expert_ids: Any, token: int, rank: int) -> int:
    return int(int32_at(expert_ids.address + token * expert_ids.nb[1] + rank * expert_ids.nb[0])[0])


@jit_kernel
def sort_assignments(table_address: int, node: Any, max_partition_length: int, clear_skipped_rows: bool) -> int:
    """Fill the table for a MUL_MAT_ID node, and return the count of partitions. A partition has one expert."""
    table, expert_ids = _table_at(table_address), tensor_at(node.src[2])
    experts_per_token, token_count = expert_ids.ne[0], expert_ids.ne[1]
    table.sorted_rows = table_address + TABLE_HEADER_BYTES
    table.partitions = table.sorted_rows + 4 * experts_per_token * token_count

    offsets, expert_count = table.offsets, 0
    offsets[:] = 0
    for token in range(token_count):
        for rank in range(experts_per_token):
            expert = _get_expert(expert_ids, token, rank)
            if expert != NO_EXPERT:
                offsets[expert] += 1
                expert_count = max(expert_count, expert + 1)
            elif clear_skipped_rows:
                for column in range(node.ne[0]):
                    float32_at(node.address + token * node.nb[2] + rank * node.nb[1])[column] = 0

    partition_count = expert_start = 0
    for expert in range(expert_count):
        assignment_count = offsets[expert]
        split_count = ceil_divide(assignment_count, max_partition_length)
        for split in range(split_count):
            start, end = assignment_count * split // split_count, assignment_count * (split + 1) // split_count
            partition = int32_at(table.partitions + PARTITION_BYTES * (partition_count + split))
            partition[0], partition[1], partition[2] = expert_start + start, end - start, expert
        offsets[expert] = expert_start
        partition_count += split_count
        expert_start += assignment_count

    for token in range(token_count):
        for rank in range(experts_per_token):
            expert = _get_expert(expert_ids, token, rank)
            if expert != NO_EXPERT:
                int32_at(table.sorted_rows)[offsets[expert]] = token * experts_per_token + rank
                offsets[expert] += 1
    return partition_count


@jit_kernel
def get_expert_partition(table_address: int, index: int) -> tuple[int, int, int]:
    """Return a partition's start among the sorted assignments, its length and its expert."""
    partition = int32_at(_table_at(table_address).partitions + PARTITION_BYTES * index)
    return np.int64(partition[0]), np.int64(partition[1]), np.int64(partition[2])  # type: ignore[return-value]


@jit_kernel
def get_sorted_assignment(table_address: int, index: int) -> int:
    return int(int32_at(_table_at(table_address).sorted_rows)[index])
