"""The continuous batching scheduler: admission, chunked prefill within a token budget, and preemption.

It takes and returns plain integers, with no I/O, clock or model. It sees only the requests that
serving/admission.py has started within the concurrency limit, and preempts when KV cells or seq_ids run out.
"""

import itertools
from bisect import insort
from collections import Counter
from collections.abc import Iterable
from operator import attrgetter
from typing import Generic

from ..backend.batch import ScheduledChunk
from .prefix_cache import CacheEntry, PrefixCache, count_common_prefix, floor_to_boundary, floor_to_media_edge
from .sequence import Sequence, SequenceT

HEADROOM_CELLS = 32  # free KV cells that each running sequence must have before another is admitted
MIN_LEADER_TOKENS = 16  # the shortest shared prefix for which a sequence waits until another has prefilled it
MAX_DECODE_TOKENS = 32  # a decoding sequence with more pending tokens is scheduled as a prefill
MIN_CHECKPOINT_TOKENS = 64  # prefill tokens that a checkpoint must save, since it costs a step and a seq_id
CHECKPOINT_MARGIN = 8  # tokens at the end of a prompt, which a template may rewrite in the next turn
MAX_PASS_COUNT = 16  # admissions ahead of a sequence that does not fit, before it gets priority

SchedulerOutput = dict[SequenceT, ScheduledChunk]
BY_ARRIVAL = attrgetter("arrival_index")


def sort_round_robin(sequences: Iterable[SequenceT], group_counts: Counter[int]) -> list[SequenceT]:
    """Order each group's first sequence before any group's second. A group starts at its rank in `group_counts`."""
    ranks = {}
    for sequence in sequences:
        ranks[sequence] = group_counts[sequence.group_id]
        group_counts[sequence.group_id] += 1
    return sorted(ranks, key=ranks.__getitem__)


def _has_finished_leader(sequence: Sequence) -> bool:
    """Return whether the prefix leader of `sequence` has prefilled their shared prefix, or has stopped running."""
    if sequence.prefix_leader is None:
        return False
    leader, shared_length = sequence.prefix_leader
    return not leader.cache_entry or leader.computed_count >= shared_length


class Scheduler(Generic[SequenceT]):
    def __init__(self, cache: PrefixCache, max_batch_tokens: int, max_logit_rows: int, query_block: int = 1) -> None:
        """Prefill is fastest in multiples of `query_block` tokens."""
        self.cache = cache
        self.max_batch_tokens = max_batch_tokens
        self.max_logit_rows = max_logit_rows
        self.query_block = query_block
        self.waiting: list[SequenceT] = []  # both in order of arrival
        self.running: list[SequenceT] = []
        self._arrival_indices = itertools.count()
        self._admission_due = False  # a waiting sequence can fit only after another is added or removed
        self._oldest_has_priority = False

    def add(self, sequence: SequenceT) -> None:
        sequence.arrival_index = next(self._arrival_indices)
        if sequence.media_spans:  # a media chunk matches whole or not at all, and encoding it again is slow
            sequence.boundaries = tuple(sorted({*sequence.boundaries, *(span.stop for span in sequence.media_spans)}))
        self.waiting.append(sequence)
        self._admission_due = True

    def remove(self, sequence: SequenceT) -> None:
        self._admission_due = True
        if sequence.cache_entry:
            self.running.remove(sequence)
            self.cache.release(sequence.cache_entry)
            sequence.cache_entry = None
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self, mixed_prefill_budget: int, prefill_only_budget: int) -> SchedulerOutput[SequenceT]:
        """Schedule all decodes, then up to `mixed_prefill_budget` prefill tokens (`prefill_only_budget` if none).

        Sequences are preempted until the KV cache has cells for the scheduled tokens.
        """
        if self.waiting and (self._admission_due or any(map(_has_finished_leader, self.waiting))):
            self._admit_waiting()
        while True:
            chunks: SchedulerOutput[SequenceT] = {}
            prefills, token_budget = [], self.max_batch_tokens
            for sequence in self.running:
                pending_count = sequence.pending_count
                is_decode = sequence.is_decoding and pending_count <= min(MAX_DECODE_TOKENS, token_budget)
                if is_decode and not (sequence.media_spans and sequence.next_media_span):
                    chunks[sequence] = self._build_chunk(sequence, pending_count)
                    token_budget -= pending_count
                elif sequence.pending_text_count:
                    prefills.append(sequence)
            if prefills:
                prefill_budget = min(token_budget, mixed_prefill_budget if chunks else prefill_only_budget)
                token_budget -= self._schedule_prefills(chunks, prefills, prefill_budget)
            if self._free_cells(self.max_batch_tokens - token_budget):
                return chunks
            self._preempt_for_cells()

    def schedule_media(self, sequence: SequenceT, token_count: int) -> ScheduledChunk | None:
        """Schedule the next `token_count` tokens of a media chunk. Returns None if `sequence` itself was preempted."""
        while sequence.cache_entry and not self._free_cells(token_count):
            self._preempt_for_cells()
        return self._build_chunk(sequence, token_count) if sequence.cache_entry else None

    def get_draft_budget(self, chunks: SchedulerOutput[SequenceT]) -> int:
        """Return how many draft tokens can be added to `chunks` without preempting a sequence."""
        if not self.cache.memory.supports_rollback:
            return 0
        token_count = row_count = 0
        for chunk in chunks.values():
            token_count += len(chunk.tokens)
            row_count += chunk.logit_rows
        cell_count = self.cache.memory.kv_cache_tokens - self.cache.live_cell_count
        return min(self.max_batch_tokens - token_count, self.max_logit_rows - row_count, cell_count - token_count)

    def add_drafts(self, chunks: SchedulerOutput[SequenceT], drafts: dict[SequenceT, list[int]]) -> None:
        """Append each sequence's draft tokens to its chunk. Their total must be within `get_draft_budget`."""
        for sequence, draft in drafts.items():
            seq_id, start, tokens, logit_rows = chunks[sequence]
            chunks[sequence] = ScheduledChunk(seq_id, start, tokens + draft, logit_rows + len(draft))
        self._free_cells(sum(len(chunk.tokens) for chunk in chunks.values()))

    def split_batches(self, chunks: SchedulerOutput[SequenceT]) -> list[SchedulerOutput[SequenceT]]:
        """Give each chunk of at least `query_block` tokens a batch of its own, after one batch of all the others.

        ggml's attention multiplies a block of queries with the keys of all the sequences in that block.
        """
        block = self.query_block
        long_batches = [{sequence: chunk} for sequence, chunk in chunks.items() if len(chunk.tokens) >= block > 1]
        if not long_batches:
            return [chunks]
        short_chunks = {sequence: chunk for sequence, chunk in chunks.items() if len(chunk.tokens) < block}
        return [short_chunks, *long_batches] if short_chunks else long_batches

    def commit_chunk(self, sequence: SequenceT, chunk: ScheduledChunk, rejected_count: int = 0) -> None:
        """Record that `chunk` is in the KV cache, and roll back its last `rejected_count` draft tokens."""
        entry = sequence.cache_entry
        assert entry
        self.cache.append_tokens(entry, chunk.tokens[:-rejected_count] if rejected_count else chunk.tokens)
        if rejected_count:
            self.cache.memory.truncate_sequence(chunk.seq_id, sequence.computed_count)
        if sequence.checkpoint_lengths and sequence.computed_count in sequence.checkpoint_lengths:
            self.cache.save_checkpoint(entry)

    def _preempt_for_cells(self) -> None:
        """Preempt one sequence, and the oldest only if no other is running."""
        self._preempt_sequence(self._choose_victim(self.running[1:] or self.running))

    def _preempt_sequence(self, sequence: SequenceT) -> None:
        """Move `sequence` back to the waiting queue. It resumes from the part of it that is still cached by then."""
        sequence.verified_length = sequence.computed_count
        self.remove(sequence)
        insort(self.waiting, sequence, key=BY_ARRIVAL)

    def _choose_victim(self, candidates: list[SequenceT]) -> SequenceT:
        """Return the last arrival of the largest group, and a short sequence only if there is no other."""
        group_sizes = self._count_running_by_group()
        return max(candidates, key=lambda each: (not each.is_short, group_sizes[each.group_id], each.arrival_index))

    def _count_running_by_group(self) -> Counter[int]:
        return Counter(sequence.group_id for sequence in self.running)

    def _admit_waiting(self) -> None:
        """Admit the waiting sequences that fit, group by group in round robin.

        The first that does not fit may be passed MAX_PASS_COUNT times, and after that only by short sequences.
        """
        self._admission_due = False
        blocked: SequenceT | None = None
        for sequence in sort_round_robin(self.waiting, self._count_running_by_group()):
            if sequence.prefix_leader and not _has_finished_leader(sequence):
                continue
            sequence.prefix_leader = None
            if blocked and blocked.pass_count >= MAX_PASS_COUNT and not sequence.is_short:
                continue
            if self._try_admit(sequence):
                if blocked:
                    blocked.pass_count += 1
                    self._admission_due |= blocked.pass_count == MAX_PASS_COUNT
            elif not sequence.prefix_leader:
                blocked = blocked or sequence

    def _try_admit(self, sequence: SequenceT) -> bool:
        cache, tokens, victims = self.cache, sequence.tokens, self._list_victims(sequence)
        if len(self.running) == cache.memory.max_sequences and not victims:
            return False
        max_length = self._get_first_logit_position(sequence)  # cached tokens give no logits
        verified_length = len(tokens) if sequence.is_decoding else sequence.verified_length
        source, length = cache.match(tokens, sequence.cache_salt, max_length, verified_length)
        # The choices of one prompt wait for any remainder, however short, or each of them would prefill it.
        min_length = length + min(MIN_LEADER_TOKENS, max(1, max_length - length))
        if prefix_leader := self._find_leader(sequence, min_length, max_length):
            sequence.prefix_leader = prefix_leader
            sequence.verified_length = max(sequence.verified_length, prefix_leader[1])
            return False
        if victims and not self._can_fit(sequence, source, length, [o for o in self.running if o not in victims]):
            return False
        while not self._can_fit(sequence, source, length, self.running):
            if not victims:
                return False
            victims.remove(victim := self._choose_victim(victims))
            self._preempt_sequence(victim)
        if not cache.memory.supports_rollback:
            sequence.checkpoint_lengths = self._choose_checkpoints(sequence, length, max_length)
        sequence.cache_entry = cache.acquire(source, length, sequence.cache_salt, sequence.boundaries)
        sequence.pass_count = 0
        if sequence.cached_token_count is None:
            sequence.cached_token_count = length
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=BY_ARRIVAL)
        return True

    def _can_fit(self, sequence: SequenceT, source: CacheEntry | None, length: int, others: list[SequenceT]) -> bool:
        """Return whether `sequence`, reusing `length` cells of `source`, can run if only `others` keep running."""
        if not others:
            return True
        cache, memory = self.cache, self.cache.memory
        entries = {other.cache_entry.seq_id: other.cache_entry for other in others if other.cache_entry}
        used_cells = cache.live_cell_count if others is self.running else cache.count_cells(entries)
        reserved_cells = sum(other.pending_count + HEADROOM_CELLS for other in others)
        required_cells = len(sequence.tokens) - cache.count_shared_cells(source, length, entries) + HEADROOM_CELLS
        has_cells = used_cells + reserved_cells + required_cells <= memory.kv_cache_tokens
        return has_cells and len(others) < memory.max_sequences

    def _list_victims(self, sequence: SequenceT) -> list[SequenceT]:
        """Return the running sequences that may be preempted so that `sequence` can start.

        Only an older sequence preempts the oldest running one. So the oldest of all finishes, and nothing starves.
        """
        if not self.running:
            return []
        if sequence.pass_count >= MAX_PASS_COUNT and sequence.arrival_index < self.running[0].arrival_index:
            return list(self.running)
        oldest_of_group = {other.group_id: other for other in reversed(self.running)}
        if sequence.group_id in oldest_of_group:
            return []
        if sequence.is_short:
            return [other for other in self.running[1:] if not other.is_short]
        return [other for other in self.running if other is not oldest_of_group[other.group_id]]

    def _choose_checkpoints(self, sequence: SequenceT, start: int, max_length: int) -> tuple[int, ...]:
        """Return the lengths at which later prompts are likely to branch off: where this one did, and near its end."""
        end = floor_to_boundary(sequence.tokens, max(0, max_length - CHECKPOINT_MARGIN), sequence.boundaries)
        branch_point = self.cache.find_branch_point(sequence.tokens, sequence.cache_salt)
        lengths = [start]
        for length in (min(branch_point, end), end):
            if length >= lengths[-1] + MIN_CHECKPOINT_TOKENS:
                lengths.append(length)
        return tuple(lengths[1:])

    def _find_leader(self, sequence: SequenceT, min_length: int, max_length: int) -> tuple[Sequence, int] | None:
        """Return a running sequence that is about to prefill at least `min_length` reusable tokens, and how many."""
        if min_length > max_length:
            return None
        tokens, prefix = sequence.tokens, sequence.tokens[:min_length]
        for other in self.running:
            is_candidate = other.computed_count < min_length and other.cache_salt == sequence.cache_salt
            if is_candidate and other.tokens[:min_length] == prefix:
                shared_length = floor_to_boundary(tokens, count_common_prefix(other.tokens, tokens), other.boundaries)
                if (length := floor_to_media_edge(tokens, min(shared_length, max_length))) >= min_length:
                    return other, length
        return None

    def _divide_budget(self, prefills: list[SequenceT], token_budget: int, block: int) -> dict[SequenceT, int]:
        """Give half of `token_budget` to the oldest prefill, and the rest to each group's shortest in round robin."""
        # A budget under two blocks cannot be halved, so the oldest has priority in every other step.
        self._oldest_has_priority = token_budget >= 2 * block or not self._oldest_has_priority
        oldest, half_budget = prefills[0], max(block, (token_budget + 1) // 2)
        shares = {oldest: min(oldest.pending_text_count, half_budget) if self._oldest_has_priority else 0}
        remaining = token_budget - shares[oldest]
        by_length = sorted(prefills, key=lambda sequence: (not sequence.is_short, sequence.pending_count))
        for sequence in sort_round_robin(by_length, Counter()):
            share = shares.get(sequence, 0)
            shares[sequence] = min(sequence.pending_text_count, share + remaining)
            remaining -= shares[sequence] - share
        return shares

    def _schedule_prefills(
        self, chunks: SchedulerOutput[SequenceT], prefills: list[SequenceT], token_budget: int
    ) -> int:
        """Add prefill chunks of up to `token_budget` tokens in total to `chunks`, and return their token count."""
        block = self.query_block if token_budget >= self.query_block else 1
        shares = self._divide_budget(prefills, token_budget, block)
        total_count, free_rows = 0, self.max_logit_rows - len(chunks)
        # Sequences with prompt logprobs come last, because they take all the remaining logit rows.
        for sequence, share in sorted(shares.items(), key=lambda item: item[0].prompt_logprob_position is not None):
            # A partial block is prefilled first, where attention is cheapest.
            count = max(0, share - (share - sequence.pending_text_count) % block)
            if sequence.prompt_logprob_position is not None:
                count = min(count, sequence.prompt_logprob_position - sequence.computed_count + free_rows)
            if not self.cache.memory.supports_rollback:
                count = min([count, *self._list_copy_distances(sequence)])
            if count and free_rows:
                chunks[sequence] = chunk = self._build_chunk(sequence, count)
                total_count += count
                free_rows -= chunk.logit_rows
        return total_count

    def _list_copy_distances(self, sequence: SequenceT) -> list[int]:
        """Return the token counts until each checkpoint of `sequence`, and until each follower branches off.

        A recurrent state can be copied only at its current length, so a prefill chunk must end there.
        """
        leaders = (other.prefix_leader for other in self.waiting if other.prefix_leader)
        lengths = (*(length for leader, length in leaders if leader is sequence), *sequence.checkpoint_lengths)
        return [length - sequence.computed_count for length in lengths if length > sequence.computed_count]

    @staticmethod
    def _get_first_logit_position(sequence: Sequence) -> int:
        position = sequence.prompt_logprob_position
        return len(sequence.tokens) - 1 if position is None else position

    def _build_chunk(self, sequence: SequenceT, token_count: int) -> ScheduledChunk:
        entry = sequence.cache_entry
        assert entry
        start = len(entry.tokens)
        end = start + token_count
        logit_rows = max(0, end - max(start, self._get_first_logit_position(sequence)))
        return ScheduledChunk(entry.seq_id, start, sequence.tokens[start:end], logit_rows)

    def _free_cells(self, cell_count: int) -> bool:
        """Reclaim idle cells until `cell_count` are free. Returns False if the running sequences leave too few."""
        cache, capacity = self.cache, self.cache.memory.kv_cache_tokens
        if cache.live_cell_count + cell_count > capacity:
            return False
        while (missing_count := cache.used_cell_count + cell_count - capacity) > 0:
            cache.reclaim_cells(missing_count)
        return True
