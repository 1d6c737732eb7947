"""Python values to Arrow columns, exactly. Arrow's own inference rounds, truncates and imports pandas."""

import datetime
import decimal
import enum
import functools
import itertools
import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.encode import binaries, from_numpy, from_rows
from shardmill.storage.columns.foreign import adopt
from shardmill.storage.columns.sizes import least_bytes, most_rows
from shardmill.storage.columns.types import MAX_COLUMNS, NULL, TEXT, List, Record, Type, scalar
from shardmill.storage.errors import InputError

MAX_DEPTH = 48  # Arrow's readers refuse more than 64 levels.
MAX_KEYS = 1000  # An object with more is a lookup table, not a record.
EXACT_IN_FLOAT = 2**53

BOOL, INT, UINT, FLOAT = map(scalar, (pa.bool_(), pa.int64(), pa.uint64(), pa.float64()))
# The types that a column of each kind tries in turn.
NUMBERS = (INT, UINT, FLOAT)
DATES = (scalar(pa.date32()), *(scalar(pa.timestamp(unit)) for unit in ("s", "ms", "us", "ns")))
CLOCKS = tuple(map(scalar, (pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns"))))

_TIMES = (datetime.datetime, datetime.date, datetime.time, datetime.timedelta)
_FAMILIES = (bool, int, float, complex, str, bytes, *_TIMES, decimal.Decimal, uuid.UUID)
_FAMILY_OF_TYPE: dict[Type, type] = {BOOL: bool, INT: int, UINT: int, FLOAT: float, TEXT: str}


class _Place(NamedTuple):
    column: str
    lenient: bool
    hint: Type
    depth: int = 0

    def inside(self, hint: Type, suffix: str = "") -> "_Place":
        if self.depth >= MAX_DEPTH:
            name = self.column.partition(".")[0]
            raise InputError(f"{name!r} is nested over {MAX_DEPTH} levels deep, which is the limit")
        return _Place(self.column + suffix, self.lenient, hint, self.depth + 1)


class _Misfit(Exception):
    """No Arrow type is exact for the values."""


def from_column(values: Any, column: str) -> pa.Array:
    """Convert a whole column: a NumPy, torch or Arrow array, a pandas or Polars series, or a sequence.

    The result may share memory with `values`. Raises `InputError` if no Arrow type is exact for them.
    """
    if is_from(values, "pandas"):
        if values.dtype == object:  # There, NaN stands for a missing value.
            return from_values([None if isinstance(v, float) and v != v else v for v in values], column)
        if not isinstance(values.dtype, np.dtype):
            return from_column(pa.array(values), column)
    elif is_arrow(values):
        whole = values if isinstance(values, pa.Array) else pa.chunked_array(values).combine_chunks()
        return adopt(batch_of({column: whole})).column(0)
    if not hasattr(values, "__array__"):
        return from_values(list(values), column)
    values = as_numpy(values)
    if values.dtype == object:
        return from_values(values.tolist(), column)
    try:
        return from_numpy(values)
    except InputError as error:
        raise InputError(f"the column {column!r} cannot be stored: {error}") from None


def is_from(value: Any, package: str) -> bool:
    """Tell whether a value's class, or one of its bases, comes from a package, without importing that."""
    return any(kind.__module__.partition(".")[0] == package for kind in type(value).__mro__)


def is_arrow(value: Any) -> bool:
    return hasattr(type(value), "__arrow_c_stream__") or hasattr(type(value), "__arrow_c_array__")


def from_values(values: Sequence[Any], column: str, *, lenient: bool = False, hint: Type = NULL) -> pa.Array:
    """Make a column with one row for each value.

    The type is `hint` if that holds them, and otherwise the least that does. Values that no one type holds
    are an error, or with `lenient` become text: JSON, but for strings.
    """
    return _column(values, _Place(column, lenient, hint))


def from_records(
    rows: Sequence[Mapping[Any, Any]], *, lenient: bool = False, hint: Record | None = None
) -> pa.RecordBatch:
    """Make a batch with one column for each key of any row, as `from_values` makes it."""
    keys, hints = _keys(rows), dict(hint.fields if hint else ())
    if len(keys) > MAX_COLUMNS:
        raise InputError(f"the rows have {len(keys):,} keys, past the limit of {MAX_COLUMNS:,} columns")
    if odd := [key for key in keys if not isinstance(key, str)]:
        raise InputError(f"the column name {odd[0]!r} is not text: rename it")
    columns = {
        key: from_values([row.get(key) for row in rows], key, lenient=lenient, hint=hints.get(key, NULL))
        for key in keys
    }
    return batch_of(columns, len(rows))


def in_chunks(rows: Sequence[Mapping[Any, Any]], hint: Type = NULL) -> Iterator[Sequence[Mapping[Any, Any]]]:
    """Cut rows into runs that each make a batch of bounded size, though a key of one row is a cell in all."""
    step = most_rows(max(8 * len(_keys(rows)), least_bytes(hint)))
    return (rows[start : start + step] for start in range(0, len(rows) or 1, step))


def settle_inferred(types: frozenset[Type]) -> Type:
    """Pick one type for a column whose types were inferred from text: the widest of a kind, or else text.

    Reading again shows whether the values fit it.
    """
    ladder = next((ladder for ladder in (NUMBERS, DATES, CLOCKS) if types <= set(ladder)), None)
    return max(types, key=ladder.index) if ladder else TEXT


def has_huge_floats(column: pa.Array) -> bool:
    """Whether any float in it is so large that a parser may have rounded an integer to make it."""
    if isinstance(column, pa.DoubleArray):
        return bool(np.count_nonzero(np.abs(arrays.unwrap(column, "f8")) >= EXACT_IN_FLOAT))
    if isinstance(column, pa.StructArray):
        return any(has_huge_floats(column.field(place)) for place in range(column.type.num_fields))
    return isinstance(column, pa.ListArray) and has_huge_floats(column.values)


def _keys(rows: Sequence[Mapping[Any, Any]]) -> dict[Any, None]:
    return dict.fromkeys(itertools.chain.from_iterable(dict.fromkeys(map(tuple, rows))))


@functools.cache
def _family(kind: type) -> type:
    if kind is type(None) or kind.__name__ in ("NaTType", "NAType"):  # The last two are pandas'.
        return type(None)
    if issubclass(kind, enum.Enum):
        return enum.Enum
    if issubclass(kind, bytearray | memoryview):
        return bytes
    if issubclass(kind, np.generic) and not issubclass(kind, str | bytes):
        return np.generic
    if plain := next((family for family in _FAMILIES if issubclass(kind, family)), None):
        return plain
    if issubclass(kind, Mapping):
        return dict
    if issubclass(kind, list | tuple | range):
        return list
    return np.ndarray if hasattr(kind, "__array__") or hasattr(kind, "__array_interface__") else kind


def _column(values: Sequence[Any], place: _Place) -> pa.Array:
    kinds = set(map(type, values))
    gaps = {kind for kind in kinds if _family(kind) is type(None)}
    families = {_family(kind) for kind in kinds - gaps}
    if not families:
        return pa.nulls(len(values))
    absent = np.array([type(value) in gaps for value in values]) if gaps else None
    present = [value for value in values if type(value) not in gaps] if gaps else values
    if place.lenient and place.hint != NULL:
        families.add({List: list, Record: dict}.get(type(place.hint)) or _FAMILY_OF_TYPE.get(place.hint, str))
    try:
        if np.ndarray in families and families <= {np.ndarray, list}:
            return _arrays(present, absent, place)
        return spread(_present(present, families, place), absent)
    except _Misfit as misfit:
        if not place.lenient:
            raise InputError(f"the column {place.column!r} {misfit}") from None
    dump = json.JSONEncoder(ensure_ascii=False, default=str).encode
    return spread(
        _texts([value if isinstance(value, str) else dump(value) for value in present], place), absent
    )


def spread(present: pa.Array, absent: arrays.Mask | None) -> pa.Array:
    """Lay out the values in order, with a null wherever `absent` is set."""
    if absent is None:
        return present
    places = np.maximum(np.cumsum(~absent) - 1, 0)
    buffers = [arrays.validity(absent), pa.py_buffer(places)]
    return present.take(pa.Array.from_buffers(pa.int64(), len(places), buffers))


def _present(values: Sequence[Any], families: set[type], place: _Place) -> pa.Array:
    if families == {np.generic} and len({value.dtype for value in values}) == 1:
        return _numpy(np.array(values))
    if np.generic in families:
        if any(isinstance(value, np.datetime64 | np.timedelta64 | np.longdouble) for value in values):
            raise _Misfit("holds NumPy values of several types: give them one dtype")
        return _column([value.item() if isinstance(value, np.generic) else value for value in values], place)
    if families <= {int, float, complex}:
        return _numbers(values, families, place.hint)
    if len(families) > 1:
        listed = " and ".join(sorted(family.__name__ for family in families))
        raise _Misfit(f"holds {listed} values, and no type is exact for all: convert them to one")
    (family,) = families
    if family is bool:
        return arrays.wrap(np.array(values, bool))
    if family is str:
        return _texts(values, place)
    if family is bytes:
        return binaries(list(map(bytes, values)))
    if family is list:
        element = place.hint.element if isinstance(place.hint, List) else NULL
        cells = _column(list(itertools.chain.from_iterable(values)), place.inside(element))
        return arrays.list_rows(cells, arrays.offsets_of(np.fromiter(map(len, values), np.int64)))
    if family is dict:
        return _records(values, place)
    if family is enum.Enum:
        return _texts([value.name for value in values], place)
    if family in _FAMILIES:
        return _through_arrow(values, family)
    raise _Misfit(f"holds {family.__name__} objects, which Arrow cannot store: convert them, or leave it out")


def _texts(values: Sequence[str], place: _Place) -> pa.Array:
    try:
        return binaries(list(map(str.encode, values))).view(pa.large_string())
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise InputError(f"the column {place.column!r} holds {half!r}, half a character: remove it") from None


def _numbers(values: Sequence[Any], families: set[type], hint: Type) -> pa.Array:
    if families == {int}:
        for dtype in (np.int64, np.uint64)[hint == UINT :]:
            try:
                return arrays.wrap(np.fromiter(values, dtype, len(values)))
            except OverflowError:
                continue
    try:
        numbers = np.array(values, complex if complex in families else float)
    except OverflowError:
        raise _Misfit("holds an integer too large for any type: convert it to text") from None
    for row in np.flatnonzero(np.abs(numbers) >= EXACT_IN_FLOAT).tolist() if int in families else ():
        if isinstance(values[row], int) and values[row] != numbers[row].item():
            raise _Misfit(f"holds {values[row]}, and no type is exact for that and its other numbers")
    return from_numpy(numbers)


def _records(values: Sequence[Mapping[Any, Any]], place: _Place) -> pa.Array:
    keys, hints = _keys(values), dict(place.hint.fields if isinstance(place.hint, Record) else ())
    if len(keys.keys() | hints) > MAX_KEYS or not all(isinstance(key, str) for key in keys):
        if place.lenient:
            raise _Misfit
        pairs = [[{"key": key, "value": item} for key, item in value.items()] for value in values]
        return _column(pairs, place)
    fields = {
        key: _column([value.get(key) for value in values], place.inside(hints.get(key, NULL), f".{key}"))
        for key in keys
    }
    return arrays.record(fields, len(values))


def as_numpy(value: Any) -> np.ndarray[Any, Any]:
    """Convert an array, nested lists, a torch tensor on any device or a Pillow image to a NumPy array."""
    if isinstance(value, list | tuple):
        return _stacked(value)
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":  # NumPy has no such type, and float32 holds it exactly.
            value = value.float()
    elif getattr(value, "mode", None) == "P":  # Its pixels are only places in a palette.
        value = value.convert()
    return np.asanyarray(value)


def _stacked(nested: Sequence[Any]) -> np.ndarray[Any, Any]:
    """Make an array of nested lists, unless NumPy would round an integer or spell a number as text."""
    array = np.asanyarray(nested)
    if array.dtype.kind in "SU" or (
        array.dtype.kind in "fc" and (np.abs(array) >= float(EXACT_IN_FLOAT)).any()
    ):
        cells = np.array(nested, object)
        try:
            _present(
                cells.ravel().tolist(), set(map(_family, map(type, cells.flat))), _Place("", False, NULL)
            )
        except _Misfit as misfit:
            raise InputError(f"a row {misfit}") from None
    return array


def _arrays(values: Sequence[Any], absent: arrays.Mask | None, place: _Place) -> pa.Array:
    try:
        rows = list(map(as_numpy, values))
        is_plain = all(type(row) is np.ndarray for row in rows)
        if len({(row.shape, row.dtype) for row in rows}) == 1 and is_plain:
            if absent is None:
                return from_numpy(np.stack(rows))
            if not rows[0].shape:
                return spread(from_numpy(np.stack(rows)), absent)
        given = iter(rows)
        return from_rows(rows if absent is None else [None if gap else next(given) for gap in absent])
    except (InputError, TypeError, ValueError) as error:
        raise InputError(f"the column {place.column!r} cannot be stored: {error}") from None


def _numpy(values: np.ndarray[Any, Any]) -> pa.Array:
    try:
        return from_numpy(values)
    except InputError as error:
        raise _Misfit(f"cannot be stored: {error}") from None


def _through_arrow(values: Sequence[Any], family: type) -> pa.Array:
    """Convert times, decimals and UUIDs, with the guards that `pa.array` lacks."""
    if family is uuid.UUID:
        return pa.ExtensionArray.from_storage(pa.uuid(), pa.array([v.bytes for v in values], pa.binary(16)))
    zones = {getattr(value, "tzinfo", None) for value in values}
    if zones != {None} and (None in zones or family is datetime.time):
        raise _Misfit(
            "holds times with a zone that Arrow cannot keep, or only some with one: give all or none"
        )
    has_nanoseconds = any(getattr(v, "nanosecond", 0) or getattr(v, "nanoseconds", 0) for v in values)
    unit = "ns" if has_nanoseconds else "us"
    try:
        if family is datetime.datetime:
            return pa.array(values, pa.timestamp(unit, zones.pop() if len(zones) == 1 else "UTC"))
        return pa.array(values, pa.duration(unit) if family is datetime.timedelta else None)
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise _Misfit(f"holds a {family.__name__} that Arrow cannot store ({error})") from None
