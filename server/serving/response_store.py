"""Keeps finished responses in memory, so that a request can continue one by its id."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

MAX_STORE_BYTES = 64 << 20
OBJECT_OVERHEAD_BYTES = 256  # estimated, for each response and each output item


@dataclass(frozen=True, slots=True, eq=False)
class StoredResponse:
    """The items that one turn added, without earlier turns, so the size of a chain is linear in its length."""

    id: str
    previous: "StoredResponse | None" = field(repr=False)
    input_json: bytes
    output_json: dict[str, bytes]  # by item id

    @property
    def byte_count(self) -> int:
        return sum(len(data) + OBJECT_OVERHEAD_BYTES for data in (self.input_json, *self.output_json.values()))

    def iter_chain(self) -> Iterator["StoredResponse"]:
        """Yield this response, and then its ancestors."""
        response: StoredResponse | None = self
        while response:
            yield response
            response = response.previous


class ResponseStore:
    """A bounded in-memory store of responses, by id.

    Each API key sees only its own responses. The key with the most bytes loses its least recently used one first.
    """

    def __init__(self, max_bytes: int = MAX_STORE_BYTES) -> None:
        self._max_bytes = max_bytes
        self._responses: defaultdict[str, OrderedDict[str, StoredResponse]] = defaultdict(OrderedDict)  # by key digest
        self._byte_counts: Counter[str] = Counter()

    @property
    def byte_count(self) -> int:
        return self._byte_counts.total()

    def get_response(self, key_digest: str, response_id: str) -> StoredResponse | None:
        return self._responses[key_digest].get(response_id)

    def add_response(self, key_digest: str, response: StoredResponse) -> None:
        """Ancestors count as more recently used than their descendants, so an evicted response has no referrer left."""
        responses = self._responses[key_digest]
        for member in response.iter_chain():
            if member.id not in responses:  # an ancestor may have been evicted during the generation
                responses[member.id] = member
                self._byte_counts[key_digest] += member.byte_count
            responses.move_to_end(member.id)
        while self.byte_count > self._max_bytes:
            ((largest_key, _),) = self._byte_counts.most_common(1)
            self._byte_counts[largest_key] -= self._responses[largest_key].popitem(last=False)[1].byte_count
