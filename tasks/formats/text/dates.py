"""Recognise dates in a CSV file that are not written in ISO's way, and respell them so.

Python parses each distinct date, since Arrow's `strptime` takes 30 February for a day in March.
"""

import contextlib
import datetime
import functools
import re
import string

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.storage.columns.encode import texts

_DAY = (
    r"\d{4}[/.]\d\d?[/.]\d\d?|\d\d?[/.-]\d\d?[/.-]\d{4}"
    r"|\d\d?[ -][A-Za-z]{3,9}[ -]\d{4}|[A-Za-z]{3,9} \d\d?,? \d{4}"
)
_DATE = re.compile(rf"^(?P<day>{_DAY})(?P<clock>(?:[ T]\d\d?:\d\d(?::\d\d(?:\.\d+)?)?)?)$", re.ASCII)
# With points the day comes first wherever they are used. With slashes or dashes, either may.
_NUMBERED = ("%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y")
_NAMED = ("%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y")
# With every digit as 0 and every letter as a, each spelling has one of these.
_SHAPES = bytes.maketrans(f"{string.digits}{string.ascii_letters}".encode(), b"0" * 10 + b"a" * 52)
_TELLING_PIECES = (b"0/0", b".0.0", b".00.0", b"0-0000", b"a-0000", b"a 0000", b"0 0000", b", 0000")


def may_hold_local_dates(text: bytes) -> bool:
    """Tell quickly whether text may hold such a date. It never misses one."""
    shape = text.translate(_SHAPES)
    return any(piece in shape for piece in _TELLING_PIECES)


def is_local_date(cell: str) -> bool:
    return _DATE.match(cell) is not None


def find_pattern(values: list[str]) -> str | None:
    """Return the `strptime` pattern of the days in these cells, if exactly one fits them all."""
    if not values or not is_local_date(values[0]) or not all(found := list(map(_DATE.match, values))):
        return None
    days = {match["day"] for match in found if match}
    fitting = [pattern for pattern in (*_NUMBERED, *_NAMED) if all(_iso_day(day, pattern) for day in days)]
    return fitting[0] if len(fitting) == 1 else None


def to_iso(values: pa.Array, pattern: str) -> pa.Array | None:
    """Respell days of this pattern, each with any time of day, in ISO's way. None if a value does not fit."""
    parts = pc.extract_regex(values, _DATE.pattern)
    if parts.null_count > values.null_count:
        return None
    days, clocks = parts.flatten()
    coded = days.dictionary_encode()
    respelled = [_iso_day(day, pattern) for day in coded.dictionary.to_pylist()]
    if not all(respelled):
        return None
    clocks = pc.replace_substring_regex(clocks, r"^.(\d:)", r" 0\1")
    return pc.binary_join_element_wise(texts(respelled).take(coded.indices), clocks, texts([""])[0])


def formatted_to_iso(values: pa.Array, date_format: str) -> pa.Array | None:
    """Respell whole values of the user's `strptime` pattern in ISO's way. None if one does not fit."""
    coded = values.dictionary_encode()
    try:
        times = [datetime.datetime.strptime(text, date_format) for text in coded.dictionary.to_pylist()]
    except ValueError:
        return None
    has_clock = re.search("%[HIMSTRXc]", date_format)
    return texts([(time if has_clock else time.date()).isoformat() for time in times]).take(coded.indices)


@functools.lru_cache(maxsize=4096)
def _iso_day(day: str, pattern: str) -> str:
    """Respell a day in ISO's way. The result is empty if the pattern does not fit."""
    for spelled in dict.fromkeys((pattern, pattern.replace("%b", "%B"))):
        with contextlib.suppress(ValueError):
            return datetime.datetime.strptime(day, spelled).date().isoformat()
    return ""
