"""Read the tensors of a safetensors checkpoint in chunks of rows, through a memory map."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from ...errors import StartupError
from ..gguf_header import check_size, make_corrupt_file_error
from ..hf_config import read_json
from ..model_selection import WEIGHT_PATTERNS, filter_by_patterns

Float32Array = NDArray[np.float32]

NUMPY_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
CHUNK_VALUES = 1 << 18


@dataclass(frozen=True)
class Tensor:
    stored: LocalTensor
    transposed: bool = False
    row_order: NDArray[np.intp] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[::-1] if self.transposed else self.stored.shape

    def iter_chunks(self) -> Iterator[Float32Array]:
        """Yield the tensor as float32 chunks of about CHUNK_VALUES values, transposed and reordered as configured."""
        values = self.stored.mmap_bytes().view(NUMPY_DTYPES[self.stored.dtype]).reshape(self.stored.shape)
        values = values.T if self.transposed else values
        rows_per_chunk = max(1, CHUNK_VALUES // math.prod(self.shape[1:]))
        for start in range(0, len(values), rows_per_chunk):
            rows = slice(start, start + rows_per_chunk)
            chunk = np.ascontiguousarray(values[rows if self.row_order is None else self.row_order[rows]])
            if self.stored.dtype == "BF16":  # the upper half of a float32
                yield (chunk.astype(np.uint32) << 16).view(np.float32)
            else:
                yield chunk.astype(np.float32)


def read_tensors(directory: Path, files: Sequence[str]) -> dict[str, LocalTensor]:
    # As in transformers, a single file takes precedence over shards, and the index lists the shards to read.
    shards = sorted(set(read_json(directory / "model.safetensors.index.json").get("weight_map", {}).values()))
    weight_files = (
        filter_by_patterns(files, WEIGHT_PATTERNS[:1]) or shards or filter_by_patterns(files, WEIGHT_PATTERNS)
    )
    tensors: dict[str, LocalTensor] = {}
    for name in weight_files:
        if name not in files:
            raise StartupError(f"{directory / name} is missing.")
        try:
            file_tensors = SafetensorsLocal(directory / name).tensors
        except ValueError as error:
            raise make_corrupt_file_error(directory / name, "is truncated, or is not a safetensors file") from error
        end_offsets = (tensor.data_range.offset + tensor.data_range.size for tensor in file_tensors.values())
        check_size(directory / name, max(end_offsets, default=0))
        tensors |= file_tensors
    return tensors
