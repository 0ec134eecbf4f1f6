"""Validate a GGUF file's size against its header. The gguf package's reader takes seconds and imports numpy."""

import math
import mmap
import struct
from pathlib import Path
from typing import NamedTuple

from ..errors import StartupError

# ggml type id -> (values per block, bytes per block)
GGML_BLOCK_SIZES = {
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34), 9: (32, 40),
    10: (256, 84), 11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210), 15: (256, 292), 16: (256, 66),
    17: (256, 74), 18: (256, 98), 19: (256, 50), 20: (32, 18), 21: (256, 110), 22: (256, 82), 23: (256, 136),
    24: (1, 1), 25: (1, 2), 26: (1, 4), 27: (1, 8), 28: (1, 8), 29: (256, 56), 30: (1, 2), 34: (256, 54),
    35: (256, 66), 39: (32, 17), 40: (64, 36), 41: (128, 18),
}  # fmt: skip
STRING, ARRAY = 8, 9  # GGUF metadata value types
# GGUF metadata value type -> size in bytes
SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}


class GgufHeader(NamedTuple):
    file_size: int  # at which the last tensor's data ends
    parameter_count: int
    architecture: str
    file_type: int | None  # llama.cpp's llama_ftype


def check_gguf(path: Path) -> GgufHeader:
    """Raise StartupError if `path` is missing, is not a GGUF file, or is shorter than its header declares."""
    if not path.exists():
        raise StartupError(f"{path} is missing. All shards of a split model must be in one directory.")
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise make_corrupt_file_error(path, "is not a GGUF file")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                header = _parse_header(_HeaderReader(data))
            except (struct.error, LookupError, ArithmeticError) as error:
                raise make_corrupt_file_error(path, "is truncated or corrupt: its header cannot be read") from error
    check_size(path, header.file_size)
    return header


def check_size(path: Path, expected_size: int) -> None:
    if (size := path.stat().st_size) < expected_size:
        raise make_corrupt_file_error(path, f"is truncated: it has {size:,} of {expected_size:,} bytes")


def make_corrupt_file_error(path: Path, problem: str) -> StartupError:
    """Build the error for an unreadable model file, with a remedy for a Git LFS pointer or a hub cache entry."""
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            return StartupError(f"{path} is only a Git LFS pointer. Run `git lfs pull` in its directory.")
    # In the hub cache `path` is a symlink. Deleting only the link would restore the same corrupt blob.
    remedy = f"Delete {path.resolve()} to download it again." if path.resolve().parent.name == "blobs" else ""
    return StartupError(f"{path} {problem}. {remedy}".strip())


class _HeaderReader:
    """A sequential little-endian reader of a GGUF header."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.offset = data, 0

    def read(self, struct_format: str) -> tuple[int, ...]:
        values = struct.unpack_from(f"<{struct_format}", self.data, self.offset)
        self.offset += struct.calcsize(f"<{struct_format}")
        return values

    def skip_values(self, value_type: int, count: int = 1) -> None:
        if value_type != STRING:
            self.offset += SCALAR_BYTES[value_type] * count
            return
        unpack_length, data, offset = struct.Struct("<Q").unpack_from, self.data, self.offset
        for _ in range(count):
            offset += 8 + unpack_length(data, offset)[0]
        self.offset = offset


def _parse_header(reader: _HeaderReader) -> GgufHeader:
    _magic, _version, tensor_count, key_count = reader.read("IIQQ")
    alignment, data_size, parameter_count, architecture, file_type = 32, 0, 0, "", None
    for _ in range(key_count):
        key_offset = reader.offset
        reader.skip_values(STRING)
        key = reader.data[key_offset + 8 : min(reader.offset, key_offset + 64)]
        (value_type,) = reader.read("I")
        if key == b"general.alignment":
            (alignment,) = reader.read("I")
        elif key == b"general.file_type" and SCALAR_BYTES.get(value_type) == 4:
            (file_type,) = reader.read("I")
        elif key == b"general.architecture" and value_type == STRING:
            text_offset = reader.offset + 8
            reader.skip_values(STRING)
            architecture = reader.data[text_offset : min(reader.offset, text_offset + 64)].decode(errors="replace")
        else:
            reader.skip_values(*(reader.read("IQ") if value_type == ARRAY else [value_type]))
    for _ in range(tensor_count):
        reader.skip_values(STRING)
        (rank,) = reader.read("I")
        *shape, tensor_type, tensor_offset = reader.read(f"{min(rank, 4)}QIQ")
        block_size, block_bytes = GGML_BLOCK_SIZES.get(tensor_type, (1, 0))  # llama.cpp validates unknown types
        data_size = max(data_size, tensor_offset + math.prod(shape) // block_size * block_bytes)
        parameter_count += math.prod(shape)
    padding = -reader.offset % alignment if tensor_count else 0
    return GgufHeader(reader.offset + padding + data_size, parameter_count, architecture, file_type)
