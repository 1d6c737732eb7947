"""Read the values of one dataset or attribute through h5py."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
from h5py import h5s, h5t
from numpy.typing import NDArray

from shardmill.tasks.formats.hdf5.library.conversions import conversion_of
from shardmill.tasks.formats.hdf5.library.external import Segment, read_segments
from shardmill.tasks.formats.hdf5.library.links import File
from shardmill.tasks.formats.hdf5.library.python_values import follow_objects


class Fetcher:
    """Reads rows of one dataset."""

    def __init__(self, file: File, item: Any) -> None:
        self._file, self._item, self._shape = file, item, item.shape
        self._dtype, self._memory = conversion_of(item.get_type())

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Read a range of rows. A scalar counts as one row."""
        shape = (stop - start, *self._shape[1:])
        if not math.prod(shape):
            return np.empty(shape, self._dtype)
        return self._read(start, shape)

    def read_along(self, axis: int, start: int, stop: int) -> NDArray[Any] | None:
        """Read a range of a later axis, and move that axis first. None if HDF5 cannot select the range."""
        corner, shape = [0] * len(self._shape), list(self._shape)
        corner[axis], shape[axis] = start, stop - start
        return np.moveaxis(self._hyperslab(tuple(corner), tuple(shape)), axis, 0)

    def follow(self, values: NDArray[Any]) -> pa.Array:
        return follow_objects(self._file, values)

    def _read(self, start: int, shape: tuple[int, ...]) -> NDArray[Any]:
        return self._hyperslab((start,) + (0,) * (len(shape) - 1), shape)

    def _hyperslab(self, corner: tuple[int, ...], shape: tuple[int, ...]) -> NDArray[Any]:
        space = self._item.get_space()
        if self._shape:
            space.select_hyperslab(corner, shape)
        values = np.zeros(shape, self._dtype)  # HDF5 may skip cells that were never written.
        self._item.read(h5s.create_simple(shape), space, values, self._memory)
        return values


class TransposedFetcher(Fetcher):
    """Reads a dataset with its axes reversed, as MATLAB means them."""

    def __init__(self, file: File, item: Any) -> None:
        super().__init__(file, item)
        self._shape = self._shape[::-1]

    def _hyperslab(self, corner: tuple[int, ...], shape: tuple[int, ...]) -> NDArray[Any]:
        values = super()._hyperslab(corner[::-1], shape[::-1])
        return values.transpose(*reversed(range(len(shape))), *range(len(shape), values.ndim))


class AttributeFetcher(Fetcher):
    """Reads an attribute, of which HDF5 gives only the whole."""

    def _read(self, start: int, shape: tuple[int, ...]) -> NDArray[Any]:
        values = np.zeros(self._shape or (1,), self._dtype)
        self._item.read(values, self._memory)
        return values[start : start + shape[0]]


class ExternalFetcher(Fetcher):
    """Reads external storage from beside the file. HDF5 would look for it in the working folder."""

    def __init__(self, file: File, item: Any, segments: list[Segment]) -> None:
        super().__init__(file, item)
        self._segments = segments

    def read_along(self, axis: int, start: int, stop: int) -> None:
        return None

    def _read(self, start: int, shape: tuple[int, ...]) -> NDArray[Any]:
        kind, count = self._item.get_type(), math.prod(shape)
        size = kind.get_size()
        octets = np.zeros(count * max(size, self._dtype.itemsize), np.uint8)
        read_segments(self._segments, octets.data[: count * size], start * math.prod(shape[1:]) * size)
        h5t.convert(kind, self._memory, count, octets, np.zeros_like(octets))
        return np.ndarray(shape, self._dtype, octets)
