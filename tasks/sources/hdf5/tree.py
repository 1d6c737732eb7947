"""An HDF5 file as a tree of arrays, read directly where possible and through h5py elsewhere."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from shardmill.storage.encode import shape_rows, texts
from shardmill.storage.errors import InputError
from shardmill.storage.files import InputFile
from shardmill.storage.types import TEXT
from shardmill.tasks.sources.hdf5 import chunks
from shardmill.tasks.sources.hdf5.catalog import Catalog
from shardmill.tasks.sources.hdf5.cells import Follow, to_column
from shardmill.tasks.sources.hdf5.datatypes import is_enum_table
from shardmill.tasks.sources.hdf5.direct import read_cells, read_rows
from shardmill.tasks.sources.hdf5.errors import explained
from shardmill.tasks.sources.hdf5.heap import Heap, pointed_bytes
from shardmill.tasks.sources.hdf5.names import to_text
from shardmill.tasks.sources.hdf5.places import (
    Chunked,
    Direct,
    Entry,
    Indirect,
    Inline,
    Place,
    Text,
    Unexpected,
    decode_place,
    encode_place,
    stored_dtype,
)
from shardmill.tasks.sources.hdf5.superblock import read_superblock
from shardmill.tasks.sources.hdf5.windows import Budget, Demand, ReadRows, blocks
from shardmill.tasks.sources.tree import Array, Group, Link, Tree, join

_BLOCK_BYTES = 256 << 10
_HEAP_BLOCK_BYTES = 4 << 20  # Collections at the edges of a block are read again for the next.
_REMOTE_BLOCK_BYTES = 16 << 20
_DIRECT_SAMPLE_CELLS, _LIBRARY_SAMPLE_CELLS = 4096, 8
_TYPICAL_TEXT_BYTES = 64


class _Reader(NamedTuple):
    read: ReadRows
    follow: Follow


class Hdf5Tree(Tree):
    def __init__(self, file: InputFile, *, reference: bool = False) -> None:
        self._blob, self._reference = file.open(), reference
        try:
            superblock = read_superblock(self._blob)
        except BaseException:
            self._blob.close()
            raise
        self._catalog = Catalog(self._blob, file.root, superblock, reference=reference)
        self._heap = Heap(self._blob, superblock.base)
        self._budget = Budget()

    def members(self, group: str) -> list[str]:
        return self._catalog.members(group)

    def node(self, path: str) -> Group | Array | Link:
        found = self._catalog.node(path)
        return self._describe(path, None, found) if isinstance(found, Entry) else found

    def attributes(self, path: str) -> list[Array]:
        entries = self._catalog.attributes(path)
        found = [self._describe(path, to_text(name), entries[name]) for name in sorted(entries)]
        if datatype := self._catalog.datatype(path):
            found += [self._describe(path, name, entry) for name, entry in datatype.enums]
        return found

    def _describe(self, path: str, attribute: str | None, entry: Entry) -> Array:
        shape, datatype, place, chunk_rows, problem = entry
        nbytes = 0 if shape is None else math.prod(shape) * datatype.size
        problem = problem or datatype.problem
        array = Array(
            path, attribute, shape, datatype.element, nbytes, chunk_rows, encode_place(place), problem
        )
        if nbytes and datatype.is_variable and not problem:
            return msgspec.structs.replace(array, nbytes=nbytes + self._variable_bytes(array, place))
        return array

    def _variable_bytes(self, array: Array, place: Place) -> int:
        """Estimate what an array's cells point to, from rows at its start, middle and end."""
        rows, *row_shape = array.shape or (1,)
        if (array.attribute is not None and not isinstance(place, Direct)) or isinstance(place, Text):
            return rows * math.prod(row_shape) * _TYPICAL_TEXT_BYTES
        if isinstance(place, Inline) and not array.shape and array.element == TEXT:
            return int.from_bytes(place.data[:4], "little")
        is_direct = isinstance(place, Direct)
        cells = _DIRECT_SAMPLE_CELLS if is_direct else _LIBRARY_SAMPLE_CELLS
        count = max(1, cells // math.prod(row_shape))
        starts, count = ([0], rows) if rows <= 3 * count else ([0, (rows - count) // 2, rows - count], count)
        try:
            with explained():
                reader = self._reader(array, place)
                samples = (reader.read(start, start + count) for start in starts)
                total = sum(
                    pointed_bytes(sample) if is_direct else to_column(sample, reader.follow).nbytes
                    for sample in samples
                )
        except (Unexpected, InputError):  # Reading will report it, unless the array is excluded.
            return 0
        return total * rows // (count * len(starts))

    def _place(self, array: Array) -> Place:
        if array.problem:
            raise InputError(f"{_label(array)}: {array.problem}")
        if self._reference and not is_enum_table(array.attribute):
            return Indirect()
        return decode_place(array.place)

    def _reader(self, array: Array, place: Place) -> _Reader:
        if isinstance(place, Direct):
            return _Reader(
                functools.partial(read_rows, self._blob, place, array.shape or ()), self._heap.follow
            )
        reader = self._catalog.library.reader(array.path, array.attribute)
        return _Reader(reader.read, reader.follow)

    def slices(self, array: Array, start: int, stop: int, step: int) -> Iterator[pa.Array]:
        place, shape = self._place(array), array.shape or (1,)
        if start >= stop:
            return iter(())
        if stop - start <= step:
            return self._single(array, place, start, stop)
        block_bytes = _HEAP_BLOCK_BYTES if _is_in_heap(place) else _BLOCK_BYTES
        if self._blob.path is None:
            block_bytes = _REMOTE_BLOCK_BYTES
        band_rows = min(array.chunk_rows, stop - start)
        demand = Demand(array.nbytes // shape[0], band_rows, _chunk_bytes(place), block_bytes)
        self._budget.claim(demand)
        return self._stream(array, place, range(start, stop), step, demand)

    def _single(self, array: Array, place: Place, start: int, stop: int) -> Iterator[pa.Array]:
        yield self._rows(array, place, start, stop)

    def _rows(self, array: Array, place: Place, start: int, stop: int, *, flat: bool = False) -> pa.Array:
        try:
            with explained():
                read, follow = self._reader(array, place)
                values = read(start, stop)
                return to_column(
                    values.reshape(-1, *values.shape[len(array.shape or (1,)) :]) if flat else values, follow
                )
        except Unexpected:
            return self._rows(array, Indirect(), start, stop, flat=flat)

    def _stream(
        self, array: Array, place: Place, rows: range, step: int, demand: Demand
    ) -> Iterator[pa.Array]:
        size = self._budget.block_rows(demand, step)
        kept_rows = self._budget.band_rows(demand)
        if kept_rows == demand.band_rows:
            kept_rows = array.chunk_rows
        while rows:
            try:
                with explained():
                    read, follow = self._reader(array, place)
                    for block in blocks(read, rows, size, array.chunk_rows, kept_rows):
                        column, rows = to_column(block, follow), rows[size:]
                        if not rows:
                            self._budget.release(demand)
                        yield from (column.slice(at, step) for at in range(0, len(column), step))
            except Unexpected:
                place = Indirect()

    def whole(self, array: Array) -> pa.Array:
        if array.shape is None:
            return pa.nulls(1)
        return shape_rows(self._cells(array), 1, array.shape)

    def _cells(self, array: Array) -> pa.Array:
        place = self._place(array)
        if isinstance(place, Text):
            return texts([place.data])
        return self._rows(array, place, 0, array.shape[0] if array.shape else 1, flat=True)

    def cells(self, arrays: Sequence[Array]) -> pa.Array:
        places: list[Any] = [self._place(array) for array in arrays]
        if all(isinstance(place, Text) for place in places):
            return texts([place.data for place in places])
        if all(isinstance(place, Direct) and place.stored == places[0].stored for place in places):
            with contextlib.suppress(Unexpected), explained():
                values = read_cells(self._blob, places, [array.shape or () for array in arrays])
                return to_column(values, self._heap.follow)
        return join([self._cells(array) for array in arrays])

    @classmethod
    def narrow(cls, array: Array, start: int, stop: int) -> Array:
        place = decode_place(array.place)
        if not isinstance(place, Chunked) or not array.shape:
            return array
        return msgspec.structs.replace(
            array, place=encode_place(chunks.narrow(place, array.shape, start, stop))
        )

    def close(self) -> None:
        self._catalog.close()
        self._blob.close()


def _label(array: Array) -> str:
    return array.path if array.attribute is None else f"{array.path}@{array.attribute}"


def _is_in_heap(place: Place) -> bool:
    return isinstance(place, Direct) and b"in_heap" in place.stored


def _chunk_bytes(place: Place) -> int:
    if isinstance(place, Chunked):
        return math.prod(place.chunk) * stored_dtype(place.stored).itemsize
    return place.chunk_bytes if isinstance(place, Indirect) else 0
