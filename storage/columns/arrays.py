"""Take Arrow columns of arrays apart into flat values and shapes, and put them together again."""

import functools
import itertools
import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from shardmill.storage.columns.types import List, Ragged, Tensor, TensorEncoding, is_number

Integers: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]

_POOLED_BYTES = 64 << 10


def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Make an empty array in Arrow's pool, which reuses memory that `malloc` would fault in again."""
    dtype = np.dtype(dtype)
    nbytes = math.prod(shape) * dtype.itemsize
    is_pooled = nbytes >= _POOLED_BYTES and not dtype.hasobject
    return np.ndarray(shape, dtype, pa.allocate_buffer(nbytes) if is_pooled else None)


def wrap(values: NDArray[Any], arrow: pa.DataType | None = None) -> pa.Array:
    """View native numbers or bools as a flat Arrow array, without a copy if they are contiguous.

    `pa.array` would do, but its first call imports pandas, which takes longer than a small job.
    """
    if values.dtype == np.bool_:
        arrow, data = pa.bool_(), np.packbits(values.reshape(-1), bitorder="little")
    else:
        is_usable = values.flags.c_contiguous and values.flags.aligned
        arrow, data = arrow or pa.from_numpy_dtype(values.dtype), values if is_usable else values.copy()
    return pa.Array.from_buffers(arrow, values.size, [None, pa.py_buffer(data)])


def unwrap(array: pa.Array, dtype: np.dtype[Any] | type | str) -> NDArray[Any]:
    """View a flat array of fixed width as NumPy values. Only bools are copied, and nulls hold anything."""
    if not len(array):
        return np.empty(0, dtype)
    if pa.types.is_boolean(array.type):
        return _bits(array.buffers()[1], array.offset, len(array))
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * np.dtype(dtype).itemsize)


def take(array: pa.Array, rows: Integers) -> pa.Array:
    """Do as `array.take`, without the 20 ms that importing all of `pyarrow.compute` costs."""
    from pyarrow._compute import call_function

    return call_function("take", [array, wrap(rows)])


def _bits(buffer: pa.Buffer, offset: int, count: int) -> Mask:
    packed = np.frombuffer(buffer, np.uint8)[offset // 8 : (offset + count + 7) // 8]
    return np.unpackbits(packed, bitorder="little")[offset % 8 : offset % 8 + count].view(np.bool_)


def missing(array: pa.Array) -> Mask | None:
    """Mark the rows that are null. Return None if none is."""
    if not array.null_count:
        return None
    bitmap = array.buffers()[0]
    return np.ones(len(array), bool) if bitmap is None else ~_bits(bitmap, array.offset, len(array))


def validity(absent: Mask | None) -> pa.Buffer | None:
    return None if absent is None else pa.py_buffer(np.packbits(~absent, bitorder="little"))


def offsets_of(sizes: NDArray[Any]) -> Integers:
    """Return where each of these sizes starts if they follow one another, and then where the last ends."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


@functools.lru_cache(maxsize=256)
def labels(names: tuple[str, ...]) -> pa.Array:
    """Make the dictionary of an enum or of `_source`."""
    encoded = [name.encode(errors="backslashreplace") for name in names]
    offsets = offsets_of(np.array([len(name) for name in encoded], np.int64)).astype(np.int32)
    return pa.Array.from_buffers(
        pa.string(), len(names), [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    )


def record(fields: dict[str, pa.Array], length: int, absent: Mask | None = None) -> pa.Array:
    """Make a struct column, which is null in the `absent` rows."""
    arrow = pa.struct([(name, field.type) for name, field in fields.items()])
    return pa.Array.from_buffers(arrow, length, [validity(absent)], children=list(fields.values()))


def fixed_rows(values: pa.Array, shape: tuple[int, ...], tensors: TensorEncoding = "arrow") -> pa.Array:
    """Group flat values into rows of one shape, which has no zero in it."""
    if tensors == "arrow" and len(shape) > 1 and is_number(values.type):
        storage = pa.FixedSizeListArray.from_arrays(values, math.prod(shape))
        return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(values.type, shape), storage)
    for size in reversed(shape):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values


def list_rows(values: pa.Array, offsets: Integers, absent: Mask | None = None) -> pa.Array:
    buffers = [validity(absent), pa.py_buffer(np.ascontiguousarray(offsets, np.int64))]
    return pa.Array.from_buffers(pa.large_list(values.type), len(offsets) - 1, buffers, children=[values])


class Pieces(NamedTuple):
    """A column of arrays, whatever its encoding."""

    values: pa.Array  # Every element of every row, in C order.
    offsets: Integers  # Row `i` is `values[offsets[i]:offsets[i + 1]]`.
    axes: Integers  # The lengths of every row's axes, one row after another.
    axis_offsets: Integers  # Row `i` has the shape `axes[axis_offsets[i]:axis_offsets[i + 1]]`.
    absent: Mask | None = None  # Absent rows have no values.

    @classmethod
    def uniform(cls, values: pa.Array, rows: int, shape: tuple[int, ...]) -> "Pieces":
        edges = np.arange(rows + 1, dtype=np.int64)
        return cls(
            values, edges * math.prod(shape), np.tile(np.array(shape, np.int64), rows), edges * len(shape)
        )

    def shapes(self) -> list[tuple[int, ...]]:
        axes, edges = self.axes.tolist(), self.axis_offsets.tolist()
        return [tuple(axes[start:stop]) for start, stop in itertools.pairwise(edges)]

    def as_list(self) -> pa.Array:
        return list_rows(self.values, self.offsets, self.absent)

    def as_ragged(self) -> pa.Array:
        rows = len(self.offsets) - 1
        buffers = [None, pa.py_buffer(self.axis_offsets.astype(np.int32))]
        shapes = pa.Array.from_buffers(pa.list_(pa.int64()), rows, buffers, children=[wrap(self.axes)])
        return record({"data": list_rows(self.values, self.offsets), "shape": shapes}, rows, self.absent)


def fixed_shape(arrow: pa.DataType) -> tuple[int, ...]:
    """Return the shape that a type fixes for its rows, which is empty if it fixes none."""
    if isinstance(arrow, pa.FixedShapeTensorType):
        return tuple(arrow.shape[axis] for axis in arrow.permutation or range(len(arrow.shape)))
    if pa.types.is_fixed_size_list(arrow):
        return (arrow.list_size, *fixed_shape(arrow.value_type))
    return ()


def is_list(arrow: pa.DataType) -> bool:
    return isinstance(arrow, pa.ListType | pa.LargeListType) and not pa.types.is_map(arrow)


def is_ragged(arrow: pa.DataType) -> bool:
    return (
        pa.types.is_struct(arrow)
        and [field.name for field in arrow] == ["data", "shape"]
        and pa.types.is_large_list(arrow[0].type)
        and pa.types.is_list(arrow[1].type)
        and arrow[1].type.value_type == pa.int64()
    )


def _children(array: pa.Array) -> pa.Array:
    """Return the values one level below fixed-size rows, without those of null rows."""
    if isinstance(array.type, pa.FixedShapeTensorType):
        values, order = _children(array.storage), array.type.permutation
        if order:
            places = np.arange(len(values)).reshape(-1, *array.type.shape)
            return values.take(wrap(places.transpose(0, *(axis + 1 for axis in order))))
        return values
    if array.null_count:
        return array.flatten()
    size = array.type.list_size  # `flatten` would import pyarrow.compute, which is slow to load.
    return array.values.slice(array.offset * size, len(array) * size)


def fixed_values(array: pa.Array, rank: int | None = None) -> pa.Array:
    """Return the flat values under fixed-size rows, going down `rank` axes or all of them."""
    left = len(fixed_shape(array.type)) if rank is None else rank
    while left > 0:
        left -= len(array.type.shape) if isinstance(array.type, pa.FixedShapeTensorType) else 1
        array = _children(array)
    return array


def _list_values(array: pa.Array) -> tuple[pa.Array, Integers]:
    if not len(array):
        return array.values.slice(0, 0), np.zeros(1, np.int64)
    offsets = unwrap(array.offsets, "i8" if pa.types.is_large_list(array.type) else "i4").astype(np.int64)
    if (absent := missing(array)) is not None:
        return array.flatten(), offsets_of(np.where(absent, 0, np.diff(offsets)))
    return array.values.slice(offsets[0], offsets[-1] - offsets[0]), offsets - offsets[0]


def take_apart(array: pa.Array, kind: Tensor | List | Ragged) -> Pieces:
    """Decode a column whose type, by `type_of`, is `kind`."""
    absent = missing(array)
    if is_ragged(array.type):
        data, shapes = array.flatten()
        axes, axis_offsets = _list_values(shapes)
        return Pieces(*_list_values(data), unwrap(axes, np.int64), axis_offsets, absent)
    if is_list(array.type):
        values, offsets = _list_values(array)
        return Pieces(values, offsets, np.diff(offsets), np.arange(len(array) + 1), absent)
    shape = fixed_shape(array.type)[: 1 if isinstance(kind, List) else None]
    if isinstance(kind, Tensor):
        shape = kind.shape
    pieces = Pieces.uniform(fixed_values(array, len(shape)), len(array), shape)
    if absent is None:
        return pieces
    return pieces._replace(offsets=offsets_of(~absent * math.prod(shape)), absent=absent)
