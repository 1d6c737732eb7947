"""ClickHouse, over HTTP through clickhouse-connect."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from shardmill.storage.columns.batches import empty_batch, in_slices
from shardmill.storage.columns.foreign import adopt
from shardmill.storage.columns.types import Schema
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.databases.sql.dialect import ArrowDatabase, Relation, SqlColumn, table_name_parts
from shardmill.tasks.formats.databases.urls import login_of
from shardmill.tasks.readers.base import BATCH_BYTES

with needs("reading ClickHouse", "clickhouse"):
    import clickhouse_connect

_SETTINGS = {
    "readonly": 2,  # Forbids writing, and allows the other settings.
    "final": 1,  # Or a ReplacingMergeTree gives replaced rows too.
    "output_format_arrow_string_as_string": 0,  # A String may hold any bytes.
    "output_format_arrow_compression_method": "lz4_frame",
}
# Arrow output gives these types as bare numbers or bytes, wherever they are nested.
_RETYPINGS = {
    r"Enum(8|16)\(('([^'\\]|\\.)*'|[^')])*\)": "String",
    r"\b(UUID|IPv[46]|U?Int(128|256))(?=[,)]|$)": "String",
    r"\bDate(?=[,)]|$)": "Date32",
    r"\bDateTime(?=[,)]|$)": "DateTime64(0, 'UTC')",
    r"\bDateTime\(": "DateTime64(0, ",
}
_SPELLED_OUT = re.compile(r"(JSON|Object|Dynamic|Variant)\b")
_HASHED_AS_TEXT = re.compile(r"\b(Nullable|Map|JSON|Object|Dynamic|Variant)\b")


def connect(address: str, **keywords: Any) -> Any:
    """Connect by a URL, whose port is that of the HTTP interface."""
    login = login_of(address, ("secure", "ca_cert", "client_cert", "client_cert_key", "access_token"))
    return clickhouse_connect.get_client(
        host=login.host,
        port=login.port or 0,
        username=login.user,
        password=login.password or "",
        database=login.path or None,
        autogenerate_session_id=False,
        **login.parameters | keywords,
    )


class Clickhouse(ArrowDatabase):
    has_transactions = False

    def open(self, address: str) -> None:
        self.connection = connect(address, settings=_SETTINGS)

    @classmethod
    def quote(cls, name: str) -> str:
        return super().quote(name.replace("\\", "\\\\"))

    @staticmethod
    def quote_text(text: str) -> str:
        return f"unhex('{text.encode().hex()}')"

    def batches(self, sql: str, **settings: int) -> Iterator[pa.RecordBatch]:
        stream = self.connection.raw_stream(sql, settings=settings, fmt="ArrowStream")
        with contextlib.closing(stream), pa.ipc.open_stream(stream) as reader:
            for batch in itertools.chain([empty_batch(reader.schema)], reader):
                yield pa.RecordBatch.from_arrays(list(map(_with_text, batch.columns)), batch.schema.names)

    def describe(self) -> Relation:
        columns = tuple(SqlColumn(*row[:2]) for row in self.values(f"DESCRIBE (SELECT * FROM {self.source})"))
        if not self.settings.table:
            return Relation(columns)
        *database, table = map(self.quote_text, table_name_parts(self.settings.table))
        keys = self.values(
            f"SELECT sorting_key FROM system.tables WHERE name = {table} AND sorting_key != '' "
            f"AND database = {database[0] if database else 'currentDatabase()'}"
        )
        # A sorting key need not be unique, and a merge may reorder the rows that share one.
        return Relation(columns, (keys[0][0], self.row_hash(Relation(columns))) if keys else ())

    def _selection(self, column: SqlColumn) -> str:
        name, kind = self.quote(column.name), column.kind
        if _SPELLED_OUT.match(kind):
            return f"toJSONString({name})"
        for pattern, replacement in _RETYPINGS.items():
            kind = re.sub(pattern, replacement, kind)
        kind = re.sub(r"^LowCardinality\((.*)\)$", r"\1", kind)
        return name if kind == column.kind else f"CAST({name} AS {kind})"

    def read(self, columns: Sequence[SqlColumn], clauses: str, schema: Schema) -> Iterator[pa.RecordBatch]:
        sql = f"SELECT {', '.join(map(self._selection, columns))} FROM {self.source} {clauses}"
        # Several threads would shuffle rows that have no order.
        for batch in self.batches(sql, **{} if "ORDER BY" in clauses else {"max_threads": 1}):
            yield from in_slices(adopt(batch.rename_columns([one.name for one in columns])), BATCH_BYTES)

    def row_hash(self, relation: Relation) -> str:
        # The hash of anything with a null in it would be null.
        cells = (
            ("toString(tuple({}))" if _HASHED_AS_TEXT.search(one.kind) else "{}").format(self.quote(one.name))
            for one in relation.columns
        )
        return f"toUInt32(cityHash64({', '.join(cells)}))"

    def key_text(self, key: SqlColumn) -> str:
        zone = ", 'UTC'" * ("DateTime" in key.kind)  # A local hour may come twice.
        return f"hex(toString({self.quote(key.name)}{zone}))"

    def literal(self, key: SqlColumn, text: str) -> str:
        value = f"unhex('{bytes.fromhex(text).hex()}')"
        if time := re.search(r"DateTime(?:64\((\d))?", key.kind):
            return f"toDateTime64({value}, {time[1] or 0}, 'UTC')"
        return f"CAST({value} AS {key.kind})"


def _with_text(column: pa.Array) -> pa.Array:
    """Give a column's strings as text, unless one of them is not UTF-8."""
    with contextlib.suppress(pa.ArrowInvalid):
        if (text := _text_type(column.type)) != column.type:
            return column.cast(text)
    return column


def _text_type(arrow: pa.DataType) -> pa.DataType:
    if pa.types.is_map(arrow):
        return pa.map_(_text_type(arrow.key_type), _text_type(arrow.item_type))
    if pa.types.is_list(arrow):
        return pa.list_(_text_type(arrow.value_type))
    if pa.types.is_struct(arrow):
        return pa.struct([(field.name, _text_type(field.type)) for field in arrow])
    return pa.string() if pa.types.is_binary(arrow) else arrow
