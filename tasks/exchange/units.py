"""The units of an exchange. Each writes at most one file, and then its receipt."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.storage import records
from shardmill.storage.columns.arrays import wrap
from shardmill.storage.columns.types import SOURCE_COLUMN, Record, Schema
from shardmill.storage.inputs import Failure
from shardmill.storage.stores import Store, open_store
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.jobs.steps import Exchanging, Shuffle, Sort, Unique
from shardmill.tasks.planning.shards import InputSplit, ShardPlan
from shardmill.tasks.query.columns import source_column
from shardmill.tasks.query.keys import repeats
from shardmill.tasks.query.reordering import spills
from shardmill.tasks.query.reordering.orders import random_keys
from shardmill.tasks.query.reordering.results import PAGE_ROWS, KeptPages
from shardmill.tasks.query.reordering.sorted_rows import open_sorted_rows
from shardmill.tasks.query.reordering.spills import Ordering, SpillExtent, SpillWriter
from shardmill.tasks.readers.base import Constant
from shardmill.tasks.readers.row_sources import SourceCodes
from shardmill.tasks.sinks.shard_rows import Abandoned, ShardRows

RECEIPTS, SPILLS = "receipts", "spills"


class ExchangePlan(msgspec.Struct, frozen=True):
    """What the units of a round share."""

    step: Exchanging
    input: ShardPlan  # Its schema has only the columns that the round reads.
    is_whole: bool  # Those are all the columns.
    block_bytes: int

    @property
    def folder(self) -> str:
        return self.input.workspace or ""


class Ingesting(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """Read a shard of the step's input, to count its rows or also to spill them."""

    splits: list[InputSplit]
    ids: list[str]
    first_row: int
    only_counts: bool


class Combining(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """Write a range of the rows of many runs as a piece of one."""

    index: str
    start: int
    stop: int


class Sifting(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """Find the first row of each key in a range of sorted keys."""

    index: str
    start: int
    stop: int


Task: TypeAlias = Ingesting | Combining | Sifting


class ExchangeReceipt(msgspec.Struct, frozen=True, omit_defaults=True):
    """The stored proof that a unit is done, with what it found."""

    basis: str
    schema: Record
    splits: list[str] = []  # A digest of each split that was read.
    counts: list[int] = []  # The rows of each.
    constants: dict[int, SpillExtent] = {}  # By the number of their split.
    widened_by: str | None = None
    unmatched: dict[str, int] = {}
    footer: SpillExtent | None = None  # Of its spill, which it ends.
    kept: KeptPages | None = None


def ordering_of(step: Exchanging, schema: Schema) -> Ordering:
    """Return how this step's spills are sorted. A random key, or `_source` as one, follows the columns."""
    if not isinstance(step, Sort | Unique):
        return Ordering((len(schema.fields),), (False,))
    keys = tuple([*schema.names, SOURCE_COLUMN].index(name) for name in step.names)
    return Ordering(keys, step.descending if isinstance(step, Sort) else (False,) * len(keys))


def perform_task(plan: ExchangePlan, unit_id: str, task: Task, watcher: Watcher) -> list[Failure]:
    """Do a unit's work, unless it is done, and return the inputs that failed."""
    store, receipt_key = open_store(plan.folder), f"{RECEIPTS}/{unit_id}"
    if store.stat(receipt_key):
        return []
    unit = _Unit(store, f"{SPILLS}/{unit_id}-{os.urandom(4).hex()}", plan, watcher)
    match task:
        case Ingesting():
            receipt = unit.read(task)
        case Combining():
            receipt = unit.combine(task)
        case Sifting():
            receipt = unit.sift(task)
    if not isinstance(receipt, ExchangeReceipt):
        return receipt
    if not records.save(store, receipt_key, receipt):
        store.delete([unit.key])
    return []


class _Unit(NamedTuple):
    store: Store
    key: str  # Of the file that this attempt writes.
    plan: ExchangePlan
    watcher: Watcher

    @contextlib.contextmanager
    def _writer(self, schema: Schema) -> Iterator[SpillWriter]:
        with self.store.create_scratch(self.key) as target:
            ordering = ordering_of(self.plan.step, schema)
            yield SpillWriter(target, self.key, ordering, self.plan.block_bytes)

    def _watched(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        rows = nbytes = 0
        for batch in batches:
            yield batch
            rows, nbytes = rows + len(batch), nbytes + batch.nbytes
            self.watcher.wrote(rows, nbytes)

    def read(self, task: Ingesting) -> ExchangeReceipt | list[Failure]:
        """Read a shard, again if its rows need a wider schema."""
        given = self.plan.input
        schema, widened_by = given.schema, None
        columns = None if self.plan.is_whole else frozenset(schema.names)
        while True:
            shard = ShardRows(given, list(task.splits), schema, self.watcher, columns)
            try:
                if task.only_counts:
                    for _ in self._watched(rows.batch for rows in shard.rows(lambda _: None)):
                        pass
                    footer, constants = None, dict[int, SpillExtent]()
                else:
                    footer, constants = self._spill(shard, task.first_row)
                break
            except Abandoned:
                if shard.failures:
                    return shard.failures
                schema, widened_by = shard.schema, shard.widened_by
        unmatched = dict(shard.workspace.unmatched)
        return ExchangeReceipt(
            given.basis, schema, task.ids, shard.split_rows, constants, widened_by, unmatched, footer
        )

    def _spill(self, shard: ShardRows, first_row: int) -> tuple[SpillExtent, dict[int, SpillExtent]]:
        """Write a shard's rows or, for `unique`, its keys. Return where the footer and constants are."""
        step, sources = self.plan.step, SourceCodes({})
        held: dict[int, list[tuple[str, str, bytes]]] = {}
        constants: dict[int, SpillExtent] = {}

        def write_constants(before: int) -> None:
            for number in [number for number in held if number < before]:
                constants[number] = writer.write(msgspec.msgpack.encode(held.pop(number)))

        def hold(constant: Constant) -> None:
            if not isinstance(step, Unique):
                write_constants(number := len(shard.split_rows) - 1)
                value = spills.as_stream(spills.by_numbers([constant.value]))
                held.setdefault(number, []).append((constant.source, constant.name, value))

        def tagged() -> Iterator[pa.RecordBatch]:
            row = 0
            for batch, runs, _ in shard.rows(hold):
                columns, stop = batch.columns, row + len(batch)
                if isinstance(step, Shuffle):
                    columns.append(wrap(random_keys(step.seed, first_row + row, first_row + stop)))
                elif SOURCE_COLUMN in getattr(step, "names", ()):
                    columns.append(source_column(runs).dictionary_decode().cast(pa.large_string()))
                tags = np.arange(row, stop) if isinstance(step, Unique) else sources.of(runs)
                yield spills.by_numbers([*columns, wrap(tags)])
                row = stop

        with self._writer(shard.schema) as writer:
            for batch in self._watched(tagged()):
                writer.add(batch)
            write_constants(len(shard.splits))
            return writer.finish(list(sources.numbers)), constants

    def combine(self, task: Combining) -> ExchangeReceipt:
        given, table = self.plan.input, open_sorted_rows(self.plan.folder, task.index)
        with self._writer(given.schema) as writer:
            for number, batch in enumerate(self._watched(table.read(task.start, task.stop))):
                writer.append(batch, begins_run=not (task.start or number))
            return ExchangeReceipt(given.basis, given.schema, footer=writer.finish())

    def sift(self, task: Sifting) -> ExchangeReceipt:
        given, table = self.plan.input, open_sorted_rows(self.plan.folder, task.index)
        ordering, found = ordering_of(self.plan.step, given.schema), []
        last = None
        # The row before the range tells whether the range's first key is new.
        for batch in self._watched(table.read(max(0, task.start - 1), task.stop)):
            if last is None and not task.start:
                found.append(spills.tags_of(batch)[:1].copy())
            batch = batch if last is None else pa.concat_batches([last, batch])
            found.append(spills.tags_of(batch)[1:][~repeats(ordering.keys_of(batch))])
            last = batch[len(batch) - 1 :]
        rows = np.sort(np.concatenate(found))
        with self._writer(given.schema) as writer:
            starts = range(0, len(rows), PAGE_ROWS)
            pages = [writer.write(rows[start : start + PAGE_ROWS].tobytes()) for start in starts]
            kept = KeptPages(pages, rows[::PAGE_ROWS].tolist())
            return ExchangeReceipt(given.basis, given.schema, footer=writer.finish(), kept=kept)
