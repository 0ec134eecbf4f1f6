"""Decides from measured step times how many draft tokens speculative decoding verifies."""

from typing import TypeVar

from .proposer import DraftProposal

DraftKey = TypeVar("DraftKey")

MIN_SPEEDUP = 1.02
COST_DECAY_INTERVAL = 256  # steps


class SpeculationPolicy:
    """The cost model of speculative decoding. It turns drafts off where they do not increase the throughput."""

    def __init__(self) -> None:
        self._baseline_seconds: dict[int, float] = {}  # of a step with no drafts, by batch size
        # The cost of one draft token as a fraction of that baseline, by the bit lengths of batch size and draft count.
        self._draft_costs: dict[tuple[int, int], float] = {}
        self._step_count = 0

    def select_drafts(
        self, proposals: dict[DraftKey, DraftProposal], batch_size: int, draft_budget: int
    ) -> dict[DraftKey, list[int]]:
        """Return the prefixes of `proposals`, up to `draft_budget` tokens in total, that maximize tokens per second."""
        if batch_size not in self._baseline_seconds:
            return {}
        candidates = [(p, key) for key, proposal in proposals.items() for p in proposal.acceptance_probabilities]
        candidates.sort(key=lambda candidate: -candidate[0])
        best_count, best_throughput, expected_tokens = 0, batch_size * MIN_SPEEDUP, float(batch_size)
        for count, (probability, _) in enumerate(candidates[:draft_budget], 1):
            expected_tokens += probability
            # The default cost is low, so that an unmeasured size is tried.
            cost = self._draft_costs.get((batch_size.bit_length(), count.bit_length()), 0.1 / batch_size)
            if (throughput := expected_tokens / (1 + count * cost)) > best_throughput:
                best_count, best_throughput = count, throughput
        lengths: dict[DraftKey, int] = {}
        for _, key in candidates[:best_count]:
            lengths[key] = lengths.get(key, 0) + 1
        return {key: proposals[key].tokens[:length] for key, length in lengths.items()}

    def record_step(self, batch_size: int, draft_count: int, seconds: float) -> None:
        """Update the costs from a step with no prefill. Samples are clipped, since another process can delay a step."""
        baseline = self._baseline_seconds.setdefault(batch_size, seconds)
        if draft_count:
            bucket = batch_size.bit_length(), draft_count.bit_length()
            cost = max(0.0, seconds / baseline - 1) / draft_count
            estimate = self._draft_costs.setdefault(bucket, cost)
            self._draft_costs[bucket] += 0.15 * (min(cost, estimate + 0.5 / batch_size) - estimate)
        else:
            self._baseline_seconds[batch_size] += 0.25 * (min(seconds, 1.5 * baseline) - baseline)
        self._step_count += 1
        if self._step_count % COST_DECAY_INTERVAL == 0:  # costs change with the load, so expensive sizes are retried
            self._draft_costs = {bucket: 0.8 * cost for bucket, cost in self._draft_costs.items()}
