"""netCDF-3 files as trees. Rows are read by ranges of bytes, from a disk or an object store."""

import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns.encode import from_numpy
from shardmill.storage.stores import Blob
from shardmill.tasks.formats.arrays.netcdf3_header import Attribute, Attributes, read_header
from shardmill.tasks.formats.arrays.slabs import describe, describe_attribute
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.hdf5.direct.buffers import allocate, allocate_octets, read_extents
from shardmill.tasks.readers.tree import Array, Group, Tree, join

_CHEAP_GAP_BYTES = 8 << 10  # Reading through this much of other variables costs less than another read.
_SPAN_BYTES = 1 << 20


class Netcdf3Tree(Tree):
    """A variable's dimensions are given as `_ARRAY_DIMENSIONS`, the attribute that Zarr has for them."""

    is_netcdf = True

    def __init__(self, blob: Blob, *, reference: bool = False) -> None:
        self._blob, self._header = blob, read_header(blob)
        self._uses_library = reference and blob.path is not None

    def members(self, group: str) -> list[str]:
        return list(self._header.variables)

    def node(self, path: str) -> Group | Array:
        if not path:
            return Group(path)
        variable = self._header.variables[path]
        return describe(path, variable.shape, variable.dtype)

    def _attributes(self, path: str) -> Attributes:
        return self._header.variables[path].attributes if path else self._header.attributes

    def attributes(self, path: str) -> list[Array]:
        return [_describe(path, *named) for named in sorted(self._attributes(path).items())]

    def slices(self, array: Array, start: int, stop: int, step: int) -> Iterator[pa.Array]:
        return (
            from_numpy(self._rows(array.path, at, min(at + step, stop))) for at in range(start, stop, step)
        )

    def whole(self, array: Array) -> pa.Array:
        if array.attribute is not None:
            return _as_row(self._attributes(array.path)[array.attribute])
        if not array.shape:
            return from_numpy(self._rows(array.path, 0, 1))
        return from_numpy(self._rows(array.path, 0, array.shape[0])[None])

    def cells(self, arrays: Sequence[Array]) -> pa.Array:
        if any(array.attribute is None for array in arrays):
            return super().cells(arrays)
        return _as_cells(tuple(self._attributes(array.path)[array.attribute or ""] for array in arrays))

    def _rows(self, name: str, start: int, stop: int) -> NDArray[Any]:
        """Read some rows of a variable. A scalar counts as one row."""
        variable = self._header.variables[name]
        shape = (stop - start, *variable.shape[1:])
        if start == stop:
            return np.empty(shape, variable.dtype)
        if self._uses_library:
            return np.reshape(self._library[name][slice(start, stop) if variable.shape else ...], shape)
        stride = self._header.stride(variable)
        octets = self._read_strided(
            variable.offset + start * stride, stop - start, variable.row_bytes, stride
        )
        values = allocate(shape, variable.dtype.newbyteorder("="))
        values[...] = np.ndarray(shape, variable.dtype, octets)
        return values

    def _read_strided(self, offset: int, count: int, size: int, stride: int) -> NDArray[np.uint8]:
        """Read `count` pieces of `size` bytes that begin `stride` bytes apart."""
        if size == stride:
            return read_extents(self._blob, np.array([offset]), np.array([count * size]))
        if stride - size > _CHEAP_GAP_BYTES:
            return read_extents(self._blob, offset + stride * np.arange(count), np.full(count, size))
        pieces, step = allocate_octets(count, size), max(1, _SPAN_BYTES // stride)
        for at in range(0, count, step):
            target = pieces[at : at + step]
            span = allocate_octets((len(target) - 1) * stride + size)
            self._blob.read_into(span.data, offset + at * stride)
            target.view(f"V{size}")[:, 0] = np.ndarray(len(target), f"V{size}", span, strides=(stride,))
        return pieces

    @functools.cached_property
    def _library(self) -> Any:
        dataset = _import_netcdf4().Dataset(self._blob.path)
        dataset.set_auto_maskandscale(False)
        dataset.set_auto_chartostring(False)
        return dataset

    def close(self) -> None:
        if library := self.__dict__.pop("_library", None):
            library.close()
        self._blob.close()


@functools.lru_cache(maxsize=4096)
def _describe(path: str, name: str, attribute: Attribute) -> Array:
    return describe_attribute(path, name, attribute.values)


@functools.lru_cache(maxsize=4096)
def _as_row(attribute: Attribute) -> pa.Array:
    return from_numpy(attribute.values[None])


@functools.lru_cache(maxsize=1024)
def _as_cells(attributes: tuple[Attribute, ...]) -> pa.Array:
    return join([from_numpy(attribute.values.reshape(-1)) for attribute in attributes])


def _import_netcdf4() -> Any:
    """Import netCDF4, and undo its setting of `HDF5_PLUGIN_PATH` to filters that break h5py's HDF5."""
    was_set = "HDF5_PLUGIN_PATH" in os.environ
    with needs("checking netCDF-3 files", "netcdf"):
        import netCDF4
    if not was_set:
        os.environ.pop("HDF5_PLUGIN_PATH", None)
    return netCDF4
