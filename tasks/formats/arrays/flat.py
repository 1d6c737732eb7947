"""Read ranges of an array whose cells lie uncompressed in a file, as in NumPy and netCDF-3 files."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns.arrays import allocate
from shardmill.storage.columns.encode import from_numpy
from shardmill.storage.stores import Blob
from shardmill.tasks.formats.arrays.slabs import SLAB_BYTES, in_steps
from shardmill.tasks.formats.hdf5.direct.buffers import read_extents

CHEAP_GAP_BYTES = 8 << 10  # Reading through this many unwanted bytes costs less than another read.
_SPAN_BYTES = 1 << 20


class FlatArray(NamedTuple):
    """An array whose cells follow one another in a blob, from `offset` on."""

    blob: Blob
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_fortran: bool = False

    def whole(self) -> NDArray[Any]:
        cells = read_runs(self.blob, self.offset, self.dtype, 1, math.prod(self.shape), 0)
        return cells.reshape(self.shape, order="F" if self.is_fortran else "C")

    def read(self, start: int, stop: int, axis: int = 0) -> NDArray[Any]:
        """Read a range of one axis, and return it with that axis first."""
        shape, stored_axis = self.shape, axis
        if self.is_fortran:
            shape, stored_axis = shape[::-1], len(shape) - 1 - axis
        outer, length, inner = shape[:stored_axis], shape[stored_axis], shape[stored_axis + 1 :]
        width = math.prod(inner)
        size = width * self.dtype.itemsize
        offset, count = self.offset + start * size, stop - start
        runs = read_runs(self.blob, offset, self.dtype, math.prod(outer), count * width, length * size)
        values = runs.reshape(*outer, count, *inner)
        values = values.T if self.is_fortran else values
        return np.moveaxis(values, axis, 0) if axis else values

    def slices(self, start: int, stop: int, step: int) -> Iterator[pa.Array]:
        """Yield rows as `Tree.slices` does. In Fortran order they are scattered, so many are read at once."""
        if not self.is_fortran or math.prod(self.shape[1:]) == 1:
            return (from_numpy(self.read(at, min(at + step, stop))) for at in range(start, stop, step))
        row_bytes = max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)
        return in_steps(self.read, start, stop, step, max(step, SLAB_BYTES // row_bytes))


def read_runs(
    blob: Blob, offset: int, dtype: np.dtype[Any], count: int, length: int, stride: int
) -> NDArray[Any]:
    """Read `count` runs of `length` cells, which begin `stride` bytes apart, as the rows of a matrix."""
    shape, size = (count, length), length * dtype.itemsize
    if not count * size:
        return np.empty(shape, dtype)
    if count > 1 and stride - size > CHEAP_GAP_BYTES:
        octets = read_extents(blob, offset + stride * np.arange(count), np.full(count, size))
        return np.ndarray(shape, dtype, octets)
    if count == 1 or stride == size:
        return np.ndarray(shape, dtype, _read(blob, offset, count * size))
    # Gathering the runs copies them, so their bytes are put in the machine's order in the same pass.
    values, step = allocate(shape, dtype.newbyteorder("=")), max(1, _SPAN_BYTES // stride)
    for at in range(0, count, step):
        runs = values[at : at + step]
        span = _read(blob, offset + at * stride, (len(runs) - 1) * stride + size)
        runs[:] = np.ndarray(runs.shape, dtype, span, strides=(stride, dtype.itemsize))
    return values


def _read(blob: Blob, offset: int, size: int) -> NDArray[Any]:
    octets = allocate((size,), np.dtype(np.uint8))
    blob.read_into(octets.data, offset)
    return octets
