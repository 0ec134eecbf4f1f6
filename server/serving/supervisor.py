"""Supervises a local engine process, and falls back to ggml's kernels if it keeps crashing with the custom ones.

The base class, in process_supervisor.py, submits the requests, receives the outputs and restarts the process.
"""

import logging
import time
from collections import deque

from msgspec.structs import replace

from ..backend.environment import get_engine_environment
from ..ipc.channel import ChildProcess
from ..ipc.engine_messages import EngineConfig, EngineInfo, FromEngineMessage
from ..models.snapshot import FileSnapshot
from .process_supervisor import ProcessSupervisor

log = logging.getLogger("tokenweir")

# This many crashes within the window disable the custom kernels.
FALLBACK_CRASH_COUNT = 3
FALLBACK_WINDOW_SECONDS = 600.0


class EngineSupervisor(ProcessSupervisor):
    """An `EngineClient` whose child process is `workers/engine_worker.py`."""

    def __init__(self, config: EngineConfig, timeout: float, files: FileSnapshot) -> None:
        super().__init__(timeout, files)
        self._config = config
        self._engine_chose_ggml_kernels = False
        self._crash_times: deque[float] = deque(maxlen=FALLBACK_CRASH_COUNT)
        self._fallback_note = ""

    async def spawn_process(self) -> ChildProcess[FromEngineMessage]:
        environment = get_engine_environment(self._config.low_memory)
        child = await ChildProcess[FromEngineMessage].spawn("engine_worker", FromEngineMessage, environment)
        child.send(self._config)
        return child

    def handle_message(self, message: object) -> None:
        assert isinstance(message, EngineInfo)
        self.info = replace(message, kernels_note=self._fallback_note or message.kernels_note)
        self._engine_chose_ggml_kernels = message.kernels == "stock"
        # Pin the KV cache's size, so that accepted prompts still fit after a restart.
        self._config.kv_cache_tokens = message.kv_cache_tokens or None

    def handle_crash(self) -> None:
        if self._config.kernels == "stock" or self._engine_chose_ggml_kernels:
            return
        self._crash_times.append(time.monotonic())
        elapsed_seconds = self._crash_times[-1] - self._crash_times[0]
        if len(self._crash_times) == FALLBACK_CRASH_COUNT and elapsed_seconds < FALLBACK_WINDOW_SECONDS:
            self._config.kernels = "stock"
            self._fallback_note = (
                f"fell back to stock after the engine crashed {FALLBACK_CRASH_COUNT} times with the custom kernels"
            )
            log.error("The kernels %s.", self._fallback_note)
