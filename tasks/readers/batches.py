"""Regroup a stream of rows, keeping track of the source of each."""

from collections import deque
from collections.abc import Iterable, Iterator

import pyarrow as pa

from shardmill.tasks.readers.base import Rows

_BATCH_OVERHEAD_BYTES = 1024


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
    held: list[Rows] = []
    held_bytes = 0
    for rows in stream:
        # A slice keeps its whole buffer alive, so that is the size that bounds memory.
        size = rows.batch.get_total_buffer_size() + _BATCH_OVERHEAD_BYTES
        if held and held_bytes + size > nbytes:
            yield _join(held)
            held, held_bytes = [], 0
        held.append(rows)
        held_bytes += size
        if held_bytes > nbytes * 0.7:  # Not holding it back keeps it in the processor's cache.
            yield _join(held)
            held, held_bytes = [], 0
    if held:
        yield _join(held)


def _join(held: list[Rows]) -> Rows:
    if len(held) == 1:
        return held[0]
    return Rows(pa.concat_batches([rows.batch for rows in held]), [run for rows in held for run in rows.runs])
