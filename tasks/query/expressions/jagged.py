"""Gather the rows of ragged columns into arrays of one shape, and scatter the results back."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.arrays import Integers, Pieces
from shardmill.storage.columns.encode import from_numpy
from shardmill.tasks.query.expressions.operations.base import Array, Value, absent, masked

_LONG_ROW = 256  # From this many cells, rows are sliced, since an index takes 8 bytes for each cell.


class Jagged(NamedTuple):
    """Rows whose shapes differ, or of which some are missing."""

    cells: Value  # Those of all rows, one after another.
    pieces: Pieces

    def shapes(self) -> Integers:
        """Return each row's shape, padded with -1 to the greatest rank. A missing row starts with -2."""
        pieces = self.pieces
        ranks = np.diff(pieces.axis_offsets)
        table = np.full((len(ranks), max(1, ranks.max())), -1)
        table[np.arange(table.shape[1]) < ranks[:, None]] = pieces.axes
        if pieces.absent is not None:
            table[pieces.absent] = -2
        return table

    def gather(self, rows: Integers) -> Value:
        """Stack some rows, which must have one shape."""
        pieces, first = self.pieces, rows[0]
        if pieces.absent is not None and pieces.absent[first]:
            return absent(self.cells.data.dtype)
        shape = pieces.axes[pieces.axis_offsets[first] : pieces.axis_offsets[first + 1]].tolist()
        starts, size = pieces.offsets[rows], math.prod(shape)

        def pick(cells: Array) -> Array:
            if size < _LONG_ROW:
                picked = cells[starts[:, None] + np.arange(size)]
            else:
                picked = np.concatenate([cells[start : start + size] for start in starts.tolist()])
            return picked.reshape(len(rows), *shape, *cells.shape[1:])

        return Value(pick(self.cells.data), None if self.cells.mask is None else pick(self.cells.mask))


def by_shape(columns: Iterable[Jagged]) -> list[Integers]:
    """Group the rows so that each column has one shape within a group."""
    table = np.hstack([column.shapes() for column in columns])
    order = np.lexsort(table.T)
    return np.split(order, 1 + np.flatnonzero(np.diff(table[order], axis=0).any(axis=1)))


def scatter(results: Sequence[tuple[Integers, Value]], count: int) -> Value | pa.Array:
    """Put each group's result in its rows' places. Rows of no group are null."""
    shapes = {value.data.shape[1:] for _, value in results}
    if shapes == {()} or (len(shapes) == 1 and sum(len(rows) for rows, _ in results) == count):
        return _placed(results, (count, *shapes.pop()))
    sizes, ranks = np.zeros(count, np.int64), np.full(count, -1)
    for rows, value in results:
        sizes[rows], ranks[rows] = math.prod(value.data.shape[1:]), value.data.ndim - 1
    offsets, axis_offsets = arrays.offsets_of(sizes), arrays.offsets_of(ranks.clip(0))
    axes = np.zeros(axis_offsets[-1], np.int64)
    spread = []
    for rows, (data, mask, _) in results:
        axes[axis_offsets[rows, None] + np.arange(data.ndim - 1)] = data.shape[1:]
        places = offsets[rows, None] + np.arange(sizes[rows[0]])
        spread.append((places.ravel(), Value(data.ravel(), None if mask is None else mask.ravel())))
    cells = _placed(spread, (int(offsets[-1]),))
    pieces = Pieces(None, offsets, axes, axis_offsets, ranks < 0 if ranks.min() < 0 else None)

    def column(values: Array) -> pa.Array:
        filled = pieces._replace(values=from_numpy(values))
        return filled.as_list() if {len(shape) for shape in shapes} == {1} else filled.as_ragged()

    values = masked(cells)
    if values.dtype.kind != "c":
        return column(values)
    return arrays.record({"real": column(values.real), "imag": column(values.imag)}, count, pieces.absent)


def _placed(results: Sequence[tuple[Integers, Value]], shape: tuple[int, ...]) -> Value:
    data = np.zeros(shape, np.result_type(*{value.data.dtype for _, value in results}))
    mask = np.ones(shape, bool)
    for places, value in results:
        data[places], mask[places] = value.data, False if value.mask is None else value.mask
    return Value(data, mask if mask.any() else None)
