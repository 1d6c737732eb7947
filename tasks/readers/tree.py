"""A file as a tree of named arrays. HDF5, NumPy and Zarr files all get their row layout through it.

Paths have no leading slash, and the root's is empty.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns.arrays import fixed_rows, fixed_values, record, unwrap, wrap
from shardmill.storage.columns.conform import conform, type_of
from shardmill.storage.columns.types import LONG_DOUBLE, Record, Tensor, Type, is_number
from shardmill.storage.columns.unify import Settle, unify
from shardmill.storage.inputs import InputFile
from shardmill.tasks.readers.remarks import NO_REMARKS, Remarks

_SCAN_BYTES = 4 << 20

# The HDF5 class of each field that reads as an integer but is none. A key is the field's path through
# nested compounds, and () is the cell itself.
StoredClasses: TypeAlias = dict[tuple[str, ...], Literal["bitfield", "time"]]


class Array(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A dataset, or an attribute of the group or dataset at `path`."""

    path: str
    attribute: str | None
    shape: tuple[int, ...] | None  # () for a scalar; None if it has no value at all.
    element: Type  # Of one cell, so a slice has the type `array_of(element, shape[1:])`.
    nbytes: int  # Decoded; an estimate for variable-length data.
    chunk_rows: int = 1  # Cuts along axis 0 at multiples of this decode nothing twice.
    place: bytes = b""  # The tree's own note of where the bytes are.
    problem: str = ""  # Why it cannot be read. An error unless the array is excluded.
    first_axis: int = 0  # The stored axis that `shape` has first. A tree is only ever given 0.


class Link(NamedTuple):
    """A link that was not followed."""

    path: str
    target: str
    reason: str  # It dangles, forms a cycle or leads outside the input's folder.


class Group(NamedTuple):
    path: str


class StepTooLong(Exception):
    """The next rows hold far more than `Array.nbytes` suggests. Ask for them again, `step` at a time."""

    def __init__(self, step: int) -> None:
        self.step = step


class Tree(ABC):
    """One open file. An `Array` described by another process can be read without a new walk."""

    is_netcdf = False  # The format is netCDF, though no attribute says so.

    @abstractmethod
    def __init__(self, file: InputFile, *, reference: bool = False) -> None:
        """With `reference`, read through the format's own library and no fast path."""

    @abstractmethod
    def members(self, group: str) -> list[str]:
        """List the names in a group. This must be cheap, even if there are a million."""

    @abstractmethod
    def node(self, path: str) -> Group | Array | Link:
        """Describe what is at a path. Links are followed, so an object appears at each of its places."""

    @abstractmethod
    def attributes(self, path: str) -> list[Array]:
        """Describe the attributes of the group or dataset at a path."""

    @abstractmethod
    def slices(self, array: Array, start: int, stop: int, step: int) -> Iterator[pa.Array]:
        """Read rows `start` to `stop` along axis 0, exactly `step` at a time but for the last.

        Values may prove a wider type than was described: bytes where text is not UTF-8.
        Ask for every column before reading any, so that they can share the memory for decoded chunks.
        If there is more than one step, any may raise `StepTooLong`.
        """

    @abstractmethod
    def whole(self, array: Array) -> pa.Array:
        """Read all of a dataset or attribute as one row, which is null if it has no value."""

    def cells_along(self, array: Array, axis: int, start: int, stop: int) -> pa.Array:
        """Read the cells from `start` to `stop` along an axis, in C order once that axis is moved first.

        This default reads through the whole array. Override it if the format can read just that range.
        """
        length, *rest = array.shape or ()
        step = max(1, _SCAN_BYTES * length // max(1, array.nbytes))
        wanted = (*[slice(None)] * axis, slice(start, stop))
        batches = (flatten(rows, array.element, tuple(rest)) for rows in self.slices(array, 0, length, step))
        kept = join_cells([_pick(cells, lambda flat: flat.reshape(-1, *rest)[wanted]) for cells in batches])
        shape = (length, *rest[: axis - 1], stop - start, *rest[axis:])
        return _pick(kept, lambda flat: np.moveaxis(flat.reshape(shape), axis, 0))

    def cells(self, arrays: Sequence[Array]) -> pa.Array:
        """Read every cell of arrays that have values and one element type, back to back in C order.

        A tree may read many small arrays far faster this way than one by one.
        """
        return join_cells([flatten(self.whole(array), array.element, array.shape or ()) for array in arrays])

    def stored_classes(self, array: Array) -> StoredClasses:
        """Tell which fields of an array read as integers but are stored as bit fields or times."""
        return {}

    def remarks(self) -> Remarks:
        """Return what the nodes asked for have shown: other files that they need, and unwritten chunks."""
        return NO_REMARKS

    @classmethod
    def narrow(cls, array: Array, start: int, stop: int) -> Array:
        """Return the array with only as much of `place` as reading these rows needs."""
        return array

    @classmethod
    def transposed(cls, array: Array) -> Array:
        """Return a dataset with its axes reversed, to be read like any other."""
        return msgspec.structs.replace(
            array, problem="only HDF5 can be read with its axes reversed; use --raw"
        )

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _pick(cells: pa.Array, view: Callable[[NDArray[Any]], NDArray[Any]]) -> pa.Array:
    """Copy the cells that `view` picks from a flat array, in the order that it gives them."""
    if is_number(cells.type) and not cells.null_count:
        return wrap(view(unwrap(cells, cells.type.to_pandas_dtype())).flatten())
    return cells.take(wrap(view(np.arange(len(cells))).flatten()))


def join_cells(pieces: Sequence[pa.Array], settle: Settle | None = None) -> pa.Array:
    """Concatenate cells, of which some may have proved a wider type than others."""
    common = unify(map(type_of, pieces), settle)
    return pa.concat_arrays([conform(piece, common) for piece in pieces])


def flatten(rows: pa.Array, element: Type, shape: tuple[int, ...]) -> pa.Array:
    """Undo `shape_rows`: the cells of rows that each have `shape`, in C order."""
    count = len(rows) * math.prod(shape)
    if not count:
        return conform(pa.nulls(0), element)
    if not shape:
        return rows
    if isinstance(element, Record) and element != LONG_DOUBLE:
        return record({name: flatten(rows.field(name), kind, shape) for name, kind in element.fields}, count)
    if isinstance(element, Tensor):
        return fixed_rows(fixed_values(rows, len(shape) + len(element.shape)), element.shape)
    return fixed_values(rows, len(shape))
