"""Stream one shard into one part, a few megabytes at a time, and write its receipt."""

import functools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.storage import records
from shardmill.storage.columns import arrays
from shardmill.storage.columns.arrays import Integers
from shardmill.storage.columns.conform import conform_batch, has_enum, schema_of
from shardmill.storage.columns.types import Schema, arrow_schema, part_schema
from shardmill.storage.columns.unify import Settle, unify_schemas
from shardmill.storage.dataset import parts
from shardmill.storage.dataset.bounds import BoundsTracker
from shardmill.storage.dataset.constants import ConstantWriter
from shardmill.storage.dataset.gaps import write_gaps
from shardmill.storage.dataset.manifest import Part, PartFile, Span
from shardmill.storage.dataset.receipts import Receipt
from shardmill.storage.errors import InputError, StorageError
from shardmill.storage.inputs import Failure, InputFile
from shardmill.storage.stores import Store, open_store
from shardmill.tasks.inputs.prefetch import fetching_ahead
from shardmill.tasks.jobs.faults import Watcher, blame
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.jobs.units import Unit
from shardmill.tasks.planning.schema import check_columns
from shardmill.tasks.planning.shards import InputSplit, ShardPlan, ShardSplit, empty_spans
from shardmill.tasks.query.opening import open_query
from shardmill.tasks.readers.base import BATCH_BYTES, Constant, Reader, Reading, Rows
from shardmill.tasks.readers.batches import coalesce
from shardmill.tasks.readers.stored import StoredSplit, check_parts, read_stored, stored_runs


class _Abandoned(Exception):
    """A file has failed or the schema has widened, so what was written is of no use."""


def _need(split: ShardSplit) -> tuple[InputFile, int] | None:
    return (split.file, split.nbytes) if isinstance(split, InputSplit) else None


class ShardRows:
    """One pass over a shard's rows in a given schema.

    After the first misfit or failure it yields nothing more, but reads on to find the rest of them.
    """

    def __init__(self, shard_plan: ShardPlan, schema: Schema, watcher: Watcher) -> None:
        self._shard_plan, self._watcher = shard_plan, watcher
        self._given = self.schema = schema
        self._arrow = None if has_enum(schema) else arrow_schema(schema)
        self.widened_by: str | None = None
        self.failures: list[Failure] = []
        self.counts: Counter[str] = Counter()
        self.gaps: list[Integers] = []
        self._rows = 0

    @functools.cached_property
    def _reader(self) -> Reader:
        return open_query(self._shard_plan.query)

    def rows(self, splits: list[ShardSplit], on_constant: Callable[[Constant], None]) -> Iterator[Rows]:
        for split in fetching_ahead(splits, _need):
            for item in (
                self._read_stored(split) if isinstance(split, StoredSplit) else self._read_file(split)
            ):
                if self.widened_by or self.failures:
                    continue
                if isinstance(item, Constant):
                    on_constant(item)
                    continue
                if len(item.gaps):
                    self.gaps.append(item.gaps + self._rows)
                if len(item.batch):
                    self._rows += len(item.batch)
                    for source, count in item.runs:
                        self.counts[source] += count
                    yield item
        if self.widened_by or self.failures:
            raise _Abandoned

    def _read_stored(self, stored: StoredSplit) -> Iterator[Rows | Constant]:
        try:
            for item in read_stored(stored, self._shard_plan.forms[stored.dataset].schema):
                yield (
                    item
                    if isinstance(item, Constant) or not len(item.batch)
                    else item._replace(batch=conform_batch(item.batch, self._given))
                )
        except (InputError, pa.ArrowInvalid, FileNotFoundError) as error:
            raise StorageError(
                f"the rows of {stored.dataset}/{stored.part.file.path} cannot be carried over: {error}"
            ) from None

    def _read_file(self, split: InputSplit) -> Iterator[Rows | Constant]:
        self._watcher.reading(split.file.name)
        reader = self._reader
        with blame(split.file, self.failures):
            count = 0
            for item in reader.read(split.file, split.split, Reading(self._shard_plan.decision, self._given)):
                if isinstance(item, Constant) or not len(item.batch):
                    yield item
                else:
                    count += len(item.batch)
                    yield item._replace(batch=self._fit(item.batch, split.file.name, reader.settle))
            if split.rows not in (None, count):
                raise InputError(
                    f"it gave {count:,} rows where its metadata has {split.rows:,}: check that it is whole"
                )

    def _fit(self, batch: pa.RecordBatch, file: str, settle: Settle) -> pa.RecordBatch:
        if self._arrow is not None and batch.schema.equals(self._arrow):
            return batch
        found = schema_of(batch)
        if (wider := unify_schemas([self.schema, found], settle)) != self.schema:
            check_columns(found)
            self.schema, self.widened_by = wider, file
        return batch if self.widened_by else conform_batch(batch, self.schema)


def convert_shard(job: RunState, unit: Unit, watcher: Watcher) -> None:
    started = time.monotonic()
    receipt_key = job.staged(f"receipts/{unit.id}.json")
    if job.store.stat(receipt_key):
        return None
    shard_plan, splits = job.shared(unit.table, ShardPlan), job.instructions(unit, list[ShardSplit])
    # Each attempt has its own name, and one that no reader takes for data.
    name = f"{unit.id}-{os.urandom(4).hex()}"
    keys = job.staged(f"parts/{name}"), job.staged(f"constants/{name}")
    schema, widened_by = shard_plan.schema, None
    part = _copy(job.store, keys, splits, shard_plan)
    if part is None:
        stored = [split for split in splits if isinstance(split, StoredSplit)]
        # A merge carries every row, so a part that it cuts up is checked once, with its first.
        check_parts(split for split in stored if not split.first_row or job.spec.action != "merge")
    while part is None:
        reader = ShardRows(shard_plan, schema, watcher)
        try:
            part = write_part(job.store, keys, splits, reader, shard_plan, watcher)
        except _Abandoned:
            if reader.failures:
                return job.record_failures(unit.id, reader.failures)
            schema, widened_by = reader.schema, reader.widened_by
    ids = [records.digest(split) for split in splits]
    receipt = Receipt(unit.id, shard_plan.basis, ids, part, schema, widened_by, time.monotonic() - started)
    if not records.save(job.store, receipt_key, receipt):
        job.store.delete(keys)
    return None


def write_part(
    store: Store,
    keys: tuple[str, str],
    splits: list[ShardSplit],
    reader: ShardRows,
    shard_plan: ShardPlan,
    watcher: Watcher,
) -> Part:
    schema, encoding = reader.schema, shard_plan.encoding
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
        for batch, runs, _ in coalesce(
            reader.rows(splits, lambda constant: constants.add(*constant)), batch_bytes
        ):
            codes = [latest, *(numbers[source] for source, count in runs if count)]
            is_interleaved, latest = is_interleaved or codes != sorted(codes), codes[-1]
            indices = np.repeat(np.array(codes[1:], np.int32), [count for _, count in runs if count])
            bounds.add(batch)
            origin = pa.DictionaryArray.from_arrays(arrays.wrap(indices), sources, safe=False)
            if encoding.tensors != "arrow":
                batch = conform_batch(batch, schema, encoding.tensors)
            writer.write(pa.RecordBatch.from_arrays([*batch.columns, origin], schema=stored_schema))
            rows, nbytes = rows + len(batch), nbytes + batch.get_total_buffer_size()
            watcher.wrote(rows, nbytes)
        if reader.gaps:
            write_gaps(constants, reader.gaps, rows)
        constants_file = constants.finish()
    filled = [
        Span(span.file, source, 0 if reordered else reader.counts[source]) for source, span in spans.items()
    ]
    return Part(
        writer.file,
        writer.batch_rows,
        filled,
        constants_file,
        is_interleaved,
        bool(reader.gaps),
        bounds.result(),
    )


def _copy(
    store: Store, keys: tuple[str, str], splits: list[ShardSplit], shard_plan: ShardPlan
) -> Part | None:
    """Copy the bytes of a shard that is one whole stored part and needs no change."""
    stored = shard_plan.unchanged(splits)
    if stored is None or not stored.rows:
        return None

    def copy(file: PartFile, key: str) -> PartFile:
        with store.create(key) as sink:
            for block in parts.checked_blocks(open_store(stored.dataset), file):
                sink.write(block)
        return msgspec.structs.replace(file, path=key)

    part = stored.part
    constants = copy(part.constants, keys[1]) if part.constants else None
    return msgspec.structs.replace(part, file=copy(part.file, keys[0]), constants=constants)
