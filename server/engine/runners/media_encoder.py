"""Runs the vision or audio encoder in time slices between engine steps, and computes the token layout of media."""

import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

from greenlet import greenlet  # type: ignore[import-untyped]

from ...backend.mtmd import MediaChunk, MediaParts, Projector
from ...ipc.engine_messages import EngineLayoutRequest, EngineOutput, PromptMedia
from ..sampler import FloatArray
from .base import BaseRunner

TIME_SLICE_SECONDS = 0.08  # of encoding between two steps
PREPROCESS_POLL_SECONDS = 0.002  # so that an engine that only waits for preprocessing does not spin


class MediaEncoder:
    """Encodes one media chunk at a time. A thread preprocesses the item that it belongs to.

    A chunk is one native call that can take a minute, so it runs in a coroutine that yields between graph nodes.
    The coroutine shares the engine's thread, so the encoder and the model never compute at once, and use one OpenMP
    team. A thread would start a second team, and libgomp stops spinning at barriers once threads outnumber cores.
    """

    def __init__(self, projector: Projector) -> None:
        self.modalities = projector.modalities
        self._projector = projector
        self._executor = ThreadPoolExecutor(1)
        self._digest = b""  # of the current item
        self._parts: Future[MediaParts] | None = None
        self._chunk: MediaChunk | None = None
        self._embeddings: FloatArray | None = None
        self._coroutine: greenlet | None = None  # true while it has started and not ended
        self._slice_end_time = 0.0  # the deadline during a slice, and afterwards the time at which it ended

    @property
    def is_encoding(self) -> bool:
        """Whether a chunk is partly encoded."""
        return bool(self._coroutine)

    def release(self) -> None:
        """Stop encoding, and free the current item."""
        self._set_chunk(None)
        if self._parts:
            self._parts.cancel()
        self._digest, self._parts = b"", None

    def request_chunk(self, item: PromptMedia, chunk_index: int) -> tuple[MediaChunk, FloatArray] | None:
        """Return chunk `chunk_index` of `item` and its embeddings, or None until `run_time_slice` has computed them.

        Raises ValueError if the item's chunks do not match `item.spans`.
        """
        media = item.media
        if self._parts is None or media.digest != self._digest:
            self.release()
            self._digest, self._parts = media.digest, self._executor.submit(self._projector.split_media, media)
        if not wait([self._parts], PREPROCESS_POLL_SECONDS).done:
            return None
        chunks = [part for part in self._parts.result() if isinstance(part, MediaChunk)]
        if [chunk.token_count for chunk in chunks] != [token_count for _, token_count in item.spans]:
            raise ValueError(f"The prompt's placeholders do not match the projector's layout of this {media.modality}.")
        chunk = chunks[chunk_index]
        if chunk is not self._chunk:
            self._set_chunk(chunk)
        return None if self._embeddings is None else (chunk, self._embeddings)

    def run_time_slice(self) -> None:
        """Encode the requested chunk, if any, until it is complete or a graph node ends after the time slice."""
        if self._chunk is None or self._embeddings is not None:
            return
        now = time.perf_counter()
        if self._coroutine:
            # A slice is at least as long as the step before it, so the encoder gets at least half of the time.
            self._slice_end_time = now + max(TIME_SLICE_SECONDS, now - self._slice_end_time)
            self._embeddings = self._coroutine.switch()
        else:
            self._slice_end_time = now + TIME_SLICE_SECONDS
            self._coroutine = greenlet(self._projector.encode)
            self._embeddings = self._coroutine.switch(self._chunk, self._yield_if_due)

    def _yield_if_due(self) -> bool:
        """Suspend the coroutine if its time slice has ended. Returns whether to continue encoding."""
        if (now := time.perf_counter()) > self._slice_end_time:
            self._slice_end_time = now
            greenlet.getcurrent().parent.switch(None)
        return self._chunk is not None

    def _set_chunk(self, chunk: MediaChunk | None) -> None:
        self._chunk = None
        if self._coroutine:
            self._coroutine.switch()  # with no chunk it stops, and the native call returns
        self._chunk, self._embeddings, self._coroutine = chunk, None, None


class LayoutRunner(BaseRunner):
    """Answers each EngineLayoutRequest with the placeholder layout of a media item of that size."""

    def __init__(self, projector: Projector, max_batch_tokens: int) -> None:
        super().__init__()
        self._projector, self._max_batch_tokens = projector, max_batch_tokens
        self._executor = ThreadPoolExecutor(1)
        self._futures: dict[int, Future[MediaParts]] = {}  # by request id

    @property
    def has_requests(self) -> bool:
        return bool(self._futures)

    def submit(self, request: EngineLayoutRequest) -> None:
        self._futures[request.id] = self._executor.submit(self._projector.split_media, request)

    def cancel(self, request_id: int) -> None:
        if future := self._futures.pop(request_id, None):
            future.cancel()

    def step(self) -> None:
        done = wait(self._futures.values(), PREPROCESS_POLL_SECONDS).done
        for request_id in [request_id for request_id, future in self._futures.items() if future in done]:
            try:
                layout = [self._describe_part(part) for part in self._futures.pop(request_id).result()]
                self._outputs.append(EngineOutput(request_id, finish_reason="stop", layout=layout))
            except ValueError as error:
                self._outputs.append(EngineOutput(request_id, finish_reason="error", error=str(error)))

    def _describe_part(self, part: list[int] | MediaChunk) -> list[int] | int:
        if isinstance(part, list):
            return part
        if not part.is_causal and part.token_count > self._max_batch_tokens:
            raise ValueError(
                f"The model must prefill its {part.token_count} tokens in one batch, "
                f"and the limit is {self._max_batch_tokens}."
            )
        return part.token_count
