"""Join one batch of the left side with the rows that a `KeyLookup` finds for it."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.storage.columns.arrays import Integers, Mask, offsets_of
from shardmill.storage.columns.batches import batch_of, columns_of, take_column
from shardmill.storage.columns.conform import type_of
from shardmill.storage.columns.types import SOURCE_COLUMN, Record, Schema
from shardmill.storage.dataset.gaps import gaps_after_keeping, gaps_within
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.query import Join
from shardmill.tasks.layout.fetching import spread
from shardmill.tasks.query.columns import null_column, source_column
from shardmill.tasks.query.combining.overlap import Overlap
from shardmill.tasks.query.joining.in_place import RowsInPlace
from shardmill.tasks.query.joining.lookup import KeyLookup, Matches
from shardmill.tasks.query.joining.mapped import MappedTable
from shardmill.tasks.query.keys import Keys, are_comparable, shown
from shardmill.tasks.query.steps.analysis import FRAME_BATCH_BYTES
from shardmill.tasks.readers.base import Rows
from shardmill.tasks.readers.batches import only_gaps
from shardmill.tasks.readers.row_sources import RowSources

GATHERED_BYTES = 32 << 20  # Of rows to look up at once in a large table, whose pages each visit maps anew.

# How many rows a row of the left side becomes, from its number of matches.
_COPIES: dict[str, Callable[[Integers], Integers | Mask]] = {
    "left": lambda matches: np.maximum(matches, 1),
    "inner": lambda matches: matches,
    "semi": lambda matches: matches > 0,
    "anti": lambda matches: matches == 0,
}


class Matcher(NamedTuple):
    """An open right side, and how its rows are to be joined."""

    join: Join
    lookup: KeyLookup
    rows: MappedTable | RowsInPlace  # Of the right side.
    schema: Schema  # Of those rows.
    overlap: Overlap

    @property
    def payload(self) -> Schema:
        """The right side's columns other than its keys."""
        return Record(tuple(field for field in self.schema.fields if field[0] not in self.join.right_keys))

    @property
    def added(self) -> Schema:
        """The columns that the join adds to the left side's."""
        return self.overlap.added(self.payload)

    def find(self, rows: Rows) -> tuple[list[pa.Array], Matches]:
        """Return a batch's key columns and their matches."""
        given, kinds = columns_of(rows.batch), dict(self.schema.fields)
        if SOURCE_COLUMN in self.join.left_keys:
            given[SOURCE_COLUMN] = source_column(rows.runs)
        keys = [given.get(name, pa.nulls(len(rows.batch))) for name in self.join.left_keys]
        for column, (ours, theirs) in zip(keys, self.join.on, strict=True):
            if not are_comparable(type_of(column), kinds[theirs]):
                raise UsageError(
                    f"the key {ours!r} is {type_of(column)} on the left side of the join, as in "
                    f"{shown([column], 0)}, and {kinds[theirs]} on the right, as in "
                    f"{self.lookup.some_key()}: convert one with astype"
                )
        return keys, self.lookup.find(Keys.of(keys), finds_all=self.join.many)

    def joined(
        self, rows: Rows, matches: Matches, wanted: Collection[str] | None, file: str
    ) -> Iterator[Rows]:
        """Yield the result for a batch of `file`, in batches of the usual size however many rows match."""
        copies = _COPIES[self.join.how](matches.counts).astype(np.int64)
        edges, kept = offsets_of(copies), np.flatnonzero(copies)
        total, is_one_each = int(edges[-1]), bool((copies == 1).all())
        gaps = edges[np.append(kept, len(copies))[gaps_after_keeping(rows.gaps, len(copies), kept)]]
        if not total:
            yield from only_gaps(gaps)
            return
        sources = RowSources.of(rows.runs)
        names = self.overlap.needed(self.payload, wanted)
        width = (self.rows.row_bytes if names else 0) + (
            0 if is_one_each else rows.batch.nbytes // len(copies)
        )
        step = max(1, (FRAME_BATCH_BYTES if self.lookup.is_resident else GATHERED_BYTES) // max(8, width))
        for start in range(0, total, step):
            places = np.arange(start, stop := min(start + step, total))
            owners = places if is_one_each else edges.searchsorted(places, "right") - 1
            columns = {
                name: column[start:stop] if is_one_each else take_column(column, owners)
                for name, column in columns_of(rows.batch).items()
            }
            if names:
                is_matched = matches.counts[owners] > 0
                partners = matches.rows[owners][is_matched]
                if not is_one_each and self.join.many and len(partners):
                    partners = self.lookup.rows_at(
                        (matches.entries[owners] + places - edges[owners])[is_matched]
                    )
                columns = self._with_partners(columns, partners, is_matched, names, file)
            yield Rows(batch_of(columns, len(places)), sources.take(owners), gaps_within(gaps, start, stop))

    def _with_partners(
        self, ours: dict[str, pa.Array], partners: Integers, is_matched: Mask, names: list[str], file: str
    ) -> dict[str, pa.Array]:
        """Add the columns of these rows of the right side, with nulls where there is no match."""
        if not len(found := np.flatnonzero(is_matched)):
            kinds = dict(self.schema.fields)
            return self.overlap.combine(
                ours, {name: null_column(kinds[name], len(is_matched)) for name in names}
            )
        theirs = dict(zip(names, self.rows.take(partners, names), strict=True))
        shared = {name: take_column(ours[name], found) for name in self.overlap.shared if name in ours}
        self.overlap.check(shared, theirs, file)
        if len(found) < len(is_matched):
            theirs = {name: spread(column, is_matched) for name, column in theirs.items()}
        return self.overlap.combine(ours, theirs)
