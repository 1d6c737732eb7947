"""Parquet files, shared out by row group."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Protocol
from urllib.parse import unquote

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.storage.columns import arrays
from shardmill.storage.columns.batches import batch_of, empty_batch
from shardmill.storage.columns.conform import schema_of
from shardmill.storage.columns.encode import texts
from shardmill.storage.columns.foreign import adopt, known_schema
from shardmill.storage.columns.sizes import children, most_rows, value_bytes
from shardmill.storage.columns.types import TEXT, Record, is_text
from shardmill.storage.dataset.manifest import Bounds
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import InputFile
from shardmill.storage.stores import Blob
from shardmill.tasks.formats.tables.columnar import (
    SMALL_BYTES,
    ColumnarReader,
    RowBlock,
    RowBlocks,
    arrow_source,
    totals,
)
from shardmill.tasks.formats.tables.statistics import group_bounds
from shardmill.tasks.readers.base import BATCH_BYTES, Constant, Reading, Split
from shardmill.tasks.readers.settings import Settings
from shardmill.tasks.readers.stream import Outline

_MOST_ROWS = 1 << 16  # In a batch.
_FEW_ROWS = 5000  # A file with no more is too small for its decoded size to matter.
_BUFFER_BYTES = 256 << 10  # With a buffer, no row group is held whole.
_WORTH_A_LOOK_BYTES = 128 << 20  # If a batch cannot be larger, its dictionaries are not examined.
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_PARTITION = re.compile(r"([^/=]+)=([^/]*)/")
_NANOSECOND_RANGE = 2**63 // 1000  # In microseconds.


class Openable(Protocol):
    def open(self) -> Blob: ...


class ParquetSettings(Settings, frozen=True):
    partitions: bool = True  # Make columns of folders named `key=value`.
    decode: bool = False  # Turn the Image features of Hugging Face into pixels.


class ParquetReader(ColumnarReader):
    settings_type = ParquetSettings
    settings: ParquetSettings
    skips_rows = True

    def outline(self, file: InputFile) -> Outline:
        with open_parquet(file, "us") as reader:
            metadata, arrow = reader.metadata, reader.schema_arrow
            is_fine = "int96" in repr(metadata.schema) and _needs_nanoseconds(file, reader)
            schema = None if is_fine else known_schema(arrow.remove_metadata().serialize().to_pybytes())
        unit = "ns" if is_fine else "us"
        # A dictionary's names and a picture's shape are in the data.
        if schema is None or self.settings.decode:
            with open_parquet(file, unit) as reader:
                first = next(reader.iter_batches(1, use_threads=False), None)
                schema = schema_of(self._adopt(empty_batch(arrow) if first is None else first, arrow))
        partitions = self._partitions(file, schema.names)
        schema = Record((*schema.fields, *((name, TEXT) for name in partitions))) if partitions else schema
        blocks = row_groups(metadata)
        return Outline(schema, *totals(blocks), msgspec.msgpack.encode(RowBlocks(blocks, unit)))

    def batches(
        self, file: InputFile, detail: bytes, reading: Reading
    ) -> Iterator[pa.RecordBatch | Constant]:
        share = self.blocks_of(detail)
        with open_parquet(file, share.notes) as reader:
            schema = reader.schema_arrow
            if share.is_first:
                yield from self.constants(file, schema)
            if not share.blocks:
                return
            wanted, partitions = self.wanted(schema, reading), self._partitions(file, schema.names)
            columns = None if wanted is None else [schema.names[place] for place in wanted]
            for blocks, row, stop in _runs(share.blocks, reading):
                for stored in (
                    stream_row_groups(file, reader, blocks, columns) if reading.needs(row, stop) else ()
                ):
                    batch = self._adopt(stored, schema)
                    for name, value in partitions.items():
                        batch = batch.append_column(name, pa.repeat(value, len(batch)))
                    yield batch
                    if (row := row + len(batch)) < stop and not reading.needs(row, stop):
                        break
                if row < stop and not reading.needs(row, stop):
                    yield batch_of({}, stop - row)

    def _adopt(self, batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
        """Convert a batch to our types, and decode its pictures if asked to. `schema` is its file's."""
        if self.settings.decode and len(batch):
            from shardmill.tasks.formats.tables.pictures import decode_pictures, picture_columns

            for name in set(picture_columns(schema)) & set(batch.schema.names):
                pixels = decode_pictures(batch[name], self.settings.max_expansion, self.reference)
                batch = batch.set_column(batch.schema.get_field_index(name), name, pixels)
        return adopt(batch)

    def bounds(self, file: InputFile, split: Split, column: str) -> list[tuple[int, Bounds | None]]:
        share = self.blocks_of(split.detail)
        with open_parquet(file, share.notes) as reader:
            return [(block.rows or 0, group_bounds(reader, block.place, column)) for block in share.blocks]

    def _partitions(self, file: InputFile, taken: Sequence[str]) -> dict[str, pa.Scalar]:
        found = _PARTITION.findall(file.name) if self.settings.partitions else ()
        return {
            unquote(key): (pa.nulls(1, TEXT.arrow) if value == _NO_PARTITION else texts([unquote(value)]))[0]
            for key, value in found
            if unquote(key) not in taken
        }


def _runs(blocks: list[RowBlock], reading: Reading) -> Iterator[tuple[list[RowBlock], int, int]]:
    """Group consecutive blocks that all have needed rows, or all have none. Give each run's range of rows."""
    edges = list(itertools.accumulate((block.rows or 0 for block in blocks), initial=0))
    for _, run in itertools.groupby(range(len(blocks)), lambda at: reading.needs(edges[at], edges[at + 1])):
        places = list(run)
        yield [blocks[at] for at in places], edges[places[0]], edges[places[-1] + 1]


@contextlib.contextmanager
def open_parquet(file: Openable, int96_unit: str) -> Iterator[pq.ParquetFile]:
    """Open a Parquet file to be read in bounded memory, with its INT96 times in this unit."""
    with file.open() as blob, arrow_source(blob) as source:
        try:
            reader = pq.ParquetFile(
                source,
                buffer_size=0 if blob.size < SMALL_BYTES else _BUFFER_BYTES,
                pre_buffer=False,
                coerce_int96_timestamp_unit=int96_unit,
                page_checksum_verification=True,
            )
        except pa.ArrowInvalid as error:
            raise InputError(f"it is cut short, or is no Parquet file ({error}): copy it again") from None
        yield reader


def row_groups(metadata: pq.FileMetaData) -> list[RowBlock]:
    """List the row groups that have rows, with an estimate of their decoded sizes."""
    groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    least = _least_row_bytes(groups[0]) if metadata.num_rows > _FEW_ROWS else 0
    return [
        RowBlock(number, max(group.total_byte_size, int(least * group.num_rows)), group.num_rows)
        for number, group in enumerate(groups)
        if group.num_rows
    ]


def stream_row_groups(
    file: Openable, reader: pq.ParquetFile, blocks: Sequence[RowBlock], columns: list[str] | None
) -> Iterator[pa.RecordBatch]:
    """Read some of the `row_groups` of an open file, about `BATCH_BYTES` at a time."""
    nbytes, rows = totals(blocks)
    step = min(max(1, BATCH_BYTES * (rows or 0) // max(1, nbytes)), _MOST_ROWS)
    groups = [block.place for block in blocks]
    most = most_rows(_repeated_bytes(file, reader.metadata, groups, min(step, rows or 0)))
    return map(_checked, reader.iter_batches(min(step, most), groups, columns, use_threads=False))


def _checked(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Refuse text that is not UTF-8. Arrow lets it pass, and it would fail whoever reads the dataset."""
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if not _has_valid_text(column):
            raise InputError(
                f"the column {name!r} is marked as text, but is not UTF-8: save it as binary, or --exclude it"
            )
    return batch


def _has_valid_text(array: pa.Array) -> bool:
    if isinstance(array, pa.DictionaryArray):
        return _has_valid_text(array.dictionary)
    if not is_text(array.type):
        return all(map(_has_valid_text, children(array)))
    is_ascii = all(np.frombuffer(data, "u1").max(initial=0) < 128 for data in array.buffers()[2:] if data)
    try:  # A view keeps short values outside those buffers.
        array.validate(full=not is_ascii or array.type == pa.string_view())
    except pa.ArrowInvalid:
        return False
    return True


def _least_row_bytes(group: pq.RowGroupMetaData) -> float:
    """Estimate what a row takes once decoded, however small dictionaries and run lengths have made it."""
    widths = {"BOOLEAN": 1 / 8, "INT32": 1, "FLOAT": 4, "FIXED_LEN_BYTE_ARRAY": 2}
    columns = map(group.column, range(group.num_columns))
    return sum(column.num_values * widths.get(column.physical_type, 8) for column in columns) / (
        group.num_rows or 1
    )


def _repeated_bytes(file: Openable, metadata: pq.FileMetaData, groups: list[int], step: int) -> float:
    """Estimate the most text that a row draws from dictionaries. The metadata counts each value only once.

    Each column that could fill memory in `step` rows is judged by the dictionary of its largest chunk.
    """
    chunks = [
        (chunk.total_uncompressed_size, number, chunk.path_in_schema, chunk.num_values / group.num_rows)
        for number, group in zip(groups, map(metadata.row_group, groups), strict=True)
        if group.total_byte_size * step > _WORTH_A_LOOK_BYTES
        for chunk in map(group.column, range(group.num_columns))
        if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
    ]
    largest = {
        path: (number, values)
        for size, number, path, values in sorted(chunks)
        if size * step > _WORTH_A_LOOK_BYTES
    }
    if not largest:
        return 0
    total = 0.0
    with file.open() as blob, arrow_source(blob) as source:
        reader = pq.ParquetFile(
            source, metadata=metadata, read_dictionary=list(largest), buffer_size=64 << 10, pre_buffer=False
        )
        for path, (number, values) in largest.items():
            batches = reader.iter_batches(16, [number], [path], use_threads=False)
            lengths = (_longest_entry(batch.to_struct_array()) for batch in batches)
            total += next(filter(None, lengths), 0) * values  # Empty lists come without the dictionary.
    return total


def _longest_entry(array: pa.Array) -> int:
    if isinstance(array, pa.DictionaryArray):
        return int(value_bytes(array.dictionary).max(initial=0))
    return max(map(_longest_entry, children(array)), default=0)


def _needs_nanoseconds(file: InputFile, coarse: pq.ParquetFile) -> bool:
    """Whether any INT96 time has nanoseconds. No Arrow unit has both their range and their precision."""
    is_fine = is_far = False
    with open_parquet(file, "ns") as fine:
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


def _times(array: pa.Array) -> list[pa.Array]:
    """List the timestamps at any depth in an array."""
    if pa.types.is_timestamp(array.type):
        return [array]
    return [times for child in children(array) for times in _times(child)]
