import os
import subprocess
import sys
import time

import pytest

from server.backend import resources
from server.engine import thread_count
from server.engine.thread_count import RETRY_WINDOW_COUNT, WINDOW_SECONDS, ThreadCountController


def simulate_thread_counts(max_count, core_deficit, window_count):
    """Return the thread count after each window. `core_deficit(window, count)` gives the missing cores."""
    wait_seconds, thread_counts = [0.0], []
    controller = ThreadCountController(max_count, lambda: wait_seconds[0])
    for window in range(window_count):
        before = controller.thread_count
        wait_seconds[0] += core_deficit(window, before) * WINDOW_SECONDS
        assert controller.record_compute_time(WINDOW_SECONDS) == (controller.thread_count != before)
        thread_counts.append(controller.thread_count)
    return thread_counts


@pytest.mark.parametrize(
    ("max_count", "core_deficit", "reduced_count"), [(2, 0.5, 1), (2, 1.4, 1), (16, 0.5, 15), (16, 3.5, 12)]
)
def test_the_thread_count_falls_under_contention_and_recovers_after_it(max_count, core_deficit, reduced_count):
    thread_counts = simulate_thread_counts(
        max_count,
        lambda window, count: core_deficit * (count == max_count and window < 2 * RETRY_WINDOW_COUNT),
        3 * RETRY_WINDOW_COUNT,
    )
    assert thread_counts == 2 * [max_count, *[reduced_count] * RETRY_WINDOW_COUNT] + [max_count] * (
        RETRY_WINDOW_COUNT - 2
    )


@pytest.mark.parametrize(
    ("max_count", "core_deficit"),
    [(2, lambda *_: 0.25), (16, lambda *_: 0.08), (2, lambda n, _: n % 2), (1, lambda *_: 0.9)],
)
def test_light_contention_and_bursts_do_not_lower_the_thread_count(max_count, core_deficit):
    assert simulate_thread_counts(max_count, core_deficit, 40) == [max_count] * 40


def test_short_steps_accumulate_into_one_window(monkeypatch):
    monkeypatch.setattr(thread_count, "WINDOW_SECONDS", 1)
    measurements = []
    controller = ThreadCountController(2, lambda: measurements.append(0) or 0)
    for _ in range(32):
        controller.record_compute_time(1 / 16)
    assert len(measurements) == 3


def test_the_kernel_reports_run_queue_time_on_a_shared_core():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
            before, deadline = resources.get_run_queue_seconds(), time.monotonic() + 60
            while (wait_seconds := resources.get_run_queue_seconds() - before) < 0.1 and time.monotonic() < deadline:
                pass
            other.kill()
    finally:
        os.sched_setaffinity(0, allowed)
    assert wait_seconds >= 0.1
