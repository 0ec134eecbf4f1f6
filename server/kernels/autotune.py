"""Autotuning: times the custom GEMM against ggml's once for each weight type and shape.

The results are cached on disk, so that a restart chooses the same kernels and gives the same outputs.
"""

import json
import statistics
import time
from collections.abc import Callable

import numpy as np
from llvmlite import binding

from ..backend.numba_jit import open_cache_directory, read_cache_file, write_cache_file
from . import ggml
from .graph_hook import KernelHook

CACHE_DIRECTORY = open_cache_directory(__file__)
BENCHMARK_TOKEN_COUNTS = (1, 4, 32)
BENCHMARK_REPEATS = 3
MAX_TIME_RATIO = 1.25  # ggml must be this much faster to be chosen: timings are noisy, and its sums depend on the batch


class Autotuner:
    def __init__(self, isa_name: str, create_hook: Callable[[], KernelHook]) -> None:
        self._create_hook = create_hook
        self._path = CACHE_DIRECTORY and CACHE_DIRECTORY / f"{binding.get_host_cpu_name()}-{isa_name}.autotune"
        self._results: dict[str, bool] = json.loads((self._path and read_cache_file(self._path)) or b"{}")

    def prefers_custom_gemm(self, matrix: int, format_name: str) -> bool:
        """matrix is the address of a tensor that has both its original data and its packed copy."""
        column_count, row_count = ggml.view_tensor(matrix).ne[:2]
        key = f"{format_name} {column_count}x{row_count}"
        if key not in self._results:
            ratios = [self._measure_time_ratio(matrix, token_count) for token_count in BENCHMARK_TOKEN_COUNTS]
            self._results[key] = statistics.geometric_mean(ratios) < MAX_TIME_RATIO
            if self._path:
                write_cache_file(self._path, json.dumps(self._results).encode())
        return self._results[key]

    def _measure_time_ratio(self, matrix: int, token_count: int) -> float:
        """Return the custom GEMM's time over ggml's, in one thread's CPU time, which other processes do not add to."""
        column_count, row_count = map(int, ggml.view_tensor(matrix).ne[:2])
        hook = self._create_hook()
        with ggml.GraphBuilder(8 * token_count * (row_count + 4 * column_count) + (64 << 20)) as builder:
            activations = np.ones((token_count, column_count), np.float32)
            x = builder.add_constant(ggml.F32, activations.shape, activations)
            custom_node, ggml_node = (builder.add_node("mul_mat", matrix, x) for _ in range(2))
            min_seconds = {builder.build_graph(node): float("inf") for node in (custom_node, ggml_node)}
            for graph in list(min_seconds) * BENCHMARK_REPEATS:
                hook.visit_node(custom_node)  # also invalidates the quantized activations of the last run
                start_time = time.thread_time()
                builder.run(graph, 1)
                min_seconds[graph] = min(min_seconds[graph], time.thread_time() - start_time)
        custom_seconds, ggml_seconds = min_seconds.values()
        return custom_seconds / ggml_seconds
