"""Runs the scheduler on a simulated KV cache that tracks every cell, and checks the invariants after each step."""

import zlib
from collections import Counter
from dataclasses import dataclass

from server.engine.prefix_cache import PrefixCache
from server.engine.scheduler import Scheduler
from server.engine.sequence import Sequence


@dataclass(eq=False)
class KvCell:
    token: int
    cache_salt: str


class SimulatedKvMemory:
    """A KvMemory that asserts wherever llama.cpp would fail or silently give a wrong result."""

    def __init__(self, kv_cache_tokens, max_sequences, supports_rollback, sliding_window):
        self.kv_cache_tokens, self.max_sequences = kv_cache_tokens, max_sequences
        self.supports_rollback, self.sliding_window = supports_rollback, sliding_window
        self.cells = [[] for _ in range(max_sequences)]
        self.min_positions = [0] * max_sequences  # the oldest position that the sliding window has not evicted

    def copy_prefix(self, source_id, target_id, length):
        assert not self.cells[target_id]
        assert length <= len(self.cells[source_id]) if self.supports_rollback else length == len(self.cells[source_id])
        self.cells[target_id] = self.cells[source_id][:length]
        self.min_positions[target_id] = self.min_positions[source_id]

    def truncate_sequence(self, seq_id, length):
        assert self.supports_rollback or length == 0
        del self.cells[seq_id][length:]
        self.min_positions[seq_id] = min(self.min_positions[seq_id], length)

    def can_resume_at(self, seq_id, length):
        return not self.sliding_window or self.min_positions[seq_id] <= max(0, length - self.sliding_window)

    def write(self, chunk, cache_salt):
        assert chunk.tokens and chunk.start == len(self.cells[chunk.seq_id])
        assert self.can_resume_at(chunk.seq_id, chunk.start)
        if self.sliding_window:
            self.min_positions[chunk.seq_id] = max(self.min_positions[chunk.seq_id], chunk.start - self.sliding_window)
        self.cells[chunk.seq_id] += [KvCell(token, cache_salt) for token in chunk.tokens]
        assert self.count_cells(range(self.max_sequences)) <= self.kv_cache_tokens

    def count_cells(self, seq_ids):
        return len(set().union(*(self.cells[seq_id] for seq_id in seq_ids)))


def predict_token(tokens):
    return zlib.crc32(bytes(tokens)) % 4


class Simulation:
    def __init__(
        self,
        kv_cache_tokens=1000,
        max_sequences=8,
        max_batch_tokens=64,
        *,
        max_logit_rows=16,
        supports_rollback=True,
        sliding_window=0,
        random=None,
        query_block=1,
    ):
        """With `random`, steps also get draft tokens and grammar-forced tokens."""
        self.memory = SimulatedKvMemory(kv_cache_tokens, max_sequences, supports_rollback, sliding_window)
        self.cache = PrefixCache(self.memory)
        self.scheduler = Scheduler(self.cache, max_batch_tokens, max_logit_rows, query_block)
        self.random = random
        self.max_lengths = {}  # of the unfinished sequences
        self.prompt_lengths, self.logprob_positions = {}, {}
        self.finished, self.computed_counts = [], Counter()
        self.preemption_count = self.step_count = 0

    def add(self, prompt, max_tokens=1, cache_salt="", prompt_logprobs=False, group_id=None, boundaries=()):
        """Add and return a sequence. It is a group of its own, unless `group_id` is set."""
        request_id = len(self.prompt_lengths)
        sequence = Sequence(
            request_id,
            list(prompt),
            cache_salt,
            group_id=-1 - request_id if group_id is None else group_id,
            is_short=len(prompt) <= 32 and max_tokens <= 4,
            boundaries=(*boundaries, len(prompt)),
        )
        self.max_lengths[sequence] = min(len(prompt) + max_tokens, self.memory.kv_cache_tokens)
        self.prompt_lengths[sequence] = len(prompt)
        if prompt_logprobs and len(prompt) > 1:
            sequence.prompt_logprob_position, self.logprob_positions[sequence] = 0, []
        self.scheduler.add(sequence)
        return sequence

    def cancel(self, sequence):
        del self.max_lengths[sequence]
        self.scheduler.remove(sequence)
        self.check_invariants()

    def run_request(self, prompt, **options):
        sequence = self.add(prompt, **options)
        self.drain()
        return sequence

    def drain(self):
        for _ in range(5000):
            if not self.max_lengths:
                return
            self.step()
        raise AssertionError("some sequences never finish")

    def step(self, mixed_prefill_budget=16, prefill_only_budget=64):
        scheduler, previously_running = self.scheduler, list(self.scheduler.running)
        chunks = scheduler.schedule(mixed_prefill_budget, prefill_only_budget)
        assert bool(chunks) == bool(self.max_lengths)
        if previously_running and previously_running[0] is next(iter(self.max_lengths)):
            assert previously_running[0] in scheduler.running, "the oldest sequence is never preempted"
        self.preemption_count += sum(sequence in scheduler.waiting for sequence in previously_running)
        self.step_count += 1
        self._add_random_draft(chunks)
        assert sum(len(chunk.tokens) for chunk in chunks.values()) <= scheduler.max_batch_tokens
        assert sum(chunk.logit_rows for chunk in chunks.values()) <= scheduler.max_logit_rows
        for sequence, chunk in chunks.items():
            self.memory.write(chunk, sequence.cache_salt)
            self.computed_counts[sequence] += len(chunk.tokens)
        for sequence, chunk in chunks.items():
            scheduler.commit_chunk(sequence, chunk, self._apply_chunk(sequence, chunk))
            if sequence.is_decoding and len(sequence.tokens) >= self.max_lengths[sequence]:
                self.finished.append(sequence)
                del self.max_lengths[sequence]
                scheduler.remove(sequence)
        self.check_invariants()
        return chunks

    def _add_random_draft(self, chunks):
        decodes = [sequence for sequence, chunk in chunks.items() if sequence.is_decoding and chunk.logit_rows]
        if self.random and decodes:
            sequence = self.random.choice(decodes)
            count = min(self.random.randrange(6), self.scheduler.get_draft_budget(chunks))
            count = min(count, self.max_lengths[sequence] - len(sequence.tokens) - 1)
            self.scheduler.add_drafts(chunks, {sequence: self.random.choices(range(4), k=count)})

    def _apply_chunk(self, sequence, chunk):
        """Append the tokens that `chunk` predicts, and return the number of rejected draft tokens."""
        tokens, end, prompt_length = sequence.tokens, chunk.start + len(chunk.tokens), self.prompt_lengths[sequence]
        cached_tokens = [cell.token for cell in self.memory.cells[chunk.seq_id]]
        for position in range(end - chunk.logit_rows + 1, end + 1):
            if position < prompt_length:
                self.logprob_positions[sequence].append(position)
                sequence.prompt_logprob_position = position if position + 1 < prompt_length else None
            elif position == len(tokens):
                assert cached_tokens[:position] == tokens
                sequence.is_decoding = True
                tokens.append(predict_token(tokens))
                if self.random and self.random.random() < 0.03:  # tokens that a grammar forces
                    tokens += [0] * min(self.random.randrange(50), self.max_lengths[sequence] - len(tokens))
            if position < end and tokens[position] != cached_tokens[position]:
                return end - position
        return 0

    def check_invariants(self):
        cache, memory, scheduler = self.cache, self.memory, self.scheduler
        entries = [*cache.free, *cache.live.values(), *cache.idle.values()]
        assert sorted(entry.seq_id for entry in entries) == list(range(memory.max_sequences))
        assert not any(entry.tokens for entry in cache.free)
        for entry in entries:
            expected = [(token, entry.cache_salt) for token in entry.tokens]
            assert [(cell.token, cell.cache_salt) for cell in memory.cells[entry.seq_id]] == expected
        assert cache.used_cell_count == memory.count_cells(range(memory.max_sequences))
        assert cache.live_cell_count == memory.count_cells(cache.live)
        assert sorted(sequence.cache_entry.seq_id for sequence in scheduler.running) == sorted(cache.live)
        assert Counter([*scheduler.running, *scheduler.waiting]) == Counter(list(self.max_lengths))
        for sequence in scheduler.running:
            assert sequence.cache_entry.tokens == sequence.tokens[: sequence.computed_count]
            assert sequence.pending_count > 0 and sequence.cache_entry.cache_salt == sequence.cache_salt
