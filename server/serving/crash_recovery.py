"""Tracks engine requests so that they survive an engine crash. Does no I/O.

After a crash, each request is resumed from the tokens that were already delivered. Requests that may have caused the
crash are isolated: they run one at a time, so that the next crash can be attributed to exactly one of them.
"""

import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from traceback import format_tb

from msgspec.structs import replace

from ..ipc.engine_messages import (
    CancelRequest,
    CanvasState,
    EngineGenerateRequest,
    EngineOutput,
    EngineRequest,
    TokenLogprob,
)
from .engine_client import OutputCallback

log = logging.getLogger("tokenweir")

MAX_CRASH_COUNT = 2  # a request that reaches this count while it runs alone fails
SIGKILL_CRASH_WEIGHT = 0.5  # an external SIGKILL is weaker evidence against a request than a crash
ISOLATION_TOKEN_COUNT = 8  # tokens, or denoising steps, that an isolated request must produce to leave isolation
CRASH_MESSAGE = "This request crashed the engine twice and was aborted."
CALLBACK_ERROR_MESSAGE = "The server failed to process the model's output."

SendFunction = Callable[[EngineRequest | CancelRequest], None]


@dataclass(eq=False, slots=True)
class TrackedRequest:
    """An unfinished engine request, with the state that is needed to resume it."""

    request: EngineRequest
    on_output: OutputCallback
    output_tokens: list[int] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)  # buffered until prefill completes
    canvas: CanvasState | None = None
    # The request's id in the engine, or 0 while it is not there. Each attempt has a new id, so that the outputs of
    # a cancelled attempt are dropped.
    attempt_id: int = 0
    attempt_start_progress: int = 0
    crash_count: float = 0
    isolation_end_progress: int = 0

    @property
    def progress(self) -> int:
        """The number of denoising steps for a diffusion request, and of output tokens for any other."""
        return self.canvas.step if self.canvas else len(self.output_tokens)

    @property
    def needs_isolation(self) -> bool:
        return self.progress < self.isolation_end_progress


class RequestTracker:
    """Decides which requests the engine runs, and routes the engine's outputs to their callbacks."""

    def __init__(self) -> None:
        self._send: SendFunction | None = None  # set while an engine accepts requests
        self._requests: dict[int, TrackedRequest] = {}  # by request id
        self._attempts: dict[int, TrackedRequest] = {}  # by attempt id
        self._attempt_ids = itertools.count(1)
        self._is_isolating = False

    @property
    def is_connected(self) -> bool:
        return self._send is not None

    @property
    def has_running_requests(self) -> bool:
        return bool(self._attempts)

    def connect_engine(self, send: SendFunction) -> None:
        """Start or resume the tracked requests on an engine that has become ready."""
        self._send = send
        self._dispatch_requests()

    def disconnect_engine(self) -> None:
        self._send = None

    def submit(self, request: EngineRequest, on_output: OutputCallback) -> None:
        tracked = self._requests[request.id] = TrackedRequest(request, on_output)
        if isinstance(request, EngineGenerateRequest):  # it may have started on another replica
            tracked.output_tokens, tracked.canvas = list(request.output_tokens), request.canvas
        if not self._is_isolating:
            self._start_attempt(tracked)

    def cancel(self, request_id: int) -> None:
        if tracked := self._requests.pop(request_id, None):
            self._cancel_attempt(tracked)
            self.update_isolation()

    def retry_attempt(self, attempt_id: int) -> None:
        """Resume the request of a lost attempt from its current progress."""
        if tracked := self._attempts.pop(attempt_id, None):
            tracked.attempt_id = 0
            self._start_attempt(tracked)

    def update_isolation(self) -> None:
        """Move on to the next request once the isolated one has finished or made enough progress."""
        if self._is_isolating:
            self._dispatch_requests()

    def apply_output(self, output: EngineOutput) -> bool:
        """Record `output` and pass it to its request's callback. Return whether the request made progress."""
        if (tracked := self._attempts.get(output.id)) is None:
            return False
        tracked.prompt_logprobs += output.prompt_logprobs
        output.prompt_logprobs = []
        made_progress = bool(output.new_tokens or output.finish_reason or output.canvas)
        if made_progress:
            tracked.canvas = output.canvas
            tracked.output_tokens += output.new_tokens
            output.prompt_logprobs, tracked.prompt_logprobs = tracked.prompt_logprobs, []
        if output.finish_reason:
            del self._attempts[output.id], self._requests[tracked.request.id]
        try:
            tracked.on_output(output)
        except Exception as error:  # a failing callback must not affect other requests
            traceback = "".join(format_tb(error.__traceback__))  # without the message, which may quote the completion
            log.error("An output callback failed with %s:\n%s", type(error).__name__, traceback)
            tracked.on_output(EngineOutput(tracked.request.id, finish_reason="error", error=CALLBACK_ERROR_MESSAGE))
        return made_progress

    def attribute_crash(self, killed_externally: bool) -> None:
        """Count a crash against every running request. Only a request that was running alone can fail for it."""
        running = list(self._attempts.values())
        self._attempts.clear()
        for tracked in running:
            tracked.attempt_id = 0
            # An external kill implicates a request only if it precedes any progress, as the OOM killer's would.
            if killed_externally and tracked.progress > tracked.attempt_start_progress:
                continue
            tracked.crash_count += SIGKILL_CRASH_WEIGHT if killed_externally else 1
            if tracked.crash_count >= MAX_CRASH_COUNT and len(running) == 1:
                del self._requests[tracked.request.id]
                tracked.on_output(EngineOutput(tracked.request.id, finish_reason="error", error=CRASH_MESSAGE))
            elif tracked.crash_count >= 1:
                tracked.isolation_end_progress = tracked.progress + ISOLATION_TOKEN_COUNT

    def fail_requests(self, reason: str) -> None:
        """End every request with the error code `engine_failed`."""
        self._attempts.clear()
        for request_id in list(self._requests):
            if tracked := self._requests.pop(request_id, None):  # one request's callback may cancel others
                output = EngineOutput(request_id, finish_reason="error", error=reason, error_code="engine_failed")
                tracked.on_output(output)

    def _dispatch_requests(self) -> None:
        """Run only the first request that needs isolation or, if none does, all requests."""
        isolated = next((tracked for tracked in self._requests.values() if tracked.needs_isolation), None)
        self._is_isolating = isolated is not None
        for tracked in self._requests.values():
            if isolated and tracked is not isolated:
                self._cancel_attempt(tracked)
        for tracked in [isolated] if isolated else self._requests.values():
            self._start_attempt(tracked)

    def _start_attempt(self, tracked: TrackedRequest) -> None:
        if self._send is None or tracked.attempt_id:
            return
        tracked.attempt_id = next(self._attempt_ids)
        tracked.attempt_start_progress = tracked.progress
        tracked.prompt_logprobs = []
        self._attempts[tracked.attempt_id] = tracked
        request = replace(tracked.request, id=tracked.attempt_id)
        if isinstance(request, EngineGenerateRequest) and tracked.progress:
            request.output_tokens, request.canvas = tracked.output_tokens, tracked.canvas
            request.prompt_logprobs = False  # they were delivered with the first token
        self._send(request)

    def _cancel_attempt(self, tracked: TrackedRequest) -> None:
        if self._attempts.pop(tracked.attempt_id, None) and self._send:
            self._send(CancelRequest(tracked.attempt_id))
        tracked.attempt_id = 0
