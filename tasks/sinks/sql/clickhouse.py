"""Write a table of ClickHouse, which has no transactions.

A commit gathers the staged rows in a table of its own. That then takes the place of the old one or, for an
append, hands over its partitions, each of which can move only once.
"""

import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from shardmill.storage.columns.types import Enum, Scalar, Schema, Tensor, Type
from shardmill.storage.errors import UsageError
from shardmill.tasks.formats.databases.sql.clickhouse import Clickhouse, connect, quote_text
from shardmill.tasks.sinks.export.shard import ExportShard
from shardmill.tasks.sinks.sql.database import (
    COMMITS,
    COMMITS_SCHEMA,
    CONSTANTS,
    CONSTANTS_SCHEMA,
    Destination,
    Load,
    SqlSinkSettings,
)

from clickhouse_connect.driver.exceptions import ClickHouseError  # isort: skip (as in postgresql.py)

_SETTINGS = {"async_insert": 0, "insert_null_as_default": 0, "date_time_overflow_behavior": "throw"}
_UNSORTED = "ENGINE = MergeTree ORDER BY tuple()"
_NAMES = {"bool": "Bool", "float": "Float32", "double": "Float64", "date32[day]": "Date32"}
_COMMIT_SECONDS = 24 * 3600  # The job's own time limit ends a commit that hangs.


class ClickhouseDestination(Destination):
    dialect = Clickhouse
    errors = (ClickHouseError,)

    @classmethod
    def stored_scalar(cls, kind: Scalar | Enum, settings: SqlSinkSettings) -> Type | None:
        if isinstance(kind, Scalar) and (
            pa.types.is_integer(kind.arrow) or kind.name.startswith("timestamp[ns")
        ):
            return kind
        return super().stored_scalar(kind, settings)

    @classmethod
    def is_native(cls, kind: Type) -> bool:
        # Its arrays and tuples cannot be null, as lists and records may be.
        return isinstance(kind.element if isinstance(kind, Tensor) else kind, Scalar)

    def declared(self, kind: Type) -> str:
        if isinstance(kind, Tensor) and self.is_native(kind):
            return "Array(" * len(kind.shape) + self.declared(kind.element) + ")" * len(kind.shape)
        arrow = kind.arrow if isinstance(kind, Scalar) else pa.string()
        name = _NAMES.get(str(arrow), "String")
        if pa.types.is_integer(arrow):
            name = f"{'U' * pa.types.is_unsigned_integer(arrow)}Int{arrow.bit_width}"
        elif pa.types.is_decimal(arrow):
            name = f"Decimal({arrow.precision}, {arrow.scale})"
        elif pa.types.is_timestamp(arrow):
            name = f"DateTime64({9 if arrow.unit == 'ns' else 6}, 'UTC')"
        return f"Nullable({name})"

    def connect(self) -> Any:
        return connect(self.address, settings=_SETTINGS, send_receive_timeout=_COMMIT_SECONDS)

    def execute(self, sql: str) -> None:
        self.connection.raw_query(sql)

    def values(self, sql: str) -> Sequence[Sequence[Any]]:
        return json.loads(self.connection.raw_query(sql, fmt="JSONCompact"))["data"]

    def text(self, value: str) -> str:
        return quote_text(value)

    def _in_database(self) -> str:
        return f"database = {quote_text(self.namespace[0]) if self.namespace else 'currentDatabase()'}"

    def columns(self, table: str) -> dict[str, str]:
        where = f"{self._in_database()} AND table = {quote_text(table)}"
        found = self.values(f"SELECT name, type FROM system.columns WHERE {where} ORDER BY position")
        # A null that meets a column that cannot hold it fails the commit, so the two count as one type.
        return {name: re.sub(r"^(?!Nullable|Array)(.*)", r"Nullable(\1)", kind) for name, kind in found}

    def check_columns(self, schema: Schema) -> None:
        if unknown := set(self.settings.order_by) - set(schema.names):
            raise UsageError(
                f"order_by names {min(unknown)!r}, but the columns are {', '.join(schema.names)}"
            )

    def insert(self, table: str, batches: Iterable[pa.RecordBatch]) -> None:
        for batch in batches:
            with pa.ipc.new_stream(block := pa.BufferOutputStream(), batch.schema) as writer:
                writer.write_batch(batch)
            self.connection.raw_insert(
                self.quoted(table), None, block.getvalue().to_pybytes(), fmt="ArrowStream"
            )

    def stage(self, table: str, shard: ExportShard, batches: Iterator[pa.RecordBatch]) -> None:
        self.execute(f"CREATE TABLE {self.quoted(table)} ({self.definitions(shard.schema)}) {_UNSORTED}")
        self.insert(table, batches)

    def is_staged(self, table: str, rows: int) -> bool:
        counted = f"SELECT toString(count()) FROM {self.quoted(table)}"
        return bool(self.columns(table)) and self.values(counted)[0][0] == str(rows)

    def staged_tables(self, prefix: str) -> list[str]:
        where = f"{self._in_database()} AND startsWith(name, {quote_text(prefix)})"
        return list(itertools.chain(*self.values(f"SELECT name FROM system.tables WHERE {where}")))

    def publish(self, load: Load) -> None:
        if self.has_commit(load.id):
            return
        is_append = (
            load.mode == "append" and self._comment(self.table) != load.id and bool(self.columns(self.table))
        )
        if is_append:
            self.check_follows(load)
            self.check_append(load.schema)
        elif load.mode == "create" and self._comment(self.table) not in (None, load.id):
            raise self.created_meanwhile()
        order = f"ORDER BY tuple({self.listed(self.settings.order_by)}) SETTINGS allow_nullable_key = 1"
        definition = f"({self.definitions(load.schema)}) ENGINE = {self.settings.engine} {order}"
        rows = self._create(load, f"AS {self.quoted(self.table)}" if is_append else definition)
        names = self.listed(load.schema.names)
        for shard in load.shards:
            staged = self.quoted(load.prefix + shard.name)
            self.execute(f"INSERT INTO {self.quoted(rows)} ({names}) SELECT {names} FROM {staged}")
        beside = self.table + CONSTANTS
        constants = self._create(load, f"({self.definitions(CONSTANTS_SCHEMA)}) {_UNSORTED}")
        self.insert(constants, load.constants)
        for gathered, target in ((constants, beside), (rows, self.table)):
            if is_append and self._comment(target) not in (None, load.id):
                self._add(load, gathered, target)
            else:
                self._swap(load, gathered, target)
        commits, name = self.quoted(COMMITS), quote_text(self.table)
        self.execute(f"CREATE TABLE IF NOT EXISTS {commits} ({self.definitions(COMMITS_SCHEMA)}) {_UNSORTED}")
        if not is_append:
            self.execute(f"DELETE FROM {commits} WHERE table_name = {name} AND id != {quote_text(load.id)}")
        self.record(load)
        if is_append:
            earlier = quote_text(load.publication.follows)
            self.execute(f"ALTER TABLE {commits} UPDATE record = '' WHERE id = {earlier}")

    def _comment(self, table: str) -> str | None:
        """Return the id of the commit that made a table, or None if there is no such table."""
        where = f"{self._in_database()} AND name = {quote_text(table)}"
        found = self.values(f"SELECT comment FROM system.tables WHERE {where}")
        return found[0][0] if found else None

    def _create(self, load: Load, definition: str) -> str:
        name = load.prefix + os.urandom(6).hex()
        self.execute(f"CREATE TABLE {self.quoted(name)} {definition} COMMENT '{load.id}'")
        return name

    def _swap(self, load: Load, gathered: str, target: str) -> None:
        """Put a table in the place of the target. If a twin does so too, both tables have the same rows."""
        if self.has_commit(load.id) or (comment := self._comment(target)) == load.id:
            return
        verb, link = ("RENAME TABLE", "TO") if comment is None else ("EXCHANGE TABLES", "AND")
        self.execute(f"{verb} {self.quoted(gathered)} {link} {self.quoted(target)}")

    def _add(self, load: Load, gathered: str, target: str) -> None:
        """Move a table's rows to the target. Of twins, only the first can give its table the agreed name."""
        ready = f"{load.prefix}ready{CONSTANTS * (target != self.table)}"
        if self._comment(ready) is None:
            self.execute(f"RENAME TABLE {self.quoted(gathered)} TO {self.quoted(ready)}")
        if self.has_commit(load.id):  # Then the name was free because the commit has been cleared up.
            return
        where = f"{self._in_database()} AND table = {quote_text(ready)} AND active"
        for (partition,) in self.values(f"SELECT DISTINCT partition_id FROM system.parts WHERE {where}"):
            literal = partition.replace("\\", "\\\\").replace("'", "\\'")
            move = f"MOVE PARTITION ID '{literal}' TO TABLE {self.quoted(target)}"
            self.execute(f"ALTER TABLE {self.quoted(ready)} {move}")
