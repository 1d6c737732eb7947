"""Commit a stream of batches that can be read only once, and so has no plan and no shards to redo."""

import itertools
from collections.abc import Iterator

import msgspec
import pyarrow as pa

from shardmill.storage.columns.conform import conform_batch, schema_of
from shardmill.storage.columns.types import (
    NULL,
    SOURCE_COLUMN,
    List,
    Record,
    Scalar,
    Schema,
    Type,
    arrow_schema,
    scalar,
)
from shardmill.storage.columns.unify import TypeConflict, unify_schemas
from shardmill.storage.dataset.commit import is_decided
from shardmill.storage.dataset.manifest import Part
from shardmill.storage.dataset.parquet import check_types
from shardmill.storage.errors import InputError, ShardmillError, UsageError
from shardmill.storage.inputs import InputFile
from shardmill.storage.stores import open_store
from shardmill.storage.values import NUMBERS, settle_inferred
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.jobs.query import (
    Scan,
)
from shardmill.tasks.jobs.spec import JobSpec
from shardmill.tasks.jobs.state import CommitGoal, RunState
from shardmill.tasks.planning.listing import (
    Listing,
    carry_dataset,
    changed_fields,
    choose_encoding,
    next_generation,
    refuse_changes,
)
from shardmill.tasks.planning.modes import current_manifest
from shardmill.tasks.planning.schema import check_columns
from shardmill.tasks.planning.shards import LARGEST_SHARD, InputSplit, ShardPlan, ShardSplit
from shardmill.tasks.readers.base import Rows, Split
from shardmill.tasks.readers.stored import StoredForm, select
from shardmill.tasks.sinks.convert import ShardRows, write_part
from shardmill.tasks.sinks.publish import after_commit, commit_parts

_USUAL_SOURCE = "memory"


class _Writing(RunState):
    """It stores no spec, for there is nothing to resume it from."""

    def __init__(self, spec: JobSpec, listing: Listing) -> None:
        super().__init__(spec)
        self._goal = CommitGoal(listing.generation, listing.change)
        self._numbers = itertools.count()

    def write(self, splits: list[ShardSplit], reader: ShardRows, shard_plan: ShardPlan) -> Part:
        number = next(self._numbers)
        keys = self.own(f"parts/{number}"), self.own(f"constants/{number}")
        return write_part(self.store, keys, splits, reader, shard_plan, Watcher())


class _Stream:
    """Batches, with a look ahead at the next that has rows and at the schema that it needs."""

    def __init__(self, batches: Iterator[pa.RecordBatch], schema: Schema | None) -> None:
        self._batches, self._known = batches, [schema] if schema else []
        self.schema = schema or Record(())
        self.next: pa.RecordBatch | None = None
        self.advance()

    def advance(self) -> None:
        self.next = None
        for batch in self._batches:
            if SOURCE_COLUMN in batch.schema.names:
                raise InputError(f"the column name {SOURCE_COLUMN} is kept for each row's origin: rename it")
            found = schema_of(batch)
            if len(batch) or not self._known:  # Data with no rows has a say only if there is no other.
                check_columns(found)
                _refuse_stray_lists(self.schema, found)
                self.schema = unify_schemas([*self._known, found], _settle)
            if len(batch):
                self._known, self.next = [self.schema], batch
                return


class _StreamRows(ShardRows):
    """Gives one part's rows: until it is full, or until a batch needs a wider schema."""

    def __init__(self, shard_plan: ShardPlan, stream: _Stream, size: int) -> None:
        super().__init__(shard_plan, stream.schema, Watcher())
        self._stream, self._room = stream, size

    def _read_file(self, split: InputSplit) -> Iterator[Rows]:
        stream = self._stream
        while (batch := stream.next) is not None and stream.schema == self.schema and self._room > 0:
            yield Rows(conform_batch(batch, self.schema), [(split.file.name, len(batch))])
            self._room -= batch.nbytes
            stream.advance()


def write_batches(spec: JobSpec, batches: Iterator[pa.RecordBatch], source: str | None) -> None:
    if (listing := _listing(spec, source)) is None:
        return
    job = _Writing(spec, listing)
    job.store.check_write_new()
    try:
        _write(job, listing, batches)
    except BaseException:
        if not is_decided(job.store, job.generation):
            job.discard()
        raise
    if (outcome := after_commit(job)).state == "failed":
        raise ShardmillError(outcome.message)


def _listing(spec: JobSpec, source: str | None) -> Listing | None:
    store, mode = open_store(spec.output), spec.options.mode
    manifest = current_manifest(store)
    if manifest and mode == "ignore":
        return None
    if manifest and mode == "create":
        raise UsageError(f"{spec.output} already holds a dataset: give mode='append' or mode='overwrite'")
    carried = [carry_dataset(spec.output, manifest)] if manifest and mode == "append" else []
    encoding = choose_encoding(spec.write, carried[0].manifest.encoding if carried else None)
    refuse_changes(spec, changed_fields(carried[0].manifest.encoding, encoding) if carried else [])
    taken = {file.name for kept in carried for file in kept.catalog.files}
    if source in taken:
        raise UsageError(f"{spec.output} already holds the source {source!r}: choose another name")
    usual = itertools.chain([_USUAL_SOURCE], (f"{_USUAL_SOURCE}-{number}" for number in itertools.count(2)))
    # A root of its own tells these rows from those of any other call, when datasets are merged.
    file = InputFile(
        f"/{_USUAL_SOURCE}/{spec.run}", source or next(n for n in usual if n not in taken), 0, spec.run
    )
    size = spec.options.shard_size or (carried[0].catalog.shard_size if carried else None)
    return Listing(
        next_generation(manifest), spec.run, Scan(), encoding, [file], carried=carried, shard_size=size
    )


def _write(job: _Writing, listing: Listing, batches: Iterator[pa.RecordBatch]) -> None:
    parts = [(part, kept.manifest.schema) for kept in listing.carried for part in kept.catalog.parts]
    stream = _Stream(batches, next((schema for part, schema in parts if part.file.rows), None))
    shard_plan = ShardPlan("", listing.query, b"", stream.schema, listing.encoding, {})
    (file,) = listing.fresh
    while True:
        if listing.encoding.format == "parquet":
            check_types(arrow_schema(stream.schema))
        reader = _StreamRows(shard_plan, stream, listing.shard_size or LARGEST_SHARD)
        parts.append(
            (job.write([InputSplit(file, Split([file.name], 0))], reader, shard_plan), reader.schema)
        )
        if stream.next is None:
            break
    shard_plan = msgspec.structs.replace(shard_plan, schema=stream.schema)
    commit_parts(job, listing, shard_plan, None, [_widened(job, *written, shard_plan) for written in parts])


def _widened(job: _Writing, part: Part, schema: Schema, shard_plan: ShardPlan) -> Part:
    if schema == shard_plan.schema:
        return part
    shard_plan = msgspec.structs.replace(
        shard_plan, forms={job.spec.output: StoredForm(schema, shard_plan.encoding)}
    )
    whole = select(job.spec.output, part, 0, part.spans)
    return job.write([whole], ShardRows(shard_plan, shard_plan.schema, Watcher()), shard_plan)


def _refuse_stray_lists(known: Schema, found: Schema) -> None:
    """Between files a single value counts as an array of rank 0. Among Python's lists it is a mistake."""
    earlier = dict(known.fields)
    for name, kind in found.fields:
        kinds = [earlier.get(name, NULL), kind]
        has_single = any(isinstance(one, Scalar | Record) and one != NULL for one in kinds)
        if has_single and any(isinstance(one, List) for one in kinds):
            raise TypeConflict(name, kinds)


def _settle(types: frozenset[Type]) -> Type | None:
    """Python's numbers declare no width, so batches of them may differ. Each cast is checked."""
    if types <= set(NUMBERS):
        return settle_inferred(types)
    arrows = [kind.arrow for kind in types if isinstance(kind, Scalar)]
    if len(arrows) < len(types):
        return None
    if all(map(pa.types.is_decimal, arrows)):
        scale = max(arrow.scale for arrow in arrows)
        digits = scale + max(arrow.precision - arrow.scale for arrow in arrows)
        return (
            scalar((pa.decimal128 if digits <= 38 else pa.decimal256)(digits, scale))
            if digits <= 76
            else None
        )
    if all(pa.types.is_timestamp(arrow) and arrow.tz for arrow in arrows):
        return scalar(pa.timestamp("ns" if any(arrow.unit == "ns" for arrow in arrows) else "us", "UTC"))
    return None
