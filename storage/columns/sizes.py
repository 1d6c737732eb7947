"""Tell how much memory rows will take once absent columns are filled in and dictionaries are decoded."""

import functools
import math

import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.types import Enum, Record, Scalar, Tensor, Type

MOST_BATCH_BYTES = 16 << 20  # A batch that would grow past this is cut first.

_OFFSET_BYTES = 8


@functools.lru_cache(maxsize=1024)
def least_bytes(kind: Type) -> float:
    """Count the bytes that a value of this type takes even if it is null or empty."""
    if isinstance(kind, Record):
        return sum(least_bytes(field) for _, field in kind.fields)
    if isinstance(kind, Tensor):
        return math.prod(kind.shape) * least_bytes(kind.element)
    if isinstance(kind, Scalar) and _has_fixed_width(kind.arrow):
        return 0 if pa.types.is_null(kind.arrow) else kind.arrow.bit_width / 8
    return 4 if isinstance(kind, Enum) else _OFFSET_BYTES


def _has_fixed_width(arrow: pa.DataType) -> bool:
    return pa.types.is_primitive(arrow) or isinstance(arrow, pa.FixedSizeBinaryType)


def most_rows(row_bytes: float) -> int:
    """Count the rows of this size that one batch may hold."""
    return max(1, int(MOST_BATCH_BYTES / max(1, row_bytes)))


def decoding_bytes(array: pa.Array) -> int:
    """Estimate the bytes that decoding a column's dictionaries and runs would add to it."""
    if isinstance(array, pa.DictionaryArray):
        if not len(array.dictionary):
            return 0
        places = arrays.unwrap(array.indices, array.type.index_type.to_pandas_dtype())
        return int(value_bytes(array.dictionary).take(places, mode="clip").sum())  # A null has any index.
    if isinstance(array, pa.RunEndEncodedArray):
        return len(array) * int(value_bytes(array.values).max(initial=0))
    return sum(map(decoding_bytes, children(array)))


def children(array: pa.Array) -> list[pa.Array]:
    """List a struct's fields, or the one array of a list's elements."""
    if isinstance(array, pa.StructArray):
        return [array.field(place) for place in range(array.type.num_fields)]
    return [array.values] if array.type.num_fields == 1 and hasattr(array, "values") else []


def value_bytes(values: pa.Array) -> arrays.Integers:
    """Give the size of each value: its own for text and bytes, and the mean for other types."""
    is_large = values.type in (pa.large_string(), pa.large_binary())
    if len(values) and (is_large or values.type in (pa.string(), pa.binary())):
        edges = np.frombuffer(
            values.buffers()[1], "i8" if is_large else "i4", values.offset + len(values) + 1
        )
        return np.diff(edges[values.offset :]).astype(np.int64)
    return np.full(len(values), values.nbytes // max(1, len(values)))
