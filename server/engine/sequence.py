"""The part of a request's state that the scheduler uses. It holds plain integers, and needs no model."""

from dataclasses import dataclass
from typing import TypeVar

from .prefix_cache import CacheEntry


@dataclass(slots=True, eq=False)
class Sequence:
    request_id: int
    tokens: list[int]  # the prompt, then the output
    cache_salt: str = ""
    # The position whose logits give the next prompt logprob, or None if no more are due.
    prompt_logprob_position: int | None = None
    is_decoding: bool = False  # it has produced an output token
    is_greedy: bool = False
    group_id: int = 0  # shared by the sequences of one HTTP request
    is_short: bool = False  # its request ends within a few steps, so it may preempt others
    boundaries: tuple[int, ...] = ()  # ascending offsets of message boundaries, ending with the prompt's length
    media_spans: tuple[range, ...] = ()  # the offsets of each media chunk, which is prefilled from embeddings

    # The scheduler sets the rest.
    cache_entry: CacheEntry | None = None  # None unless it is running
    cached_token_count: int | None = None  # the length of its prefix cache hit at its first admission
    prefix_leader: "tuple[Sequence, int] | None" = None  # it waits until that sequence has computed this many tokens
    checkpoint_lengths: tuple[int, ...] = ()  # where to copy a recurrent state into the prefix cache
    arrival_index: int = 0  # in the order of `Scheduler.add` calls
    pass_count: int = 0  # how many sequences were admitted while it was at the head of the queue
    verified_length: int = 0  # see PrefixCache.match

    @property
    def computed_count(self) -> int:
        """The number of tokens that are in the KV cache."""
        return len(self.cache_entry.tokens) if self.cache_entry else 0

    @property
    def pending_count(self) -> int:
        """The number of tokens that are not yet in the KV cache."""
        return len(self.tokens) - self.computed_count

    @property
    def next_media_span(self) -> range | None:
        """The first of `media_spans` that is not fully computed."""
        if not self.media_spans or (computed_count := self.computed_count) >= self.media_spans[-1].stop:
            return None
        return next(span for span in self.media_spans if span.stop > computed_count)

    @property
    def pending_text_count(self) -> int:
        """The number of pending tokens before the next media chunk."""
        span = self.next_media_span
        return max(0, span.start - self.computed_count) if span else self.pending_count


SequenceT = TypeVar("SequenceT", bound=Sequence)
