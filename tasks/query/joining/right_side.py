"""Read the right side of a join into a `KeyLookup`, once for a job, and open that in any of its processes."""

import functools
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import pyarrow as pa

from shardmill.storage import records
from shardmill.storage.columns.conform import conform_batch, schema_of
from shardmill.storage.columns.types import SOURCE_COLUMN, Record, Schema, arrow_schema
from shardmill.storage.columns.unify import TypeConflict, unify_schemas
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import InputFile, some_of
from shardmill.storage.stores import Store, open_store
from shardmill.tasks.jobs.query import Join
from shardmill.tasks.query.combining.cursor import SideSplit
from shardmill.tasks.query.combining.sides import via
from shardmill.tasks.query.errors import suggest
from shardmill.tasks.query.joining.lookup import ROWS, KeyLookup, RepeatedKey, store_index
from shardmill.tasks.query.joining.mapped import store_table
from shardmill.tasks.query.keys import family
from shardmill.tasks.query.wrapping import has_rows, raising_faults_of
from shardmill.tasks.readers.base import Constant, Cut, Reader, Reading, probe_whole

SPLIT_BYTES = 64 << 20
_MOST_OPEN = 8

_open: dict[tuple[str | None, str], "RightSide"] = {}


class RightInput(msgspec.Struct, array_like=True, frozen=True):
    """What the right side is, as a job's decision holds it."""

    files: list[InputFile]
    decision: bytes
    version: str  # Of all that it reads, such as the files that it loads.
    stays_in_place: bool  # Only its keys are stored, and its other columns are read from its files.

    @property
    def label(self) -> str:
        return some_of([file.name for file in self.files], 1)


class RightSummary(msgspec.Struct, frozen=True):
    """What reading showed. It is stored last, and so tells that the lookup is complete."""

    schema: Record
    seed: int
    has_constants: list[str]  # Names of files.
    splits: list[SideSplit]  # If it stays in place.


class RightSide(NamedTuple):
    lookup: KeyLookup
    summary: RightSummary


class _Widened(Exception):
    """Some rows need a wider schema, so those stored so far are of no use."""


def open_right_side(join: Join, reader: Reader, right: RightInput, folder: str | None) -> RightSide:
    """Open the lookup in a job's `folder`, making it if need be. With no folder, it is this process's own."""
    name = records.digest(join, right, reader.reference)
    if not (side := _open.pop((folder, name), None)):
        with tempfile.TemporaryDirectory(prefix="shardmill-") as private:  # A mapping outlives its file.
            store = open_store(os.path.join(folder or private, name))
            if not (summary := records.find(store, "summary", RightSummary)):
                summary = _Builder(join, reader, right).store(store)
                records.save(store, "summary", summary)
            side = RightSide(KeyLookup(store, join.right_keys, summary.seed), summary)
    _open[folder, name] = side
    if len(_open) > _MOST_OPEN:
        del _open[next(iter(_open))]
    return side


def check_join_keys(names: Sequence[str], schemas: Sequence[Schema], side: str) -> None:
    """Raise `UsageError` unless each name is a column of single values in some of these schemas."""
    known = {name: kind for schema in schemas for name, kind in schema.fields}
    for name in names:
        if name not in known:
            hint = "make it one, as in df['key'] = df.file_name() or df.group_name(), or use --attach"
            raise UsageError(
                f"the {side} side of the join has no column {name!r}: "
                f"{(name != SOURCE_COLUMN and suggest(name, known)) or hint} "
                f"(its columns are {some_of(known, 20)})"
            )
        if not family(known[name]):
            raise UsageError(
                f"the key {name!r} on the {side} side of the join is {known[name]}, not a single value: "
                "index it, or take one of its fields"
            )


class _Builder:
    """Reads the right side, and stores its rows, or only its keys, with their index."""

    def __init__(self, join: Join, reader: Reader, right: RightInput) -> None:
        self._join, self._reader, self._right = join, reader, right
        self._stores_all = join.adds_columns and not right.stays_in_place
        self._has_constants: dict[str, None] = {}

    @functools.cached_property
    def _cuts(self) -> list[tuple[InputFile, Cut]]:
        cuts = []
        for file in self._right.files:
            with raising_faults_of(file, named=True):
                probed = probe_whole(self._reader, via(file).file)
                cuts.append((file, self._reader.cut(probed, self._right.decision, SPLIT_BYTES)))
        return cuts

    def store(self, store: Store) -> RightSummary:
        keys, cuts = self._join.right_keys, [cut for _, cut in self._cuts]
        schema = self._unified([cut.schema for cut in [*filter(has_rows, cuts)] or cuts])
        check_join_keys(keys, [schema], "right")
        declared = schema
        if not self._stores_all:
            schema = Record(tuple(field for field in schema.fields if field[0] in keys))
        while True:
            try:
                store_table(store, ROWS, arrow_schema(schema), self._batches(schema))
                break
            except _Widened as widened:
                (schema,) = widened.args
        check_join_keys(keys, [schema], "right")
        try:
            seed = store_index(store, keys, is_unique=self._join.adds_columns and not self._join.many)
        except RepeatedKey as key:
            raise UsageError(
                f"{' and '.join(keys)} {key} is in several rows of {self._right.label}: "
                "pass many=True to get a row for each, or join on more columns"
            ) from None
        if not self._right.stays_in_place:
            return RightSummary(schema, seed, list(self._has_constants), [])
        whole = Record.of(dict(declared.fields) | dict(schema.fields))
        splits = [SideSplit(file, split) for file, cut in self._cuts for split in cut.splits]
        return RightSummary(whole, seed, list(self._has_constants), splits)

    def _unified(self, schemas: list[Schema]) -> Schema:
        try:
            return unify_schemas(schemas, self._reader.settle)
        except TypeConflict as conflict:
            raise UsageError(f"on the right side of the join, {conflict}: convert it with astype") from None

    def _batches(self, schema: Schema) -> Iterator[pa.RecordBatch]:
        """Yield every row in this schema. After a misfit, read on to find all that must widen."""
        columns = None if self._stores_all else frozenset(schema.names)
        reading, wider = Reading(self._right.decision, schema, columns), schema
        for file, cut in self._cuts:
            with raising_faults_of(file, named=True):
                for split in cut.splits:
                    for item in self._reader.read(via(file).file, split, reading):
                        if isinstance(item, Constant):
                            self._has_constants[file.name] = None
                        elif len(batch := item.batch):
                            if columns:
                                batch = batch.select([name for name in batch.schema.names if name in columns])
                            if (wider := self._unified([wider, schema_of(batch)])) == schema:
                                yield conform_batch(batch, schema)
        if wider != schema:
            raise _Widened(wider)
