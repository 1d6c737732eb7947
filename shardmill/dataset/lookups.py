"""Which rows a view's samples need, and the buffer that holds them where rows cannot be read singly."""

import dataclasses
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from shardmill.dataset.addresses import Runs, addresses_of
from shardmill.dataset.fetching import Found, RowFetcher
from shardmill.dataset.table import Columns, Rows, as_array, expanded
from shardmill.storage.columns.arrays import Integers, offsets_of
from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.decode import Values

Fetched: TypeAlias = tuple[Rows, list[pa.RecordBatch]]  # Samples, and their rows for each lookup.


@dataclasses.dataclass(slots=True)
class Lookup:
    """Some columns, and the rows of them that each sample has: `length` rows, from the sample's own on."""

    columns: Columns
    length: int = 1

    def rows(self, samples: Rows) -> Rows:
        """Return the rows of each sample in turn."""
        if self.length == 1:
            return samples
        if len(samples) == 1 and isinstance(samples, range):
            return range(samples.start, samples.start + self.length)
        return (as_array(samples)[:, None] + np.arange(self.length)).ravel()

    def arrow(self, holder: "RowFetcher | Buffer", samples: Rows) -> pa.RecordBatch:
        """Read what some samples have."""
        return holder.arrow(self.rows(samples), self.columns)

    def numpy(self, fetcher: RowFetcher, samples: Rows) -> dict[str, Values]:
        return fetcher.numpy(self.rows(samples), self.columns)

    def sample_bytes(self, fetcher: RowFetcher) -> float:
        return (fetcher.row_bytes(self.columns) + 8) * self.length  # Each row also has a number.

    def read_ahead(self, fetcher: RowFetcher, samples: Rows) -> None:
        fetcher.read_ahead(self.rows(samples), self.columns)

    def covered(self, samples: Rows) -> Rows:
        """Return the rows of any of the samples, once each and in ascending order."""
        if isinstance(samples, range):
            return range(samples.start, samples.stop + self.length - 1)
        firsts = np.sort(samples)
        return expanded(firsts, np.diff(firsts, append=firsts[-1] + self.length).clip(max=self.length))


def divided(fetched: Fetched, size: int) -> Iterator[Fetched]:
    """Yield the same samples, `size` at a time."""
    samples, batches = fetched
    lengths = [(batch, len(batch) // len(samples)) for batch in batches] if len(samples) else []
    for at in range(0, len(samples), size):
        yield samples[at : at + size], [batch.slice(at * length, size * length) for batch, length in lengths]


class Buffer:
    """Ascending rows that are read now, each block once, to be handed out later in any order."""

    def __init__(self, fetcher: RowFetcher, rows: Rows, columns: Columns) -> None:
        self._table = fetcher.table
        is_run = rows[-1] - rows[0] < len(rows)
        self._rows = range(rows[0], rows[-1] + 1) if is_run else rows
        columns = tuple(name for name in columns if name not in fetcher.table.listed_columns)
        pieces = fetcher.hold(self._rows, columns) if columns else []
        self._edges = offsets_of(np.array(list(map(len, pieces)) or [len(rows)], np.int64))
        self._columns = {name: addresses_of([piece[name] for piece in pieces]) for name in columns}

    def arrow(self, rows: Rows, columns: Columns) -> pa.RecordBatch:
        """Copy some of the rows."""
        runs, held = Runs.of(rows, self._edges, self._rows), self._columns
        return batch_of(
            {
                name: held[name].take(runs) if name in held else self._table.sources.column(rows)
                for name in columns
            }
        )

    def find(self, rows: Integers, name: str) -> Iterator[Found]:
        yield Found(
            np.arange(len(rows)), self._columns[name], Runs.of(rows, self._edges, self._rows).singly()
        )
