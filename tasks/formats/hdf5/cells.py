"""NumPy arrays of HDF5 values to Arrow columns."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns import arrays
from shardmill.storage.columns.conform import conform
from shardmill.storage.columns.encode import from_numpy, shape_rows
from shardmill.storage.columns.types import TEXT
from shardmill.tasks.formats.hdf5.names import to_text

# Turns a flat array of variable-length values or references into their cells.
Follow: TypeAlias = Callable[[NDArray[Any]], pa.Array]

_COMPLEX_NAMES = {("r", "i"), ("re", "im"), ("real", "imag"), ("real", "img"), ("real", "imaginary")}


def to_column(values: NDArray[Any], follow: Follow) -> pa.Array:
    """Make a column with one row for each index of axis 0."""
    dtype = values.dtype
    if dtype.names is not None:
        parts = _complex_parts(dtype)
        if parts and dtype == np.dtype([(name, "<f4") for name in parts.values()]):
            return from_numpy(values.view("<c8"))  # This is split faster than two fields are.
        fields = parts or {name: name for name in dtype.names}
        columns = {name: to_column(values[field], follow) for name, field in fields.items()}
        return arrays.record(columns, len(values))
    if _points_elsewhere(dtype):
        return shape_rows(follow(values.reshape(-1)), len(values), values.shape[1:])
    notes = notes_of(dtype)
    if "ending" in notes:
        return from_numpy(_without_padding(values, notes["ending"]))
    if any(isinstance(name, bytes) for name in notes.get("enum", ())):
        values = values.view(np.dtype(dtype.str, metadata={"enum": dict(enum_members(dtype))}))
    return from_numpy(_packed(values))


def paths_column(paths: list[str | None]) -> pa.Array:
    """Make the column for references to these paths. None stands for one that is null or dangles."""
    return conform(from_numpy(np.array(paths, object)), TEXT)


def notes_of(dtype: np.dtype[Any]) -> Mapping[str, Any]:
    return dtype.metadata or {}


def _points_elsewhere(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "O" or "heap" in notes_of(dtype) or "address" in notes_of(dtype)


def is_variable(dtype: np.dtype[Any]) -> bool:
    """Tell whether any part of a cell is a variable-length value or a reference."""
    dtype = dtype.base
    return _points_elsewhere(dtype) or any(is_variable(dtype[name]) for name in dtype.names or ())


def pointed_dtype(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """Return the dtype of the elements of a variable-length array, or None for any other type."""
    element = notes_of(dtype).get("heap", notes_of(dtype).get("vlen"))
    return element if isinstance(element, np.dtype) else None


def enum_members(dtype: np.dtype[Any]) -> tuple[tuple[str, int], ...]:
    """List an enum's names and codes, in the order of the codes."""
    members = notes_of(dtype).get("enum", {}).items()
    named = [(name if isinstance(name, str) else to_text(name), int(code)) for name, code in members]
    return tuple(sorted(named, key=lambda member: member[1]))


def _packed(values: NDArray[Any]) -> NDArray[Any]:
    """Copy an array member out of its compound a row at a time: NumPy is slow over short axes."""
    if values.ndim < 2 or values.flags.c_contiguous or not values[:1].flags.c_contiguous:
        return values
    rows = values.reshape(len(values), -1)
    packed = np.empty(values.shape, values.dtype)
    packed.reshape(rows.shape).view(f"V{rows[0].nbytes}")[...] = rows.view(f"V{rows[0].nbytes}")
    return packed


def _without_padding(values: NDArray[Any], ending: str) -> NDArray[Any]:
    """Return fixed-length text as HDF5 reads it: up to the first NUL, or without trailing spaces."""
    text = np.array(values, order="C")
    octets = text.view(np.uint8).reshape(-1, values.itemsize)
    if ending == "spaces":
        octets[np.logical_and.accumulate(octets[:, ::-1] == ord(" "), axis=1)[:, ::-1]] = 0
        return text
    is_nul = octets.reshape(-1) == 0
    follows_nul = is_nul[:-1] > is_nul[1:]
    follows_nul[values.itemsize - 1 :: values.itemsize] = False  # These begin the next value.
    if follows_nul.any():
        octets[np.logical_or.accumulate(octets == 0, axis=1)] = 0
    return text


def _complex_parts(dtype: np.dtype[Any]) -> dict[str, str] | None:
    """Tell which fields are `real` and `imag`, if the compound is a complex number under any spelling."""
    names = dtype.names or ()
    if len(names) != 2 or dtype[0] != dtype[1] or dtype[0].kind not in "iuf":
        return None
    for real, imag in (names, names[::-1]):
        if (real.lower(), imag.lower()) in _COMPLEX_NAMES:
            return {"real": real, "imag": imag}
    return None
