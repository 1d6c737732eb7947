"""Work out from a CSV file's first rows how it writes numbers, and say why a column stays text."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from shardmill.storage.errors import InputError

NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)

_WITH_POINT = re.compile(r"[+-]?\d*\.\d+([eE][+-]?\d+)?")
_WITH_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_GROUPED = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<mark>[,.' \xa0\u202f])\d{3}(\1\d{3})*((?!\1)(?P<point>[.,])\d+)?"
)
_LOCAL_DATE = re.compile(r"(\d{1,4}([/.])\d\d?\2\d{2,4}|\d\d?[ -]([A-Za-z]{3}|\d\d)[ -]\d{4})( [\d:]+)?")


class Spelling(NamedTuple):
    """How a file writes its values."""

    nulls: tuple[str, ...]
    decimal: str = "."
    thousands: str = ""
    date_format: str = ""

    @property
    def has_numeric_nulls(self) -> bool:
        return any(null[0] in "+-.0123456789" for null in self.nulls if null)

    @property
    def is_simple(self) -> bool:
        return not (self.thousands or self.date_format or self.has_numeric_nulls)


def number_marks(columns: dict[str, list[str]], delimiter: str) -> tuple[str, str]:
    """Work out the decimal mark, and any mark between groups of digits, from cells that are not empty."""
    points = False
    unsure_points: list[tuple[str, str]] = []
    commas: list[tuple[str, str]] = []
    unsure_commas: list[tuple[str, str]] = []
    for name, values in columns.items():
        if not values or not (NUMBER.fullmatch(values[0]) or _GROUPED.fullmatch(values[0])):
            continue
        marked = [value for value in values if not value.lstrip("+-").isdigit()]
        grouped = list(filter(None, map(_GROUPED.fullmatch, marked)))
        if both := next((match for match in grouped if match["point"]), None):
            return both["point"], both["mark"]
        could_group = len(grouped) == len(marked)  # As 1.234 and 1,234 could.
        if marked and all(map(_WITH_POINT.fullmatch, marked)):
            points = points or not could_group
            unsure_points += [(name, marked[0])] * could_group
        elif marked and all(map(_WITH_COMMA.fullmatch, marked)):
            (unsure_commas if could_group else commas).append((name, marked[0]))
    if delimiter != ";":
        doubts = [] if points else commas
    elif commas and not points:
        return ",", "." if unsure_points else ""
    elif not (doubts := commas + unsure_commas):
        if unsure_points and not points:
            name, value = unsure_points[0]
            raise InputError(
                f"the point in {value!r}, in the column {name!r}, may group digits: give --reader-option "
                "thousands=. if it does, or decimal=. if it is a decimal mark"
            )
        return "." if points else ",", ""
    if not doubts:
        return ".", ""
    name, value = doubts[0]
    raise InputError(
        f"the comma in {value!r}, in the column {name!r}, may be a decimal mark: give --reader-option "
        "decimal=, if it is, thousands=, if it groups digits, or decimal=. to keep such values as text"
    )


def why_text(name: str, values: list[str], spelling: Spelling) -> Iterator[str]:
    """Yield a note for a column that stays text though it looks as if it should not."""
    plain = _WITH_COMMA if spelling.decimal == "," else _WITH_POINT
    odd = [value for value in values if not value.lstrip("+-").isdigit() and not plain.fullmatch(value)]
    if not odd:
        return
    if all(map(_LOCAL_DATE.fullmatch, values)):
        remedy = "date_format=%d/%m/%Y, or the like, reads such dates"
    elif all(map(_GROUPED.fullmatch, odd)):
        remedy = "thousands=X reads numbers whose digits are grouped by X"
    elif len(odd) * 2 <= len(values):
        remedy = "nulls=A,B names the marks of missing values"
    else:
        return
    yield f"The column {name!r} stays text: it holds {odd[0][:40]!r}. The reader option {remedy}."
