"""Read-side flow control: the buffer budget that connections share, and pausing one connection's reads."""

import asyncio
from dataclasses import dataclass

from .limits import MAX_HEAD_BYTES


@dataclass(slots=True)
class BufferBudget:
    """The bytes of requests and responses that all connections buffer together."""

    max_bytes: int
    used_bytes: int = 0

    def is_low(self) -> bool:
        return self.used_bytes > self.max_bytes * 3 // 4

    def is_exceeded_by(self, input_bytes: int) -> bool:
        """Whether a connection must drop its `input_bytes`. The last quarter is reserved for small requests."""
        if input_bytes > MAX_HEAD_BYTES:
            return self.is_low()
        return input_bytes > 0 and self.used_bytes > self.max_bytes


class FlowControl:
    """One connection's share of the budget, and whether its transport is being read."""

    def __init__(self, transport: asyncio.Transport, budget: BufferBudget) -> None:
        self.buffered_bytes = 0
        self.eof_received = False
        self.throttled_since: float | None = None  # while set, input is neither read nor parsed
        self._transport, self._budget = transport, budget
        self._reading = True

    def set_buffered_bytes(self, byte_count: int) -> None:
        self._budget.used_bytes += byte_count - self.buffered_bytes
        self.buffered_bytes = byte_count

    def update_reading(self, backpressure: bool) -> None:
        """Pause reading under `backpressure` or while throttled, and resume it otherwise."""
        should_read = self.throttled_since is None and not backpressure
        if should_read == self._reading or self.eof_received or self._transport.is_closing():
            return
        self._reading = should_read
        if should_read:
            self._transport.resume_reading()
        else:
            self._transport.pause_reading()
