"""SQLite, through Python's own module. Any column may hold values of any type."""

import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.types import NULL, Schema
from shardmill.storage.errors import UsageError
from shardmill.storage.records import digest
from shardmill.tasks.formats.databases.sql.dialect import Database, Relation, SqlColumn, fetch_batches
from shardmill.tasks.formats.databases.sql.sqlite_types import column_of

LOCK_SECONDS = 60  # How long to wait for another program's lock.


def path_of(address: str) -> Path:
    return Path(address.removeprefix("sqlite:///"))


class Sqlite(Database):
    quote_mark = "`"  # An unknown name in double quotes would be taken for text.

    def open(self, address: str) -> None:
        self._path = path_of(address).resolve()
        if not self._path.is_file():
            raise UsageError(
                f"there is no file {self._path}: write sqlite:///relative.db or sqlite:////absolute.db"
            )
        self.connection = sqlite3.connect(
            f"{self._path.as_uri()}?mode=ro", timeout=LOCK_SECONDS, uri=True, check_same_thread=False
        )
        self.connection.create_function("sm_crc32", 1, lambda text: zlib.crc32(text.encode()))
        self.connection.execute("BEGIN")

    @classmethod
    def quote_table(cls, name: str) -> str:
        return cls.quote(name)

    def values(self, sql: str) -> Sequence[Sequence[Any]]:
        return self.connection.execute(sql).fetchall()

    def describe(self) -> Relation:
        fields = self.connection.execute(f"SELECT * FROM {self.source} LIMIT 0").description
        stored = "SELECT wr FROM pragma_table_list(?) WHERE type = 'table'"
        keys = "SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk"
        order = []  # Without one, an index that covers the wanted columns would choose the order.
        for (lacks_rowid,) in self.connection.execute(stored, [self.settings.table]):
            names = self.connection.execute(keys, [self.settings.table]) if lacks_rowid else [["_rowid_"]]
            order = [self.quote(name) for (name,) in names]
        types = "SELECT name, type FROM pragma_table_info(?)"
        declared = dict(self.connection.execute(types, [self.settings.table]))
        return Relation(tuple(SqlColumn(name, declared.get(name, "")) for name, *_ in fields), tuple(order))

    def read(self, columns: Sequence[SqlColumn], clauses: str, schema: Schema) -> Iterator[pa.RecordBatch]:
        names, hints = [column.name for column in columns], dict(schema.fields)

        def convert(rows: Sequence[Sequence[Any]]) -> pa.RecordBatch:
            found = zip(columns, zip(*rows, strict=True), strict=True)
            return batch_of(
                {
                    one.name: column_of(values, one.name, one.kind, hints.get(one.name, NULL))
                    for one, values in found
                }
            )

        yield batch_of(dict.fromkeys(names, pa.nulls(0)))
        sql = f"SELECT {self.listed(columns)} FROM {self.source} {clauses}"
        yield from fetch_batches(self.connection.execute(sql).fetchmany, convert)

    def row_hash(self, relation: Relation) -> str:
        """SQLite has no hash function, so every row counts as changed when the file is."""
        states = [path.stat() for path in (self._path, Path(f"{self._path}-wal")) if path.exists()]
        return str(int(digest([(one.st_size, one.st_mtime_ns) for one in states if one.st_size])[:7], 16))

    def key_hash(self, key: SqlColumn) -> str:
        """Mix an integer in SQL, since a call to Python for each row is slow."""
        name = self.quote(key.name)
        first, second = f"({name} % 2147483647 * 1103515245 + 1)", f"({name} % 2147483629 * 1664525013 + 1)"
        mixed = f"({first} % 2147483647) * ({second} % 2147483629) % 2147483587"
        return f"CASE typeof({name}) WHEN 'integer' THEN {mixed} ELSE sm_crc32(quote({name})) END"

    def tie_breakers(self, relation: Relation) -> Sequence[str]:
        return relation.order or [self.quote(column.name) for column in relation.columns]

    def key_text(self, key: SqlColumn) -> str:
        return f"quote({self.quote(key.name)})"

    def literal(self, key: SqlColumn, text: str) -> str:
        return text
