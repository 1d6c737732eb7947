"""Python's CSV parser, which is slower than Arrow's but copes with more, and can say where a fault is."""

import csv
import io

import pyarrow as pa

from shardmill.storage.columns.encode import texts
from shardmill.tasks.formats.text.blocks import LineError
from shardmill.tasks.formats.text.csv_settings import CsvSettings
from shardmill.tasks.formats.text.dialect import Dialect
from shardmill.tasks.formats.text.quoting import CsvGrammar

csv.field_size_limit(2 * CsvGrammar.longest_record)


def parse_cells_in_python(data: bytes, dialect: Dialect, settings: CsvSettings) -> list[pa.Array]:
    """Return the text of the cells, column by column. Raises `LineError` if a record is not well formed."""
    lines = io.StringIO(data.decode(), newline="")
    reader = settings.reader(lines, dialect.delimiter, spaced=dialect.spaced, strict=True)
    width, rows, line = len(dialect.names), [], 1
    try:
        for row in reader:
            if not row and dialect.keeps_blank_lines:
                rows.append([""])
            elif row and not (settings.comment and row[0].startswith(settings.comment)):
                if len(row) == width:
                    rows.append(row)
                elif "".join(row).strip():
                    if "".join(row[width:]).strip() or (len(row) < dialect.named and not settings.pad):
                        raise LineError(line, _wrong_width(len(row), dialect))
                    rows.append([*row, *[""] * width][:width])
            line = reader.line_num + 1
    except csv.Error:
        raise LineError(
            line,
            "has a quote that is never closed, or text after a closing quote: check that the file is "
            "whole, or give --reader-option escape='\\' if quotes are escaped with a backslash, "
            "or quote= if they are only text",
        ) from None
    return [texts(column) for column in zip(*rows, strict=True)] or [texts([])] * width


def _wrong_width(count: int, dialect: Dialect) -> str:
    cells = f"has {count} cell{'s' * (count > 1)} where the header has {dialect.named}"
    if count < dialect.named:
        return (
            f"{cells}: check that the file is whole, or give --reader-option pad=true to fill short lines, "
            "or comment=X to skip those that begin with X"
        )
    return f"{cells}: quote any value that holds {dialect.delimiter!r}, or give --reader-option delimiter=X"
