"""Write and read the row groups of Parquet parts, in bounded memory and with every value kept."""

import base64
import functools
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.storage.columns.batches import empty_batch
from shardmill.storage.columns.compare import identical
from shardmill.storage.columns.conform import conform, type_of
from shardmill.storage.dataset.parquet_encodings import choose_encoding
from shardmill.storage.dataset.parquet_tensors import TensorWriter, is_mostly_tensors
from shardmill.storage.errors import UsageError

_CELLS_AT_ONCE = 1 << 18  # Encoding or decoding takes over ten bytes for each, even for a pixel.
_CELLS_IN_A_STEP = 8192  # Arrow looks at the size of a page after each step.
_ELEMENT = ".list.element"


def open_writer(
    target: pa.NativeFile, schema: pa.Schema, compression: str, first: pa.RecordBatch | pa.Table | None = None
) -> pq.ParquetWriter:
    """Open a writer whose encodings suit the columns' types and the values of the `first` batch."""
    sample = _as_table(empty_batch(schema) if first is None else first)
    encodings = {}
    for field, chunks in zip(schema, sample.columns, strict=True):
        column = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
        for path, cells in _leaves(field.name, column):
            encodings[path] = choose_encoding(cells, compression, is_element=_ELEMENT in path)
    return (TensorWriter if is_mostly_tensors(sample, len(encodings)) else pq.ParquetWriter)(
        target,
        schema,
        compression=compression,
        use_dictionary=[path for path, encoding in encodings.items() if not encoding],
        write_statistics=[path for path in encodings if _ELEMENT not in path],
        column_encoding={path: encoding for path, encoding in encodings.items() if encoding},
        write_batch_size=_CELLS_IN_A_STEP,
        max_rows_per_page=_CELLS_AT_ONCE,
    )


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


def write_row_group(writer: pq.ParquetWriter, rows: pa.RecordBatch | pa.Table) -> None:
    """Write rows as one row group. Raises `UsageError` if Parquet would alter one of their times."""
    table = _as_table(rows)
    for field, column in zip(table.schema, table.columns, strict=True):
        if _may_not_fit(field.type) and not all(map(_survives, column.chunks)):
            raise UsageError(
                f"Parquet cannot hold all the times in the column {field.name!r} exactly: use --format arrow"
            )
    columns = [
        pa.chunked_array([piece for chunk in column.chunks for piece in _in_steps(chunk)], column.type)
        for column in table.columns
    ]
    writer.write_table(pa.Table.from_arrays(columns, schema=table.schema), row_group_size=len(table))


def _as_table(rows: pa.RecordBatch | pa.Table) -> pa.Table:
    return rows if isinstance(rows, pa.Table) else pa.Table.from_batches([rows])


def _in_steps(column: pa.Array) -> list[pa.Array]:
    """Cut a column into slices, since the writer's memory grows with the slice that it is encoding."""
    step = max(1, len(column) * _CELLS_AT_ONCE // max(1, column.get_total_buffer_size()))
    return (
        [column.slice(row, step) for row in range(0, len(column), step)] if step < len(column) else [column]
    )


@functools.lru_cache(maxsize=4096)
def _may_not_fit(arrow: pa.DataType) -> bool:
    """Whether a type has times that Parquet may alter, as it counts dates in days and has no seconds."""
    return any(
        pa.types.is_date64(leaf) or (pa.types.is_timestamp(leaf) and leaf.unit == "s")
        for _, leaf in parquet_leaves("", arrow)
    )


def _survives(column: pa.Array) -> bool:
    """Whether a column reads back from Parquet as it was written."""
    target = pa.BufferOutputStream()
    try:
        pq.write_table(pa.table([column], ["column"]), target, compression="none")
        found = pq.ParquetFile(target.getvalue()).read(use_threads=False)[0].combine_chunks()
    except pa.ArrowInvalid:
        return False
    kind = type_of(column)
    return identical(conform(found, kind), conform(column, kind), kind)


def parquet_leaves(path: str, arrow: pa.DataType) -> list[tuple[str, pa.DataType]]:
    """List the path and type of each column that Parquet stores for a field."""
    return [(leaf, cells.type) for leaf, cells in _leaves(path, pa.nulls(0, arrow))]


def _leaves(path: str, column: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    if isinstance(column, pa.ExtensionArray):
        yield from _leaves(path, column.storage)
    elif pa.types.is_struct(column.type):
        for place, field in enumerate(column.type):
            yield from _leaves(f"{path}.{field.name}", column.field(place))
    elif column.type.num_fields == 1:
        yield from _leaves(path + _ELEMENT, column.values)
    else:
        yield path, column


def read_row_groups(
    file: pa.NativeFile, numbers: Iterable[int], columns: Sequence[str] | None
) -> Iterator[pa.RecordBatch]:
    """Yield each of these row groups of a part as one batch."""
    reader = pq.ParquetFile(file)
    for number in numbers:
        group = reader.metadata.row_group(number)
        cells = max(group.column(place).num_values for place in range(group.num_columns))
        step = max(1, group.num_rows * _CELLS_AT_ONCE // max(1, cells))
        batches = list(reader.iter_batches(step, [number], columns, use_threads=False))
        batch = batches[0] if len(batches) == 1 else pa.concat_batches(batches)
        yield batch if columns is None else batch.select(columns)


def describe_row_groups(file: pa.NativeFile) -> tuple[pa.Schema, list[int]]:
    """Return the schema as it was written, which reading alters in small ways, and each row group's rows."""
    metadata = pq.read_metadata(file)
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(metadata.metadata[b"ARROW:schema"])))
    return schema, [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]
