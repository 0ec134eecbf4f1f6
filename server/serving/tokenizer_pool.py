"""The API server's pool of tokenizer workers: a fair queue of requests, and one supervising task for each worker."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import TypeVar

from ..errors import (
    InternalError,
    InvalidRequestError,
    RequestError,
    RequestTimeoutError,
    StartupError,
    UnavailableError,
)
from ..ipc import tokenizer_messages as m
from ..ipc.channel import ChildProcess
from ..ipc.engine_messages import DecodedMedia
from ..models.snapshot import FILES_CHANGED, FileSnapshot
from ..settings import DEFAULT_TOKENIZER_TIMEOUT, DEFAULT_TOKENIZER_WORKERS

MAX_START_ATTEMPTS = 4
START_TIMEOUT_SECONDS = 60.0
RESPAWN_INTERVAL_SECONDS = 1.0  # between rounds of MAX_START_ATTEMPTS, while no worker can start
SLOW_REQUEST_SECONDS = 0.1  # once every worker's request has run this long, a queued request starts an extra worker
EXTRA_WORKER_TTL_SECONDS = 30.0  # an extra worker exits this long after the last slow request
MAX_QUEUED_REQUESTS = 8192

ResponseType = TypeVar("ResponseType", bound=m.TokenizerResponse)
WorkerProcess = ChildProcess[m.TokenizerResponse]

_BUSY_RESPONSE = m.TokenizerErrorResponse(
    UnavailableError.__name__, f"{MAX_QUEUED_REQUESTS} texts are already waiting to be tokenized.", code="server_busy"
)
_CLOSED_RESPONSE = m.TokenizerErrorResponse(
    UnavailableError.__name__, "The server is shutting down.", code="shutting_down"
)
_CRASHED_RESPONSE = m.TokenizerErrorResponse(
    InternalError.__name__, "The tokenizer crashed or ran out of memory on this text.", code="tokenizer_crashed"
)


@dataclass(order=True)
class _QueuedRequest:
    round_number: int  # the round-robin round in which it runs
    arrival_index: int = field(default_factory=itertools.count().__next__, init=False)  # unique, so it breaks all ties
    request: m.TokenizerRequest
    response: asyncio.Future[m.TokenizerResponse]
    was_retried: bool = False

    def set_response(self, response: m.TokenizerResponse) -> None:
        if not self.response.done():
            self.response.set_result(response)


class TokenizerPool:
    """Runs one worker, and up to `workers` while slow requests block others. Request methods raise RequestError.

    Requests are served round-robin over (client, request type) pairs, so bulk requests do not delay chat prompts.
    """

    info: m.TokenizerInfo  # set by `start`

    def __init__(
        self,
        config: m.TokenizerConfig,
        workers: int = DEFAULT_TOKENIZER_WORKERS,
        timeout: float = DEFAULT_TOKENIZER_TIMEOUT,
        files: FileSnapshot | None = None,
    ) -> None:
        self.unavailable_reason = ""  # set while there is no worker and none can start
        self.restart_count = 0  # workers lost to a crash or a timeout
        self._config, self._max_workers, self._timeout = config, workers, timeout
        self._files = files or FileSnapshot(config.model, config.embedding_model)
        self._queue: asyncio.Queue[_QueuedRequest] = asyncio.PriorityQueue(MAX_QUEUED_REQUESTS)
        self._pending_counts: Counter[tuple[str, type]] = Counter()  # by client and request type
        self._current_round = 0
        self._worker_tasks: set[asyncio.Task[None]] = set()
        self._slow_workers: set[WorkerProcess] = set()
        self._last_slow_time = 0.0
        self._is_closed = False

    async def start(self) -> m.TokenizerInfo:
        try:
            self.info = await self._submit(m.TokenizerInfoRequest(), m.TokenizerInfo)
        except RequestError as error:
            raise StartupError(error.message) from None
        return self.info

    async def build_prompt(
        self, request: m.ChatPromptRequest | m.RawPromptRequest, client: str = ""
    ) -> m.TokenizedPrompt:
        return await self._submit(request, m.TokenizedPrompt, client)

    async def decode_media(self, request: m.DecodeMediaRequest, client: str = "") -> DecodedMedia:
        return await self._submit(request, DecodedMedia, client)

    async def tokenize_embedding_inputs(self, request: m.EmbeddingInputsRequest, client: str = "") -> m.TokenizedInputs:
        return await self._submit(request, m.TokenizedInputs, client)

    async def request_json(
        self, request: m.TokenizeTextRequest | m.DetokenizeIdsRequest | m.RenderChatRequest, client: str = ""
    ) -> bytes:
        return (await self._submit(request, m.JsonBody, client)).body

    async def transform_records(self, request: m.TransformBatchRequest, client: str = "") -> m.TransformResult:
        return await self._submit(request, m.TransformResult, client)

    async def close(self) -> None:
        self._is_closed = True
        for task in self._worker_tasks:
            task.cancel()
        await asyncio.gather(*self._worker_tasks, return_exceptions=True)
        self._reject_queued_requests(_CLOSED_RESPONSE)

    async def _submit(
        self, request: m.TokenizerRequest, response_type: type[ResponseType], client: str = ""
    ) -> ResponseType:
        response: m.TokenizerResponse = _CLOSED_RESPONSE if self._is_closed else _BUSY_RESPONSE
        if not self._is_closed and not self._queue.full():
            fairness_key = client, type(request)
            self._pending_counts[fairness_key] += 1
            round_number = self._current_round + self._pending_counts[fairness_key]
            queued = _QueuedRequest(round_number, request, asyncio.get_running_loop().create_future())
            self._queue.put_nowait(queued)
            self._add_worker_if_needed()
            try:
                response = await queued.response
            finally:
                queued.request = m.TokenizerInfoRequest()  # a cancelled entry stays in the queue, so free its text
                self._pending_counts[fairness_key] -= 1
                if not self._pending_counts[fairness_key]:
                    del self._pending_counts[fairness_key]
        if self._files.has_changed():  # the worker may have loaded a different tokenizer from the one in `info`
            raise UnavailableError(FILES_CHANGED, code="engine_failed")
        if isinstance(response, m.TokenizerErrorResponse):
            raise response.to_error()
        assert isinstance(response, response_type)
        return response

    def _add_worker_if_needed(self) -> None:
        worker_count = len(self._worker_tasks)
        all_workers_slow = len(self._slow_workers) == worker_count
        needs_worker = not self._queue.empty() or self.unavailable_reason
        if needs_worker and all_workers_slow and worker_count < self._max_workers and not self._is_closed:
            task = asyncio.create_task(self._supervise_worker(is_extra=worker_count > 0))
            self._worker_tasks.add(task)
            task.add_done_callback(self._handle_worker_exit)

    def _handle_worker_exit(self, task: asyncio.Task[None]) -> None:
        self._worker_tasks.discard(task)
        self._add_worker_if_needed()

    def _reject_queued_requests(self, rejection: m.TokenizerErrorResponse) -> None:
        while not self._queue.empty():
            self._queue.get_nowait().set_response(rejection)

    async def _supervise_worker(self, is_extra: bool) -> None:
        """Run queued requests on one worker process, and respawn it after a crash or a timeout."""
        worker, queued = None, None
        try:
            if self.unavailable_reason:
                await asyncio.sleep(RESPAWN_INTERVAL_SECONDS)
            worker = await self._spawn_worker()
            self.unavailable_reason = ""
            while queued := queued or await self._get_next_request(is_extra):
                self._current_round = max(self._current_round, queued.round_number)
                if not queued.response.done() and not await self._run_request(worker, queued):
                    self.restart_count += await worker.kill() != 0
                    worker = await self._spawn_worker()
                if queued.response.done():  # otherwise it is retried on the new worker
                    queued = None
        except StartupError as error:
            rejection = m.TokenizerErrorResponse(UnavailableError.__name__, str(error), code="tokenizer_unavailable")
            if len(self._worker_tasks) == 1:
                self.unavailable_reason = rejection.message
            if queued:
                queued.set_response(rejection)
            if len(self._worker_tasks) - len(self._slow_workers) == 1:  # every other worker is on a slow request
                self._reject_queued_requests(rejection)
        finally:
            if queued:
                queued.set_response(_CLOSED_RESPONSE)
            if worker:
                await worker.kill()

    async def _get_next_request(self, is_extra: bool) -> _QueuedRequest | None:
        """Wait for a queued request. Return None when an extra worker is no longer needed."""
        if not is_extra:
            return await self._queue.get()
        while (remaining_seconds := self._last_slow_time + EXTRA_WORKER_TTL_SECONDS - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(remaining_seconds):
                    return await self._queue.get()
        return None if self._queue.empty() or not self._slow_workers else self._queue.get_nowait()

    async def _run_request(self, worker: WorkerProcess, queued: _QueuedRequest) -> bool:
        """Run one request on `worker`, and return whether the worker is still usable."""
        try:
            worker.send(queued.request)
        except (OverflowError, RecursionError, UnicodeEncodeError) as error:
            message = f"The request contains a value that cannot be serialized: {error}."
            queued.set_response(m.TokenizerErrorResponse(InvalidRequestError.__name__, message))
            return True
        slow_timer = asyncio.get_running_loop().call_later(SLOW_REQUEST_SECONDS, self._mark_slow, worker, queued)
        try:
            async with asyncio.timeout(self._timeout):
                queued.set_response(await worker.receive())
            return True
        except TimeoutError:
            message = f"Templating and tokenizing took longer than the limit of {self._timeout:g} seconds."
            response = m.TokenizerErrorResponse(RequestTimeoutError.__name__, message, code="tokenizer_timeout")
            queued.set_response(response)
        except EOFError:
            if queued.was_retried:  # retry once: the first worker may have exited before it received the request
                queued.set_response(_CRASHED_RESPONSE)
            queued.was_retried = True
        finally:
            slow_timer.cancel()
            self._slow_workers.discard(worker)
        return False

    def _mark_slow(self, worker: WorkerProcess, queued: _QueuedRequest) -> None:
        def kill_if_cancelled(response: asyncio.Future[m.TokenizerResponse]) -> None:
            if response.cancelled() and worker in self._slow_workers and worker.process.returncode is None:
                worker.process.kill()

        queued.response.add_done_callback(kill_if_cancelled)
        self._slow_workers.add(worker)
        self._last_slow_time = time.monotonic()
        self._add_worker_if_needed()

    async def _spawn_worker(self) -> WorkerProcess:
        for _ in range(MAX_START_ATTEMPTS):
            response = None
            try:
                worker = await WorkerProcess.spawn("tokenizer_worker", m.TokenizerResponse)
            except OSError as error:
                reason = str(error.strerror)
                continue
            try:
                worker.send(self._config)
                async with asyncio.timeout(START_TIMEOUT_SECONDS):
                    response = await worker.receive()
                if not isinstance(response, m.TokenizerErrorResponse):
                    return worker
                reason = response.message
            except TimeoutError:
                reason = f"loading took more than {START_TIMEOUT_SECONDS:g} seconds"
            except EOFError:
                reason = f"it exited with status {await worker.process.wait()}"
            finally:
                if not isinstance(response, m.TokenizerReady):
                    await worker.kill()
        raise StartupError(f"The tokenizer worker failed to start {MAX_START_ATTEMPTS} times: {reason}")
