"""Turn the data given to `write` into Arrow batches. No library is imported to tell what a thing is."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.batches import empty_batch, in_slices
from shardmill.storage.columns.foreign import adopt
from shardmill.storage.errors import InputError
from shardmill.storage.values import from_column, from_records, in_chunks, is_arrow, is_from
from shardmill.tasks.readers.base import BATCH_BYTES
from shardmill.writing.partitions import partitions_of, with_index_columns

_MOST_ROWS = 1 << 16
_IMMUTABLE = frozenset([type(None), bool, int, float, str, bytes])


def batches_of(data: Any, *, batched: bool = False) -> Iterator[pa.RecordBatch]:
    if batched:
        if isinstance(data, Mapping | str) or not any(
            hasattr(data, name) for name in ("__iter__", "__getitem__")
        ):
            raise InputError(f"batched=True takes an iterable of batches, not one {type(data).__name__}")
        for batch in data:
            yield from batches_of(_snapshot(batch))
    elif (partitions := partitions_of(data)) is not None:
        for partition in partitions:
            yield from batches_of(partition)
    elif is_from(data, "pandas") and hasattr(data, "iloc"):
        yield from _columns(_pandas_columns(data))
    elif is_from(data, "datasets") and not _is_transformed(data):
        yield from _hugging_face(data)
    elif is_arrow(data):
        yield from _arrow(data)
    elif isinstance(data, Mapping):
        yield from _columns(data)
    elif _is_unknown_frame(data):
        kind = f"{type(data).__module__.partition('.')[0]}.{type(data).__name__}"
        raise InputError(
            f"{kind} is not a kind of table that write knows: convert it to Arrow or pandas first"
        )
    elif hasattr(data, "__array__"):
        yield from _columns({"data": data})
    elif isinstance(data, str | bytes | os.PathLike):
        raise InputError("the data is text or a path, not rows: use convert for files")
    else:
        yield from _rows(data)


def is_in_memory(data: Any) -> bool:
    """Tell whether reading the data again is sure to give the same rows."""
    if isinstance(data, Sequence):  # Of rows or of tables, which may themselves be streams.
        return not (data and hasattr(data[0], "columns")) or all(map(is_in_memory, data))
    return isinstance(data, Mapping) or (hasattr(type(data), "shape") and hasattr(data, "__len__"))


def _is_unknown_frame(data: Any) -> bool:
    """Tell whether data has named columns, which neither an array nor its own iteration would keep."""
    kind = type(data)
    if hasattr(kind, "__dataframe__"):
        return True
    return hasattr(data, "columns") and any(hasattr(kind, name) for name in ("__array__", "dtypes", "iloc"))


def _is_transformed(dataset: Any) -> bool:
    return getattr(dataset, "format", {}).get("type") == "custom"


def _in_steps(take: Callable[[int], Iterable[pa.RecordBatch]]) -> Iterator[pa.RecordBatch]:
    """Yield what `take` gives, sizing each request by the last, until it gives fewer rows than asked."""
    count = 1
    while True:
        rows = nbytes = 0
        for batch in take(count):
            yield batch
            rows, nbytes = rows + len(batch), nbytes + batch.nbytes
        if rows < count:
            return
        count = max(1, min(count * 64, _MOST_ROWS, count * BATCH_BYTES // max(1, nbytes)))


def _arrow(data: Any) -> Iterator[pa.RecordBatch]:
    if isinstance(data, pa.RecordBatch | pa.Table):
        reader = pa.table(data).to_reader()
    elif hasattr(data, "__arrow_c_stream__") and not hasattr(data, "dtype") and not hasattr(data, "chunks"):
        reader = pa.RecordBatchReader.from_stream(data)
    else:
        column = pa.chunked_array(data if hasattr(data, "__arrow_c_stream__") else [pa.array(data)])
        is_table = pa.types.is_struct(column.type)
        reader = (pa.Table.from_struct_array(column) if is_table else pa.table({"data": column})).to_reader()
    with reader:
        yield adopt(empty_batch(reader.schema))
        for batch in reader:
            yield from map(adopt, in_slices(batch, BATCH_BYTES))


def _hugging_face(dataset: Any) -> Iterator[pa.RecordBatch]:
    if isinstance(dataset, Mapping):
        raise InputError(f"the data has the splits {', '.join(dataset)}: write one, such as data['train']")
    if dataset.features:
        yield adopt(empty_batch(dataset.features.arrow_schema))
    for table in dataset.with_format("arrow").iter(256):
        yield from _arrow(table.combine_chunks())


def _pandas_columns(frame: Any) -> dict[str, Any]:
    columns = {}
    for label, series in with_index_columns(frame).items():
        name = "/".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)
        if name in columns:
            raise InputError(f"two columns are named {name!r}: rename one")
        if series.dtype.name.startswith("period"):  # Arrow would hold only a count of periods since 1970.
            series = series.astype("string")
        columns[name] = series.sparse.to_dense() if hasattr(series, "sparse") else series
    return columns


def _columns(columns: Mapping[Any, Any]) -> Iterator[pa.RecordBatch]:
    lengths = dict(_lengths(columns, ""))
    if len(set(lengths.values())) > 1:
        short, long = (pick(lengths, key=lengths.__getitem__) for pick in (min, max))
        raise InputError(
            f"the column {short!r} has {lengths[short]:,} rows, but {long!r} has {lengths[long]:,}"
        )
    start, total = 0, max(lengths.values(), default=0)

    def take(count: int) -> list[pa.RecordBatch]:
        nonlocal start
        rows, start = slice(start, min(total, start + count)), min(total, start + count)
        return [adopt(pa.RecordBatch.from_struct_array(_column(columns, rows, "")))]

    return _in_steps(take)


def _lengths(column: Any, name: str) -> Iterator[tuple[str, int]]:
    if isinstance(column, Mapping):
        for key, inner in column.items():
            yield from _lengths(inner, f"{name}.{key}" if name else str(key))
    elif (
        isinstance(column, str | bytes)
        or not hasattr(column, "__getitem__")
        or not getattr(column, "ndim", 1)
    ):
        raise InputError(
            f"the column {name!r} is one value, not one for each row: put a single row in a list"
        )
    else:
        yield name, len(column)


def _column(column: Any, rows: slice, name: str) -> pa.Array:
    if isinstance(column, Mapping):
        fields = {
            str(key): _column(inner, rows, f"{name}.{key}" if name else str(key))
            for key, inner in column.items()
        }
        return arrays.record(fields, rows.stop - rows.start)
    return from_column(getattr(column, "iloc", column)[rows], name)


def _rows(data: Any) -> Iterator[pa.RecordBatch]:
    items: Iterator[Any]
    if isinstance(data, Iterable):
        items = iter(data)
    elif hasattr(data, "fetchone"):  # A database's cursor need not be iterable.
        items = iter(data.fetchone, None)
    elif hasattr(data, "__len__") and hasattr(data, "__getitem__"):  # As a torch dataset is.
        items = (data[row] for row in range(len(data)))
    else:
        raise InputError(
            f"{type(data).__name__} is no array, table or iterable of rows, and has no __arrow_c_stream__"
        )
    first = list(itertools.islice(items, 1))
    items = itertools.chain(first, items)
    if first and (isinstance(first[0], pa.RecordBatch) or hasattr(first[0], "columns")):
        return batches_of(items, batched=True)
    names = [column[0] for column in getattr(data, "description", None) or () if isinstance(column, tuple)]
    rows = (_row(item, names) for item in (items if isinstance(data, Sequence) else map(_snapshot, items)))
    return _in_steps(lambda count: map(from_records, in_chunks(list(itertools.islice(rows, count)))))


def _row(item: Any, names: Sequence[str]) -> Mapping[Any, Any]:
    """Turn one item into a dict of its columns. `names` are those of a database cursor, if any."""
    if isinstance(item, dict | Mapping):
        return item
    if names or isinstance(item, tuple):
        fields = getattr(item, "_fields", names) or [f"column_{place + 1}" for place in range(len(item))]
        if len(set(fields)) < len(fields):
            raise InputError(f"two of the columns {', '.join(fields)} have one name: rename one")
        return dict(zip(fields, item, strict=True))
    if dataclasses.is_dataclass(item):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return {"data": item}


def _snapshot(item: Any) -> Any:
    """Copy a row, since a generator may refill the same dict or array before this one is written."""
    kind = type(item)
    if kind is dict:
        return {key: v if type(v) in _IMMUTABLE else _snapshot(v) for key, v in item.items()}
    if kind is tuple or kind is list:
        return kind(item if _IMMUTABLE.issuperset(map(type, item)) else map(_snapshot, item))
    if isinstance(item, np.ndarray):
        return item.copy()
    return item.clone() if hasattr(kind, "detach") else item
