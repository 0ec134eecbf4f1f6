"""One accepted request in the API server, from admission to its log line."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from time import monotonic

from msgspec.structs import replace

from ..errors import InternalError, InvalidRequestError, RequestError, RequestTimeoutError, UnavailableError
from ..ipc.engine_messages import CanvasState, EngineEmbedRequest, EngineGenerateRequest, EngineOutput
from .admission import QueuedTask
from .engine_client import OutputCallback, engine_request_ids
from .events import Timings, Usage
from .media_loader import MediaLoader
from .params import RequestOrigin
from .served_model import ServedModel

log = logging.getLogger("tokenweir")

SHORT_PROMPT_TOKENS, SHORT_OUTPUT_TOKENS = 512, 32  # a single sequence within both may preempt any other request
MIN_PROGRESS_TOKENS = 8  # what a resumed engine request may compute before it can be preempted again
STALL_TIMEOUT = 600.0  # without --request-timeout: a request ends after this many seconds with no engine output at all
QueuedRequest = EngineGenerateRequest | EngineEmbedRequest


@dataclass(eq=False, slots=True)
class EngineRequestProgress:
    """What is needed to resume an engine request after a preemption."""

    request: QueuedRequest
    on_output: OutputCallback
    task: QueuedTask = field(init=False)
    first_start_time: float = 0.0
    cached_token_count: int | None = None  # from its first output; after a preemption the engine counts its own prefill
    output_tokens: list[int] = field(default_factory=list)
    canvas: CanvasState | None = None
    max_progress: int = 0  # prefilled tokens, output tokens and denoising steps, summed
    progress_at_start: int = 0


class RequestContext:
    """Holds the request's queue entry, engine requests, media, usage and timestamps. `close` releases them all."""

    def __init__(self, model: ServedModel, origin: RequestOrigin, sequence_count: int) -> None:
        self.model, self.origin = model, origin
        self.queue_entry = model.queue.admit(origin.client_id, sequence_count)
        self.media = MediaLoader(model, origin.client_id, sequence_count)
        self.changed = asyncio.Event()  # set when the handler has something to do
        self.error: RequestError | None = None
        self.outcome = "stop"
        self.usage = Usage()
        self.denoising_steps: int | None = None
        self.admission_time = monotonic()
        self.enqueue_time = self.start_time = self.first_token_time = self.last_token_time = 0.0  # 0 until it happens
        self.on_timeout: Callable[[], bool] | None = None  # returns whether it has made a partial response
        self._engine_queue_seconds: float | None = None
        self._group_id = next(engine_request_ids)
        self._unfinished: dict[int, EngineRequestProgress] = {}  # by engine request id

    @property
    def is_finished(self) -> bool:
        return not self.queue_entry.unfinished_count

    def enqueue(self, requests: Sequence[tuple[QueuedRequest, OutputCallback]], at_head: bool = False) -> None:
        """Queue engine requests. An engine error goes to no callback: it fails the whole request."""
        if not self.enqueue_time:
            self.enqueue_time = monotonic()
            self.queue_entry.is_short = self.queue_entry.unfinished_count == 1 and is_short(requests[0][0])
        tasks = []
        for request, on_output in requests:
            request.group_id = self._group_id
            if isinstance(request, EngineGenerateRequest):
                request.is_short = self.queue_entry.is_short
            progress = self._unfinished[request.id] = EngineRequestProgress(request, on_output)
            progress.task = QueuedTask(partial(self._submit, request.id), partial(self.model.engine.cancel, request.id))
            tasks.append(progress.task)
        self.model.queue.enqueue(self.queue_entry, tasks, at_head)

    def finish_engine_request(self, request_id: int) -> None:
        """Let the next task start, and cancel this one in the engine if it is still running there."""
        self.model.queue.finish_task(self.queue_entry, self._unfinished.pop(request_id).task)
        if self.is_finished:
            self.changed.set()

    def restart_engine_request(self, request_id: int, output_tokens: list[int]) -> None:
        """Continue a running engine request from `output_tokens`, in place of those that it has generated."""
        self.model.engine.cancel(request_id)
        self._unfinished[request_id].output_tokens = output_tokens
        self._submit(request_id)

    def get_output_tokens(self, request_id: int) -> list[int]:
        return self._unfinished[request_id].output_tokens

    def set_suspended(self, suspended: bool) -> None:
        self.model.queue.set_suspended(self.queue_entry, suspended)

    def cancel_engine_requests(self) -> None:
        self.model.queue.remove(self.queue_entry)
        self._unfinished.clear()
        self.changed.set()

    def close_with_error(self, error: RequestError) -> None:
        self.error = error
        self.close()

    def close(self) -> None:
        self.cancel_engine_requests()
        self.on_timeout = None  # it refers back to this object, and a cycle would keep the output alive
        self.media.release()
        self.model.server.output_budget.release(self.set_suspended)

    async def wait_until_finished(self) -> None:
        while not self.is_finished:
            await self.changed.wait()
            self.changed.clear()
        if self.error:
            raise self.error

    def record_tokens(self, token_count: int, previous_token_time: float) -> float:
        """Count new tokens of one choice, and return the current time. `previous_token_time` is 0 for its first."""
        metrics, now = self.model.server.metrics, monotonic()
        if previous_token_time:
            metrics.time_between_tokens.observe((now - previous_token_time) / token_count)
        else:
            metrics.time_to_first_token.observe(now - self.admission_time)
            self.first_token_time = self.first_token_time or now
        self.last_token_time = now
        self.usage.completion_tokens += token_count
        metrics.generated_tokens += token_count
        return now

    def compute_timings(self) -> Timings:
        if self.denoising_steps is None:
            token_count, decode_seconds = self.usage.completion_tokens - 1, self.last_token_time - self.first_token_time
        else:  # a diffusion model's tokens may all come at once, so its whole run is timed
            token_count, decode_seconds = self.usage.completion_tokens, max(self.last_token_time - self.start_time, 0)
        queue_seconds = max(self.start_time - self.enqueue_time, 0) + (self._engine_queue_seconds or 0)
        return Timings(
            queue_ms=round(queue_seconds * 1000, 1),
            first_token_ms=round(max(self.first_token_time - self.admission_time, 0) * 1000, 1),
            tokens_per_second=round(token_count / decode_seconds, 1) if decode_seconds else 0.0,
            denoising_steps=self.denoising_steps,
        )

    def log_outcome(self) -> None:
        """The line holds no text that the client chose, so a request can neither leak into the log nor forge a line."""
        origin, usage, timings = self.origin, self.usage, self.compute_timings()
        self.model.server.metrics.requests.labels(origin.route, self.outcome).inc()
        log.info(
            f"id={origin.request_id} route={origin.route} client={origin.client_id} outcome={self.outcome} "
            f"prompt={usage.prompt_tokens} cached={usage.cached_tokens} completion={usage.completion_tokens} "
            f"queue_ms={timings.queue_ms} first_token_ms={timings.first_token_ms} "
            f"total_ms={(monotonic() - self.admission_time) * 1000:.1f}"
        )

    def _submit(self, request_id: int) -> None:
        """Start an engine request, or resume it after a preemption."""
        progress, now = self._unfinished[request_id], monotonic()
        progress.first_start_time = progress.first_start_time or now
        progress.progress_at_start = progress.max_progress
        if not self.start_time:
            self.start_time = now
            self.changed.set()
        request = progress.request
        if isinstance(request, EngineGenerateRequest) and (progress.output_tokens or progress.canvas):
            output_tokens = list(progress.output_tokens)
            request = replace(request, output_tokens=output_tokens, canvas=progress.canvas, prompt_logprobs=False)
        self.model.engine.submit(request, partial(self._handle_output, progress))

    def _handle_output(self, progress: EngineRequestProgress, output: EngineOutput) -> None:
        self.model.output_count += 1
        if output.finish_reason == "error":
            self.close_with_error(convert_engine_error(output))
            return
        if progress.cached_token_count is None and (output.prefilled_token_count or output.finish_reason):
            progress.cached_token_count = output.cached_token_count
            queue_seconds = progress.first_start_time - self.enqueue_time + output.queue_seconds
            self.model.server.metrics.queue_wait.observe(queue_seconds)
            if self._engine_queue_seconds is None:
                self._engine_queue_seconds = output.queue_seconds
        output.cached_token_count = progress.cached_token_count or 0
        progress.output_tokens += output.new_tokens
        progress.canvas = output.canvas
        # A prompt that is scored starts over when it is preempted, so its prefill is no progress.
        request = progress.request
        if isinstance(request, EngineGenerateRequest) and (progress.output_tokens or not request.prompt_logprobs):
            step_count = output.canvas.step if output.canvas else 0
            reached = output.prefilled_token_count + len(progress.output_tokens) + step_count
            progress.max_progress = max(progress.max_progress, reached)
        progress.on_output(output)
        task = progress.task
        if not task.preemptible and progress.max_progress >= progress.progress_at_start + MIN_PROGRESS_TOKENS:
            task.preemptible = task in self.queue_entry.running
            self.model.queue.schedule()


def is_short(request: QueuedRequest) -> bool:
    is_long_output = isinstance(request, EngineGenerateRequest) and request.max_tokens > SHORT_OUTPUT_TOKENS
    return len(request.prompt_tokens) <= SHORT_PROMPT_TOKENS and not is_long_output


def convert_engine_error(output: EngineOutput) -> RequestError:
    if output.error_param:
        return InvalidRequestError(output.error, output.error_param, "invalid_value")
    if output.error_code:
        return UnavailableError(output.error, code=output.error_code)
    return InternalError(output.error, code="engine_error")


@asynccontextmanager
async def accept_request(
    model: ServedModel, origin: RequestOrigin, sequence_count: int = 1
) -> AsyncIterator[RequestContext]:
    """Admit a request to the queue and enforce --request-timeout. However the block ends, nothing of it is left."""
    try:
        context = RequestContext(model, origin, sequence_count)
    except RequestError:  # the queue has filled since ModelRegistry.check_admission
        model.server.metrics.rejected_requests += 1
        raise
    total_timeout = model.server.settings.request_timeout
    timeout, timeout_seconds, loop = asyncio.timeout(None), total_timeout or STALL_TIMEOUT, asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def handle_timeout(previous_output_count: int) -> None:
        nonlocal timer
        if not total_timeout and model.output_count > previous_output_count:
            timer = loop.call_later(timeout_seconds, handle_timeout, model.output_count)
        elif context.on_timeout and context.on_timeout():
            context.outcome = "timeout"
        else:
            timeout.reschedule(0)

    timer = loop.call_later(timeout_seconds, handle_timeout, model.output_count)
    try:
        async with timeout:
            yield context
    except TimeoutError:
        context.outcome = "timeout"
        stage = "finished" if context.start_time else "started"
        message = f"The request had not {stage} within the server's limit of {timeout_seconds:g} seconds."
        raise RequestTimeoutError(message, code="request_timeout") from None
    except asyncio.CancelledError:
        context.outcome = "cancelled"
        raise
    except Exception as error:
        context.outcome = "invalid" if isinstance(error, InvalidRequestError) else "error"
        raise
    finally:
        timer.cancel()
        context.close()
        context.log_outcome()
