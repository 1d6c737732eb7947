"""Find a CSV file's header among its first records: titles above it, units below it, and its names."""

import itertools
import re
from collections import Counter
from typing import NamedTuple

from shardmill.storage.errors import InputError
from shardmill.tasks.formats.text.csv_settings import CsvSettings
from shardmill.tasks.formats.text.dates import is_local_date
from shardmill.tasks.formats.text.spelling import NUMBER
from shardmill.tasks.formats.text.units import is_row_of_units

_FEWEST_ON_AN_AXIS = 8  # Fewer fractions than this are in order by chance, not as wavelengths are.
_EARLIEST_YEAR = 1000
TYPED = re.compile(rf"{NUMBER.pattern}|\d+[-/.:]\d+[-/.:]\d+.*|true|false", re.IGNORECASE)
_FORMATTED_NUMBER = re.compile(r"[+-]?(\d[\d.,' \xa0\u202f]*|nan|inf)|\d\d?:\d\d", re.IGNORECASE)
_NO_NAME = re.compile(r"|[+-]?(nan?|inf|infinity)|null|[?.-]", re.IGNORECASE)


class CsvRecord(NamedTuple):
    """A row, header or title as it was parsed. A quoted line break makes it span several lines."""

    cells: list[str]
    start: int  # Its first line.
    stop: int

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())

    @property
    def has_values(self) -> bool:
        return any(TYPED.fullmatch(cell.strip()) for cell in self.cells)


def usual_width(records: list[CsvRecord]) -> int:
    """Return the commonest number of cells. Lines of one cell may be titles, so they count for less."""
    counts = Counter(len(record.cells) for record in records)
    singles = counts.pop(1, 0)
    width = max(counts, key=lambda width: (counts[width], width), default=1)
    is_table = singles * 2 <= len(records) or all(len(record.cells) == width for record in records[-3:])
    return width if is_table else 1


def drop_titles(
    records: list[CsvRecord], delimiter: str, lines: list[str], notes: list[str]
) -> list[CsvRecord]:
    """Drop the records above the header, or ask if one of them may belong to the table."""
    width = usual_width(records)
    at = next((at for at, record in enumerate(records) if not _is_title(record, width)), 0)
    at += _groups_columns(records[at:])
    top, rows = records[at], records[at + 1 :]
    if not at:
        return records
    previous = records[at - 1]
    count, is_adjacent = len(previous.cells), previous.stop == top.start
    if (
        is_adjacent
        and count < width
        and not any("".join(row.cells[max(count, 1) :]).strip() for row in records[at:])
    ):
        return records[at - 1 :]  # Only the rows end with a delimiter.
    # R gives its row labels no heading. A bare header that is one comma short is likelier a fault.
    may_be_r = delimiter != "," or lines[previous.start].startswith('"')
    if is_adjacent and top.has_values and count == width - 1 > 1 and may_be_r:
        notes.append("The header is one name short, so the first column is taken for R's row labels.")
        return [previous._replace(cells=["", *previous.cells]), *records[at:]]
    stands_apart = not is_adjacent or count == width or (width > 2 and count == 1)
    if top.has_values and count == width:
        raise InputError(
            f"line {previous.start + 1} could be a title, or a line of the table with empty cells: give "
            f"--reader-option skip_rows={top.start} if it is a title, or else skip_rows={previous.start}"
        )
    if top.has_values or not (stands_apart or any(row.has_values for row in rows)):
        raise InputError(
            f"line {top.start + 1} has more cells than the lines above it, cut at {delimiter!r}: give "
            f"--reader-option skip_rows={top.start} if those are titles, or else the right delimiter=X, "
            "or quote the values that hold it"
        )
    return records[at:]


def _groups_columns(records: list[CsvRecord]) -> bool:
    """Whether the first record only heads groups of the columns that the second names."""
    if len(records) < 3 or records[0].has_values or records[1].has_values or not records[2].has_values:
        return False
    groups, names = ([cell.strip() for cell in record.cells] for record in records[:2])
    return "" in groups[1:] and len(names) == len(groups) and not any(map(_NO_NAME.fullmatch, names))


def _is_title(record: CsvRecord, width: int) -> bool:
    """Whether a record is too short for the table, or is one word that a spreadsheet padded to its width."""
    is_alone = width > 1 and record.filled == 1 and record.cells[0].strip() != "" and not record.has_values
    return is_alone or len(record.cells) < width


def is_header(top: CsvRecord, rows: list[CsvRecord], settings: CsvSettings) -> bool:
    """Whether the top record names the columns. Raises `InputError` if it could as well be a row."""
    cells = [cell.strip() for cell in top.cells]
    numbers = [float(cell.replace(",", ".")) for cell in cells if NUMBER.fullmatch(cell)]
    if not top.has_values:
        return True
    columns = itertools.zip_longest(*(row.cells for row in rows), fillvalue="")
    below = [[cell.strip() for cell in column if cell.strip()] for column in columns]
    is_axis = len(set(numbers)) == len(numbers) and sorted(numbers) in (numbers, numbers[::-1])
    are_labels = len(numbers) >= _FEWEST_ON_AN_AXIS or all(map(float.is_integer, numbers))
    words = {cell for cell in cells if not TYPED.fullmatch(cell) and not _NO_NAME.fullmatch(cell)}
    words.difference_update(settings.nulls)
    pairs = list(zip(cells, below, strict=False))
    if any(name in words and values and all(map(TYPED.fullmatch, values)) for name, values in pairs):
        if is_axis:  # A word is above values, and any numbers beside it are in order.
            return True
    elif is_axis and are_labels and not cells[0] and len(cells) > 1:  # A table of pandas, with its index.
        return True
    elif not is_axis or not (are_labels or words or not cells[0]):
        return False
    elif len(numbers) > 2 or min(numbers, default=0) >= _EARLIEST_YEAR:
        wholes = [values for name, values in pairs if name.isdigit()]
        if len(wholes) == len(numbers) > 1 and not any(map(str.isdigit, itertools.chain(*wholes))):
            return True  # Years or positions, above measurements.
    raise InputError(
        f"line {top.start + 1} could be a header or a row, as it holds numbers or dates: "
        "give --reader-option header=true or header=false"
    )


def _is_value(cell: str) -> bool:
    return bool(TYPED.fullmatch(cell) or _FORMATTED_NUMBER.fullmatch(cell)) or is_local_date(cell)


def _columns(rows: list[CsvRecord], width: int) -> list[list[str]]:
    """Collect the cells of each column that are not empty."""
    return [
        [cell for row in rows if (cell := "".join(row.cells[at : at + 1]).strip())] for at in range(width)
    ]


def doubt_header(top: CsvRecord, rows: list[CsvRecord]) -> None:
    """Ask about a header whose words recur in their columns, unless one of them is above numbers or dates."""
    names = [cell.strip() for cell in top.cells]
    # Files that were joined repeat their whole header.
    others = [row for row in rows if row.cells != top.cells or len(names) == 1]
    pairs = [pair for pair in zip(names, _columns(others, len(names)), strict=True) if pair[0] and pair[1]]
    if any(2 * sum(map(_is_value, values)) > len(values) and name not in values for name, values in pairs):
        return
    # One letter above nothing but itself is too little to go on.
    recurring = (
        name for name, values in pairs if name in values and (len(name) > 1 or set(values) != {name})
    )
    if repeated := next(recurring, None):
        raise InputError(
            f"line {top.start + 1} could be a header or a row, as {repeated[:40]!r} is also a value in its "
            "column: give --reader-option header=true or header=false"
        )


def has_units(rows: list[CsvRecord], settings: CsvSettings) -> bool:
    """Whether the first of the rows under a header gives the columns' units."""
    cells = ["" if cell in settings.nulls else cell for cell in map(str.strip, rows[0].cells)]
    below = (
        [cell for cell in column if cell not in settings.nulls] for column in _columns(rows[1:], len(cells))
    )
    holds_values = [bool(column) and all(map(_is_value, column)) for column in below]
    return is_row_of_units(cells, holds_values, list(map(_is_value, cells)))


def column_names(
    header: list[str], rows: list[CsvRecord], settings: CsvSettings, notes: list[str]
) -> tuple[list[str], int]:
    """Give every column a name of its own, and count those that are not just a delimiter at a line's end."""
    width = usual_width(rows) if rows else 0
    given = list(settings.names) or [name.strip() for name in header]
    if not given:
        given = [f"column_{place + 1}" for place in range(width)]
        while len(given) > 1 and not any("".join(row.cells[len(given) - 1 :]).strip() for row in rows):
            given.pop()
    while len(given) > 1 and not given[-1] and not any("".join(r.cells[len(given) - 1 :]) for r in rows):
        given.pop()
    has_spare = not any("".join(row.cells[len(given) :]).strip() for row in rows)
    spare = [""] * (max(width, len(header)) - len(given)) if has_spare else []
    names: dict[str, None] = {}
    for place, name in enumerate([*given, *spare]):
        if not name and place:
            name = f"column_{place + 1}"
        if name in names:
            notes.append(f"Columns after the first named {name!r} have their position added to the name.")
        while name in names:
            name = f"{name}_{place + 1}"
        names[name] = None
    return list(names), len(given)
