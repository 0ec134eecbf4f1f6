"""The queue's scheduling policy and the output budget, with no server."""

import random
from collections import Counter

import pytest

from server.errors import RequestError
from server.serving import output_budget
from server.serving.admission import AdmissionQueue, QueuedTask


class QueueDriver:
    def __init__(self, batch, queue=1000):
        self.queue = AdmissionQueue(batch, queue)
        self.running, self.started = {}, []  # task -> its entry; the entry of each start

    def submit(self, client_id, task_count=1, is_short=False):
        entry = self.queue.admit(client_id, task_count)
        entry.is_short = is_short
        self.queue.enqueue(entry, [self._make_task(entry) for _ in range(task_count)])
        return entry

    def _make_task(self, entry):
        def start():
            assert task not in self.running
            self.running[task] = entry
            self.started.append(entry)

        task = QueuedTask(start, lambda: self.running.pop(task))
        return task

    def finish_task(self, task):
        self.queue.finish_task(self.running[task], task)


@pytest.mark.parametrize("seed", range(20))
def test_random_traffic_keeps_the_limits_and_leaks_no_capacity(seed):
    rng = random.Random(seed)
    driver, entries = QueueDriver(batch=rng.randint(1, 4), queue=rng.randint(0, 5)), []
    queue = driver.queue
    for _ in range(400):
        action = rng.random()
        if action < 0.45:
            task_count = rng.choice([1, 1, 1, 3, 20])
            try:
                entries.append(driver.submit(rng.choice("abc"), task_count, task_count == 1 and rng.random() < 0.3))
            except RequestError:
                assert queue.running_count + queue.waiting_count >= queue.concurrency_limit + queue.max_waiting
        elif action < 0.75 and driver.running:
            driver.finish_task(rng.choice(list(driver.running)))
        elif action < 0.85 and entries:
            queue.set_suspended(rng.choice(entries), rng.random() < 0.4)
        elif entries:
            queue.remove(entries.pop(rng.randrange(len(entries))))
        runnable = sum(entry.unfinished_count for entry in entries if not entry.suspended)
        assert queue.running_count == len(driver.running) == min(queue.concurrency_limit, runnable)
        assert sum(1 for entry in entries if entry.unfinished_count) <= queue.concurrency_limit + queue.max_waiting
    for entry in entries:
        queue.remove(entry)
    assert (queue.running_count, queue.waiting_count, driver.running) == (0, 0, {})


@pytest.mark.parametrize("seed", range(20))
def test_a_short_request_starts_within_a_few_steps_and_nothing_starves(seed):
    rng = random.Random(seed)
    driver, steps_run, steps_since_start = QueueDriver(batch=rng.randint(1, 4)), Counter(), Counter()

    def step():
        """A long task takes 12 steps, and becomes preemptible again after 2."""
        for task, entry in list(driver.running.items()):
            if task in driver.running:
                steps_run[task] += 1
                steps_since_start[task] = (steps_since_start[task] + 1) * (not task.preemptible)
                task.preemptible |= steps_since_start[task] >= 2
                if entry.is_short or steps_run[task] == 12:
                    driver.finish_task(task)
        driver.queue.schedule()

    accepted = [driver.submit(rng.choice("abc"), rng.choice([1, 1, 3, 8])) for _ in range(8)]
    for _ in range(3000):  # short requests never stop coming, from old clients and new ones
        is_short = driver.submit(rng.choice("abcd"), is_short=True)
        for _ in range(4):
            if is_short.unfinished_count:
                step()
        assert not is_short.unfinished_count
        if not any(entry.unfinished_count for entry in accepted):
            return
    raise AssertionError("the long requests starved")


def test_two_large_requests_of_one_client_share_the_concurrency_limit():
    driver = QueueDriver(batch=8)
    first, second = driver.submit("a", 100), driver.submit("a", 100)
    assert (len(first.running), len(second.running)) == (7, 1)
    for _ in range(8):
        driver.finish_task(next(iter(driver.running)))
    assert (len(first.running), len(second.running)) == (4, 4)


def test_a_client_that_runs_every_task_is_preempted_for_another_client():
    driver = QueueDriver(batch=4)
    own = [driver.submit("a") for _ in range(5)]
    others = [driver.submit("b") for _ in range(2)]
    assert list(driver.running.values()) == [*own[:3], others[0]]
    driver.finish_task(own[0].running[0])
    assert driver.started[-1] is own[3]


def test_position_predicts_the_order_of_starts():
    driver = QueueDriver(batch=1)
    entries = [driver.submit(client_id) for client_id in "aaaabcbac"]
    positions = {entry: driver.queue.get_position(entry) for entry in entries}
    for _ in entries:
        driver.finish_task(next(iter(driver.running)))
    assert "".join(entry.client_id for entry in driver.started) == "aabcabcaa"
    assert [positions[entry] for entry in driver.started] == list(range(9))


def test_a_burst_is_not_held_to_the_per_client_limit_below_the_concurrency_limit():
    queue = AdmissionQueue(concurrency_limit=4, max_waiting=10, max_waiting_per_client=2)
    for _ in range(6):
        queue.admit("a", 1)
    with pytest.raises(RequestError) as raised:
        queue.admit("a", 1)
    assert raised.value.code == "client_queue_full"


def test_a_full_output_budget_suspends_all_requests_but_the_oldest():
    budget, suspended = output_budget.OutputBudget(), {}
    requests = [lambda value, name=name: suspended.update({name: value}) for name in "abcd"]
    for request in requests:
        assert budget.add(request, output_budget.MAX_REQUEST_BYTES - 1)
    assert budget.add(requests[0], 1) and budget.add(requests[1], 1) and not budget.add(requests[0], 1)
    assert suspended == dict.fromkeys("bcd", True)
    with pytest.raises(RequestError) as raised:
        budget.reserve(print, 1)
    assert raised.value.code == "server_busy"
    budget.release(requests[0])
    assert suspended == {"b": False, "c": True, "d": True}
    budget.release(requests[1])
    assert not any(suspended.values())
