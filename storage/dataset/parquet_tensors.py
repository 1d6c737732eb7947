"""Write Parquet files that are mostly tensors, without working out two levels for every element.

Parquet gives each element of a list a repetition level and a definition level, and Arrow spends as long on
those as on compressing. In a tensor with no nulls they are the same for every row. So Arrow encodes the
elements as a flat column, which has no levels, and we add the levels to each page and assemble the file.
"""

import collections
import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.storage.columns.arrays import fixed_values, unwrap, wrap
from shardmill.storage.columns.types import is_number
from shardmill.storage.dataset.parquet_encodings import least_of_narrow_range
from shardmill.storage.dataset.parquet_thrift import Decoder, Struct, varint
from shardmill.storage.errors import StorageError

_LEAST_WIDTH = 32  # The levels of shorter rows are smaller as Arrow packs them.
_LEAST_ELEMENTS = 1 << 16  # For each Parquet column, to repay the decoding of its metadata here.
_MOST_ELEMENTS = 64 << 20  # Arrow cuts a longer flat column into several row groups.
_STEP_OPTIONS = ("write_batch_size", "max_rows_per_page")  # Arrow ends a page only after such a step.
# Only pages of version 2 keep their levels outside the compression. An index or a checksum would go stale.
_LAYOUT: dict[str, Any] = {
    "data_page_version": "2.0",
    "write_page_index": False,
    "write_page_checksum": False,
}
_MAGIC = b"PAR1"

_Page: TypeAlias = tuple[Struct, memoryview]  # Its header, and its values as they are stored.

# The numbers of fields, by their names in the format's parquet.thrift.
_FILE_NUM_ROWS, _ROW_GROUPS = 3, 4
_COLUMNS, _TOTAL_BYTE_SIZE, _GROUP_NUM_ROWS, _FILE_OFFSET, _GROUP_COMPRESSED_SIZE, _ORDINAL = 1, 2, 3, 5, 6, 7
_META_DATA = 3
_PATH_IN_SCHEMA, _CHUNK_NUM_VALUES, _TOTAL_UNCOMPRESSED_SIZE, _TOTAL_COMPRESSED_SIZE = 3, 5, 6, 7
_DATA_PAGE_OFFSET, _DICTIONARY_PAGE_OFFSET, _ENCODING_STATS, _SIZE_STATISTICS = 9, 11, 13, 16
_UNCOMPRESSED_PAGE_SIZE, _COMPRESSED_PAGE_SIZE, _DATA_PAGE_HEADER_V2 = 2, 3, 8
_NUM_VALUES, _PAGE_NUM_ROWS, _IS_COMPRESSED = 1, 3, 7
_DEFINITION_LEVELS_BYTE_LENGTH, _REPETITION_LEVELS_BYTE_LENGTH = 5, 6


class _Elements(NamedTuple):
    """The elements of a tensor column, or of one field of a record of tensors."""

    path: tuple[str, ...]  # The column's name, then those of the fields.
    width: int  # How many elements a row has.
    values: pa.ChunkedArray

    @property
    def name(self) -> str:
        """The Parquet column's name in the writer's options."""
        return ".".join([*self.path, "list", "element"])

    def in_whole_rows(self, count: int) -> int:
        return max(1, count // self.width) * self.width


class _Chunk(NamedTuple):
    """A column chunk: the pages of one Parquet column in one row group, and its entry in the footer."""

    entry: Struct
    pages: list[bytes | memoryview]


def is_mostly_tensors(table: pa.Table, leaves: int) -> bool:
    """Whether `TensorWriter` is quicker than Arrow's for such a row group, of `leaves` Parquet columns."""
    columns = map(_elements, table.schema, table.columns)
    return sum(len(each.values) for column in columns for each in column) >= leaves * _LEAST_ELEMENTS


class TensorWriter:
    """Stands in for a `pq.ParquetWriter` with these options. Each table becomes one row group."""

    def __init__(self, target: pa.NativeFile, schema: pa.Schema, **options: Any) -> None:
        self._target, self._options = target, options | _LAYOUT
        _, self._footer = self._encode(pa.Table.from_batches([], schema))
        self._group = self._footer[_ROW_GROUPS].pop()  # It has no rows, and is the pattern of the others.
        self._group.pop(_ORDINAL, None)
        self._position: int = target.write(_MAGIC)

    def write_table(self, table: pa.Table, row_group_size: int) -> None:
        start, entries = self._position, []
        for entry, pages in self._chunks(table):
            metadata = entry[_META_DATA]
            shift = self._position - _start(metadata)
            for offset in metadata.keys() & {_DATA_PAGE_OFFSET, _DICTIONARY_PAGE_OFFSET}:
                metadata[offset] += shift
            self._position += sum(map(self._target.write, pages))
            entries.append(entry)
        self._group |= {
            _COLUMNS: entries,
            _TOTAL_BYTE_SIZE: sum(entry[_META_DATA][_TOTAL_UNCOMPRESSED_SIZE] for entry in entries),
            _GROUP_NUM_ROWS: len(table),
            _FILE_OFFSET: start,
            _GROUP_COMPRESSED_SIZE: self._position - start,
        }
        self._footer[_ROW_GROUPS].append(copy.copy(self._group))
        self._footer[_FILE_NUM_ROWS] += len(table)

    def close(self) -> None:
        footer = self._footer.encode()
        self._target.write(footer + len(footer).to_bytes(4, "little") + _MAGIC)

    def _chunks(self, table: pa.Table) -> Iterator[_Chunk]:
        """Encode the columns, in the order of the schema."""
        tensors = dict(zip(table.schema.names, map(_elements, table.schema, table.columns), strict=True))
        others = collections.defaultdict(list)
        data, footer = self._encode(table.select([name for name in tensors if not tensors[name]]))
        for entry in (entry for group in footer[_ROW_GROUPS] for entry in group[_COLUMNS]):
            name = entry[_META_DATA][_PATH_IN_SCHEMA][0].decode()
            others[name].append(_Chunk(entry, [_pages_of(entry, data)]))
        for name, fields in tensors.items():
            yield from map(self._tensor_chunk, fields) if fields else others[name]

    def _tensor_chunk(self, elements: _Elements) -> _Chunk:
        is_coded = elements.name in self._options["use_dictionary"] and self._options["compression"] == "zstd"
        least = least_of_narrow_range(elements.values) if is_coded else None
        entry, pages = self._flat_pages(elements) if least is None else self._byte_pages(elements, least)
        _check_pages([header for header, _ in pages], elements)
        metadata, pieces, saved = entry[_META_DATA], list[bytes | memoryview](), 0
        for header, values in pages:
            saved += header[_UNCOMPRESSED_PAGE_SIZE] - len(values)
            pieces += _with_levels(header, elements), values
        metadata[_CHUNK_NUM_VALUES] = len(elements.values)
        metadata[_TOTAL_COMPRESSED_SIZE] = sum(map(len, pieces))
        metadata[_TOTAL_UNCOMPRESSED_SIZE] = metadata[_TOTAL_COMPRESSED_SIZE] + saved
        metadata[_PATH_IN_SCHEMA] = [name.encode() for name in (*elements.path, "list", "element")]
        metadata.pop(_SIZE_STATISTICS, None)  # Those of a flat column do not count levels.
        return _Chunk(entry, pieces)

    def _flat_pages(self, elements: _Elements) -> tuple[Struct, list[_Page]]:
        """Have Arrow encode the elements as a flat column. Return its entry in the footer, and its pages."""
        schema = pa.schema([pa.field(elements.name, elements.values.type, nullable=False)])
        steps = {name: elements.in_whole_rows(self._options[name]) for name in _STEP_OPTIONS}
        data, footer = self._encode(pa.Table.from_arrays([elements.values], schema=schema), **steps)
        (entry,) = footer[_ROW_GROUPS][0][_COLUMNS]
        decoder, pages = Decoder(_pages_of(entry, data), 0), []
        while decoder.position < entry[_META_DATA][_TOTAL_COMPRESSED_SIZE]:
            header = decoder.struct()
            pages.append((header, decoder.take(header[_COMPRESSED_PAGE_SIZE])))
        return entry, pages

    def _byte_pages(self, elements: _Elements, least: int) -> tuple[Struct, list[_Page]]:
        """Encode integers such as pixels, with the 256 numbers from `least` on as their dictionary.

        An element's index is then its distance from `least`, in one byte, so nothing is hashed or packed.
        """
        dtype = np.dtype(str(elements.values.type))
        step = elements.in_whole_rows(self._options["max_rows_per_page"])
        numbers = np.arange(256).astype(dtype) + dtype.type(least)
        entry, (dictionary, (pattern, _)) = self._flat_pages(
            elements._replace(values=pa.chunked_array([wrap(numbers)]), width=256)
        )
        pages = [dictionary]
        for start in range(0, len(elements.values), step):
            chunks = [unwrap(chunk, dtype) for chunk in elements.values.slice(start, step).chunks]
            indices = np.concatenate(chunks, dtype=np.uint8, casting="unsafe") - np.uint8(least % 256)
            groups = math.ceil(len(indices) / 8)  # The width in bits, then one packed run of groups of eight.
            plain = b"\x08" + varint(groups << 1 | 1) + indices.tobytes().ljust(8 * groups, b"\0")
            values, header = pa.compress(plain, "zstd", asbytes=True), copy.deepcopy(pattern)
            header[_UNCOMPRESSED_PAGE_SIZE], header[_COMPRESSED_PAGE_SIZE] = len(plain), len(values)
            header[_DATA_PAGE_HEADER_V2] |= {_NUM_VALUES: len(indices), _IS_COMPRESSED: True}
            pages.append((header, values))
        entry[_META_DATA].pop(_ENCODING_STATS, None)  # They count the pages.
        return entry, pages

    def _encode(self, table: pa.Table, **options: Any) -> tuple[memoryview, Struct]:
        """Have Arrow write a file of one row group in memory. Return it, with its decoded footer."""
        target = pa.BufferOutputStream()
        with pq.ParquetWriter(target, table.schema, **self._options | options) as writer:
            writer.write_table(table, _MOST_ELEMENTS)
        data = memoryview(target.getvalue()).cast("B")
        return data, Decoder(data, len(data) - 8 - int.from_bytes(data[-8:-4], "little")).struct()


def _elements(field: pa.Field, column: pa.ChunkedArray, above: tuple[str, ...] = ()) -> list[_Elements]:
    """Flatten a column of tensors, or of records of them. The list is empty for any other column."""
    path = (*above, field.name)
    if isinstance(column.type, pa.FixedShapeTensorType):
        column = pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type)
    arrow = column.type
    if column.null_count or not field.nullable:
        return []
    if pa.types.is_struct(arrow):
        found = [_elements(*pair, path) for pair in zip(arrow, column.flatten(), strict=True)]
        return [each for fields in found for each in fields] if all(found) else []
    if not pa.types.is_fixed_size_list(arrow) or arrow.list_size < _LEAST_WIDTH:
        return []
    values = pa.chunked_array([fixed_values(chunk, 1) for chunk in column.chunks], arrow.value_type)
    is_plain = is_number(values.type) and arrow.value_field.nullable and not values.null_count
    return [_Elements(path, arrow.list_size, values)] if is_plain and len(values) <= _MOST_ELEMENTS else []


def _start(metadata: Struct) -> int:
    """Return the offset of a column chunk's first page."""
    return int(metadata.get(_DICTIONARY_PAGE_OFFSET, metadata[_DATA_PAGE_OFFSET]))


def _pages_of(entry: Struct, file: memoryview) -> memoryview:
    return file[_start(entry[_META_DATA]) :][: entry[_META_DATA][_TOTAL_COMPRESSED_SIZE]]


def _check_pages(headers: list[Struct], elements: _Elements) -> None:
    """Stop unless, after any dictionary, the pages hold all the elements in whole rows and have no levels."""
    pages = [header[_DATA_PAGE_HEADER_V2] for header in headers if _DATA_PAGE_HEADER_V2 in header]
    if sum(page[_NUM_VALUES] for page in pages) != len(elements.values) or any(
        page[_NUM_VALUES] % elements.width or page[_DEFINITION_LEVELS_BYTE_LENGTH] for page in pages
    ):
        raise StorageError(
            f"pyarrow {pa.__version__} lays out Parquet pages in a new way: install pyarrow 27"
        )


def _with_levels(header: Struct, elements: _Elements) -> bytes:
    """Turn the header of a flat page into that of a page of tensors, followed by their levels."""
    if not (page := header.get(_DATA_PAGE_HEADER_V2)):  # A dictionary has no levels.
        return header.encode()
    rows = page[_NUM_VALUES] // elements.width
    repetition = (_run(0, 1) + _run(1, elements.width - 1)) * rows  # Level 0 begins a row.
    definition = _run(
        len(elements.path) + 2, page[_NUM_VALUES]
    )  # Each field, the list and the element exist.
    page[_PAGE_NUM_ROWS] = rows
    page[_REPETITION_LEVELS_BYTE_LENGTH], page[_DEFINITION_LEVELS_BYTE_LENGTH] = (
        len(repetition),
        len(definition),
    )
    header[_UNCOMPRESSED_PAGE_SIZE] += len(repetition) + len(definition)
    header[_COMPRESSED_PAGE_SIZE] += len(repetition) + len(definition)
    return header.encode() + repetition + definition


def _run(level: int, count: int) -> bytes:
    """Encode a repeated level, in Parquet's run-length encoding."""
    return varint(count << 1) + bytes([level])
