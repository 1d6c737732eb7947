"""Read values straight from the places that a probe recorded."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.storage.stores import Blob
from shardmill.tasks.formats.hdf5.direct.buffers import allocate_octets, read_extents
from shardmill.tasks.formats.hdf5.direct.chunks import ChunkGrid
from shardmill.tasks.formats.hdf5.places import Chunked, Contiguous, Direct, Inline, stored_dtype
from shardmill.tasks.formats.hdf5.read_ahead import ReadRows


def open_rows(blob: Blob, place: Direct, shape: tuple[int, ...]) -> ReadRows:
    """Return a function that reads a range of an array's rows. A scalar counts as one row."""
    if isinstance(place, Chunked) and all(shape):
        return ChunkGrid(blob, place, shape).read
    return functools.partial(_read_rows, blob, place, shape[1:])


def _read_rows(blob: Blob, place: Any, row_shape: tuple[int, ...], start: int, stop: int) -> NDArray[Any]:
    dtype, wanted = stored_dtype(place.stored), (stop - start, *row_shape)
    row_bytes = math.prod(row_shape) * dtype.itemsize
    if not row_bytes or start == stop:
        return np.empty(wanted, dtype)
    if isinstance(place, Inline):
        return np.ndarray(wanted, dtype, place.data, start * row_bytes)
    octets = allocate_octets((stop - start) * row_bytes)
    blob.read_into(octets.data, place.offset + start * row_bytes)
    return np.ndarray(wanted, dtype, octets)


def read_cells(blob: Blob, places: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> NDArray[Any]:
    """Read every cell of some arrays that are stored with one type, as one flat array."""
    dtype, kinds = stored_dtype(places[0].stored), set(map(type, places))
    data: Any
    if kinds == {Inline}:
        data = b"".join([place.data for place in places])
    elif kinds == {Contiguous}:
        sizes = np.array([math.prod(shape) for shape in shapes]) * dtype.itemsize
        data = read_extents(blob, np.array([place.offset for place in places]), sizes)
    else:
        wholes = (
            open_rows(blob, place, shape)(0, shape[0] if shape else 1)
            for place, shape in zip(places, shapes, strict=True)
        )
        data = b"".join(whole.view(f"V{whole.itemsize}").tobytes() for whole in wholes)
    return np.ndarray(len(data) // dtype.itemsize, dtype, data)
