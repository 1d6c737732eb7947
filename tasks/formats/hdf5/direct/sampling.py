"""Estimate how much an array's variable-length cells point to."""

import math
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from shardmill.storage.columns.types import TEXT
from shardmill.tasks.formats.hdf5.cells import Follow, notes_of, pointed_dtype, to_column
from shardmill.tasks.formats.hdf5.places import HEAP_ID, Direct, Inline, Place
from shardmill.tasks.formats.hdf5.read_ahead import ReadRows
from shardmill.tasks.readers.tree import Array, StepTooLong

_SAMPLES = 9
_DIRECT_CELLS, _LIBRARY_CELLS = 1024, 4  # In each sample. h5py must fetch a value to tell its size.
_LONGEST_ROW = 1 << 16
_TYPICAL_BYTES = 64
_AFFORDABLE_BYTES = 24 << 20


def guess_pointed_bytes(array: Array, place: Place) -> int | None:
    """Estimate the size of variable-length data without reading. None if sampling is worth its cost."""
    shape = array.shape or ()
    if isinstance(place, Inline) and not shape and array.element == TEXT:
        return int.from_bytes(place.data[:4], "little")
    if (array.attribute is not None and not isinstance(place, Direct)) or math.prod(shape[1:]) > _LONGEST_ROW:
        return math.prod(shape) * _TYPICAL_BYTES
    return None


def sample_pointed_bytes(array: Array, place: Place, read: ReadRows, follow: Follow) -> int:
    """Estimate the size of variable-length data from evenly spaced rows."""
    rows, *row_shape = array.shape or (1,)
    is_direct = isinstance(place, Direct)
    count = max(1, (_DIRECT_CELLS if is_direct else _LIBRARY_CELLS) // math.prod(row_shape))
    # Each sample decodes a chunk, so take no more samples than there are chunks.
    samples = max(2, min(_SAMPLES, rows // array.chunk_rows))
    starts = [(rows - count) * sample // (samples - 1) for sample in range(samples)]
    if rows <= samples * count:
        starts, count = [0], rows
    pieces = (read(start, start + count) for start in starts)
    total = sum(_stated_bytes(piece) if is_direct else to_column(piece, follow).nbytes for piece in pieces)
    return total * rows // (count * len(starts))


def _stated_bytes(values: NDArray[Any]) -> int:
    """Add up the sizes that the heap ids among some values state."""
    if values.dtype.names:
        return sum(_stated_bytes(values[name]) for name in values.dtype.names)
    if "heap" not in notes_of(values.dtype):
        return 0
    element = pointed_dtype(values.dtype)
    return int(values.view(HEAP_ID)["length"].sum()) * (1 if element is None else element.itemsize)


def affordable(block: NDArray[Any], step: int) -> Iterator[NDArray[Any]]:
    """Yield a block of rows whole, or a step at a time if they point to far more data than was estimated."""
    if _stated_bytes(block) <= _AFFORDABLE_BYTES:
        yield block
        return
    for start in range(0, len(block), step):
        piece = block[start : start + step]
        if step > 1 and (size := _stated_bytes(piece)) > _AFFORDABLE_BYTES:
            raise StepTooLong(max(1, step * _AFFORDABLE_BYTES // (4 * size)))
        yield piece
