"""Adapts prefix-affinity routing to Ray Serve's request router interface. It runs in the driver process."""

import msgspec
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from ..ipc.engine_messages import EngineInfo

# Ray pickles the router class with a copy of the globals that it uses, but pickles a module by reference.
from . import replica_registry


class PrefixRouter(RequestRouter):  # type: ignore[misc]
    queue_len_response_deadline_s = 1.0  # a replica that misses this deadline is skipped, which forfeits its cache

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Rank replicas by the call's argument: a `RoutedRequest`, or the id of the replica to stream outputs from."""
        assert pending_request
        pending_request.routing_context.should_backoff = True
        (argument,) = pending_request.args
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        if isinstance(argument, str):  # being given another replica tells the caller that the requested one is gone
            return [[replicas[argument]] if argument in replicas else candidate_replicas]
        registry = replica_registry.REGISTRY
        if not registry.replicas:
            return []
        return [[replicas[replica_id]] for replica_id in registry.rank_for_request(argument)]

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._update_registry()

    def on_replica_actor_died(self, replica_id: ReplicaID) -> None:
        super().on_replica_actor_died(replica_id)
        self._update_registry()

    def _update_registry(self) -> None:
        registry = replica_registry.REGISTRY
        engine_infos = {}
        for replica_id, replica in self.curr_replicas.items():
            metadata = replica.replica_metadata
            # During a rolling update, Ray still lists the replicas that run other code or other weights.
            if metadata.get("compatibility_key") == registry.compatibility_key:
                engine_infos[replica_id.unique_id] = msgspec.convert(metadata["engine_info"], EngineInfo)
        registry.update(engine_infos)
