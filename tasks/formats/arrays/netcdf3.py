"""netCDF-3 files as trees. Rows are read by ranges of bytes, from a disk or an object store."""

import functools
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns.encode import from_numpy
from shardmill.storage.stores import Blob
from shardmill.tasks.formats.arrays.flat import CHEAP_GAP_BYTES, FlatArray, read_runs
from shardmill.tasks.formats.arrays.netcdf3_header import Attribute, Attributes, read_header
from shardmill.tasks.formats.arrays.slabs import describe_array, describe_attribute
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.readers.tree import Array, Group, Tree


class Netcdf3Tree(Tree):
    """A netCDF-3 file. Each variable lists its dimensions in `_ARRAY_DIMENSIONS`, as it would in Zarr."""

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
        return describe_array(path, variable.shape, variable.dtype)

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

    def cells_along(self, array: Array, axis: int, start: int, stop: int) -> pa.Array:
        variable = self._header.variables[array.path]
        stride, (length, *rest) = self._header.stride(variable), variable.shape
        if self._uses_library or variable.row_bytes < min(stride, CHEAP_GAP_BYTES):
            return super().cells_along(array, axis, start, stop)
        if stride == variable.row_bytes:
            flat = FlatArray(self._blob, variable.offset, variable.shape, variable.dtype)
            return from_numpy(flat.read(start, stop, axis).reshape(-1))
        offsets = range(variable.offset, variable.offset + length * stride, stride)
        records = (FlatArray(self._blob, offset, tuple(rest), variable.dtype) for offset in offsets)
        return from_numpy(np.stack([each.read(start, stop, axis - 1) for each in records], 1).reshape(-1))

    def _rows(self, name: str, start: int, stop: int) -> NDArray[Any]:
        """Read some rows of a variable. A scalar counts as one row."""
        variable = self._header.variables[name]
        shape = (stop - start, *variable.shape[1:])
        if self._uses_library and start < stop:
            return np.reshape(self._library[name][slice(start, stop) if variable.shape else ...], shape)
        stride, width = self._header.stride(variable), math.prod(shape[1:])
        runs = read_runs(
            self._blob, variable.offset + start * stride, variable.dtype, shape[0], width, stride
        )
        return runs.reshape(shape)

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


def _import_netcdf4() -> Any:
    """Import netCDF4, and undo its setting of `HDF5_PLUGIN_PATH` to filters that break h5py's HDF5."""
    was_set = "HDF5_PLUGIN_PATH" in os.environ
    with needs("checking netCDF-3 files", "netcdf"):
        import netCDF4
    if not was_set:
        os.environ.pop("HDF5_PLUGIN_PATH", None)
    return netCDF4
