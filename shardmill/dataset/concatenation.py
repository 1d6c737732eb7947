"""Several datasets as one."""

import itertools
from collections.abc import Iterable

import numpy as np

from shardmill.dataset.core import Dataset
from shardmill.dataset.fetching import RowFetcher
from shardmill.dataset.sidecars import ZippedTable
from shardmill.dataset.table import Rows, Table, cut, interval_of, joined
from shardmill.storage.columns.arrays import offsets_of
from shardmill.storage.columns.types import SOURCE_COLUMN
from shardmill.storage.columns.unify import TypeConflict
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import some_of
from shardmill.tasks.layout.alignment.comparing import common_meanings, stored_meanings


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """Put several datasets end to end, in the format of the first. Nothing is copied.

    Types widen as they do between files, and a column that a dataset lacks is null there. If source names
    collide, all are named from the folder above the datasets, as in `day1/out/scan.h5`. A name that is still
    taken gains a mark, as in `scan.h5#2`.

    Raises:
        UsageError: If a column's types have no common one, its units or labels differ, or only some of the
            datasets select it.

    Example:
        both = sm.concat([sm.open("monday"), sm.open("tuesday")])
    """
    pieces = list(datasets) if not isinstance(datasets, Dataset) else []
    if not pieces or not all(isinstance(piece, Dataset) for piece in pieces):
        raise UsageError(
            "concat takes a list of one or more datasets, as in concat([open(a), open(b)]): "
            "for frames, write a.concat(b)"
        )
    for piece in pieces:
        piece._refuse_functions("concat")
        if isinstance(piece._fetcher.table, ZippedTable):
            raise UsageError("concat cannot follow zip: concatenate each side first, and then zip them")
    tables = [piece._fetcher.table for piece in pieces]
    snapshots = {snapshot.identity: snapshot for table in tables for snapshot in table.snapshots}
    columns = dict.fromkeys(name for piece in pieces for name in piece._columns)
    for piece in pieces:
        if hidden := [
            name for name in piece._fetcher.table.kinds if name in columns and name not in piece._columns
        ]:
            raise UsageError(f"only some of the datasets select {some_of(hidden)}: select it in all or none")
    try:
        table = Table(list(snapshots.values()), columns)
    except TypeConflict as conflict:
        raise UsageError(
            f"the datasets cannot be concatenated, as {conflict}: select other columns"
        ) from None
    common_meanings(
        {
            each.location: {
                name: known for name, known in stored_meanings(each.catalog).items() if name in columns
            }
            for each in snapshots.values()
        }
    )
    firsts = dict(
        zip(snapshots, itertools.accumulate((s.rows for s in snapshots.values()), initial=0), strict=False)
    )
    rows = [
        moved for piece in pieces for moved in _moved(piece._rows, piece._fetcher.table, firsts) if len(moved)
    ]
    names = sorted((name for name in columns if name in table.kinds), key=lambda name: name == SOURCE_COLUMN)
    return Dataset(RowFetcher(table), joined(rows), tuple(names), pieces[0]._format)


def _moved(rows: Rows, table: Table, firsts: dict[str, int]) -> list[Rows]:
    """Renumber some rows for a table whose snapshots begin at `firsts`."""
    edges = offsets_of(np.array([snapshot.rows for snapshot in table.snapshots]))
    shifts = np.array([firsts[snapshot.identity] for snapshot in table.snapshots]) - edges[:-1]
    if not isinstance(rows, range):
        return [rows + shifts[interval_of(edges, rows)]]
    pieces = ((piece, shifts.item(interval_of(edges, piece[0]))) for piece in cut(rows, edges))
    return [range(piece[0] + shift, piece[-1] + 1 + shift) for piece, shift in pieces]
