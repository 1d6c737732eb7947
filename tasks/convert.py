"""Stream one shard into one part, a few megabytes at a time, and write its receipt."""

import functools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.storage import arrays, parts, records
from shardmill.storage.conform import conform_batch, has_enum, schema_of
from shardmill.storage.constants import ConstantWriter
from shardmill.storage.errors import InputError, StorageError
from shardmill.storage.files import Failure, InputFile
from shardmill.storage.manifest import Part, PartFile, Span
from shardmill.storage.receipts import Receipt
from shardmill.storage.stores import Store, open_store
from shardmill.storage.types import Schema, arrow_schema, part_schema
from shardmill.storage.unify import Settle, unify_schemas
from shardmill.tasks.agreement import check_columns
from shardmill.tasks.ahead import fetching_ahead
from shardmill.tasks.batches import coalesce
from shardmill.tasks.faults import Watcher, blame
from shardmill.tasks.job import Job
from shardmill.tasks.progress import Unit
from shardmill.tasks.shards import FileRange, Piece, Recipe, empty_spans
from shardmill.tasks.sources import open_source
from shardmill.tasks.sources.base import BATCH_BYTES, Constant, Reading, Rows, Source
from shardmill.tasks.stored import StoredRange, check_parts, read_stored


class _Abandoned(Exception):
    """A file has failed or the schema has widened, so what was written is of no use."""


def _need(piece: Piece) -> tuple[InputFile, int] | None:
    return (piece.file, piece.nbytes) if isinstance(piece, FileRange) else None


class ShardReader:
    """One pass over a shard's rows in a given schema.

    After the first misfit or failure it yields nothing more, but reads on to find the rest of them.
    """

    def __init__(self, recipe: Recipe, schema: Schema, watcher: Watcher) -> None:
        self._recipe, self._watcher = recipe, watcher
        self._given = self.schema = schema
        self._arrow = None if has_enum(schema) else arrow_schema(schema)
        self.widened_by: str | None = None
        self.failures: list[Failure] = []
        self.counts: Counter[str] = Counter()

    @functools.cached_property
    def _source(self) -> Source:
        return open_source(self._recipe.read)

    def rows(self, pieces: list[Piece], on_constant: Callable[[Constant], None]) -> Iterator[Rows]:
        for piece in fetching_ahead(pieces, _need):
            for item in (
                self._read_stored(piece) if isinstance(piece, StoredRange) else self._read_file(piece)
            ):
                if self.widened_by or self.failures:
                    continue
                if isinstance(item, Constant):
                    on_constant(item)
                else:
                    for source, count in item.runs:
                        self.counts[source] += count
                    yield item
        if self.widened_by or self.failures:
            raise _Abandoned

    def _read_stored(self, stored: StoredRange) -> Iterator[Rows | Constant]:
        try:
            for item in read_stored(stored, self._recipe.forms[stored.dataset].schema):
                yield (
                    item
                    if isinstance(item, Constant)
                    else Rows(conform_batch(item.batch, self._given), item.runs)
                )
        except (InputError, pa.ArrowInvalid, FileNotFoundError) as error:
            raise StorageError(
                f"the rows of {stored.dataset}/{stored.part.file.path} cannot be carried over: {error}"
            ) from None

    def _read_file(self, piece: FileRange) -> Iterator[Rows | Constant]:
        self._watcher.reading(piece.file.name)
        source = self._source
        with blame(piece.file, self.failures):
            count = 0
            for item in source.read(piece.file, piece.split, Reading(self._recipe.decision, self._given)):
                if isinstance(item, Constant):
                    yield item
                elif len(item.batch):
                    count += len(item.batch)
                    yield Rows(self._fit(item.batch, piece.file.name, source.settle), item.runs)
            if piece.rows not in (None, count):
                raise InputError(
                    f"it gave {count:,} rows where its metadata has {piece.rows:,}: check that it is whole"
                )

    def _fit(self, batch: pa.RecordBatch, file: str, settle: Settle) -> pa.RecordBatch:
        if self._arrow is not None and batch.schema.equals(self._arrow):
            return batch
        found = schema_of(batch)
        if (wider := unify_schemas([self.schema, found], settle)) != self.schema:
            check_columns(found)
            self.schema, self.widened_by = wider, file
        return batch if self.widened_by else conform_batch(batch, self.schema)


def convert_shard(job: Job, unit: Unit, watcher: Watcher) -> None:
    started = time.monotonic()
    receipt_key = job.staged(f"receipts/{unit.id}.json")
    if job.store.stat(receipt_key):
        return None
    recipe, pieces = job.shared(unit.table, Recipe), job.instructions(unit, list[Piece])
    # Each attempt has its own name, and one that no reader takes for data.
    name = f"{unit.id}-{os.urandom(4).hex()}"
    keys = job.staged(f"parts/{name}"), job.staged(f"constants/{name}")
    schema, widened_by = recipe.schema, None
    part = _copy(job.store, keys, pieces, recipe)
    if part is None:
        stored = [piece for piece in pieces if isinstance(piece, StoredRange)]
        # A merge carries every row, so a part that it cuts up is checked once, with its first.
        check_parts(piece for piece in stored if not piece.first_row or job.spec.action != "merge")
    while part is None:
        reader = ShardReader(recipe, schema, watcher)
        try:
            part = write_part(job.store, keys, pieces, reader, recipe, watcher)
        except _Abandoned:
            if reader.failures:
                return job.record_failures(unit.id, reader.failures)
            schema, widened_by = reader.schema, reader.widened_by
    ids = [records.digest(piece) for piece in pieces]
    receipt = Receipt(unit.id, recipe.basis, ids, part, schema, widened_by, time.monotonic() - started)
    if not records.save(job.store, receipt_key, receipt):
        job.store.delete(keys)
    return None


def write_part(
    store: Store,
    keys: tuple[str, str],
    pieces: list[Piece],
    reader: ShardReader,
    recipe: Recipe,
    watcher: Watcher,
) -> Part:
    schema, encoding = reader.schema, recipe.encoding
    spans = {span.source: span for piece in pieces for span in empty_spans(piece)}
    numbers = {source: number for number, source in enumerate(spans)}
    sources, stored_schema = arrays.labels(tuple(spans)), part_schema(schema, encoding.tensors)
    batch_bytes = parts.ROW_GROUP_BYTES if encoding.format == "parquet" else BATCH_BYTES
    rows = nbytes = 0
    with (
        parts.PartWriter(store, keys[0], stored_schema, encoding) as writer,
        ConstantWriter(store, keys[1]) as constants,
    ):
        for batch, runs in coalesce(
            reader.rows(pieces, lambda constant: constants.add(*constant)), batch_bytes
        ):
            indices = np.repeat(
                np.array([numbers[source] for source, _ in runs], np.int32), [count for _, count in runs]
            )
            origin = pa.DictionaryArray.from_arrays(arrays.wrap(indices), sources, safe=False)
            if encoding.tensors != "arrow":
                batch = conform_batch(batch, schema, encoding.tensors)
            writer.write(pa.RecordBatch.from_arrays([*batch.columns, origin], schema=stored_schema))
            rows, nbytes = rows + len(batch), nbytes + batch.get_total_buffer_size()
            watcher.wrote(rows, nbytes)
        constants_file = constants.finish()
    filled = [Span(span.file, source, reader.counts[source]) for source, span in spans.items()]
    return Part(writer.file, writer.batch_rows, filled, constants_file)


def _copy(store: Store, keys: tuple[str, str], pieces: list[Piece], recipe: Recipe) -> Part | None:
    """Copy the bytes of a shard that is one whole stored part and needs no change."""
    stored = recipe.unchanged(pieces)
    if stored is None or not stored.rows:
        return None

    def copy(file: PartFile, key: str) -> PartFile:
        with store.create(key) as sink:
            for block in parts.checked_blocks(open_store(stored.dataset), file):
                sink.write(block)
        return msgspec.structs.replace(file, path=key)

    part = stored.part
    constants = copy(part.constants, keys[1]) if part.constants else None
    return Part(copy(part.file, keys[0]), part.batch_rows, part.spans, constants)
