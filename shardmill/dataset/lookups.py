"""Which rows a view's items need, and the buffer that holds them where rows cannot be read singly."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from shardmill.dataset.fetching import RowFetcher
from shardmill.dataset.table import Columns, Rows, as_array, locate
from shardmill.storage.columns.arrays import Integers, offsets_of
from shardmill.storage.columns.batches import batch_of, take_column
from shardmill.storage.columns.types import SOURCE_COLUMN

_WIDE_BYTES = 1024  # Rows of this size are quicker to copy one by one than to join first.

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

    def read(self, take: Callable[[Rows], pa.RecordBatch], items: Rows) -> pa.RecordBatch:
        """Read what some items have, with a function that reads rows."""
        return take(self.rows(items))

    def covered(self, items: Rows) -> Rows:
        """The rows of any of the items, once each and in ascending order."""
        if isinstance(items, range):
            return range(items.start, items.stop + self.length - 1)
        firsts = np.sort(items)
        counts = np.diff(firsts, append=firsts[-1] + self.length).clip(max=self.length)
        offsets = offsets_of(counts)
        return np.repeat(firsts - offsets[:-1], counts) + np.arange(offsets[-1])


def items_in(nbytes: int, reader: RowFetcher, lookups: list[Lookup]) -> int:
    """About how many items fill so many bytes, and at least one."""
    return max(1, int(nbytes / sum((reader.row_bytes(each.columns) + 8) * each.length for each in lookups)))


def divided(fetched: Fetched, size: int) -> Iterator[Fetched]:
    """The same items, `size` at a time."""
    items, batches = fetched
    lengths = [(batch, len(batch) // len(items)) for batch in batches] if len(items) else []
    for at in range(0, len(items), size):
        yield items[at : at + size], [batch.slice(at * length, size * length) for batch, length in lengths]


class Buffer:
    """Ascending rows that are read now, each block once, to be handed out later in any order."""

    def __init__(self, reader: RowFetcher, rows: Rows, columns: Columns) -> None:
        self._reader, self._rows, self._columns = reader, rows, columns
        columns = tuple(name for name in columns if name not in reader.table.listed_columns)
        pieces = reader.hold(rows, columns) if columns else []
        self._edges = offsets_of(np.array(list(map(len, pieces)), np.int64))
        self._chunks = {name: [piece[name] for piece in pieces] for name in columns}
        del pieces  # So that joining needs room for only one more column.
        for name, chunks in self._chunks.items():
            if sum(chunk.nbytes for chunk in chunks) < _WIDE_BYTES * len(rows):
                self._chunks[name] = [pa.concat_arrays(chunks)]

    def take(self, rows: Rows) -> pa.RecordBatch:
        """A copy of some of the rows."""
        rows, held = as_array(rows), self._rows
        places = rows - held.start if isinstance(held, range) else held.searchsorted(rows)
        taken = {name: self._take(chunks, places) for name, chunks in self._chunks.items()}
        if len(taken) < len(self._columns):
            taken[SOURCE_COLUMN] = self._reader.table.sources.column(rows)
        return batch_of({name: taken[name] for name in self._columns})

    def _take(self, chunks: list[pa.Array], places: Integers) -> pa.Array:
        if len(chunks) == 1:
            return take_column(chunks[0], places)
        pieces = locate(self._edges, places)
        firsts = np.append(0, np.flatnonzero((np.diff(places) != 1) | (np.diff(pieces) != 0)) + 1)
        starts, counts = (places - self._edges[pieces])[firsts], np.diff(firsts, append=len(places))
        runs = zip(pieces[firsts].tolist(), starts.tolist(), counts.tolist(), strict=True)
        return pa.concat_arrays([chunks[piece].slice(start, count) for piece, start, count in runs])
