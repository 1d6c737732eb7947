"""Parquet settings that suit tensors."""

import base64
import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.storage.columns.arrays import unwrap
from shardmill.storage.columns.compare import identical
from shardmill.storage.columns.conform import conform, type_of
from shardmill.storage.dataset.bounds import stored_dtype
from shardmill.storage.errors import UsageError

_CELLS_AT_ONCE = 1 << 18  # Encoding or decoding takes over ten bytes for each, even for a pixel.
_SAMPLE_ROWS = 4096


def open_writer(
    target: pa.NativeFile, schema: pa.Schema, compression: str, first: pa.RecordBatch | None = None
) -> pq.ParquetWriter:
    """Open a writer whose encodings suit the columns' types and the `first` batch.

    Plain columns get statistics, and a dictionary unless their numbers rarely repeat. The elements of arrays
    are encoded by their type.
    """
    leaves = [leaf for field in schema for leaf in parquet_leaves(field.name, field.type)]
    plain = {path for path, _ in leaves if ".list.element" not in path}
    encodings = {path: _encoding(arrow, compression) for path, arrow in leaves if path not in plain}
    if first is not None:
        encodings |= {name: "PLAIN" for name in schema.names if _rarely_repeats(first[name])}
    return pq.ParquetWriter(
        target,
        schema,
        compression=compression,
        use_dictionary=[path for path, _ in leaves if not encodings.get(path)],
        write_statistics=sorted(plain),
        column_encoding={path: encoding for path, encoding in encodings.items() if encoding},
    )


def _rarely_repeats(column: pa.Array) -> bool:
    """Whether these numbers would overflow a dictionary, which takes as long as the rest of their writing."""
    if len(column) < _SAMPLE_ROWS or not stored_dtype(column.type) or column.type.bit_width < 32:
        return False
    sample = np.sort(unwrap(column, f"u{column.type.byte_width}")[:: len(column) // _SAMPLE_ROWS])
    return bool(np.count_nonzero(sample[1:] == sample[:-1]) < len(sample) // 100)


def _encoding(arrow: pa.DataType, compression: str) -> str | None:
    """For the elements of an array. None stands for a dictionary."""
    # Parquet stores a small integer in four bytes, and an enum without a dictionary loses its order.
    if arrow in (pa.int8(), pa.uint8()) or pa.types.is_dictionary(arrow):
        return None
    if arrow in (pa.int16(), pa.uint16()):
        return "DELTA_BINARY_PACKED"
    # Floats compress better byte by byte. DuckDB cannot read that for float16.
    is_split = arrow in (pa.float32(), pa.float64()) and compression != "none"
    return "BYTE_STREAM_SPLIT" if is_split else "PLAIN"


def check_types(schema: pa.Schema) -> None:
    """Refuse, before any work is done, a column that Parquet has no type for."""
    for field in schema if not _is_writable(schema) else ():
        if not _is_writable(pa.schema([field])):
            raise UsageError(
                f"Parquet cannot hold the column {field.name!r} ({field.type}): "
                "use --format arrow, or --exclude it"
            )


def _is_writable(schema: pa.Schema) -> bool:
    try:
        pq.ParquetWriter(pa.MockOutputStream(), schema).close()
    except (pa.ArrowException, OSError):
        return False
    return True


def write_row_group(writer: pq.ParquetWriter, batch: pa.RecordBatch) -> None:
    _check_values(batch)
    table = pa.Table.from_arrays(list(map(_in_steps, batch.columns)), schema=batch.schema)
    writer.write_table(table, row_group_size=len(batch))


def _in_steps(column: pa.Array) -> pa.Array | pa.ChunkedArray:
    """The writer encodes one chunk at a time."""
    if (nbytes := column.get_total_buffer_size()) <= _CELLS_AT_ONCE:
        return column
    step = max(1, len(column) * _CELLS_AT_ONCE // nbytes)
    return pa.chunked_array([column.slice(row, step) for row in range(0, len(column), step)], column.type)


def _check_values(batch: pa.RecordBatch) -> None:
    """Parquet counts dates in days and has no unit of seconds, so it cannot hold every such value."""
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if _may_not_fit(column.type) and not _survives(column):
            raise UsageError(
                f"Parquet cannot hold all the times in the column {name!r} exactly: use --format arrow"
            )


@functools.lru_cache(maxsize=4096)
def _may_not_fit(arrow: pa.DataType) -> bool:
    return any(
        pa.types.is_date64(leaf) or (pa.types.is_timestamp(leaf) and leaf.unit == "s")
        for _, leaf in parquet_leaves("", arrow)
    )


def _survives(column: pa.Array) -> bool:
    target = pa.BufferOutputStream()
    try:
        pq.write_table(pa.table([column], ["column"]), target, compression="none")
        found = pq.ParquetFile(target.getvalue()).read(use_threads=False)[0].combine_chunks()
    except pa.ArrowInvalid:
        return False
    kind = type_of(column)
    return identical(conform(found, kind), conform(column, kind), kind)


def parquet_leaves(path: str, arrow: pa.DataType) -> Iterator[tuple[str, pa.DataType]]:
    """Yield the path and type of each column that Parquet stores for a field."""
    if isinstance(arrow, pa.BaseExtensionType):
        yield from parquet_leaves(path, arrow.storage_type)
    elif pa.types.is_struct(arrow):
        for field in arrow:
            yield from parquet_leaves(f"{path}.{field.name}", field.type)
    elif arrow.num_fields == 1:
        yield from parquet_leaves(f"{path}.list.element", arrow.field(0).type)
    else:
        yield path, arrow


def read_row_groups(
    file: pa.NativeFile, numbers: Iterable[int], columns: Sequence[str] | None
) -> Iterator[pa.RecordBatch]:
    reader = pq.ParquetFile(file)
    for number in numbers:
        group = reader.metadata.row_group(number)
        cells = max(group.column(place).num_values for place in range(group.num_columns))
        step = max(1, group.num_rows * _CELLS_AT_ONCE // max(1, cells))
        batches = list(reader.iter_batches(step, [number], columns, use_threads=False))
        batch = batches[0] if len(batches) == 1 else pa.concat_batches(batches)
        yield batch if columns is None else batch.select(columns)


def describe_row_groups(file: pa.NativeFile) -> tuple[pa.Schema, list[int]]:
    """The schema as it was written, which reading alters in small ways, and each row group's rows."""
    metadata = pq.read_metadata(file)
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(metadata.metadata[b"ARROW:schema"])))
    return schema, [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]
