"""Take the data of distributed and lazy libraries a partition at a time, through their public calls."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.storage.errors import InputError
from shardmill.storage.values import is_from

_MODIN_CELLS = 1 << 20  # Fetched at once.


def partitions_of(data: Any) -> Iterator[Any] | None:
    """Return an object's partitions in order, each as `write` takes it, or None for any other library's."""
    for package, method, partitions in _LIBRARIES:
        if is_from(data, package) and hasattr(type(data), method):
            return partitions(data)
    return None


def with_index_columns(frame: Any) -> Any:
    """Make a pandas or Modin frame whose index is among its columns, unless it only counts the rows."""
    if not hasattr(frame, "columns"):
        frame = frame.to_frame("data" if frame.name is None else frame.name)
    index = frame.index
    is_count = hasattr(index, "step") or (index.dtype.kind == "i" and (index == range(len(index))).all())
    is_copy = index.name in frame.columns and np.array_equal(index, frame[index.name])
    if (any(index.names) or not is_count) and not is_copy:
        frame = frame.reset_index(allow_duplicates=True)
    return frame


def _dask(data: Any) -> Iterator[Any]:
    """Compute the partitions of a Dask frame, series, bag or array in turn."""
    if hasattr(type(data), "blocks"):
        if not data.ndim:
            raise InputError("the Dask array is one value, not one for each row")
        return (data.blocks[row].compute() for row in range(data.numblocks[0]))
    return (_without_row_numbers(partition.compute()) for partition in data.to_delayed())


def _without_row_numbers(partition: Any) -> Any:
    """Drop an index of unnamed integers, which would be a column in some partitions and not in others."""
    is_count = (
        hasattr(partition, "iloc") and partition.index.name is None and partition.index.dtype.kind == "i"
    )
    return partition.reset_index(drop=True) if is_count else partition


def _modin(data: Any) -> Iterator[Any]:
    frame = with_index_columns(data)
    step = max(1, _MODIN_CELLS // max(1, len(frame.columns)))
    for start in range(0, max(1, len(frame)), step):
        yield frame.iloc[start : start + step].modin.to_pandas().reset_index(drop=True)


def _spark(frame: Any) -> Iterator[Any]:
    """Have Spark make Arrow batches, so that types stay exact, and send each as the bytes of one row."""

    def encode(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:  # Spark ships it by value.
        for batch in batches:
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            yield pa.record_batch({"batch": pa.array([sink.getvalue().to_pybytes()], pa.binary())})

    yield frame.limit(0).toArrow()
    for (batch,) in frame.mapInArrow(encode, "batch binary").toLocalIterator():
        yield pa.ipc.open_stream(batch)


def _tensorflow(dataset: Any) -> Iterator[Any]:
    """Take each element as a row. A batched dataset therefore gives rows that are batches."""
    if dataset.cardinality() == -1:  # As `tf.data.INFINITE_CARDINALITY` is.
        raise InputError("the TensorFlow dataset repeats for ever: give it an end with take()")
    yield dataset.as_numpy_iterator()


# The package of a class, a method that tells it from the package's other classes, and its partitions.
_LIBRARIES: tuple[tuple[str, str, Callable[[Any], Iterator[Any]]], ...] = (
    ("dask", "to_delayed", _dask),
    ("modin", "iloc", _modin),
    ("daft", "to_arrow_iter", lambda frame: frame.to_arrow_iter()),
    ("pyspark", "mapInArrow", _spark),
    ("pyspark", "to_spark", lambda frame: _spark(frame.to_spark())),
    ("ray", "iter_batches", lambda data: iter(data.iter_batches(batch_size=None, batch_format="pyarrow"))),
    ("tensorflow", "as_numpy_iterator", _tensorflow),
)
