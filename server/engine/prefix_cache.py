"""The prefix cache: which tokens each seq_id of the KV cache holds, and how many KV cells they use.

A running sequence owns a live entry. When it ends, the entry stays idle until its cells or its seq_id are needed.
Entries with a common prefix share its cells, whether they are live or idle.

Reuse ends only at a boundary of the cached sequence: between two messages, at the end of its prompt or completion, or
at a multiple of BLOCK_TOKENS. Otherwise `cached_tokens` would confirm guesses at another request's text token by token.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

BLOCK_TOKENS = 32
MIN_RECLAIM_CELLS = 64  # freed at a time, so that the cells of a growing sequence stay contiguous


class KvMemory(Protocol):
    """The KV cache that a PrefixCache manages."""

    kv_cache_tokens: int
    max_sequences: int
    supports_rollback: bool

    def copy_prefix(self, source_id: int, target_id: int, length: int) -> None: ...
    def truncate_sequence(self, seq_id: int, length: int) -> None: ...
    def can_resume_at(self, seq_id: int, length: int) -> bool: ...


@dataclass(slots=True, eq=False)
class CacheEntry:
    """The tokens that the KV cache holds under `seq_id`."""

    seq_id: int
    cache_salt: str = ""
    tokens: list[int] = field(default_factory=list)
    is_checkpoint: bool = False  # a copy of a recurrent state, kept for the sequences that branch off there
    boundaries: tuple[int, ...] = ()  # ascending, as in Sequence


class MediaToken(int):
    """A placeholder token for one embedding of a media chunk. It equals only the same offset of the same chunk."""

    key: tuple[object, int]
    chunk_length: int

    def __new__(cls, token: int, chunk_key: object, offset: int, chunk_length: int) -> "MediaToken":
        media_token = super().__new__(cls, token)
        media_token.key, media_token.chunk_length = (chunk_key, offset), chunk_length
        return media_token

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MediaToken) and other.key == self.key

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.key)


def floor_to_media_edge(tokens: list[int], length: int) -> int:
    """Return the last offset up to `length` that splits no media chunk, whose cells can share a position."""
    if length > 0 and isinstance(last := tokens[length - 1], MediaToken):
        _, offset = last.key
        return length - (offset + 1) % last.chunk_length
    return length


def floor_to_boundary(tokens: list[int], length: int, boundaries: tuple[int, ...]) -> int:
    """Return the last offset up to `length` at which reuse may end."""
    index = bisect_right(boundaries, length)
    return floor_to_media_edge(tokens, max(length - length % BLOCK_TOKENS, boundaries[index - 1] if index else 0))


def count_common_prefix(a: list[int], b: list[int]) -> int:
    """Return the length of the common prefix of `a` and `b`. Bisecting with slices keeps the comparisons in C."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


class PrefixCache:
    def __init__(self, memory: KvMemory) -> None:
        self.memory = memory
        self.free = [CacheEntry(seq_id) for seq_id in reversed(range(memory.max_sequences))]
        self.live: dict[int, CacheEntry] = {}
        self.idle: dict[int, CacheEntry] = {}  # least recently used first
        self.used_cell_count = 0  # of live and idle entries
        self.live_cell_count = 0
        # How many leading cells each pair of seq_ids shares. Equal tokens that were computed twice share none.
        self._shared_lengths = np.zeros((memory.max_sequences, memory.max_sequences), np.int32)

    def match(
        self, tokens: list[int], cache_salt: str, max_length: int, verified_length: int = 0
    ) -> tuple[CacheEntry | None, int]:
        """Return the entry with the longest reusable prefix of `tokens`, up to `max_length`, and that length.

        Up to `verified_length` reuse may end anywhere, because a match there tells the client nothing new.
        """
        source, best_length = None, 0
        for entry in (*self.live.values(), *reversed(self.idle.values())):
            if best_length == max_length:
                break
            could_be_longer = len(entry.tokens) > best_length and entry.tokens[best_length] == tokens[best_length]
            if could_be_longer and entry.cache_salt == cache_salt:
                length = min(max_length, self._get_shared_length(entry, tokens, verified_length))
                length = floor_to_media_edge(tokens, length)
                can_copy = self.memory.supports_rollback or length == len(entry.tokens)
                if length > best_length and can_copy and self.memory.can_resume_at(entry.seq_id, length):
                    source, best_length = entry, length
        return source, best_length

    def find_branch_point(self, tokens: list[int], cache_salt: str) -> int:
        """Return the length of the longest prefix of `tokens` in any entry, even if it cannot be reused."""
        entries = (entry for entry in (*self.live.values(), *self.idle.values()) if entry.cache_salt == cache_salt)
        return max((self._get_shared_length(entry, tokens) for entry in entries), default=0)

    def _get_shared_length(self, entry: CacheEntry, tokens: list[int], verified_length: int = 0) -> int:
        length = count_common_prefix(entry.tokens, tokens)
        if length == len(entry.tokens) and entry.seq_id in self.idle:
            return length
        return max(floor_to_boundary(tokens, length, entry.boundaries), min(length, verified_length))

    def save_checkpoint(self, entry: CacheEntry) -> None:
        """Keep an idle copy of the live `entry`, unless all entries are live."""
        if self.free or self.idle:
            checkpoint = self.acquire(entry, len(entry.tokens), entry.cache_salt)
            checkpoint.is_checkpoint = True
            self.release(checkpoint)

    def count_shared_cells(self, source: CacheEntry | None, length: int, entries: dict[int, CacheEntry]) -> int:
        """Return how many of the first `length` cells of `source` are also in `entries`."""
        if source is None or source.seq_id in entries:
            return length
        return min(length, self._count_overlap(source, entries))

    def count_cells(self, entries: dict[int, CacheEntry]) -> int:
        """Return how many distinct cells `entries` hold."""
        seq_ids = list(entries)
        shared_with_earlier = np.tril(self._shared_lengths[np.ix_(seq_ids, seq_ids)]).max(axis=1, initial=0)
        return sum(len(entry.tokens) for entry in entries.values()) - int(shared_with_earlier.sum())

    def acquire(
        self, source: CacheEntry | None, length: int, cache_salt: str, boundaries: tuple[int, ...] = ()
    ) -> CacheEntry:
        """Return a live entry that holds the first `length` tokens of `source`. An entry must be free or idle."""
        inherited = source.boundaries[: bisect_right(source.boundaries, length)] if source else ()
        boundaries = tuple(sorted({*inherited, *boundaries}))
        if source and source.seq_id in self.idle:
            self.idle[source.seq_id] = self.idle.pop(source.seq_id)  # now the most recently used
            loses_nothing = length == len(source.tokens) and not source.is_checkpoint
            is_last_entry = not self.free and len(self.idle) == 1
            if loses_nothing or is_last_entry:
                self._truncate_entry(source, length)
                return self._activate_entry(self.idle.pop(source.seq_id), boundaries)
        if not self.free:
            self.evict_lru()
        entry = self.free.pop()
        entry.cache_salt = cache_salt
        if source:
            self.memory.copy_prefix(source.seq_id, entry.seq_id, length)
            entry.tokens = source.tokens[:length]
            row = np.minimum(self._shared_lengths[source.seq_id], length)
            row[source.seq_id] = length
            self._shared_lengths[entry.seq_id] = self._shared_lengths[:, entry.seq_id] = row
        return self._activate_entry(entry, boundaries)

    def append_tokens(self, entry: CacheEntry, tokens: list[int]) -> None:
        entry.tokens += tokens
        self.used_cell_count += len(tokens)
        self.live_cell_count += len(tokens)

    def release(self, entry: CacheEntry) -> None:
        """Make the live `entry` idle. Its tokens stay cached."""
        del self.live[entry.seq_id]
        self.live_cell_count -= len(entry.tokens) - self._count_overlap(entry, self.live)
        self.idle[entry.seq_id] = entry

    def reclaim_cells(self, cell_count: int) -> None:
        """Free up to about `cell_count` cells from the end of the least recently used entry, or evict it."""
        entry = next(iter(self.idle.values()))
        length = max(0, len(entry.tokens) - max(cell_count, MIN_RECLAIM_CELLS))
        length = floor_to_boundary(entry.tokens, length, entry.boundaries)
        keeps_own_cells = length > self._shared_lengths[entry.seq_id].max()
        if self.memory.supports_rollback and keeps_own_cells and self.memory.can_resume_at(entry.seq_id, length):
            self._truncate_entry(entry, length)
        else:
            self.evict_lru()

    def evict_lru(self) -> None:
        """Free the least recently used idle entry."""
        entry = next(iter(self.idle.values()))
        self._truncate_entry(entry, 0)
        self.free.append(self.idle.pop(entry.seq_id))

    def _activate_entry(self, entry: CacheEntry, boundaries: tuple[int, ...]) -> CacheEntry:
        self.live_cell_count += len(entry.tokens) - self._count_overlap(entry, self.live)
        entry.is_checkpoint, entry.boundaries = False, boundaries
        self.live[entry.seq_id] = entry
        return entry

    def _count_overlap(self, entry: CacheEntry, others: dict[int, CacheEntry]) -> int:
        return int(self._shared_lengths[entry.seq_id, list(others)].max()) if others else 0

    def _truncate_entry(self, entry: CacheEntry, length: int) -> None:
        """Shorten the idle `entry` to `length` tokens."""
        if length < len(entry.tokens):
            row = self._shared_lengths[entry.seq_id]
            self.used_cell_count -= len(entry.tokens) - max(length, int(row.max()))
            self._shared_lengths[entry.seq_id] = self._shared_lengths[:, entry.seq_id] = np.minimum(row, length)
            self.memory.truncate_sequence(entry.seq_id, length)
            del entry.tokens[length:]
