"""Read values straight from the places that a probe recorded."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.storage.stores import Blob
from shardmill.tasks.sources.hdf5.buffers import allocate_octets, read_extents
from shardmill.tasks.sources.hdf5.chunks import read_chunked
from shardmill.tasks.sources.hdf5.places import Chunked, Contiguous, Direct, Inline, stored_dtype


def read_rows(blob: Blob, place: Direct, shape: tuple[int, ...], start: int, stop: int) -> NDArray[Any]:
    """A scalar counts as one row."""
    dtype, wanted = stored_dtype(place.stored), (stop - start, *shape[1:])
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    if not row_bytes or start == stop:
        return np.empty(wanted, dtype)
    if isinstance(place, Chunked):
        return read_chunked(blob, place, shape, start, stop)
    if isinstance(place, Inline):
        return np.ndarray(wanted, dtype, place.data, start * row_bytes)
    octets = allocate_octets((stop - start) * row_bytes)
    blob.read_into(octets.data, place.offset + start * row_bytes)
    return np.ndarray(wanted, dtype, octets)


def read_cells(blob: Blob, places: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> NDArray[Any]:
    """Every cell of some arrays that are stored with one type, flat."""
    dtype, kinds = stored_dtype(places[0].stored), set(map(type, places))
    data: Any
    if kinds == {Inline}:
        data = b"".join([place.data for place in places])
    elif kinds == {Contiguous}:
        sizes = np.array([math.prod(shape) for shape in shapes]) * dtype.itemsize
        data = read_extents(blob, np.array([place.offset for place in places]), sizes)
    else:
        data = b"".join(
            read_rows(blob, place, shape, 0, shape[0] if shape else 1)
            .view(f"V{dtype.base.itemsize}")
            .tobytes()
            for place, shape in zip(places, shapes, strict=True)
        )
    return np.ndarray(len(data) // dtype.itemsize, dtype, data)
