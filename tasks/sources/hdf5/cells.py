"""NumPy arrays of HDF5 values to Arrow columns."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage import arrays
from shardmill.storage.encode import from_numpy, shape_rows

# Turns a flat array of variable-length values or references into their cells.
Follow: TypeAlias = Callable[[NDArray[Any]], pa.Array]

_COMPLEX_NAMES = {("r", "i"), ("re", "im"), ("real", "imag"), ("real", "img"), ("real", "imaginary")}


def to_column(values: NDArray[Any], follow: Follow) -> pa.Array:
    """A column with one row for each index of axis 0."""
    dtype = values.dtype
    if dtype.names is not None:
        fields = _complex_parts(dtype) or {name: name for name in dtype.names}
        columns = {name: to_column(values[field], follow) for name, field in fields.items()}
        return arrays.record(columns, len(values))
    if dtype.kind == "O":
        return shape_rows(follow(values.reshape(-1)), len(values), values.shape[1:])
    return from_numpy(values)


def _complex_parts(dtype: np.dtype[Any]) -> dict[str, str] | None:
    """Which fields are `real` and `imag`, if the compound is a complex number under any spelling."""
    names = dtype.names or ()
    if len(names) != 2 or dtype[0] != dtype[1] or dtype[0].kind not in "iuf":
        return None
    for real, imag in (names, names[::-1]):
        if (real.lower(), imag.lower()) in _COMPLEX_NAMES:
            return {"real": real, "imag": imag}
    return None
