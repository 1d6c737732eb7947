"""Compare stored rows and constants with their input files, read again with no fast path."""

import itertools
from typing import NamedTuple

import msgspec
import pyarrow as pa

from shardmill.storage.columns.compare import first_difference, identical
from shardmill.storage.columns.conform import conform_batch, schema_of, type_of
from shardmill.storage.columns.types import Schema
from shardmill.storage.columns.unify import unify_schemas
from shardmill.storage.dataset.constants import read_constants
from shardmill.storage.dataset.manifest import Catalog, Origin
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import Failure, InputFile, some_of
from shardmill.storage.stores import open_store
from shardmill.tasks.jobs.faults import Watcher, blame
from shardmill.tasks.jobs.query import exchanges_rows, stored_query
from shardmill.tasks.planning.shards import InputSplit
from shardmill.tasks.query.opening import open_query
from shardmill.tasks.readers.base import BATCH_BYTES, Constant, Layout, Reader, Reading, probe_whole
from shardmill.tasks.readers.batches import RunQueue, cut_to_fit, joined_runs
from shardmill.tasks.readers.stored import StoredRows, StoredSplit, splits_by_file, stored_runs

CHANGED = "has changed or gone since it was converted"

_SPLIT_BYTES, _COLUMN_SPLIT_BYTES = 64 << 20, 128 << 10
_COLUMN_BATCH_BYTES, _WIDEST_BATCH_BYTES = 32 << 10, 24 << 20


def depends_on_all_inputs(catalog: Catalog) -> bool:
    """Whether the rows were shuffled or the like, so that no input's can be read or compared alone."""
    return catalog.is_reordered or bool(
        catalog.origin and exchanges_rows(stored_query(catalog.origin.options))
    )


def splits_of_files(dataset: str, catalog: Catalog) -> dict[str, list[StoredSplit]]:
    """Return the stored splits that hold each input's rows, by its name."""
    by_file: dict[str, list[StoredSplit]] = {}
    for part in catalog.parts:
        for stored in splits_by_file(dataset, part) if part.spans else ():
            by_file.setdefault(stored.part.spans[0].file, []).append(stored)
    return by_file


class Comparison(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """The check of some inputs against the stored splits that hold their rows."""

    files: list[tuple[InputFile, list[StoredSplit]]]
    share: int  # Of each file's splits, which are dealt into `shares` runs.
    shares: int

    @property
    def label(self) -> str:
        return some_of([file.name for file, _ in self.files], 1)

    @property
    def nbytes(self) -> int:
        return sum(stored.nbytes for _, held in self.files for stored in held) // self.shares

    def run(self, origin: Origin, schema: Schema, watcher: Watcher) -> list[Failure]:
        reader = open_query(stored_query(origin.options), reference=True)
        # Each split opens every column and each batch compares every one, so both grow with their number.
        columns = len(schema.fields)
        split_bytes = max(_SPLIT_BYTES, columns * _COLUMN_SPLIT_BYTES)
        batch_bytes = min(max(BATCH_BYTES, columns * _COLUMN_BATCH_BYTES), _WIDEST_BATCH_BYTES)
        decision = msgspec.convert(origin.layout, Layout).decision
        reading = Reading(decision, schema, batch_bytes=batch_bytes)
        stored = StoredRows(schema)
        constants = stored_constants([each for _, held in self.files for each in held])
        failures: list[Failure] = []
        for file, held_splits in self.files:
            watcher.reading(file.name)
            if file.has_changed():
                failures.append(Failure(file.name, f"{file.location} {CHANGED}"))
                continue
            with blame(file, failures):
                splits = reader.cut(probe_whole(reader, file), reading.decision, split_bytes).splits
                RowComparison(reader, reading, stored, constants, held_splits).run(
                    [InputSplit(file, split) for split in splits], self.share, self.shares
                )
        return failures


def stored_constants(held_splits: list[StoredSplit]) -> dict[tuple[str, str], pa.Array]:
    """Return the constants of the sources that these splits list, by source and name."""
    sources = {span.source for stored in held_splits for span in stored.part.spans}
    files = {stored.part.constants: stored.dataset for stored in held_splits if stored.part.constants}
    found = (read_constants(open_store(dataset), file, sources) for file, dataset in files.items())
    return {(source, name): value for source, name, value in itertools.chain(*found)}


class RowComparison(NamedTuple):
    """Compares what some splits give with the stored ones, and raises `InputError` if they differ."""

    reader: Reader
    reading: Reading
    stored: StoredRows
    constants: dict[tuple[str, str], pa.Array]
    held_splits: list[StoredSplit]

    def run(self, splits: list[InputSplit], share: int, shares: int) -> None:
        held = sum(stored.rows for stored in self.held_splits)
        if any(split.rows is None for split in splits):  # Then no split's place is known beforehand.
            if share:
                return
            shares = 1
        start, stop = (len(splits) * edge // shares for edge in (share, share + 1))
        row = sum(split.rows or 0 for split in splits[:start])
        runs = RunQueue(run for stored in self.held_splits for run in stored_runs(stored))
        runs.take(min(row, held))
        for split in splits[start:stop]:
            for item in cut_to_fit(
                self.reader.read(split.file, split.split, self.reading), self.reading.schema
            ):
                if isinstance(item, Constant):
                    self._compare_constant(item)
                    continue
                if not len(item.batch):
                    continue
                if row + len(item.batch) > held:
                    raise InputError(f"it has more than the {held:,} rows that are stored")
                if [*joined_runs(item.runs)] != [*joined_runs(runs.take(len(item.batch)))]:
                    raise InputError(f"the rows from {row:,} on are stored under other sources")
                self._compare_rows(item.batch, row)
                row += len(item.batch)
        if stop == len(splits) and row != held:
            raise InputError(f"it has {row:,} rows, but {held:,} are stored")

    def _compare_constant(self, constant: Constant) -> None:
        kept, kind = self.constants.get((constant.source, constant.name)), type_of(constant.value)
        if kept is None or type_of(kept) != kind or not identical(kept, constant.value, kind):
            raise InputError(f"the constant {constant.name!r} differs from the stored one")

    def _compare_rows(self, batch: pa.RecordBatch, row: int) -> None:
        schema = self.reading.schema
        if unify_schemas([schema, schema_of(batch)], self.reader.settle) != schema:
            raise InputError("the dataset's schema cannot hold its values exactly")
        batch = conform_batch(batch, schema)
        for kept in self.stored.between(self.held_splits, row, row + len(batch)):
            for (name, kind), ours, theirs in zip(schema.fields, kept.columns, batch.columns, strict=True):
                if (place := first_difference(ours, theirs[: len(kept)], kind)) is not None:
                    raise InputError(f"row {row + place:,} of {name!r} differs from the stored value")
            batch, row = batch[len(kept) :], row + len(kept)
