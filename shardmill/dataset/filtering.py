"""Find the rows of a dataset where a condition is true, by running it as a frame would."""

import numpy as np

from shardmill.batching.formats import check_names
from shardmill.dataset.sidecars import fetcher_for
from shardmill.dataset.table import Rows, Sources, Table, as_array, interval_of
from shardmill.storage.columns.arrays import Integers, offsets_of
from shardmill.storage.columns.batches import in_slices
from shardmill.storage.columns.types import SOURCE_COLUMN, Record
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.steps import Where, calls
from shardmill.tasks.query.errors import StepError
from shardmill.tasks.query.expressions.expr import Expr, check_lineage, node_of
from shardmill.tasks.query.expressions.nodes import columns_in
from shardmill.tasks.query.expressions.parse import parse
from shardmill.tasks.query.steps.replay import Program, Replay
from shardmill.tasks.readers import base


def places_where(table: Table, rows: Rows, condition: Expr | str) -> Integers:
    """Return the places among some rows of those that pass. Only the columns that are named are read."""
    if not isinstance(condition, Expr | str):
        raise UsageError(
            "filter takes a condition such as 'snr > 0' or sm.col('snr') > 0: give a mask to subset"
        )
    condition = parse(condition) if isinstance(condition, str) else condition
    check_lineage(condition, ())
    step = Where(node_of(condition))
    if calls("load", [step]):
        raise UsageError("a dataset's filter cannot load files: filter a frame")
    names = tuple(dict.fromkeys(column.name for column in columns_in(step)))
    check_names(names, table.kinds)
    stored = tuple(name for name in names if name != SOURCE_COLUMN)
    program, found, place = Program([step], Record(())), [np.empty(0, np.int64)], 0
    indices = _first_indices(table.sources) if SOURCE_COLUMN in names or calls("row_index", [step]) else None
    blocks = fetcher_for(table, is_one_pass=True).scan(rows, stored or (SOURCE_COLUMN,))
    for batch in (batch for block in blocks for batch in in_slices(block, base.BATCH_BYTES)):
        runs, firsts = [("", len(batch))], [0]
        if indices is not None:
            runs, firsts = _runs(table.sources, indices, as_array(rows[place : place + len(batch)]))
        try:
            kept = Replay(program, base.Rows(batch.select(stored), runs), firsts).kept()
        except StepError as error:
            raise UsageError(str(error)) from None
        found.append(np.arange(len(batch))[kept] + place)
        place += len(batch)
    return np.concatenate(found)


def _first_indices(sources: Sources) -> Integers:
    """Return the index within its source of the first row of each run of one source."""
    order = sources.codes.argsort(kind="stable")
    codes, before = sources.codes[order], offsets_of(np.diff(sources.edges)[order])
    return (before[:-1] - before[codes.searchsorted(codes)])[order.argsort()]


def _runs(sources: Sources, indices: Integers, rows: Integers) -> tuple[list[tuple[str, int]], list[int]]:
    """Return each stretch of consecutive rows of one source, and the index there of its first."""
    held = interval_of(sources.edges, rows)
    starts = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | (np.diff(held, prepend=-1) != 0))
    held, counts = held[starts], np.diff(starts, append=len(rows))
    runs = zip(sources.names[sources.codes[held]].tolist(), counts.tolist(), strict=True)
    return list(runs), (indices[held] + rows[starts] - sources.edges[held]).tolist()
