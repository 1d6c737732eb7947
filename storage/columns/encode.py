"""NumPy arrays to Arrow columns, exactly, and without a copy where the layout allows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns import arrays
from shardmill.storage.columns.conform import conform, type_of
from shardmill.storage.columns.types import LONG_DOUBLE, Type, arrow_type
from shardmill.storage.columns.unify import unify
from shardmill.storage.errors import InputError

_ARROW_TIME_UNITS = ("s", "ms", "us", "ns")
_FEW_VALUES = 100  # So few are quicker to convert one by one.


def from_numpy(values: NDArray[Any]) -> pa.Array:
    """Make a column with one row for each index of axis 0.

    Masked values and NaT become nulls. `S` text becomes bytes unless all of it is UTF-8. Integers are
    an enum if the dtype's metadata has h5py's `enum` mapping. An object array may hold text, bytes,
    None and arrays.
    """
    rows, shape = len(values), values.shape[1:]
    if values.dtype.names is not None:
        return arrays.record({name: from_numpy(values[name]) for name in values.dtype.names}, rows)
    if values.dtype.kind == "c":
        real, imag = _real_and_imaginary(values)
        return arrays.record({"real": from_numpy(real), "imag": from_numpy(imag)}, rows)
    return shape_rows(_flat(values), rows, shape)


def _real_and_imaginary(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    if (
        type(values) is not np.ndarray
        or values.dtype != "<c8"
        or not (values.size and values.flags.contiguous)
    ):
        return values.real, values.imag
    # Narrowing 64-bit words to their low halves is vectorised, and twice as fast as a strided copy.
    halves, parts = values.reshape(-1).view("<u4"), np.empty((2, values.size), "<u4")
    parts[0], parts[1, :-1], parts[1, -1] = halves.view("<u8"), halves[1:-1].view("<u8"), halves[-1]
    real, imag = parts.view("<f4").reshape(2, *values.shape)
    return real, imag


def shape_rows(cells: pa.Array, rows: int, shape: tuple[int, ...]) -> pa.Array:
    """Gather a column of cells, in C order, into rows of `shape`. `array_of` gives their type."""
    if not shape:
        return cells
    if _has_fields(cells):
        fields = zip(cells.type, cells.flatten(), strict=True)
        return arrays.record({field.name: shape_rows(child, rows, shape) for field, child in fields}, rows)
    shape, values = shape + arrays.fixed_shape(cells.type), arrays.fixed_values(cells)
    if math.prod(shape):
        return arrays.fixed_rows(values, shape)
    pieces = arrays.Pieces.uniform(values, rows, shape)
    return pieces.as_list() if len(shape) == 1 else pieces.as_ragged()


def _has_fields(cells: pa.Array) -> bool:
    return (
        pa.types.is_struct(cells.type)
        and not arrays.is_ragged(cells.type)
        and cells.type != arrow_type(LONG_DOUBLE)
    )


def element_type(dtype: np.dtype[Any]) -> Type:
    """Return the type that `from_numpy` gives a 1-D array of this dtype, taking `S` text to be UTF-8."""
    return type_of(from_numpy(np.empty(0, dtype)))


def from_rows(rows: Sequence[NDArray[Any] | None]) -> pa.Array:
    """Make a column of arrays of any shapes, stored as ragged even if the shapes happen to agree."""
    present = [row for row in rows if row is not None]
    if not present:
        return pa.nulls(len(rows))
    cells = _concatenate([row.reshape(-1) for row in present])
    absent = np.array([row is None for row in rows]) if len(present) < len(rows) else None
    return ragged_rows(cells, [() if row is None else row.shape for row in rows], absent)


def _concatenate(flat: list[NDArray[Any]]) -> pa.Array:
    if all(row.dtype == flat[0].dtype and type(row) is np.ndarray for row in flat):
        return from_numpy(np.concatenate(flat, dtype=flat[0].dtype))
    # NumPy would round int64 into float64; `unify` widens only where that is exact.
    columns = [from_numpy(row) for row in flat]
    common = unify([type_of(column) for column in columns])
    return pa.concat_arrays([conform(column, common) for column in columns])


def ragged_rows(cells: pa.Array, shapes: list[tuple[int, ...]], absent: arrays.Mask | None) -> pa.Array:
    """Gather a column of cells, in C order, into a row of each shape."""
    if _has_fields(cells):
        fields = zip(cells.type, cells.flatten(), strict=True)
        children = {field.name: ragged_rows(child, shapes, absent) for field, child in fields}
        return arrays.record(children, len(shapes), absent)
    present = np.ones(len(shapes), bool) if absent is None else ~absent
    ranks = np.array([len(shape) for shape in shapes])
    pieces = arrays.Pieces(
        cells,
        arrays.offsets_of(np.array([math.prod(shape) for shape in shapes]) * present),
        np.array([axis for shape in shapes for axis in shape], np.int64),
        arrays.offsets_of(ranks),
        absent,
    )
    return pieces.as_list() if (ranks[present] == 1).all() else pieces.as_ragged()


def _flat(values: NDArray[Any]) -> pa.Array:
    dtype = values.dtype
    if type(values) is not np.ndarray and isinstance(values, np.ma.MaskedArray):
        flat = _flat(values.data)
        absent = np.ma.getmaskarray(values).reshape(-1)
        return flat.take(with_nulls(np.arange(len(flat)), pa.int64(), absent)) if absent.any() else flat
    if dtype.metadata and "enum" in dtype.metadata and dtype.kind in "iu":
        return _enum(values.reshape(-1), dtype.metadata["enum"])
    if not dtype.isnative:
        values = values.astype(dtype.newbyteorder("="), order="C")
    match dtype.kind:
        case "f" if dtype.itemsize > 8:
            return _long_doubles(values.reshape(-1))
        case "b" | "i" | "u" | "f":
            return arrays.wrap(values)
        case "M" | "m":
            return _times(values.reshape(-1))
        case "S":
            return as_text(_padded_bytes(values.reshape(-1)))
        case "V":
            return arrays.wrap(values, pa.binary(dtype.itemsize))
    return _objects(values.reshape(-1).tolist()) if values.size or dtype.kind == "O" else texts([])


def with_nulls(values: NDArray[Any], arrow: pa.DataType, absent: arrays.Mask) -> pa.Array:
    """View flat values as an Arrow array that is null where they are `absent`."""
    buffers = [arrays.validity(absent if absent.any() else None), pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(arrow, len(values), buffers)


def _enum(codes: NDArray[Any], members: dict[str, int]) -> pa.Array:
    names = {code: name for name, code in members.items()}
    known = np.array(sorted(names), codes.dtype.newbyteorder("="))
    counts_from_zero = np.array_equal(known, np.arange(len(known)))
    if counts_from_zero and codes.min(initial=0) >= 0 and codes.max(initial=0) < len(known):
        every, indices = known, codes  # As most enums are numbered.
    else:
        strays = np.unique(codes[~np.isin(codes, known)])  # HDF5 allows them, and unwritten rows hold 0.
        every = np.concatenate([known, strays])
        order = np.argsort(every)
        indices = order[np.searchsorted(every[order], codes)]
    labels = arrays.labels(tuple(names.get(code, f"<{code}>") for code in every.tolist()))
    return pa.DictionaryArray.from_arrays(arrays.wrap(indices.astype(np.int32)), labels, safe=False)


def _times(values: NDArray[Any]) -> pa.Array:
    unit, _ = np.datetime_data(values.dtype)
    is_date = values.dtype.kind == "M" and unit in ("Y", "M", "W", "D")
    if values.dtype.kind == "m" and unit in ("Y", "M"):
        raise InputError(f"{values.dtype} has no fixed length, so Arrow cannot hold it; store it in days")
    if is_date:
        unit = "D"
    elif unit not in _ARROW_TIME_UNITS:
        unit = "ns" if unit in ("ps", "fs", "as") else "s"
    absent = np.isnat(values)
    try:
        converted = values.astype(f"{values.dtype.kind}8[{unit}]", copy=False)
        ticks = converted.view(np.int64).astype(np.int32 if is_date else np.int64, copy=False)
        exact = (ticks.astype(converted.dtype).astype(values.dtype) == values)[~absent].all()
    except OverflowError:
        exact = False
    if not exact:
        raise InputError(
            f"Arrow's times cannot hold these {values.dtype} values exactly; store them as integers"
        )
    return with_nulls(ticks, pa.from_numpy_dtype(converted.dtype), absent)


def _long_doubles(values: NDArray[Any]) -> pa.Array:
    with np.errstate(all="ignore"):
        nearest = values.astype(np.float64)
    exact = texts([_hexadecimal(value) for value in values])
    return arrays.record({"value": arrays.wrap(nearest), "exact": exact}, len(values))


def _hexadecimal(value: np.longdouble) -> str:
    """Spell a long double exactly, for C's `strtold`. Its bytes differ between processors."""
    if not np.isfinite(value):
        return str(value)
    numerator, denominator = abs(value).as_integer_ratio()
    zeros = (numerator & -numerator or 1).bit_length() - 1
    sign = "-" if np.signbit(value) else ""
    return f"{sign}0x{numerator >> zeros:x}p{zeros + 1 - denominator.bit_length()}"


def _padded_bytes(values: NDArray[Any]) -> pa.Array:
    """Convert `S` values, dropping only trailing NULs. Arrow's own conversion cuts at the first NUL."""
    count, width = len(values), values.dtype.itemsize
    if count > _FEW_VALUES and 0 < width < 256:
        cells = np.ascontiguousarray(values).view(f"V{width}")
        is_used = cells.view(np.uint8).reshape(count, width) != 0
        # Unless a NUL is within a value, each can be copied whole, over the padding of the one before.
        offsets = arrays.offsets_of(np.einsum("ij->i", is_used.view(np.uint8)))
        data = np.empty(offsets[-1] + width, np.uint8)
        np.ndarray(offsets[-1] + 1, f"V{width}", data, strides=1)[offsets[:-1]] = cells
        if data[: offsets[-1]].min(initial=1):
            return _binary(offsets, data[: offsets[-1]])
    return binaries(values.tolist())


def _binary(offsets: arrays.Integers, data: bytes | NDArray[Any]) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def as_text(binary: pa.Array) -> pa.Array:
    """Return a `large_binary` array as text if all of it is UTF-8, and unchanged if not."""
    text = binary.view(pa.large_string())
    if len(text) > _FEW_VALUES and np.frombuffer(text.buffers()[2], np.uint8).max(initial=0) < 0x80:
        return text  # Arrow would check each value by itself.
    try:
        text.validate(full=True)
    except pa.ArrowInvalid:
        return binary
    return text


def binaries(values: Sequence[bytes]) -> pa.Array:
    return _binary(arrays.offsets_of(np.fromiter(map(len, values), np.int64, len(values))), b"".join(values))


def texts(values: Sequence[str | bytes]) -> pa.Array:
    """Make a column of text, or of bytes if any value is not UTF-8. Escaped surrogates stand for bytes."""
    encoded = [text.encode(errors="surrogateescape") if isinstance(text, str) else text for text in values]
    return as_text(binaries(encoded))


def _objects(values: list[Any]) -> pa.Array:
    kinds = set(map(type, values))
    if not kinds - {type(None)}:
        return pa.nulls(len(values))
    if all(issubclass(kind, str | bytes) for kind in kinds):
        return texts(values)
    if all(issubclass(kind, np.ndarray | None) for kind in kinds):
        return from_rows(values)
    if all(issubclass(kind, str | bytes | None) for kind in kinds):
        filled = texts([value or "" for value in values])
        absent = np.array([value is None for value in values])
        return filled.take(with_nulls(np.arange(len(values)), pa.int64(), absent))
    names = ", ".join(sorted(kind.__name__ for kind in kinds))
    raise InputError(f"objects of type {names} cannot be stored; use numbers, text, bytes or arrays")
