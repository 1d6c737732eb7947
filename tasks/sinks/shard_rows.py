"""Read the splits of one shard as one stream of rows, a few megabytes at a time."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator

import pyarrow as pa

from shardmill.storage.columns.arrays import Integers
from shardmill.storage.columns.conform import conform_batch, has_enum, schema_of
from shardmill.storage.columns.types import Schema, arrow_schema
from shardmill.storage.columns.unify import unify_schemas
from shardmill.storage.errors import InputError, ShardmillError, StorageError
from shardmill.storage.inputs import Failure, InputFile
from shardmill.tasks.inputs.prefetch import fetching_ahead
from shardmill.tasks.jobs.faults import Watcher, blame
from shardmill.tasks.jobs.query import exchanges_rows
from shardmill.tasks.planning.schema import check_columns
from shardmill.tasks.planning.shards import InputSplit, ShardPlan, ShardSplit, empty_spans, is_reordered
from shardmill.tasks.query.opening import open_query
from shardmill.tasks.query.workspace import Workspace
from shardmill.tasks.readers.base import Constant, Reader, Reading, Rows
from shardmill.tasks.readers.batches import cut_to_fit
from shardmill.tasks.readers.row_sources import named_sources
from shardmill.tasks.readers.stored import StoredSplit, read_stored, unlisted_sources


class Abandoned(Exception):
    """Ends a shard's rows if a file has failed or the schema has widened. What was written is of no use."""


def _need(split: ShardSplit) -> tuple[InputFile, int] | None:
    return (split.file, split.nbytes) if isinstance(split, InputSplit) else None


class ShardRows:
    """One pass over a shard's rows in a given schema.

    After the first misfit or failure it yields nothing more, but reads on to find the rest of them.
    """

    def __init__(
        self,
        shard_plan: ShardPlan,
        splits: list[ShardSplit],
        schema: Schema,
        watcher: Watcher,
        columns: frozenset[str] | None = None,
    ) -> None:
        """With `columns`, the schema has only those, and no others are read."""
        self.shard_plan, self.splits, self.watcher = shard_plan, splits, watcher
        self._given = self.schema = schema
        self._arrow = None if has_enum(schema) else arrow_schema(schema)
        self.workspace = Workspace(shard_plan.workspace)
        self.widened_by: str | None = None
        self.notes: list[str] = []
        self.failures: list[Failure] = []
        self.counts: Counter[str] = Counter()
        self.gaps: list[Integers] = []
        self.split_rows: list[int] = []  # Of each split so far.
        # Reordered rows have other sources than their splits list, so `counts` then stays empty.
        self.is_reordered = any(map(is_reordered, splits))
        self._rows, self._reading = 0, Reading(shard_plan.decision, schema, columns)

    @functools.cached_property
    def _reader(self) -> Reader:
        plan = self.shard_plan
        return open_query(plan.query, reference=plan.reference, workspace=self.workspace)

    def sources(self) -> list[str]:
        """Return every source that the rows may have, before they are read."""
        names = [span.source for split in self.splits for span in empty_spans(split)]
        for split in filter(is_reordered, self.splits):
            if isinstance(split, StoredSplit):
                names += unlisted_sources(split)
            else:
                with self._blaming(split):
                    names += named_sources(self._reader.read(split.file, split.split, self._reading))
        return list(dict.fromkeys(names))

    def rows(self, on_constant: Callable[[Constant], None]) -> Iterator[Rows]:
        """Yield the rows, and note their `counts` by source and their `gaps`. May end with `Abandoned`."""
        for split in fetching_ahead(self.splits, _need):
            self.split_rows.append(0)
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
                    self.split_rows[-1] += len(item.batch)
                    for source, count in () if self.is_reordered else item.runs:
                        self.counts[source] += count
                    yield item
        if self.widened_by or self.failures:
            raise Abandoned

    def _read_stored(self, stored: StoredSplit) -> Iterator[Rows | Constant]:
        try:
            items = read_stored(stored, self.shard_plan.forms[stored.dataset].schema)
            for item in cut_to_fit(items, self._given):
                yield (
                    item
                    if isinstance(item, Constant) or not len(item.batch)
                    else item._replace(batch=conform_batch(item.batch, self._given))
                )
        except (InputError, pa.ArrowInvalid, FileNotFoundError) as error:
            raise StorageError(
                f"the rows of {stored.dataset}/{stored.part.file.path} cannot be carried over: {error}"
            ) from None

    @contextlib.contextmanager
    def _blaming(self, split: InputSplit) -> Iterator[None]:
        """Record a fault as the failure of the split's input, unless its rows came from all the inputs."""
        is_shared = is_reordered(split) and exchanges_rows(self.shard_plan.query)
        self.watcher.reading("" if is_shared else split.file.name)
        failures: list[Failure] = []
        with blame(split.file, failures):
            yield
        if failures and is_shared and not split.file.has_changed():
            raise ShardmillError(f"after the rows were reordered, {failures[0].cause}")
        self.failures += failures

    def _read_file(self, split: InputSplit) -> Iterator[Rows | Constant]:
        reader = self._reader
        with self._blaming(split):
            count = 0
            items = reader.read(split.file, split.split, self._reading)
            for item in cut_to_fit(items, self._given):
                if isinstance(item, Constant) or not len(item.batch):
                    yield item
                else:
                    count += len(item.batch)
                    yield item._replace(batch=self._fit(item.batch, split))
            if split.rows not in (None, count):
                raise InputError(
                    f"it gave {count:,} rows where its metadata has {split.rows:,}: check that it is whole"
                )

    def _fit(self, batch: pa.RecordBatch, split: InputSplit) -> pa.RecordBatch:
        if wanted := self._reading.columns:
            batch = batch.select([name for name in batch.schema.names if name in wanted])
        if self._arrow is not None and batch.schema.equals(self._arrow):
            return batch
        found = schema_of(batch)
        if (wider := unify_schemas([self.schema, found], self._reader.settle)) != self.schema:
            check_columns(found)
            self.notes += self._reader.why_wider(split.file, split.split, batch, self.schema)
            self.schema, self.widened_by = wider, split.file.name
        return batch if self.widened_by else conform_batch(batch, self.schema)
