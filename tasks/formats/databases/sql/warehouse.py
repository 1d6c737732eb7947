"""What the cloud warehouses share: results that come as Arrow, and much of their SQL."""

import decimal
from collections.abc import Iterator, Sequence

import pyarrow as pa

from shardmill.storage.columns.batches import in_slices
from shardmill.storage.columns.foreign import adopt
from shardmill.storage.columns.types import Schema, is_number
from shardmill.tasks.formats.databases.sql.dialect import ArrowDatabase, Relation, SqlColumn
from shardmill.tasks.readers.base import BATCH_BYTES

_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r"})


class Warehouse(ArrowDatabase):
    survives_fork = False  # Their clients download in threads of their own.
    has_transactions = False

    @staticmethod
    def quote_text(text: str) -> str:
        return f"'{text.translate(_ESCAPES)}'"

    def describe(self) -> Relation:
        empty = next(self.batches(f"SELECT * FROM {self.source} LIMIT 0"))
        kinds = ("number" * (is_number(arrow) or pa.types.is_decimal(arrow)) for arrow in empty.schema.types)
        return Relation(tuple(map(SqlColumn, self.column_names(empty.schema.names), kinds)))

    def read(self, columns: Sequence[SqlColumn], clauses: str, schema: Schema) -> Iterator[pa.RecordBatch]:
        sql = f"SELECT {self.listed(columns)} FROM {self.source} {clauses}"
        # They may ignore the ORDER BY of a subquery.
        for batch in self.batches(self.query if self.query and not clauses else sql):
            yield from in_slices(adopt(batch.select([column.name for column in columns])), BATCH_BYTES)

    def key_text(self, key: SqlColumn) -> str:
        return f"CAST({self.quote(key.name)} AS STRING)"

    def literal(self, key: SqlColumn, text: str) -> str:
        return str(decimal.Decimal(text)) if key.kind == "number" else self.quote_text(text)
