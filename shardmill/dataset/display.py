"""Values in few words, for terminals and notebooks."""

import html
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

_MOST_CHARACTERS = 40
_MOST_ITEMS = 3
_DIGITS = 6
_EXACT_DIGITS = 17  # Enough to tell any two float64 values apart.
_LARGEST_IN_FULL = 1e15  # A larger float may be written with an exponent.


def digits_for(values: Iterable[Any], least: int = _DIGITS) -> int:
    """Return how many significant digits show the differences between numbers that are printed together.

    Values that are not finite numbers are passed over.

    Example:
        digits_for([1700000000.0, 1700002499.5])  # 11, where 6 would print both as 1.7e+09.
    """
    numbers = {float(value) for value in values if isinstance(value, int | float) and math.isfinite(value)}
    if not (largest := max(map(abs, numbers), default=0)):
        return least
    whole, span = math.floor(math.log10(largest)) + 1, min(max(numbers) - min(numbers), largest)
    shared = whole - math.floor(math.log10(span or largest)) - 1  # Leading digits that all have alike.
    digits = max(least, shared + least - 1, whole if largest < _LARGEST_IN_FULL else 0)
    while len({f"{number:.{digits}g}" for number in numbers}) < len(numbers):
        digits += 1
    return min(digits, _EXACT_DIGITS)


def brief(value: Any, digits: int | None = None) -> str:
    """Describe a value in one short line, however large it is. `digits` is the precision of its floats."""
    text = _words(value, digits)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[: _MOST_CHARACTERS - 1]}…"


def _words(value: Any, digits: int | None) -> str:
    if value is None or value is np.ma.masked:
        return "null"
    if isinstance(value, dict):
        fields = itertools.islice(value.items(), _MOST_CHARACTERS)
        return "{" + ", ".join(f"{name}: {_words(field, digits)}" for name, field in fields) + "}"
    if isinstance(value, np.ndarray | list):
        items = list(value.flat[: _MOST_ITEMS + 1] if isinstance(value, np.ndarray) else value)
        words = [_words(item, digits) for item in items[:_MOST_ITEMS]]
        return f"[{', '.join(words + ['…'] * (len(items) > _MOST_ITEMS))}]"
    if isinstance(value, str | bytes):
        return repr(value[:_MOST_CHARACTERS])
    if isinstance(value, float | np.floating):
        # Large floats are often times, which differ only in their last digits.
        is_large = 10**_DIGITS <= abs(float(value)) < _LARGEST_IN_FULL
        return f"{value:.{digits or (15 if is_large else _DIGITS)}g}"
    if isinstance(value, np.complexfloating):
        return f"{value:.3g}"
    return str(value)


def html_table(rows: Sequence[Sequence[str]]) -> str:
    """Make an HTML table of text, whose first row is the heading."""
    lines = (
        "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
        for tag, row in zip(itertools.chain(["th"], itertools.repeat("td")), rows, strict=False)
    )
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"
