"""Decoders that add a step to a variable, however it is decoded already."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns import arrays
from shardmill.storage.columns.encode import texts, with_nulls
from shardmill.storage.columns.types import Type, is_number, scalar
from shardmill.storage.errors import InputError
from shardmill.tasks.layout.fetching import Values
from shardmill.tasks.layout.variables import Decoder, Variable, load_decoder, no_cells, numbers, save_decoder


class Wrapper(Decoder, frozen=True):
    """Applies `convert` to the cells of another variable, which has the same shape and stored arrays."""

    inner_element: Type
    inner_decoder: bytes

    @classmethod
    def around(cls, variable: Variable, *fields: Any) -> Variable:
        """Add this step, with its own `fields`, to a variable."""
        return variable.but(decoder=cls(variable.element, save_decoder(variable.decoder), *fields))

    def inner(self, variable: Variable) -> tuple[Decoder, Variable]:
        """The variable without this step, and its decoder."""
        decoder = load_decoder(self.inner_decoder) or Decoder()
        return decoder, variable.but(element=self.inner_element, decoder=decoder)

    def inner_cells(self, values: Values, variable: Variable, rows: range) -> Iterator[pa.Array]:
        decoder, inner = self.inner(variable)
        if 0 in (inner.shape or ()) or not rows:
            return (no_cells(inner.element) for _ in rows)
        return decoder.cells(values, inner, rows)

    def keeps_rows(self, variable: Variable) -> bool:
        decoder, inner = self.inner(variable)
        return (inner.shape or ())[:1] == (variable.shape or ())[:1] and decoder.keeps_rows(inner)

    def cells(self, values: Values, variable: Variable, rows: range) -> Iterator[pa.Array]:
        batches = self.inner_cells(values, variable, rows)
        return (self.convert(cells, variable, check=values.reference) for cells in batches)


class Reshaping(Wrapper, frozen=True):
    """A step that changes the lengths of a variable's axes."""

    inner_shape: tuple[int, ...]

    @classmethod
    def to(cls, shape: tuple[int, ...], variable: Variable, *fields: Any) -> Variable:
        """Add this step, with its own `fields`, to a variable that then has `shape`."""
        own = variable.shape or ()
        cell_bytes = variable.nbytes / math.prod(own) if math.prod(own) else 8
        nbytes = math.ceil(cell_bytes * math.prod(shape))
        return cls.around(variable, own, *fields).but(shape=shape, nbytes=nbytes)

    def inner(self, variable: Variable) -> tuple[Decoder, Variable]:
        return super().inner(variable.but(shape=self.inner_shape))


class Recoded(Wrapper, frozen=True):
    """`value * scale + offset`. A fill value becomes NaN, or null if the result is an integer."""

    fills: tuple[int | float, ...]
    scale: int | float = 1
    offset: int | float = 0

    @classmethod
    def widened(cls, arrow: pa.DataType, variable: Variable, *fields: Any) -> Variable:
        """Add this step to a variable whose cells then have the type `arrow`."""
        nbytes = arrow.byte_width * math.prod(variable.shape or ())
        return cls.around(variable, *fields).but(element=scalar(arrow), nbytes=nbytes)

    def convert(self, cells: pa.Array, variable: Variable, *, check: bool) -> pa.Array:
        stored = numbers(cells)
        absent = arrays.missing(cells)
        for fill in self.fills:
            if (found := stored == fill).any():
                absent = found if absent is None else absent | found
        values = stored.astype(variable.arrow.to_pandas_dtype(), copy=False)
        if (self.scale, self.offset) != (1, 0):
            values = values * self.scale + self.offset
        if absent is None:
            return arrays.wrap(values)
        if values.dtype.kind != "f":
            return with_nulls(values, variable.arrow, absent)
        values = values.copy() if values is stored else values
        np.copyto(values, np.nan, where=absent)
        return arrays.wrap(values)


class Padded(Reshaping, frozen=True):
    """An array made longer along some axes. The new cells are NaN, the integers' `fill`, or null."""

    fill: int | None

    def cells(self, values: Values, variable: Variable, rows: range) -> Iterator[pa.Array]:
        length, *widths = self.inner_shape
        batches = self.inner_cells(values, variable, range(rows.start, min(rows.stop, length), rows.step))
        nothing = no_cells(variable.element)
        for start in rows:
            count = min(rows.step, rows.stop - start)
            had, wanted = (min(count, max(0, length - start)), *widths), (count, *(variable.shape or ())[1:])
            places = {
                axis: np.where(np.arange(new) < old, np.arange(new), -1)
                for axis, (old, new) in enumerate(zip(had, wanted, strict=True))
                if old != new
            }
            yield pick(next(batches) if had[0] else nothing, had, places, self.fill)

    def undone(self, variable: Variable) -> Variable:
        stored = super().undone(variable)
        if len(stored.shape or ()) != len(self.inner_shape):
            return stored
        return self.to(variable.shape or (), stored, self.fill)


class Transcoded(Wrapper, frozen=True):
    """Text that is stored in another encoding than UTF-8."""

    encoding: str

    def convert(self, cells: pa.Array, variable: Variable, *, check: bool) -> pa.Array:
        # The padding that was dropped may have taken the NULs that end a wide character.
        unit = len("aa".encode(self.encoding)) - len("a".encode(self.encoding))
        stored = [text or b"" for text in cells.view(pa.large_binary()).to_pylist()]
        try:
            return texts([(text + bytes(-len(text) % unit)).decode(self.encoding) for text in stored])
        except UnicodeError:
            raise InputError(
                f"{variable.name!r} is not in its declared encoding, {self.encoding}: repair it, or use --raw"
            ) from None


def pick(
    cells: pa.Array, shape: tuple[int, ...], places: Mapping[int, arrays.Integers], fill: int | None = None
) -> pa.Array:
    """Take the given places along some axes of an array, whose cells are flat both before and after.

    The place -1 gives NaN among floats, `fill` among integers, and otherwise null.
    """
    if not places:
        return cells
    if is_number(cells.type) and not cells.null_count:
        filler = np.nan if pa.types.is_floating(cells.type) else fill
        if filler is not None or all(each.min(initial=0) >= 0 for each in places.values()):
            return arrays.wrap(_take(numbers(cells).reshape(shape), places, filler or 0))
    order = _take(np.arange(len(cells)).reshape(shape), places, -1).reshape(-1)
    return cells.take(with_nulls(order, pa.int64(), order < 0))


def _take(grid: NDArray[Any], places: Mapping[int, arrays.Integers], filler: float) -> NDArray[Any]:
    for axis, chosen in places.items():
        if grid.shape[axis]:
            grid = grid.take(chosen, axis)
        else:
            grid = np.empty((*grid.shape[:axis], len(chosen), *grid.shape[axis + 1 :]), grid.dtype)
        grid.swapaxes(0, axis)[chosen < 0] = filler
    return grid
