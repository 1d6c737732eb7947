"""MySQL, through PyMySQL. Values arrive as the server spells them, and Arrow parses whole columns."""

import decimal
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.types import Schema
from shardmill.storage.values import from_values
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.databases.sql.dialect import Column, Database, Relation, fetch_batches
from shardmill.tasks.formats.databases.urls import login_of

with needs("reading MySQL", "mysql"):
    import pymysql
    from pymysql.constants import FIELD_TYPE, FLAG

_BINARY_CHARSET = 63
_INTEGER_BITS = {
    FIELD_TYPE.TINY: 8,
    FIELD_TYPE.SHORT: 16,
    FIELD_TYPE.YEAR: 16,
    FIELD_TYPE.INT24: 32,
    FIELD_TYPE.LONG: 32,
    FIELD_TYPE.LONGLONG: 64,
}
_KINDS = {
    FIELD_TYPE.FLOAT: "float",
    FIELD_TYPE.DOUBLE: "double",
    FIELD_TYPE.BIT: "bit",
    FIELD_TYPE.DATE: "date32",
    FIELD_TYPE.DATETIME: "timestamp[us]",
    FIELD_TYPE.TIMESTAMP: "utc",
    FIELD_TYPE.TIME: "duration[us]",
    FIELD_TYPE.JSON: "large_string",
    FIELD_TYPE.NULL: "large_string",
}
_DATES = ("date32", "timestamp[us]", "utc")
_NUMBERS = ("int", "uint", "float", "double", "decimal", "bit")
# The server spells a FLOAT with six digits, so 16777215 would arrive as 16777200.
_SELECTIONS = {"float": "({} + 0e0)", "bit": "({} + 0)"}


def connect(address: str, **keywords: Any) -> Any:
    """Connect by a URL. What it leaves out comes from the `[client]` section of `~/.my.cnf`."""
    login = login_of(address, ("unix_socket", "ssl_ca", "ssl_cert", "ssl_key", "ssl_key_password"))
    is_verified = "ssl_ca" in login.parameters or None
    return pymysql.connect(
        host=login.host,
        port=login.port or 0,
        user=login.user,
        password=login.password or "",
        database=login.path or None,
        charset="utf8mb4",
        read_default_file="~/.my.cnf",
        ssl_verify_cert=is_verified,
        ssl_verify_identity=is_verified,
        **login.parameters | keywords,
    )


class Mysql(Database):
    quote_mark = "`"

    def open(self, address: str) -> None:
        self.connection = connect(address, conv=pymysql.converters.encoders, use_unicode=False)
        # A batch function may keep the server waiting for long.
        self.values("SET time_zone = '+00:00', net_write_timeout = 3600")
        self.values("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        self.values("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY")

    def values(self, sql: str) -> Sequence[Sequence[Any]]:
        cursor = self.connection.cursor()
        cursor.execute(sql)
        return [[None if cell is None else cell.decode() for cell in row] for row in cursor]

    def describe(self) -> Relation:
        cursor = self.connection.cursor()
        cursor.execute(f"SELECT * FROM {self.source} LIMIT 0")
        # `description` does not tell signed from unsigned, or text from bytes.
        kinds = {field.name: _kind(field) for field in cursor._result.fields}
        if dates := [name for name, kind in kinds.items() if kind in _DATES]:
            checks = (f"max(month({name}) = 0 OR dayofmonth({name}) = 0)" for name in map(self.quote, dates))
            (has_zeros,) = self.values(f"SELECT {', '.join(checks)} FROM {self.source}")
            kinds |= {
                name: "large_string" for name, flag in zip(dates, has_zeros, strict=True) if flag == "1"
            }
        table = self.settings.table and self.quote_table(self.settings.table)
        keys = self.values(f"SHOW KEYS FROM {table} WHERE Key_name = 'PRIMARY'") if table else []
        return Relation(tuple(map(Column, kinds, kinds.values())), tuple(self.quote(key[4]) for key in keys))

    def _selection(self, column: Column) -> str:
        return _SELECTIONS.get(column.kind, "{}").format(self.quote(column.name))

    def read(self, columns: Sequence[Column], clauses: str, schema: Schema) -> Iterator[pa.RecordBatch]:
        def convert(cells: Iterator[Sequence[Any]]) -> pa.RecordBatch:
            return batch_of(
                {one.name: _parse(one, values) for one, values in zip(columns, cells, strict=True)}
            )

        yield convert(() for _ in columns)
        cursor = self.connection.cursor(pymysql.cursors.SSCursor)
        cursor.execute(f"SELECT {', '.join(map(self._selection, columns))} FROM {self.source} {clauses}")
        try:
            yield from fetch_batches(cursor, convert)
        finally:  # If the caller stops early, the cursor would fetch all the rest just to close.
            cursor._result.unbuffered_active = False

    def row_hash(self, relation: Relation) -> str:
        cells = (f"IFNULL(crc32({self._selection(column)}), -1)" for column in relation.columns)
        return f"crc32(concat_ws(',', {', '.join(cells)}))"

    def key_text(self, key: Column) -> str:
        return f"hex({self.quote(key.name)})" if key.kind == "large_binary" else self._selection(key)

    def literal(self, key: Column, text: str) -> str:
        if key.kind.startswith(_NUMBERS):  # In quotes, it would be compared as a float.
            return str(decimal.Decimal(text))
        return (
            f"x'{bytes.fromhex(text).hex()}'" if key.kind == "large_binary" else self.connection.escape(text)
        )


def _kind(field: Any) -> str:
    if bits := _INTEGER_BITS.get(field.type_code):
        return f"{'u' * bool(field.flags & FLAG.UNSIGNED)}int{bits}"
    if field.type_code == FIELD_TYPE.NEWDECIMAL:
        digits = field.length - bool(field.scale) - (not field.flags & FLAG.UNSIGNED)  # Less point and sign.
        return f"decimal {min(digits, 76)} {field.scale}"
    return _KINDS.get(
        field.type_code, "large_binary" if field.charsetnr == _BINARY_CHARSET else "large_string"
    )


def _parse(column: Column, values: Sequence[bytes | None]) -> pa.Array:
    if column.kind == "duration[us]":
        counts = [value and _microseconds(value) for value in values]
        return from_values(counts, column.name).cast(pa.int64()).cast(pa.duration("us"))
    cells = from_values(values, column.name).cast(pa.large_binary())
    if column.kind == "large_binary":
        return cells
    text = cells.cast(pa.large_string())
    match column.kind.split():
        case ["decimal", digits, scale]:
            return text.cast((pa.decimal128 if int(digits) <= 38 else pa.decimal256)(int(digits), int(scale)))
        case ["utc"]:
            return text.cast(pa.timestamp("us")).cast(pa.timestamp("us", "UTC"))
    return text.cast(pa.type_for_alias("uint64" if column.kind == "bit" else column.kind))


def _microseconds(time: bytes) -> int:
    """Parse a TIME, which is a span such as `-838:59:59.5`."""
    hours, minutes, seconds = map(decimal.Decimal, time.lstrip(b"-").decode().split(":"))
    return int((hours * 3600 + minutes * 60 + seconds) * (-(10**6) if time.startswith(b"-") else 10**6))
