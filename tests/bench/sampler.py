"""The sampler's thread CPU time for one row of logits, with no model: python -m tests.bench.sampler"""

import argparse
import statistics
import time

import numpy as np

from server.engine import sampler as sampling
from server.ipc.engine_messages import SamplingParams, pack_logit_bias

ROW_COUNT, ROUND_COUNT = 8, 9
CASES = {
    "greedy": {"temperature": 0},
    "top_k 40": {"top_k": 40, "top_p": 0.95},
    "top_k 256": {"top_k": 256, "top_p": 0.95},
    "no filter": {},
    "top_k 0": {"top_p": 0.95},
    "top_k 1025": {"top_k": 1025, "top_p": 0.95},
    "top_k 100000": {"top_k": 100_000, "top_p": 0.95},
    "top_k 40, 30,000 biases": {"top_k": 40, "logit_bias": pack_logit_bias(dict.fromkeys(range(30_000), -1.0))},
}


def build_distributions(vocabulary_size):
    """Return the logits and the temperature of each distribution, by name."""
    normal = np.random.default_rng(0).standard_normal((ROW_COUNT, vocabulary_size), np.float32)
    return {
        "peaked": (4 * normal, 0.7),
        "flat": (2 * normal, 5.0),
        "many ties": (np.round(2 * normal), 2.0),
        "all equal": (np.zeros_like(normal), 1.0),
    }


def measure_microseconds(function, logits):
    """Return the median CPU time of `function(row, index)`."""
    seconds = []
    for index in range(ROUND_COUNT * ROW_COUNT):
        start = time.thread_time()
        function(logits[index % ROW_COUNT], index)
        seconds.append(time.thread_time() - start)
    return round(1e6 * statistics.median(seconds))


def measure_sampling(logits, settings):
    sampler = sampling.Sampler(SamplingParams(**settings), frozenset(), 0)
    return measure_microseconds(lambda row, index: sampler.sample(row, [0] * index), logits)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocabulary-size", type=int, default=151_936)
    distributions = build_distributions(parser.parse_args().vocabulary_size)
    start = time.thread_time()
    sampling.warm_up()
    print(f"Compiled or loaded in {time.thread_time() - start:.1f} s")
    print("| microseconds a row |", *(f"{name} |" for name in distributions))
    for name, settings in CASES.items():
        times = [measure_sampling(rows, {"temperature": t} | settings) for rows, t in distributions.values()]
        print(f"| {name} |", *(f"{each} |" for each in times))
    times = [
        measure_microseconds(lambda row, _: sampling.compute_logprob(row, 0, 20), r) for r, _ in distributions.values()
    ]
    print("| top_logprobs 20 |", *(f"{each} |" for each in times))
