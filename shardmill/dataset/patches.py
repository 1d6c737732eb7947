"""Tiles of the arrays in one column of a dataset."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.batching.epoch import Seed
from shardmill.batching.formats import check_names
from shardmill.dataset.fetching import RowFetcher
from shardmill.dataset.lookups import Lookup
from shardmill.dataset.sidecars import fetcher_for
from shardmill.dataset.table import Rows, as_array
from shardmill.dataset.view import View
from shardmill.report.outcomes import count
from shardmill.storage.columns.arrays import Integers, offsets_of
from shardmill.storage.columns.batches import batch_of, join, take_column
from shardmill.storage.columns.conform import conform, type_of
from shardmill.storage.columns.decode import Values, to_numpy
from shardmill.storage.columns.types import Tensor, Type, scalar
from shardmill.storage.columns.unify import unify
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs import expansions
from shardmill.tasks.query.expansion import slices
from shardmill.tasks.query.nodes import StepError
from shardmill.tasks.query.operands import null_column
from shardmill.tasks.readers.base import BATCH_BYTES


class Patches(View):
    """Tiles, indexed and batched like the rows of a dataset. Get them from `Dataset.patches`.

    An item's number is its row times `_per_row`, plus its own number within that row.
    """

    def __init__(self, view: View, rule: expansions.Patches) -> None:
        check_names([rule.name], dict.fromkeys(view._columns))
        try:
            slices.check_patches(rule, view.types)
            items, self._per_row, self._tile = _tiles_in(view, rule)
        except StepError as error:
            raise UsageError(str(error)) from None
        if len(view) and not len(items):
            raise UsageError(slices.no_patch_fits(rule))
        super().__init__(view._reader, items, view._columns, view._format)
        self._rule, self._fresh_rows = rule, max(1, len(view)) / max(1, len(items))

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
        rows_at_once = self._reader.rows_in(BATCH_BYTES, self._columns)
        return [_TileLookup(self._columns, 1, self._rule, self._tile, self._per_row, rows_at_once)]

    def _arrow(self, reader: RowFetcher, items: Rows) -> pa.RecordBatch:
        return self._lookups()[0].read(lambda rows: reader.arrow(rows, self._columns), items)

    def _numpy(
        self, reader: RowFetcher, items: Rows, seed: Seed | None = None, is_read_ahead: bool = False
    ) -> dict[str, Values]:
        batch, kinds = self._arrow(reader, items), self._kinds
        return self._batch(
            items, {name: to_numpy(batch[name], kinds[name]) for name in batch.schema.names}, seed
        )

    def _read(
        self, reader: RowFetcher, items: Rows, seed: Seed | None = None, is_read_ahead: bool = False
    ) -> Any:
        return self._present(items, [self._arrow(reader, items)], seed)

    def _items(self, reader: RowFetcher, items: Rows) -> list[Any]:
        if not self._format.is_tabular:
            return super()._items(reader, items)
        batch = self._arrow(reader, items)
        return [self._present(items[at : at + 1], [batch.slice(at, 1)]) for at in range(len(items))]


@dataclasses.dataclass
class _TileLookup(Lookup):
    """Reads each row once however many of its tiles are wanted, and few large rows at a time."""

    rule: Any = None
    tile: Any = None
    per_row: int = 1
    rows_at_once: int = 1

    def covered(self, items: Rows) -> Rows:
        return np.unique(as_array(items) // self.per_row)

    def read(self, take: Callable[[Rows], pa.RecordBatch], items: Rows) -> pa.RecordBatch:
        order = as_array(items).argsort(kind="stable")
        rows, tiles = np.divmod(as_array(items)[order], self.per_row)
        distinct, pieces = np.unique(rows), []
        for start in range(0, max(1, len(distinct)), self.rows_at_once):
            some = distinct[start : start + self.rows_at_once]
            own = np.isin(rows, some)
            held = take(range(some[0], some[0] + 1) if len(some) == 1 else some)  # A range is not copied.
            pieces.append(self._cut(held, some.searchsorted(rows[own]), tiles[own]))
        batch, places = join(pieces), order.argsort()
        return batch_of({name: take_column(batch[name], places) for name in batch.schema.names})

    def _cut(self, held: pa.RecordBatch, rows: Integers, tiles: Integers) -> pa.RecordBatch:
        name = self.rule.name
        columns = {key: held[key] if key == name else take_column(held[key], rows) for key in self.columns}
        if name in columns:
            columns |= slices.cut_tiles(self.rule, held[name], rows, tiles)
            columns[name] = conform(columns[name], self.tile) if len(rows) else null_column(self.tile, 0)
        return batch_of(columns)


def _tiles_in(view: View, rule: expansions.Patches) -> tuple[Rows, int, Type]:
    """Return the items, the most tiles in a row, and a tile's type. Only a ragged column is read for this."""
    kind, rows, none = view.types[rule.name], view._rows, np.empty(0, np.int64)
    kinds = {type_of(slices.cut_tiles(rule, null_column(kind, 0), none, none)[rule.name])}
    if (each := slices.fixed_tile_count(rule, kind)) is not None:
        if isinstance(rows, range):
            return range(rows.start * each, rows.stop * each), max(1, each), unify(kinds)
        counts = np.full(len(rows), each)
    else:
        found, seen = [none], set()
        for batch in fetcher_for(view._reader.table, is_one_pass=True).scan(rows, (rule.name,)):
            found.append(slices.tile_counts(rule, batch.column(0)))
            if len(tiled := np.flatnonzero(found[-1])):
                seen.add(type_of(slices.cut_tiles(rule, batch.column(0), tiled, tiled * 0)[rule.name]))
        counts, kinds = np.concatenate(found), seen or kinds
    per_row, offsets = int(counts.max(initial=1)), offsets_of(counts)
    items = np.repeat(as_array(rows) * per_row - offsets[:-1], counts) + np.arange(offsets[-1])
    return items, per_row, unify(kinds)
