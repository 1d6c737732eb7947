"""Arrow's CSV parser, used only in ways that lose nothing."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shardmill.storage.columns.types import NULL, TEXT, Record, Scalar, arrow_schema
from shardmill.storage.values import BOOL, DATES, NUMBERS, has_huge_floats
from shardmill.tasks.formats.text.cells import ZONED_DATES, parse_columns
from shardmill.tasks.formats.text.dialect import Dialect
from shardmill.tasks.formats.text.empty_rows import filled_rows
from shardmill.tasks.formats.text.spelling import Spelling
from shardmill.tasks.readers.base import Reading

_PARSED_ALIKE = {*NUMBERS, *DATES, *ZONED_DATES, BOOL, TEXT}  # By Arrow's parser and by `parse_columns`.


def parse_cells(data: bytes, dialect: Dialect, quote: str) -> list[pa.Array] | None:
    """Return the text of the cells, column by column. None if a record is not well formed."""
    options = _options(tuple(dialect.names), Record(()), dialect.spelling)
    batch = _parse(data, dialect, quote, options)
    if batch is None:
        return None
    return [pc.ascii_ltrim(cells, " ") if dialect.spaced else cells for cells in batch.columns]


def parse_typed(data: bytes, dialect: Dialect, quote: str, reading: Reading) -> pa.RecordBatch | None:
    """Parse records straight to the job's types. None if `parse_columns` might read any cell otherwise."""
    schema, spelling = reading.schema, dialect.spelling
    if not schema.fields or dialect.spaced or dialect.named < len(dialect.names) or not spelling.is_simple:
        return None
    if dialect.dates or _may_hold_codes(data, dialect):
        return None
    batch = _parse(data, dialect, quote, _options(tuple(dialect.names), schema, spelling))
    if not batch or any(map(has_huge_floats, columns := batch.columns)):
        return None
    if not dialect.keeps_empty_rows and filled_rows(columns) is not None:
        return None
    if batch.schema == arrow_schema(schema):
        return batch
    hints, typed = dict(schema.fields), dict(zip(dialect.names, columns, strict=True))
    if reading.columns is not None:
        typed = {name: typed[name] for name in typed if name in reading.columns or name == dialect.names[0]}
    rest = [name for name in typed if hints.get(name) not in _PARSED_ALIKE]
    parsed = parse_columns([typed[name] for name in rest], [hints.get(name, NULL) for name in rest], spelling)
    typed |= zip(rest, parsed, strict=True)
    return pa.RecordBatch.from_arrays(list(typed.values()), list(typed))


def _parse(data: bytes, dialect: Dialect, quote: str, options: Any) -> pa.RecordBatch | None:
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=dialect.names),
            _parse_options(dialect.delimiter, quote, keeps_blank_lines=dialect.keeps_blank_lines),
            options,
        )
    except pa.ArrowInvalid:
        return None
    batches = table.to_batches()
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches) if batches else None


@functools.cache
def _parse_options(delimiter: str, quote: str, *, keeps_blank_lines: bool) -> pyarrow.csv.ParseOptions:
    return pyarrow.csv.ParseOptions(
        delimiter=delimiter,
        quote_char=quote or False,
        newlines_in_values=True,
        ignore_empty_lines=not keeps_blank_lines,
    )


@functools.lru_cache(maxsize=16)
def _options(names: tuple[str, ...], schema: Record, spelling: Spelling) -> pyarrow.csv.ConvertOptions:
    known = {name: kind for name, kind in schema.fields if isinstance(kind, Scalar) and kind in _PARSED_ALIKE}
    return pyarrow.csv.ConvertOptions(
        column_types={name: known.get(name, TEXT).arrow for name in names},
        null_values=["", *spelling.nulls],
        true_values=["true", "True", "TRUE"],
        false_values=["false", "False", "FALSE"],
        decimal_point=spelling.decimal,
    )


def _may_hold_codes(data: bytes, dialect: Dialect) -> bool:
    """Whether any cell may begin as 007, 0x1F or +49 do. Arrow would take those for numbers."""
    octets, delimiter = np.frombuffer(b"".join([b"\n\n", data, b"\n"]), np.uint8), ord(dialect.delimiter)
    before, first, second = octets[1:-2], octets[2:-1], octets[3:]
    starts = first == ord("0")  # Cheap comparisons on every byte find the few places to test exactly.
    if b"+" in data:
        starts |= first == ord("+")
    starts &= second >= ord("0")
    starts &= before <= ord(",") if delimiter <= ord(",") else (before <= ord('"')) | (before == delimiter)
    if not starts.any():
        return False
    places = np.flatnonzero(starts)
    edges = [delimiter, *b'\r\n\t "']
    is_code = (second[places] <= ord("9")) | (second[places] | 32 == ord("x"))
    is_first = np.isin(before[places], edges) & (
        (before[places] != ord(" ")) | np.isin(octets[places], edges)
    )
    return bool((is_code & is_first).any())
