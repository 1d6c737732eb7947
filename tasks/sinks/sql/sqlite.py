"""Write a table of SQLite. It takes one writer at a time, so shards are staged as Arrow files."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from shardmill.storage.columns.types import Enum, Scalar, Schema, Type, innermost, is_text
from shardmill.storage.errors import TransientError
from shardmill.tasks.formats.databases.sql.sqlite import LOCK_SECONDS, Sqlite, path_of
from shardmill.tasks.formats.databases.sql.sqlite_types import DECIMALS, FLOAT_ARRAYS, FLOATS, JSON, TIMES
from shardmill.tasks.sinks.export.columns import refuse_case_clash
from shardmill.tasks.sinks.export.publications import Written
from shardmill.tasks.sinks.export.shard import ExportShard
from shardmill.tasks.sinks.sql.database import Load, SqlSinkSettings, TransactionalDestination


class SqliteDestination(TransactionalDestination):
    dialect = Sqlite
    errors = (sqlite3.Error,)

    @staticmethod
    def table_name_parts(table: str) -> list[str]:
        return [table]

    @property
    def recorded_name(self) -> str:
        return self.table.encode().lower().decode()  # SQLite ignores the case of ASCII letters only.

    @classmethod
    def stored_scalar(cls, kind: Scalar | Enum, settings: SqlSinkSettings) -> Type | None:
        if isinstance(kind, Scalar) and pa.types.is_timestamp(kind.arrow) and kind.arrow.unit == "ns":
            return kind  # As text, a time can have any number of digits.
        return super().stored_scalar(kind, settings)

    def declared(self, kind: Type) -> str:
        if not isinstance(kind, Scalar):
            cell = innermost(kind)
            return FLOAT_ARRAYS if isinstance(cell, Scalar) and pa.types.is_floating(cell.arrow) else JSON
        arrow, types = kind.arrow, pa.types
        if types.is_floating(arrow):
            return FLOATS
        if types.is_integer(arrow) or types.is_boolean(arrow):
            return "INTEGER"
        if types.is_decimal(arrow) or types.is_temporal(arrow):
            return DECIMALS if types.is_decimal(arrow) else TIMES
        return "TEXT" if is_text(arrow) else "BLOB"

    def connect(self, *, creates: bool = False) -> sqlite3.Connection:
        path = path_of(self.address)
        if creates:
            path.parent.mkdir(parents=True, exist_ok=True)
        # Looking at a database that does not exist must not make one.
        return sqlite3.connect(
            path if creates or path.exists() else ":memory:", timeout=LOCK_SECONDS, isolation_level=None
        )

    def execute(self, sql: str) -> None:
        self.values(sql)

    def values(self, sql: str) -> Sequence[Sequence[Any]]:
        try:
            return self.connection.execute(sql).fetchall()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise TransientError(f"another program keeps {path_of(self.address)} locked") from None
            raise

    def columns(self, table: str) -> dict[str, str]:
        found = self.values(f"SELECT name, upper(type) FROM pragma_table_info({self.text(table)})")
        return {name: FLOATS if kind in ("", "REAL") else kind for name, kind in found}

    def check_columns(self, schema: Schema) -> None:
        refuse_case_clash(schema, "SQLite")
        super().check_columns(schema)

    def insert(self, table: str, batches: Iterable[pa.RecordBatch]) -> None:
        for batch in batches:
            places = ", ".join("?" * batch.num_columns)
            sql = f"INSERT INTO {self.quoted(table)} ({self.listed(batch.schema.names)}) VALUES ({places})"
            self.connection.executemany(sql, zip(*map(_cells, batch.columns), strict=True))

    def stage(self, table: str, shard: ExportShard, batches: Iterator[pa.RecordBatch]) -> None:
        if (first := next(batches, None)) is not None:
            with shard.staging.path("rows.arrow") as path, pa.ipc.new_stream(path, first.schema) as writer:
                writer.write_batch(first)
                for batch in batches:
                    writer.write_batch(batch)

    def is_staged(self, table: str, rows: int) -> bool:
        return True

    def staged_tables(self, prefix: str) -> list[str]:
        return []

    def begin(self) -> None:
        self.connection.close()
        self.connection = self.connect(creates=True)
        self.execute("BEGIN IMMEDIATE")

    def copy_staged(self, load: Load, shard: Written, table: str) -> None:
        for key in shard.files:
            with self.store.open(key) as blob, blob.arrow_file() as file:
                self.insert(table, pa.ipc.open_stream(file))


def _cells(column: pa.Array) -> list[Any]:
    if pa.types.is_temporal(column.type) or pa.types.is_decimal(column.type):
        return column.cast(pa.large_string()).to_pylist()
    cells = column.to_pylist()
    if pa.types.is_floating(column.type):  # SQLite would store NaN as a null.
        return ["NaN" if cell != cell else cell for cell in cells]
    return cells
