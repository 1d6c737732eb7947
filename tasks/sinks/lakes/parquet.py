"""The base of the tables whose data files are Parquet. Both have few types, and none unsigned."""

from typing import ClassVar, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.storage.columns.types import (
    BYTES,
    NULL,
    TEXT,
    Enum,
    Record,
    Scalar,
    Type,
    arrow_schema,
    is_text,
    is_text_or_bytes,
    scalar,
)
from shardmill.storage.dataset.parquet import parquet_leaves, write_row_group
from shardmill.storage.dataset.parts import ROW_GROUP_BYTES
from shardmill.tasks.sinks.export.shard import ExportShard
from shardmill.tasks.sinks.export.sink import SinkSettings
from shardmill.tasks.sinks.lakes.base import TableSink

_MOST_DIGITS = 38


class ParquetSettings(SinkSettings, frozen=True):
    compression: Literal["snappy", "zstd", "gzip", "none"] = "snappy"
    times: Literal["refuse", "integers"] = "refuse"  # For durations, and other times that the table lacks.


class ParquetTableSink(TableSink):
    extension = ".parquet"
    tensors = "lists"
    settings_type: ClassVar[type[SinkSettings]] = ParquetSettings
    least_integer_bits: ClassVar[int]

    def stored_type(self, kind: Type) -> Type | None:
        if isinstance(kind, Enum) or kind == NULL:
            return TEXT
        if isinstance(kind, Scalar):
            arrow = self.stored_scalar(kind.arrow)
            return None if arrow is None else scalar(arrow)
        return None if kind == Record(()) else super().stored_type(kind)

    def stored_scalar(self, arrow: pa.DataType) -> pa.DataType | None:
        types = pa.types
        if types.is_integer(arrow):
            bits = max(
                self.least_integer_bits, arrow.bit_width * (2 if types.is_unsigned_integer(arrow) else 1)
            )
            return pa.type_for_alias(f"int{bits}") if bits <= 64 else pa.decimal128(20, 0)
        if types.is_float16(arrow):
            return pa.float32()
        if is_text_or_bytes(arrow):
            return arrow if arrow in (pa.string(), pa.binary()) else (TEXT if is_text(arrow) else BYTES).arrow
        if types.is_decimal(arrow):
            fits = 0 <= arrow.scale <= arrow.precision <= _MOST_DIGITS
            return pa.decimal128(arrow.precision, arrow.scale) if fits else None
        if types.is_date64(arrow):
            return pa.timestamp("us")
        if types.is_timestamp(arrow) and arrow.unit != "ns":
            return pa.timestamp("us", arrow.tz and "UTC")
        if types.is_floating(arrow) or types.is_boolean(arrow) or types.is_date32(arrow):
            return arrow
        if types.is_map(arrow):
            key, item = self.stored_scalar(arrow.key_type), self.stored_scalar(arrow.item_type)
            return None if key is None or item is None else pa.map_(key, item)
        is_count = types.is_temporal(arrow) and not types.is_interval(arrow)
        if is_count and self.settings.times == "integers":
            return pa.type_for_alias(f"int{arrow.bit_width}")
        return None

    def remedy(self) -> str:
        return f"{super().remedy()}; --sink-option times=integers stores a time as the count of its unit"

    def write_shard(self, shard: ExportShard) -> None:
        schema = arrow_schema(shard.schema, self.tensors)
        columns = [leaf for field in schema for leaf in parquet_leaves(field.name, field.type)]
        plain = [path for path, _ in columns if ".list.element" not in path]
        # Only the encodings that every engine reads. A dictionary packs small integers, such as pixels.
        packed = [path for path, arrow in columns if path in plain or not pa.types.is_floating(arrow)]
        with (
            shard.staging.path("part.parquet") as path,
            pq.ParquetWriter(
                path,
                schema,
                compression=self.settings.compression,
                use_dictionary=packed,
                write_statistics=plain,
                store_schema=False,
                store_decimal_as_integer=True,
            ) as writer,
        ):
            for batch in shard.batches(ROW_GROUP_BYTES):
                write_row_group(writer, batch)
