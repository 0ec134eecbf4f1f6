"""Finds a model's weight matrices by graph inspection, packs them, and releases llama.cpp's copy of each."""

import ctypes
import mmap
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from . import ggml
from .autotune import Autotuner
from .gemm import L2_BLOCK_BYTES
from .graph_hook import KernelHook
from .isa import ISAS, MAX_LANES
from .moe import MAX_EXPERTS
from .weight_formats import BLOCK_SIZE, PANEL_VECTORS, WEIGHT_FORMATS
from .weight_packing import get_packed_bytes, pack_rows
from .workspace import get_address, reserve_memory, round_up

FORMAT_NAMES = {ggml.get_type_id(name): name for name in WEIGHT_FORMATS}
PACKING_CHUNK_WEIGHTS = 1 << 20  # with fewer the threads wait for the GIL, and more do not fit in the cache
HUGE_PAGE_BYTES = 2 << 20


class GraphInspector:
    """Collects the matrices that the custom GEMM supports, and the attention masks, from the nodes that it visits."""

    def __init__(self, include_experts: bool = False) -> None:
        self._include_experts = include_experts
        self.matrices: dict[int, bytes] = {}  # tensor address -> name
        self.masks: set[int] = set()

    def visit_node(self, node_address: int) -> None:
        node = ggml.view_memory(node_address, ggml.TENSOR)[0]
        if node["op"] in (ggml.MUL_MAT, ggml.MUL_MAT_ID):
            if self._supports_matrix(matrix := int(node["src"][0]), is_moe=node["op"] == ggml.MUL_MAT_ID):
                self.matrices[matrix] = ggml.get_tensor_name(matrix)
        elif node["op"] == ggml.FLASH_ATTN_EXT:
            mask = int(node["src"][3])
            if mask and ggml.view_tensor(mask).op == ggml.NONE:
                self.masks.add(mask)

    def _supports_matrix(self, matrix: int, is_moe: bool) -> bool:
        weights = ggml.view_tensor(matrix)
        column_count, row_count, expert_count, outer_count = map(int, weights.ne)
        if weights.type not in FORMAT_NAMES or weights.op != ggml.NONE:
            return False
        if column_count % BLOCK_SIZE or 4 * column_count >= L2_BLOCK_BYTES:
            return False
        if not is_moe:
            return expert_count * outer_count == 1
        has_whole_panels = row_count % (PANEL_VECTORS * MAX_LANES) == 0  # so that each expert starts a panel
        return self._include_experts and expert_count <= MAX_EXPERTS and has_whole_panels


class PackedWeights:
    """Owns the packed copies of a model's matrices. The user_data of each packed tensor points to its copy."""

    def __init__(self, isa_name: str, candidates: dict[int, bytes], shards: list[str], thread_count: int) -> None:
        self.isa_name, self._isa = isa_name, ISAS[isa_name]
        self._file_offsets = {
            name: (path, offset) for path in shards for name, offset in ggml.read_tensor_offsets(path).items()
        }
        # A matrix that is in no file is an input of the graph.
        matrices = [matrix for matrix, name in candidates.items() if name in self._file_offsets]
        self.format_names = sorted(set(map(_get_format_name, matrices)))
        self.matrix_count = 0
        self._memory = reserve_memory(sum(map(self._get_size, matrices)) + 2 * HUGE_PAGE_BYTES, huge_pages=True)

        autotuner = Autotuner(
            isa_name, partial(self.create_hook, kv_cache_tokens=0, max_batch_tokens=1, thread_count=1)
        )
        address = round_up(get_address(self._memory), HUGE_PAGE_BYTES)
        with ThreadPoolExecutor(thread_count) as pool:
            for matrix in matrices:
                list(pool.map(partial(self._pack_chunk, matrix, address), self._split_rows(matrix)))
                weights = ggml.view_tensor(matrix)
                weights.user_data = address
                is_moe = weights.ne[2] > 1  # experts are not autotuned
                if is_moe or autotuner.prefers_custom_gemm(matrix, _get_format_name(matrix)):
                    _release_original(matrix)
                    address += self._get_size(matrix)
                    self.matrix_count += 1
                else:
                    weights.user_data = 0

    def create_hook(self, *, kv_cache_tokens: int, max_batch_tokens: int, thread_count: int) -> KernelHook:
        hook = KernelHook(
            self.isa_name,
            self.format_names,
            kv_cache_tokens=kv_cache_tokens,
            max_batch_tokens=max_batch_tokens,
            thread_count=thread_count,
        )
        hook.buffers.append(self._memory)
        return hook

    def _get_size(self, matrix: int) -> int:
        return get_packed_bytes(WEIGHT_FORMATS[_get_format_name(matrix)], self._isa, *_get_shape(matrix))

    def _split_rows(self, matrix: int) -> Iterator[range]:
        """Yield ranges of whole panels, each with about PACKING_CHUNK_WEIGHTS weights."""
        row_count, column_count = _get_shape(matrix)
        chunk_rows = max(1, PACKING_CHUNK_WEIGHTS // (column_count * self._isa.panel_rows)) * self._isa.panel_rows
        return (range(start, min(start + chunk_rows, row_count)) for start in range(0, row_count, chunk_rows))

    def _pack_chunk(self, matrix: int, packed_address: int, rows: range) -> None:
        """Reads the rows from the file, because llama.cpp may have repacked its own copy."""
        path, file_offset = self._file_offsets[ggml.get_tensor_name(matrix)]
        row_bytes = int(ggml.view_tensor(matrix).nb[1])
        data = np.fromfile(path, np.uint8, len(rows) * row_bytes, offset=file_offset + rows.start * row_bytes)
        packed = ggml.view_memory(packed_address, np.uint8, self._get_size(matrix))
        weight_format, (total_rows, _) = WEIGHT_FORMATS[_get_format_name(matrix)], _get_shape(matrix)
        pack_rows(weight_format, self._isa, data.reshape(len(rows), row_bytes), packed, rows.start, total_rows)


def _get_format_name(matrix: int) -> str:
    return FORMAT_NAMES[ggml.view_tensor(matrix).type]


def _get_shape(matrix: int) -> tuple[int, int]:
    """Return the row and column counts. The rows of an MoE's experts are concatenated."""
    column_count, row_count, expert_count, _ = map(int, ggml.view_tensor(matrix).ne)
    return expert_count * row_count, column_count


def _release_original(matrix: int) -> None:
    """Release the whole pages of llama.cpp's copy. Those of a mapped file come back on access, as in a row look-up."""
    weights = ggml.view_tensor(matrix)
    start = round_up(int(weights.address), mmap.PAGESIZE)
    end = int(weights.address + weights.nb[3]) // mmap.PAGESIZE * mmap.PAGESIZE
    if end > start:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
    if not ggml.is_file_mapped(matrix):
        weights["flags"] |= ggml.FLAG_ZEROED
