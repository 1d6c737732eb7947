"""Arrow columns back to NumPy, with dtypes as stored and without a copy where the layout allows."""

import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns import arrays
from shardmill.storage.columns.arrays import allocate
from shardmill.storage.columns.conform import conform, type_of
from shardmill.storage.columns.types import (
    LONG_DOUBLE,
    List,
    Ragged,
    Record,
    Scalar,
    Tensor,
    Type,
    innermost,
    is_number,
)
from shardmill.storage.columns.unify import unify

Values: TypeAlias = NDArray[Any] | dict[str, "Values"]

_EXACT_NUMBER = re.compile(r"-?(0x[0-9a-f]+p-?[0-9]+|inf|nan)")


def to_numpy(column: pa.Array | pa.ChunkedArray, kind: Type | None = None) -> Values:
    """Convert a column to NumPy, with its rows along axis 0.

    Records are dicts of their fields. Ragged rows, text, bytes and enums come as an object array with
    None for a null. Null numbers are masked, and null times are NaT.
    """
    if isinstance(column, pa.ChunkedArray):
        column = _one_chunk(column, kind)
    kind = kind or type_of(column)
    match kind:
        case Record():
            return _record(column, kind)
        case Tensor(element, shape):
            cells = to_numpy(arrays.fixed_values(column, len(shape)), element)
            return map_values(cells, lambda flat: flat.reshape(len(column), *shape, *flat.shape[1:]))
        case List() | Ragged():
            pieces = arrays.take_apart(column, kind)
            shapes = pieces.shapes() if isinstance(kind, Ragged) else None
            cells = to_numpy(pieces.values, kind.element)
            return map_values(cells, lambda flat: _ragged_rows(flat, pieces, shapes))
        case Scalar():
            return _scalars(column)
    names = object_array([*column.dictionary.to_pylist(), None])
    return names[np.ma.filled(_scalars(column.indices), len(names) - 1)]


def map_values(values: Values, function: Callable[[NDArray[Any]], Any]) -> Any:
    """Apply a function to an array, or to every array in a dict of fields."""
    if isinstance(values, dict):
        return {name: map_values(field, function) for name, field in values.items()}
    return function(values)


def split_rows(values: Values, count: int) -> list[Any]:
    """Return an item for each of `count` rows: a dict if they are records, and None for a null number."""
    if isinstance(values, dict):
        fields = [split_rows(field, count) for field in values.values()]
        rows = zip(*fields, strict=True) if fields else [()] * count
        return [dict(zip(values, row, strict=True)) for row in rows]
    if type(values) is np.ndarray:
        return list(values)
    return [None if row is np.ma.masked else row for row in values]


def object_array(items: Iterable[Any]) -> NDArray[np.object_]:
    """Make an array with one element for each item, even if the items are arrays of equal shape."""
    return np.fromiter(items, object)


def _one_chunk(column: pa.ChunkedArray, kind: Type | None) -> pa.Array:
    if column.num_chunks == 1:
        return column.chunk(0)
    if not column.num_chunks:
        return pa.nulls(0, column.type)
    kind = kind or unify(map(type_of, column.chunks))
    # 32-bit offsets would overflow past 2 GB.
    large = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}.get(column.type)
    return pa.concat_arrays([chunk.cast(large) if large else conform(chunk, kind) for chunk in column.chunks])


def _ragged_rows(
    flat: NDArray[Any], pieces: arrays.Pieces, shapes: list[tuple[int, ...]] | None
) -> NDArray[np.object_]:
    rows = object_array(flat[start:stop] for start, stop in itertools.pairwise(pieces.offsets.tolist()))
    if pieces.absent is not None:
        rows[pieces.absent] = None
    if shapes is None:
        return rows
    return object_array(
        None if row is None else row.reshape(shape + flat.shape[1:])
        for row, shape in zip(rows, shapes, strict=True)
    )


def _scalars(column: pa.Array) -> NDArray[Any]:
    arrow, absent = column.type, arrays.missing(column)
    if is_number(arrow) or pa.types.is_boolean(arrow):
        values = arrays.unwrap(column, arrow.to_pandas_dtype())
        return values if absent is None else np.ma.MaskedArray(values, absent)
    if pa.types.is_date32(arrow):
        times = arrays.unwrap(column, np.int32).astype("M8[D]")
    elif pa.types.is_timestamp(arrow) or pa.types.is_duration(arrow):
        times = arrays.unwrap(column, f"{'M' if pa.types.is_timestamp(arrow) else 'm'}8[{arrow.unit}]")
    else:
        return object_array(column.to_pylist())
    return times if absent is None else np.where(absent, np.array("NaT", times.dtype), times)


def _record(column: pa.Array, kind: Record) -> Values:
    children = column.flatten()  # Unlike `field`, this passes the record's nulls down.
    # An input's own record may have the same two fields.
    if kind == LONG_DOUBLE and all(map(_EXACT_NUMBER.fullmatch, children[1].drop_null().to_pylist())):
        return _long_doubles(children[1])
    fields = {
        name: to_numpy(child, field) for (name, field), child in zip(kind.fields, children, strict=True)
    }
    # No complex dtype is exact for pairs of 64-bit integers, so they stay two fields.
    if kind.is_complex and str(innermost(kind.fields[0][1])) not in ("int64", "uint64"):
        return join_complex(fields["real"], fields["imag"])
    return fields


def join_complex(real: Any, imag: Any) -> Any:
    """Make complex values from their parts, which may be masked, ragged or None."""
    if real is None or imag is None:
        return None
    if real.dtype == object:
        return object_array(map(join_complex, real.flat, imag.flat)).reshape(real.shape)
    values = allocate(real.shape, np.result_type(real.dtype, np.complex64))
    set_real(values, np.asarray(real))
    values.imag = imag
    if type(real) is np.ndarray and type(imag) is np.ndarray:
        return values
    return np.ma.MaskedArray(values, np.ma.getmaskarray(real) | np.ma.getmaskarray(imag))


def set_real(values: NDArray[Any], real: NDArray[Any]) -> None:
    """Fill the real parts of complex values. This may overwrite their imaginary parts."""
    if real.dtype == np.float32:  # Widening integers fills the low halves faster than a strided copy.
        values.view(np.uint64)[...] = real.view(np.uint32)
    else:
        values.real = real


def _long_doubles(exact: pa.Array) -> NDArray[Any]:
    values = np.array([_long_double(text or "nan") for text in exact.to_pylist()], np.longdouble)
    absent = arrays.missing(exact)
    return values if absent is None else np.ma.MaskedArray(values, absent)


def _long_double(text: str) -> np.longdouble:
    digits, is_finite, exponent = text.partition("p")
    if not is_finite:
        return np.longdouble(text)
    magnitude = np.ldexp(np.longdouble(abs(int(digits, 16))), int(exponent))
    return -magnitude if text.startswith("-") else magnitude
