"""Take rows of a join's right side straight from its files, when they are too wide to be worth copying.

Reading goes on from the last row that was taken, so two sides in one order are each read once.
"""

from collections.abc import Iterable, Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.storage.columns.arrays import Integers, offsets_of
from shardmill.storage.columns.batches import take_column
from shardmill.storage.columns.types import Schema
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import InputFile
from shardmill.tasks.query.columns import columns_of, subset
from shardmill.tasks.query.combining.sides import via
from shardmill.tasks.query.wrapping import raising_faults_of
from shardmill.tasks.readers.base import Reader, Reading, Rows, Split
from shardmill.tasks.readers.tree import join


class CountedSplit(msgspec.Struct, array_like=True):
    file: InputFile
    split: Split
    rows: int


class RowsInPlace:
    def __init__(
        self, reader: Reader, decision: bytes, schema: Schema, splits: Sequence[CountedSplit]
    ) -> None:
        self._reader, self._decision, self._schema, self._splits = reader, decision, schema, splits
        self._edges = offsets_of(np.array([each.rows for each in splits]))
        self.row_bytes = sum(each.split.nbytes for each in splits) // max(1, int(self._edges[-1]))
        self._names: list[str] = []
        self._later: Iterator[tuple[range, pa.RecordBatch]] = iter(())  # The rest of the current split.
        self._rows, self._batch = range(0), pa.RecordBatch.from_arrays([], [])

    def take(self, rows: Integers, names: Iterable[str]) -> list[pa.Array]:
        """Return these columns of these rows, of which there must be at least one."""
        if (names := list(names)) != self._names:
            self._names, self._rows = names, range(0)
        wanted, back = np.unique(rows, return_inverse=True)
        pieces: list[dict[str, pa.Array]] = []
        while len(wanted):
            self._move_to(int(wanted[0]))
            within, wanted = np.split(wanted, [wanted.searchsorted(self._rows.stop)])
            found = columns_of(self._batch)
            pieces.append(
                {
                    name: take_column(found[name], within - self._rows.start)
                    if name in found
                    else pa.nulls(len(within))
                    for name in names
                }
            )
        columns = [
            join([piece[name] for piece in pieces]) if pieces[1:] else pieces[0][name] for name in names
        ]
        is_in_order = np.array_equal(back, np.arange(len(back)))
        return columns if is_in_order else [take_column(column, back) for column in columns]

    def _move_to(self, row: int) -> None:
        """Make the current batch the one that holds a row."""
        number = int(self._edges.searchsorted(row, "right")) - 1
        if not self._rows or not self._edges[number] <= self._rows.start <= row:
            self._later, self._rows = self._read(number, row), range(0)
        while row not in self._rows:
            self._rows, self._batch = next(self._later)

    def _read(self, number: int, first: int) -> Iterator[tuple[range, pa.RecordBatch]]:
        """Yield the batches of a split with their rows. Those before the row `first` may have no columns."""
        file, split, count = msgspec.structs.astuple(self._splits[number])
        row, schema = int(self._edges[number]), subset(self._schema, self._names)
        needed = [range(first - row, count)] if self._reader.skips_rows else None
        reading = Reading(self._decision, schema, frozenset(schema.names), rows=needed)
        if file.has_changed():
            raise InputError(f"its partner {file.name} changed while it was read: run again")
        with raising_faults_of(file, named=True):
            for item in self._reader.read(via(file).file, split, reading):
                if isinstance(item, Rows) and len(item.batch):
                    yield range(row, row := row + len(item.batch)), item.batch
            raise InputError("it has fewer rows than were counted: run again")
