"""Count times that stay numbers, as those of a model's calendar do, from one epoch in one unit."""

import functools
import itertools
from fractions import Fraction

from shardmill.tasks.layout.conventions import cf_times

_MONTHS = (31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
_FIXED_YEARS = {"noleap": _MONTHS, "all_leap": (31, 29, *_MONTHS[2:]), "360_day": (30,) * 12}
_SYNONYMS = {"": "standard", "gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_IN_MONTHS = {"month": 1, "year": 12}


@functools.lru_cache(maxsize=1024)
def conversion(
    units: str, calendar: str, new_units: str, new_calendar: str
) -> tuple[Fraction, Fraction] | None:
    """Return the factor and the shift that turn counts of `units` into counts of `new_units`.

    There are none between different calendars, or between months and a fixed unit such as days.
    """
    calendar, new_calendar = (_SYNONYMS.get(name.lower(), name.lower()) for name in (calendar, new_calendar))
    if (units, calendar) == (new_units, new_calendar):
        return Fraction(1), Fraction(0)
    try:
        (scale, step, epoch), (new_scale, new_step, new_epoch) = map(
            _on_scale, (units, new_units), (calendar, new_calendar)
        )
    except cf_times.Undecodable:
        return None
    if scale != new_scale:
        return None
    return Fraction(step, new_step), Fraction(epoch - new_epoch, new_step)


def _on_scale(units: str, calendar: str) -> tuple[object, int, int]:
    """Name the scale that these times lie on, and give their unit and their epoch on it."""
    unit, (year, month, day), nanoseconds = cf_times.split_units(units)
    if months := _IN_MONTHS.get(unit.lower().removesuffix("s")):
        return (day, nanoseconds), months, 12 * year + month
    if not 1 <= month <= 12:
        raise cf_times.Undecodable
    if calendar in ("standard", "proleptic_gregorian"):
        calendar, days = "real", cf_times.days_since_1970(year, month, day, is_mixed=calendar == "standard")
    elif calendar in (*_FIXED_YEARS, "julian"):
        starts = list(itertools.accumulate(_FIXED_YEARS.get(calendar, _MONTHS), initial=0))
        leap_days = (year - (month < 3)) // 4 if calendar == "julian" else 0
        days = year * starts[12] + starts[month - 1] + day + leap_days
    else:
        raise cf_times.Undecodable
    return calendar, cf_times.nanoseconds_in(unit), days * cf_times.DAY + nanoseconds
