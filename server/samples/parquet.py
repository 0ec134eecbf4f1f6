"""Convert JSON lines to Parquet, one row group at a time. Requires the `parquet` extra."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import pyarrow
import pyarrow.json
import pyarrow.parquet

from ..errors import StartupError

ROW_GROUP_BYTES = 8 << 20  # JSON bytes per row group


@contextmanager
def open_parquet_writer(file: BinaryIO) -> Iterator[Callable[[bytes], None]]:
    """Yield a function that appends JSON lines to `file` as Parquet. The first row group determines the schema."""
    buffer = bytearray()
    writer: Any = None

    def flush() -> None:
        nonlocal writer
        read_options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(buffer) + 1)
        parse_options = writer and pyarrow.json.ParseOptions(
            explicit_schema=writer.schema, unexpected_field_behavior="error"
        )
        try:
            table = pyarrow.json.read_json(pyarrow.BufferReader(bytes(buffer)), read_options, parse_options)
        except pyarrow.ArrowException as error:
            raise StartupError(f"Parquet needs the same fields and types in every sample: {error}") from None
        if not writer:
            schema = pyarrow.schema(
                [column.with_type(_get_column_type(column.name, column.type)) for column in table.schema]
            )
            writer = pyarrow.parquet.ParquetWriter(file, schema, compression="zstd")
        writer.write_table(table.cast(writer.schema))
        buffer.clear()

    def write(lines: bytes) -> None:
        buffer.extend(lines)
        if len(buffer) >= ROW_GROUP_BYTES:
            flush()

    try:
        yield write
        if buffer:
            flush()
    finally:
        if writer:
            writer.close()


def _get_column_type(name: str, inferred_type: Any) -> Any:
    """Return the column's type. Grid and perplexity columns may be empty in the first row group, so theirs is fixed."""
    if name.endswith("_grids"):
        return pyarrow.list_(pyarrow.list_(pyarrow.int64()))
    return pyarrow.float64() if name.endswith("perplexity") else inferred_type
