"""Lowers the number of compute threads while other processes use some of the cores.

The threads synchronize at a barrier after every operation, so one that has to share its core stalls them all.
"""

import math
from collections.abc import Callable

from ..backend.resources import get_run_queue_seconds

WINDOW_SECONDS = 0.15  # of computation between two measurements
RETRY_WINDOW_COUNT = 12  # then all threads are tried again: contention cannot be measured without them
MIN_CORE_DEFICIT = 0.1  # the API server and its clients use about this many cores, in bursts


class ThreadCountController:
    def __init__(self, max_count: int, get_wait_seconds: Callable[[], float] = get_run_queue_seconds) -> None:
        self.thread_count = self._max_count = max_count
        self._get_wait_seconds = get_wait_seconds
        self._previous_wait_seconds = get_wait_seconds()
        self._compute_seconds = 0.0  # in the current window
        self._window_count = 0  # since `thread_count` changed
        self._was_contended = False  # in the previous window; a single window may be a burst

    def record_compute_time(self, seconds: float) -> bool:
        """Add `seconds` to the current window, and return whether `thread_count` changed."""
        self._compute_seconds += seconds
        if self._compute_seconds < WINDOW_SECONDS:
            return False
        wait_seconds, previous_count = self._get_wait_seconds(), self.thread_count
        core_deficit = (wait_seconds - self._previous_wait_seconds) / self._compute_seconds
        self._previous_wait_seconds, self._compute_seconds = wait_seconds, 0.0
        self._window_count += 1
        # A deficit slows every thread by about that fraction, whereas one thread fewer costs 1 / thread_count.
        is_contended = previous_count > 1 and core_deficit > max(MIN_CORE_DEFICIT, 0.7 / previous_count)
        if is_contended and self._was_contended:
            self.thread_count, self._window_count = max(1, previous_count - math.ceil(core_deficit)), 0
        elif previous_count < self._max_count and self._window_count >= RETRY_WINDOW_COUNT:
            self.thread_count, self._window_count = self._max_count, 0
            is_contended = True  # so that one contended window ends the retry
        self._was_contended = is_contended
        return self.thread_count != previous_count
