"""Which rows a view's items need, and the buffer that holds them where rows cannot be read singly."""

import dataclasses
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from shardmill.dataset.addresses import Runs, addresses_of
from shardmill.dataset.fetching import Located, RowFetcher
from shardmill.dataset.table import Columns, Rows, as_array, expanded
from shardmill.storage.columns.arrays import Integers, offsets_of
from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.decode import Values

Fetched: TypeAlias = tuple[Rows, list[pa.RecordBatch]]  # Items, and their rows for each lookup.


@dataclasses.dataclass(slots=True)
class Lookup:
    """Some columns, and the rows of them that each item has: `length` rows, from the item's own on."""

    columns: Columns
    length: int = 1

    def rows(self, items: Rows) -> Rows:
        """The rows of each item in turn."""
        if self.length == 1:
            return items
        if len(items) == 1 and isinstance(items, range):
            return range(items.start, items.start + self.length)
        return (as_array(items)[:, None] + np.arange(self.length)).ravel()

    def arrow(self, holder: "RowFetcher | Buffer", items: Rows) -> pa.RecordBatch:
        """Read what some items have."""
        return holder.arrow(self.rows(items), self.columns)

    def numpy(self, reader: RowFetcher, items: Rows) -> dict[str, Values]:
        return reader.numpy(self.rows(items), self.columns)

    def item_bytes(self, reader: RowFetcher) -> float:
        return (reader.row_bytes(self.columns) + 8) * self.length  # Each row also has a number.

    def read_ahead(self, reader: RowFetcher, items: Rows) -> None:
        reader.read_ahead(self.rows(items), self.columns)

    def covered(self, items: Rows) -> Rows:
        """The rows of any of the items, once each and in ascending order."""
        if isinstance(items, range):
            return range(items.start, items.stop + self.length - 1)
        firsts = np.sort(items)
        return expanded(firsts, np.diff(firsts, append=firsts[-1] + self.length).clip(max=self.length))


def divided(fetched: Fetched, size: int) -> Iterator[Fetched]:
    """The same items, `size` at a time."""
    items, batches = fetched
    lengths = [(batch, len(batch) // len(items)) for batch in batches] if len(items) else []
    for at in range(0, len(items), size):
        yield items[at : at + size], [batch.slice(at * length, size * length) for batch, length in lengths]


class Buffer:
    """Ascending rows that are read now, each block once, to be handed out later in any order."""

    def __init__(self, reader: RowFetcher, rows: Rows, columns: Columns) -> None:
        self._table = reader.table
        is_run = rows[-1] - rows[0] < len(rows)
        self._rows = range(rows[0], rows[-1] + 1) if is_run else rows
        columns = tuple(name for name in columns if name not in reader.table.listed_columns)
        pieces = reader.hold(self._rows, columns) if columns else []
        self._edges = offsets_of(np.array(list(map(len, pieces)) or [len(rows)], np.int64))
        self._columns = {name: addresses_of([piece[name] for piece in pieces]) for name in columns}

    def arrow(self, rows: Rows, columns: Columns) -> pa.RecordBatch:
        """Copy some of the rows."""
        runs, held = self._runs(rows), self._columns
        return batch_of(
            {
                name: held[name].take(runs) if name in held else self._table.sources.column(rows)
                for name in columns
            }
        )

    def locate(self, rows: Integers, name: str) -> Iterator[Located]:
        yield Located(np.arange(len(rows)), self._columns[name], self._runs(rows).singly())

    def _runs(self, rows: Rows) -> Runs:
        rows, held = as_array(rows), self._rows
        return Runs.of(rows - held.start if isinstance(held, range) else held.searchsorted(rows), self._edges)
