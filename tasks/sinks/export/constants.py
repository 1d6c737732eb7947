"""Write the constants of a shard as JSON lines, which any program can read."""

import base64
import json
from typing import Any

import numpy as np

from shardmill.storage.columns.conform import type_of
from shardmill.storage.columns.decode import split_rows, to_numpy
from shardmill.tasks.readers.base import Constant

_MOST_SPELLED_CELLS = 1 << 16  # A larger array of numbers is written as its bytes.


def constant_line(constant: Constant) -> bytes:
    """Return a line of JSON with the constant's `source`, `name`, `type` and `value`."""
    kind = type_of(constant.value)
    (value,) = split_rows(to_numpy(constant.value, kind), 1)
    fields = {"source": constant.source, "name": constant.name, "type": str(kind), "value": json_value(value)}
    return json.dumps(fields, allow_nan=False).encode() + b"\n"


def json_value(value: Any) -> Any:
    """Convert a NumPy value to what JSON can hold exactly. What it has no form for becomes text."""
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return float(value) if np.isfinite(value) else json.dumps(value)
        case complex() | np.complexfloating():
            return {"real": json_value(value.real), "imag": json_value(value.imag)}
        case bytes():
            return {"base64": base64.b64encode(value).decode()}
        case dict():
            return {name: json_value(field) for name, field in value.items()}
        case np.ndarray() if _is_bulky(value):
            return {"dtype": value.dtype.str, "shape": value.shape, **json_value(value.tobytes())}
        case np.ndarray() if not value.ndim:
            return None if value is np.ma.masked else json_value(value[()])
        case np.ndarray() | list() | tuple():
            return [json_value(item) for item in value]
        case np.datetime64() | np.timedelta64():
            return None if np.isnat(value) else str(value)
        case np.generic() if not isinstance(value, np.longdouble):
            return json_value(value.item())
    return str(value)


def _is_bulky(values: np.ndarray) -> bool:
    return values.size > _MOST_SPELLED_CELLS and values.dtype.kind in "biufc" and not np.ma.is_masked(values)
