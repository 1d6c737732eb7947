"""Find the runs in a stream of batches, and cut windows out of it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns.arrays import Integers, missing
from shardmill.storage.columns.batches import batch_of, columns_of, take_column
from shardmill.storage.columns.conform import conform, conform_batch, schema_of, type_of
from shardmill.storage.columns.encode import with_nulls
from shardmill.storage.columns.types import Schema, nullable
from shardmill.storage.columns.unify import TypeConflict, unify_schemas
from shardmill.storage.errors import InputError
from shardmill.tasks.jobs.expansions import Windows
from shardmill.tasks.query.columns import widest_row
from shardmill.tasks.query.expansion import windows
from shardmill.tasks.readers import tree
from shardmill.tasks.readers.base import (
    BATCH_BYTES,
    Rows,
)
from shardmill.tasks.readers.row_sources import RowSources, SourceCodes


class _Marked(NamedTuple):
    """Rows, with what tells their runs apart."""

    batch: pa.RecordBatch
    sources: NDArray[np.int32]  # The number of each row's source.
    places: Integers  # Each row's place in its run.


class RunTracker:
    """Finds each row's place in its run, as batches pass."""

    def __init__(self, rule: Windows, phase: int | None = None) -> None:
        """With a `phase`, that is the first row's place."""
        self._rule, self._phase = rule, phase
        self._last_keys: dict[str, pa.Array] = {}
        self._source, self._next, self._has_gap = "", 0, False

    def places(self, rows: Rows) -> Integers:
        """Return the place of each row of the next batch."""
        count = len(rows.batch)
        breaks = np.zeros(count + 1, bool)
        breaks[rows.gaps] = True
        breaks[0] |= self._has_gap
        breaks, self._has_gap = breaks[:-1], bool(breaks[-1])
        if not count:
            return np.empty(0, np.int64)
        row = 0
        for source, size in (run for run in rows.runs if run[1]):
            breaks[row] |= source != self._source and not self._rule.crosses_sources
            self._source, row = source, row + size
        held = rows.batch.schema.names
        if keys := {
            name: rows.batch[name] if name in held else pa.nulls(count)
            for name in windows.keys_of(self._rule)
        }:
            both = {
                name: tree.join_cells([self._last_keys.get(name, key[:1]), key]) for name, key in keys.items()
            }
            breaks |= windows.key_breaks(self._rule, batch_of(both))
            self._last_keys = {name: key[-1:] for name, key in keys.items()}
        if self._phase is not None:
            breaks[0], self._next, self._phase = False, self._phase, None
        numbers = np.arange(count)
        places = numbers - np.maximum.accumulate(np.where(breaks, numbers, -self._next))
        self._next = places.item(-1) + 1
        return places


class WindowCutter:
    """Makes the windows whose anchors are among some rows of a stream, holding only what they need."""

    def __init__(self, rule: Windows, anchors: range, probed: Schema) -> None:
        self._rule, self._anchors, self._probed = rule, anchors, frozenset(probed.names)
        self._sources = SourceCodes({})
        self._back, self._ahead = windows.reach_of(rule)
        self._held: list[_Marked] = []
        self._first = self._end = 0  # The rows of the stream that are held.

    @property
    def has_all_rows(self) -> bool:
        return self._end >= self._anchors.stop + self._ahead

    def add(self, rows: Rows, places: Integers) -> Iterator[Rows]:
        """Take in the next rows, and yield windows if enough are complete."""
        self._held.append(_Marked(rows.batch, self._sources.of(rows.runs), places))
        self._end += len(rows.batch)
        # Waiting for twice the rows that stay means that each is copied only a few times.
        if self._end - self._first > 2 * (self._back + self._ahead):
            yield from self._cut(self._end - self._ahead)

    def finish(self) -> Iterable[Rows]:
        return self._cut(self._end) if self._end > self._first else ()

    def _cut(self, until: int) -> Iterator[Rows]:
        """Make the windows whose anchors come before a row, and let go of the rows that only they need."""
        batch, sources, places = self._joined()
        first, rule = self._first, self._rule
        within = range(self._anchors.start - first, min(until, self._anchors.stop) - first)
        edges = np.concatenate([-places[:1], np.flatnonzero(places[1:] == 0) + 1, [len(batch)]])
        anchors = windows.anchors_in(windows.anchor_rows(rule, edges, within), edges[:-1], edges[1:])
        widths = (
            widest_row(batch[name]) * windows.length_of(windows.offsets_for(rule, name))
            for name in batch.schema.names
        )
        step = max(1, BATCH_BYTES // (8 + sum(widths)))
        for start in range(0, len(anchors.rows), step):
            some = anchors.part(start, start + step)
            made = windows.assemble(
                rule, some, batch.schema.names, lambda name, rows: take_column(batch[name], rows)
            )
            for name in set(batch.schema.names) - self._probed:
                made = _without_empty_windows(rule, made, name, some, batch[name])
            runs = list(RowSources(list(self._sources.numbers), sources[some.rows]))
            yield Rows(made, runs, np.flatnonzero(some.before == (0 if rule.pad else self._back)))
        self._anchors = range(max(until, self._anchors.start), self._anchors.stop)
        self._first = max(first, min(self._end, self._anchors.start - self._back))
        kept = slice(self._first - first, None)
        self._held = [_Marked(batch[kept], sources[kept], places[kept])] if self._first < self._end else []

    def _joined(self) -> _Marked:
        if len(self._held) == 1:
            return self._held[0]
        batches, sources, places = zip(*self._held, strict=True)
        try:
            schema = unify_schemas(list(dict.fromkeys(map(schema_of, batches))))
        except TypeConflict as conflict:
            raise InputError(
                f"part-way through it, {conflict}: convert it first, and read that dataset"
            ) from None
        batch = pa.concat_batches([conform_batch(each, schema) for each in batches])
        return _Marked(batch, np.concatenate(sources), np.concatenate(places))


def _without_empty_windows(
    rule: Windows, made: pa.RecordBatch, name: str, anchors: windows.Anchors, column: pa.Array
) -> pa.RecordBatch:
    """Make null the windows that have no value of a column that only some batches of a text file have.

    They are null where their batch lacks the column, and no row may depend on where batches end.
    """
    if (offsets := windows.offsets_for(rule, name)) is None or (absent := missing(column)) is None:
        return made
    is_empty = np.asarray(absent[anchors.spread(offsets)].reshape(len(made), -1).all(axis=1))
    places, columns = with_nulls(np.arange(len(made)), pa.int64(), is_empty), columns_of(made)
    for key in (name, *windows.masks_of(rule, [name])) if is_empty.any() else ():
        columns[key] = conform(columns[key], nullable(type_of(columns[key]))).take(places)
    return batch_of(columns)
