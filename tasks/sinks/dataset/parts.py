"""Write one shard as one staged part."""

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.conform import conform_batch
from shardmill.storage.columns.types import part_schema
from shardmill.storage.dataset import parts
from shardmill.storage.dataset.bounds import BoundsTracker
from shardmill.storage.dataset.constants import ConstantWriter
from shardmill.storage.dataset.gaps import write_gaps
from shardmill.storage.dataset.manifest import Part, PartFile, Span
from shardmill.storage.stores import Store, open_store
from shardmill.tasks.planning.shards import ShardPlan, ShardSplit, empty_spans
from shardmill.tasks.readers.base import BATCH_BYTES
from shardmill.tasks.readers.batches import coalesce
from shardmill.tasks.readers.stored import StoredSplit, stored_runs
from shardmill.tasks.sinks.shard_rows import ShardRows


def write_part(store: Store, keys: tuple[str, str], shard: ShardRows) -> Part:
    """Write a shard's rows under the first key, and any constants and gaps under the second."""
    splits, schema, encoding = shard.splits, shard.schema, shard.shard_plan.encoding
    spans = {span.source: span for split in splits for span in empty_spans(split)}
    reordered = [
        split for split in splits if isinstance(split, StoredSplit) and split.rows and split.part.is_reordered
    ]
    unlisted = dict.fromkeys(source for split in reordered for source, _ in stored_runs(split))
    numbers = {source: number for number, source in enumerate(spans | unlisted)}
    sources, stored_schema = arrays.labels(tuple(numbers)), part_schema(schema, encoding.tensors)
    batch_bytes = parts.ROW_GROUP_BYTES if encoding.format == "parquet" else BATCH_BYTES
    rows = nbytes = latest = 0
    bounds, is_interleaved = BoundsTracker(stored_schema), bool(reordered)
    with (
        parts.PartWriter(store, keys[0], stored_schema, encoding) as writer,
        ConstantWriter(store, keys[1]) as constants,
    ):
        for batch, runs, _ in coalesce(shard.rows(lambda constant: constants.add(*constant)), batch_bytes):
            codes = [latest, *(numbers[source] for source, count in runs if count)]
            is_interleaved, latest = is_interleaved or codes != sorted(codes), codes[-1]
            indices = np.repeat(np.array(codes[1:], np.int32), [count for _, count in runs if count])
            bounds.add(batch)
            origin = pa.DictionaryArray.from_arrays(arrays.wrap(indices), sources, safe=False)
            if encoding.tensors != "arrow":
                batch = conform_batch(batch, schema, encoding.tensors)
            writer.write(pa.RecordBatch.from_arrays([*batch.columns, origin], schema=stored_schema))
            rows, nbytes = rows + len(batch), nbytes + batch.get_total_buffer_size()
            shard.watcher.wrote(rows, nbytes)
        if shard.gaps:
            write_gaps(constants, shard.gaps, rows)
        constants_file = constants.finish()
    filled = [
        Span(span.file, source, 0 if reordered else shard.counts[source]) for source, span in spans.items()
    ]
    return Part(
        writer.file,
        writer.batch_rows,
        filled,
        constants_file,
        is_interleaved,
        bool(shard.gaps),
        bounds.result(),
    )


def copy_part(
    store: Store, keys: tuple[str, str], splits: list[ShardSplit], shard_plan: ShardPlan
) -> Part | None:
    """Copy the bytes of a shard that is one whole stored part and needs no change."""
    stored = shard_plan.unchanged(splits)
    if stored is None or not stored.rows:
        return None

    def copy(file: PartFile, key: str) -> PartFile:
        with store.create(key) as target:
            for block in parts.checked_blocks(open_store(stored.dataset), file):
                target.write(block)
        return msgspec.structs.replace(file, path=key)

    part = stored.part
    constants = copy(part.constants, keys[1]) if part.constants else None
    return msgspec.structs.replace(part, file=copy(part.file, keys[0]), constants=constants)
