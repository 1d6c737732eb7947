"""What each SQL dialect provides, and how a URL chooses one."""

import contextlib
import csv
import pkgutil
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import msgspec
import pyarrow as pa

from shardmill.storage.columns.types import Schema
from shardmill.storage.errors import UsageError
from shardmill.tasks.readers.base import BATCH_BYTES
from shardmill.tasks.readers.settings import Settings

T = TypeVar("T")

_DIALECTS = {
    "sqlite": "sqlite:Sqlite",
    "postgres": "postgresql:Postgresql",
    "postgresql": "postgresql:Postgresql",
    "mysql": "mysql:Mysql",
    "clickhouse": "clickhouse:Clickhouse",
    "bigquery": "bigquery:Bigquery",
    "snowflake": "snowflake:Snowflake",
    "databricks": "databricks:Databricks",
}
_MOST_FETCHED_ROWS = 4096


class SqlSettings(Settings, frozen=True):
    table: str = ""
    query: str = ""
    split_by: str = ""
    keys_only_grow: bool = False  # The user vouches that no row comes late, so `append` need not check.

    def __post_init__(self) -> None:
        if self.table and self.query:
            raise ValueError("give table or query, not both")


class SqlColumn(msgspec.Struct, frozen=True, array_like=True):
    """A column of a table or of a query's result."""

    name: str
    kind: str = ""  # The dialect's own note of how to read it.


class Relation(msgspec.Struct, frozen=True, array_like=True):
    """A table or the result of a query."""

    columns: tuple[SqlColumn, ...]
    order: tuple[str, ...] = ()  # SQL that puts a table's rows in the same order each time.
    file: str = ""  # Set for a table that can be cut by pages: the file that holds them.


class Database(contextlib.AbstractContextManager["Database"]):
    """A connection for reading, and the SQL that its server speaks.

    A dialect is a subclass, with a line in `_DIALECTS` and its URL scheme in `FORMATS`.
    """

    quote_mark: ClassVar[str] = '"'
    survives_fork: ClassVar[bool] = True  # Whether the client works in a fork of a process that has used it.
    has_transactions: ClassVar[bool] = True  # Whether all statements of one connection see the same rows.
    reads_ranges: ClassVar[bool] = True  # Whether to share out the rows by `split_by`.

    connection: Any

    def __init__(self, address: str, settings: SqlSettings) -> None:
        self.settings = settings
        self.query = settings.query.rstrip("; \t\r\n")
        # The line break ends any comment at the end of the query.
        self.source = f"({self.query}\n) AS q" if self.query else f"{self.quote_table(settings.table)} AS q"
        self.open(address)

    @abstractmethod
    def open(self, address: str) -> None:
        """Set `connection`."""

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    @classmethod
    def quote(cls, name: str) -> str:
        """Spell the name of a column, or one part of a table's."""
        return f"{cls.quote_mark}{name.replace(cls.quote_mark, cls.quote_mark * 2)}{cls.quote_mark}"

    @staticmethod
    def quote_text(text: str) -> str:
        """Spell text as a literal."""
        return "'" + text.replace("'", "''") + "'"

    @classmethod
    def quote_table(cls, name: str) -> str:
        return ".".join(map(cls.quote, table_name_parts(name)))

    def listed(self, columns: Sequence[SqlColumn]) -> str:
        return ", ".join(self.quote(column.name) for column in columns)

    @abstractmethod
    def values(self, sql: str) -> Sequence[Sequence[Any]]:
        """Return all the rows of a small result."""

    @abstractmethod
    def describe(self) -> Relation:
        """Find the columns of the table or query, and how to order its rows."""

    @abstractmethod
    def read(self, columns: Sequence[SqlColumn], clauses: str, schema: Schema) -> Iterator[pa.RecordBatch]:
        """Yield the columns, exactly. `clauses` follow FROM, and `schema` is the job's so far."""

    @abstractmethod
    def row_hash(self, relation: Relation) -> str:
        """SQL for an integer of at most 32 bits that changes when a row does."""

    def key_hash(self, key: SqlColumn) -> str:
        """SQL for an integer of at most 32 bits that depends on a row's key alone."""
        return self.row_hash(Relation((key,)))

    @abstractmethod
    def key_text(self, key: SqlColumn) -> str:
        """SQL that spells a key's value as text, for `literal`."""

    @abstractmethod
    def literal(self, key: SqlColumn, text: str) -> str:
        """SQL for the value that `key_text` spelled."""

    def tie_breakers(self, relation: Relation) -> Sequence[str]:
        """SQL that orders rows whose keys are equal."""
        return relation.order or [self.row_hash(relation)]

    def page_sums(self, relation: Relation) -> tuple[SqlColumn, Sequence[Sequence[Any]]] | None:
        """Cut a table with no `split_by`, if all workers can read one snapshot.

        Return the key to cut by, and for each range its last key, its count and its sum of `row_hash`.
        """
        return None

    def share_snapshot(self, version: str) -> None:
        """Let other connections join this one's snapshot, if the server can."""

    def join_snapshot(self, version: str) -> None:
        """Read in a shared snapshot from now on, if it is still there."""

    def is_in_snapshot(self, relation: Relation) -> bool:
        """Whether what this connection has read is sure to be of the version that it joined."""
        return False

    def column_names(self, names: Sequence[str]) -> Sequence[str]:
        """Return the names of a result's columns, which must differ."""
        if not names:
            raise UsageError("the table or query has no columns: check its name")
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise UsageError(f"the query has several columns named {repeated[0]!r}: rename them with AS")
        return names


class ArrowDatabase(Database):
    """A database whose client gives results as Arrow."""

    @abstractmethod
    def batches(self, sql: str) -> Iterator[pa.RecordBatch]:
        """Yield a statement's result, as one empty batch if it has no rows."""

    def values(self, sql: str) -> Sequence[Sequence[Any]]:
        return rows_of(self.batches(sql))


def rows_of(batches: Iterable[pa.RecordBatch]) -> Sequence[Sequence[Any]]:
    """Return the rows of a small result as tuples."""
    columns = ([column.to_pylist() for column in batch.columns] for batch in batches)
    return [row for cells in columns for row in zip(*cells, strict=True)]


def database_class(address: str) -> type[Database]:
    """Return the dialect that a URL's scheme names."""
    return pkgutil.resolve_name(f"{__package__}.{_DIALECTS[address.partition(':')[0]]}")


def decimal_type(digits: int, scale: int) -> pa.DataType:
    """Return the narrower of Arrow's two decimal types that has room for so many digits."""
    return (pa.decimal128 if digits <= 38 else pa.decimal256)(digits, scale)


def table_name_parts(table: str) -> list[str]:
    """Cut `schema.table` at its dots. A part in double quotes may hold dots."""
    return next(csv.reader([table], delimiter="."))


def fetch_batches(
    fetch: Callable[[int], Sequence[T]], convert: Callable[[Sequence[T]], pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Yield batches of about `BATCH_BYTES`. `fetch` returns up to so many rows, and none at the end."""
    count = 1
    while rows := fetch(count):
        batch = convert(rows)
        fitting = len(batch) * BATCH_BYTES // (batch.nbytes + 8 * len(batch) * batch.num_columns)
        count = max(1, min(fitting, 8 * count, _MOST_FETCHED_ROWS))
        yield batch
