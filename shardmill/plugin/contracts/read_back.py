# mypy: allow-untyped-defs
"""A script that reads exports with their format's own library, in a process that cannot import shardmill.

Its standard input is JSON: the source of a function `read(output)`, and the outputs. It prints their rows.
"""

import datetime
import decimal
import json
import os
import sys

import numpy as np
import pyarrow as pa


def comparable(value):
    """Return a value in a form that is equal for equal values, whatever library or type held them."""
    match value:
        case pa.Table() | pa.RecordBatch():
            return comparable(value.to_struct_array())
        case pa.ChunkedArray() | pa.Array() | list() | tuple():
            return [comparable(item) for item in value]
        case pa.Scalar():
            return _arrow_value(value) if value.is_valid else None
        case {"data": data, "shape": shape}:  # An array whose shape varies.
            return (
                None
                if data is None
                else np.reshape(np.array(comparable(data), object), comparable(shape)).tolist()
            )
        case dict():
            return {name: comparable(field) for name, field in value.items()}
        case np.ndarray() | np.generic() if value.dtype.kind == "c":
            return comparable({"real": value.real, "imag": value.imag})
        case np.ndarray():
            return comparable(list(value) if value.ndim else value[()])
        case datetime.date():
            return comparable(pa.scalar(value))
        case np.datetime64() | np.timedelta64():
            return None if np.isnat(value) else f"{value.astype(f'{value.dtype.kind}8[ns]').astype('i8')} ns"
        case np.generic():
            return comparable(value.item())
        case decimal.Decimal():
            return int(value) if value == int(value) else str(value.normalize())
        case float():
            return value.hex()
        case bytes():
            return list(value)
    return value


def _arrow_value(value):
    arrow = value.type
    if isinstance(arrow, pa.FixedShapeTensorType):
        return comparable(value.to_numpy())
    if pa.types.is_struct(arrow):
        return comparable(dict(value.items()))
    if isinstance(value, pa.ListScalar):
        return comparable(value.values)
    if pa.types.is_temporal(arrow) and not pa.types.is_time(arrow):
        return comparable(pa.repeat(value, 1).to_numpy(zero_copy_only=False)[0])
    return comparable(value.as_py())


if __name__ == "__main__":
    sys.modules["shardmill"] = None  # type: ignore[assignment]
    request, names = json.load(sys.stdin), dict[str, object]()
    exec(request["source"], names)  # The test's own function.
    json.dump([comparable(names["read"](output)) for output in request["outputs"]], sys.stdout)  # type: ignore[operator]
    sys.stdout.flush()
    os._exit(0)  # A library's threads, such as those that read Delta, can abort the interpreter as it ends.
