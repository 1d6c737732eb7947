"""Read the second side of a zip or join from any row, going on from the last place where that is possible."""

import bisect
from collections.abc import Iterator, Sequence

import msgspec
import pyarrow as pa

from shardmill.storage.errors import InputError
from shardmill.storage.inputs import InputFile
from shardmill.tasks.query.combining.sides import via
from shardmill.tasks.query.wrapping import raising_faults_of, read_rows
from shardmill.tasks.readers.base import Reader, Reading, Split


class SideSplit(msgspec.Struct, array_like=True):
    file: InputFile
    split: Split


class SideCursor:
    """A place among the rows of a side. Split `n` has the rows from `edges[n]` up to `edges[n + 1]`."""

    def __init__(self, reader: Reader, splits: Sequence[SideSplit], edges: Sequence[int]) -> None:
        self._reader, self._splits, self._edges = reader, splits, edges
        self._open: tuple[int, Reading] | None = None  # The split that is being read, and how.
        self._later: Iterator[tuple[range, pa.RecordBatch]] = iter(())
        self._rows, self._batch = range(0), pa.RecordBatch.from_arrays([], [])

    def rows_from(self, row: int, reading: Reading) -> pa.RecordBatch:
        """Return this row, and those that follow it in the same batch."""
        number = bisect.bisect_right(self._edges, row) - 1
        if self._open != (number, reading) or row < self._rows.start:
            self.check_unchanged()
            self._open, self._later, self._rows = (
                (number, reading),
                self._read(number, row, reading),
                range(0),
            )
        while row not in self._rows:
            self._rows, self._batch = next(self._later)
        return self._batch[row - self._rows.start :]

    def check_unchanged(self) -> None:
        """Raise `InputError` if the file that gave the last rows has changed since it was listed."""
        if self._open and (file := self._splits[self._open[0]].file).has_changed():
            raise InputError(f"its partner {file.name} changed while it was read: run again")

    def _read(self, number: int, first: int, reading: Reading) -> Iterator[tuple[range, pa.RecordBatch]]:
        """Yield the batches of a split with their rows. Those before the row `first` may have no columns."""
        file, split = msgspec.structs.astuple(self._splits[number])
        row, stop = self._edges[number : number + 2]
        if self._reader.skips_rows:
            reading = reading._replace(rows=[range(first - row, stop - row)])
        try:
            with raising_faults_of(file, named=True):
                for rows in read_rows(self._reader, via(file).file, [split], reading):
                    yield range(row, row := row + len(rows.batch)), rows.batch
                raise InputError("it has fewer rows than were counted: run again")
        except Exception:
            self._open = None
            raise
