"""Write and commit a stream of batches. It can be read only once, so it has no plan and no resume."""

import contextlib
from collections.abc import Iterator

import pyarrow as pa
from msgspec.structs import replace

from shardmill.storage.columns.conform import conform_batch, schema_of
from shardmill.storage.columns.sizes import least_bytes, most_rows
from shardmill.storage.columns.types import (
    NULL,
    SOURCE_COLUMN,
    List,
    Record,
    Scalar,
    Schema,
    Type,
    scalar,
)
from shardmill.storage.columns.unify import TypeConflict, unify_schemas
from shardmill.storage.dataset.manifest import Part, find_manifest
from shardmill.storage.errors import InputError, ShardmillError, TransientError
from shardmill.storage.inputs import InputFile
from shardmill.storage.values import NUMBERS, settle_inferred
from shardmill.tasks.jobs.faults import Watcher
from shardmill.tasks.jobs.spec import JobSpec
from shardmill.tasks.jobs.state import CommitGoal, RunState
from shardmill.tasks.jobs.units import Outcome
from shardmill.tasks.planning.listing import Listing
from shardmill.tasks.planning.schema import check_columns
from shardmill.tasks.planning.shards import LARGEST_SHARD, InputSplit, ShardPlan
from shardmill.tasks.readers.base import Rows, Split
from shardmill.tasks.readers.stored import StoredForm, select
from shardmill.tasks.sinks.base import Commit, Sink
from shardmill.tasks.sinks.registry import open_sink
from shardmill.tasks.sinks.shard_rows import ShardRows

_MOST_TRIES = 20


class OvertakenError(ShardmillError):
    """Another writer committed first, so the output holds none of these batches."""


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
            if len(batch) or not self._known:  # An empty batch counts only if no rows have come.
                check_columns(found)
                _refuse_stray_lists(self.schema, found)
                self.schema = unify_schemas([*self._known, found], _settle)
            if len(batch):
                self._known, self.next = [self.schema], batch
                return


class _StreamRows(ShardRows):
    """Gives one part's rows: until it is full, or until a batch needs a wider schema."""

    def __init__(self, shard_plan: ShardPlan, file: InputFile, stream: _Stream, size: int) -> None:
        super().__init__(shard_plan, [InputSplit(file, Split([file.name], 0))], stream.schema, Watcher())
        self._stream, self._room = stream, size

    def _read_file(self, split: InputSplit) -> Iterator[Rows]:
        stream = self._stream
        while (batch := stream.next) is not None and stream.schema == self.schema and self._room > 0:
            step = most_rows(least_bytes(self.schema))
            for piece in (batch.slice(start, step) for start in range(0, len(batch), step)):
                yield Rows(conform_batch(piece, self.schema), [(split.file.name, len(piece))])
            self._room -= batch.nbytes
            stream.advance()


def write_batches(spec: JobSpec, batches: Iterator[pa.RecordBatch]) -> None:
    """Commit the batches. If this raises a `ShardmillError`, the output holds none of them."""
    listing = _compared(spec)
    if isinstance(listing, Outcome):
        return
    job = RunState(spec, CommitGoal(listing.generation, listing.change))
    job.store.check_write_new()
    sink, written = open_sink(job), list[Part]()
    try:
        job.store.write(job.own("writing"), b"")  # Keeps a failing rival from clearing the staging.
        outcome = sink.commit(_write(sink, listing, batches, written))
    except BaseException as error:
        if not sink.is_decided():
            for part in written:
                sink.discard(part)
            job.discard()
            raise
        # A rival's commit clears the staging from under this one, and anyone may finish ours.
        outcome = sink.finish()
        if not isinstance(error, OSError | ShardmillError):
            raise
    if outcome.exit_status:
        manifest = find_manifest(job.store)
        is_overtaken = manifest and manifest.change_at(job.generation) not in (None, job.goal.change)
        raise (OvertakenError if is_overtaken else ShardmillError)(outcome.message)


def _compared(spec: JobSpec) -> Listing | Outcome:
    """Compare the job with its output, again if another writer commits meanwhile."""
    for _ in range(_MOST_TRIES):
        with contextlib.suppress(TransientError):
            return open_sink(RunState(spec)).compare()
    return open_sink(RunState(spec)).compare()


def _write(sink: Sink, listing: Listing, batches: Iterator[pa.RecordBatch], written: list[Part]) -> Commit:
    """Write all the parts in the final schema, and add each file that is staged to `written`."""

    def write(shard: ShardRows) -> Part:
        written.append(sink.write(f"{listing.change}-{len(written)}", shard))
        return written[-1]

    def widened(part: Part, schema: Schema) -> Part:
        output = sink.job.spec.output
        final = replace(
            shard_plan, schema=stream.schema, forms={output: StoredForm(schema, listing.encoding)}
        )
        return write(ShardRows(final, [select(output, part, 0, part.spans)], stream.schema, Watcher()))

    parts = [(part, kept.manifest.schema) for kept in listing.carried for part in kept.catalog.parts]
    stream = _Stream(batches, next((schema for part, schema in parts if part.file.rows), None))
    shard_plan = ShardPlan("", listing.query, b"", stream.schema, listing.encoding, {})
    while True:
        sink.check(listing, stream.schema)
        shard = _StreamRows(shard_plan, listing.fresh[0], stream, listing.shard_size or LARGEST_SHARD)
        parts.append((write(shard), shard.schema))
        if stream.next is None:
            break
    final_parts = [part if schema == stream.schema else widened(part, schema) for part, schema in parts]
    return Commit(listing, stream.schema, None, final_parts, {})


def _refuse_stray_lists(known: Schema, found: Schema) -> None:
    """Refuse a column that has lists in one batch and single values in another, which files may have."""
    earlier = dict(known.fields)
    for name, kind in found.fields:
        kinds = [earlier.get(name, NULL), kind]
        has_single = any(isinstance(one, Scalar | Record) and one != NULL for one in kinds)
        if has_single and any(isinstance(one, List) for one in kinds):
            raise TypeConflict(name, kinds)


def _settle(types: frozenset[Type]) -> Type | None:
    """Choose one type for Python's numbers or times, whose inferred type may differ between batches."""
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
