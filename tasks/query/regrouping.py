"""Regroup a split's rows so that a batch function gets whole batches of the size that it asked for."""

from collections.abc import Iterable, Iterator

import numpy as np

from shardmill.storage.columns.batches import join
from shardmill.tasks.query.analysis import Numbered
from shardmill.tasks.readers.base import Constant, Rows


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


def _joined(batches: list[Numbered]) -> Numbered:
    starts = np.cumsum([0, *(len(each.rows.batch) for each in batches)])
    gaps = np.unique(np.concatenate([each.rows.gaps + at for each, at in zip(batches, starts, strict=False)]))
    runs = [run for each in batches for run in each.rows.runs]
    rows = Rows(join([each.rows.batch for each in batches]), runs, gaps)
    return Numbered(rows, [first for each in batches for first in each.firsts])
