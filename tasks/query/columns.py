"""Measure, choose and make the columns that the readers of a query pass to each other."""

import math
from collections.abc import Container, Iterator, Sequence

import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.arrays import Integers
from shardmill.storage.columns.batches import join, take_column
from shardmill.storage.columns.conform import conform
from shardmill.storage.columns.encode import shape_rows
from shardmill.storage.columns.types import Record, Scalar, Schema, Tensor, Type, nullable
from shardmill.tasks.readers.base import Rows
from shardmill.tasks.readers.row_sources import RowSources, joined_sources

_USUAL_BYTES = 32  # Of a value whose size varies.


def row_bytes(kind: Type) -> int:
    """Estimate the bytes in one row of a type."""
    match kind:
        case Record(fields):
            return sum(row_bytes(field) for _, field in fields)
        case Tensor(element, shape):
            return row_bytes(element) * math.prod(shape)
        case Scalar():
            try:
                return max(1, kind.arrow.bit_width // 8)
            except ValueError:
                pass
    return _USUAL_BYTES


def widest_row(column: pa.Array) -> int:
    """Estimate the bytes of a column's largest row."""
    arrow = column.type
    if pa.types.is_struct(arrow):
        return sum(map(widest_row, column.flatten()))
    mean = column.nbytes / max(1, len(column))
    is_bytes = arrow in (pa.large_string(), pa.large_binary())
    if len(column) and (is_bytes or pa.types.is_large_list(arrow)):
        offsets = np.frombuffer(column.buffers()[1], np.int64, len(column) + 1, column.offset * 8)
        sizes = np.diff(offsets)
        mean *= sizes.max() / sizes.mean() if sizes.any() else 1
    return math.ceil(mean)


def subset(schema: Schema, names: Container[str]) -> Schema:
    """Return the named columns or, if there are none, the smallest, by which to count the rows."""
    fields = [field for field in schema.fields if field[0] in names]
    return Record(tuple(fields or sorted(schema.fields, key=lambda field: row_bytes(field[1]))[:1]))


def null_column(kind: Type, count: int) -> pa.Array:
    """Make a column of nulls. With no rows it has exactly this type, and otherwise its nullable form."""
    if count:
        return conform(pa.nulls(count), nullable(kind))
    if isinstance(kind, Tensor):
        return shape_rows(null_column(kind.element, 0), 0, kind.shape)
    if isinstance(kind, Record):
        return arrays.record({name: null_column(field, 0) for name, field in kind.fields}, 0)
    return conform(pa.nulls(0), kind)


def source_column(runs: Sequence[tuple[str, int]]) -> pa.Array:
    """Make the `_source` column of a batch from its runs."""
    return RowSources.of(runs).column()


def concatenated(batches: list[Rows]) -> Rows:
    """Join batches of one schema, with their sources and gaps."""
    starts = np.cumsum([0, *(len(each.batch) for each in batches)])
    gaps = np.unique(np.concatenate([each.gaps + at for each, at in zip(batches, starts, strict=False)]))
    return Rows(join([each.batch for each in batches]), joined_sources(batches), gaps)


def divided(rows: Integers, edges: Integers) -> Iterator[tuple[int, Integers]]:
    """Yield each interval that holds some of the ascending rows, with those rows counted from its start."""
    places = rows.searchsorted(edges)
    for number in np.flatnonzero(np.diff(places)).tolist():
        yield number, rows[places[number] : places[number + 1]] - edges[number]


def take_rows(batch: pa.RecordBatch, rows: np.ndarray) -> pa.RecordBatch:
    """Take these rows of every column."""
    columns = [take_column(column, rows) for column in batch.columns]
    return pa.RecordBatch.from_arrays(columns, schema=batch.schema)


def is_text(column: pa.Array) -> bool:
    """Tell whether each row of a column is one text or one name of an enum."""
    return column.type in (pa.string(), pa.large_string()) or pa.types.is_dictionary(column.type)


def distinct_values(column: pa.Array) -> tuple[pa.Array, Integers]:
    """Return the values that a column of text has, null included, and each row's place among them."""
    from pyarrow._compute import DictionaryEncodeOptions, call_function  # As in `arrays.take`.

    is_enum = pa.types.is_dictionary(column.type)
    options = DictionaryEncodeOptions("encode")
    coded = call_function("dictionary_encode", [column.indices if is_enum else column], options)
    values = call_function("take", [column.dictionary, coded.dictionary]) if is_enum else coded.dictionary
    return values, arrays.unwrap(coded.indices, np.int32).astype(np.int64)
