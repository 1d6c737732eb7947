"""MATLAB's arrays, which are stored with their axes reversed: numbers, text and cells."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shardmill.storage.columns.conform import conform, type_of
from shardmill.storage.columns.encode import texts
from shardmill.storage.columns.types import Type
from shardmill.storage.columns.unify import unify
from shardmill.tasks.layout.fetching import Values
from shardmill.tasks.layout.variables import Decoder, Variable, from_code_units, numbers
from shardmill.tasks.readers.tree import Array


class Matrix(Decoder, frozen=True):
    """Numbers or logicals. The stored array is given in MATLAB's order, unless it is a small vector."""

    sizes: tuple[int, ...]  # With the axes of length 1 that MATLAB gives every scalar and vector.

    def convert(self, cells: pa.Array, variable: Variable, *, check: bool) -> pa.Array:
        return conform(cells, variable.element)

    def undone(self, variable: Variable) -> Variable:
        return variable.but(shape=self.sizes).marked(
            note="kept with two axes, as its shape differs between files"
        )


class Text(Decoder, frozen=True):
    """UTF-16 code units, which run along MATLAB's second axis."""

    is_empty: bool = False

    def keeps_rows(self, variable: Variable) -> bool:
        return False

    def convert(self, cells: pa.Array, variable: Variable, *, check: bool) -> pa.Array:
        if self.is_empty:
            return texts([""])
        units = np.moveaxis(numbers(cells).reshape(variable.stored[0].shape or ()).T, 1, -1)
        return from_code_units(units.reshape(-1, units.shape[-1]))

    def undone(self, variable: Variable) -> Variable:
        return variable


CellItem = tuple[tuple[int, ...] | None, Type, Matrix | Text, Array]


class CellArray(Decoder, frozen=True):
    """A cell array whose items one type holds. An item that is `[]` has no shape, and is null."""

    items: list[CellItem]  # In C order.

    def keeps_rows(self, variable: Variable) -> bool:
        return False

    def cells(self, values: Values, variable: Variable, rows: range) -> Iterator[pa.Array]:
        width = math.prod((variable.shape or ())[1:])
        for start in rows:
            items = [
                Variable(array.path, None, shape, element, array.nbytes, (array,), decoder)
                for shape, element, decoder, array in self.items[
                    start * width : min(rows.stop, start + rows.step) * width
                ]
            ]
            column = values.whole_column(items)
            yield conform(column, unify([variable.element, type_of(column)]))

    def undone(self, variable: Variable) -> Variable:
        return variable.but(shape=(variable.stored[0].shape or ())[::-1])
