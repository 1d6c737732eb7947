"""What the SQL sink needs from each kind of database."""

import base64
import contextlib
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec
import pyarrow as pa

from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.encode import texts
from shardmill.storage.columns.types import SOURCE_COLUMN, TEXT, Enum, Record, Scalar, Schema, Type
from shardmill.storage.errors import UsageError
from shardmill.storage.stores import Store
from shardmill.tasks.formats.databases.sql.dialect import Database, table_name_parts
from shardmill.tasks.sinks.export.columns import other_columns, sql_type
from shardmill.tasks.sinks.export.publications import Publication, Written
from shardmill.tasks.sinks.export.shard import ExportShard
from shardmill.tasks.sinks.export.target import SinkSettings

COMMITS = "shardmill_commits"  # The table that records each commit, so that none is made twice.
COMMITS_SCHEMA = Record.of(dict.fromkeys(("id", "table_name", "follows", "record"), TEXT))
CONSTANTS = "__constants"  # Ends the name of the table beside the exported one.
CONSTANTS_SCHEMA = Record.of(dict.fromkeys(("source", "name", "type", "value"), TEXT))


class SqlSinkSettings(SinkSettings, frozen=True):
    table: str = "data"
    times: Literal["refuse", "integers"] = "refuse"  # For durations, and other times that the server lacks.
    engine: str = "MergeTree"  # These two are for a new table of ClickHouse.
    order_by: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.table or "\0" in self.table:
            raise ValueError("table must be a name")
        if re.search(rf'(^|[."])({COMMITS}"?$|_shardmill_)|{CONSTANTS}"?$', self.table, re.IGNORECASE):
            raise ValueError("table has a name that exports use for their own tables: choose another")
        if not re.fullmatch(r"[A-Za-z]*MergeTree(\([\w, ]*\))?", self.engine):
            raise ValueError("engine must be of the MergeTree family, with only columns as its arguments")


class Load(NamedTuple):
    """A commit, with what the database needs to find its rows."""

    commit: Publication
    prefix: str  # Begins the name of each table that is staged for it.
    constants: Iterator[pa.RecordBatch]

    @property
    def replaces_constants(self) -> bool:
        """Whether the stored constants go, as they do too in an append to an export that was emptied."""
        commit = self.commit
        return commit.mode != "append" or (bool(commit.follows) and commit.contents.shards == commit.shards)


class Destination(contextlib.AbstractContextManager["Destination"]):
    """A connection for writing one table, and the SQL that its server speaks."""

    dialect: ClassVar[type[Database]]
    errors: ClassVar[tuple[type[Exception], ...]]  # Those of its client.
    storage: ClassVar[str] = ""  # SQL that ends the definition of a plain table.

    connection: Any

    def __init__(self, address: str, settings: SqlSinkSettings, store: Store) -> None:
        """`store` holds any files that are staged."""
        self.address, self.settings, self.store = address, settings, store
        *self.namespace, self.table = self.table_name_parts(settings.table)
        self.connection = self.connect()

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    table_name_parts = staticmethod(table_name_parts)

    @property
    def recorded_name(self) -> str:
        """The table's name in the table of commits, which is the same however the user spells it."""
        return self.table

    def quoted(self, table: str) -> str:
        """Spell the name of a table that is beside the exported one."""
        return ".".join(map(self.dialect.quote, [*self.namespace, table]))

    def text(self, value: str) -> str:
        return self.dialect.quote_text(value)

    def listed(self, names: Iterable[str]) -> str:
        return ", ".join(map(self.dialect.quote, names))

    def definitions(self, schema: Schema) -> str:
        return ", ".join(f"{self.dialect.quote(name)} {self.declared(kind)}" for name, kind in schema.fields)

    @classmethod
    def stored_scalar(cls, kind: Scalar | Enum, settings: SqlSinkSettings) -> Type | None:
        if isinstance(kind, Scalar) and pa.types.is_map(kind.arrow):
            return None
        return sql_type(kind, 16, counts_times=settings.times == "integers")

    @classmethod
    def is_native(cls, kind: Type) -> bool:
        """Whether the database has a type for this one. Any other is stored as JSON."""
        return isinstance(kind, Scalar)

    @abstractmethod
    def declared(self, kind: Type) -> str:
        """Spell a column's type, as `columns` would give it back."""

    @abstractmethod
    def connect(self) -> Any: ...

    @abstractmethod
    def execute(self, sql: str) -> None: ...

    @abstractmethod
    def values(self, sql: str) -> Sequence[Sequence[Any]]:
        """Return all the rows of a small result."""

    @abstractmethod
    def columns(self, table: str) -> dict[str, str]:
        """Return the type of each column of a table, and none if there is no such table."""

    @abstractmethod
    def insert(self, table: str, batches: Iterable[pa.RecordBatch]) -> None: ...

    def create(self, table: str, schema: Schema) -> None:
        """Make a table with these columns, unless it exists."""
        self.execute(
            f"CREATE TABLE IF NOT EXISTS {self.quoted(table)} ({self.definitions(schema)}) {self.storage}"
        )

    def stage(self, table: str, shard: ExportShard, batches: Iterator[pa.RecordBatch]) -> None:
        """Store a shard's rows out of sight, by default in a new table of this name."""
        self.create(table, shard.schema)
        self.insert(table, batches)

    def is_staged(self, table: str, rows: int) -> bool:
        counted = f"SELECT count(*) FROM {self.quoted(table)}"
        return bool(self.columns(table)) and int(self.values(counted)[0][0]) == rows

    def copy_staged(self, load: Load, shard: Written, table: str) -> None:
        """Insert a staged shard's rows into a table."""
        names, staged = self.listed(load.commit.columns.names), self.quoted(load.prefix + shard.name)
        self.execute(f"INSERT INTO {self.quoted(table)} ({names}) SELECT {names} FROM {staged}")

    @abstractmethod
    def staged_tables(self, prefix: str) -> list[str]: ...

    @abstractmethod
    def publish(self, load: Load) -> None:
        """Bring the staged rows into the table and record the commit, unless that has been done."""

    def check_columns(self, schema: Schema) -> None:
        """Raise `UsageError` for names or options that the database would not keep."""
        if self.settings.order_by or self.settings.engine != SqlSinkSettings().engine:
            raise UsageError("the sink options engine and order_by are for ClickHouse: leave them out")

    def check_create(self) -> None:
        """Raise `UsageError` if the constants would replace a table that no export wrote."""
        if self.columns(beside := self.table + CONSTANTS) and not self.latest_commit("id"):
            raise UsageError(f"the table {beside} exists: choose another table, or use --mode overwrite")

    def check_append(self, schema: Schema) -> None:
        """Raise `UsageError` unless the table has these columns. It may have others too."""
        held = {name: kind for name, kind in self.columns(self.table).items() if name in schema.names}
        if problem := other_columns(held, {name: self.declared(kind) for name, kind in schema.fields}):
            raise UsageError(f"the table {self.table} cannot take these rows, as {problem}: choose another")

    def has_commit(self, commit_id: str) -> bool:
        found = f"SELECT 1 FROM {self.quoted(COMMITS)} WHERE id = {self.text(commit_id)}"
        return bool(self.columns(COMMITS) and self.values(found))

    def latest_commit(self, column: str) -> str:
        """Return one column of the table's commit that no other follows, or "" if it has none."""
        own = f"FROM {self.quoted(COMMITS)} WHERE table_name = {self.text(self.recorded_name)}"
        latest = f"SELECT {column} {own} AND id NOT IN (SELECT follows {own}) ORDER BY id LIMIT 1"
        found = self.values(latest) if self.columns(COMMITS) else ()
        return found[0][0] if found else ""

    def recorded(self) -> Publication | None:
        record = self.latest_commit("record")
        return msgspec.msgpack.decode(base64.b64decode(record), type=Publication) if record else None

    def record(self, commit: Publication, follows: str) -> None:
        """Add a commit to the table of commits, with the list of all the inputs that are now exported."""
        record = base64.b64encode(msgspec.msgpack.encode(commit)).decode()
        row = zip(COMMITS_SCHEMA.names, (commit.id, self.recorded_name, follows, record), strict=True)
        self.insert(COMMITS, [batch_of({name: texts([cell]) for name, cell in row})])

    def check_follows(self, commit: Publication) -> None:
        """Refuse an append that was planned before the latest commit, which may have the same rows."""
        if self.latest_commit("id") != commit.follows and not self.has_commit(commit.id):
            raise UsageError(
                f"the table {self.table} is unchanged, as an export with another state has committed there "
                "meanwhile: run this one again"
            )

    def has_rows(self, condition: str = "1 = 1") -> bool:
        return bool(self.values(f"SELECT 1 FROM {self.quoted(self.table)} WHERE {condition} LIMIT 1"))

    def has_sources(self) -> bool:
        """Whether any row of the table has a `_source`."""
        is_set = f"{self.dialect.quote(SOURCE_COLUMN)} IS NOT NULL"
        return SOURCE_COLUMN in self.columns(self.table) and self.has_rows(is_set)

    def created_meanwhile(self) -> UsageError:
        return UsageError(f"another program has created the table {self.table} meanwhile: choose another")


class TransactionalDestination(Destination):
    """A database in which the whole commit is one transaction."""

    @abstractmethod
    def begin(self) -> None:
        """Start a transaction, once no other export has one."""

    def publish(self, load: Load) -> None:
        commit, name = load.commit, self.text(self.recorded_name)
        table, commits = self.quoted(self.table), self.quoted(COMMITS)
        self.begin()
        if self.has_commit(commit.id):
            return
        self.create(COMMITS, COMMITS_SCHEMA)
        held = self.columns(self.table)
        if held and commit.mode == "create":
            raise self.created_meanwhile()
        if held and commit.mode == "append":
            self.check_follows(commit)
            self.check_append(commit.columns)
        else:
            self.execute(f"DELETE FROM {commits} WHERE table_name = {name}")
            if list(held.items()) == [
                (column, self.declared(kind)) for column, kind in commit.columns.fields
            ]:
                self.execute(f"DELETE FROM {table}")  # So that its indexes, grants and views stay.
            else:
                self.execute(f"DROP TABLE IF EXISTS {table}")
                self.create(self.table, commit.columns)
        if load.replaces_constants:
            self.execute(f"DROP TABLE IF EXISTS {self.quoted(self.table + CONSTANTS)}")
        for shard in commit.shards:
            self.copy_staged(load, shard, self.table)
        for batch in load.constants:
            self.create(self.table + CONSTANTS, CONSTANTS_SCHEMA)
            self.insert(self.table + CONSTANTS, [batch])
        self.execute(f"UPDATE {commits} SET record = '' WHERE table_name = {name} AND record != ''")
        self.record(commit, commit.follows)
        self.execute("COMMIT")
