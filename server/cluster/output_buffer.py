"""Buffers a replica's engine outputs until one API server's driver reads them."""

import asyncio
from collections.abc import Callable

from ..ipc.engine_messages import EngineOutput

LEASE_SECONDS = 20.0  # if the driver opens no output stream for this long, its requests are aborted


class OutputBuffer:
    """The unread outputs of one subscription. `on_expire` is called if its lease is not renewed in time."""

    def __init__(self, on_expire: Callable[[], object]) -> None:
        # By the driver's request id. Each resolves to whether the request's final output was read.
        self.completion_futures: dict[int, asyncio.Future[bool]] = {}
        self.not_empty = asyncio.Event()
        self._outputs: list[EngineOutput] = []
        self._last_outputs: dict[int, EngineOutput] = {}  # by request id
        self._on_expire = on_expire
        self._lease_timer = asyncio.get_running_loop().call_later(LEASE_SECONDS, self._expire_lease)

    def renew_lease(self) -> None:
        self._lease_timer.cancel()
        self._lease_timer = asyncio.get_running_loop().call_later(LEASE_SECONDS, self._expire_lease)

    def put(self, request_id: int, output: EngineOutput) -> None:
        """Buffer `output`, coalescing a request's consecutive tokens to reduce a slow reader's work."""
        previous = self._last_outputs.get(request_id)
        if previous and previous.new_tokens and output.new_tokens and not (output.finish_reason or output.canvas):
            previous.new_tokens = previous.new_tokens + output.new_tokens
            previous.logprobs = previous.logprobs + output.logprobs
            return
        output.id = request_id
        self._last_outputs[request_id] = output
        self._outputs.append(output)
        self.not_empty.set()

    def drain(self) -> list[EngineOutput]:
        outputs, self._outputs, self._last_outputs = self._outputs, [], {}
        self.not_empty.clear()
        for output in outputs:
            if output.finish_reason:
                self._complete_request(output.id, was_read=True)
        return outputs

    def _expire_lease(self) -> None:
        self._on_expire()
        for request_id in self.completion_futures:
            self._complete_request(request_id, was_read=False)

    def _complete_request(self, request_id: int, was_read: bool) -> None:
        if (future := self.completion_futures.get(request_id)) and not future.done():
            future.set_result(was_read)
