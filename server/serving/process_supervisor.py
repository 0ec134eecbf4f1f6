"""The life cycle of a child process that runs engine requests: spawn, watchdog, and restart with backoff."""

import asyncio
import logging
import signal
import time
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..errors import StartupError
from ..ipc.channel import ChildProcess
from ..ipc.engine_messages import EngineInfo, EngineRequest, EngineStats, StartupFailure, StepOutputs
from ..models.snapshot import FILES_CHANGED, FileSnapshot
from .crash_recovery import RequestTracker
from .engine_client import OutputCallback, Status

log = logging.getLogger("tokenweir")

MIN_BACKOFF_SECONDS = 0.1  # the delay before a restart, which doubles with each consecutive failure
MAX_BACKOFF_SECONDS = 10.0
MAX_CONSECUTIVE_FAILURES = 5  # a crash loop, which sets the status to "failed"
STABLE_UPTIME_SECONDS = (
    30.0  # this much uptime resets the count of consecutive failures, as any request's progress does
)
RELOAD_TIMEOUT_FACTOR = 10  # loading the model after a restart may take this many times the step timeout


class ProcessExit(NamedTuple):
    cause: str  # completes the sentence "The engine ..."
    is_external: bool  # caused by the environment, such as a SIGKILL, and not by a crash or a hang


class ProcessSupervisor(ABC):
    """An `EngineClient` backed by one child process. A subclass supplies the three methods under "Interface".

    The child is killed after `timeout` seconds without progress while requests are running. Once `files` have changed,
    every request fails and the child is not restarted: the owner must replace this object.
    """

    info: EngineInfo
    replica_count = 1

    def __init__(self, timeout: float, files: FileSnapshot) -> None:
        self.status: Status = "loading"
        self.status_reason = "The model is loading."
        self.stats = EngineStats()
        self.restart_count = 0
        self.requests = RequestTracker()
        self._timeout = timeout
        self._files = files
        self._seconds_without_progress = 0.0
        self._consecutive_failures = 0
        self._load_count = 0
        self._is_unavailable = False  # the model cannot be loaded, so requests fail instead of waiting
        self._started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._task: asyncio.Task[None] | None = None

    # Interface

    @abstractmethod
    async def spawn_process(self) -> ChildProcess[Any]:
        """Start the child and send its configuration. It must respond with `EngineInfo` or `StartupFailure`."""

    @abstractmethod
    def handle_message(self, message: object) -> None:
        """Handle any message but `StepOutputs` and `StartupFailure`. An `EngineInfo` must be stored in `info`."""

    @abstractmethod
    def handle_crash(self) -> None:
        """Adjust the next child's configuration after a crash or a hang. Not called for an external kill."""

    # EngineClient

    async def start(self) -> None:
        self._task = asyncio.create_task(self._run_restart_loop())
        await self._started

    def submit(self, request: EngineRequest, on_output: OutputCallback) -> None:
        self.requests.submit(request, on_output)
        if self._is_unavailable:  # deferred, because `on_output` must not run inside `submit`
            asyncio.get_running_loop().call_soon(self._fail_requests_if_unavailable)

    def cancel(self, request_id: int) -> None:
        self.requests.cancel(request_id)

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    # Restarts

    async def _run_restart_loop(self) -> None:
        while True:
            spawn_time, previous_load_count = time.monotonic(), self._load_count
            try:
                process_exit = await self._run_process()
            except OSError as error:  # for example, no file descriptors or memory left to spawn with
                process_exit = ProcessExit(f"could not be started ({error.strerror})", is_external=True)
            except StartupError as error:
                if not self._started.done():
                    return self._started.set_exception(error)
                log.error("%s", error)
                process_exit = ProcessExit("could not load the model again", is_external=True)
            if self._files.has_changed():
                if not self._started.done():
                    self._started.set_exception(StartupError(FILES_CHANGED))
                return self._mark_unavailable(FILES_CHANGED)

            was_stable = time.monotonic() - spawn_time > STABLE_UPTIME_SECONDS and self.status == "ok"
            self._consecutive_failures = 1 if was_stable else self._consecutive_failures + 1
            if self._consecutive_failures >= MAX_CONSECUTIVE_FAILURES:
                reason = f"The engine has failed {self._consecutive_failures} times in a row: it {process_exit.cause}."
                self.status, self.status_reason = "failed", reason
                if not self._started.done():
                    return self._started.set_exception(StartupError(reason))
                if self._load_count == previous_load_count:  # it ran no request, so isolating requests cannot help
                    self._mark_unavailable(reason)
            elif self._started.done():
                self.status, self.status_reason = "restarting", f"The engine {process_exit.cause}, and is restarting."
            await self._prepare_restart(process_exit)

    async def _prepare_restart(self, process_exit: ProcessExit) -> None:
        exponent = min(self._consecutive_failures - 1, 10)
        backoff_seconds = min(MIN_BACKOFF_SECONDS * 2**exponent, MAX_BACKOFF_SECONDS)
        log.error("The engine %s. Restarting it in %.1f s.", process_exit.cause, backoff_seconds)
        self.restart_count += 1
        self.stats = replace(self.stats, kv_used=0, kv_cached=0)
        self.requests.attribute_crash(killed_externally=process_exit.is_external)
        if not process_exit.is_external:
            self.handle_crash()
        await asyncio.sleep(backoff_seconds)

    def _mark_unavailable(self, reason: str) -> None:
        self.status, self.status_reason, self._is_unavailable = "failed", reason, True
        self.requests.fail_requests(reason)

    def _fail_requests_if_unavailable(self) -> None:
        if self._is_unavailable:  # the engine may have recovered since this call was scheduled
            self.requests.fail_requests(self.status_reason)

    # One child process

    async def _run_process(self) -> ProcessExit:
        """Spawn one child and handle its messages until it exits."""
        child = await self.spawn_process()
        self._seconds_without_progress = 0
        watchdog = asyncio.create_task(self._run_watchdog(child))
        try:
            await self._receive_messages(child)
        except EOFError:
            self.requests.disconnect_engine()
            # The socket closes just before the process exits, and the kill below must not hide its exit status.
            await asyncio.wait([asyncio.ensure_future(child.process.wait())], timeout=1)
        finally:
            self.requests.disconnect_engine()
            timed_out = watchdog.done()
            watchdog.cancel()
            exit_status = await child.kill()
        if timed_out:
            return ProcessExit("stopped making progress", is_external=False)
        if exit_status >= 0:
            return ProcessExit(f"exited with status {exit_status}", is_external=False)
        signal_number = -exit_status
        cause = f"was terminated by signal {signal_number} ({signal.strsignal(signal_number)})"
        return ProcessExit(cause, is_external=signal_number == signal.SIGKILL)

    async def _receive_messages(self, child: ChildProcess[Any]) -> None:
        previous_stats = self.stats  # each child counts draft tokens from 0
        while True:
            message = await child.receive()
            if self._files.have_weights_changed():  # the message may have been computed from other weights
                raise StartupError(FILES_CHANGED)
            if isinstance(message, StepOutputs):
                self._apply_step(message, previous_stats)
            elif isinstance(message, StartupFailure):
                raise StartupError(message.reason)
            else:
                self._seconds_without_progress = 0
                self.handle_message(message)
                if isinstance(message, EngineInfo):
                    self._mark_ready(child)
            self.requests.update_isolation()

    def _apply_step(self, step: StepOutputs, previous_stats: EngineStats) -> None:
        self.stats = step.stats
        self.stats.draft_token_count += previous_stats.draft_token_count
        self.stats.accepted_draft_count += previous_stats.accepted_draft_count
        for output in step.outputs:
            self._seconds_without_progress = 0
            if self.requests.apply_output(output):
                self._consecutive_failures = 0

    def _mark_ready(self, child: ChildProcess[Any]) -> None:
        self.status, self.status_reason, self._is_unavailable = "ok", "", False
        self._load_count += 1
        if self._started.done():
            log.info("The engine restarted with %s kernels.", self.info.kernels)
        else:
            self._started.set_result(None)
        self.requests.connect_engine(child.send)

    async def _run_watchdog(self, child: ChildProcess[Any]) -> None:
        """Kill a child that makes no progress. Counts ticks, not elapsed time, so a system suspend is not a hang."""
        tick_seconds = min(1.0, self._timeout / 4)
        while self._seconds_without_progress < self._timeout:
            await asyncio.sleep(tick_seconds)
            if self.requests.has_running_requests:
                self._seconds_without_progress += tick_seconds
            elif not self.requests.is_connected and self._started.done():
                self._seconds_without_progress += tick_seconds / RELOAD_TIMEOUT_FACTOR
        await child.kill()
