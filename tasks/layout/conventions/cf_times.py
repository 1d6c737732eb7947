"""CF's times: numbers in units such as `hours since 1900-01-01`."""

import functools
import math
import re
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns.encode import with_nulls
from shardmill.tasks.layout.conventions.cf_values import Packed
from shardmill.tasks.layout.variables import Decoder, Variable, numbers

_SECOND, DAY = 10**9, 86_400 * 10**9
_NANOSECONDS = {
    name: size
    for size, names in {
        1: "nanosecond nanosec nsec ns",
        10**3: "microsecond microsec usec us",
        10**6: "millisecond millisec msec ms",
        _SECOND: "second sec s",
        60 * _SECOND: "minute min",
        3600 * _SECOND: "hour hr h",
        DAY: "day d",
        7 * DAY: "week",
    }.items()
    for name in names.split()
}
UNITS = re.compile(r"\s*([a-z]+)\s+since\s+(.*?)\s*", re.IGNORECASE)
_REFERENCE = re.compile(
    r"(?P<year>\d{1,4})(?:-(?P<month>\d\d?)(?:-(?P<day>\d\d?))?)?"
    r"(?:(?:T| +)(?P<hour>\d\d?)(?::(?P<minute>\d\d?)(?::(?P<second>\d\d?(?:\.\d{0,20})?))?)?)?"
    r"(?: *(?:Z|UTC|GMT))?(?: *(?P<sign>[+-]| )(?P<hours>\d\d?)(?::?(?P<minutes>\d\d))?)?",
    re.IGNORECASE | re.ASCII,
)
_FIRST_GREGORIAN_DAY = -141_427  # 15 October 1582, in days since 1970.


class Undecodable(Exception):
    """Why a variable is kept as stored."""


class Times(Decoder, frozen=True):
    """Timestamps from counts of a unit since an epoch."""

    packed: Packed  # Gives NaN for a fill value. Integers that are not scaled never pass through it.
    is_scaled: bool
    step: int  # In ticks of the column's type, as is `epoch`.
    epoch: int  # Modulo 2**64, since only the sum need be in range.

    def convert(self, cells: pa.Array, variable: Variable, *, check: bool) -> pa.Array:
        counts, absent = self.counts(cells)
        return with_nulls(self._offsets(counts) + np.int64(self.epoch), variable.arrow, absent)

    def counts(self, cells: pa.Array) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Return the counts of units, with zero for those that are missing, and which those are."""
        stored = numbers(cells).view(self.packed.stored)
        unpacked = self.packed.unpack(stored)
        absent = np.isnan(unpacked)
        return np.where(absent, 0, unpacked if self.is_scaled else stored), absent

    def _offsets(self, counts: NDArray[Any]) -> NDArray[np.int64]:
        if counts.dtype.kind != "f":
            return counts.astype(np.int64) * self.step
        whole = np.floor(counts.astype(np.float64))
        return whole.astype(np.int64) * self.step + np.rint((counts - whole) * self.step).astype(np.int64)

    def is_exact(self, counts: NDArray[Any]) -> bool:
        """Whether the timestamps of these counts would give the counts back."""
        if counts.dtype.kind != "f":
            return True
        whole, rest = np.divmod(self._offsets(counts), self.step)
        return np.array_equal((whole + rest / self.step).astype(counts.dtype), counts)


def plan_times(units: str, calendar: str, packed: Packed, batches: Iterable[pa.Array]) -> tuple[Times, str]:
    """Choose a decoder and its unit: microseconds, unless the values need nanoseconds and fit in them."""
    step, epoch, earliest = _parse(units, calendar.lower() or "standard")
    is_scaled = (packed.scale, packed.offset) != (1, 0)
    micro, nano = (Times(packed, is_scaled, step // size, _wrapped(epoch // size)) for size in (1000, 1))
    is_coarse = not (step % 1000 or epoch % 1000)
    ends: list[int] = []
    for cells in batches:
        counts, absent = nano.counts(cells)
        if len(counts := counts[~absent]):
            if not np.abs(counts.astype(np.float64)).max() < 2**63:
                raise Undecodable("some of its times are out of range")
            ends += (epoch + math.floor(Fraction(end.item()) * step) for end in (counts.min(), counts.max()))
            is_coarse = is_coarse and micro.is_exact(counts)
    if ends and min(ends) < earliest:
        raise Undecodable("some of its times are before the Gregorian calendar began")
    farthest = max(map(abs, ends), default=0) + _SECOND
    if not is_coarse and farthest < 2**63:
        return nano, "ns"
    if step % 1000 or farthest >= 2**63 * 1000:
        raise Undecodable("some of its times are out of range")
    return micro, "us"


def _wrapped(ticks: int) -> int:
    return (ticks + 2**63) % 2**64 - 2**63


@functools.lru_cache(maxsize=256)
def _parse(units: str, calendar: str) -> tuple[int, int, float]:
    """Return the unit, the epoch, and the earliest time that Arrow's calendar shares, in nanoseconds."""
    if calendar not in ("standard", "gregorian", "proleptic_gregorian"):
        raise Undecodable(f"Arrow has no {calendar} calendar")
    unit, date, time = split_units(units)
    is_mixed = calendar != "proleptic_gregorian"
    epoch = days_since_1970(*date, is_mixed=is_mixed) * DAY + time
    return nanoseconds_in(unit), epoch, _FIRST_GREGORIAN_DAY * DAY if is_mixed else -math.inf


def nanoseconds_in(unit: str) -> int:
    if step := _NANOSECONDS.get(unit.lower()) or _NANOSECONDS.get(unit.lower().removesuffix("s")):
        return step
    raise Undecodable(f"{unit!r} is no fixed length of time")


def split_units(units: str) -> tuple[str, tuple[int, int, int], int]:
    """Split `hours since 1900-01-01 06:00` into its unit, its date, and nanoseconds since midnight in UTC."""
    unit, reference = match.groups() if (match := UNITS.fullmatch(units)) else ("", "")
    if not (parts := _REFERENCE.fullmatch(reference)):
        raise Undecodable(f"{reference!r} is not a date")
    year, month, day = (int(parts[name] or 1) for name in ("year", "month", "day"))
    hour, minute, hours, minutes = (int(parts[name] or 0) for name in ("hour", "minute", "hours", "minutes"))
    zone = (hours * 60 + minutes) * (-1 if parts["sign"] == "-" else 1)
    seconds = (hour * 60 + minute - zone) * 60 + Fraction(parts["second"] or 0)
    return unit, (year, month, day), round(seconds * _SECOND)


def days_since_1970(year: int, month: int, day: int, *, is_mixed: bool) -> int:
    """Count the days to a date. With `is_mixed`, dates before October 1582 are Julian ones."""
    try:
        days = int(np.datetime64(f"{year:04}-{month:02}-{day:02}", "D").astype(np.int64))
    except ValueError:
        raise Undecodable(f"{year}-{month}-{day} is not a date") from None
    if not is_mixed or days >= _FIRST_GREGORIAN_DAY:
        return days
    if not year:
        raise Undecodable("the standard calendar has no year 0")
    years = year - (month < 3)
    return days + years // 100 - years // 400 - 2
