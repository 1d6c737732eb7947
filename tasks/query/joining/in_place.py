"""Take rows of a join's right side straight from its files, when they are too wide to be worth copying.

Reading goes on from the last row that was taken, so two sides in one order are each read once.
"""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from shardmill.storage.columns.arrays import Integers
from shardmill.storage.columns.batches import columns_of, take_column
from shardmill.tasks.query.combining.cursor import SideCursor, SideSplit
from shardmill.tasks.query.wrapping import narrowed
from shardmill.tasks.readers.base import Reader, Reading
from shardmill.tasks.readers.tree import join_cells


class RowsInPlace:
    """Stands in for the stored rows of a right side whose metadata counts the rows of every split."""

    def __init__(self, reader: Reader, reading: Reading, splits: Sequence[SideSplit]) -> None:
        edges = list(itertools.accumulate((each.split.rows or 0 for each in splits), initial=0))
        self._cursor, self._reading = SideCursor(reader, splits, edges), reading
        self.row_bytes = sum(each.split.nbytes for each in splits) // max(1, edges[-1])

    def take(self, rows: Integers, names: Iterable[str]) -> list[pa.Array]:
        """Return these columns of these rows, of which there must be at least one."""
        pieces: dict[str, list[pa.Array]] = {name: [] for name in names}
        wanted, back = np.unique(rows, return_inverse=True)
        while len(wanted):
            batch = self._cursor.rows_from(first := wanted.item(0), narrowed(self._reading, pieces))
            within, wanted = np.split(wanted, [wanted.searchsorted(first + len(batch))])
            found = columns_of(batch)
            for name, own in pieces.items():
                own.append(
                    take_column(found[name], within - first) if name in found else pa.nulls(len(within))
                )
        self._cursor.check_unchanged()
        columns = [join_cells(own) if own[1:] else own[0] for own in pieces.values()]
        is_in_order = np.array_equal(back, np.arange(len(back)))
        return columns if is_in_order else [take_column(column, back) for column in columns]
