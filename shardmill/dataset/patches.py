"""Tiles of the arrays in one column of a dataset."""

import dataclasses
import math
from typing import TypeVar

import numpy as np
import pyarrow as pa

from shardmill.batching.formats import check_names
from shardmill.dataset.addresses import Addresses, Runs, addresses_of
from shardmill.dataset.fetching import RowFetcher, in_order, row_width
from shardmill.dataset.lookups import Buffer, Lookup
from shardmill.dataset.sidecars import fetcher_for
from shardmill.dataset.table import Columns, Rows, as_array, expanded
from shardmill.dataset.view import View
from shardmill.report.outcomes import count
from shardmill.storage.columns import arrays
from shardmill.storage.columns.arrays import Integers, Pieces, offsets_of, wrap
from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.conform import conform, type_of
from shardmill.storage.columns.decode import Values, to_numpy
from shardmill.storage.columns.encode import shape_rows
from shardmill.storage.columns.types import Tensor, Type, scalar
from shardmill.storage.columns.unify import unify
from shardmill.storage.errors import StorageError, UsageError
from shardmill.tasks.jobs import expansions
from shardmill.tasks.query.columns import null_column
from shardmill.tasks.query.errors import StepError
from shardmill.tasks.query.expansion import slices

T = TypeVar("T")


class Patches(View):
    """Tiles, indexed and batched like the rows of a dataset. Get them from `Dataset.patches`.

    A sample's number is its row times `_per_row`, plus its own number within that row.
    """

    def __init__(self, view: View, rule: expansions.Patches) -> None:
        check_names([rule.name], dict.fromkeys(view._columns))
        try:
            slices.check_patches(rule, view.types)
            samples, self._per_row, self._tile = _tiles_in(view, rule)
        except StepError as error:
            raise UsageError(str(error)) from None
        if len(view) and not len(samples):
            raise UsageError(slices.no_patch_fits(rule))
        super().__init__(view._fetcher, samples, view._columns, view._format)
        self._rule, self._fresh_rows = rule, max(1, len(view)) / max(1, len(samples))

    def __repr__(self) -> str:
        return f"<{count(len(self), 'tile')} of {self._tile}: {', '.join(self._columns)}>"

    @property
    def _kinds(self) -> dict[str, Type]:
        corner = Tensor(scalar(pa.int64()), (len(self._rule.shape),))
        return super()._kinds | {self._rule.name: self._tile, slices.corner_column(self._rule): corner}

    def _added(self) -> dict[str, str]:
        name = self._rule.name
        return {slices.corner_column(self._rule): name} if name in self._columns else {}

    def _lookups(self) -> list[Lookup]:
        return [_TileLookup(self._columns, rule=self._rule, kinds=self._kinds, per_row=self._per_row)]


@dataclasses.dataclass(kw_only=True)
class _TileLookup(Lookup):
    """Copies each tile's own cells, and nothing else of its row."""

    rule: expansions.Patches
    kinds: dict[str, Type]
    per_row: int

    def rows(self, samples: Rows) -> Integers:
        return as_array(samples) // self.per_row

    def covered(self, samples: Rows) -> Rows:
        if isinstance(samples, range):
            return range(samples.start // self.per_row, (samples.stop - 1) // self.per_row + 1)
        return np.unique(self.rows(samples))

    @property
    def _repeated(self) -> Columns:
        return tuple(name for name in self.columns if name != self.rule.name)

    def sample_bytes(self, fetcher: RowFetcher) -> float:
        tile = min(row_width(self.kinds[self.rule.name]), fetcher.row_bytes((self.rule.name,)))
        lines = math.prod(self.rule.shape[:-1])  # Each has an address.
        return tile + 8 * lines + fetcher.row_bytes(self._repeated)

    def read_ahead(self, fetcher: RowFetcher, samples: Rows) -> None:
        fetcher.read_ahead(self.rows(samples), self._repeated)

    def arrow(self, holder: RowFetcher | Buffer, samples: Rows) -> pa.RecordBatch:
        columns = self._tiles(holder, samples)
        if names := self._repeated:
            columns |= dict(zip(names, holder.arrow(self.rows(samples), names).columns, strict=True))
        return batch_of(self._in_turn(columns))

    def numpy(self, fetcher: RowFetcher, samples: Rows) -> dict[str, Values]:
        tiles = {
            name: to_numpy(each, self.kinds[name]) for name, each in self._tiles(fetcher, samples).items()
        }
        return self._in_turn(tiles | fetcher.numpy(self.rows(samples), self._repeated))

    def _in_turn(self, columns: dict[str, T]) -> dict[str, T]:
        """Put columns in the view's order, with the corners last."""
        return {name: columns[name] for name in self.columns} | columns

    def _tiles(self, holder: RowFetcher | Buffer, samples: Rows) -> dict[str, pa.Array]:
        name, corner = self.rule.name, slices.corner_column(self.rule)
        if name not in self.columns:
            return {}
        if not len(samples):
            return {key: null_column(self.kinds[key], 0) for key in (name, corner)}
        rows, numbers = np.divmod(as_array(samples), self.per_row)
        pieces, groups = [], []
        for places, column, runs in holder.find(rows, name):
            tiles, corners = _cut(self.rule, column, runs, numbers[places])
            starts = shape_rows(wrap(corners), len(places), corners.shape[1:])
            pieces.append(batch_of({name: conform(tiles, self.kinds[name]), corner: starts}))
            groups.append(places)
        return dict(zip((name, corner), in_order(pieces, groups).columns, strict=True))


def _cut(
    rule: expansions.Patches, column: Addresses, rows: Runs, numbers: Integers
) -> tuple[pa.Array, Integers]:
    """Copy a tile from each of some rows, by its number there. Return the tiles and their corners."""
    arrow, rank, count = column.arrow, len(rule.shape), len(numbers)
    if pa.types.is_struct(arrow) and not arrays.is_ragged(arrow):
        fields = [_cut(rule, child, rows, numbers) for child in column.children]
        parts = {field.name: tiles for field, (tiles, _) in zip(arrow, fields, strict=True)}
        return arrays.record(parts, count), fields[0][1]
    cells, whole, axes, axis_offsets = _cells_of(column, rows)
    if (np.multiply.reduceat(axes, axis_offsets[:-1], dtype=float) != whole.counts).any():
        raise StorageError(
            f"a row of {rule.name!r} does not fit its shape: the dataset is damaged, so restore it"
        )
    leading = axes[first_axes := axis_offsets[:-1, None] + np.arange(rank)]
    corners = slices.tile_corners(rule, leading, numbers)
    # A tile is lines of consecutive cells, each along its last axis and all the row's later ones.
    strides = np.reshape(whole.counts, (-1, 1)) // leading.cumprod(axis=1)
    lines = np.indices((*rule.shape[:-1], 1)).reshape(rank, -1)
    starts = (whole.starts + (corners * strides).sum(axis=1))[:, None] + strides @ lines
    lengths, each = strides[:, -1] * rule.shape[-1], lines.shape[1]
    counts = lengths.item(0) if (lengths == lengths[0]).all() else lengths.repeat(each)
    values = cells.take(Runs(whole.blocks.repeat(each), starts.ravel(), counts))
    axes[first_axes] = rule.shape
    shape = axes[: axis_offsets[1]]
    if (np.diff(axis_offsets) == len(shape)).all() and (axes.reshape(count, -1) == shape).all():
        return shape_rows(values, count, tuple(shape.tolist())), corners
    return Pieces(values, offsets_of(lengths * each), axes, axis_offsets).as_ragged(), corners


def _cells_of(column: Addresses, rows: Runs) -> tuple[Addresses, Runs, Integers, Integers]:
    """Return a column's cells, where each row's lie, and the rows' shapes as `Pieces` holds them."""
    if arrays.is_ragged(column.arrow):
        data, shapes = column.children
        lengths = shapes.inner(rows)
        axes = arrays.unwrap(shapes.children[0].take(lengths), np.int64)
        return data.children[0], data.inner(rows), axes, offsets_of(np.asarray(lengths.counts))
    shape, edges = arrays.fixed_shape(column.arrow), np.arange(len(rows.blocks) + 1)
    if not shape:
        cells = column.inner(rows)
        return column.children[0], cells, np.array(cells.counts), edges
    while arrays.fixed_shape(column.arrow):
        column, rows = column.children[0], column.inner(rows)
    return column, rows, np.tile(shape, len(rows.blocks)), edges * len(shape)


def _tiles_in(view: View, rule: expansions.Patches) -> tuple[Rows, int, Type]:
    """Return the samples, the most tiles in a row, and a tile's type. This reads only a ragged column."""
    kind, rows, none = view.types[rule.name], view._rows, np.empty(0, np.int64)
    kinds = {type_of(slices.cut_tiles(rule, null_column(kind, 0), none, none)[rule.name])}
    if (each := slices.fixed_tile_count(rule, kind)) is not None:
        if isinstance(rows, range):
            return range(rows.start * each, rows.stop * each), max(1, each), unify(kinds)
        counts = np.full(len(rows), each)
    else:
        found, seen = [none], set()
        for batch in fetcher_for(view._fetcher.table, is_one_pass=True).scan(rows, (rule.name,)):
            found.append(slices.tile_counts(rule, batch.column(0)))
            if len(tiled := np.flatnonzero(found[-1])):
                column, zeros = addresses_of([batch.column(0)]), np.zeros_like(tiled)
                seen.add(type_of(_cut(rule, column, Runs(zeros, tiled), zeros)[0]))
        counts, kinds = np.concatenate(found), seen or kinds
    per_row = int(counts.max(initial=1))
    return expanded(as_array(rows) * per_row, counts), per_row, unify(kinds)
