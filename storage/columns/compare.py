"""Compare columns bit for bit. To Arrow's `equals`, NaN differs from itself and -0.0 equals 0.0."""

import bisect

import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.conform import conform, type_of
from shardmill.storage.columns.types import List, Ragged, Record, Tensor, Type
from shardmill.storage.columns.unify import unify


def first_difference(left: pa.Array, right: pa.Array, kind: Type) -> int | None:
    """Find the first row in which two columns of one type and length differ."""
    if identical(left, right, kind):
        return None
    return bisect.bisect_left(
        range(len(left)), True, key=lambda row: not identical(left[: row + 1], right[: row + 1], kind)
    )


def identical(left: pa.Array, right: pa.Array, kind: Type) -> bool:
    """Tell whether two columns of this type have the same nulls, and the same bits elsewhere."""
    if (len(left), left.null_count) != (len(right), right.null_count):
        return False
    if left.null_count:
        if not np.array_equal(left.is_valid(), right.is_valid()):
            return False
        left, right = left.drop_null(), right.drop_null()
    match kind:
        case Record(fields):
            return all(identical(left.field(i), right.field(i), field) for i, (_, field) in enumerate(fields))
        case Tensor(element, shape):
            return identical(
                arrays.fixed_values(left, len(shape)), arrays.fixed_values(right, len(shape)), element
            )
        case List(element) | Ragged(element):
            ours, theirs = arrays.take_apart(left, kind), arrays.take_apart(right, kind)
            same_shapes = np.array_equal(ours.axes, theirs.axes) and np.array_equal(
                ours.axis_offsets, theirs.axis_offsets
            )
            return same_shapes and identical(ours.values, theirs.values, element)
    if pa.types.is_map(left.type):
        entries = pa.list_(left.type.field(0))  # For both, since writers name the inner parts differently.
        left, right = left.cast(entries), right.cast(entries)
        kind = unify([type_of(left), type_of(right)])
        return identical(conform(left, kind), conform(right, kind), kind)
    if pa.types.is_floating(left.type):
        bits = pa.type_for_alias(f"uint{left.type.bit_width}")
        left, right = left.view(bits), right.view(bits)
    return left.equals(right)
