"""Operations on each cell alone: NumPy's ufuncs, casts, choices and encodings."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np

from shardmill.tasks.query.expressions.nodes import dtype_named
from shardmill.tasks.query.expressions.operations.base import (
    NULL,
    Array,
    Value,
    aligned,
    cellwise,
    null_where,
    on_values,
    operation,
)

_LONGEST_TEXT = 1 << 24
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_DECIDED_BY = {"bitwise_or": True, "logical_or": True, "bitwise_and": False, "logical_and": False}


def _kind(data: Any) -> str:
    return Value(data).array.dtype.kind


def _ufunc(name: str, ufunc: np.ufunc) -> Callable[..., Any]:
    """Wrap a ufunc so that it refuses text and objects clearly, except to compare them or join text."""

    def apply(*operands: Any) -> Any:
        kinds = "".join(map(_kind, operands))
        if "O" in kinds and name not in _COMPARISONS:
            raise TypeError("it needs numbers, not bytes, decimals or arrays of arrays")
        if "O" in kinds:  # 1.1 is to equal the decimal that is written the same way.
            operands = tuple(Decimal(repr(each)) if type(each) is float else each for each in operands)
        if "T" not in kinds:
            return _power(*operands) if name == "power" else ufunc(*operands)
        if name in _COMPARISONS:
            return ufunc(*(_comparable(operand, kinds) for operand in operands))
        if name != "add":
            raise TypeError("it needs numbers, not text: convert the text with astype")
        if kinds != "TT":
            raise TypeError(
                "only one side is text: use astype(str) on the other to join them, or astype(float) to add"
            )
        if sum(np.strings.str_len(operand).max(initial=0) for operand in operands) > _LONGEST_TEXT:
            raise ValueError(f"the joined text would be longer than {_LONGEST_TEXT:,} characters")
        return ufunc(*(Value(operand).array for operand in operands))

    return (lambda x, /: apply(x)) if ufunc.nin == 1 else (lambda x, y, /: apply(x, y))


def _power(base: Any, exponent: Any) -> Any:
    """Raise to a power, rounding as NumPy does for one row whatever the size of the batch."""
    if not isinstance(exponent, np.ndarray):
        # Only the operator takes all of NumPy's short cuts, such as a product for 2.
        return Value(base).array ** exponent
    # For a batch of one row NumPy would take those short cuts here too, and they round differently.
    shape = np.broadcast_shapes(np.shape(base), exponent.shape)
    return np.power(base, np.broadcast_to(exponent, shape).copy())


def _comparable(operand: Any, kinds: str) -> Any:
    """Convert a constant text to the time or the bytes that it is compared with."""
    if set(kinds) - set("TMO"):
        raise TypeError("text cannot be compared with a number: quote the number, or use astype")
    if isinstance(operand, str) and kinds != "TT":
        return np.datetime64(operand) if "M" in kinds else np.array(operand.encode(), object)
    return operand


def _logic(decided_by: bool) -> Callable[..., Value]:
    """Apply `and` or `or` as SQL does: `True | null` is true and `False & null` is false."""

    def rule(function: Callable[..., Any], *operands: Value) -> Value:
        result = cellwise(function, *(operand._replace(absent=False) for operand in operands))
        if result.mask is None or result.data.dtype != bool:
            return cellwise(function, *operands) if result.mask is not None else result
        first, second = ((side.array.astype(bool) == decided_by) & ~side.nulls for side in aligned(operands))
        return null_where(np.where(first | second, decided_by, result.data), result.mask & ~(first | second))

    return rule


def _register_ufuncs() -> None:
    for ufunc in {member for member in vars(np).values() if isinstance(member, np.ufunc)}:
        if ufunc.nout == 1 and ufunc.signature is None:
            name = ufunc.__name__
            rule = _logic(_DECIDED_BY[name]) if name in _DECIDED_BY else cellwise
            operation(rule, ufunc.nin, name)(_ufunc(name, ufunc))


_register_ufuncs()
operation(cellwise, name="real")(lambda val: np.real(val))
operation(cellwise, name="imag")(lambda val: np.imag(val))
operation(cellwise, name="angle")(lambda z, deg=False: np.angle(z, deg))
operation(cellwise, name="round")(lambda a, decimals=0: np.round(a, decimals))
operation(cellwise, name="nan_to_num")(
    lambda x, *, nan=0.0, posinf=None, neginf=None: np.nan_to_num(x, True, nan, posinf, neginf)
)


@operation(on_values, 3)
def clip(a: Value, min: Value = NULL, max: Value = NULL) -> Value:
    """Limit values to a range. Here None means no bound, not a null."""
    bounds = {name: bound for name, bound in (("min", min), ("max", max)) if bound is not NULL}
    return cellwise(
        lambda x, *edges: np.clip(x, **dict(zip(bounds, edges, strict=True))), a, *bounds.values()
    )


@operation(on_values)
def astype(x: Value, dtype: str) -> Value:
    target = dtype_named(dtype)
    if x.array.dtype.kind == "c" and target.kind not in "cbT":
        raise TypeError(f"{dtype} would lose the imaginary part: take .real or abs() first")
    if x.mask is not None and x.data.dtype.kind == "T":
        x = x._replace(data=np.where(x.mask, "0", x.data))
    return cellwise(lambda data: Value(data).array.astype(target, copy=False), x)


@operation(on_values, 3)
def where(condition: Value, x: Value, y: Value) -> Value:
    condition, x, y = aligned([condition, x, y])
    # A null takes the dtype of the other choice.
    choices = [
        np.zeros((), b.array.dtype) if a.absent and _kind(a.data) == "b" else a.data
        for a, b in ((x, y), (y, x))
    ]
    if "T" in (kinds := {_kind(choice) for choice in choices}):
        if len(kinds) > 1:
            raise TypeError("one choice is text and the other is not: convert one with astype")
        choices = [Value(choice).array for choice in choices]
    elif any(type(choice) is int for choice in choices):  # NumPy would wrap 300 into a uint8 in silence.
        choices = [
            np.asarray(choice, np.result_type(*choices)) if type(choice) is int else choice
            for choice in choices
        ]
    data = np.where(condition.array, *choices)
    if condition.mask is None and x.mask is None and y.mask is None:
        return Value(data)
    return null_where(data, condition.nulls | np.where(condition.array, x.nulls, y.nulls))


@operation(on_values)
def is_null(x: Value) -> Value:
    return Value(x.nulls)


@operation(on_values, 2)
def fill_null(x: Value, value: Value) -> Value:
    return where(Value(x.nulls), value, x)


def _places(cells: Array, classes: Array) -> tuple[Array, Array]:
    """Return each cell's index in `classes`, and whether it is there at all."""
    classes = np.reshape(classes, -1)
    if classes.dtype.kind in "TU" and cells.dtype.kind == "M":
        classes = np.array(classes.tolist(), "M8")
    if classes.dtype.kind in "TU" and cells.dtype.kind == "T":
        numbers = {name: place for place, name in reversed(list(enumerate(classes.tolist())))}
        found = np.array([numbers.get(cell, -1) for cell in cells.reshape(-1).tolist()], np.int64)
        return found.reshape(cells.shape), found.reshape(cells.shape) >= 0
    if len(classes) and {classes.dtype.kind, cells.dtype.kind} & set("TUO"):
        raise TypeError("the column and the listed values must both be numbers, or both be text")
    order = np.argsort(classes, kind="stable")
    known = classes[order]
    if {classes.dtype.kind, cells.dtype.kind} == set("iu"):  # NumPy would search these as floats.
        fits = known.astype(cells.dtype) == known
        order, known = order[fits], known[fits].astype(cells.dtype)
    if not len(order):
        return np.zeros(cells.shape, np.int64), np.zeros(cells.shape, bool)
    places = order[np.searchsorted(known, cells).clip(max=len(order) - 1)]
    return places, classes[places] == cells


@operation(on_values, 2, takes_constant=True)
def isin(element: Value, test_elements: Array) -> Value:
    if element.absent:
        return Value(np.zeros(1, bool), element.mask)
    return cellwise(lambda cells: _places(Value(cells).array, test_elements)[1], element)


@operation(on_values, 2, takes_constant=True)
def index_in(x: Value, classes: Array) -> Value:
    if x.absent:
        return x._replace(data=np.zeros(1, np.int64))
    places, found = _places(x.array, classes)
    if len(strays := x.array[~(found | x.nulls)]):
        raise ValueError(
            f"{strays[:1].tolist()[0]!r} is none of the classes: add it to them, or filter it out"
        )
    return null_where(places, x.nulls)


@operation(on_values)
def one_hot(x: Value, count: int, dtype: str = "float32") -> Value:
    if x.absent:
        return x._replace(data=np.zeros(1, dtype))
    if x.array.dtype.kind not in "iu":
        raise TypeError("it needs class indices: get them with index_in")
    if len(strays := x.array[(x.array < 0) | (x.array >= count)]):
        raise ValueError(f"the index {strays[0]} is not one of {count} classes")
    hot = np.zeros((*x.array.shape, count), dtype)
    np.put_along_axis(hot, x.array[..., None].astype(np.intp), 1, axis=-1)
    return null_where(hot, x.nulls[..., None])
