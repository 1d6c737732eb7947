"""PostgreSQL, through its ADBC driver, with all workers in one exported snapshot.

A snapshot lasts only while some transaction has it. So each connection that joins one exports it again, and
stays open after its work. They find each other by `application_name`, and any one of them can die.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from shardmill.storage.columns.batches import batch_of, empty_batch
from shardmill.storage.columns.types import Schema
from shardmill.storage.secrets import secrets_of
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.databases.pieces import MOST_BLOCKS
from shardmill.tasks.formats.databases.sql import postgresql_types as types
from shardmill.tasks.formats.databases.sql.dialect import ArrowDatabase, Relation, SqlColumn
from shardmill.tasks.formats.databases.urls import with_parameters
from shardmill.tasks.readers.base import BATCH_BYTES

with needs("reading PostgreSQL", "postgresql"):
    import adbc_driver_manager as adbc
    import adbc_driver_postgresql

_SETTINGS = {
    "idle_in_transaction_session_timeout": "10min",  # The server ends a snapshot that nobody reads any more.
    "synchronize_seqscans": "off",  # Or a scan may begin in the middle of the table.
    "jit": "off",
    "TimeZone": "UTC",
    "DateStyle": "ISO",
    "IntervalStyle": "iso_8601",
    "extra_float_digits": "3",
    "client_encoding": "UTF8",
}
# A row's transaction as a number, with no slow cast through text. `age` counts back from now, so the age of
# a fixed id is taken off. The few ids that are permanent all have the greatest age.
_XMIN = "COALESCE((NULLIF(age(xmin), 2147483647) - (SELECT age('3'::xid)::bigint)) & 4294967295, 0)"
_MOST_KEPT = 8
_JOIN_TRIES = 3

# By process, since a fork must leave its parent's connections alone, and then by address and version.
_kept: dict[int, dict[tuple[str, str], Any]] = {}


def connect(address: str) -> Any:
    """Open an `AdbcConnection` that commits each statement. The driver's DB-API layer is slow to import."""
    return adbc.AdbcConnection(adbc_driver_postgresql.connect(with_parameters(address, secrets_of(address))))


def execute(connection: Any, sql: str) -> None:
    """Run a statement that has no result."""
    with adbc.AdbcStatement(connection) as statement:
        statement.set_sql_query(sql)
        statement.execute_update()


def fetch(connection: Any, sql: str) -> Iterator[pa.RecordBatch]:
    """Yield a statement's result, after an empty batch that shows its columns."""
    with adbc.AdbcStatement(connection) as statement:
        statement.set_options(**{"adbc.postgresql.batch_size_hint_bytes": str(BATCH_BYTES)})
        statement.set_sql_query(sql)
        with pa.RecordBatchReader.from_stream(statement.execute_query()[0]) as reader:
            yield empty_batch(reader.schema)
            yield from reader


class Postgresql(ArrowDatabase):
    _version = ""  # Set once this connection offers its snapshot to others.

    def open(self, address: str) -> None:
        self._address, self.connection = address, connect(address)
        self._begin()

    @staticmethod
    def quote_text(text: str) -> str:
        return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"

    def _begin(self, snapshot: str = "") -> None:
        self._execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        if snapshot:
            self._execute(f"SET TRANSACTION SNAPSHOT {self.quote_text(snapshot)}")
        changes = "".join(f", set_config('{name}', '{value}', true)" for name, value in _SETTINGS.items())
        self._snapshot = self.values(f"SELECT pg_export_snapshot(){changes}")[0][0]
        self._execute("SAVEPOINT unlocked")

    def share_snapshot(self, version: str) -> None:
        self._execute("ROLLBACK TO unlocked")
        self._execute(f"SET LOCAL application_name = {self.quote_text(_label(version) + self._snapshot)}")
        self._execute("SAVEPOINT unlocked")
        self._version = version

    def join_snapshot(self, version: str) -> None:
        label = self.quote_text(_label(version))
        holders = (
            "SELECT application_name FROM pg_stat_activity WHERE datname = current_database() "
            f"AND usename = session_user AND starts_with(application_name, {label}) "
            "ORDER BY backend_start DESC"
        )
        for _ in range(_JOIN_TRIES):
            if not (found := self.values(holders)):
                break
            for (name,) in found:
                self._execute("ROLLBACK")
                with contextlib.suppress(adbc.Error):  # That holder has just closed.
                    self._begin(name.removeprefix(_label(version)))
                    return self.share_snapshot(version)
            self._execute("ROLLBACK")
            self._begin()
        return None

    def is_in_snapshot(self, relation: Relation) -> bool:
        # CLUSTER and VACUUM FULL move rows to other pages, in every snapshot.
        return bool(self._version) and self._file() == relation.file

    def __exit__(self, *raised: object) -> None:
        """Stay open to hold the snapshot, in place of this process's earlier connection to it."""
        kept, name = _kept.setdefault(os.getpid(), {}), (self._address, self._version)
        spare = self.connection
        if self._version and not any(raised):
            with contextlib.suppress(adbc.Error):
                self._execute("ROLLBACK TO unlocked")  # Lets others alter or drop the table.
                spare, kept[name] = kept.pop(name, None), self.connection
                if len(kept) > _MOST_KEPT:
                    spare = kept.pop(next(iter(kept)))
        if spare:
            spare.close()

    def _execute(self, sql: str) -> None:
        execute(self.connection, sql)

    def batches(self, sql: str) -> Iterator[pa.RecordBatch]:
        return fetch(self.connection, sql)

    def describe(self) -> Relation:
        nothing = f"SELECT * FROM {self.source} LIMIT 0"
        # The statement is only prepared, since running it fails for types with no binary form.
        with adbc.AdbcStatement(self.connection) as statement:
            statement.set_sql_query(nothing)
            names = self.column_names(pa.schema(statement.execute_schema()).names)
        quoted = list(map(self.quote, names))
        # COALESCE gives a domain's own type.
        asked = ", ".join(f"pg_typeof(COALESCE({name}, NULL))::text" for name in quoted)
        (declared,) = self.values(f"SELECT {asked} FROM (SELECT) AS one LEFT JOIN ({nothing}) AS q ON true")
        questions = list(map(types.kind_sql, quoted, declared))
        (kinds,) = self.values(f"SELECT {', '.join(questions)} FROM {self.source} GROUP BY ()")
        file = self._file()
        return Relation(tuple(map(SqlColumn, names, kinds)), ("ctid",) if file else (), file)

    def _file(self) -> str:
        """The file of a table that holds its own rows, or nothing for a query, a view or a parent table."""
        found = self.settings.table and self.values(
            f"SELECT pg_relation_filenode(oid)::text FROM pg_class WHERE oid = {self._table()} "
            "AND relkind IN ('r', 'm') AND NOT relhassubclass"
        )
        return found[0][0] if found else ""

    def _table(self) -> str:
        return f"{self.quote_text(self.quote_table(self.settings.table))}::regclass"

    def page_sums(self, relation: Relation) -> tuple[SqlColumn, Sequence[Sequence[Any]]] | None:
        if not relation.file:
            return None
        ((pages,),) = self.values(
            f"SELECT pg_relation_size({self._table()}) / current_setting('block_size')::int"
        )
        step = pages // MOST_BLOCKS + 1
        # A scan of each range takes a fraction of the time that it takes to find each row's range.
        return SqlColumn("ctid"), self.values(
            f"SELECT last::text, n, checksum FROM generate_series(0, {pages}, {step}) AS page, "
            f"CAST(format('(%s,0)', page) AS tid) AS first, "
            f"CAST(format('(%s,0)', page + {step}) AS tid) AS last, "
            f"LATERAL (SELECT count(*) AS n, sum({self.row_hash(relation)}) AS checksum FROM {self.source} "
            "WHERE ctid > first.first AND ctid <= last.last) AS sums WHERE n > 0 ORDER BY page"
        )

    def read(self, columns: Sequence[SqlColumn], clauses: str, schema: Schema) -> Iterator[pa.RecordBatch]:
        self._execute("SET LOCAL max_parallel_workers_per_gather = 0")  # They would shuffle the rows.
        if not clauses and self._file():  # So would an index that covers the columns.
            self._execute("SET LOCAL enable_indexonlyscan = off")
        wanted = (sql for column in columns for sql in types.selection(self.quote(column.name), column.kind))
        # Each gets a name that no column has, since ORDER BY would take it for that column.
        listed = ", ".join(f'{sql} AS " {place}"' for place, sql in enumerate(wanted))
        for batch in self.batches(f"SELECT {listed} FROM {self.source} {clauses}"):
            fetched = iter(batch.columns)
            yield batch_of({column.name: types.column_from(column.kind, fetched) for column in columns})

    def row_hash(self, relation: Relation) -> str:
        if relation.file:  # Every new version of a row has another place or transaction.
            return f"(hashtidextended(ctid, {_XMIN}) >> 32)::int"
        return f"hashtext(ROW({self.listed(relation.columns)})::text)"

    def key_text(self, key: SqlColumn) -> str:
        return f"{self.quote(key.name)}::text"

    def literal(self, key: SqlColumn, text: str) -> str:
        return self.quote_text(text)


def _label(version: str) -> str:
    return f"shardmill {version[:20]} "
