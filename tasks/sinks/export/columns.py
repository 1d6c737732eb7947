"""Rules about columns that several sinks share."""

from collections.abc import Mapping

import pyarrow as pa

from shardmill.storage.columns.types import (
    BYTES,
    NULL,
    SOURCE_COLUMN,
    TEXT,
    Enum,
    Scalar,
    Schema,
    Type,
    is_number,
    is_text,
    is_text_or_bytes,
    scalar,
)
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import some_of

TIMES_REMEDY = "--sink-option times=integers stores a time as the count of its unit"
_MOST_DIGITS = 38


def numpy_type(kind: Scalar | Enum) -> Type | None:
    """Widen a type to text, bytes or one that NumPy has a dtype for."""
    if isinstance(kind, Enum) or kind == NULL:
        return TEXT
    arrow, types = kind.arrow, pa.types
    if is_text_or_bytes(arrow):
        return scalar(_text_or_bytes(arrow))
    if types.is_date64(arrow):
        return scalar(pa.timestamp("ms"))
    is_time = types.is_timestamp(arrow) or types.is_duration(arrow) or types.is_date32(arrow)
    return kind if is_time or is_number(arrow) or types.is_boolean(arrow) else None


def _text_or_bytes(arrow: pa.DataType) -> pa.DataType:
    return arrow if arrow in (pa.string(), pa.binary()) else (TEXT if is_text(arrow) else BYTES).arrow


def sql_type(kind: Scalar | Enum, least_integer_bits: int, *, counts_times: bool) -> Type | None:
    """Widen a type to one that all SQL engines have: no unsigned integer, and times in microseconds.

    With `counts_times`, a time that has no such form becomes the integer that counts its units.
    """
    if isinstance(kind, Enum) or kind == NULL:
        return TEXT
    arrow = _sql_type(kind.arrow, least_integer_bits)
    if arrow is None and counts_times and pa.types.is_temporal(kind.arrow) and kind.arrow.bit_width <= 64:
        arrow = pa.type_for_alias(f"int{kind.arrow.bit_width}")
    return None if arrow is None else scalar(arrow)


def _sql_type(arrow: pa.DataType, least_integer_bits: int) -> pa.DataType | None:
    types = pa.types
    if types.is_integer(arrow):
        bits = max(least_integer_bits, arrow.bit_width * (2 if types.is_unsigned_integer(arrow) else 1))
        return pa.type_for_alias(f"int{bits}") if bits <= 64 else pa.decimal128(20, 0)
    if types.is_float16(arrow):
        return pa.float32()
    if is_text_or_bytes(arrow):
        return _text_or_bytes(arrow)
    if types.is_decimal(arrow):
        fits = 0 <= arrow.scale <= arrow.precision <= _MOST_DIGITS
        return pa.decimal128(arrow.precision, arrow.scale) if fits else None
    if types.is_date64(arrow):
        return pa.timestamp("us")
    if types.is_timestamp(arrow) and arrow.unit != "ns":
        return pa.timestamp("us", arrow.tz and "UTC")
    if types.is_map(arrow):
        key, item = (_sql_type(inner, least_integer_bits) for inner in (arrow.key_type, arrow.item_type))
        return None if key is None or item is None else pa.map_(key, item)
    return arrow if types.is_floating(arrow) or types.is_boolean(arrow) or types.is_date32(arrow) else None


def refuse_case_clash(schema: Schema, format: str) -> None:
    """Refuse columns whose names differ only in case, for a format that ignores it."""
    seen: dict[str, str] = {}
    for name in schema.names:
        if (first := seen.setdefault(name.lower(), name)) != name:
            raise UsageError(f"{format} takes the columns {first!r} and {name!r} for one: rename either")


def other_columns(held: Mapping[str, object], new: Mapping[str, object]) -> str:
    """Say how the types of a table's columns differ from those of new rows, if they do."""
    differences = [
        f"{name} is {held.get(name, 'absent')} there and {new.get(name, 'absent')} here"
        for name in {**held, **new}
        if held.get(name) != new.get(name)
    ]
    hint = f"; --sink-option source=false leaves out {SOURCE_COLUMN}" * (SOURCE_COLUMN in new.keys() - held)
    return f"it has other columns ({some_of(differences)}{hint})" if differences else ""
