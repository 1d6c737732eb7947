"""MySQL, through PyMySQL. Values arrive as the server spells them, and Arrow parses whole columns."""

import decimal
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.encode import with_nulls
from shardmill.storage.columns.types import Schema
from shardmill.storage.values import from_values
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.databases.sql.dialect import (
    Database,
    Relation,
    SqlColumn,
    decimal_type,
    fetch_batches,
)
from shardmill.tasks.formats.databases.urls import login_of

with needs("reading MySQL", "mysql"):
    import pymysql
    from pymysql.constants import FIELD_TYPE, FLAG

_BINARY_CHARSET = 63
# A cell's first byte is its length, or else it marks a null or says how many more bytes hold the length.
_NULL_MARK = 251
_LENGTH_BYTES = np.array([0] * 252 + [2, 3, 8])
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


def connect(address: str) -> Any:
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
        conv=pymysql.converters.encoders,  # With no decoders, values stay bytes.
        use_unicode=False,
        **login.parameters,
    )


class Mysql(Database):
    quote_mark = "`"

    def open(self, address: str) -> None:
        self.connection = connect(address)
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
        return Relation(
            tuple(map(SqlColumn, kinds, kinds.values())), tuple(self.quote(key[4]) for key in keys)
        )

    def _selection(self, column: SqlColumn) -> str:
        return _SELECTIONS.get(column.kind, "{}").format(self.quote(column.name))

    def read(self, columns: Sequence[SqlColumn], clauses: str, schema: Schema) -> Iterator[pa.RecordBatch]:
        def convert(rows: Sequence[bytes]) -> pa.RecordBatch:
            return batch_of(
                {one.name: _parse(one, cells) for one, cells in zip(columns, _cut(rows), strict=False)}
            )

        yield batch_of({one.name: _parse(one, pa.nulls(0, pa.large_binary())) for one in columns})
        cursor = self.connection.cursor(pymysql.cursors.SSCursor)
        cursor.execute(f"SELECT {', '.join(map(self._selection, columns))} FROM {self.source} {clauses}")
        packets = iter(self.connection._read_packet, None)
        rows = (
            one.get_all_data() for one in itertools.takewhile(lambda one: not one.is_eof_packet(), packets)
        )
        try:
            yield from fetch_batches(lambda count: list(itertools.islice(rows, count)), convert)
        finally:  # Or the cursor, as it closes, would wait for more rows.
            cursor._result.unbuffered_active = False

    def row_hash(self, relation: Relation) -> str:
        cells = (f"IFNULL(crc32({self._selection(column)}), -1)" for column in relation.columns)
        return f"crc32(concat_ws(',', {', '.join(cells)}))"

    def key_text(self, key: SqlColumn) -> str:
        return f"hex({self.quote(key.name)})" if key.kind == "large_binary" else self._selection(key)

    def literal(self, key: SqlColumn, text: str) -> str:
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


def _cut(rows: Sequence[bytes]) -> Iterator[pa.Array]:
    """Cut rows, as the server sends them, into one column of bytes after another.

    A cell is its length and then its bytes. PyMySQL would take several calls for each.
    """
    data = np.frombuffer(b"".join([*rows, bytes(8)]), np.uint8)
    following = np.ndarray(len(data) - 8, "<i8", data, 1, (1,))  # The eight bytes after each, as a number.
    stops = arrays.offsets_of(np.fromiter(map(len, rows), np.int64))[:-1]
    while True:
        marks = data[stops]
        widths = _LENGTH_BYTES[marks]
        starts = stops + 1 + widths
        stops = starts + np.where(marks < _NULL_MARK, marks, following[stops] & ~(-1 << 8 * widths))
        # Every other element of this array is a cell, and the rest are the gaps between them.
        buffers = [None, pa.py_buffer(np.stack([starts, stops], axis=1)), pa.py_buffer(data)]
        spaced = pa.Array.from_buffers(pa.large_binary(), 2 * len(rows) - 1, buffers)
        yield spaced.take(with_nulls(np.arange(0, len(spaced), 2), pa.int64(), marks == _NULL_MARK))


def _parse(column: SqlColumn, cells: pa.Array) -> pa.Array:
    if column.kind == "duration[us]":
        counts = [cell and _microseconds(cell) for cell in cells.to_pylist()]
        return from_values(counts, column.name).cast(pa.int64()).cast(pa.duration("us"))
    if column.kind == "large_binary":
        return cells
    text = cells.cast(pa.large_string())
    match column.kind.split():
        case ["decimal", digits, scale]:
            return text.cast(decimal_type(int(digits), int(scale)))
        case ["utc"]:
            return text.cast(pa.timestamp("us")).cast(pa.timestamp("us", "UTC"))
    return text.cast(pa.type_for_alias("uint64" if column.kind == "bit" else column.kind))


def _microseconds(time: bytes) -> int:
    """Parse a TIME, which is a span such as `-838:59:59.5`."""
    hours, minutes, seconds = map(decimal.Decimal, time.lstrip(b"-").decode().split(":"))
    return int((hours * 3600 + minutes * 60 + seconds) * (-(10**6) if time.startswith(b"-") else 10**6))
