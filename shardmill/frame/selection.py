"""Some of a dataset's rows and columns, such as one side of a split, as steps on the whole of it."""

import numpy as np

from shardmill.dataset import Dataset
from shardmill.dataset.table import as_array
from shardmill.storage.columns.types import SOURCE_COLUMN
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.steps import Select, Step, Where
from shardmill.tasks.query.expression import Expr, as_expression, col, node_of, row_index


def location_and_steps(dataset: Dataset) -> tuple[str, list[Step]]:
    table = dataset._reader.table
    snapshot, *others = table.snapshots
    if others:
        raise UsageError("these rows are of several datasets: write sm.read(a).concat(sm.read(b))")
    steps: list[Step] = [] if dataset._has_all_rows else [Where(node_of(_is_selected(dataset)))]
    if dataset.columns != [*snapshot.schema.names, SOURCE_COLUMN]:
        steps.append(Select(tuple(dataset.columns)))
    return snapshot.location, steps


def _is_selected(dataset: Dataset) -> Expr:
    """A bit for each row, which a worker finds from the row's source and its index there."""
    table, rows = dataset._reader.table, as_array(dataset._rows)
    if (np.diff(rows) <= 0).any():
        raise UsageError("a frame reads rows once each and in their stored order: sort the subset's rows")
    codes = table.sources.codes_of(range(table.rows))
    used, counts = np.unique(codes, return_counts=True)
    chosen = np.zeros(table.rows, bool)
    chosen[rows] = True
    bits = np.packbits(chosen[codes.argsort(kind="stable")], bitorder="little")
    words = np.pad(bits, (0, -len(bits) % 8)).view("<i8")
    source = col(SOURCE_COLUMN).index_in(table.sources.names[used].tolist())
    place = as_expression(counts.cumsum() - counts)[source] + row_index()
    return (as_expression(words)[place // 64] >> place % 64) & 1 == 1
