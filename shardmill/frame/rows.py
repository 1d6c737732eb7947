"""A frame's rows, read in this process and handed over in batches."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from shardmill.arguments import parse_size
from shardmill.batching.formats import BatchFormat, check_names
from shardmill.dataset.streams import SHUFFLE_BYTES, prefetched, shuffled
from shardmill.storage.columns.batches import rebatch
from shardmill.storage.columns.conform import conform_batch
from shardmill.storage.columns.types import SOURCE_COLUMN
from shardmill.storage.errors import UsageError
from shardmill.tasks.planning.streaming import Stream, exactly_wider


def head(stream: Stream, count: int, form: BatchFormat) -> Any:
    first = next(_regrouped(stream, count, iter), None) if count > 0 else None
    return form.from_arrow(_copied(first or stream.no_rows()))


def batches(
    stream: Stream,
    size: int,
    shuffle: bool,
    seed: int | None,
    buffer_size: int | str | None,
    drop_last: bool,
    form: BatchFormat,
) -> Iterator[Any]:
    if size < 1:
        raise UsageError(f"a batch needs at least one row, not {size}")
    if isinstance(form.dtype, Mapping):
        check_names(form.dtype, dict(stream.schema.fields))
    buffer = parse_size(buffer_size) if isinstance(buffer_size, str) else buffer_size or SHUFFLE_BYTES
    mix = functools.partial(shuffled, seed=seed, buffer_size=max(1, buffer)) if shuffle else iter
    whole = (batch for batch in _regrouped(stream, size, mix) if len(batch) == size or not drop_last)
    return map(form.from_arrow, prefetched(map(_copied, whole), 2))


def _copied(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Users change batches in place, and a column may share memory with another, or with a later pass."""
    return pa.concat_batches([batch])


def _regrouped(
    stream: Stream, size: int, mix: Callable[..., Iterator[pa.RecordBatch]]
) -> Iterator[pa.RecordBatch]:
    """Where the schema widens exactly, the rows left over from before join those after."""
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
