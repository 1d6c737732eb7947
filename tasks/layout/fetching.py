"""Read variables from an open tree, one at a time or one column of many items at once."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from shardmill.storage.columns.arrays import Mask
from shardmill.storage.columns.conform import conform, type_of
from shardmill.storage.columns.encode import ragged_rows, shape_rows, with_nulls
from shardmill.storage.columns.types import Enum, Record, Scalar, Type, nullable
from shardmill.tasks.layout.declarations import NO_STANDARD, Standard
from shardmill.tasks.layout.variables import Variable, no_cells
from shardmill.tasks.readers.tree import Array, Tree, flatten, join_cells


class _SharedStream:
    """One pass over an array for several readers, which advance together."""

    def __init__(self, batches: Iterator[pa.Array]) -> None:
        self._batches, self._index, self._batch = batches, -1, None

    def follow(self, count: int) -> Iterator[pa.Array]:
        for index in range(count):
            if index != self._index:
                self._index, self._batch = index, next(self._batches)
            yield self._batch


class Values:
    """Reads variables' values. It keeps the last batch of each array, so use one for one piece of work."""

    def __init__(self, tree: Tree, standard: Standard = NO_STANDARD, *, reference: bool = False) -> None:
        self.tree, self.standard = tree, standard
        self.reference = reference
        self._streams: dict[tuple[str, str | None, range], _SharedStream] = {}

    def stored_rows(self, array: Array, rows: range) -> Iterator[pa.Array]:
        """Read rows of a stored array, only once for all the columns that are views of it."""
        key = array.path, array.attribute, rows
        if key not in self._streams:
            self._streams[key] = _SharedStream(self.tree.slices(array, rows.start, rows.stop, rows.step))
        return self._streams[key].follow(len(rows))

    def stored_cells(self, array: Array, rows: range) -> Iterator[pa.Array]:
        shape = array.shape
        if not shape or array.attribute is not None:
            return iter([self.tree.cells([array])])
        return (flatten(batch, array.element, shape[1:]) for batch in self.stored_rows(array, rows))

    def slices(self, variable: Variable, rows: range) -> Iterator[pa.Array]:
        if variable.decoder is None:
            return self.tree.slices(variable.stored[0], rows.start, rows.stop, rows.step)
        shape = (variable.shape or ())[1:]
        nothing = (no_cells(variable.element) for _ in rows)
        batches = zip(
            rows, nothing if 0 in shape else variable.decoder.cells(self, variable, rows), strict=True
        )
        return (shape_rows(cells, min(rows.step, rows.stop - start), shape) for start, cells in batches)

    def whole(self, variable: Variable) -> pa.Array:
        if variable.shape is None:
            return pa.nulls(1)
        if variable.decoder is None:
            return self.tree.whole(variable.stored[0])
        return shape_rows(self.cells([variable]), 1, variable.shape)

    def cells(self, variables: Sequence[Variable]) -> pa.Array:
        """Read every cell of variables that have values and one element type."""
        if all(variable.decoder is None for variable in variables):
            return self.tree.cells([variable.stored[0] for variable in variables])
        return _joined([self._own_cells(variable) for variable in variables])

    def _own_cells(self, variable: Variable) -> pa.Array:
        shape = variable.shape or (1,)
        if not math.prod(shape):
            return no_cells(variable.element)
        if variable.decoder is None:
            return self.tree.cells(variable.stored)
        return next(variable.decoder.cells(self, variable, range(0, shape[0], shape[0])))

    def whole_column(self, variables: Sequence[Variable | None]) -> pa.Array:
        """Read each variable as one row, which is null for None."""
        present = [variable for variable in variables if variable and variable.shape is not None]
        if not present:
            return pa.nulls(len(variables))
        rows = self._whole_rows(present)
        if len(present) == len(variables):
            return rows
        return spread(
            rows, np.array([bool(variable and variable.shape is not None) for variable in variables])
        )

    def _whole_rows(self, variables: list[Variable]) -> pa.Array:
        """Read each variable as one row, in a single call if their types allow."""
        element = variables[0].element
        if len(variables) > 1 and len({variable.element for variable in variables}) == 1:
            shapes = [variable.shape or () for variable in variables]
            if len(set(shapes)) == 1:
                return shape_rows(self.cells(variables), len(variables), shapes[0])
            if _is_flat(element):
                return ragged_rows(self.cells(variables), shapes, None)
        return _joined([self.whole(variable) for variable in variables])

    def sliced_column(self, variables: Sequence[Variable | None], lengths: Sequence[int]) -> pa.Array:
        """Read the rows of each variable in turn. None gives as many nulls as its place in `lengths` says."""
        present = [variable for variable in variables if variable]
        if not present:
            return pa.nulls(sum(lengths))
        shapes = [variable.shape or (0,) for variable in present]
        if len({(variable.element, shape[1:]) for variable, shape in zip(present, shapes, strict=True)}) == 1:
            rows = shape_rows(self.cells(present), sum(shape[0] for shape in shapes), shapes[0][1:])
        else:
            ranges = (range(0, shape[0], shape[0]) for shape in shapes)
            rows = join_cells([next(self.slices(*each)) for each in zip(present, ranges, strict=True)])
        if len(present) == len(variables):
            return rows
        return spread(rows, np.repeat([variable is not None for variable in variables], lengths))


def _joined(pieces: list[pa.Array]) -> pa.Array:
    return pieces[0] if len(pieces) == 1 else join_cells(pieces)  # Which would copy it.


def _is_flat(element: Type) -> bool:
    """Whether a cell holds no array, whose axes would join those of its row."""
    if isinstance(element, Record):
        return all(_is_flat(field) for _, field in element.fields)
    return isinstance(element, Scalar | Enum)


def spread(rows: pa.Array, is_present: Mask) -> pa.Array:
    """Deal the rows out to the places that are present, and fill the others with nulls."""
    places = with_nulls(np.cumsum(is_present) - is_present, pa.int64(), ~is_present)
    return conform(rows, nullable(type_of(rows))).take(places)
