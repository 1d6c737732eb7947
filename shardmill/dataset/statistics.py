"""Statistics of columns, gathered a batch at a time and merged in any grouping."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.dataset.tally import Tally
from shardmill.storage.columns import arrays
from shardmill.storage.columns.decode import join_complex, to_numpy
from shardmill.storage.columns.types import LONG_DOUBLE, List, Ragged, Record, Tensor, Type, innermost
from shardmill.storage.errors import UsageError

_CELLS_AT_ONCE = 1 << 16  # Their float64 copy stays in the processor's cache.


class Moments(NamedTuple):
    """The counts, extremes, mean and spread of numbers. All but the counts leave out NaN and infinities.

    Each field has one entry for each channel, or no axis if there are no channels.
    """

    finite: NDArray[np.int64]
    nans: NDArray[np.int64]
    infinities: NDArray[np.int64]
    zeros: NDArray[np.int64]
    min: NDArray[Any]  # In the column's own dtype. Like `max` and `mean`, meaningless where `finite` is 0.
    max: NDArray[Any]
    mean: NDArray[np.float64]
    squares: NDArray[np.float64]  # The sum of squared distances from the mean.

    @property
    def std(self) -> NDArray[np.float64]:
        """The population's standard deviation, as `numpy.std` gives it."""
        return np.sqrt(self.squares / np.maximum(self.finite, 1))

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, cells: NDArray[Any]) -> Moments:
        """Measure cells along their last axis, leaving out those that are masked."""
        values, shape = np.asarray(cells), cells.shape[:-1]
        present: Any = True if type(cells) is np.ndarray else ~np.ma.getmaskarray(cells)
        nans = infinities = np.zeros(shape, np.int64)
        lowest, highest = _limits(values.dtype)
        if values.dtype.kind == "f" and not (is_finite := np.isfinite(values)).all():
            nans, infinities = _count(np.isnan(values) & present), _count(np.isinf(values) & present)
            present = is_finite & present
        finite = np.full(shape, values.shape[-1]) if present is True else _count(present)
        wide = values.astype(np.float64)
        mean = wide.sum(-1, where=present) / np.maximum(finite, 1)
        wide -= mean[..., None]
        if present is not True:
            wide[~present] = 0
        return cls(
            finite,
            nans,
            infinities,
            _count(values == 0 if present is True else (values == 0) & present),
            values.min(-1, where=present, initial=highest),
            values.max(-1, where=present, initial=lowest),
            mean,
            np.einsum("...i,...i->...", wide, wide),
        )

    @np.errstate(all="ignore")
    def merge(self, other: Moments | None) -> Moments:
        """Combine with the moments of other cells, by Chan's update, which is accurate for a large mean."""
        if other is None:
            return self
        if self.mean.shape != other.mean.shape:
            raise UsageError(
                f"some rows have channels of shape {other.mean.shape} and others {self.mean.shape}: "
                "choose an axis whose length is the same in every row"
            )
        finite, gap = self.finite + other.finite, other.mean - self.mean
        share = other.finite / np.maximum(finite, 1)
        return Moments(
            finite,
            self.nans + other.nans,
            self.infinities + other.infinities,
            self.zeros + other.zeros,
            np.minimum(self.min, other.min),
            np.maximum(self.max, other.max),
            self.mean + gap * share,
            self.squares + other.squares + gap * (gap * (self.finite * share)),
        )


def _count(mask: NDArray[np.bool_]) -> Any:
    return np.count_nonzero(mask, axis=-1 if mask.ndim > 1 else None)


def _limits(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def leaves(name: str, column: pa.Array, kind: Type) -> Iterator[tuple[str, pa.Array, Type]]:
    """Yield the column itself or, if it holds records, each of their fields, named as `event.energy`."""
    inner = innermost(kind)
    if not isinstance(inner, Record) or inner.is_complex or inner == LONG_DOUBLE:
        yield name, column, kind
    elif isinstance(kind, Tensor | List | Ragged):
        yield from leaves(name, arrays.take_apart(column, kind).values, kind.element)
    else:
        for (field, field_kind), child in zip(inner.fields, column.flatten(), strict=True):
            yield from leaves(f"{name}.{field}", child, field_kind)


class Statistics:
    """The running statistics of a column, or of one of its `leaves`.

    Arrays count element by element, and complex numbers by their magnitude.
    `axis` names the axes of a row that are channels, each of which gets its own `moments`. Values are
    counted exactly until more than `most_values` differ, and then not at all. Elements equal to `fill`
    count as nulls.
    """

    def __init__(
        self, axis: int | tuple[int, ...] | None = None, most_values: float = 10_000, fill: int | None = None
    ) -> None:
        self._axes = (axis,) if isinstance(axis, int) else axis or ()
        self._most_values, self._fill = most_values, fill
        self.rows = 0
        self.nulls = 0  # Null rows, and null elements within rows.
        self.count = 0  # Elements that are not null.
        self.moments: Moments | None = None  # For numbers and bools.
        self.period: tuple[Any, Any] | None = None  # For times: the first and the last.
        self.tally: Tally | None = Tally() if most_values and not self._axes else None
        self.shapes: dict[int, tuple[arrays.Integers, arrays.Integers]] = {}  # Least and greatest, by rank.

    @property
    def values(self) -> dict[Any, int] | None:
        """How often each value occurs, unless too many differ."""
        return None if self.tally is None else dict(self.tally.most_common())

    def add(self, column: pa.Array, kind: Type) -> None:
        self.rows += len(column)
        cells = self._cells(column, kind, is_row=True)
        if self._axes:
            return self._add_channels(to_numpy(column, kind), kind)
        if type(cells) is np.ndarray and cells.dtype in (np.uint8, np.uint16) and len(cells):
            return self._add_histogram(cells)
        for start in range(0, len(cells), _CELLS_AT_ONCE):
            self._add_cells(cells[start : start + _CELLS_AT_ONCE])
        return None

    def merge(self, other: Statistics) -> None:
        """Take in the statistics of other rows."""
        self.rows += other.rows
        self.nulls += other.nulls
        self.count += other.count
        self.moments = other.moments.merge(self.moments) if other.moments else self.moments
        if other.period:
            self._widen_period(*other.period)
        for least, greatest in other.shapes.values():
            self._widen_shapes(least, greatest)
        self._tally(other.tally)

    def _cells(self, column: pa.Array, kind: Type, is_row: bool = False) -> NDArray[Any]:
        """Flatten a column to its elements, counting the nulls and noting the shapes on the way."""
        if isinstance(kind, Record) and kind.is_complex:
            (real, imag), part = column.flatten(), kind.fields[0][1]
            ours, theirs = self._cells(real, part, is_row), Statistics()._cells(imag, part)
            return _magnitude(ours, theirs) if len(ours) == len(theirs) else ours[:0]
        self.nulls += column.null_count
        if isinstance(kind, Tensor):
            return self._cells(arrays.fixed_values(column, len(kind.shape)), kind.element)
        if isinstance(kind, List | Ragged):
            pieces = arrays.take_apart(column, kind)
            if is_row:
                self._note_shapes(pieces)
            return self._cells(pieces.values, kind.element)
        self.count += len(column) - column.null_count
        if column.type.num_fields and kind != LONG_DOUBLE:  # Maps and unions have no order or tally.
            self.tally = None
            return np.empty(0)
        if self.tally is None and pa.types.is_large_string(column.type):
            return np.empty(0)
        cells = to_numpy(column, kind)
        assert not isinstance(cells, dict)
        if self._fill is None or cells.dtype.kind not in "iuf":
            return cells
        is_fill = np.ma.filled(cells == self._fill, False)
        fills = int(np.count_nonzero(is_fill))
        self.nulls, self.count = self.nulls + fills, self.count - fills
        return cells[~is_fill] if fills else cells

    def _add_cells(self, cells: NDArray[Any]) -> None:
        if type(cells) is not np.ndarray:
            cells = np.ma.compressed(cells)
        if cells.dtype.kind in "mM":
            if len(cells := cells[~np.isnat(cells)]):
                self._widen_period(cells.min(), cells.max())
        elif cells.dtype != object:
            self.moments = Moments.of(cells).merge(self.moments)
        if self.tally is not None:
            self._tally(Tally.of(cells))

    def _add_histogram(self, cells: NDArray[Any]) -> None:
        """Add small integers, such as pixels, by counting each value once and working from those counts."""
        size, starts = int(cells.max()) + 1, range(0, len(cells), _CELLS_AT_ONCE)
        bins = np.asarray(sum(np.bincount(cells[at : at + _CELLS_AT_ONCE], minlength=size) for at in starts))
        values = np.flatnonzero(bins).astype(cells.dtype)
        repeats = bins[values]
        mean = np.average(values, weights=repeats)
        squares = ((values - mean) ** 2 * repeats).sum()
        counts = Moments.of(values)._replace(finite=repeats.sum(), zeros=bins[0], mean=mean, squares=squares)
        self.moments = counts.merge(self.moments)
        self._tally(Tally(values, repeats))

    def _add_channels(self, values: Any, kind: Type) -> None:
        stacks = [values] if values.dtype != object else [row for row in values if row is not None]
        for stack in stacks:
            if np.asarray(stack).dtype.kind not in "biufc":
                raise UsageError(f"only numbers have statistics by channel, and this column holds {kind}")
            stack = stack[None] if values.dtype == object else stack
            rank = stack.ndim - 1
            if not all(-rank <= axis < rank for axis in self._axes):
                raise UsageError(f"a row of shape {stack.shape[1:]} lacks one of the axes {self._axes}")
            stack = abs(stack) if stack.dtype.kind == "c" else stack
            if self._fill is not None:
                stack = np.ma.masked_where(np.asarray(stack) == self._fill, stack)
            order = [axis % rank + 1 for axis in self._axes]
            moved = stack.transpose(*order, *(axis for axis in range(rank + 1) if axis not in order))
            cells = moved.reshape(*moved.shape[: len(order)], math.prod(moved.shape[len(order) :]))
            self.moments = Moments.of(cells.copy()).merge(self.moments)

    def _note_shapes(self, pieces: arrays.Pieces) -> None:
        starts, ranks = pieces.axis_offsets[:-1], np.diff(pieces.axis_offsets)
        if pieces.absent is not None:
            starts, ranks = starts[~pieces.absent], ranks[~pieces.absent]
        for rank in np.flatnonzero(np.bincount(ranks)):
            shapes = pieces.axes[starts[ranks == rank, None] + np.arange(rank)]
            self._widen_shapes(shapes.min(0), shapes.max(0))

    def _widen_shapes(self, least: arrays.Integers, greatest: arrays.Integers) -> None:
        known = self.shapes.get(len(least), (least, greatest))
        self.shapes[len(least)] = np.minimum(known[0], least), np.maximum(known[1], greatest)

    def _widen_period(self, first: Any, last: Any) -> None:
        known = self.period or (first, last)
        self.period = min(known[0], first), max(known[1], last)

    def _tally(self, counts: Tally | None) -> None:
        if self.tally is not None and counts is not None:
            self.tally.merge(counts)
        if counts is None or len(self.tally or ()) > self._most_values:
            self.tally = None


def _magnitude(real: NDArray[Any], imag: NDArray[Any]) -> NDArray[Any]:
    if type(real) is not np.ndarray or type(imag) is not np.ndarray:
        return np.ma.hypot(real, imag)
    return abs(join_complex(real, imag))  # Several times as fast as `hypot`.
