"""A spinning barrier for a thread group: consecutive threads that share one work item.

Its counter is one int64 in the leader's sync slot, with the arrivals in the low 32 bits and the generation in the high
32.
"""

from typing import Any

from .codegen import atomic_fetch_add, jit_kernel, sched_yield
from .work_stealing import LOW_32_BITS
from .workspace import SYNC_SLOT_BYTES

BARRIER_OFFSET = 8  # in a sync slot
BARRIER_SPIN_COUNT = 2000  # polls before the thread calls sched_yield()


@jit_kernel
def wait_at_barrier(workspace: Any, leader: int, group_size: int) -> None:
    """Return when all group_size threads, of which leader is the first, have called this."""
    if group_size == 1:
        return
    counter = workspace.sync_slots + leader * SYNC_SLOT_BYTES + BARRIER_OFFSET
    on_arrival = atomic_fetch_add(counter, 1)
    if on_arrival & LOW_32_BITS == group_size - 1:  # the last thread starts the next generation
        atomic_fetch_add(counter, (1 << 32) - group_size)
    spin_count = 0
    while atomic_fetch_add(counter, 0) >> 32 == on_arrival >> 32:
        spin_count += 1
        if spin_count > BARRIER_SPIN_COUNT:
            sched_yield()
