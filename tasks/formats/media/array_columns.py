"""Columns that hold an array in each row, such as an image, a frame or a clip of sound."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns.encode import from_numpy, from_rows
from shardmill.storage.columns.types import List, Ragged, Schema, arrow_type, scalar
from shardmill.storage.values import spread
from shardmill.tasks.formats.batching import numbers


def varies(schema: Schema, column: str) -> bool:
    """Tell whether the job already stores a column with a shape for each row."""
    return any(name == column and isinstance(kind, List | Ragged) for name, kind in schema.fields)


def array_column(rows: Sequence[NDArray[Any] | None], ragged: bool) -> pa.Array:
    """Arrays as a column, of one shape if they have one. Asking for `ragged` saves converting it later."""
    present = [row for row in rows if row is not None]
    if not ragged and 0 < len(present) < len(rows) and not any(row.ndim for row in present):
        return spread(array_column(present, False), np.array([row is None for row in rows]))  # Single values.
    first = rows[0]
    if first is None or len({None if row is None else (row.shape, row.dtype) for row in rows}) > 1:
        return from_rows(rows)
    block = first[None] if len(rows) == 1 else np.array(rows)
    if not ragged or block.dtype.kind not in "iuf" or not block.dtype.isnative:
        return from_numpy(block)
    # With a small file for each row, making these few objects is much of the whole job.
    element, data_type, offsets, ragged_type, shapes = _ragged_parts(block.shape, block.dtype)
    values = pa.Array.from_buffers(element, block.size, [None, pa.py_buffer(np.ascontiguousarray(block))])
    data = pa.Array.from_buffers(data_type, len(rows), [None, offsets], children=[values])
    if first.ndim == 1:
        return data
    return pa.Array.from_buffers(ragged_type, len(rows), [None], children=[data, shapes])


@functools.lru_cache(maxsize=4096)
def _ragged_parts(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Any, ...]:
    """Make the types, offsets and shapes of a ragged column whose rows are alike."""
    rows, *axes = shape
    element = pa.from_numpy_dtype(dtype)
    arrow = arrow_type(Ragged(scalar(element)))
    offsets = pa.py_buffer(np.arange(rows + 1) * math.prod(axes))
    edges = pa.py_buffer(np.arange(rows + 1, dtype=np.int32) * len(axes))
    shapes = pa.Array.from_buffers(arrow[1].type, rows, [None, edges], children=[numbers(axes * rows)])
    return element, arrow[0].type, offsets, arrow, shapes
