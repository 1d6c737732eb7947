"""Turn text into an expression. Python parses it, and none of it is run."""

import ast
import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from shardmill.storage.errors import UsageError
from shardmill.tasks.query.expressions.expr import Expr, as_expression, call, col, row_index
from shardmill.tasks.query.expressions.nodes import MAX_DEPTH
from shardmill.tasks.query.expressions.origins import file_name, group_name, load

MAX_CHARACTERS = 100_000

_OPERATORS: dict[type[ast.AST], Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
}
_COMPARISONS: dict[type[ast.AST], Any] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda left, right: call("isin", left, right),
    ast.NotIn: lambda left, right: ~call("isin", left, right),
}
_MODULES = {f"{top}{sub}" for top in ("np", "numpy") for sub in ("", ".fft", ".linalg", ".strings")} | {"sm"}
_ORIGINS: dict[str, Callable[..., Expr]] = {
    "row_index": lambda: row_index(),
    "file_name": file_name,
    "group_name": group_name,
    "load": load,
}
_CONSTANTS = {"pi": np.pi, "e": np.e, "inf": np.inf, "nan": np.nan, "newaxis": None}


def parse(text: str) -> Expr:
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"an expression may have up to {MAX_CHARACTERS:,} characters: split it into steps")
    shown = repr(text.strip()) if len(text) < 200 else f"{text[:200]!r}…"
    try:
        with warnings.catch_warnings(action="ignore"):  # Such as for the `\d` of a pattern.
            tree = ast.parse(text.strip(), mode="eval")
        return as_expression(_build(tree.body, 0))
    except SyntaxError as error:
        raise UsageError(
            f"{shown} is not an expression ({error.msg}): write it as in Python, with == to compare, "
            "and col('some name') for a column whose name is not a plain word"
        ) from None
    except (RecursionError, MemoryError):  # How Python's parser refuses deep nesting.
        raise UsageError(f"{shown} nests too deeply: split it into steps") from None
    except (ArithmeticError, TypeError, ValueError) as error:
        raise UsageError(f"in {shown}: {error}") from None


def _build(node: ast.expr | None, depth: int) -> Any:
    """Turn Python's syntax tree into an expression, or a plain value where no column is involved."""
    if depth > MAX_DEPTH:
        raise RecursionError
    build = functools.partial(_build, depth=depth + 1)
    match node:
        case None:
            return None
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return col(name)
        case ast.List(items) | ast.Set(items):
            return list(map(build, items))
        case ast.Tuple(items):
            return tuple(map(build, items))
        case ast.Slice(start, stop, step):
            return slice(build(start), build(stop), build(step))
        case ast.UnaryOp(ast.Not(), operand):
            return call("logical_not", build(operand))
        case ast.UnaryOp(symbol, operand):
            return _operate(symbol, build(operand))
        case ast.BinOp(left, symbol, right):
            return _operate(symbol, build(left), build(right))
        case ast.BoolOp(symbol, operands):
            return _all("logical_and" if isinstance(symbol, ast.And) else "logical_or", map(build, operands))
        case ast.Compare(first, symbols, others):
            if any(isinstance(getattr(other, "op", None), ast.BitAnd | ast.BitOr) for other in others[:-1]):
                raise UsageError("& and | bind before comparisons do: write `and` and `or`, or add brackets")
            pairs = zip(symbols, itertools.pairwise(map(build, [first, *others])), strict=True)
            return _all("logical_and", (_COMPARISONS[type(s)](as_expression(a), b) for s, (a, b) in pairs))
        case ast.IfExp(condition, chosen, otherwise):
            return call("where", build(condition), build(chosen), build(otherwise))
        case ast.Subscript(ast.Attribute(owner, "shape"), axis):
            return call("size", build(owner), build(axis))
        case ast.Subscript(owner, key):
            return as_expression(build(owner))[build(key)]
        case ast.Attribute(owner, name) if _dotted(owner) in _MODULES:
            return _CONSTANTS[name] if name in _CONSTANTS else np.dtype(name)
        case ast.Attribute(owner, name) if not name.startswith("_"):
            return getattr(as_expression(build(owner)), name)
        case ast.Call(function, arguments, keywords) if all(keyword.arg for keyword in keywords):
            options = {str(keyword.arg): build(keyword.value) for keyword in keywords}
            if isinstance(function, ast.Name):
                return _call(function.id, list(map(build, arguments)), options)
            if isinstance(function, ast.Attribute) and _dotted(function.value) in _MODULES:
                if function.attr == "load" and _dotted(function.value) != "sm":
                    raise UsageError("expressions have no function 'load' of NumPy's: write load(file)")
                return _call(function.attr, list(map(build, arguments)), options)
            if isinstance(function, ast.Attribute):
                return build(function)(*map(build, arguments), **options)
    raise UsageError(
        f"`{ast.unparse(node):.80}` is not allowed: use columns, constants, operators, indexing and functions"
    )


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return f"{node.value.id}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _all(function: str, operands: Iterable[Any]) -> Any:
    return functools.reduce(functools.partial(call, function), operands)


def _call(name: str, arguments: list[Any], options: dict[str, Any]) -> Any:
    if name == "col":
        return col(*arguments, **options)
    if name in _ORIGINS:
        return _ORIGINS[name](*arguments, **options)
    if name == "len":
        return call("size", *arguments, axis=0)
    if name == "array":
        return (
            call("astype", *arguments, **options)
            if len(arguments) + len(options) > 1
            else as_expression(*arguments)
        )
    if name in ("int", "float", "bool", "str") or name in np.sctypeDict:
        return call("astype", *arguments, dtype=name)
    return call(name, *arguments, **options)


def _operate(symbol: ast.AST, *operands: Any) -> Any:
    """Apply an operator. Plain numbers are worked out at once, so that `-1` can be an axis."""
    function = _OPERATORS[type(symbol)]
    if not all(isinstance(operand, int | float | complex) for operand in operands):
        return function(*map(as_expression, operands))
    if all(isinstance(operand, int) for operand in operands):
        grows = isinstance(symbol, ast.LShift) or (isinstance(symbol, ast.Pow) and abs(operands[0]) > 1)
        if max(map(abs, operands)) >= 2**128 or (grows and operands[1] > 128):
            raise UsageError("an integer is too large: write it as a float, such as 1e30")
    return function(*operands)
