"""Give a column of CSV cells the first type that loses nothing of them."""

import bisect
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardmill.storage.columns import arrays
from shardmill.storage.columns.encode import texts
from shardmill.storage.columns.types import NULL, TEXT, Scalar, Type, scalar
from shardmill.storage.values import BOOL, CLOCKS, DATES, EXACT_IN_FLOAT, FLOAT, NUMBERS
from shardmill.tasks.formats.text.dates import formatted_to_iso, to_iso
from shardmill.tasks.formats.text.spelling import Spelling

ZONED_DATES = tuple(scalar(pa.timestamp(kind.arrow.unit, "UTC")) for kind in DATES[1:])
# What a column's first value looks like, and the types that the column then tries in turn.
_FAMILIES: dict[re.Pattern[str], tuple[Scalar, ...]] = {
    re.compile(r"\d{4}-\d\d-\d\d[T ][\d:.]+(Z|[+-][\d:]+)"): ZONED_DATES,
    re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.]+)?"): DATES,
    re.compile(r"\d\d:\d\d:\d\d(\.\d+)?"): CLOCKS,
    re.compile(r"true|false", re.IGNORECASE): (BOOL,),
    re.compile(r"[+-]?([\d.,][\d.,'\s]*(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE): NUMBERS,
}
_TRIAL_ROWS = 16  # A cast that fails is slow, as it words an error for every cell.


def parse_columns(columns: list[pa.Array], hints: list[Type], spelling: Spelling) -> list[pa.Array]:
    """Parse each column of cells as its hint if that holds them, and otherwise as the next type that does."""
    parsed: dict[int, pa.Array] = {}
    for kind in NUMBERS:  # Columns of one type are parsed as one, which is quicker for wide or small files.
        places = [place for place, hint in enumerate(hints) if hint == kind]
        if len(places) > 1:
            rows, joined = len(columns[0]), pa.concat_arrays([columns[place] for place in places])
            if (numbers := _as_hinted(joined, kind, spelling)) is not None:
                parsed |= {place: numbers.slice(at * rows, rows) for at, place in enumerate(places)}
    return [
        parsed[place] if place in parsed else _parse_column(cells, hint, spelling)
        for place, (cells, hint) in enumerate(zip(columns, hints, strict=True))
    ]


def _parse_column(cells: pa.Array, hint: Type, spelling: Spelling) -> pa.Array:
    if hint == TEXT:
        return cells
    if spelling.date_format and hint not in NUMBERS:
        dates = formatted_to_iso(_cleaned(cells, spelling), spelling.date_format)
        if dates is not None:
            return _parse_respelled(dates, cells, hint, spelling)
    if (
        hint != NULL
        and isinstance(hint, Scalar)
        and (parsed := _as_hinted(cells, hint, spelling)) is not None
    ):
        return parsed
    values = _cleaned(cells, spelling)
    if values.null_count == len(values):
        return pa.nulls(len(values))
    absent = arrays.missing(values)
    first = values[0 if absent is None else int(absent.argmin())].as_py()
    family = next((kinds for looks, kinds in _FAMILIES.items() if looks.fullmatch(first)), ())
    if hint != NULL:
        family = family[family.index(hint) :] if hint in family else ()
    for kind in family:
        is_likely = len(values) <= _TRIAL_ROWS or _convert(values[:_TRIAL_ROWS], kind, spelling) is not None
        if is_likely and (parsed := _convert(values, kind, spelling)) is not None:
            return parsed
    return cells


def parse_local_dates(cells: pa.Array, hint: Type, spelling: Spelling, pattern: str) -> pa.Array:
    """Parse cells as dates or timestamps if all of their days have this pattern. Otherwise they stay text."""
    dates = None if hint == TEXT else to_iso(_cleaned(cells, spelling), pattern)
    return cells if dates is None else _parse_respelled(dates, cells, hint, spelling)


def _parse_respelled(dates: pa.Array, cells: pa.Array, hint: Type, spelling: Spelling) -> pa.Array:
    """Parse dates in ISO's spelling. If no type holds them, return the `cells` that they were made from."""
    parsed = _parse_column(dates, hint, spelling._replace(date_format=""))
    return cells if parsed is dates else parsed


def first_misfit(cells: pa.Array, parse: Callable[[pa.Array], pa.Array]) -> str:
    """Find the cell at which `parse` begins to leave a column as text."""
    at = bisect.bisect(range(len(cells) - 1), False, key=lambda at: parse(cells[: at + 1]).type == cells.type)
    return cells[at].as_py()


def parse_as(cells: pa.Array, kind: Scalar, spelling: Spelling) -> pa.Array:
    """Parse cells as a type that the user has chosen. Raises `ArrowInvalid` if a cell is not of it."""
    if kind == TEXT:
        return cells
    values = _cleaned(cells, spelling)
    return _cast(_plain_numbers(values, spelling) if pa.types.is_primitive(kind.arrow) else values, kind)


def _as_hinted(cells: pa.Array, kind: Scalar, spelling: Spelling) -> pa.Array | None:
    """Parse cells as this type, or return None. Cells that all begin as numbers do are not cleaned first."""
    starts, sizes, octets = _layout(cells)
    empty = sizes == 0
    is_plain = (octets.take(starts, mode="clip") - ord("-") <= ord("9") - ord("-")) | empty
    if not is_plain.all() or spelling.has_numeric_nulls:
        cells = _cleaned(cells, spelling)
    elif empty.any():
        cells = _with_nulls(cells, empty)
    return _convert(cells, kind, spelling)


def _layout(cells: pa.Array) -> tuple[NDArray[Any], NDArray[Any], NDArray[np.uint8]]:
    """Return each cell's start and size, and the bytes of all."""
    _, offsets, data = cells.buffers()
    edges = np.frombuffer(offsets, np.int64, len(cells) + 1, cells.offset * 8)
    return edges[:-1], edges[1:] - edges[:-1], np.frombuffer(data or b"\0", np.uint8)


def _with_nulls(cells: pa.Array, absent: arrays.Mask) -> pa.Array:
    _, offsets, data = cells.buffers()
    buffers = [arrays.validity(absent), offsets.slice(cells.offset * 8), data]
    return pa.Array.from_buffers(cells.type, len(cells), buffers)


def _cleaned(cells: pa.Array, spelling: Spelling) -> pa.Array:
    """Trim the cells, and make nulls of those that are empty or mark a missing value."""
    trimmed = pc.utf8_trim_whitespace(cells)
    absent = pc.is_in(trimmed, value_set=texts(["", *spelling.nulls]))
    gaps, held = arrays.unwrap(absent, bool), arrays.missing(cells)
    return _with_nulls(trimmed, gaps if held is None else gaps | held)


def _convert(values: pa.Array, kind: Scalar, spelling: Spelling) -> pa.Array | None:
    """Convert cleaned cells to a type, or return None if that would fail or lose anything."""
    try:
        if kind in NUMBERS:
            return _numbers(_plain_numbers(values, spelling), kind)
        if kind == BOOL and (_layout(values.drop_null())[1] == 1).any():  # Arrow would take 0 and 1 too.
            return None
        return _cast(values, kind)
    except pa.ArrowInvalid:
        return None


def _cast(values: pa.Array, kind: Scalar) -> pa.Array:
    arrow = kind.arrow
    if pa.types.is_time(arrow):  # Arrow casts no text to a time of day, so it is given a date.
        dated = pc.replace_substring_regex(values, r"^(\d\d:\d\d:)", r"1970-01-01 \1")
        ticks = dated.cast(pa.timestamp(arrow.unit)).view(pa.int64())
        if pc.any(pc.match_substring(values, "-")).as_py():
            raise pa.ArrowInvalid("a date is no time of day")
        return ticks.cast(f"int{arrow.bit_width}").view(arrow)
    return values.cast(arrow)


def _plain_numbers(values: pa.Array, spelling: Spelling) -> pa.Array:
    """Respell numbers with a decimal point and no marks between groups of digits."""
    if spelling.thousands:
        mark, point = f"\\x{{{ord(spelling.thousands):x}}}", re.escape(spelling.decimal)
        grouped = pc.match_substring_regex(values, rf"^[+-]?\d{{1,3}}({mark}\d{{3}})+({point}\d*)?$")
        values = pc.if_else(grouped, pc.replace_substring(values, spelling.thousands, ""), values)
    if spelling.decimal == ",":  # Swapped, so that a point in such a file makes a cell no number.
        *others, data = values.buffers()
        swapped = pa.py_buffer(data.to_pybytes().translate(bytes.maketrans(b",.", b".,")) if data else b"")
        values = pa.Array.from_buffers(values.type, len(values), [*others, swapped], offset=values.offset)
    return values


def _numbers(values: pa.Array, kind: Scalar) -> pa.Array | None:
    starts, sizes, octets = _layout(values)
    first, second = octets.take(starts, mode="clip"), octets.take(starts + 1, mode="clip")
    is_long = sizes > 1
    if values.null_count:
        is_long &= arrays.unwrap(values.is_valid(), bool)
    # 007 and 0x1F are codes, and +4915112345678 is a telephone number.
    if ((first == ord("0")) & is_long & (second != ord(".")) & (second | 32 != ord("e"))).any():
        return None
    if ((first == ord("+")) & is_long).any():
        if pc.any(pc.match_substring_regex(values, r"^\+(\d{7,}$|[+-]|0[\dxX])")).as_py():
            return None
        values = pc.utf8_ltrim(values, "+")
    numbers = values.cast(kind.arrow)
    if kind == FLOAT:
        huge = np.abs(arrays.unwrap(numbers, np.float64)) >= EXACT_IN_FLOAT
        if huge.any() and not _are_exact(*(side.filter(arrays.wrap(huge)) for side in (values, numbers))):
            return None
    return numbers


def _are_exact(values: pa.Array, numbers: pa.Array) -> bool:
    """Whether no integer was rounded, and nothing overflowed."""
    infinite = pc.is_inf(numbers)
    if not pc.all(pc.match_substring(values.filter(infinite), "inf", ignore_case=True), min_count=0).as_py():
        return False
    whole = pc.match_substring_regex(values, r"^-?\d+$")
    pairs = zip(values.filter(whole).to_pylist(), numbers.filter(whole).to_pylist(), strict=True)
    return all(int(text) == number for text, number in pairs)
