"""Find CSV rows of nothing but delimiters: a spreadsheet saves a gap so, and pandas a row of nulls."""

import re

import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.sizes import value_bytes
from shardmill.tasks.formats.text.blocks import LineError, TextBlock, count_lines
from shardmill.tasks.formats.text.dialect import Dialect

_EMPTY_ROW = re.compile(rb"(?<![^\r\n])[^\w\r\n]+(?![^\r\n])")


def are_filled(column: pa.Array) -> arrays.Mask:
    """Tell which cells hold anything. An empty one is an empty string in text, and null in other types."""
    if column.type == pa.large_string():
        return value_bytes(column) > 0
    absent = arrays.missing(column)
    return np.ones(len(column), bool) if absent is None else ~absent


def filled_rows(columns: list[pa.Array]) -> arrays.Mask | None:
    """Tell which rows have a filled cell. None if all do."""
    filled = np.zeros(len(columns[0]), bool)
    for column in columns:
        filled |= are_filled(column)
        if filled.all():
            return None
    return filled


def without_empty_rows(cells: list[pa.Array], data: bytes, *, may_drop: bool) -> list[pa.Array]:
    """Drop the empty rows from the cells of a block, or else raise `LineError` to ask about the first."""
    if (filled := filled_rows(cells)) is None:
        return cells
    if not may_drop:
        found = _EMPTY_ROW.search(data)
        raise LineError(
            1 + count_lines(data[: found.start() if found else 0]),
            "has only empty cells: give --reader-option empty_rows=drop if such lines are gaps, "
            "or empty_rows=keep if they are rows of missing values",
        )
    return [column.filter(arrays.wrap(filled)) for column in cells]


def without_padding(block: TextBlock, dialect: Dialect) -> tuple[TextBlock, int]:
    """Remove the rows of delimiters that a spreadsheet leaves below a table, and count them."""
    end = len(block.data.rstrip(dialect.delimiter.encode() + b"\r\n"))
    lines = block.data[end:].splitlines(keepends=True)
    if end and lines:  # The first is the end of the last row.
        end += len(lines.pop(0))
    return block._replace(data=block.data[:end]), sum(dialect.delimiter.encode() in line for line in lines)
