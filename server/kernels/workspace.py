"""The workspace: the state and scratch memory of the kernels of one llama.cpp context.

Compiled code is cached on disk, so it may hold no address. It reaches all memory from the WORKSPACE record.
"""

import contextlib
import mmap

import numpy as np

from .codegen import define_pointer_cast
from .ggml import CUSTOM_PARAMS, TENSOR

MAP_NORESERVE, MADV_HUGEPAGE = 0x4000, 14  # Linux's values. Which names mmap has depends on how Python was built.
MAX_GGML_TYPES = 64
MAX_ATTENTION_MASKS = 8  # in a graph, and as many KV caches. A model with sliding-window layers has at least two.
SYNC_SLOT_BYTES = 128  # two cache lines, since a core fetches them in pairs

WORKSPACE = np.dtype(
    [
        ("sync_slots", "i8"),  # for each thread, SYNC_SLOT_BYTES: its work range, then its barrier counter
        ("scratch", "i8"),  # for each thread, scratch_bytes
        ("scratch_bytes", "i8"),
        ("max_cells", "i8"),  # KV cells that attention may read
        ("max_batch_tokens", "i8"),
        ("thread_count", "i8"),
        ("previous_nodes", "i8", 2),  # the last node that the hook visited, and the one before it
        # The addresses of compiled kernels. 0 leaves the operation to ggml.
        ("rms_norm_kernel", "i8"),
        ("attention_kernel", "i8"),
        ("gemm_kernels", "i8", MAX_GGML_TYPES),  # by the weights' type
        ("attention_metadata", "i8", MAX_ATTENTION_MASKS),
        ("write_logs", "i8", MAX_ATTENTION_MASKS),
        ("mask_count", "i8"),  # masks that the hook has visited
        ("visit_count", "i8"),  # nodes that the hook has visited: constant while a graph runs, so it identifies the run
        ("ggml_node_count", "i8"),  # visits of a matmul or attention node that was left to ggml
        ("zeroed_source", "i8"),  # a released matrix that a node left to ggml reads, or 0
    ]
)

tensor_at, custom_params_at, workspace_at = map(define_pointer_cast, (TENSOR, CUSTOM_PARAMS, WORKSPACE))


def reserve_memory(size_bytes: int, huge_pages: bool = False) -> mmap.mmap:
    """Map zeroed memory that becomes resident only where it is touched."""
    memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    if huge_pages:
        with contextlib.suppress(OSError):  # Linux may be built without huge pages
            memory.madvise(MADV_HUGEPAGE)
    return memory


def get_address(memory: mmap.mmap) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
