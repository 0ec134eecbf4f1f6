"""The engine process and its loop: receive requests, step each runner that has any, and send the outputs."""

import errno
import gc
import select
import time

from ..backend.numba_jit import JIT_CACHE_DIRECTORY
from ..engine.startup import Runners, start_runners
from ..engine.thread_count import ThreadCountController
from ..errors import StartupError
from ..ipc.channel import ParentChannel, trim_heap
from ..ipc.engine_messages import (
    CancelRequest,
    EngineConfig,
    EngineEmbedRequest,
    EngineGenerateRequest,
    EngineLayoutRequest,
    EngineOutput,
    EngineRequest,
    EngineStats,
    StartupFailure,
    StepOutputs,
    ToEngineMessage,
)

# Each message wakes the API server and its clients, which take a core from the model. So steps that are faster than
# a display's refresh rate share a message, but a request's first and last tokens are sent at once.
SEND_INTERVAL_SECONDS = 0.025


class EngineLoop:
    def __init__(self, channel: ParentChannel[ToEngineMessage], runners: Runners) -> None:
        self._channel, self._runners = channel, runners
        all_runners = runners.generation_runner, runners.pooling_runner, runners.layout_runner
        self._loaded_runners = [runner for runner in all_runners if runner]
        self._thread_controller = ThreadCountController(runners.info.thread_count)
        self._last_send_time = 0.0
        # select() fails above descriptor 1023, which a restarted engine can inherit from a busy API server.
        self._poller = select.poll()
        self._poller.register(channel.socket, select.POLLIN)

    def run(self) -> None:
        while True:
            rejections = self._receive_messages()
            self._step_runners()
            self._send_outputs(rejections)
            if self._runners.media_encoder:
                self._runners.media_encoder.run_time_slice()

    def _has_requests(self) -> bool:
        return any(runner.has_requests for runner in self._loaded_runners)

    def _receive_messages(self) -> list[EngineOutput]:
        """Handle all pending messages, waiting for one if idle. Returns the outputs of rejected requests."""
        rejections = []
        timeout = 0 if self._has_requests() else None
        while self._poller.poll(timeout):
            timeout = 0
            match message := self._channel.receive():
                case CancelRequest():
                    for runner in self._loaded_runners:
                        runner.cancel(message.id)
                case EngineGenerateRequest() | EngineEmbedRequest() | EngineLayoutRequest():
                    try:
                        self._submit_request(message)
                    except ValueError as error:
                        rejections.append(EngineOutput(message.id, finish_reason="error", error=str(error)))
        return rejections

    def _submit_request(self, request: EngineRequest) -> None:
        runners = self._runners
        if isinstance(request, EngineGenerateRequest) and runners.generation_runner:
            runners.generation_runner.submit(request)
        elif isinstance(request, EngineEmbedRequest) and runners.pooling_runner:
            runners.pooling_runner.submit(request)
        elif isinstance(request, EngineLayoutRequest) and runners.layout_runner:
            runners.layout_runner.submit(request)
        else:
            raise ValueError("No model for this kind of request is loaded.")

    def _step_runners(self) -> None:
        start_time = time.monotonic()
        for runner in self._loaded_runners:
            if runner.has_requests:
                runner.step()
        if self._thread_controller.record_compute_time(time.monotonic() - start_time):
            for context in self._runners.contexts:
                context.set_thread_count(self._thread_controller.thread_count)

    def _send_outputs(self, rejections: list[EngineOutput]) -> None:
        """Send `rejections` and the runners' outputs, unless they can wait for the next step's."""
        now = time.monotonic()
        is_urgent = not self._has_requests() or any(runner.has_urgent_outputs for runner in self._loaded_runners)
        if rejections or is_urgent or now - self._last_send_time > SEND_INTERVAL_SECONDS:
            outputs = rejections + [output for runner in self._loaded_runners for output in runner.take_outputs()]
            generation_runner = self._runners.generation_runner
            self._channel.send(StepOutputs(outputs, generation_runner.stats if generation_runner else EngineStats()))
            self._last_send_time = now


def main() -> None:
    channel: ParentChannel[ToEngineMessage] = ParentChannel(ToEngineMessage)
    config = channel.receive()
    assert isinstance(config, EngineConfig)
    try:
        runners = start_runners(config)
    except StartupError as error:
        channel.send(StartupFailure(str(error)))
        return
    except OSError as error:
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        hint = f". Free disk space for {JIT_CACHE_DIRECTORY}, or set TOKENWEIR_CACHE" if is_disk_full else ""
        channel.send(StartupFailure(f"The engine cannot start: {error}{hint}."))
        return
    gc.freeze()  # a full collection of the imported modules' objects would stall every stream
    trim_heap()
    channel.send(runners.info)
    EngineLoop(channel, runners).run()


if __name__ == "__main__":
    main()
