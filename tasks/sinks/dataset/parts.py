"""Write one shard as one staged part."""

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.batches import group_small, join, join_small
from shardmill.storage.columns.conform import conform_batch
from shardmill.storage.columns.types import SOURCE_FIELD, part_schema
from shardmill.storage.dataset import parts
from shardmill.storage.dataset.bounds import BoundsTracker
from shardmill.storage.dataset.constants import ConstantWriter
from shardmill.storage.dataset.gaps import write_gaps
from shardmill.storage.dataset.manifest import Part, PartFile, Span
from shardmill.storage.stores import Store, open_store
from shardmill.tasks.planning.shards import ShardPlan, ShardSplit, empty_spans
from shardmill.tasks.readers.base import BATCH_BYTES
from shardmill.tasks.readers.row_sources import RowSources, SourceCodes
from shardmill.tasks.sinks.shard_rows import ShardRows


def write_part(store: Store, keys: tuple[str, str], shard: ShardRows) -> Part:
    """Write a shard's rows under the first key, and any constants and gaps under the second."""
    splits, schema, encoding = shard.splits, shard.schema, shard.shard_plan.encoding
    spans = {span.source: span for split in splits for span in empty_spans(split)}
    names, stored_schema = shard.sources(), part_schema(schema, encoding.tensors)
    codes = SourceCodes({name: number for number, name in enumerate(names)})
    sources = arrays.labels.__wrapped__(tuple(names))
    is_parquet = encoding.format == "parquet"
    batch_bytes = parts.ROW_GROUP_BYTES if is_parquet else BATCH_BYTES
    rows = nbytes = latest = 0
    bounds, is_interleaved = BoundsTracker(stored_schema), shard.is_reordered
    with (
        parts.PartWriter(store, keys[0], stored_schema, encoding) as writer,
        ConstantWriter(store, keys[1]) as constants,
    ):
        given = shard.rows(lambda constant: constants.add(*constant))
        for group in group_small(given, batch_bytes, lambda rows: rows.batch):
            batches = [each.batch for each in group]
            # A row group is written from its pieces, which spares copying it.
            batches = list(join_small(batches, BATCH_BYTES)) if is_parquet else [join(batches)]
            indices = np.concatenate([codes.of(each.runs) for each in group])
            is_interleaved = is_interleaved or bool(indices[0] < latest or (indices[1:] < indices[:-1]).any())
            latest = indices[-1]
            for batch in batches:
                bounds.add(batch)
            if is_parquet and shard.is_reordered:  # Each row group stores its dictionary.
                origin = RowSources(names, indices).column()
            else:
                origin = pa.DictionaryArray.from_arrays(arrays.wrap(indices), sources, safe=False)
            if encoding.tensors != "arrow":
                batches = [conform_batch(batch, schema, encoding.tensors) for batch in batches]
            block = pa.Table.from_batches(batches) if len(batches) > 1 else batches[0]
            writer.write(block.append_column(SOURCE_FIELD, origin))
            rows, nbytes = rows + len(block), nbytes + block.get_total_buffer_size()
            shard.watcher.wrote(rows, nbytes)
        if shard.gaps:
            write_gaps(constants, shard.gaps, rows)
        constants_file = constants.finish()
    filled = [Span(span.file, source, shard.counts[source]) for source, span in spans.items()]
    return Part(
        writer.file,
        writer.batch_rows,
        filled,
        constants_file,
        is_interleaved and rows > 0,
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
