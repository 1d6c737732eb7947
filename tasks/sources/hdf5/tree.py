"""An HDF5 file as a tree of arrays."""

import functools
import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shardmill.storage.conform import type_of
from shardmill.storage.files import InputFile
from shardmill.tasks.sources.hdf5.cells import to_column
from shardmill.tasks.sources.hdf5.names import to_text
from shardmill.tasks.sources.tree import Array, Group, Link, Tree


class Hdf5Tree(Tree):
    def __init__(self, file: InputFile, *, reference: bool = False) -> None:
        from shardmill.tasks.sources.hdf5.links import Files

        self._blob = file.open()
        self._files = Files(self._blob, file.root)

    def members(self, group: str) -> list[str]:
        item = self._files.find(group).id
        names: list[bytes] = []
        if hasattr(item, "links"):
            item.links.iterate(names.append)
        return [to_text(name) for name in names]

    def node(self, path: str) -> Group | Array | Link:
        from shardmill.tasks.sources.hdf5.links import Unreachable

        try:
            item = self._files.find(path).id
        except Unreachable as reason:
            return Link(path, self._files.target(path), str(reason))
        return self._describe(path, None, item) if hasattr(item, "shape") else Group(path)

    def _describe(self, path: str, attribute: str | None, item: "pa.Any") -> Array:
        from shardmill.storage.types import NULL
        from shardmill.tasks.sources.hdf5.objects import follow_objects

        try:
            dtype = item.dtype
        except TypeError as error:
            return Array(path, attribute, item.shape, NULL, 0, problem=str(error))
        element = type_of(to_column(np.empty(0, dtype), functools.partial(follow_objects, None)))
        nbytes = 0 if item.shape is None else math.prod(item.shape) * dtype.itemsize
        return Array(path, attribute, item.shape, element, nbytes)

    def attributes(self, path: str) -> list[Array]:
        from h5py import h5a

        item = self._files.find(path).id
        found = [h5a.open(item, index=index) for index in range(h5a.get_num_attrs(item))]
        return [self._describe(path, to_text(each.name), each) for each in found]

    def _read(self, array: Array, rows: slice | None) -> pa.Array:
        from h5py import h5a, h5s, h5t

        from shardmill.tasks.sources.hdf5.objects import follow_objects

        assert array.shape is not None
        found = self._files.find(array.path)
        item = found.id if array.attribute is None else h5a.open(found.id, array.attribute.encode())
        values, memory = np.zeros(array.shape, item.dtype), h5t.py_create(item.dtype)
        if values.size and array.attribute is None:
            item.read(h5s.ALL, h5s.ALL, values, memory)
        elif values.size:
            item.read(values, memory)
        return to_column(values[rows], functools.partial(follow_objects, found.file))

    def slices(self, array: Array, start: int, stop: int, step: int) -> Iterator[pa.Array]:
        rows = self._read(array, slice(start, stop))
        return (rows.slice(low, step) for low in range(0, stop - start, step))

    def whole(self, array: Array) -> pa.Array:
        return pa.nulls(1) if array.shape is None else self._read(array, None)

    def close(self) -> None:
        self._files.close()
        self._blob.close()
