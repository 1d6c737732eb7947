"""The sink `sql`: shards are staged apart, and one step brings them all into the table."""

import contextlib
import functools
import json
import os
import pkgutil
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.encode import texts
from shardmill.storage.columns.types import (
    Enum,
    Record,
    Scalar,
    Schema,
    Type,
    innermost,
    is_number,
    is_text,
    scalar,
)
from shardmill.storage.errors import MissingExtraError, StorageError, UsageError
from shardmill.storage.inputs import some_of
from shardmill.storage.records import EXPORTS, digest
from shardmill.storage.secrets import redact
from shardmill.storage.stores import Store, absolute, is_url, open_store
from shardmill.tasks.formats.batching import in_batches
from shardmill.tasks.jobs.units import PlanSummary
from shardmill.tasks.sinks.export.columns import TIMES_REMEDY
from shardmill.tasks.sinks.export.constants import json_value
from shardmill.tasks.sinks.export.publications import Publication, Written
from shardmill.tasks.sinks.export.shard import ExportShard
from shardmill.tasks.sinks.export.sink import ExportSink
from shardmill.tasks.sinks.sql.database import CONSTANTS, CONSTANTS_SCHEMA, Destination, Load, SqlSinkSettings

_DESTINATIONS = {
    "sqlite": "sqlite:SqliteDestination",
    "postgres": "postgresql:PostgresqlDestination",
    "postgresql": "postgresql:PostgresqlDestination",
    "clickhouse": "clickhouse:ClickhouseDestination",
}
_STATE_ID = f"{EXPORTS}/id"
_SQLITE = "sqlite:///"
_JSON_BYTES = 256 << 10  # Of the rows that are turned into Python objects at once.


class _Refused(StorageError):
    """The database was reached, and a statement failed."""


class SqlSink(ExportSink):
    schemes = tuple(_DESTINATIONS)
    settings_type = SqlSinkSettings
    tensors = "lists"
    constants_place = f"a second table, whose name ends in {CONSTANTS}"

    @classmethod
    def locate(cls, location: str) -> str:
        if location.startswith(_SQLITE) or not is_url(location):
            return _SQLITE + absolute(location.removeprefix(_SQLITE))
        if location.startswith("sqlite:") or location.partition("://")[0] not in _DESTINATIONS:
            raise UsageError("sql writes to sqlite:///FILE, or to a postgresql:// or clickhouse:// URL")
        return location

    @functools.cached_property
    def store(self) -> Store:
        """This table's own folder in the job's state, so that an export to another never takes its commit."""
        return open_store(f"{self.job.store.location}/{EXPORTS}/{digest(self.location, self.settings.table)}")

    @functools.cached_property
    def _destination(self) -> type[Destination]:
        try:
            return pkgutil.resolve_name(f"{__package__}.{_DESTINATIONS[self.location.partition(':')[0]]}")
        except MissingExtraError as error:
            raise UsageError(str(error)) from None

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Destination]:
        try:
            database = self._destination(self.location, self.settings, self.store)
        except self._destination.errors as error:
            raise StorageError(redact(f"cannot connect to {self.location}: {error}")) from None
        try:
            with database:
                yield database
        except self._destination.errors as error:
            raise _Refused(redact(f"{self.location} refuses the export: {error}")) from None

    def _prefix(self, generation: int) -> str:
        """Return how the names of the tables that this state stages for a commit begin."""
        return f"_shardmill_{digest(self._state_id, generation)[:12]}_"

    @functools.cached_property
    def _state_id(self) -> str:
        """A random name for the job's state. Its path will not do, as other machines have that path too."""
        if not self.journal.stat(_STATE_ID):
            self.journal.write_new(_STATE_ID, os.urandom(12).hex().encode())
        return self.journal.read(_STATE_ID).decode()

    def stored_type(self, kind: Type) -> Type | None:
        if isinstance(kind, Scalar | Enum):
            return self._destination.stored_scalar(kind, self.settings)
        stored = super().stored_type(kind)
        return stored if stored and (self._destination.is_native(stored) or _fits_json(stored)) else None

    def remedy(self) -> str:
        return f"{super().remedy()}; {TIMES_REMEDY}"

    def notes(self, schema: Schema, plan: PlanSummary) -> list[str]:
        spelled = [
            name for name, kind in self.stored_schema(schema).fields if not self._destination.is_native(kind)
        ]
        return super().notes(schema, plan) + [f"Stored as JSON text: {some_of(spelled, 20)}."] * bool(spelled)

    def check_columns(self, schema: Schema, mode: str) -> None:
        with self._connected() as database:
            database.check_columns(schema)
            if mode == "append":
                database.check_append(schema)
            elif self.job.spec.options.mode != "overwrite":
                database.check_create()

    def exists(self) -> bool:
        with self._connected() as database:
            return bool(database.columns(database.table))

    def is_empty(self) -> bool:
        with self._connected() as database:
            return not database.has_rows()

    def looks_exported(self) -> bool:
        with self._connected() as database:
            return database.has_sources()

    def holds(self, publication: Publication) -> bool:
        had_rows = any(shard.rows for shard in publication.contents.shards)
        with self._connected() as database:
            return database.has_commit(publication.id) and (database.has_rows() or not had_rows)

    def recorded(self) -> Publication | None:
        with self._connected() as database:
            return database.recorded()

    def write_shard(self, shard: ExportShard) -> None:
        batches = (self._with_json(batch, shard.schema) for batch in shard.batches())
        with self._connected() as database:
            database.stage(self._prefix(self.job.generation) + shard.name, shard, batches)

    def _with_json(self, batch: pa.RecordBatch, schema: Schema) -> pa.RecordBatch:
        is_native = self._destination.is_native
        return batch_of(
            {name: batch[name] if is_native(kind) else _as_json(batch[name]) for name, kind in schema.fields}
        )

    def is_staged(self, written: Written) -> bool:
        with self._connected() as database:
            table = self._prefix(self.job.generation) + written.name
            return super().is_staged(written) and database.is_staged(table, written.rows)

    def publish(self, publication: Publication) -> None:
        with contextlib.suppress(_Refused):  # Another process may have made it, or the reply was lost.
            return self._load(publication)
        try:
            self._load(publication)
        except (_Refused, FileNotFoundError) as error:
            raise UsageError(str(error)) from None

    def _load(self, publication: Publication) -> None:
        constants = self._constants([key for shard in publication.shards for key in shard.constants])
        with self._connected() as database:
            database.publish(Load(publication, self._prefix(publication.generation), constants))

    def _constants(self, keys: list[str]) -> Iterator[pa.RecordBatch]:
        def lines() -> Iterator[bytes]:
            for key in keys:
                with self.store.open(key) as blob, blob.stream() as file:
                    yield from file

        for held in in_batches(lines(), len):
            rows = [row | {"value": json.dumps(row["value"])} for row in map(json.loads, held)]
            yield batch_of({name: texts([row[name] for row in rows]) for name in CONSTANTS_SCHEMA.names})

    def clear(self, generation: int) -> None:
        with self._connected() as database:
            for table in database.staged_tables(self._prefix(generation)):
                database.execute(f"DROP TABLE IF EXISTS {database.quoted(table)}")
        super().clear(generation)


def _fits_json(kind: Type) -> bool:
    inner = innermost(kind)
    if isinstance(inner, Record):
        return all(_fits_json(field) for _, field in inner.fields)
    is_whole = inner == scalar(pa.decimal128(20, 0))  # What uint64 is widened to.
    return isinstance(inner, Scalar) and (
        is_whole or is_number(inner.arrow) or is_text(inner.arrow) or inner.name == "bool"
    )


def _as_json(column: pa.Array) -> pa.Array:
    step = max(1, len(column) * _JSON_BYTES // max(1, column.nbytes))
    values = (
        value for start in range(0, len(column), step) for value in column.slice(start, step).to_pylist()
    )
    return pa.array([None if value is None else _spelled(value) for value in values], pa.large_string())


def _spelled(value: Any) -> str:
    try:
        return json.dumps(value, allow_nan=False, separators=(",", ":"), default=int)
    except ValueError:  # JSON has no NaN or infinity, so those become text.
        return json.dumps(json_value(value), separators=(",", ":"))
