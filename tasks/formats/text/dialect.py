"""Work out from its first lines how a CSV file is written, and ask where that is ambiguous."""

import functools
import io
import itertools
import re

import msgspec

from shardmill.tasks.formats.text.blocks import TextRange
from shardmill.tasks.formats.text.csv_settings import NAMED_DELIMITERS, CsvSettings
from shardmill.tasks.formats.text.dates import find_pattern, may_hold_local_dates
from shardmill.tasks.formats.text.header import (
    TYPED,
    CsvRecord,
    column_names,
    doubt_header,
    drop_titles,
    has_units,
    is_header,
    usual_width,
)
from shardmill.tasks.formats.text.spelling import NUMBER, Spelling, number_marks
from shardmill.tasks.formats.text.units import DIMENSIONLESS

_SAMPLE_RECORDS = 64
_DELIMITERS = "\t;,|"  # Of those that fit equally, the first is least likely to be part of a value.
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
    keeps_blank_lines: bool = False  # As empty cells, in a file of one column.


def dialect_of(detail: bytes) -> Dialect:
    """Decode the dialect from the `detail` of an outline or a split."""
    return msgspec.msgpack.decode(msgspec.msgpack.decode(detail, type=TextRange).syntax, type=Dialect)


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
    if not any(TYPED.fullmatch(cell) and cell not in DIMENSIONLESS for cell in cells):
        return None
    has_gaps = not {"", *settings.nulls}.isdisjoint(cells)
    if may_hold_local_dates(rest if has_gaps else first):
        return None
    spelling, keeps = Spelling(settings.nulls), _is_all_numbers(first.decode(errors="replace"))
    return Dialect(delimiter, False, spelling, names, len(names), "", len(header) + 1, keeps)


@functools.lru_cache(maxsize=16)
def _plain_header(line: bytes) -> tuple[str, list[str]] | None:
    """Return the delimiter and the names, if a line can only be a header."""
    text = line.decode("utf-8-sig").removesuffix("\r")
    marks = [mark for mark in _DELIMITERS if mark in text]
    if marks not in ([","], ["\t"], ["|"]):
        return None
    names = [name[1:-1] if name[:1] == name[-1:] == '"' else name for name in text.split(marks[0])]
    is_plain = all(_PLAIN_NAME.fullmatch(name) and not TYPED.fullmatch(name) for name in names)
    return (marks[0], names) if is_plain and len(set(names)) == len(names) else None


def sniff(
    text: str, settings: CsvSettings, usual: str, revision: int = 2
) -> tuple[Dialect, list[str]] | None:
    """Work out the dialect, and notes for the user. None if these lines hold no table.

    `usual` is the delimiter that the file's extension suggests. Revision 1 knows no units or local dates,
    and skips all blank lines.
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
            records[:0] = [record for record in above if len(record.cells) == usual_width(records) > 1]
        records = drop_titles(records, delimiter, lines, notes)
    top, *rows = records
    if not (has_header := is_header(top, rows, settings) if settings.header is None else settings.header):
        rows = records
        if settings.header is None and not settings.names:
            notes.append("The first line holds values, so columns are numbered; header=true says otherwise.")
    units = None
    if has_header and revision > 1:
        if settings.header is None:
            doubt_header(top, rows)
        if rows and (has_units(rows, settings) if settings.units is None else settings.units):
            units, *rows = rows
            notes.append("The row under the header holds units, which are kept as the constants NAME@units.")
    names, named = column_names(top.cells if has_header else [], rows, settings, notes)
    preamble = "".join(lines[: top.start])
    if preamble.strip():
        notes.append("The lines above the header are kept as the constant @preamble.")
    columns = _inferred_columns(names, rows, settings)
    spelling = _spelling(columns, delimiter, settings)
    body = len("".join(lines[: (units or top).stop if has_header else top.start]).encode())
    is_numeric = bool(rows) and _is_all_numbers(" ".join(rows[0].cells))
    keeps = settings.empty_rows == "keep" if settings.empty_rows else is_numeric or len(names) == 1
    dialect = Dialect(delimiter, spaced, spelling, names, named, preamble.strip(), body, keeps)
    # A CSV writer in Windows' text mode ends each line in \r\r\n, which is no blank line.
    if revision > 1 and len(names) == 1 and keeps and "\r\r\n" not in text:
        dialect.keeps_blank_lines = True
        if any(not line.strip("\r\n") for line in lines[top.start :]):
            notes.append("A blank line is an empty cell of the one column; empty_rows=drop skips such lines.")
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
) -> list[CsvRecord]:
    """Parse a sample of the records from line `first` on, without empty ones and comments."""
    reader = settings.reader(
        itertools.islice(lines, first, None), delimiter, spaced=spaced or delimiter == " "
    )
    records, start = [], first
    for cells in reader:
        if "".join(cells).strip() and not (settings.comment and cells[0].startswith(settings.comment)):
            records.append(CsvRecord(cells, start, first + reader.line_num))
            if len(records) == _SAMPLE_RECORDS:
                break
        start = first + reader.line_num
    return records


def _fit(records: list[CsvRecord]) -> int:
    """Score a delimiter by how many records it cuts into the usual number of cells, if that is over one."""
    width = usual_width(records)
    return sum(len(record.cells) == width for record in records) if width > 1 else 0


def _are_numbers_apart(records: list[CsvRecord]) -> bool:
    """Whether the records are numbers with spaces between them, as `numpy.savetxt` writes them."""
    is_table = len({record.filled for record in records}) == 1
    return is_table and sum(bool(NUMBER.fullmatch(cell)) for cell in records[-1].cells) > 1


def _is_spaced(lines: list[str], delimiter: str) -> bool:
    """Whether a space follows every delimiter outside quotes, as in `a, b, c`."""
    if delimiter + " " not in lines[-1]:
        return False
    bare = re.sub(r'"[^"]*"', '""', "".join(lines))
    return delimiter + " " in bare and not re.search(re.escape(delimiter) + r'[^ "\r\n]', bare)


def _inferred_columns(names: list[str], rows: list[CsvRecord], settings: CsvSettings) -> dict[str, list[str]]:
    """Collect the values, less missing ones, of each column whose type the user has not chosen."""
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
