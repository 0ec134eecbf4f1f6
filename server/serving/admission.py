"""The bounded queue and the concurrency limit: which requests are admitted, and which of their tasks run. No I/O.

Preemption here is for fairness between clients and requests. engine/scheduler.py preempts for KV cells and seq_ids.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeVar

from ..errors import RateLimitError, UnavailableError

QueueKey = TypeVar("QueueKey")


@dataclass(eq=False, slots=True)
class QueuedTask:
    """One engine request: a choice, an embedding input or a sequence to score."""

    start: Callable[[], None]  # called again after each `stop`, to resume
    stop: Callable[[], None]
    preemptible: bool = True  # false from a preemption until the task has made progress, so that it cannot starve


@dataclass(eq=False, slots=True)
class QueueEntry:
    """One admitted request."""

    client_id: str
    unfinished_count: int  # tasks, whether or not they have been queued yet
    is_short: bool = False  # a single task that ends within a few steps
    suspended: bool = False
    capacity_used: int = 0
    running: list[QueuedTask] = field(default_factory=list)  # in the order in which they started
    waiting: deque[QueuedTask] = field(default_factory=deque)


class AdmissionQueue:
    """Runs at most `concurrency_limit` tasks, and holds `max_waiting` more.

    The next task to start belongs to the client with the fewest running tasks, and to that client's request with the
    fewest; ties are served round robin. `_find_victim` says when a request preempts another's task.

    A request uses one unit of capacity for each unfinished task, up to `concurrency_limit`, and is admitted while any
    capacity is free. So a request with many tasks is admitted as easily as a request with one.
    """

    def __init__(self, concurrency_limit: int, max_waiting: int, max_waiting_per_client: int | None = None) -> None:
        self.concurrency_limit, self.max_waiting, self.max_waiting_per_client = (
            concurrency_limit,
            max_waiting,
            max_waiting_per_client,
        )
        self.running_count = 0
        self._capacity_used = 0
        self._client_capacity_used: Counter[str] = Counter()
        self._client_running: Counter[str] = Counter()
        # Dicts with None values are ordered sets.
        self._running_entries: dict[QueueEntry, None] = {}
        self._client_queues: dict[str, dict[QueueEntry, None]] = {}  # requests with waiting tasks, in round-robin order
        self._waiting_short: dict[QueueEntry, None] = {}
        self._interrupted: dict[QueueEntry, None] = {}  # lost their only running task; they start first

    @property
    def waiting_count(self) -> int:
        return self._capacity_used - self.running_count

    def check_capacity(self, client_id: str) -> None:
        """Raise the error with which this client's next request would be rejected."""
        excess_count = self._capacity_used - self.concurrency_limit
        if excess_count >= self.max_waiting:
            message = (
                f"The server is busy: it runs {self.concurrency_limit} requests "
                f"and holds {self.max_waiting} more. Try again soon."
            )
            raise UnavailableError(message, code="server_busy")
        # Requests that are being tokenized below the concurrency limit will not have to wait.
        client_waiting = self._client_capacity_used[client_id] - self._client_running[client_id]
        if self.max_waiting_per_client and min(client_waiting, excess_count) >= self.max_waiting_per_client:
            message = (
                f"You have {self.max_waiting_per_client} requests waiting, the maximum for one client. Try again soon."
            )
            raise RateLimitError(message, code="client_queue_full")

    def admit(self, client_id: str, task_count: int) -> QueueEntry:
        self.check_capacity(client_id)
        entry = QueueEntry(client_id, task_count)
        self._update_indexes(entry)
        return entry

    def set_task_count(self, entry: QueueEntry, task_count: int) -> None:
        """Correct the count of a request that learns it only after admission, before it queues any task."""
        entry.unfinished_count = task_count
        self._update_indexes(entry)

    def enqueue(self, entry: QueueEntry, tasks: list[QueuedTask], at_head: bool = False) -> None:
        """Queue `tasks` after the request's other waiting tasks or, with `at_head`, before them."""
        if at_head:
            entry.waiting.extendleft(reversed(tasks))
        else:
            entry.waiting.extend(tasks)
        self._update_indexes(entry)
        self.schedule()

    def finish_task(self, entry: QueueEntry, task: QueuedTask) -> None:
        """Account for a running task that has ended, and start the next."""
        entry.unfinished_count -= 1
        self._stop_task(entry, task)
        self._update_indexes(entry)
        self.schedule()

    def remove(self, entry: QueueEntry) -> None:
        """Stop and drop all the tasks that the request still has."""
        entry.unfinished_count = 0
        self._preempt_all(entry)
        entry.waiting.clear()
        self._update_indexes(entry)
        self.schedule()

    def set_suspended(self, entry: QueueEntry, suspended: bool) -> None:
        """Suspend or resume a request. While suspended it runs no task and uses one unit of capacity."""
        if entry.suspended != suspended:
            entry.suspended = suspended
            self._preempt_all(entry)
            self._update_indexes(entry)
            self.schedule()

    def set_concurrency_limit(self, concurrency_limit: int) -> None:
        """Follow the size of a cluster. A lower limit stops no running task."""
        self.concurrency_limit = concurrency_limit
        self.schedule()

    def get_position(self, entry: QueueEntry) -> int:
        """Return 1 if the request's task starts next under round robin; 0 if none of its tasks is waiting."""
        if entry not in (own_queue := self._client_queues.get(entry.client_id, {})):
            return 0
        index, client_index = list(own_queue).index(entry), list(self._client_queues).index(entry.client_id)
        queues = enumerate(self._client_queues.values())
        return sum(min(len(client_queue), index + (other <= client_index)) for other, client_queue in queues)

    def schedule(self) -> None:
        """Start tasks up to the limit, then preempt for requests that may. Call it when a task becomes preemptible."""
        while self._client_queues:
            if self.running_count < self.concurrency_limit:
                client_id = _find_least_loaded(self._client_queues, self._client_running.__getitem__)
                self._start_task(next(iter(self._interrupted), None) or self._get_next_entry(client_id))
            elif not self._preempt_one():
                return

    def _get_next_entry(self, client_id: str) -> QueueEntry:
        return _find_least_loaded(self._client_queues[client_id], lambda entry: len(entry.running))

    def _preempt_one(self) -> bool:
        for entry in self._iter_preemptors():
            if not entry.running and (victim := self._find_victim(entry)):
                self._preempt_last(victim)
                self._update_indexes(victim)
                if not victim.running:
                    self._interrupted[victim] = None
                self._start_task(entry)
                return True
        return False

    def _iter_preemptors(self) -> Iterator[QueueEntry]:
        """Yield at most `concurrency_limit` + 2 waiting requests. If none of them can preempt, no other can."""
        yield from islice(self._waiting_short, 1)
        least_loaded = _find_least_loaded(self._client_queues, self._client_running.__getitem__)
        for client_id in dict.fromkeys([least_loaded, *self._client_running]):
            if client_id in self._client_queues:
                yield self._get_next_entry(client_id)

    def _find_victim(self, entry: QueueEntry) -> QueueEntry | None:
        """Return the request that must give up a running task so that `entry`, which has none, can start.

        A request with several running tasks gives one up, unless its client would then run fewer than `entry`'s.
        A request's only running task is preempted for a short request, or for a client that runs nothing.
        """
        client_running = self._client_running

        def is_eligible(other: QueueEntry) -> bool:
            runs_more = client_running[other.client_id] >= client_running[entry.client_id] + 2
            if len(other.running) > 1:
                return entry.is_short or runs_more or other.client_id == entry.client_id
            has_priority = entry.is_short or (runs_more and not client_running[entry.client_id])
            return has_priority and other.running[0].preemptible and not other.is_short

        eligible = filter(is_eligible, reversed(self._running_entries))
        return max(eligible, key=lambda other: (len(other.running), client_running[other.client_id]), default=None)

    def _start_task(self, entry: QueueEntry) -> None:
        task = entry.waiting.popleft()
        entry.running.append(task)
        self.running_count += 1
        _add_count(self._client_running, entry.client_id, 1)
        # Move the client and the request to the end of their round robins.
        client_queue = self._client_queues[entry.client_id] = self._client_queues.pop(entry.client_id)
        client_queue[entry] = client_queue.pop(entry)
        self._interrupted.pop(entry, None)
        self._update_indexes(entry)
        task.start()

    def _stop_task(self, entry: QueueEntry, task: QueuedTask) -> None:
        entry.running.remove(task)
        self.running_count -= 1
        _add_count(self._client_running, entry.client_id, -1)
        task.stop()

    def _preempt_last(self, entry: QueueEntry) -> None:
        task = entry.running[-1]
        task.preemptible = False
        entry.waiting.appendleft(task)
        self._stop_task(entry, task)

    def _preempt_all(self, entry: QueueEntry) -> None:
        while entry.running:
            self._preempt_last(entry)

    def _update_indexes(self, entry: QueueEntry) -> None:
        """Bring the capacity counts and the ordered sets in line with `entry`'s fields."""
        capacity_used = max(
            min(entry.unfinished_count, 1 if entry.suspended else self.concurrency_limit), len(entry.running)
        )
        self._capacity_used += capacity_used - entry.capacity_used
        _add_count(self._client_capacity_used, entry.client_id, capacity_used - entry.capacity_used)
        entry.capacity_used = capacity_used
        is_waiting = bool(entry.waiting) and not entry.suspended
        client_queue = self._client_queues.setdefault(entry.client_id, {})
        _set_membership(client_queue, entry, is_waiting)
        if not client_queue:
            del self._client_queues[entry.client_id]
        _set_membership(self._running_entries, entry, bool(entry.running))
        _set_membership(self._waiting_short, entry, is_waiting and entry.is_short)
        if not is_waiting:
            self._interrupted.pop(entry, None)


def _find_least_loaded(keys: Iterable[QueueKey], count_running: Callable[[QueueKey], int]) -> QueueKey:
    """Like `min`, but it returns at the first zero, so it reads few keys of a long queue."""
    loaded = []
    for key in keys:
        if not count_running(key):
            return key
        loaded.append(key)
    return min(loaded, key=count_running)


def _add_count(counts: Counter[str], key: str, amount: int) -> None:
    counts[key] += amount
    if not counts[key]:
        del counts[key]


def _set_membership(ordered_set: dict[QueueEntry, None], entry: QueueEntry, is_member: bool) -> None:
    if is_member:
        ordered_set[entry] = None
    else:
        ordered_set.pop(entry, None)
