"""The values that operations work on, and the ways in which nulls pass through them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import NDArray

from shardmill.tasks.query.expressions.nodes import TEXT_DTYPE

Array: TypeAlias = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])


class Value(NamedTuple):
    """Rows of one shape along axis 0, whose length is 1 for a constant. Or a Python scalar."""

    data: Any
    mask: Array | None = None  # Of the shape of `data`: which cells are null.
    absent: bool = False  # The rows have no array at all. `data` is a null scalar of the dtype it would have.

    @property
    def array(self) -> Array:
        if isinstance(self.data, np.ndarray):
            return self.data
        return np.array([self.data], TEXT_DTYPE if isinstance(self.data, str) else None)

    @property
    def nulls(self) -> Array:
        return np.zeros(self.array.shape, bool) if self.mask is None else self.mask


NULL = Value(np.zeros(1, bool), np.ones(1, bool), absent=True)


class Uneven(Exception):
    """The result's shape depends on the values, so each row must be evaluated alone."""


class Operation(NamedTuple):
    apply: Callable[..., Value]  # Takes the operands as values, and the options by name.
    function: Callable[..., Any]  # Its parameters are those that users pass.
    operands: int | None  # How many parameters are operands. None: the first is a list of them.
    takes_constant: bool = False  # The last operand is a constant, and comes as a plain array.


OPERATIONS: dict[str, Operation] = {}
Rule: TypeAlias = Callable[..., Value]  # Given a function of arrays, then its operands and options.


def operation(
    rule: Rule, operands: int | None = 1, name: str = "", *, takes_constant: bool = False
) -> Callable[[Function], Function]:
    """Make a decorator that adds a function to `OPERATIONS`. `rule` tells how nulls pass through it."""

    def register(function: Function) -> Function:
        OPERATIONS[name or function.__name__.strip("_")] = Operation(
            functools.partial(rule, function), function, operands, takes_constant
        )
        return function

    return register


def on_values(function: Callable[..., Value], *operands: Any, **options: Any) -> Value:
    """Apply a function that handles nulls itself."""
    return function(*operands, **options)


def cellwise(function: Callable[..., Any], *operands: Value, **options: Any) -> Value:
    """Apply a function cell by cell. A cell is null where that of any operand is."""
    operands = aligned(operands)
    data = function(*(_forwards(operand.data) for operand in operands), **options)
    if not getattr(data, "ndim", 0):
        data = Value(data).array
    masks = [operand.mask for operand in operands if operand.mask is not None]
    if not masks:
        return Value(data)
    if any(operand.absent for operand in operands):
        return absent(data.dtype)
    return null_where(data, functools.reduce(np.logical_or, masks))


def moving(function: Callable[..., Array], operand: Value, /, **options: Any) -> Value:
    """Apply a function that only moves cells, and move the nulls with them."""
    if operand.absent:
        return operand
    mask = None if operand.mask is None else function(operand.mask, **options)
    return Value(function(operand.array, **options), mask)


def mixing(function: Callable[..., Array], *operands: Value, **options: Any) -> Value:
    """Apply a function that combines a row's cells, so that one null makes its whole result null."""
    if any(operand.absent for operand in operands):
        return absent(np.result_type(*(operand.array for operand in operands)))
    data = function(*(packed(operand.array) for operand in operands), **options)
    masks: list[Any] = [flat(operand.mask).any(axis=1) for operand in operands if operand.mask is not None]
    return null_where(data, lift(functools.reduce(np.logical_or, masks), data.ndim)) if masks else Value(data)


def absent(dtype: np.dtype[Any]) -> Value:
    """Make the value of rows that have no array at all."""
    return NULL._replace(data=np.zeros(1, dtype))


def null_where(data: Array, mask: Array) -> Value:
    """Make a value with these nulls, and zero under them so that no later operation fails there."""
    if not mask.any():
        return Value(data)
    data = np.where(mask, np.zeros((), data.dtype), data)
    return Value(data, np.broadcast_to(mask, data.shape))


def masked(value: Value) -> Array:
    """Convert a value to an array, which is masked if it has nulls."""
    return value.array if value.mask is None else np.ma.MaskedArray(value.data, value.mask)


def aligned(operands: Sequence[Value]) -> tuple[Value, ...]:
    """Give all rows one rank, so that their axes broadcast with each other and never with axis 0."""
    shapes = [operand.data.shape[1:] for operand in operands if isinstance(operand.data, np.ndarray)]
    if len(set(shapes)) < 2:
        return tuple(operands)
    try:
        rank = 1 + len(np.broadcast_shapes(*shapes))
    except ValueError:
        raise ValueError(f"rows of shapes {' and '.join(map(str, shapes))} do not broadcast") from None
    return tuple(
        Value(lift(data, rank), None if mask is None else lift(mask, rank), is_absent)
        if isinstance(data, np.ndarray)
        else Value(data)
        for data, mask, is_absent in operands
    )


def lift(rows: Array, ndim: int) -> Array:
    """Put axes of length 1 before each row's own, until the batch has `ndim`."""
    return rows.reshape(len(rows), *[1] * (ndim - rows.ndim), *rows.shape[1:])


def flat(rows: Array) -> Array:
    """Flatten each row."""
    return rows.reshape(len(rows), math.prod(rows.shape[1:]))


def packed(rows: Array) -> Array:
    """Lay rows out contiguously, since the order of a sum follows the layout in memory."""
    return np.require(rows, requirements=["C", "A"])


def _forwards(data: Any) -> Any:
    """Copy a reversed view, which NumPy would round differently for some numbers of rows."""
    return data.copy() if min(getattr(data, "strides", ()), default=0) < 0 else data


def same_length(arrays: Sequence[Array]) -> list[Array]:
    """Repeat constants for every row."""
    (count,) = np.broadcast_shapes(*(rows.shape[:1] for rows in arrays))
    return [np.broadcast_to(rows, (count, *rows.shape[1:])) for rows in arrays]


def batch_axes(rows: Array, axes: int | Sequence[int] | None) -> tuple[int, ...]:
    """Turn a row's axes, or None for all of them, into axes of the batch."""
    if axes is None:
        return tuple(range(1, rows.ndim))
    return tuple(axis + 1 for axis in normalize_axis_tuple(axes, rows.ndim - 1))


def batch_axis(rows: Array, axis: int) -> int:
    return batch_axes(rows, [axis])[0]
