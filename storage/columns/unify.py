"""Find the one type that holds several others exactly, whatever their order."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from shardmill.storage.columns.types import (
    BYTES,
    LONG_DOUBLE,
    NULL,
    TEXT,
    Enum,
    List,
    Ragged,
    Record,
    Scalar,
    Schema,
    Tensor,
    Type,
    is_number,
    is_text,
    is_text_or_bytes,
    nullable,
    scalar,
)
from shardmill.storage.errors import InputError

Settle: TypeAlias = Callable[[frozenset[Type]], Type | None]

_NUMBERS = [np.dtype(code) for code in ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8")]
_TIME_UNITS = ("s", "ms", "us", "ns")


class TypeConflict(InputError):
    """No type holds all of a column's values exactly."""

    def __init__(self, column: str, types: Sequence[Type]) -> None:
        self.column, self.types = column, types
        listed = " and ".join(map(str, types))
        super().__init__(
            f"{repr(column) if column else 'a column'} holds {listed}, and no type is exact for both"
        )


def unify_schemas(schemas: Iterable[Schema], settle: Settle | None = None) -> Schema:
    """Find the schema that holds all of these exactly. Columns keep the order in which they first appear."""
    return _records(list(dict.fromkeys(schemas)), settle, "")


def unify(types: Iterable[Type], settle: Settle | None = None, column: str = "") -> Type:
    """Find the type that holds all of these exactly. With none, ask `settle` or raise `TypeConflict`."""
    distinct = list(dict.fromkeys(types))
    if len(distinct) == 1:
        return distinct[0]
    if NULL in distinct:
        return nullable(unify([kind for kind in distinct if kind != NULL], settle, column))
    if arrays := [kind for kind in distinct if isinstance(kind, Tensor | List | Ragged)]:
        settled = settle(frozenset(distinct)) if settle and arrays != distinct else None
        return settled or _arrays(distinct, settle, column)
    records = [kind for kind in distinct if isinstance(kind, Record) and kind != LONG_DOUBLE]
    if len(records) == len(distinct) and len({record.is_complex for record in records}) == 1:
        return _records(records, settle, f"{column}.")
    common = _enums(distinct) or _scalars(distinct) or (settle and settle(frozenset(distinct)))
    if not common:
        raise TypeConflict(column, distinct)
    return common


def _records(records: list[Record], settle: Settle | None, prefix: str) -> Record:
    found: dict[str, list[Type]] = {}
    for record in records:
        for name, kind in record.fields:
            found.setdefault(name, []).append(kind)
    return Record.of(
        {
            name: unify(kinds if len(kinds) == len(records) else [*kinds, NULL], settle, prefix + name)
            for name, kinds in found.items()
        }
    )


def _arrays(types: list[Type], settle: Settle | None, column: str) -> Type:
    """Unify types of which some are arrays. A single value counts as an array of rank 0."""
    elements = [kind.element if isinstance(kind, Tensor | List | Ragged) else kind for kind in types]
    try:
        element = unify(elements, settle, column)
    except TypeConflict:
        raise TypeConflict(column, types) from None
    shapes = {kind.shape if isinstance(kind, Tensor) else None for kind in types}
    if len(shapes) == 1 and (shape := shapes.pop()):
        return Tensor(element, shape)
    return List(element) if all(isinstance(nullable(kind), List) for kind in types) else Ragged(element)


def _enums(types: list[Type]) -> Enum | None:
    enums = sorted((kind for kind in types if isinstance(kind, Enum)), key=lambda e: (-len(e.names), e.names))
    if len(enums) < len(types):
        return None
    return Enum(tuple(dict.fromkeys(name for enum in enums for name in enum.names)))


def _scalars(types: list[Type]) -> Scalar | None:
    if not all(isinstance(kind, Scalar | Enum) for kind in types):
        return None
    arrows = [kind.arrow if isinstance(kind, Scalar) else pa.string() for kind in types]
    if all(map(is_number, arrows)):
        dtypes = [np.dtype(arrow.to_pandas_dtype()) for arrow in arrows]
        exact = (wide for wide in _NUMBERS if all(_holds(wide, narrow) for narrow in dtypes))
        return next((scalar(pa.from_numpy_dtype(wide)) for wide in exact), None)
    if all(map(is_text, arrows)):
        return TEXT
    if all(map(is_text_or_bytes, arrows)):
        return BYTES
    # A time too far off for the finer unit fails its file when it is converted.
    if all(map(pa.types.is_duration, arrows)) or (
        all(map(pa.types.is_timestamp, arrows)) and len({arrow.tz for arrow in arrows}) == 1
    ):
        return scalar(max(arrows, key=lambda arrow: _TIME_UNITS.index(arrow.unit)))
    return None


def _holds(wide: np.dtype[np.generic], narrow: np.dtype[np.generic]) -> bool:
    # NumPy calls int64 to float64 safe, though it rounds.
    rounds = wide.kind == "f" and narrow.kind != "f" and narrow.itemsize == 8
    return bool(np.can_cast(narrow, wide)) and not rounds
