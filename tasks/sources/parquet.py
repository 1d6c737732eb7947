"""Parquet files, shared out by row group."""

import contextlib
import re
from collections.abc import Iterator
from urllib.parse import unquote

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.storage import arrays
from shardmill.storage.conform import schema_of
from shardmill.storage.encode import texts
from shardmill.storage.errors import InputError
from shardmill.storage.files import InputFile
from shardmill.storage.foreign import adopt, empty_batch, has_dictionary
from shardmill.tasks.sources.base import BATCH_BYTES, Constant, Reading
from shardmill.tasks.sources.columnar import Blocks, ColumnarSource, RowBlock, totals
from shardmill.tasks.sources.settings import Settings
from shardmill.tasks.sources.stream import Outline

_MOST_ROWS = 1 << 16  # In a batch. Long values that repeat take far more room than the metadata says.
_PARTITION = re.compile(r"([^/=]+)=([^/]*)/")
_NANOSECOND_RANGE = 2**63 // 1000  # In microseconds.


class ParquetSettings(Settings, frozen=True):
    partitions: bool = True  # Make columns of folders named `key=value`.


class ParquetSource(ColumnarSource):
    settings_type = ParquetSettings
    settings: ParquetSettings

    def outline(self, file: InputFile) -> Outline:
        with _open(file, "us") as reader:
            metadata, schema = reader.metadata, reader.schema_arrow
            groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
            sample = empty_batch(schema)
            if has_dictionary(schema):  # Its names are in the data.
                sample = next(reader.iter_batches(1, use_threads=False), sample)
            has_int96 = "int96" in str(reader.schema)
        least = _least_row_bytes(groups[0]) if groups else 0
        blocks = [
            RowBlock(number, max(group.total_byte_size, int(least * group.num_rows)), group.num_rows)
            for number, group in enumerate(groups)
            if group.num_rows
        ]
        unit = "ns" if has_int96 and _needs_nanoseconds(file) else "us"
        if unit == "ns":
            with _open(file, unit) as reader:
                sample = next(reader.iter_batches(1, use_threads=False))
        detail = msgspec.msgpack.encode(Blocks(blocks, unit))
        return Outline(schema_of(self._with_partitions(adopt(sample), file)), *totals(blocks), detail)

    def batches(
        self, file: InputFile, detail: bytes, reading: Reading
    ) -> Iterator[pa.RecordBatch | Constant]:
        share = self.blocks_of(detail)
        nbytes, rows = totals(share.blocks)
        with _open(file, share.notes) as reader:
            schema = reader.schema_arrow
            if share.is_first:
                yield from self.constants(file, schema)
            if not rows:
                return
            names = [schema.names[place] for place in self.wanted(schema.names, reading)]
            step = min(max(1, BATCH_BYTES * rows // max(1, nbytes)), _MOST_ROWS)
            groups, columns = (
                [block.place for block in share.blocks],
                None if names == schema.names else names,
            )
            for batch in reader.iter_batches(step, groups, columns, use_threads=False):
                yield self._with_partitions(adopt(batch), file)

    def _with_partitions(self, batch: pa.RecordBatch, file: InputFile) -> pa.RecordBatch:
        for key, value in _PARTITION.findall(file.name) if self.settings.partitions else ():
            if (name := unquote(key)) not in batch.schema.names:
                is_null = value == "__HIVE_DEFAULT_PARTITION__"
                one = pa.nulls(1, pa.large_string()) if is_null else texts([unquote(value)])
                batch = batch.append_column(name, pa.repeat(one[0], len(batch)))
        return batch


@contextlib.contextmanager
def _open(file: InputFile, int96_unit: str) -> Iterator[pq.ParquetFile]:
    with file.open() as blob, blob.arrow_file() as source:
        try:
            reader = pq.ParquetFile(
                source,
                buffer_size=256 << 10,  # So that no row group is held whole.
                pre_buffer=False,
                coerce_int96_timestamp_unit=int96_unit,
                page_checksum_verification=True,
            )
        except pa.ArrowInvalid as error:
            raise InputError(f"it is cut short, or is no Parquet file ({error}): copy it again") from None
        yield reader


def _least_row_bytes(group: pq.RowGroupMetaData) -> float:
    """What a row takes once decoded, however small dictionaries and run lengths have made it."""
    widths = {"BOOLEAN": 1 / 8, "INT32": 1, "FLOAT": 4, "FIXED_LEN_BYTE_ARRAY": 2}
    columns = map(group.column, range(group.num_columns))
    return sum(column.num_values * widths.get(column.physical_type, 8) for column in columns) / (
        group.num_rows or 1
    )


def _needs_nanoseconds(file: InputFile) -> bool:
    """INT96 times have more range and precision than any Arrow unit, so the values must decide."""
    is_fine = is_far = False
    with _open(file, "us") as coarse, _open(file, "ns") as fine:
        names = [
            ours.name
            for ours, theirs in zip(coarse.schema_arrow, fine.schema_arrow, strict=True)
            if ours != theirs
        ]
        readers = (reader.iter_batches(columns=names, use_threads=False) for reader in (coarse, fine))
        for pair in zip(*readers, strict=True) if names else ():
            for micros, nanos in zip(*(_times(batch.to_struct_array()) for batch in pair), strict=True):
                if micros.type != nanos.type:
                    ticks, finer = (arrays.unwrap(side.drop_null(), np.int64) for side in (micros, nanos))
                    near = np.abs(ticks) < _NANOSECOND_RANGE
                    is_fine, is_far = is_fine or bool((finer[near] % 1000).any()), is_far or not near.all()
    if is_fine and is_far:
        raise InputError(
            "its INT96 times have both nanoseconds and years outside 1678-2261: store them apart"
        )
    return is_fine


def _times(array: pa.Array) -> Iterator[pa.Array]:
    if pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from _times(child)
    elif array.type.num_fields:
        yield from _times(array.values)
    elif pa.types.is_timestamp(array.type):
        yield array
