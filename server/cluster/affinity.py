"""Prefix-affinity routing: prefer the replica that has cached a prompt's prefix, unless it is much busier. No I/O."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

BLOCK_TOKENS = 16
MIN_SAVED_BLOCKS = 2  # prefilling fewer blocks again costs less than an unbalanced load
# A replica is preferred for its cache only up to this many requests: FACTOR * (the lowest request count) + OFFSET.
MAX_IMBALANCE_FACTOR = 1.25
MAX_IMBALANCE_OFFSET = 2


def compute_block_hashes(prompt_tokens: Sequence[int], cache_salt: str) -> list[int]:
    """Return a chained hash for each full block. Different salts share no hash, as they share no cache entry."""
    hashes = [hash(cache_salt)]
    for end in range(BLOCK_TOKENS, len(prompt_tokens) + 1, BLOCK_TOKENS):
        hashes.append(hash((hashes[-1], *prompt_tokens[end - BLOCK_TOKENS : end])))
    return hashes[1:]


class PrefixIndex:
    """An estimate of one replica's prefix cache: an LRU set of the block hashes of the prompts routed to it."""

    def __init__(self, kv_cache_tokens: int) -> None:
        self._max_blocks = kv_cache_tokens // BLOCK_TOKENS
        self._blocks: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def add(self, block_hashes: list[int]) -> None:
        for block_hash in reversed(block_hashes):  # so that a prompt's last block is evicted first
            self._blocks[block_hash] = None
            self._blocks.move_to_end(block_hash)
        while len(self._blocks) > self._max_blocks:
            self._blocks.popitem(last=False)

    def count_matching_blocks(self, block_hashes: list[int]) -> int:
        miss_indexes = (index for index, block_hash in enumerate(block_hashes) if block_hash not in self._blocks)
        return next(miss_indexes, len(block_hashes))

    def __len__(self) -> int:
        return len(self._blocks)


def rank_replicas(
    block_hashes: list[int], indexes: Mapping[str, PrefixIndex], request_counts: Mapping[str, int], max_sequences: int
) -> list[str]:
    """Return the ids of all replicas in `indexes`, in order of preference."""
    match_counts = {replica_id: index.count_matching_blocks(block_hashes) for replica_id, index in indexes.items()}

    def get_sort_key(replica_id: str) -> tuple[int, int, int]:
        return request_counts[replica_id], -match_counts[replica_id], len(indexes[replica_id])

    ranking = sorted(indexes, key=get_sort_key)
    least_loaded = ranking[0]
    max_requests = min(request_counts[least_loaded] * MAX_IMBALANCE_FACTOR + MAX_IMBALANCE_OFFSET, max_sequences - 1)
    candidates = [replica_id for replica_id in ranking if request_counts[replica_id] <= max_requests]
    best_match = max(candidates, key=match_counts.__getitem__, default=least_loaded)
    if match_counts[best_match] - match_counts[least_loaded] >= MIN_SAVED_BLOCKS:
        ranking.remove(best_match)
        ranking.insert(0, best_match)
    return ranking
