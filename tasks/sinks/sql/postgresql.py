"""Write a table of PostgreSQL. Each worker copies its shard into a table of its own."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from shardmill.storage.columns.types import List, Scalar, Schema, Tensor, Type, is_number, is_text
from shardmill.storage.errors import UsageError
from shardmill.tasks.formats.databases.sql.dialect import rows_of
from shardmill.tasks.formats.databases.sql.postgresql import Postgresql, connect, execute, fetch
from shardmill.tasks.sinks.sql.database import CONSTANTS, TransactionalDestination

import adbc_driver_manager as adbc  # isort: skip (the reader's module names the extra if this is missing)

_LONGEST_NAME = 63  # In bytes. The server cuts a longer one short.
_NAMES = {
    "bool": "boolean",
    "int16": "smallint",
    "int32": "integer",
    "int64": "bigint",
    "float": "real",
    "double": "double precision",
    "date32[day]": "date",
    "timestamp[us]": "timestamp without time zone",
    "timestamp[us, tz=UTC]": "timestamp with time zone",
}


class PostgresqlDestination(TransactionalDestination):
    dialect = Postgresql
    errors = (adbc.Error,)

    @classmethod
    def is_native(cls, kind: Type) -> bool:
        if isinstance(kind, List) or (isinstance(kind, Tensor) and len(kind.shape) == 1):
            return isinstance(kind.element, Scalar) and is_number(kind.element.arrow)
        return isinstance(kind, Scalar)

    def declared(self, kind: Type) -> str:
        if not self.is_native(kind):
            return "json"  # Unlike jsonb, it keeps the sign of a zero.
        if isinstance(kind, List | Tensor):
            return f"{self.declared(kind.element)}[]"
        assert isinstance(kind, Scalar)
        if pa.types.is_decimal(arrow := kind.arrow):
            return f"numeric({arrow.precision},{arrow.scale})"
        return _NAMES.get(kind.name) or ("text" if is_text(arrow) else "bytea")

    def connect(self) -> Any:
        self.connection = connect(self.address)
        self.execute("SET client_min_messages = warning")
        return self.connection

    def execute(self, sql: str) -> None:
        execute(self.connection, sql)

    def values(self, sql: str) -> Sequence[Sequence[Any]]:
        return rows_of(fetch(self.connection, sql))

    def columns(self, table: str) -> dict[str, str]:
        name = self.text(self.quoted(table))
        found = self.values(
            "SELECT attname::text, format_type(atttypid, atttypmod) FROM pg_attribute WHERE attnum > 0 "
            f"AND NOT attisdropped AND attrelid = to_regclass({name}) ORDER BY attnum"
        )
        return {row[0]: row[1] for row in found}

    def check_columns(self, schema: Schema) -> None:
        for name in (self.table + CONSTANTS, *schema.names):
            if not 0 < len(name.encode()) <= _LONGEST_NAME:
                raise UsageError(
                    f"a name in PostgreSQL has 1 to {_LONGEST_NAME} bytes, unlike {name!r}: rename it"
                )
        super().check_columns(schema)

    def insert(self, table: str, batches: Iterable[pa.RecordBatch]) -> None:
        options = {"adbc.ingest.target_table": table, "adbc.ingest.mode": "adbc.ingest.mode.append"}
        if self.namespace:
            options["adbc.ingest.target_db_schema"] = self.namespace[-1]
        for batch in batches:
            with adbc.AdbcStatement(self.connection) as statement:
                statement.set_options(**options)
                statement.bind_stream(pa.Table.from_batches([batch]))
                statement.execute_update()

    def staged_tables(self, prefix: str) -> list[str]:
        found = self.values(
            f"SELECT tablename::text FROM pg_tables WHERE starts_with(tablename, {self.text(prefix)})"
        )
        return list(itertools.chain(*found))

    def begin(self) -> None:
        self.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
        self.execute("SELECT pg_advisory_xact_lock(hashtext('shardmill export'))")
