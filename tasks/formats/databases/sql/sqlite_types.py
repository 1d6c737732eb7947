"""The types that an export declares for values that SQLite lacks, and how such a column is read back.

SQLite takes any name for a type. With TEXT or BLOB in the name, it never turns text into a number.
"""

import contextlib
import decimal
import json
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from shardmill.storage.columns.types import BYTES, TEXT, Type
from shardmill.storage.errors import InputError
from shardmill.storage.values import from_values

FLOATS = "FLOAT_BLOB"  # A REAL column would store -0.0 as 0. NaN is the text NaN.
DECIMALS = "DECIMAL_TEXT"
TIMES = "TIME_TEXT"
JSON = "JSON_TEXT"
FLOAT_ARRAYS = "JSON_TEXT FLOATS"  # NaN and the infinities are strings there.

# What a parser may raise if another program has stored other values in the column.
_MISFITS = (ValueError, TypeError, AttributeError, LookupError, ArithmeticError, RuntimeError, InputError)
_UNITS = {0: "s", 3: "ms", 6: "us", 9: "ns"}  # By the digits after the point.


def column_of(values: Sequence[Any], name: str, declared: str, hint: Type) -> pa.Array:
    """Convert a column's values. `hint` is the type that the job has for it so far."""
    if declared in _PARSERS and hint not in (TEXT, BYTES):
        with contextlib.suppress(*_MISFITS):
            return _PARSERS[declared](values, name, hint)
    return _as_stored(values, name, hint)


def _as_stored(values: Sequence[Any], name: str, hint: Type) -> pa.Array:
    """Convert values by the rules of JSON, except that a column with any blob in it is bytes."""
    if hint != BYTES:
        column = from_values(values, name, lenient=True, hint=hint)
        if column.type != TEXT.arrow or bytes not in set(map(type, values)):
            return column
    blobs = [value if value is None or type(value) is bytes else str(value).encode() for value in values]
    return from_values(blobs, name)


def _floats(values: Sequence[Any], name: str, hint: Type) -> pa.Array:
    return from_values([float(value) if value == "NaN" else value for value in values], name, hint=hint)


def _json(values: Sequence[Any], name: str, hint: Type) -> pa.Array:
    parsed = [None if value is None else json.loads(value) for value in values]
    if not all(isinstance(value, list | dict | None) for value in parsed):
        raise ValueError("an export stores only arrays and records as JSON")
    return from_values(parsed, name, lenient=True, hint=hint)


def _float_arrays(values: Sequence[Any], name: str, hint: Type) -> pa.Array:
    def bare(text: str) -> str:
        return (
            text.replace('"NaN"', "NaN").replace('"Infinity"', "Infinity").replace('"-Infinity"', "-Infinity")
        )

    return _json([value and bare(value) for value in values], name, hint)


def _decimal_type(text: str) -> pa.DataType:
    return pa.decimal128(38, -int(decimal.Decimal(text).as_tuple().exponent))


def _time_type(text: str) -> pa.DataType:
    if " " not in text:
        return pa.date32()
    return pa.timestamp(
        _UNITS[len(text.removesuffix("Z").partition(".")[2])], "UTC" if text[-1] == "Z" else None
    )


def _cast(type_of: Callable[[str], pa.DataType]) -> Callable[[Sequence[Any], str, Type], pa.Array]:
    """Make a parser that casts text to the type that the spelling of the first value shows."""

    def parse(values: Sequence[Any], name: str, hint: Type) -> pa.Array:
        text = from_values(values, name)
        if text.null_count == len(text):
            return text
        parsed = text.cast(type_of(next(value for value in values if value is not None)))
        if not parsed.cast(text.type).equals(text):
            raise ValueError("the values are not spelled alike")
        return parsed

    return parse


_PARSERS = {
    FLOATS: _floats,
    DECIMALS: _cast(_decimal_type),
    TIMES: _cast(_time_type),
    JSON: _json,
    FLOAT_ARRAYS: _float_arrays,
}
