"""Describe a selection of a dataset as a query on the whole of it, so that a frame can read and save it."""

from collections.abc import Iterator

import numpy as np

from shardmill.arguments import locate
from shardmill.dataset.core import Dataset
from shardmill.dataset.patches import Patches
from shardmill.dataset.sidecars import ZippedTable, fetcher_for
from shardmill.dataset.table import Table, as_array
from shardmill.dataset.view import View
from shardmill.dataset.windows import Windows, gaps_in
from shardmill.frame.record import Recording
from shardmill.storage.columns.arrays import Integers
from shardmill.storage.columns.types import SOURCE_COLUMN
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.jobs.query import Scan, Zip
from shardmill.tasks.jobs.steps import Rename, Select, Where
from shardmill.tasks.query.columns import row_bytes
from shardmill.tasks.query.expansion.take import CHUNK_ITEMS, Items, take_of
from shardmill.tasks.query.expansion.windows import reach_of
from shardmill.tasks.query.expressions.expr import Expr, as_expression, col, node_of, row_index
from shardmill.tasks.query.expressions.nodes import MAX_LITERAL_VALUES


def recording_of(view: View, read: ReadOptions) -> Recording:
    """Record a view as a frame. Rows in stored order become a filter, and any other samples are listed."""
    view._refuse_functions("sm.read")
    table, rows = view._fetcher.table, view._rows
    if isinstance(table, ZippedTable):
        return _zip_of(view, table, read)
    snapshot, *others = table.snapshots
    if others:
        raise UsageError("these rows are of several datasets: write sm.read(a).concat(sm.read(b))")
    rule = view._rule if isinstance(view, Windows | Patches) else None
    recording = Recording(Scan(locate(snapshot.location), read))
    if rule or not (isinstance(rows, range) and len(rows) == table.rows):
        if not rule and table.rows <= 64 * MAX_LITERAL_VALUES and _is_filter(table, as_array(rows)):
            recording = recording.then(Where(node_of(_is_selected(table, as_array(rows)))))
        else:
            recording = recording.expanded(take_of(_chunks(view), [part for _, part in table.parts], rule))
    if view._columns != (*snapshot.schema.names, SOURCE_COLUMN):
        recording = recording.then(Select(tuple(view.columns)))
    return recording


def _zip_of(view: View, table: ZippedTable, read: ReadOptions) -> Recording:
    if not isinstance(view, Dataset):
        raise UsageError(
            "these samples are of a zip: give the zip to sm.read, and call the frame's windows or patches"
        )
    ours = tuple(name for name in view._columns if name not in table.names)
    theirs = {table.names[name]: name for name in view._columns if name in table.names}
    main = view._changed(_fetcher=fetcher_for(table.main), _columns=ours)
    if not theirs:
        return recording_of(main, read)
    if set(ours) <= {SOURCE_COLUMN}:  # A frame needs a column to give its rows and their sources.
        ours = (min(table.main.schema.names, key=lambda name: row_bytes(table.main.kinds[name])),)
        first = recording_of(main._changed(_columns=ours), read).then(Rename({ours[0]: "_first"}))
    else:
        first = recording_of(main, read)
    side = view._changed(
        _fetcher=fetcher_for(table.side), _rows=table.partners(view._rows), _columns=tuple(theirs)
    )
    sides = first, recording_of(side, ReadOptions()).then(Rename(theirs))
    return Recording(Zip(tuple(side.tree() for side in sides))).then(Select(view._columns))


def _is_filter(table: Table, rows: Integers) -> bool:
    """Tell whether the rows ascend, and each source's lie together, so that a worker can number them."""
    if not table.rows or (np.diff(rows) <= 0).any() or any(part.is_interleaved for _, part in table.parts):
        return False
    codes = table.sources.codes
    return len(np.unique(codes)) == len(codes)


def _is_selected(table: Table, rows: Integers) -> Expr:
    """Store a bit for each row, which a worker finds from the row's source and its index there."""
    chosen, sources = np.zeros(table.rows, bool), table.sources
    chosen[rows] = True
    order = sources.codes.argsort()
    pieces = np.split(chosen, sources.edges[1:-1])
    bits = np.packbits(np.concatenate([pieces[run] for run in order]), bitorder="little")
    words, counts = np.pad(bits, (0, -len(bits) % 8)).view("<i8"), np.diff(sources.edges)[order]
    source = col(SOURCE_COLUMN).index_in(sources.names[sources.codes[order]].tolist())
    place = as_expression(counts.cumsum() - counts)[source] + row_index()
    return (as_expression(words)[place // 64] >> place % 64) & 1 == 1


def _chunks(view: View) -> Iterator[Items]:
    gaps = gaps_in(view._fetcher.table)
    for start in range(0, len(view), CHUNK_ITEMS):
        # With the item before, which tells whether the first follows a gap.
        items = _items(view, as_array(view._rows[max(0, start - 1) : start + CHUNK_ITEMS]), gaps)
        yield items.part(1 if start else 0, len(items.rows))


def _items(view: View, numbers: Integers, gaps: Integers) -> Items:
    rows, tiles = np.divmod(numbers, view._per_row)
    moves, zeros = np.diff(rows, prepend=rows[0] - 1), np.zeros_like(rows)
    if isinstance(view, Windows):
        rule, (_, before, after) = view._rule, view._anchors(rows)
        begins_run = np.isin(rows - (0 if rule.pad else reach_of(rule)[0]), view._starts)
        return Items(rows, ((moves != rule.stride) | begins_run).astype(np.int64), before, after, zeros)
    is_next_row = (moves == 1) & (tiles == 0) & ~np.isin(rows, gaps)
    is_next_tile = (moves == 0) & (np.diff(tiles, prepend=0) == 1)
    return Items(rows, (~(is_next_row | is_next_tile)).astype(np.int64), zeros, zeros, tiles)
