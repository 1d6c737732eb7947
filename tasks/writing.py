"""Commit a stream of batches that can be read only once, and so has no plan and no shards to redo."""

import itertools
from collections.abc import Iterator

import msgspec
import pyarrow as pa

from shardmill.storage.commit import is_decided
from shardmill.storage.conform import conform_batch, schema_of
from shardmill.storage.errors import InputError, ShardmillError, UsageError
from shardmill.storage.files import InputFile
from shardmill.storage.manifest import Part
from shardmill.storage.parquet import check_types
from shardmill.storage.stores import open_store
from shardmill.storage.types import (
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
from shardmill.storage.unify import TypeConflict, unify_schemas
from shardmill.storage.values import NUMBERS, settle_inferred
from shardmill.tasks.agreement import check_columns
from shardmill.tasks.convert import ShardReader, write_part
from shardmill.tasks.faults import Watcher
from shardmill.tasks.job import Aim, Job
from shardmill.tasks.listing import Listing, carry_dataset, choose_encoding, next_generation, refuse_changes
from shardmill.tasks.merge import commit_parts
from shardmill.tasks.modes import current_manifest
from shardmill.tasks.shards import LARGEST_SHARD, FileRange, Piece, Recipe
from shardmill.tasks.sources.base import Rows, Split
from shardmill.tasks.spec import JobSpec
from shardmill.tasks.steps import after_commit
from shardmill.tasks.stored import StoredForm, select

_USUAL_SOURCE = "memory"


class _Writing(Job):
    """It stores no spec, for there is nothing to resume it from."""

    def __init__(self, spec: JobSpec, listing: Listing) -> None:
        super().__init__(spec)
        self._aim = Aim(listing.generation, listing.change)
        self._numbers = itertools.count()

    def write(self, pieces: list[Piece], reader: ShardReader, recipe: Recipe) -> Part:
        number = next(self._numbers)
        keys = self.own(f"parts/{number}"), self.own(f"constants/{number}")
        return write_part(self.store, keys, pieces, reader, recipe, Watcher())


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


class _StreamReader(ShardReader):
    """Gives one part's rows: until it is full, or until a batch needs a wider schema."""

    def __init__(self, recipe: Recipe, stream: _Stream, size: int) -> None:
        super().__init__(recipe, stream.schema, Watcher())
        self._stream, self._room = stream, size

    def _read_file(self, piece: FileRange) -> Iterator[Rows]:
        stream = self._stream
        while (batch := stream.next) is not None and stream.schema == self.schema and self._room > 0:
            yield Rows(conform_batch(batch, self.schema), [(piece.file.name, len(batch))])
            self._room -= batch.nbytes
            stream.advance()


def write_batches(spec: JobSpec, batches: Iterator[pa.RecordBatch], source: str | None) -> None:
    if (listing := _listing(spec, source)) is None:
        return
    job = _Writing(spec, listing)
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
    refuse_changes(spec, *((kept.manifest.encoding, encoding) for kept in carried))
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
        next_generation(manifest), spec.run, spec.read, encoding, [file], carried=carried, shard_size=size
    )


def _write(job: _Writing, listing: Listing, batches: Iterator[pa.RecordBatch]) -> None:
    parts = [(part, kept.manifest.schema) for kept in listing.carried for part in kept.catalog.parts]
    stream = _Stream(batches, next((schema for part, schema in parts if part.file.rows), None))
    recipe = Recipe("", listing.read, b"", stream.schema, listing.encoding, {})
    (file,) = listing.fresh
    while True:
        if listing.encoding.format == "parquet":
            check_types(arrow_schema(stream.schema))
        reader = _StreamReader(recipe, stream, listing.shard_size or LARGEST_SHARD)
        parts.append((job.write([FileRange(file, Split([file.name], 0))], reader, recipe), reader.schema))
        if stream.next is None:
            break
    recipe = msgspec.structs.replace(recipe, schema=stream.schema)
    commit_parts(job, listing, recipe, None, [_widened(job, *written, recipe) for written in parts])


def _widened(job: _Writing, part: Part, schema: Schema, recipe: Recipe) -> Part:
    if schema == recipe.schema:
        return part
    recipe = msgspec.structs.replace(recipe, forms={job.spec.output: StoredForm(schema, recipe.encoding)})
    whole = select(job.spec.output, part, 0, part.spans)
    return job.write([whole], ShardReader(recipe, recipe.schema, Watcher()), recipe)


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
