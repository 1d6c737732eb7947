"""Make record batches, regroup a stream of them, and take rows from them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.arrays import Integers, wrap
from shardmill.storage.columns.sizes import decoding_bytes

T = TypeVar("T")

_BATCH_OVERHEAD_BYTES = 1024


def batch_of(columns: Mapping[str, pa.Array], count: int = 0) -> pa.RecordBatch:
    """Make a batch of these columns. If there are none, it has `count` rows."""
    if not columns:
        return pa.RecordBatch.from_arrays([pa.nulls(count)], [""]).select([])
    return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))


def columns_of(batch: pa.RecordBatch) -> dict[str, pa.Array]:
    """Return a batch's columns by name."""
    return dict(zip(batch.schema.names, batch.columns, strict=True))


def empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def join(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    """Concatenate batches of one schema. A single one is not copied."""
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


def group_small(stream: Iterable[T], nbytes: int, batch: Callable[[T], pa.RecordBatch]) -> Iterator[list[T]]:
    """Group consecutive items until their batches hold about `nbytes`. A large one is a group alone."""
    held: list[T] = []
    held_bytes = 0
    for item in stream:
        # A slice keeps its whole buffer alive, so that is the size that bounds memory.
        size = batch(item).get_total_buffer_size() + _BATCH_OVERHEAD_BYTES
        if held and held_bytes + size > nbytes:
            yield held
            held, held_bytes = [], 0
        held.append(item)
        held_bytes += size
        if held_bytes > nbytes * 0.7:  # Not holding it back keeps it in the processor's cache.
            yield held
            held, held_bytes = [], 0
    if held:
        yield held


def join_small(stream: Iterable[pa.RecordBatch], nbytes: int) -> Iterator[pa.RecordBatch]:
    """Join small batches of one schema up to about `nbytes`. Larger ones pass without a copy."""
    return map(join, group_small(stream, nbytes, lambda batch: batch))


def in_slices(batch: pa.RecordBatch, nbytes: int) -> Iterator[pa.RecordBatch]:
    """Cut a large batch into views of about `nbytes` each, counting dictionaries as if decoded."""
    added = sum(map(decoding_bytes, batch.columns)) if _is_encoded(batch.schema) else 0
    if batch.get_total_buffer_size() + added < 2 * nbytes:
        return iter([batch])
    step = max(1, len(batch) * nbytes // max(1, batch.nbytes + added))
    return (batch.slice(start, step) for start in range(0, len(batch), step))


def _is_encoded(fields: Iterable[pa.Field]) -> bool:
    return any(
        isinstance(arrow, pa.DictionaryType | pa.RunEndEncodedType)
        or (arrow.num_fields and _is_encoded(map(arrow.field, range(arrow.num_fields))))
        for arrow in (field.type for field in fields)
    )


def rebatch(stream: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """Regroup batches of one schema into batches of `size` rows. Only those that span two are copied."""
    held: list[pa.RecordBatch] = []
    lacking = size
    for batch in stream:
        while len(batch) >= lacking:
            yield join([*held, batch.slice(0, lacking)])
            batch, held, lacking = batch.slice(lacking), [], size
        if len(batch):
            held.append(batch)
            lacking -= len(batch)
    if held:
        yield join(held)


def take_column(column: pa.Array, rows: Integers) -> pa.Array:
    """Take rows of a column. Arrow's `take` copies an array's elements one by one."""
    if (
        len(rows)
        and 0 <= rows[0] == rows[-1] + 1 - len(rows) <= len(column) - len(rows)
        and (np.diff(rows) == 1).all()
    ):
        return pa.concat_arrays([column.slice(rows[0], len(rows))])  # A copy, so that the rest can be freed.
    arrow = column.type
    if not column.null_count and pa.types.is_struct(arrow):
        fields = {field.name: take_column(column.field(i), rows) for i, field in enumerate(arrow)}
        return arrays.record(fields, len(rows))
    shape = arrays.fixed_shape(arrow)
    cells = arrays.fixed_values(column, len(shape))
    is_whole = len(cells) == len(column) * math.prod(shape) > 0 and not cells.null_count
    if not is_whole or not pa.types.is_primitive(cells.type) or pa.types.is_boolean(cells.type):
        return arrays.take(column, rows)
    taken = arrays.unwrap(cells, f"V{cells.type.byte_width}").reshape(len(column), -1).take(rows, axis=0)
    return arrays.fixed_rows(wrap(taken, cells.type), shape)
