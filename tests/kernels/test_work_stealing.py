import random

import numba
import numpy as np

from server.kernels import work_stealing
from server.kernels.workspace import SYNC_SLOT_BYTES, WORKSPACE

claim_first_chunk = numba.njit(lambda workspace, *rest: work_stealing.claim_first_chunk(workspace, *rest))
claim_next_chunk = numba.njit(lambda workspace, *rest: work_stealing.claim_next_chunk(workspace, *rest))


class SimulatedThreads:
    """Runs the threads of one workspace on simulated clocks."""

    def __init__(self, thread_count):
        self._thread_count, self._sync_slots = thread_count, np.zeros(thread_count * SYNC_SLOT_BYTES, np.uint8)
        self._workspace = np.zeros(1, WORKSPACE)[0]
        self._workspace["sync_slots"] = self._sync_slots.ctypes.data

    def run(self, item_count, speeds, chunk_size=1, min_steal=1, start_times=None, get_cost=lambda _: 1):
        """Return the items that each thread processed, and the time at which the last thread finished."""
        clocks, processed = dict(enumerate(start_times or [0] * self._thread_count)), {}
        while clocks:
            thread = min(clocks, key=clocks.get)
            if thread in processed:
                chunk = claim_next_chunk(self._workspace, thread, self._thread_count, chunk_size, min_steal)
            else:
                chunk = claim_first_chunk(self._workspace, thread, self._thread_count, item_count, chunk_size)
            start, end, range_end = chunk
            assert start <= end <= range_end <= item_count
            processed.setdefault(thread, []).extend(range(start, end))
            clocks[thread] += sum(map(get_cost, range(start, end))) / speeds[thread]
            if start == end:
                end_time = clocks.pop(thread)
        return processed, end_time


def test_each_item_is_processed_once_at_any_thread_speeds():
    rng = random.Random(1)
    for thread_count in 1, 2, 3, 7, 16:
        threads = SimulatedThreads(thread_count)  # each operation starts from the state that the last one left
        for _ in range(60):
            item_count = rng.choice([0, 1, 5, 18, 100, 1537])
            chunk_size, min_steal = rng.randint(1, 4), rng.randint(1, 8)
            speeds, start_times = ([rng.uniform(0.1, 10) for _ in range(thread_count)] for _ in range(2))
            processed, _ = threads.run(item_count, speeds, chunk_size, min_steal, start_times)
            assert sorted(item for items in processed.values() for item in items) == list(range(item_count))


def test_equally_fast_threads_steal_nothing():
    assert SimulatedThreads(2).run(48, [1, 1])[0] == {0: list(range(24)), 1: list(range(24, 48))}


def test_a_few_expensive_items_are_distributed_over_the_threads():
    assert SimulatedThreads(16).run(69, [1] * 16, get_cost=lambda item: 100 if item < 16 else 1)[1] < 210


def test_work_is_stolen_from_a_slow_thread():
    for speeds in [1, 0.5], [0.5, 1], [1, 1, 0.5, 1, 1, 1, 0.5, 1]:
        item_count = 96 * len(speeds)
        assert SimulatedThreads(len(speeds)).run(item_count, speeds)[1] < 1.1 * item_count / sum(speeds)
