"""Batches whose rows know their index in their source, as `row_index()` needs, and how to regroup them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shardmill.storage.dataset.gaps import gaps_within
from shardmill.tasks.query.columns import concatenated
from shardmill.tasks.readers.base import Constant, Rows, Split
from shardmill.tasks.readers.batches import RunQueue


class Numbered(NamedTuple):
    """A batch whose rows know their index in their source."""

    rows: Rows
    firsts: Sequence[int]  # The index in its source of each run's first row, if that can be known.

    def split(self, count: int) -> tuple["Numbered", "Numbered | None"]:
        """Return the first `count` rows, and the rest if there are more."""
        batch, runs, gaps = self.rows
        if count >= len(batch):
            return self, None
        queue = RunQueue(runs)
        head, tail = queue.take(count), queue.take(len(batch) - count)
        before, after = self.firsts[: len(head) if self.firsts else 0], []
        if self.firsts:
            after = list(self.firsts[len(runs) - len(tail) :])
            if len(head) + len(tail) > len(runs):
                after[0] += head[-1][1]
        return Numbered(Rows(batch[:count], head, gaps_within(gaps, 0, count)), before), Numbered(
            Rows(batch[count:], tail, gaps_within(gaps, count, len(batch))), after
        )


def number(items: Iterable[Rows | Constant], split: Split) -> Iterator[Numbered | Rows | Constant]:
    """Number each batch's rows within their sources. Constants and bare gaps pass as they are."""
    counts = Counter(dict.fromkeys(split.sources[:1], split.start or 0))
    for item in items:
        if isinstance(item, Constant) or not len(item.batch):
            yield item
        elif split.start is None and split.is_reordered:
            yield Numbered(item, ())
        else:
            runs, firsts = [run for run in item.runs if run[1]], []
            for source, count in runs:
                firsts.append(counts[source])
                counts[source] += count
            yield Numbered(item._replace(runs=runs), firsts)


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
    firsts = [first for each in batches for first in each.firsts]
    return Numbered(concatenated([each.rows for each in batches]), firsts)
