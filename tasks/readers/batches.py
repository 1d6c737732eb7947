"""Regroup a stream of rows, keeping track of the source of each."""

from collections import deque
from collections.abc import Iterable, Iterator

from shardmill.storage.columns.batches import group_small, join
from shardmill.tasks.readers.base import Rows


class RunQueue:
    """Hands out (source, count) runs a given number of rows at a time."""

    def __init__(self, runs: Iterable[tuple[str, int]]) -> None:
        self._runs = deque(run for run in runs if run[1])

    def take(self, rows: int) -> list[tuple[str, int]]:
        taken = []
        while rows:
            source, count = self._runs.popleft()
            if count > rows:
                self._runs.appendleft((source, count - rows))
            taken.append((source, min(count, rows)))
            rows -= taken[-1][1]
        return taken


def coalesce(stream: Iterable[Rows], nbytes: int) -> Iterator[Rows]:
    """Join small batches of one schema up to about `nbytes`. Larger ones pass without a copy."""
    for held in group_small(stream, nbytes, lambda rows: rows.batch):
        yield Rows(join([rows.batch for rows in held]), [run for rows in held for run in rows.runs])
