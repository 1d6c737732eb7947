"""A frame's rows, read in this process and handed over in batches."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from shardmill.batching.epoch import Epoch
from shardmill.batching.formats import BatchFormat, FormatOptions
from shardmill.batching.streams import prefetched, shuffled
from shardmill.storage.columns.batches import rebatch
from shardmill.storage.columns.conform import conform_batch
from shardmill.storage.columns.types import SOURCE_COLUMN
from shardmill.storage.errors import UsageError
from shardmill.tasks.planning.streaming import Stream, exactly_wider
from shardmill.tasks.query.arguments import whole_number


def head(stream: Stream, count: int, form: BatchFormat) -> Any:
    """Return the first `count` rows as one batch."""
    count = whole_number("count", count, 0)
    first = next(_regrouped(stream, count, iter), None) if count else None
    return form.from_arrow(_copied(first or stream.no_rows()))


class FrameBatches:
    """A frame as a source of batches. Each rank and worker reads all of its rows, and keeps its own."""

    def __init__(self, open_stream: Callable[[], Stream], formats: FormatOptions) -> None:
        self._open_stream = open_stream
        self._stream: Stream | None = open_stream()
        self._format = BatchFormat().changed(dict(self._stream.schema.fields), formats, lambda name: None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stream": None}

    def _count(self) -> None:
        return None

    def _batches(self, epoch: Epoch, shared_folder: str | None = None) -> Iterator[Any]:
        done, odd = divmod(epoch.position_of(epoch.start), epoch.step_size)
        if odd:
            raise UsageError("a frame resumes only at a whole step: keep size * world_size as it was")
        steps = _steps(self._stream or self._open_stream(), epoch)
        own = itertools.islice(steps, done + epoch.worker, None, epoch.workers)
        shares = filter(len, (step[epoch.share(len(step))] for step in own))
        return map(self._format.from_arrow, prefetched(map(_copied, shares), epoch.prefetch))


def _steps(stream: Stream, epoch: Epoch) -> Iterator[pa.RecordBatch]:
    """Yield the rows that all ranks together take in each step."""
    mix = functools.partial(shuffled, seed=epoch.seed_for("order"), buffer_size=epoch.buffer_size)
    for rows in _regrouped(stream, math.lcm(epoch.step_size, epoch.granule), mix if epoch.shuffle else iter):
        yield from rebatch([rows.slice(0, len(rows) - len(rows) % epoch.granule)], epoch.step_size)


def _copied(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Copy a batch, as users may change it, and its columns may share memory with others."""
    return pa.concat_batches([batch])


def _regrouped(
    stream: Stream, size: int, mix: Callable[..., Iterator[pa.RecordBatch]]
) -> Iterator[pa.RecordBatch]:
    """Cut a stream into batches of `size` rows. A change of type that is not exact ends a batch."""
    left: list[pa.RecordBatch] = []
    before = stream.schema
    for schema, group in itertools.groupby(stream, operator.itemgetter(0)):
        if exactly_wider(before, schema) != schema:
            yield from left
            left = []
        widened = [
            conform_batch(batch, schema).append_column(SOURCE_COLUMN, batch[SOURCE_COLUMN]) for batch in left
        ]
        left, before = [], schema
        for batch in rebatch(itertools.chain(widened, mix(batch for _, batch in group)), size):
            if len(batch) < size:
                left.append(batch)
            else:
                yield batch
    yield from left
