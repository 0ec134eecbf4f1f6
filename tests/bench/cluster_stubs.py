"""The real server with one component stubbed, for `cluster.py`. The variable STUB selects `engine` or `routing`.

Run as a module, this is the API server, which spawns the same module in place of its driver or engine worker.
"""

import asyncio
import itertools
import os
import select
import sys
import time

from server.ipc.channel import ParentChannel
from server.ipc.engine_messages import (
    CancelRequest,
    EngineInfo,
    EngineOutput,
    EngineStats,
    StepOutputs,
    ToEngineMessage,
)

MODULE = "tests.bench.cluster_stubs"
STEP_SECONDS = 0.025  # the output interval of a real engine


def run_engine():
    """Send each request's first token immediately, and then one per step, with no computation."""
    api_server, remaining_tokens, next_step_time = ParentChannel(ToEngineMessage), {}, 0.0
    api_server.receive()
    api_server.send(EngineInfo(8192, 1 << 21, "scripted", "", 1, 0, 0, 0))

    def generate_token(request_id):
        remaining_tokens[request_id] -= 1
        if not remaining_tokens[request_id]:
            del remaining_tokens[request_id]
        return EngineOutput(
            request_id,
            [1000 + remaining_tokens.get(request_id, 0) % 500],
            finish_reason=None if request_id in remaining_tokens else "length",
        )

    while True:
        if select.select(
            [api_server.socket], [], [], max(next_step_time - time.monotonic(), 0) if remaining_tokens else None
        )[0]:
            if isinstance(message := api_server.receive(), CancelRequest):
                remaining_tokens.pop(message.id, None)
            else:
                remaining_tokens[message.id] = message.max_tokens
                api_server.send(StepOutputs([generate_token(message.id)], EngineStats()))
        if remaining_tokens and (now := time.monotonic()) >= next_step_time:
            next_step_time = max(next_step_time + STEP_SECONDS, now)
            api_server.send(
                StepOutputs([generate_token(request_id) for request_id in list(remaining_tokens)], EngineStats())
            )


def install_worker_stubs():
    spawn, roles = asyncio.create_subprocess_exec, {"server.workers.driver_worker": "driver"}
    if os.environ["STUB"] == "engine":
        roles["server.workers.engine_worker"] = "engine"

    def spawn_stub(*command, **options):
        role = [roles[argument] for argument in command if argument in roles]
        return spawn(*(MODULE if argument in roles else argument for argument in command), *role, **options)

    asyncio.create_subprocess_exec = spawn_stub


def run_driver():
    from server.workers import driver_worker

    driver_worker.configure_ray(None)
    from server.cluster import deployment, replica_registry

    class Replica(deployment.Replica):
        async def __init__(self, *arguments):
            __import__(MODULE, fromlist=["_"]).install_worker_stubs()
            await super().__init__(*arguments)

    def rank_round_robin(hashes, cached_prefixes, request_counts, concurrency_limit):
        return [sorted(cached_prefixes)[next(counter) % len(cached_prefixes)]]

    counter = itertools.count()
    if os.environ["STUB"] == "routing":
        replica_registry.rank_replicas = rank_round_robin
    else:
        deployment.Replica = Replica
    driver_worker.main()


def run_api_server():
    from server.cli import main

    install_worker_stubs()
    main()


if __name__ == "__main__":
    {"engine": run_engine, "driver": run_driver}.get(sys.argv[-1], run_api_server)()
