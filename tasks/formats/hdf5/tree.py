"""An HDF5 file as a tree of arrays, read directly where possible and through h5py elsewhere."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from shardmill.storage.columns.encode import shape_rows
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import InputFile
from shardmill.storage.stores import Blob
from shardmill.tasks.formats.hdf5.cells import Follow, is_variable, to_column
from shardmill.tasks.formats.hdf5.contents import FileContents
from shardmill.tasks.formats.hdf5.direct import index
from shardmill.tasks.formats.hdf5.direct.heap import Heap, follow_nothing
from shardmill.tasks.formats.hdf5.direct.reading import open_rows, read_cells
from shardmill.tasks.formats.hdf5.direct.sampling import affordable, guess_pointed_bytes, sample_pointed_bytes
from shardmill.tasks.formats.hdf5.entries import ObjectEntry
from shardmill.tasks.formats.hdf5.errors import Explained, Unexpected
from shardmill.tasks.formats.hdf5.limits import chunk_problem
from shardmill.tasks.formats.hdf5.names import to_text
from shardmill.tasks.formats.hdf5.parser.datatypes import is_enum_table
from shardmill.tasks.formats.hdf5.parser.superblock import read_superblock
from shardmill.tasks.formats.hdf5.places import (
    INLINE_BYTES,
    Chunked,
    Direct,
    Indirect,
    Inline,
    Place,
    decode_place,
    decoded_whole,
    encode_place,
    stored_dtype,
)
from shardmill.tasks.formats.hdf5.read_ahead import Budget, Demand, ReadRows, blocks, demand_of
from shardmill.tasks.readers.remarks import Remarks
from shardmill.tasks.readers.tree import Array, Group, Link, StoredClasses, Tree, join_cells


class _Access(NamedTuple):
    """How to read one array: its rows as NumPy values, and then whatever those point to."""

    read: ReadRows
    follow: Follow


class Hdf5Tree(Tree):
    def __init__(self, file: InputFile, blob: Blob, *, reference: bool = False) -> None:
        """Read `file` from `blob`, which the caller closes only if this fails."""
        self._blob, superblock = blob, read_superblock(blob)
        self._reference = reference or superblock.has_cache_image
        self._contents = FileContents(self._blob, file.root, superblock, reference=self._reference)
        self._heap = Heap(self._blob, superblock.base, self._contents.paths)
        self._budget = Budget(is_remote=self._blob.path is None)

    def members(self, group: str) -> list[str]:
        return self._contents.members(group)

    def node(self, path: str) -> Group | Array | Link:
        found = self._contents.node(path)
        return self._describe(path, None, found) if isinstance(found, ObjectEntry) else found

    def attributes(self, path: str) -> list[Array]:
        entries, enums = self._contents.attributes(path)
        named = [(to_text(name), entries[name]) for name in sorted(entries)]
        return [self._describe(path, name, entry) for name, entry in (*named, *enums)]

    def _describe(self, path: str, attribute: str | None, entry: ObjectEntry) -> Array:
        shape, datatype, place, problem = entry
        nbytes = 0 if shape is None else math.prod(shape) * datatype.size
        problem, chunk = problem or datatype.problem, decoded_whole(place)
        if chunk:
            problem = problem or chunk_problem(math.prod(chunk) * datatype.size, nbytes)
        rows = chunk[0] if chunk else 1
        array = Array(path, attribute, shape, datatype.element, nbytes, rows, encode_place(place), problem)
        if nbytes and datatype.is_variable and not problem:
            return replace(array, nbytes=nbytes + self._pointed_bytes(array, place))
        return array

    def _pointed_bytes(self, array: Array, place: Place) -> int:
        if (guess := guess_pointed_bytes(array, place)) is not None:
            return guess
        try:
            with Explained():
                return sample_pointed_bytes(array, place, *self._access(array, place))
        except (Unexpected, InputError):  # Reading will report it, unless the array is excluded.
            return 0

    def _place(self, array: Array) -> Place:
        if array.problem:
            raise InputError(f"{_label(array)}: {array.problem}")
        place = decode_place(array.place)
        return _indirect(place) if self._reference and not is_enum_table(array.attribute) else place

    def _access(self, array: Array, place: Place) -> _Access:
        if isinstance(place, Direct):
            return _Access(open_rows(self._blob, place, array.shape or ()), self._heap.follow)
        is_transposed = isinstance(place, Indirect) and place.is_transposed
        fetcher = self._contents.library.fetcher(array.path, array.attribute, is_transposed=is_transposed)
        return _Access(fetcher.read, fetcher.follow)

    def slices(self, array: Array, start: int, stop: int, step: int) -> Iterator[pa.Array]:
        place, rows = self._place(array), range(start, stop)
        if len(rows) <= step:
            return (self._rows(array, place, start, stop) for _ in rows[:1])
        demand = demand_of(array, place, rows, is_remote=self._blob.path is None)
        self._budget.claim(demand)
        return self._stream(array, place, rows, step, demand)

    def _rows(
        self, array: Array, place: Place, start: int, stop: int, *, flat: bool = False, suspicion: str = ""
    ) -> pa.Array:
        """Read some rows at once. If the direct way meets anything unexpected, h5py reads them."""
        try:
            with Explained(_label(array), suspicion):
                read, follow = self._access(array, place)
                values = read(start, stop)
                return to_column(_flat(values, array) if flat else values, follow)
        except Unexpected as reason:
            return self._rows(array, _indirect(place), start, stop, flat=flat, suspicion=str(reason))

    def _stream(
        self, array: Array, place: Place, rows: range, step: int, demand: Demand
    ) -> Iterator[pa.Array]:
        """Yield rows `step` at a time. If the direct way meets anything unexpected, h5py reads the rest."""
        size, kept_rows = self._budget.block_rows(demand, step), self._budget.kept_rows(demand)
        suspicion = ""
        try:
            while rows:
                try:
                    with Explained(_label(array), suspicion):
                        read, follow = self._access(array, place)
                        for block in blocks(read, rows, size, demand.band_rows, kept_rows):
                            for piece in affordable(block, step) if demand.is_in_heap else [block]:
                                column, rows = to_column(piece, follow), rows[len(piece) :]
                                yield from (column.slice(at, step) for at in range(0, len(column), step))
                except Unexpected as reason:
                    place, suspicion = _indirect(place), str(reason)
        finally:
            self._budget.release(demand)

    def cells_along(self, array: Array, axis: int, start: int, stop: int) -> pa.Array:
        is_transposed = _indirect(self._place(array)).is_transposed
        with Explained(_label(array)):
            fetcher = self._contents.library.fetcher(array.path, None, is_transposed=is_transposed)
            if (values := fetcher.read_along(axis, start, stop)) is not None:
                return to_column(values.reshape(-1, *values.shape[len(array.shape or ()) :]), fetcher.follow)
        return super().cells_along(array, axis, start, stop)

    def whole(self, array: Array) -> pa.Array:
        if array.shape is None:
            return pa.nulls(1)
        return shape_rows(self._cells(array), 1, array.shape)

    def _cells(self, array: Array) -> pa.Array:
        place = self._place(array)
        if isinstance(place, Inline) and len(place.data) <= INLINE_BYTES and (cells := _inline_cells(place)):
            return cells
        return self._rows(array, place, 0, array.shape[0] if array.shape else 1, flat=True)

    def cells(self, arrays: Sequence[Array]) -> pa.Array:
        if len(arrays) == 1:
            return self._cells(arrays[0])
        places: list[Any] = [self._place(array) for array in arrays]
        if all(isinstance(place, Direct) and place.stored == places[0].stored for place in places):
            # Read one by one, the array at fault is found and named.
            with contextlib.suppress(Unexpected, InputError), Explained():
                values = read_cells(self._blob, places, [array.shape or () for array in arrays])
                return to_column(values, self._heap.follow)
        return join_cells([self._cells(array) for array in arrays])

    def stored_classes(self, array: Array) -> StoredClasses:
        if is_enum_table(array.attribute):
            return {}
        with Explained(_label(array)):
            return self._contents.library.stored_classes(array.path, array.attribute)

    def remarks(self) -> Remarks:
        return self._contents.remarks()

    @classmethod
    def narrow(cls, array: Array, start: int, stop: int) -> Array:
        place = decode_place(array.place)
        if isinstance(place, Chunked):
            with contextlib.suppress(Unexpected):
                return replace(array, place=encode_place(index.narrow(place, start, stop)))
        return array

    @classmethod
    def transposed(cls, array: Array) -> Array:
        shape = (array.shape or ())[::-1]
        if len(shape) < 2:
            return array
        chunk = decoded_whole(decode_place(array.place))[::-1]
        place = encode_place(Indirect(chunk, is_transposed=True))
        return replace(array, shape=shape, chunk_rows=chunk[0] if chunk else 1, place=place)

    def close(self) -> None:
        self._contents.close()
        self._blob.close()


@functools.lru_cache(maxsize=1024)  # The files of a job repeat most of their attributes.
def _inline_cells(place: Inline) -> pa.Array | None:
    """Convert the bytes that a probe has kept, unless they point to others in their file."""
    dtype = stored_dtype(place.stored)
    if is_variable(dtype):
        return None
    return to_column(np.ndarray(len(place.data) // dtype.itemsize, dtype, place.data), follow_nothing)


def _label(array: Array) -> str:
    return array.path if array.attribute is None else f"{array.path}@{array.attribute}"


def _indirect(place: Place) -> Indirect:
    return place if isinstance(place, Indirect) else Indirect(decoded_whole(place))


def _flat(values: NDArray[Any], array: Array) -> NDArray[Any]:
    """Reshape to one axis for the array's cells, followed by any that each cell has."""
    shape = array.shape or (1,)
    return values.reshape(math.prod(shape), *values.shape[len(shape) :])
