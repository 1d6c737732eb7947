"""Convert between Arrow columns and the values that operations work on."""

from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.conform import type_of
from shardmill.storage.columns.decode import to_numpy
from shardmill.storage.columns.encode import from_numpy
from shardmill.storage.columns.types import (
    NULL,
    TEXT,
    Enum,
    List,
    Ragged,
    Record,
    Scalar,
    Tensor,
    Type,
    is_text_or_bytes,
)
from shardmill.storage.columns.unify import TypeConflict, unify
from shardmill.tasks.query.errors import suggest
from shardmill.tasks.query.expressions.jagged import Jagged
from shardmill.tasks.query.expressions.nodes import TEXT_DTYPE
from shardmill.tasks.query.expressions.operations.base import Value, absent, masked, null_where


def decode(column: pa.Array) -> Value | Jagged:
    """Convert a column to an operand."""
    kind = type_of(column)
    if kind == NULL:
        return absent(np.dtype(bool))
    if isinstance(kind, List | Ragged):
        pieces = arrays.take_apart(column, kind)
        return Jagged(_dense(pieces.values), pieces)
    if isinstance(kind, Record) and kind.is_complex and isinstance(part := kind.fields[0][1], List | Ragged):
        real, imag = (arrays.take_apart(field, part) for field in column.flatten())
        return Jagged(
            _dense(arrays.record({"real": real.values, "imag": imag.values}, len(real.values))), real
        )
    return _dense(column)


def _dense(column: pa.Array) -> Value:
    """Decode a column whose rows have one shape, with its nulls as a mask."""
    kind = type_of(column)
    if kind == NULL:
        return Value(np.zeros(len(column), bool), np.ones(len(column), bool))
    if isinstance(kind, Enum):  # Decoding the few names beats decoding every row.
        names = np.array([*column.dictionary.to_pylist(), ""], TEXT_DTYPE)
        numbers = _dense(column.indices)
        return Value(names[np.where(numbers.nulls, -1, numbers.data)], numbers.mask)
    values = to_numpy(column, kind)
    if isinstance(values, dict):
        raise TypeError(
            f"it is a struct, {kind}: choose one of its fields, as in x[{next(iter(values), '')!r}]"
        )
    if type(values) is not np.ndarray:
        return null_where(np.ma.getdata(values), np.ma.getmaskarray(values))
    if values.dtype.kind in "mM":
        return null_where(values, np.isnat(values))
    if values.dtype != object:
        return Value(values)
    is_whole = not column.null_count and not isinstance(kind, Tensor)
    nulls = (
        np.zeros(1, bool)
        if is_whole
        else np.array([cell is None for cell in values.flat], bool).reshape(values.shape)
    )
    if _is_text(kind.element if isinstance(kind, Tensor) else kind):
        return null_where(values.astype(TEXT_DTYPE), nulls)
    if not nulls.any():
        return Value(values)
    values[nulls] = _blank(column.type if isinstance(kind, Scalar) else pa.null())  # None cannot be compared.
    return Value(values, nulls)


def _blank(arrow: pa.DataType) -> Decimal | bytes | None:
    return Decimal(0) if pa.types.is_decimal(arrow) else b"" if is_text_or_bytes(arrow) else None


def _is_text(cell: Type) -> bool:
    try:
        return cell != NULL and unify([cell, TEXT]) == TEXT
    except TypeConflict:
        return False


def encode(value: Value, count: int) -> pa.Array:
    """Convert a result to a column of `count` rows."""
    if value.absent:
        return pa.nulls(count)
    return from_numpy(masked(repeated(value, count)))


def repeated(value: Value, count: int) -> Value:
    """Repeat a constant for each of `count` rows."""
    if value.absent or len(value.array) == count:
        return value._replace(data=value.array)
    return Value(value.array.repeat(count, 0), None if value.mask is None else value.mask.repeat(count, 0))


def field_of(column: pa.Array, name: str) -> pa.Array:
    """Take one field of a column of records, or of ragged arrays of records."""
    kind = type_of(column)
    if isinstance(kind, List | Ragged) and isinstance(kind.element, Record):
        pieces = arrays.take_apart(column, kind)
        pieces = pieces._replace(values=field_of(pieces.values, name))
        return pieces.as_list() if isinstance(kind, List) else pieces.as_ragged()
    if kind == NULL:
        return column
    names = kind.names if isinstance(kind, Record) else ()
    if name not in names:
        raise TypeError(f"{kind} has no field {name!r}: {suggest(name, names) or 'see df.schema'}")
    return column.flatten()[names.index(name)] if column.null_count else column.field(names.index(name))


def take_value(value: Value, rows: Any) -> Value:
    """Index the rows of a value and of its nulls."""
    if value.absent:
        return value
    return Value(value.data[rows], None if value.mask is None else value.mask[rows])
