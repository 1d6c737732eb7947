"""Regroup a split's rows into the batches that a large join needs."""

import itertools
from collections.abc import Iterable, Iterator

import pyarrow as pa

from shardmill.storage.columns.batches import group_small
from shardmill.tasks.query.columns import concatenated
from shardmill.tasks.readers.base import Constant, Rows
from shardmill.tasks.readers.batches import in_pieces


def joined_batches(items: Iterable[Rows | Constant], nbytes: int) -> Iterator[Rows | Constant]:
    """Join consecutive batches of one schema up to about `nbytes`."""
    for schema, group in itertools.groupby(items, lambda item: isinstance(item, Rows) and item.batch.schema):
        if schema is False:
            yield from group
        else:
            batches = (item for item in group if isinstance(item, Rows))
            yield from map(concatenated, group_small(batches, nbytes, lambda rows: rows.batch))


def copied_pieces(rows: Rows, nbytes: int) -> Iterator[Rows]:
    """Cut a batch into copies of about `nbytes`. A view would count, and keep alive, all of it."""
    step = max(1, len(rows.batch) * nbytes // max(1, rows.batch.nbytes))
    if len(rows.batch) < 2 * step:
        return iter([rows])
    return (piece._replace(batch=pa.concat_batches([piece.batch])) for piece in in_pieces(rows, step))
