"""The graph hook of the start-up self-check, which runs the same batches on ggml's kernels and on the custom ones.

A model amplifies rounding differences, so its outputs can be compared only loosely. The hook makes the check sharper:

- It replays the first run's MoE routing in the second, since rounding can flip a near tie between two experts.
- It compares each custom attention node with numpy, on that node's own inputs.
- It can narrow the attention masks to a few positions, since a real sliding window's edge is thousands of tokens away.
"""

import ctypes
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import ggml
from .attention_metadata import MASKED_F16

MIN_WINDOW_RADIUS = 3  # positions on each side of a query that a narrowed mask leaves visible


class CheckHook:
    """Passes each node to visit_node. With record_routing it appends each MoE routing to self.routing."""

    data = 0

    def __init__(
        self, visit_node: Callable[[int], None], *, record_routing: bool = False, replayed_routing: Iterable[bytes] = ()
    ) -> None:
        self.routing: list[bytes] = []
        self.attention_errors: list[float] = []  # of each custom attention node's worst query, relative
        self._visit_node, self._record_routing = visit_node, record_routing
        self._replayed_routing = iter(replayed_routing)
        self._functions: list[Any] = []  # keeps alive the callbacks that nodes point to
        self._eval_callback = ggml.EVAL_CALLBACK(self._on_node)
        self.callback = ctypes.cast(self._eval_callback, ctypes.c_void_p).value

    def finish_batch(self) -> None:
        pass

    def _on_node(self, address: int, before_compute: bool, _: int) -> bool:
        """ggml calls again after it has computed a node for which the first call returned True."""
        node = ggml.view_memory(address, ggml.TENSOR)[0]
        if not before_compute:
            self.routing.append(ctypes.string_at(int(node["address"]), int(node["nb"][3] * node["ne"][3])))
            return True
        operation = int(node["op"])
        self._visit_node(address)
        if operation == ggml.FLASH_ATTN_EXT and node["op"] == ggml.CUSTOM:
            self._check_attention(address)
        elif operation == ggml.ARGSORT and (expert_order := next(self._replayed_routing, None)):
            self._replay_routing(address, expert_order)
        return self._record_routing and operation == ggml.ARGSORT

    def _set_function(self, address: int, function: Callable[[int, int, int, int], None]) -> None:
        """Make the node a custom operation, since the custom attention does not allow a split of the graph."""
        self._functions.append(callback := ggml.CUSTOM_FUNCTION(function))
        ggml.view_tensor(address).op = ggml.CUSTOM
        params = ggml.view_memory(address + ggml.OP_PARAMS_OFFSET, ggml.CUSTOM_PARAMS)[0]
        params["function"], params["thread_count"] = ctypes.cast(callback, ctypes.c_void_p).value, ggml.ALL_THREADS

    def _replay_routing(self, address: int, expert_order: bytes) -> None:
        def write_routing(node: int, thread: int, *_: int) -> None:
            if thread == 0:
                ctypes.memmove(int(ggml.view_tensor(node).address), expert_order, len(expert_order))

        self._set_function(address, write_routing)

    def _check_attention(self, address: int) -> None:
        params = ggml.view_memory(address + ggml.OP_PARAMS_OFFSET, ggml.CUSTOM_PARAMS)[0]
        kernel, scale = ggml.CUSTOM_FUNCTION(int(params["function"])), float(params["scale"])
        finished_threads, index = itertools.count(1), len(self.attention_errors)
        self.attention_errors.append(np.inf)  # stays if the comparison raises, which ctypes only prints

        def run_and_compare(node: int, thread: int, thread_count: int, workspace: int) -> None:
            kernel(node, thread, thread_count, workspace)
            if next(finished_threads) == thread_count:
                expected = compute_reference_attention(node, scale)
                difference = np.abs(_view_array(node, np.float32) - expected).max(axis=(2, 3))
                self.attention_errors[index] = (difference / (np.abs(expected).max(axis=(2, 3)) + 1e-6)).max()

        self._set_function(address, run_and_compare)


class MaskNarrower:
    """Gives each attention mask of a batch a short sliding window, of a different size, then calls visit_node.

    sequence_length is that of each sequence where attention is bidirectional, and None where it is causal.
    """

    def __init__(self, visit_node: Callable[[int], None], sequence_length: int | None) -> None:
        self._visit_node, self._sequence_length = visit_node, sequence_length
        self.masks: set[int] = set()  # those narrowed in this batch

    def visit_node(self, address: int) -> None:
        node = ggml.view_memory(address, ggml.TENSOR)[0]
        if node["op"] == ggml.FLASH_ATTN_EXT and (mask := int(node["src"][3])) and mask not in self.masks:
            if ggml.view_tensor(mask).op == ggml.NONE:  # an input, whose values are set already
                self._narrow_mask(mask, MIN_WINDOW_RADIUS + len(self.masks))
            self.masks.add(mask)
        self._visit_node(address)

    def _narrow_mask(self, mask: int, radius: int) -> None:
        rows = _view_array(mask, np.uint16)
        for index, row in enumerate(rows.reshape(-1, rows.shape[-1])):
            visible = np.flatnonzero(row != MASKED_F16)  # in order of position, since the context is new
            position = index % self._sequence_length if self._sequence_length else len(visible) - 1
            row[visible[np.abs(np.arange(len(visible)) - position) > radius]] = MASKED_F16


def _view_array(address: int, dtype: Any) -> NDArray[Any]:
    """Return a tensor's data with four axes, in numpy's order."""
    tensor = ggml.view_tensor(address)
    data = ggml.view_memory(tensor.address, np.uint8, ggml.call_function("ggml_nbytes", address))
    return np.ndarray(tuple(tensor.ne[::-1]), dtype, data, strides=tuple(tensor.nb[::-1]))


def compute_reference_attention(node: int, scale: float) -> NDArray[np.float32]:
    """Return the result of a FLASH_ATTN_EXT node, by slice of the batch, query, head and channel."""
    q, k, v, mask, sinks, cell_lists = map(int, ggml.view_tensor(node).src[:6])
    masks, results = _view_array(mask, np.float16), []
    for index, queries in enumerate(_view_array(q, np.float32)):
        head_count, query_count, _ = queries.shape
        bias = masks[index % len(masks), 0, :query_count]
        cells = _view_array(cell_lists, np.int32)[0, 0, index] if cell_lists else np.arange(bias.shape[1])
        used = np.isfinite(bias).any(axis=0) & (cells >= 0)
        keys, values = (_view_array(cache, np.float16)[0][:, cells[used]].astype(np.float32) for cache in (k, v))
        keys, values = (np.repeat(cache, head_count // len(cache), axis=0) for cache in (keys, values))
        scores = queries @ keys.transpose(0, 2, 1) * scale + bias[:, used]
        sink_scores = _view_array(sinks, np.float32).reshape(-1, 1, 1) if sinks else np.float32(-1e30)
        max_scores = np.maximum(scores.max(axis=2, keepdims=True, initial=-np.inf), sink_scores)
        weights = np.exp(scores - max_scores)
        weights /= weights.sum(axis=2, keepdims=True) + np.exp(sink_scores - max_scores)
        results.append((weights @ values).transpose(1, 0, 2))
    return np.stack(results)
