"""A queue of requests that serves their groups in round robin."""

from typing import Generic, TypeVar

QueuedItem = TypeVar("QueuedItem")


class FairQueue(Generic[QueuedItem]):
    """First in, first out within a group. The rotation of the groups carries over from one batch to the next."""

    def __init__(self) -> None:
        self._groups: dict[int, dict[int, QueuedItem]] = {}  # the first group is served next
        self._group_by_request: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._group_by_request)

    def push(self, request_id: int, group_id: int, item: QueuedItem) -> None:
        self._groups.setdefault(group_id, {})[request_id] = item
        self._group_by_request[request_id] = group_id

    def discard(self, request_id: int) -> None:
        if (group_id := self._group_by_request.pop(request_id, None)) is not None:
            del self._groups[group_id][request_id]
            if not self._groups[group_id]:
                del self._groups[group_id]

    def peek(self) -> QueuedItem:
        """Return the next item without removing it."""
        return next(iter(next(iter(self._groups.values())).values()))

    def pop(self) -> QueuedItem:
        """Remove the first group's first item, and move that group to the end of the rotation."""
        group_id, items = next(iter(self._groups.items()))
        request_id, item = next(iter(items.items()))
        self._groups[group_id] = self._groups.pop(group_id)
        self.discard(request_id)
        return item
