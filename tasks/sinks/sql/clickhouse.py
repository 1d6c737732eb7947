"""Write a table of ClickHouse, which has no transactions.

A commit gathers the staged rows in a table of its own. That then takes the place of the old one or, for an
append, hands over its partitions, each of which can move only once. These steps and the record of the commit
are separate statements, so the commit first makes a *claim*, an empty table that keeps other appends out.
"""

import itertools
import json
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from shardmill.storage.columns.types import Enum, Scalar, Schema, Tensor, Type
from shardmill.storage.errors import UsageError
from shardmill.storage.records import digest
from shardmill.tasks.formats.databases.sql.clickhouse import Clickhouse, connect
from shardmill.tasks.sinks.export.publications import Publication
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
_NAMES = {"bool": "Bool", "float": "Float32", "double": "Float64", "date32[day]": "Date32"}
_CLAIM = "_shardmill_claim_"
_COMMIT_SECONDS = 24 * 3600  # The job's own time limit ends a commit that hangs.


class ClickhouseDestination(Destination):
    dialect = Clickhouse
    errors = (ClickHouseError,)
    storage = "ENGINE = MergeTree ORDER BY tuple()"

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

    def _in_database(self) -> str:
        return f"database = {self.text(self.namespace[0]) if self.namespace else 'currentDatabase()'}"

    def columns(self, table: str) -> dict[str, str]:
        where = f"{self._in_database()} AND table = {self.text(table)}"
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

    def staged_tables(self, prefix: str) -> list[str]:
        where = f"{self._in_database()} AND startsWith(name, {self.text(prefix)})"
        return list(itertools.chain(*self.values(f"SELECT name FROM system.tables WHERE {where}")))

    def publish(self, load: Load) -> None:
        commit = load.commit
        follows = commit.follows if commit.mode == "append" else self.latest_commit("id")
        if not self.has_commit(commit.id):
            self._commit(load, follows)
        self._drop_claims(commit)

    def _commit(self, load: Load, follows: str) -> None:
        commit, beside = load.commit, self.table + CONSTANTS
        is_append = commit.mode == "append" and self._is_anothers(self.table, commit)
        if is_append:
            self.check_append(commit.columns)
        order = f"ORDER BY tuple({self.listed(self.settings.order_by)}) SETTINGS allow_nullable_key = 1"
        definition = f"({self.definitions(commit.columns)}) ENGINE = {self.settings.engine} {order}"
        rows = self._create_marked(load, f"AS {self.quoted(self.table)}" if is_append else definition)
        for shard in commit.shards:
            self.copy_staged(load, shard, rows)
        constants = self._create_marked(load, f"({self.definitions(CONSTANTS_SCHEMA)}) {self.storage}")
        self.insert(constants, load.constants)

        if commit.mode == "create" and self._is_anothers(self.table, commit):
            raise self.created_meanwhile()
        self._claim(commit, follows, is_append=is_append)
        keeps_constants = not load.replaces_constants and self._is_anothers(beside, commit)
        (self._add if keeps_constants else self._swap)(load, constants, beside)
        (self._add if is_append else self._swap)(load, rows, self.table)

        commits = self.quoted(COMMITS)
        self.create(COMMITS, COMMITS_SCHEMA)
        self.record(commit, follows)
        if is_append:
            self.execute(f"ALTER TABLE {commits} UPDATE record = '' WHERE id = {self.text(follows)}")
        else:
            earlier = f"table_name = {self.text(self.table)} AND {self.text(commit.id)} NOT IN (id, follows)"
            self.execute(f"DELETE FROM {commits} WHERE {earlier}")

    def _claim(self, commit: Publication, follows: str, *, is_append: bool) -> None:
        """Take the right to follow a commit. An append must be first, and any other commit takes it over."""
        claim = _CLAIM + digest(self.table, follows)
        verb = "CREATE TABLE IF NOT EXISTS" if is_append else "CREATE OR REPLACE TABLE"
        self.execute(f"{verb} {self.quoted(claim)} (unused UInt8) ENGINE = Null COMMENT '{commit.id}'")
        if not is_append:
            return
        is_ours = self._comment(claim) == commit.id
        try:
            self.check_follows(commit)  # The claim is free again once another commit has followed.
        except UsageError:
            self._drop_claims(commit)
            raise
        if not is_ours and not self.has_commit(commit.id):
            raise UsageError(
                f"an export with another state has not finished its commit to the table {self.table}: let it "
                "finish or run it again, and then this one. If its state is lost, use --mode overwrite"
            )

    def _drop_claims(self, commit: Publication) -> None:
        where = f"{self._in_database()} AND startsWith(name, '{_CLAIM}') AND comment = '{commit.id}'"
        for (claim,) in self.values(f"SELECT name FROM system.tables WHERE {where}"):
            self.execute(f"DROP TABLE IF EXISTS {self.quoted(claim)}")

    def _is_anothers(self, table: str, commit: Publication) -> bool:
        """Whether a table exists, and this commit did not make it."""
        return self._comment(table) not in (None, commit.id)

    def _comment(self, table: str) -> str | None:
        """Return the id of the commit that made a table, or None if there is no such table."""
        where = f"{self._in_database()} AND name = {self.text(table)}"
        found = self.values(f"SELECT comment FROM system.tables WHERE {where}")
        return found[0][0] if found else None

    def _create_marked(self, load: Load, definition: str) -> str:
        """Make a staged table whose comment is the commit's id, and return its name."""
        name = load.prefix + os.urandom(6).hex()
        self.execute(f"CREATE TABLE {self.quoted(name)} {definition} COMMENT '{load.commit.id}'")
        return name

    def _swap(self, load: Load, gathered: str, target: str) -> None:
        """Put a table in the place of the target. If two processes do so, both tables have the same rows."""
        if self.has_commit(load.commit.id) or (comment := self._comment(target)) == load.commit.id:
            return
        verb, link = ("RENAME TABLE", "TO") if comment is None else ("EXCHANGE TABLES", "AND")
        self.execute(f"{verb} {self.quoted(gathered)} {link} {self.quoted(target)}")

    def _add(self, load: Load, gathered: str, target: str) -> None:
        """Move a table's rows to the target. Only one process can give its table the name `ready`."""
        ready = f"{load.prefix}ready{CONSTANTS * (target != self.table)}"
        if self._comment(ready) is None:
            self.execute(f"RENAME TABLE {self.quoted(gathered)} TO {self.quoted(ready)}")
        if self.has_commit(load.commit.id):  # Then the name was free because the commit has been cleared up.
            return
        where = f"{self._in_database()} AND table = {self.text(ready)} AND active"
        for (partition,) in self.values(f"SELECT DISTINCT partition_id FROM system.parts WHERE {where}"):
            literal = partition.replace("\\", "\\\\").replace("'", "\\'")
            move = f"MOVE PARTITION ID '{literal}' TO TABLE {self.quoted(target)}"
            self.execute(f"ALTER TABLE {self.quoted(ready)} {move}")
