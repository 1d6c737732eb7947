"""Check the kinds of argument that many steps take."""

import numbers
from collections.abc import Iterable
from typing import Any

from shardmill.storage.errors import UsageError
from shardmill.tasks.query.expressions.expr import Expr


def column_names(given: Any, remedy: str = "assign any expression to a column first") -> tuple[str, ...]:
    """Return the names in an argument that is one column's name or several."""
    is_several = isinstance(given, Iterable) and not isinstance(given, str | Expr)
    names = tuple(given) if is_several else (given,)
    if not all(isinstance(name, str) and name for name in names):
        raise UsageError(f"{given!r:.60} does not name columns: {remedy}")
    # A set has another order in each process, and the same call must always be the same job.
    return tuple(map(str, sorted(names) if isinstance(given, set | frozenset) else names))


def whole_number(noun: str, value: Any, least: int, most: int = 1 << 60) -> int:
    """Return an argument that must be an integer from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise UsageError(f"{noun} must be a whole number, not {value!r:.60}")
    if not least <= (number := int(value)) <= most:
        bound = f"at least {least:,}" if number < least else f"at most {most:,}"
        raise UsageError(f"{noun} must be {bound}, not {number}")
    return number
