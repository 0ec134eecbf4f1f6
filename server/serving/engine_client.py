"""The API server's interface to an engine. `supervisor.py` implements it for one engine, and `cluster/` for many."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Literal, Protocol

from ..ipc.engine_messages import EngineInfo, EngineOutput, EngineRequest, EngineStats

OutputCallback = Callable[[EngineOutput], None]
Status = Literal["loading", "ok", "restarting", "failed"]
engine_request_ids = itertools.count(1)


class EngineClient(Protocol):
    status: Status
    status_reason: str  # why the status is not "ok"
    info: EngineInfo  # set once `start` has returned
    stats: EngineStats  # the draft token counts accumulate across restarts
    restart_count: int
    replica_count: int

    async def start(self) -> None:
        """Return once requests can be submitted, or raise StartupError."""

    def submit(self, request: EngineRequest, on_output: OutputCallback) -> None:
        """Run `request`. `on_output` later gets each token once, in order, and one final output unless cancelled.

        All prompt logprobs arrive in one output: the one with the first token, or the final one.
        """

    def cancel(self, request_id: int) -> None:
        """Abort the request. Its callback is not called again."""

    async def close(self) -> None: ...


async def run_to_completion(engine: EngineClient, request: EngineRequest) -> EngineOutput:
    """Run `request` without the admission queue, and return its final output."""
    outputs: asyncio.Queue[EngineOutput] = asyncio.Queue()
    engine.submit(request, outputs.put_nowait)
    try:
        while not (output := await outputs.get()).finish_reason:
            pass
        return output
    finally:
        engine.cancel(request.id)
