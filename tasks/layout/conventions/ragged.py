"""Ragged columns: a flat array, and an index that says which of its slices belong to each row.

This is the mechanism. `nwb`, `cf_ragged` and `indexes` say which arrays it applies to.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.conform import type_of
from shardmill.storage.columns.types import LONG_DOUBLE, Record, Type, array_of, nullable, scalar
from shardmill.storage.errors import InputError
from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.fetching import Values
from shardmill.tasks.layout.variables import Decoder, Variable, load_decoder, no_cells, numbers, save_decoder
from shardmill.tasks.readers.base import BATCH_BYTES
from shardmill.tasks.readers.tree import Array, StepTooLong, Tree, join_cells

# What an index holds for each row. Offsets begin with 0, and so have one entry more than there are rows.
Kind = Literal["ends", "offsets", "counts"]

_LARGEST_BATCH_BYTES = 64 << 20


class Index(NamedTuple):
    """A series of integers that divides a flat array into rows."""

    variable: Variable  # 1-D.
    kind: Kind

    @property
    def rows(self) -> int:
        return self.variable.length - (self.kind == "offsets")

    def ends(self, tree: Tree) -> Iterator[arrays.Integers]:
        """Yield where each row ends in the flat array, in batches."""
        end = 0
        for batch in integers(tree, self.variable, int(self.kind == "offsets")):
            ends = end + np.cumsum(batch.clip(0)) if self.kind == "counts" else batch
            end = ends[-1]
            yield ends

    def total(self, tree: Tree, limit: int) -> int | None:
        """Return the length of the array that this indexes, or None if it goes back or past `limit`."""
        end = 0
        try:
            for ends in self.ends(tree):
                if not 0 <= ends.min() <= ends.max() <= limit or (np.diff(ends, prepend=end) < 0).any():
                    return None
                end = int(ends[-1])
        except InputError:  # Reading will report it, unless the index is excluded.
            return None
        return end

    def has_starts(self, tree: Tree, series: Variable) -> bool:
        """Whether a series holds the start of each row, counting from either 0 or 1."""
        starts, end, bases = _Cursor(Values(tree), series, 0, _step(series)), 0, set[int]()
        for ends in self.ends(tree):
            shifts = _as_integers(starts.take(len(ends))) - np.append(end, ends[:-1])
            end = ends[-1]
            bases |= {int(shifts.min()), int(shifts.max())}
        return bases <= {0} or bases == {1}


def integers(tree: Tree, variable: Variable, start: int = 0) -> Iterator[arrays.Integers]:
    """Yield the values of a 1-D variable from `start` on, in batches."""
    return map(_as_integers, _batches(Values(tree), variable, start, _step(variable)))


def _step(variable: Variable) -> int:
    return max(1, BATCH_BYTES * variable.length // max(1, variable.stored[0].nbytes))


def _as_integers(cells: pa.Array) -> arrays.Integers:
    with np.errstate(invalid="ignore"):
        return numbers(cells).astype(np.int64)


def _batches(values: Values, variable: Variable, start: int, step: int) -> Iterator[pa.Array]:
    """Yield a variable's slices from `start` on, in batches of at most `step`."""
    stop = variable.length
    while start < stop:
        # Readers that share `Values` must advance together, and these go at their own pace.
        own = Values(values.tree, values.standard, reference=values.reference)
        try:
            for batch in own.slices(variable, range(start, stop, step)):
                start += len(batch)
                yield batch
        except StepTooLong as error:
            step = error.step


class _Cursor:
    """Reads on through a variable, any number of slices at a time, decoding nothing twice."""

    def __init__(self, values: Values, variable: Variable, start: int, step: int) -> None:
        self._batches = _batches(values, variable, start, max(1, step))
        self._held = no_cells(array_of(variable.element, (variable.shape or ())[1:]))

    def take(self, count: int) -> pa.Array:
        pieces = []
        while count > len(self._held):
            pieces += [self._held] if len(self._held) else []
            count -= len(self._held)
            self._held = next(self._batches)
        last, self._held = self._held.slice(0, count), self._held.slice(count)
        return join_cells([*pieces, last]) if pieces else last


class _Inner(msgspec.Struct, frozen=True, array_like=True):
    """A variable within a decoder, without its stored arrays."""

    shape: tuple[int, ...]
    element: Type
    nbytes: int
    decoder: bytes
    axes: tuple[str, ...]

    @classmethod
    def of(cls, variable: Variable) -> _Inner:
        decoder = save_decoder(variable.decoder)
        return cls(variable.shape or (), variable.element, variable.nbytes, decoder, variable.marks.axes)

    def variable(self, outer: Variable, stored: tuple[Array, ...]) -> Variable:
        decoder = load_decoder(self.decoder)
        return outer.but(
            shape=self.shape, element=self.element, nbytes=self.nbytes, stored=stored, decoder=decoder
        ).marked(axes=self.axes)


class RaggedRows(Decoder, frozen=True):
    """The variable's stored arrays are the flat array's `flat_count`, and then those of the index."""

    flat: _Inner
    flat_count: int
    index: _Inner
    kind: Kind
    is_guess: bool  # No convention declares it, so it is given up if other files have no such index.

    def keeps_rows(self, variable: Variable) -> bool:
        return False

    def _parts(self, variable: Variable) -> tuple[Variable, Index]:
        flat = self.flat.variable(variable, variable.stored[: self.flat_count])
        return flat, Index(self.index.variable(variable, variable.stored[self.flat_count :]), self.kind)

    def cells(self, values: Values, variable: Variable, rows: range) -> Iterator[pa.Array]:
        flat, index = self._parts(variable)
        length, end = self.flat.shape[0], _start_of(values, index, rows.start)
        entries = _Cursor(values, index.variable, rows.start + (self.kind == "offsets"), rows.step)
        slices = _Cursor(values, flat, end, rows.step * length // index.rows)
        for start in rows:
            found = _as_integers(entries.take(min(rows.step, rows.stop - start)))
            edges = arrays.offsets_of(found.clip(0) if self.kind == "counts" else np.diff(found, prepend=end))
            count = int(edges[-1])
            nbytes = count * flat.nbytes // max(1, length)
            if nbytes > _LARGEST_BATCH_BYTES and len(rows) > 1 and len(found) > 1:
                raise StepTooLong(max(1, len(found) * _LARGEST_BATCH_BYTES // (2 * nbytes)))
            end += count
            yield _grouped(slices.take(count), edges)

    def with_flat(self, variable: Variable, change: Callable[[Variable], Variable]) -> Variable:
        """Return the variable with a change, which keeps its length, made to the flat array within it."""
        flat, index = self._parts(variable)
        return ragged(change(flat), index, is_guess=self.is_guess).but(marks=variable.marks)

    def undone(self, variable: Variable) -> Variable:
        if self.is_guess:
            return _as_stored(self._parts(variable)[0])
        return self.with_flat(variable, _as_stored)


def _as_stored(flat: Variable) -> Variable:
    return (flat.decoder or Decoder()).undone(flat)


def _start_of(values: Values, index: Index, row: int) -> int:
    """Return where a row begins in the flat array."""
    if not row:
        return 0
    if index.kind != "counts":
        return int(_as_integers(_Cursor(values, index.variable, row - (index.kind == "ends"), 1).take(1))[0])
    for ends in index.ends(values.tree):
        if row <= len(ends):
            break
        row -= len(ends)
    return int(ends[row - 1])


def _grouped(slices: pa.Array, edges: arrays.Integers) -> pa.Array:
    """Gather consecutive slices into rows. An array of records becomes a record of arrays."""
    kind, count = type_of(slices), len(edges) - 1
    if isinstance(kind, Record) and kind != LONG_DOUBLE:
        return arrays.record({name: _grouped(slices.field(name), edges) for name in kind.names}, count)
    if not (shape := arrays.fixed_shape(slices.type)):
        return arrays.list_rows(slices, edges)
    axes = np.column_stack([np.diff(edges), np.tile(shape, (count, 1))]).ravel()
    axis_offsets = np.arange(count + 1) * (len(shape) + 1)
    return arrays.Pieces(
        arrays.fixed_values(slices), edges * math.prod(shape), axes, axis_offsets
    ).as_ragged()


def ragged(flat: Variable, index: Index, *, is_guess: bool = False, **marks: Any) -> Variable:
    """Make the variable that has a row for each entry of `index`, whose `total` is the length of `flat`."""
    element = nullable(array_of(array_of(flat.element, (flat.shape or ())[1:]), (1,)))
    decoder = RaggedRows(_Inner.of(flat), len(flat.stored), _Inner.of(index.variable), index.kind, is_guess)
    stored = (*flat.stored, *index.variable.stored)
    variable = flat.but(shape=(index.rows,), element=element, stored=stored, decoder=decoder)
    notes = flat.marks.note, f"divided into rows by {index.variable.path.rpartition('/')[2]}"
    return variable.marked(note=", and ".join(filter(None, notes)), **marks)


def install(inventory: Inventory, stored: Variable, column: Variable) -> None:
    """Replace a flat dataset by its ragged column. Labels along the flat axis are then no longer aligned."""
    axes, flat_axis = inventory.declared(column).axes, inventory.current(stored)[0].marks.axis
    if flat_axis in axes:
        inventory.declare(column, axes={name: path for name, path in axes.items() if name != flat_axis})
    inventory.replace(stored, column)


class RowStarts(Decoder, frozen=True):
    """Offsets without their last entry, which is only the flat array's length."""

    def keeps_rows(self, variable: Variable) -> bool:
        return True


class WithEnd(Decoder, frozen=True):
    """The starts of rows and then the end of the last, which together are offsets."""

    end: int

    def cells(self, values: Values, variable: Variable, rows: range) -> Iterator[pa.Array]:
        length = (variable.stored[0].shape or (0,))[0]
        batches = values.stored_cells(
            variable.stored[0], range(rows.start, min(rows.stop, length), rows.step)
        )
        for start in rows:
            found = _as_integers(next(batches)) if start < length else np.empty(0, np.int64)
            yield arrays.wrap(
                np.append(found, self.end) if min(start + rows.step, rows.stop) > length else found
            )


def with_end(starts: Variable, end: int) -> Variable:
    """Make offsets of a plain dataset that gives only where each row starts."""
    length = starts.length
    return starts.but(shape=(length + 1,), element=scalar(pa.int64()), decoder=WithEnd(end))
