"""The driver's record of the running replicas, and of the requests routed to each."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from ..ipc.engine_messages import EngineInfo, EngineStats
from .affinity import PrefixIndex, rank_replicas


@dataclass(eq=False, slots=True)
class RoutedRequest:
    id: int
    token_count: int  # prompt tokens, plus the output tokens of a resumed request
    block_hashes: list[int]
    replica_id: str = ""


@dataclass(eq=False, slots=True)
class ReplicaState:
    info: EngineInfo
    prefix_index: PrefixIndex
    stats: EngineStats = field(default_factory=EngineStats)
    restart_count: int = 0


class ReplicaRegistry:
    def __init__(self) -> None:
        self.max_sequences = 1  # for each replica
        self.replicas: dict[str, ReplicaState] = {}  # by replica id
        self.requests: dict[int, RoutedRequest] = {}  # by request id
        self.changed = asyncio.Event()
        self.compatibility_key = ""  # only replicas that report this key are registered
        self._removed_replica_stats = EngineStats()  # keeps the counters monotonic

    def update(self, engine_infos: Mapping[str, EngineInfo]) -> None:
        """Make the keys of `engine_infos` the set of registered replicas."""
        for replica_id in self.replicas.keys() - engine_infos.keys():
            stats = self.replicas.pop(replica_id).stats
            self._removed_replica_stats.draft_token_count += stats.draft_token_count
            self._removed_replica_stats.accepted_draft_count += stats.accepted_draft_count
        for replica_id in engine_infos.keys() - self.replicas.keys():
            info = engine_infos[replica_id]
            self.replicas[replica_id] = ReplicaState(info, PrefixIndex(info.kv_cache_tokens))
        self.changed.set()

    def rank_for_request(self, request: RoutedRequest) -> list[str]:
        """Return replica ids in order of preference, and provisionally assign `request` to the first.

        Without the provisional assignment, a burst of requests would all go to one replica.
        """
        # A replica with a smaller context may have joined since the prompt was accepted.
        large_enough = {
            replica_id: replica
            for replica_id, replica in self.replicas.items()
            if replica.info.context_length > request.token_count
        }
        indexes = {replica_id: replica.prefix_index for replica_id, replica in (large_enough or self.replicas).items()}
        request_counts = Counter(other.replica_id for other in self.requests.values() if other is not request)
        ranking = rank_replicas(request.block_hashes, indexes, request_counts, self.max_sequences)
        request.replica_id = ranking[0]
        return ranking

    def assign_request(self, request: RoutedRequest, replica_id: str) -> None:
        request.replica_id = replica_id
        if replica := self.replicas.get(replica_id):
            replica.prefix_index.add(request.block_hashes)

    def list_requests(self, replica_id: str) -> list[RoutedRequest]:
        return [request for request in self.requests.values() if request.replica_id == replica_id]

    def aggregate_info(self) -> EngineInfo:
        """Return the info of the replica with the smallest context, with the total KV capacity of all replicas."""
        infos = [replica.info for replica in self.replicas.values()]
        smallest = min(infos, key=lambda info: info.context_length)
        return replace(smallest, kv_cache_tokens=sum(info.kv_cache_tokens for info in infos))

    def aggregate_stats(self) -> EngineStats:
        all_stats = [self._removed_replica_stats, *(replica.stats for replica in self.replicas.values())]
        totals = (sum(getattr(stats, name) for stats in all_stats) for name in EngineStats.__struct_fields__)
        return EngineStats(*totals)


# A global, because Ray constructs the router itself, from JSON arguments, and the router shares this with the driver.
REGISTRY = ReplicaRegistry()
