"""What /metrics counts as requests pass. Gauges, such as the queue's length, are sampled at each scrape."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

WAIT_BUCKETS = (0.001, 0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
INTERVAL_BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 5)


@dataclass
class SampledMetrics:
    """Metrics sampled at a scrape: a description and a value by name. A name that ends in _total is a counter."""

    values: Mapping[str, tuple[str, float]]

    def collect(self) -> Iterator[Metric]:
        for name, (description, value) in self.values.items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family(f"tokenweir_{name}", description, value)


class Metrics:
    def __init__(self) -> None:
        # Plain integers, since these change with every token or rejection.
        self.generated_tokens = self.prompt_tokens = self.cached_tokens = self.rejected_requests = 0
        self._registry = CollectorRegistry()
        self.requests = Counter(
            "tokenweir_requests", "Accepted requests, by how they ended", ["route", "outcome"], registry=self._registry
        )
        self.queue_wait = self._create_histogram(
            "queue_wait", "From a sequence's entering the queue to its first step", WAIT_BUCKETS
        )
        self.time_to_first_token = self._create_histogram(
            "time_to_first_token", "From admission to a sequence's first token", WAIT_BUCKETS
        )
        self.time_between_tokens = self._create_histogram(
            "time_between_tokens", "The mean interval within each step of a sequence", INTERVAL_BUCKETS
        )

    def _create_histogram(self, name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"tokenweir_{name}_seconds", description, buckets=buckets, registry=self._registry)

    def render(self, sampled: SampledMetrics) -> bytes:
        return generate_latest(self._registry) + generate_latest(sampled)
