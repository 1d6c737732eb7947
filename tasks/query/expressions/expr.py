"""Build expressions with Python's operators, NumPy's functions and the methods of an array."""

from __future__ import annotations

import contextlib
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.steps import Call, Column, Literal, Node
from shardmill.tasks.query.errors import suggest
from shardmill.tasks.query.expressions.describe import describe
from shardmill.tasks.query.expressions.nodes import MAX_DEPTH, MAX_NODES, literal
from shardmill.tasks.query.expressions.operations import OPERATIONS
from shardmill.tasks.query.expressions.operations.times import PARTS
from shardmill.tasks.query.expressions.spellings import (
    ALIASES,
    CLIP_KEYWORDS,
    FRAME_REMEDIES,
    METHODS,
    REMEDIES,
)

_SPREAD = ("reshape", "transpose", "permute")  # As methods, these take a shape or its numbers.
_USE_A_FUNCTION = "do that in a batch function"


def _forward(name: str) -> Callable[..., Expr]:
    return lambda *operands: call(name, *operands)


def _both(name: str) -> tuple[Callable[..., Expr], Callable[..., Expr]]:
    return _forward(name), lambda right, left: call(name, left, right)


class Expr:
    """A value for every row, not yet computed. What is done to it means what NumPy means on one row."""

    __slots__ = ("_depth", "_lineage", "_node", "_size")

    def __init__(self, node: Node, operands: Sequence[Expr] = (), lineage: tuple[Any, ...] = ()) -> None:
        """`lineage` is the input and the first steps of the frame that a column was taken from."""
        self._node = node
        self._depth: int = 1 + max((operand._depth for operand in operands), default=0)
        self._size: int = 1 + sum(operand._size for operand in operands)
        if self._depth > MAX_DEPTH or self._size > MAX_NODES:
            raise UsageError(
                f"an expression may nest {MAX_DEPTH} deep and have {MAX_NODES:,} terms: "
                "assign a part of it to a column, and use that"
            )
        self._lineage: tuple[Any, ...] = max([lineage, *(operand._lineage for operand in operands)], key=len)
        for operand in operands:
            check_lineage(operand, self._lineage)

    __add__, __radd__ = _both("add")
    __sub__, __rsub__ = _both("subtract")
    __mul__, __rmul__ = _both("multiply")
    __truediv__, __rtruediv__ = _both("divide")
    __floordiv__, __rfloordiv__ = _both("floor_divide")
    __mod__, __rmod__ = _both("remainder")
    __pow__, __rpow__ = _both("power")
    __matmul__, __rmatmul__ = _both("matmul")
    __and__, __rand__ = _both("bitwise_and")
    __or__, __ror__ = _both("bitwise_or")
    __xor__, __rxor__ = _both("bitwise_xor")
    __lshift__, __rlshift__ = _both("left_shift")
    __rshift__, __rrshift__ = _both("right_shift")
    __lt__, __gt__ = _forward("less"), _forward("greater")
    __le__, __ge__ = _forward("less_equal"), _forward("greater_equal")
    __neg__, __pos__ = _forward("negative"), _forward("positive")
    __abs__, __invert__, __round__ = _forward("absolute"), _forward("invert"), _forward("round")

    def __eq__(self, other: object) -> Expr:  # type: ignore[override]
        return self.is_null() if other is None else call("equal", self, other)

    def __ne__(self, other: object) -> Expr:  # type: ignore[override]
        return ~self.is_null() if other is None else call("not_equal", self, other)

    @property
    def shape(self) -> _Shape:
        return _Shape(self)

    def __getattr__(self, name: str) -> Any:
        """`real`, `imag`, `size` and `T`; any function as a method; or else a struct's field."""
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("real", "imag", "size", "T"):
            return call("transpose" if name == "T" else name, self)
        return self if name == "str" else _Member(self, name)  # As in pandas: `x.str.lower()`.

    def __getitem__(self, key: Any) -> Expr:
        if isinstance(key, str):
            return Expr(Call("field", (self._node,), {"name": key}), [self])
        items = key if isinstance(key, tuple) else (key,)
        if not any(isinstance(item, Expr) for item in items):
            return call("index", self, [_index_item(item) for item in items])
        *before, last = items
        if all(isinstance(item, slice) and item == slice(None) for item in before):
            return call("take", self, last, axis=len(before))
        if len(before) == 1 and before[0] is ...:
            return call("take", self, last, axis=-1)
        raise UsageError("a column can index only one axis at a time, as in x[i] or x[:, i]: index in turn")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Expr:
        return call(
            ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}", *inputs, **options
        )

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Expr:
        is_namesake = function.__module__.endswith("scimath")  # Its `sqrt` and `log` are not the ufuncs.
        return call("emath." * is_namesake + function.__name__, *arguments, **options)

    def __bool__(self) -> NoReturn:
        raise UsageError(
            f"`{self!r}` has a value for each row, so `if`, `and`, `or` and `not` cannot use it: "
            "keep rows with df[condition], choose values with np.where, and combine conditions "
            "with &, | and ~, as in (df.a > 0) & (df.b < 5)"
        )

    def __format__(self, _: str) -> NoReturn:
        raise UsageError(
            f"`{self!r}` has a value for each row, so an f-string cannot hold it: join text with +, as in "
            "'data/' + df['id'].astype(str), or add !r to print the expression itself"
        )

    def __call__(self, *arguments: Any, **options: Any) -> Expr:
        remedy = FRAME_REMEDIES.get(repr(self), "see help(shardmill.Frame)")
        raise UsageError(f"frames have no method {self!r}, so that names a column: {remedy}")

    def _no_values(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(
            f"`{self!r}` has no values until its frame runs: see some with df.head(), count a row's with "
            f".size or .shape[0], index a table with shardmill.frame.constant(table)[column], "
            f"or {_USE_A_FUNCTION}"
        )

    __iter__ = __len__ = __array__ = __float__ = __int__ = __contains__ = __setitem__ = _no_values

    def __repr__(self) -> str:
        return describe(unbound(self._node, lambda _: True))


class _Member(Expr):
    """An attribute of an expression: a struct's field or, if it is called, a method."""

    __slots__ = ("_name", "_owner")

    def __init__(self, owner: Expr, name: str) -> None:
        super().__init__(Call("field", (owner._node,), {"name": name}), [owner])
        self._owner, self._name = owner, name

    def __getattr__(self, name: str) -> Any:
        is_part = name in PARTS and self._name == "dt"  # As in pandas: `t.dt.hour`.
        return call(name, self._owner) if is_part else super().__getattr__(name)

    def __call__(self, *arguments: Any, **options: Any) -> Expr:
        if method := METHODS.get(self._name):
            _bound(self._name, method, (self._owner, *arguments), options)
            return method(self._owner, *arguments, **options)
        if self._name in _SPREAD and len(arguments) > 1:
            arguments = (arguments,)
        return call(self._name, self._owner, *arguments, **options)


class _Shape:
    """What `x.shape` gives: the length of one axis can be asked of it."""

    def __init__(self, owner: Expr) -> None:
        self._owner = owner

    def __getitem__(self, axis: int) -> Expr:
        return call("size", self._owner, axis)

    def __iter__(self) -> NoReturn:
        raise UsageError(
            "a row's shape is not known until its frame runs: ask for one axis, as in x.shape[0]"
        )


def col(name: str) -> Expr:
    """Name a column of whichever frame uses the expression. `_source` is the row's origin."""
    if not isinstance(name, str):
        raise UsageError(f"a column is named by text, as in col('obs/qpos'), not by {name!r}")
    return Expr(Column(name))


def row_index(lineage: tuple[Any, ...] = ()) -> Expr:
    """Make the expression for a row's index in its source."""
    return Expr(Call("row_index"), lineage=lineage)


def as_expression(value: Any) -> Expr:
    """Wrap a constant, or stack a list that holds expressions. An expression stays as it is."""
    if isinstance(value, list | tuple) and any(isinstance(item, Expr) for item in value):
        return call("stack", value)
    return value if isinstance(value, Expr) else Expr(literal(value))


def call(function: str, /, *arguments: Any, **keywords: Any) -> Expr:
    """Make the expression that applies a function, by any of its names, to arguments."""
    name = _canonical(function)
    operation = OPERATIONS[name]
    if name == "clip":
        keywords = {CLIP_KEYWORDS.get(key, key): value for key, value in keywords.items()}
    elif name == "astype":
        keywords.pop("copy", None)
    parameters, given = _bound(function, operation.function, arguments, keywords)
    values = [given.pop(key, None) for key in parameters[: operation.operands or 1]]
    if operation.operands is None:
        if not isinstance(values[0], list | tuple) or not values[0]:
            raise UsageError(f"{function} takes a list of columns, as in {function}([a, b])")
        values = list(values[0])
    if operation.takes_constant and isinstance(values[-1], set | frozenset):
        values[-1] = sorted(values[-1])
    operands = [as_expression(value) for value in values]
    if operation.takes_constant and not isinstance(operands[-1]._node, Literal):
        raise UsageError(
            f"{function} takes a list of constants, not a column: "
            "to look within a row, write x.contains(text) or (x == value).any()"
        )
    options = {
        key: dtype_name(value) if key == "dtype" and value is not None else _option(value, key)
        for key, value in given.items()
    }
    return Expr(Call(name, tuple(operand._node for operand in operands), options), operands)


def _bound(
    name: str, function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]
) -> tuple[list[str], dict[str, Any]]:
    """Match arguments to a function, and return its parameters and the arguments by name."""
    signature = inspect.signature(function)
    try:
        return list(signature.parameters), signature.bind(*arguments, **keywords).arguments
    except TypeError as error:
        raise UsageError(f"{name} takes ({', '.join(signature.parameters)}): {error}") from None


def _canonical(function: str) -> str:
    """Return the name under which a function is among the operations, or raise `UsageError`."""
    ufunc = vars(np).get(function)
    name = ufunc.__name__ if isinstance(ufunc, np.ufunc) else ALIASES.get(function, function)
    if name not in OPERATIONS:
        remedy = f"write it as a method, x.{name}(...)" if name in METHODS else REMEDIES.get(name)
        remedy = remedy or suggest(name, OPERATIONS, 0.75) or _USE_A_FUNCTION
        raise UsageError(f"expressions have no function {function!r}: {remedy}")
    return name


def dtype_name(value: Any) -> str:
    """Return the name that a step records for a dtype, or raise `UsageError`."""
    if isinstance(value, Expr) and isinstance(value._node, Column):  # Parsed from `astype(float32)`.
        value = value._node.name
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        if isinstance(value, str | type | np.dtype) and (dtype := np.dtype(value)).kind in "biufcmMUT":
            return "str" if dtype.kind in "UT" else dtype.name
    raise UsageError(f"{value!r} is not a dtype of numbers, text or times: name one such as 'float32'")


def _option(value: Any, name: str) -> Any:
    """Convert an argument that is the same for every row, such as an axis, to what JSON holds."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | range) and len(value) <= MAX_NODES:
        return [_option(item, name) for item in value]
    if isinstance(value, dict):
        return {key: _option(item, name) for key, item in value.items()}
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int | float) and abs(value) < (2**63 if isinstance(value, int) else np.inf):
        return value
    raise UsageError(f"`{name}` must be finite, small and the same for every row, which {value!r:.60} is not")


def _index_item(item: Any) -> Any:
    if isinstance(item, slice):
        return {"slice": [item.start, item.stop, item.step]}
    if item is None or item is ... or isinstance(item, list | tuple | range | np.ndarray):
        return "..." if item is ... else item
    try:
        return operator.index(item)
    except TypeError:
        raise UsageError(f"{item!r} is not an index: use integers, slices, lists, None or ...") from None


def check_lineage(expression: Expr, lineage: tuple[Any, ...]) -> None:
    """Raise `UsageError` if the expression's columns were taken from another frame."""
    if expression._lineage != lineage[: len(expression._lineage)]:
        raise UsageError(
            f"`{expression!r}` comes from another frame, whose rows or columns may differ: "
            "take the column from this frame, name it with sm.col, or pair the frames with zip"
        )


def unbound(node: Node, is_current: Callable[[Column], bool]) -> Node:
    """Drop the step number from each column that no later step has changed."""
    if isinstance(node, Call):
        return Call(node.function, tuple([unbound(each, is_current) for each in node.operands]), node.options)
    return Column(node.name) if isinstance(node, Column) and is_current(node) else node


def node_of(expression: Expr) -> Node:
    """Return an expression's record. As an attribute, this would hide a field of that name."""
    return expression._node
