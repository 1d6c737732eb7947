"""Operations that pick or rearrange a row's cells."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardmill.tasks.query.expressions.operations.base import (
    Array,
    Uneven,
    Value,
    absent,
    batch_axes,
    batch_axis,
    flat,
    moving,
    null_where,
    on_values,
    operation,
    same_length,
)


def _reshaped(rows: Array, change: Callable[[Array], Array]) -> Array:
    """Reshape every row. NumPy works out the shape, and words any error, on a row with no memory."""
    return rows.reshape(len(rows), *change(np.empty(rows.shape[1:], [])).shape)


operation(moving, name="reshape")(lambda a, shape: _reshaped(a, lambda row: row.reshape(shape)))
operation(moving, name="expand_dims")(lambda a, axis: _reshaped(a, lambda row: np.expand_dims(row, axis)))
operation(moving, name="ravel")(lambda a: flat(a))
operation(moving, name="flip")(lambda m, axis=None: np.flip(m, batch_axes(m, axis)))
operation(moving, name="swapaxes")(
    lambda a, axis1, axis2: a.swapaxes(batch_axis(a, axis1), batch_axis(a, axis2))
)
operation(moving, name="moveaxis")(
    lambda a, source, destination: np.moveaxis(a, batch_axes(a, source), batch_axes(a, destination))
)


@operation(moving)
def squeeze(a: Array, axis: int | Sequence[int] | None = None) -> Array:
    axes = tuple(axis) if isinstance(axis, Sequence) else axis
    return _reshaped(a, lambda row: row.squeeze(axes))


@operation(moving)
def transpose(a: Array, axes: Sequence[int] | None = None) -> Array:
    return a.transpose(0, *(batch_axes(a, None)[::-1] if axes is None else batch_axes(a, axes)))


@operation(moving)
def roll(a: Array, shift: int | Sequence[int], axis: int | Sequence[int] | None = None) -> Array:
    if axis is None:
        return np.roll(flat(a), shift, 1).reshape(a.shape)
    return np.roll(a, shift, batch_axes(a, axis))


@operation(on_values)
def pad(array: Value, pad_width: Any, mode: str = "constant", *, constant_values: float = 0) -> Value:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise ValueError("the mode must be constant, edge, reflect, symmetric or wrap")

    def padded(rows: Array) -> Array:
        widths = np.broadcast_to(pad_width, (rows.ndim - 1, 2)).tolist()
        if not len(rows):  # NumPy would step through the padding of no rows.
            return np.empty((0, *np.add(rows.shape[1:], np.sum(widths, axis=-1)).tolist()), rows.dtype)
        fill = {"constant_values": 0 if rows is array.mask else constant_values} if mode == "constant" else {}
        return np.pad(rows, [(0, 0), *widths], mode, **fill)  # type: ignore[call-overload]

    return moving(padded, array)


@operation(moving)
def index(a: Array, key: Sequence[Any]) -> Array:
    items = [
        slice(*item["slice"]) if isinstance(item, dict) else ... if item == "..." else item for item in key
    ]
    if sum(item is not None and item is not ... for item in items) >= a.ndim:
        raise IndexError(f"there are too many indices for rows of shape {a.shape[1:]}")
    # Lists of indices may send their axis to the front, so the batch's axis waits at the back.
    return np.moveaxis(np.moveaxis(a, 0, -1)[(*items, *[...] * (... not in items), slice(None))], -1, 0)


@operation(on_values, 2)
def take(a: Value, indices: Value, axis: int | None = None) -> Value:
    """Index each row by its own value of `indices`: integers, or a mask."""
    if a.absent or indices.absent:
        return absent(a.array.dtype)
    if indices.array.dtype == bool:
        if len(same_length([a.array, indices.array])[0]) != 1:
            raise Uneven
        before: list[Any] = (
            [...] if axis == -1 else [slice(None)] * (batch_axis(a.array, axis) - 1 if axis else 0)
        )
        return moving(lambda rows: rows[0][(*before, indices.array[0])][None], a)
    if indices.array.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers or bools, not {indices.array.dtype}")
    place = 1 if axis is None else batch_axis(a.array, axis)
    rank = indices.array.ndim - 1

    def pick(rows: Array) -> Array:
        rows, chosen = same_length([flat(rows) if axis is None else rows, indices.array])
        numbers = np.arange(len(rows)).reshape(len(rows), *[1] * rank)
        picked = np.moveaxis(rows, place, 1)[numbers, chosen]
        return np.moveaxis(picked, range(1, 1 + rank), range(place, place + rank))

    taken = moving(pick, a)
    if indices.mask is None:
        return taken
    later = taken.data.ndim - place - rank
    mask = indices.mask.reshape(len(indices.mask), *[1] * (place - 1), *indices.mask.shape[1:], *[1] * later)
    return null_where(taken.data, taken.nulls | mask)


def _join(join: Callable[[list[Array]], Array], arrays: Sequence[Value]) -> Value:
    if any(value.absent for value in arrays):
        return absent(np.result_type(*(value.array for value in arrays)))
    try:
        data = join(same_length([value.array for value in arrays]))
    except ValueError:
        shapes = " and ".join(str(value.array.shape[1:]) for value in arrays)
        raise ValueError(f"rows of shapes {shapes} cannot be joined along that axis") from None
    if all(value.mask is None for value in arrays):
        return Value(data)
    return Value(data, join(same_length([value.nulls for value in arrays])))


@operation(on_values, None)
def stack(arrays: Sequence[Value], axis: int = 0) -> Value:
    return _join(lambda rows: np.stack(rows, batch_axis(rows[0][:, None], axis)), arrays)


@operation(on_values, None)
def concatenate(arrays: Sequence[Value], axis: int = 0) -> Value:
    return _join(lambda rows: np.concatenate(rows, batch_axis(rows[0], axis)), arrays)


@operation(on_values)
def size(a: Value, axis: int | None = None) -> Value:
    if a.absent:
        return Value(np.zeros(1, np.int64), a.mask)
    if axis == 0 and a.array.ndim == 1 and a.array.dtype.kind == "T":  # As `len` of a text.
        return Value(np.strings.str_len(a.array), a.mask)
    cells = math.prod(a.array.shape[place] for place in batch_axes(a.array, axis))
    return Value(np.full(len(a.array), cells, np.int64))
