"""Parquet settings that suit tensors."""

import base64
import functools
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.storage.columns.compare import identical
from shardmill.storage.columns.conform import conform, type_of
from shardmill.storage.dataset.parquet_encodings import choose_encoding
from shardmill.storage.dataset.parquet_tensors import TensorWriter, is_mostly_tensors
from shardmill.storage.errors import UsageError

_CELLS_AT_ONCE = 1 << 18  # Encoding or decoding takes over ten bytes for each, even for a pixel.
_CELLS_IN_A_STEP = 8192
_ELEMENT = ".list.element"


def open_writer(
    target: pa.NativeFile, schema: pa.Schema, compression: str, first: pa.RecordBatch | None = None
) -> pq.ParquetWriter:
    """Open a writer whose encodings suit the columns' types and the values of the `first` batch."""
    encodings = {}
    for field in schema:
        column = pa.nulls(0, field.type) if first is None else first[field.name]
        for (path, _), cells in zip(parquet_leaves(field.name, field.type), _leaves(column), strict=True):
            encodings[path] = choose_encoding(cells, compression, is_element=_ELEMENT in path)
    has_tensors = first is not None and is_mostly_tensors(pa.Table.from_batches([first]), len(encodings))
    return (TensorWriter if has_tensors else pq.ParquetWriter)(
        target,
        schema,
        compression=compression,
        use_dictionary=[path for path, encoding in encodings.items() if not encoding],
        write_statistics=[path for path in encodings if _ELEMENT not in path],
        column_encoding={path: encoding for path, encoding in encodings.items() if encoding},
        write_batch_size=_CELLS_IN_A_STEP,
        max_rows_per_page=_CELLS_AT_ONCE,
    )


def _leaves(column: pa.Array) -> Iterator[pa.Array]:
    """Yield the cells of each of a column's `parquet_leaves`."""
    if isinstance(column, pa.ExtensionArray):
        yield from _leaves(column.storage)
    elif pa.types.is_struct(column.type):
        for place in range(column.type.num_fields):
            yield from _leaves(column.field(place))
    elif column.type.num_fields == 1:
        yield from _leaves(column.values)
    else:
        yield column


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
        yield from parquet_leaves(path + _ELEMENT, arrow.field(0).type)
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
