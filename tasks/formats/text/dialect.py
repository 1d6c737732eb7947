"""Work out from its first lines how a CSV file is written, and ask where that is ambiguous."""

import functools
import io
import itertools
import re
from collections import Counter
from typing import NamedTuple

import msgspec

from shardmill.storage.errors import InputError
from shardmill.tasks.formats.text.csv_settings import NAMED_DELIMITERS, CsvSettings
from shardmill.tasks.formats.text.dates import find_pattern, is_local_date, may_hold_local_dates
from shardmill.tasks.formats.text.spelling import NUMBER, Spelling, number_marks
from shardmill.tasks.formats.text.units import DIMENSIONLESS, is_row_of_units

_SAMPLE_RECORDS = 64
_FEWEST_ON_AN_AXIS = 8  # Fewer fractions than this are in order by chance, not as wavelengths are.
_EARLIEST_YEAR = 1000
_DELIMITERS = "\t;,|"  # Of those that fit equally, the first is least likely to be part of a value.
_TYPED = re.compile(rf"{NUMBER.pattern}|\d+[-/.:]\d+[-/.:]\d+.*|true|false", re.IGNORECASE)
_FORMATTED_NUMBER = re.compile(r"[+-]?(\d[\d.,' \xa0\u202f]*|nan|inf)|\d\d?:\d\d", re.IGNORECASE)
_NO_NAME = re.compile(r"|[+-]?(nan?|inf|infinity)|null|[?.-]", re.IGNORECASE)
_PLAIN_NAME = re.compile(r"\w([\w .()/%-]*[\w.)%])?")
_ALL_NUMBERS = re.compile(r'(?:[\d\s.,|"+e]|(?<!\d)-|nan?|inf|null)*+', re.IGNORECASE)
_QUOTED = re.compile(rb'"[^"]*"')
_QUOTED_NUMBER = re.compile(rb'" *[+-]?[\d.]+,\d')
_COMMA_NUMBER = re.compile(rb",\d")
_SPACED_NUMBER = re.compile(rb"\.(?<=[ '\xa0\xaf]\d{3}\.)")

_NO_SETTINGS = CsvSettings()


class Dialect(msgspec.Struct, array_like=True, omit_defaults=True):
    """How one file is written."""

    delimiter: str
    spaced: bool  # A space follows each delimiter, and is no part of the value.
    spelling: Spelling
    names: list[str]
    named: int  # How many columns the header names. Those after them come of a delimiter at the line's end.
    preamble: str  # The lines above the header.
    body: int  # The length in bytes of all that is above the first row.
    keeps_empty_rows: bool
    units: dict[str, str] = {}  # By column, from a row under the header.
    dates: dict[str, str] = {}  # The pattern of each column whose dates are not in ISO's spelling.


class _Record(NamedTuple):
    cells: list[str]
    start: int  # Its first line.
    stop: int

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())

    @property
    def has_values(self) -> bool:
        return any(_TYPED.fullmatch(cell.strip()) for cell in self.cells)


def sniff_plain(head: bytes, settings: CsvSettings) -> Dialect | None:
    """Find what `sniff` would, far sooner, if the file has plain names above plain values. Otherwise None."""
    header, _, rest = head.partition(b"\n")
    found = _plain_header(header)
    if not found or settings != _NO_SETTINGS:
        return None
    delimiter, names = found
    first = rest.partition(b"\n")[0]
    if _QUOTED.sub(b"", first).count(delimiter.encode()) != len(names) - 1 or not first.strip(b",\t| \r"):
        return None
    suspect = _QUOTED_NUMBER if delimiter == "," else _COMMA_NUMBER
    if suspect.search(rest) or _SPACED_NUMBER.search(rest):
        return None
    cells = [cell.strip(' \r"') for cell in first.decode(errors="replace").split(delimiter)]
    # The first row must be plainly data, and not units or a sign that there is no header.
    if not any(_TYPED.fullmatch(cell) and cell not in DIMENSIONLESS for cell in cells):
        return None
    has_gaps = not {"", *settings.nulls}.isdisjoint(cells)
    if may_hold_local_dates(rest if has_gaps else first):
        return None
    spelling, keeps = Spelling(settings.nulls), _is_all_numbers(first.decode(errors="replace"))
    return Dialect(delimiter, False, spelling, names, len(names), "", len(header) + 1, keeps)


@functools.lru_cache(maxsize=16)
def _plain_header(line: bytes) -> tuple[str, list[str]] | None:
    text = line.decode("utf-8-sig").removesuffix("\r")
    marks = [mark for mark in _DELIMITERS if mark in text]
    if marks not in ([","], ["\t"], ["|"]):
        return None
    names = [name[1:-1] if name[:1] == name[-1:] == '"' else name for name in text.split(marks[0])]
    is_plain = all(_PLAIN_NAME.fullmatch(name) and not _TYPED.fullmatch(name) for name in names)
    return (marks[0], names) if is_plain and len(set(names)) == len(names) else None


def sniff(
    text: str, settings: CsvSettings, usual: str, revision: int = 2
) -> tuple[Dialect, list[str]] | None:
    """Work out the dialect, and notes for the user. None if these lines hold no table.

    `usual` is the delimiter that the file's extension suggests. Revision 1 knows no units or local dates.
    """
    lines = io.StringIO(text, newline="").readlines()
    first = settings.skip_rows or 0
    notes: list[str] = []
    if settings.skip_rows is None:
        remarks = ("#", "sep=", settings.comment or "#")
        first = next(
            (at for at, line in enumerate(lines) if line.strip() and not line.startswith(remarks)), 0
        )
    delimiter = NAMED_DELIMITERS.get(settings.delimiter, settings.delimiter)
    tried = delimiter or [mark for mark in _DELIMITERS if mark == usual or mark in text]
    readings = {mark: _records(lines, first, mark, settings) for mark in tried}
    delimiter = delimiter or max(readings, key=lambda mark: _fit(readings[mark]) or (mark == usual) / 2)
    if not settings.delimiter and not _fit(readings[delimiter]):
        readings[" "] = _records(lines, first, " ", settings)
        delimiter = " " if _are_numbers_apart(readings[" "]) else delimiter
    if not (records := readings[delimiter]):
        return None
    if spaced := delimiter == " " or _is_spaced(lines[records[0].start : records[-1].stop], delimiter):
        records = _records(lines, first, delimiter, settings, spaced=True)
    if settings.skip_rows is None:
        remark = lines[first - 1] if first else ""
        # `#chrom,start` is a header, and so is the `# x,y` that NumPy writes above numbers.
        if remark.startswith("#") and (records[0].has_values or not remark.startswith(("# ", "##"))):
            bare = [*lines[: first - 1], remark.removeprefix("# ")]
            above = _records(bare, first - 1, delimiter, settings, spaced=spaced)
            records[:0] = [record for record in above if len(record.cells) == _width(records) > 1]
        records = _from_header(records, delimiter, lines, notes)
    top, *rows = records
    if not (has_header := _is_header(top, rows, settings) if settings.header is None else settings.header):
        rows = records
        if settings.header is None and not settings.names:
            notes.append("The first line holds values, so columns are numbered; header=true says otherwise.")
    units = None
    if has_header and revision > 1:
        if settings.header is None:
            _doubt_header(top, rows)
        if rows and (_is_units(rows, settings) if settings.units is None else settings.units):
            units, *rows = rows
            notes.append("The row under the header holds units, which are kept as the constants NAME@units.")
    names, named = _names(top.cells if has_header else [], rows, settings, notes)
    preamble = "".join(lines[: top.start])
    if preamble.strip():
        notes.append("The lines above the header are kept as the constant @preamble.")
    columns = _inferred_columns(names, rows, settings)
    spelling = _spelling(columns, delimiter, settings)
    body = len("".join(lines[: (units or top).stop if has_header else top.start]).encode())
    is_numeric = bool(rows) and _is_all_numbers(" ".join(rows[0].cells))
    keeps = settings.empty_rows == "keep" if settings.empty_rows else is_numeric or len(names) == 1
    dialect = Dialect(delimiter, spaced, spelling, names, named, preamble.strip(), body, keeps)
    if units:
        dialect.units = {
            name: cell.strip() for name, cell in zip(names, units.cells, strict=False) if cell.strip()
        }
    if revision > 1 and not settings.date_format:
        dialect.dates = {name: found for name, values in columns.items() if (found := find_pattern(values))}
        notes += (
            f"The column {name!r} holds dates: they are read as {pattern}, unless date_format=X is given."
            for name, pattern in dialect.dates.items()
        )
    return dialect, notes


def _is_all_numbers(row: str) -> bool:
    """Whether a row is all numbers. In such a table, a row of empty cells is an observation and not a gap."""
    return _ALL_NUMBERS.fullmatch(row) is not None


def _records(
    lines: list[str], first: int, delimiter: str, settings: CsvSettings, *, spaced: bool = False
) -> list[_Record]:
    reader = settings.reader(
        itertools.islice(lines, first, None), delimiter, spaced=spaced or delimiter == " "
    )
    records, start = [], first
    for cells in reader:
        if "".join(cells).strip() and not (settings.comment and cells[0].startswith(settings.comment)):
            records.append(_Record(cells, start, first + reader.line_num))
            if len(records) == _SAMPLE_RECORDS:
                break
        start = first + reader.line_num
    return records


def _width(records: list[_Record]) -> int:
    """The commonest number of cells, with single cells counted only if they are the rule to the end."""
    counts = Counter(len(record.cells) for record in records)
    singles = counts.pop(1, 0)
    width = max(counts, key=lambda width: (counts[width], width), default=1)
    is_table = singles * 2 <= len(records) or all(len(record.cells) == width for record in records[-3:])
    return width if is_table else 1


def _fit(records: list[_Record]) -> int:
    width = _width(records)
    return sum(len(record.cells) == width for record in records) if width > 1 else 0


def _are_numbers_apart(records: list[_Record]) -> bool:
    """Whether the records are numbers with spaces between them, as `numpy.savetxt` writes them."""
    is_table = len({record.filled for record in records}) == 1
    return is_table and sum(bool(NUMBER.fullmatch(cell)) for cell in records[-1].cells) > 1


def _is_spaced(lines: list[str], delimiter: str) -> bool:
    if delimiter + " " not in lines[-1]:
        return False
    bare = re.sub(r'"[^"]*"', '""', "".join(lines))
    return delimiter + " " in bare and not re.search(re.escape(delimiter) + r'[^ "\r\n]', bare)


def _from_header(records: list[_Record], delimiter: str, lines: list[str], notes: list[str]) -> list[_Record]:
    """Drop the titles."""
    width = _width(records)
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


def _groups_columns(records: list[_Record]) -> bool:
    """Whether the first record only heads groups of the columns that the second names."""
    if len(records) < 3 or records[0].has_values or records[1].has_values or not records[2].has_values:
        return False
    groups, names = ([cell.strip() for cell in record.cells] for record in records[:2])
    return "" in groups[1:] and len(names) == len(groups) and not any(map(_NO_NAME.fullmatch, names))


def _is_title(record: _Record, width: int) -> bool:
    """Whether a record is too short for the table, or is one word that a spreadsheet padded to its width."""
    is_alone = width > 1 and record.filled == 1 and record.cells[0].strip() != "" and not record.has_values
    return is_alone or len(record.cells) < width


def _is_header(top: _Record, rows: list[_Record], settings: CsvSettings) -> bool:
    cells = [cell.strip() for cell in top.cells]
    numbers = [float(cell.replace(",", ".")) for cell in cells if NUMBER.fullmatch(cell)]
    if not top.has_values:
        return True
    columns = itertools.zip_longest(*(row.cells for row in rows), fillvalue="")
    below = [[cell.strip() for cell in column if cell.strip()] for column in columns]
    is_axis = len(set(numbers)) == len(numbers) and sorted(numbers) in (numbers, numbers[::-1])
    are_labels = len(numbers) >= _FEWEST_ON_AN_AXIS or all(map(float.is_integer, numbers))
    words = {cell for cell in cells if not _TYPED.fullmatch(cell) and not _NO_NAME.fullmatch(cell)}
    words.difference_update(settings.nulls)
    pairs = list(zip(cells, below, strict=False))
    if any(name in words and values and all(map(_TYPED.fullmatch, values)) for name, values in pairs):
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
    return bool(_TYPED.fullmatch(cell) or _FORMATTED_NUMBER.fullmatch(cell)) or is_local_date(cell)


def _columns(rows: list[_Record], width: int) -> list[list[str]]:
    """The cells of each column that are not empty."""
    return [
        [cell for row in rows if (cell := "".join(row.cells[at : at + 1]).strip())] for at in range(width)
    ]


def _doubt_header(top: _Record, rows: list[_Record]) -> None:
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


def _is_units(rows: list[_Record], settings: CsvSettings) -> bool:
    cells = ["" if cell in settings.nulls else cell for cell in map(str.strip, rows[0].cells)]
    below = (
        [cell for cell in column if cell not in settings.nulls] for column in _columns(rows[1:], len(cells))
    )
    holds_values = [bool(column) and all(map(_is_value, column)) for column in below]
    return is_row_of_units(cells, holds_values, list(map(_is_value, cells)))


def _names(
    header: list[str], rows: list[_Record], settings: CsvSettings, notes: list[str]
) -> tuple[list[str], int]:
    width = _width(rows) if rows else 0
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


def _inferred_columns(names: list[str], rows: list[_Record], settings: CsvSettings) -> dict[str, list[str]]:
    """The values, less missing ones, of each column whose type the user has not chosen."""
    cells = zip(*(row.cells for row in rows if len(row.cells) == len(names)), strict=True)
    return {
        name: [value for cell in column if (value := cell.strip()) and value not in settings.nulls]
        for name, column in zip(names, cells, strict=False)
        if name not in settings.types and "*" not in settings.types
    }


def _spelling(columns: dict[str, list[str]], delimiter: str, settings: CsvSettings) -> Spelling:
    thousands = settings.thousands
    decimal: str = settings.decimal or ("," if thousands == "." else ".")
    if not settings.decimal and not thousands:
        decimal, thousands = number_marks(columns, delimiter)
    return Spelling(settings.nulls, decimal, thousands, settings.date_format)
