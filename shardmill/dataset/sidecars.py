"""The columns of a second dataset, read beside those of the first."""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from shardmill.dataset.cache import Cache
from shardmill.dataset.fetching import Found, RowFetcher
from shardmill.dataset.snapshot import without_caches
from shardmill.dataset.table import Columns, Rows, Table, as_array, pick
from shardmill.storage.columns.arrays import Integers
from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.conform import conform
from shardmill.storage.columns.decode import Values
from shardmill.storage.columns.types import SOURCE_COLUMN, Record
from shardmill.storage.dataset.parts import ROW_GROUP_BYTES
from shardmill.storage.errors import UsageError

T = TypeVar("T")


class ZippedTable(Table):
    """A table with more columns. Its rows, blocks and sources are those of `main`."""

    def __init__(self, main: Table, rows: Rows, side: Table, side_rows: Rows, names: dict[str, str]) -> None:
        """`rows` and `side_rows` are partners in turn. `names` has each new column's name in `side`."""
        vars(self).update(without_caches(main))
        self.main, self.side, self.names = main, side, names
        added = {name: side.kinds[old] for name, old in names.items()}
        self.schema = Record.of(dict(main.schema.fields) | added)
        self.is_mapped, self.is_remote = main.is_mapped and side.is_mapped, main.is_remote or side.is_remote
        self._rows, self._side_rows = rows, side_rows
        if not isinstance(rows, range):
            order = rows.argsort(kind="stable")
            self._rows, self._side_rows = rows[order], as_array(side_rows)[order]
            if ((np.diff(self._rows) == 0) & (np.diff(self._side_rows) != 0)).any():
                raise UsageError("a repeated row would have two partners: zip first, and then repeat rows")

    def partners(self, rows: Rows) -> Rows:
        """Return the sidecar's row for each of these."""
        if not isinstance(own := self._rows, range):
            return pick(self._side_rows, own.searchsorted(as_array(rows)))
        if isinstance(rows, range):
            return pick(self._side_rows, range(rows.start - own.start, rows.stop - own.start))
        return pick(self._side_rows, rows - own.start)


class _ZippedFetcher(RowFetcher):
    """Hands each column to the fetcher of its own dataset."""

    table: ZippedTable

    def __init__(self, table: ZippedTable, is_one_pass: bool = False, shared: Cache | None = None) -> None:
        super().__init__(table, is_one_pass, shared)
        self._main = fetcher_for(table.main, is_one_pass, shared)
        # Its blocks are not those of the main dataset, so it keeps what it has decoded.
        self._side = fetcher_for(table.side, is_one_pass and table.side.is_mapped)

    def _ours(self, columns: Columns) -> Columns:
        return tuple(name for name in columns if name not in self.table.names) or (SOURCE_COLUMN,)

    def _theirs(self, columns: Columns) -> Columns:
        return tuple(self.table.names[name] for name in columns if name in self.table.names)

    def _merged(self, columns: Columns, ours: Mapping[str, T], theirs: Mapping[str, T]) -> dict[str, T]:
        names = self.table.names
        return {name: theirs[names[name]] if name in names else ours[name] for name in columns}

    def _beside(self, batch: pa.RecordBatch, rows: Rows, columns: Columns) -> pa.RecordBatch:
        if not (names := self._theirs(columns)):
            return batch
        merged = self._merged(columns, batch, self._side.arrow(self.table.partners(rows), names))
        return _batch_of(merged, self.table)

    def row_bytes(self, columns: Columns) -> float:
        names = self._theirs(columns)
        return self._main.row_bytes(self._ours(columns)) + (self._side.row_bytes(names) if names else 0)

    def read_ahead(self, rows: Rows, columns: Columns, *, whole_blocks: bool = False) -> None:
        self._main.read_ahead(rows, self._ours(columns), whole_blocks=whole_blocks)
        if names := self._theirs(columns):
            self._side.read_ahead(self.table.partners(rows), names, whole_blocks=whole_blocks)

    def numpy(self, rows: Rows, columns: Columns) -> dict[str, Values]:
        names = self._theirs(columns)
        theirs = self._side.numpy(self.table.partners(rows), names) if names else {}
        return self._merged(columns, self._main.numpy(rows, self._ours(columns)), theirs)

    def arrow(self, rows: Rows, columns: Columns) -> pa.RecordBatch:
        return self._beside(self._main.arrow(rows, self._ours(columns)), rows, columns)

    def find(self, rows: Integers, name: str) -> Iterator[Found]:
        if name not in self.table.names:
            return self._main.find(rows, name)
        return self._side.find(as_array(self.table.partners(rows)), self.table.names[name])

    def scan(self, rows: Rows, columns: Columns) -> Iterator[pa.RecordBatch]:
        return self._completed(self._main.scan(rows, self._ours(columns)), rows, columns)

    def hold(self, rows: Rows, columns: Columns) -> list[pa.RecordBatch]:
        return list(self._completed(iter(self._main.hold(rows, self._ours(columns))), rows, columns))

    def _completed(
        self, batches: Iterator[pa.RecordBatch], rows: Rows, columns: Columns
    ) -> Iterator[pa.RecordBatch]:
        """Add the sidecar's columns to batches of these rows, in pieces, since those may be far wider."""
        step = self._side.rows_in(ROW_GROUP_BYTES, self._theirs(columns))
        for batch in batches:
            for piece in map(functools.partial(batch.slice, length=step), range(0, len(batch), step)):
                yield self._beside(piece, rows[: len(piece)], columns)
                rows = rows[len(piece) :]


def _batch_of(columns: dict[str, pa.Array], table: ZippedTable) -> pa.RecordBatch:
    """Make a batch in which the sidecar's arrays are encoded as those of the main dataset are."""
    if table.side.tensors != table.tensors:
        added = columns.keys() & table.names.keys()
        columns |= {name: conform(columns[name], table.kinds[name], table.tensors) for name in added}
    return batch_of(columns)


def fetcher_for(table: Table, is_one_pass: bool = False, shared: Cache | None = None) -> RowFetcher:
    """Make the `RowFetcher` that suits a table."""
    if isinstance(table, ZippedTable):
        return _ZippedFetcher(table, is_one_pass, shared)
    return RowFetcher(table, is_one_pass, shared)


class Side(NamedTuple):
    fetcher: RowFetcher
    rows: Rows
    columns: Columns


def zipped(ours: Side, theirs: Side, suffix: str) -> tuple[RowFetcher, Columns]:
    """Return the fetcher and the columns of one side with another beside it."""
    from shardmill.storage.columns.batches import columns_of
    from shardmill.tasks.query.combining.overlap import Overlap, checked_suffix

    if len(ours.rows) != len(theirs.rows):
        raise UsageError(
            f"zip pairs datasets of one length, but the first has {len(ours.rows):,} rows "
            f"and the second {len(theirs.rows):,}"
        )
    others = [name for name in theirs.columns if name != SOURCE_COLUMN]
    overlap = Overlap.between(ours.columns, others, checked_suffix(suffix))
    step = ours.fetcher.rows_in(ROW_GROUP_BYTES, overlap.shared)
    for start in range(0, len(ours.rows) if overlap.shared else 0, step):
        left, right = (
            side.fetcher.arrow(side.rows[start : start + step], overlap.shared) for side in (ours, theirs)
        )
        overlap.check(columns_of(left), columns_of(right), "the first")
    names = {overlap.renamed.get(name, name): name for name in others if name not in overlap.shared}
    table = ZippedTable(ours.fetcher.table, ours.rows, theirs.fetcher.table, theirs.rows, names)
    return fetcher_for(table), tuple(sorted((*ours.columns, *names), key=lambda name: name == SOURCE_COLUMN))
