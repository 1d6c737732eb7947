"""The base of the Delta and Iceberg sinks, whose data files are Parquet with only SQL's types."""

from typing import ClassVar, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.storage.columns.types import (
    Enum,
    Scalar,
    Type,
    arrow_schema,
)
from shardmill.storage.dataset.parquet import parquet_leaves, write_row_group
from shardmill.storage.dataset.parts import ROW_GROUP_BYTES
from shardmill.tasks.sinks.export.columns import TIMES_REMEDY, sql_type
from shardmill.tasks.sinks.export.shard import ExportShard
from shardmill.tasks.sinks.export.target import SinkSettings
from shardmill.tasks.sinks.lakes.base import TableSink


class ParquetSinkSettings(SinkSettings, frozen=True):
    compression: Literal["snappy", "zstd", "gzip", "none"] = "snappy"
    times: Literal["refuse", "integers"] = "refuse"  # For durations, and other times that the table lacks.


class ParquetTableSink(TableSink):
    extension = ".parquet"
    tensors = "lists"
    settings_type: ClassVar[type[SinkSettings]] = ParquetSinkSettings
    least_integer_bits: ClassVar[int]

    def stored_type(self, kind: Type) -> Type | None:
        if isinstance(kind, Scalar | Enum):
            return sql_type(kind, self.least_integer_bits, counts_times=self.settings.times == "integers")
        return super().stored_type(kind)

    def remedy(self) -> str:
        return f"{super().remedy()}; {TIMES_REMEDY}"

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
