"""The parts of a date or time, such as its hour. Those of a time with a zone are in UTC."""

import functools
from collections.abc import Callable

import numpy as np

from shardmill.tasks.query.expressions.operations.base import Array, Value, cellwise, on_values, operation


def _within(times: Array, unit: str, period: str) -> Array:
    """Count the whole units since the start of each time's period, such as the hours since midnight."""
    return (times.astype(f"M8[{unit}]") - times.astype(f"M8[{period}]")).astype(np.int64)


PARTS: dict[str, Callable[[Array], Array]] = {
    "year": lambda times: times.astype("M8[Y]").astype(np.int64) + 1970,
    "month": lambda times: _within(times, "M", "Y") + 1,
    "day": lambda times: _within(times, "D", "M") + 1,
    "hour": lambda times: _within(times, "h", "D"),
    "minute": lambda times: _within(times, "m", "h"),
    "second": lambda times: _within(times, "s", "m"),
    "dayofyear": lambda times: _within(times, "D", "Y") + 1,
    "dayofweek": lambda times: (times.astype("M8[D]").astype(np.int64) + 3) % 7,  # Monday is 0.
}


def _part(name: str, times: Value) -> Value:
    if times.absent:
        times = times._replace(data=np.zeros(1, "M8[s]"))
    if times.array.dtype.kind != "M":
        raise TypeError(f"it needs a date or time, not {times.array.dtype}: use astype('datetime64[s]')")
    return cellwise(PARTS[name], times)


for _name in PARTS:
    operation(on_values, name=_name)(functools.partial(_part, _name))
