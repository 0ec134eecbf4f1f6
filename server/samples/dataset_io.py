"""File I/O for `tokenweir transform`: JSON Lines input in batches, and output that is published atomically."""

import codecs
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from ..errors import StartupError

WriteLines = Callable[[bytes], object]  # takes complete JSON lines

BATCH_BYTES = 256 << 10
MAX_LINE_BYTES = 64 << 20
STDIO_PATH = Path("-")  # stdin or stdout


@dataclass
class RecordBatch:
    first_record_index: int  # blank lines do not count as records
    records: list[bytes] = field(default_factory=list)
    line_numbers: list[int] = field(default_factory=list)  # one for each record
    byte_count: int = 0  # input bytes consumed


def read_batches(file: BinaryIO, max_records: int) -> Iterator[RecordBatch]:
    batch = RecordBatch(0)
    for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
        if len(line) > MAX_LINE_BYTES:
            raise StartupError(f"Line {line_number} is longer than the limit of {MAX_LINE_BYTES >> 20} MiB.")
        batch.byte_count += len(line)
        if record := line.removeprefix(codecs.BOM_UTF8).strip():  # files joined by `cat` have a BOM each
            batch.records.append(record)
            batch.line_numbers.append(line_number)
        if batch.byte_count >= BATCH_BYTES or len(batch.records) >= max_records:
            yield batch
            batch = RecordBatch(batch.first_record_index + len(batch.records))
    yield batch


@contextmanager
def open_output(path: Path) -> Iterator[WriteLines]:
    """Yield a function that writes JSON lines to `path`, converted to Parquet if its suffix is .parquet."""
    if path.suffix.lower() != ".parquet":
        with _open_atomically(path) as file:
            yield file.write
        return
    try:
        from .parquet import open_parquet_writer
    except ImportError:
        raise StartupError("Parquet needs an extra: pip install '.[parquet]' in tokenweir's clone") from None
    with _open_atomically(path) as file, open_parquet_writer(file) as write:
        yield write


@contextmanager
def _open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` on success. Stdout, pipes and devices are written directly."""
    if path == STDIO_PATH:
        with open(1, "wb", closefd=False) as file:
            yield file
        return
    # A pipe or a device must not be replaced, nor the file that standard output appends to.
    if (path.exists() and not path.is_file()) or str(path.parent) in ("/dev", "/dev/fd"):
        with path.open("ab") as file:
            yield file
        return
    resolved_path = path.resolve()
    temporary_path = resolved_path.with_name(f".tokenweir-{secrets.token_hex(4)}.partial")
    try:
        with temporary_path.open("xb") as file:
            with suppress(FileNotFoundError):
                temporary_path.chmod(resolved_path.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(resolved_path)
    except OSError as error:
        if error.filename == str(temporary_path):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            temporary_path.unlink()
