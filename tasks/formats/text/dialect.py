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
from shardmill.tasks.formats.text.spelling import NUMBER, Spelling, number_marks

_SAMPLE_RECORDS = 64
_FEWEST_ON_AN_AXIS = 8  # Fewer fractions than this are in order by chance, not as wavelengths are.
_EARLIEST_YEAR = 1000
_DELIMITERS = "\t;,|"  # Of those that fit equally, the first is least likely to be part of a value.
_TYPED = re.compile(rf"{NUMBER.pattern}|\d+[-/.:]\d+[-/.:]\d+.*|true|false", re.IGNORECASE)
_NO_NAME = re.compile(r"|[+-]?(nan?|inf|infinity)|null|[?.-]", re.IGNORECASE)
_PLAIN_NAME = re.compile(r"\w([\w .()/%-]*[\w.)%])?")
_ALL_NUMBERS = re.compile(r'(?:[\d\s.,|"+e]|(?<!\d)-|nan?|inf|null)*+', re.IGNORECASE)
_QUOTED = re.compile(rb'"[^"]*"')
_QUOTED_NUMBER = re.compile(rb'" *[+-]?[\d.]+,\d')
_COMMA_NUMBER = re.compile(rb",\d")
_SPACED_NUMBER = re.compile(rb"\.(?<=[ '\xa0\xaf]\d{3}\.)")

_NO_SETTINGS = CsvSettings()


class Dialect(msgspec.Struct, array_like=True):
    delimiter: str
    spaced: bool  # A space follows each delimiter, and is no part of the value.
    spelling: Spelling
    names: list[str]
    named: int  # How many columns the header names. Those after them come of a delimiter at the line's end.
    preamble: str  # The lines above the header.
    body: int  # The length in bytes of all that is above the first row.
    keeps_empty_rows: bool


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
    """What `sniff` would find, far sooner, for a file that begins with names and has no odd numbers."""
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


def sniff(text: str, settings: CsvSettings, usual: str) -> tuple[Dialect, list[str]] | None:
    """The dialect, and notes for the user; None if these lines hold no table.

    `usual` is the delimiter that the file's extension suggests.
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
    names, named = _names(top.cells if has_header else [], rows, settings, notes)
    preamble = "".join(lines[: top.start])
    if preamble.strip():
        notes.append("The lines above the header are kept as the constant @preamble.")
    spelling = _spelling(names, rows, delimiter, settings)
    body = len("".join(lines[: top.stop if has_header else top.start]).encode())
    is_numeric = bool(rows) and _is_all_numbers(" ".join(rows[0].cells))
    keeps = settings.empty_rows == "keep" if settings.empty_rows else is_numeric or len(names) == 1
    return Dialect(delimiter, spaced, spelling, names, named, preamble.strip(), body, keeps), notes


def _is_all_numbers(row: str) -> bool:
    """Among numbers a row of empty cells is a missing observation. Elsewhere it may be only a gap."""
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
    """Spaces are taken for delimiters only between numbers, as `numpy.savetxt` writes them."""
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
    """A spreadsheet pads a title with delimiters to the table's width."""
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


def _spelling(names: list[str], rows: list[_Record], delimiter: str, settings: CsvSettings) -> Spelling:
    thousands = settings.thousands
    decimal: str = settings.decimal or ("," if thousands == "." else ".")
    if not settings.decimal and not thousands:
        cells = zip(*(row.cells for row in rows if len(row.cells) == len(names)), strict=True)
        columns = {
            name: [value for cell in column if (value := cell.strip()) and value not in settings.nulls]
            for name, column in zip(names, cells, strict=False)
            if name not in settings.types and "*" not in settings.types
        }
        decimal, thousands = number_marks(columns, delimiter)
    return Spelling(settings.nulls, decimal, thousands, settings.date_format)
