"""Lock-free work stealing, so that the threads of one operation finish together.

Each thread takes chunks from the start of its own work range, and then steals the second half of another's: items
differ in cost, and a core runs at half speed while its sibling hyperthread is busy. A work range is one int64 in the
thread's sync slot, with its start in the low 32 bits and its end in the high 32. Between operations all ranges are
empty.
"""

from typing import Any

from .codegen import atomic_fetch_add, int64_at, jit_kernel
from .workspace import SYNC_SLOT_BYTES

LOW_32_BITS = 0xFFFFFFFF

Chunk = tuple[int, int, int]  # the chunk's start and end, and the end of the work range that it came from


@jit_kernel
def _publish_range(sync_slot: int, start: int, end: int, chunk_size: int) -> Chunk:
    """Return the first chunk of a range, and offer the rest in sync_slot."""
    if start + chunk_size < end:
        int64_at(sync_slot)[0] = (end << 32) | (start + chunk_size)
    return start, min(start + chunk_size, end), end


@jit_kernel
def _count_remaining(sync_slot: int) -> int:
    work_range = int64_at(sync_slot)[0]
    return int((work_range >> 32) - (work_range & LOW_32_BITS))


@jit_kernel
def claim_first_chunk(workspace: Any, thread: int, thread_count: int, item_count: int, chunk_size: int) -> Chunk:
    """Start on this thread's even share of the items. They come in chunks, since each atomic claim stalls the core."""
    start, end = item_count * thread // thread_count, item_count * (thread + 1) // thread_count
    return _publish_range(workspace.sync_slots + thread * SYNC_SLOT_BYTES, start, end, chunk_size)


@jit_kernel
def claim_next_chunk(workspace: Any, thread: int, thread_count: int, chunk_size: int, min_steal: int) -> Chunk:
    """Claim from this thread's range, or steal from one with at least min_steal items. An empty chunk ends the work."""
    own_slot = workspace.sync_slots + thread * SYNC_SLOT_BYTES
    if _count_remaining(own_slot) > 0:
        work_range = atomic_fetch_add(own_slot, chunk_size)
        start, end = work_range & LOW_32_BITS, work_range >> 32
        if start < end:
            return start, min(start + chunk_size, end), end
    for distance in range(1, thread_count):
        victim_slot = workspace.sync_slots + (thread + distance) % thread_count * SYNC_SLOT_BYTES
        remaining = _count_remaining(victim_slot)
        if remaining >= min_steal:
            steal_count = (remaining + 1) // 2
            work_range = atomic_fetch_add(victim_slot, -steal_count << 32)
            start, end = work_range & LOW_32_BITS, work_range >> 32
            if start < end:
                return _publish_range(own_slot, max(start, end - steal_count), end, chunk_size)
    return 0, 0, 0
