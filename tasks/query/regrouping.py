"""Regroup a split's rows into the batches that a batch function asks for, or that a large join needs."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from shardmill.storage.columns.batches import group_small, join
from shardmill.tasks.query.analysis import Numbered
from shardmill.tasks.readers.base import Constant, Rows
from shardmill.tasks.readers.batches import in_pieces
from shardmill.tasks.readers.row_sources import joined_sources


def in_multiples(
    items: Iterable[Numbered | Rows | Constant], size: int
) -> Iterator[Numbered | Rows | Constant]:
    """Yield batches of a multiple of `size` rows. One ends early where the types change, or at a bare gap."""
    held: list[Numbered] = []
    for item in items:
        if held and not isinstance(item, Constant):
            is_alike = isinstance(item, Numbered) and item.rows.batch.schema == held[0].rows.batch.schema
            if not is_alike:
                yield _joined(held)
                held = []
        if not isinstance(item, Numbered):
            yield item
            continue
        held.append(item)
        if (count := sum(len(each.rows.batch) for each in held)) >= size:
            whole, rest = _joined(held).split(count - count % size)
            held = [rest] if rest else []
            yield whole
    if held:
        yield _joined(held)


def gathered(items: Iterable[Rows | Constant], nbytes: int) -> Iterator[Rows | Constant]:
    """Join consecutive batches of one schema up to about `nbytes`."""
    for schema, group in itertools.groupby(items, lambda item: isinstance(item, Rows) and item.batch.schema):
        if schema is False:
            yield from group
        else:
            batches = (item for item in group if isinstance(item, Rows))
            yield from map(_concatenated, group_small(batches, nbytes, lambda rows: rows.batch))


def scattered(rows: Rows, nbytes: int) -> Iterator[Rows]:
    """Cut a batch into copies of about `nbytes`. A view would count, and keep alive, all of it."""
    step = max(1, len(rows.batch) * nbytes // max(1, rows.batch.nbytes))
    if len(rows.batch) < 2 * step:
        return iter([rows])
    return (piece._replace(batch=pa.concat_batches([piece.batch])) for piece in in_pieces(rows, step))


def _joined(batches: list[Numbered]) -> Numbered:
    firsts = [first for each in batches for first in each.firsts]
    return Numbered(_concatenated([each.rows for each in batches]), firsts)


def _concatenated(batches: list[Rows]) -> Rows:
    starts = np.cumsum([0, *(len(each.batch) for each in batches)])
    gaps = np.unique(np.concatenate([each.gaps + at for each, at in zip(batches, starts, strict=False)]))
    return Rows(join([each.batch for each in batches]), joined_sources(batches), gaps)
