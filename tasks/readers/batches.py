"""Regroup a stream of rows, keeping track of the source of each."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from shardmill.storage.columns.arrays import Integers, unwrap
from shardmill.storage.columns.sizes import least_bytes, most_rows
from shardmill.storage.columns.types import Schema
from shardmill.storage.dataset.gaps import gaps_within
from shardmill.tasks.readers.base import Constant, Rows
from shardmill.tasks.readers.row_sources import RowSources


class RunQueue:
    """Hands out (source, count) runs a given number of rows at a time."""

    def __init__(self, runs: Iterable[tuple[str, int]]) -> None:
        self._sources = runs if isinstance(runs, RowSources) else None
        self._runs = (run for run in (runs if self._sources is None else ()) if run[1])
        self._rest: tuple[str, int] | None = None

    def take(self, rows: int) -> Sequence[tuple[str, int]]:
        if (sources := self._sources) is not None:
            self._sources = sources.take(slice(rows, None))
            return sources.take(slice(rows))
        taken = []
        while rows:
            source, count = self._rest or next(self._runs)
            self._rest = (source, count - rows) if count > rows else None
            taken.append((source, min(count, rows)))
            rows -= taken[-1][1]
        return taken


def runs_in(sources: pa.DictionaryArray) -> list[tuple[str, int]]:
    """Return each run of one source in a `_source` column, with its number of rows."""
    return list(RowSources(sources.dictionary.to_pylist(), unwrap(sources.indices, np.int32)))


def joined_runs(runs: Iterable[tuple[str, int]]) -> Iterator[tuple[str, int]]:
    """Join neighbouring runs of one source, and leave out those with no rows."""
    groups = itertools.groupby((run for run in runs if run[1]), lambda run: run[0])
    return ((source, sum(count for _, count in group)) for source, group in groups)


def only_gaps(gaps: Integers) -> list[Rows]:
    """Return an empty batch that carries these gaps, or nothing if there are none."""
    return [Rows(pa.RecordBatch.from_arrays([], []), [], gaps)] if len(gaps) else []


def cut_to_fit(items: Iterable[Rows | Constant], schema: Schema) -> Iterator[Rows | Constant]:
    """Cut up each batch that would grow too large when the schema's other columns are filled in."""
    row_bytes = least_bytes(schema)
    step = most_rows(row_bytes)
    for item in items:
        count = 0 if isinstance(item, Constant) else len(item.batch)
        if isinstance(item, Constant) or count <= step or count * row_bytes < 2 * item.batch.nbytes:
            yield item
        else:
            yield from in_pieces(item, step)


def in_pieces(rows: Rows, step: int) -> Iterator[Rows]:
    """Cut a batch into views of `step` rows, each with its own sources and gaps."""
    runs = RunQueue(rows.runs)
    for start in range(0, max(1, len(rows.batch)), step):
        batch = rows.batch.slice(start, step)
        yield Rows(batch, runs.take(len(batch)), gaps_within(rows.gaps, start, start + len(batch)))
