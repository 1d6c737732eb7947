"""A column of one batch, computed only if something needs it, and only for the rows still kept by then."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.storage.columns.arrays import Integers, offsets_of
from shardmill.storage.columns.batches import take_column
from shardmill.tasks.query.expressions.jagged import Jagged
from shardmill.tasks.query.expressions.operands import decode, encode, take_value
from shardmill.tasks.query.expressions.operations.base import Value
from shardmill.tasks.readers.row_sources import RowSources

_LONGEST_CHAIN = 16  # Of columns that wait for each other. Longer ones could exhaust Python's stack.


class KeptRows:
    """The rows of a batch that its filters have kept so far."""

    def __init__(self, runs: Sequence[tuple[str, int]], firsts: Sequence[int]) -> None:
        """Start with every row kept. `firsts` has the index in its source of each run's first row."""
        self._runs, self._firsts = runs, firsts
        self.count = len(runs.codes) if isinstance(runs, RowSources) else sum(count for _, count in runs)
        self.filters: list[Integers] = []  # Each indexes the rows that the one before it left.

    def keep(self, rows: Integers) -> None:
        """Keep these among the rows that are left."""
        if len(rows) < self.count:
            self.count = len(rows)
            self.filters.append(rows)

    def since(self, filters: int) -> Integers | None:
        """Return which rows remain of those that the first so many filters kept, or None for all."""
        rows = None
        for later in self.filters[filters:]:
            rows = later if rows is None else rows[later]
        return rows

    def row_indices(self) -> Value:
        """Return each kept row's index in its source."""
        if not self._firsts:  # After a shuffle they are not known, and only messages ask for them.
            return Value(np.arange(self.count))
        counts = [count for _, count in self._runs]
        edges = offsets_of(np.array(counts))
        every, rows = np.arange(edges[-1]) + np.repeat(self._firsts - edges[:-1], counts), self.since(0)
        return Value(every if rows is None else every[rows])

    def runs(self) -> Sequence[tuple[str, int]]:
        rows = self.since(0)
        return self._runs if rows is None else RowSources.of(self._runs).take(rows)


class LazyColumn:
    """A column that `make` computes when it is first used. Later filters then take their rows from it."""

    def __init__(
        self, kept_rows: KeptRows, make: Callable[[], Value | pa.Array], uses: Sequence["LazyColumn"] = ()
    ) -> None:
        self._kept_rows, self._make = kept_rows, make
        self._made: Any = None
        self._decoded: Value | Jagged | None = None
        self._filters = 0  # How many of the batch's filters `_made` has been through.
        self.reads: frozenset[str] = frozenset().union(*(lazy.reads for lazy in uses))  # Input columns.
        self.copy_of: str | None = None  # The input column that this is, unchanged.
        self._chain: int = 1 + max((lazy._chain for lazy in uses), default=0)
        if self._chain > _LONGEST_CHAIN:
            self.computed()

    @classmethod
    def given(cls, kept_rows: KeptRows, column: pa.Array, reads: frozenset[str]) -> "LazyColumn":
        """Wrap a column that already exists."""
        lazy = cls(kept_rows, lambda: column)
        lazy.reads = reads
        lazy.computed()
        return lazy

    def computed(self) -> Value | pa.Array:
        """Return the rows that are kept by now, in whichever form the column was made."""
        if self._made is None:
            self._made, self._chain = self._make(), 0
            del self._make  # And with it the columns that only this one needed.
        elif (rows := self._kept_rows.since(self._filters)) is not None:
            take = take_value if isinstance(self._made, Value) else take_column
            self._made, self._decoded = take(self._made, rows), None
        self._filters = len(self._kept_rows.filters)
        return self._made

    def arrow(self) -> pa.Array:
        """Return the kept rows as they are stored."""
        made = self.computed()
        return encode(made, self._kept_rows.count) if isinstance(made, Value) else made

    def operand(self) -> Value | Jagged:
        """Return the kept rows as operations take them."""
        made = self.computed()
        if self._decoded is None:
            self._decoded = made if isinstance(made, Value) else decode(made)
        return self._decoded
