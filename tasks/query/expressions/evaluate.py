"""Evaluate an expression over a whole batch. Rows of one shape are evaluated together."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from shardmill.storage.columns.arrays import Integers
from shardmill.tasks.jobs.steps import Call, Literal, Node
from shardmill.tasks.query.errors import StepError
from shardmill.tasks.query.expressions.describe import describe
from shardmill.tasks.query.expressions.jagged import Jagged, by_shape, scatter
from shardmill.tasks.query.expressions.nodes import literal_value
from shardmill.tasks.query.expressions.operands import repeated, take_value
from shardmill.tasks.query.expressions.operations import OPERATIONS
from shardmill.tasks.query.expressions.operations.base import NULL, Uneven, Value

Operands: TypeAlias = Mapping[int, Value | Jagged]  # By the `id` of each node that stands for a column.
FAULTS = (ArithmeticError, IndexError, TypeError, ValueError)  # What NumPy raises for a wrong call.

_ROW_BYTES = 256 << 20
_GROWTH = 16  # From uint8 to complex128.
_RELATIONS = ("subtract", "divide", "less", "less_equal", "greater", "greater_equal", "equal")
_STATISTICS = ("mean", "median", "min", "max", "sum", "std", "var", "quantile", "percentile")


class NeedsRows(Exception):
    """The result's type cannot be found from the columns' types alone, so the steps must see rows."""


class SizeCheck:
    """Finds the size of every intermediate result, on no rows, before any memory is spent on it."""

    def __init__(self, input_row_bytes: int) -> None:
        self._limit = max(_ROW_BYTES, _GROWTH * input_row_bytes)
        self.widest = 1  # Bytes in a row.

    def note(self, value: Value) -> None:
        shape, dtype = value.array.shape[1:], value.array.dtype
        self.widest = max(self.widest, math.prod(shape) * dtype.itemsize)
        if self.widest > self._limit:
            raise ValueError(
                f"a row would be {dtype}{list(shape)}, past the limit of {self._limit >> 20:,} MiB: "
                "check the shapes, or use a batch function"
            )


def evaluate(node: Node, operands: Operands, count: int, size_check: SizeCheck | None) -> Value | pa.Array:
    """Compute an expression for `count` rows. With a `size_check`, size each result first."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        values = {key: operand for key, operand in operands.items() if isinstance(operand, Value)}
        jagged = {id(operand): operand for operand in operands.values() if isinstance(operand, Jagged)}
        with contextlib.suppress(Uneven):
            if not jagged:
                return _evaluate_dense(node, values, count, size_check)
            if count:
                return _evaluate_groups(node, operands, by_shape(jagged.values()), count, size_check)
        if not count:
            raise NeedsRows
        return _evaluate_groups(node, operands, np.arange(count)[:, None], count, size_check)


def _refuse_column_statistic(node: Call, operands: Mapping[int, Value]) -> None:
    """Refuse `a - a.mean()` on a column of scalars, which gives zeros and not what pandas would."""
    for column, other in itertools.permutations(node.operands, 2):
        value = operands.get(id(column))
        if not value or value.absent or value.data.ndim > 1 or not isinstance(other, Call):
            continue
        if other.function.removeprefix("nan") in _STATISTICS and other.operands == (column,):
            raise StepError(
                f"`{describe(other)}` acts inside each row, where {describe(column)} is a single number: "
                "for a figure over all rows, use shardmill.preprocessors or a dataset's summary()"
            )


def _evaluate_dense(
    node: Node, operands: Mapping[int, Value], count: int, size_check: SizeCheck | None
) -> Value:
    return repeated(_compute(node, operands, count, size_check), count)


def _compute(node: Node, operands: Mapping[int, Value], count: int, size_check: SizeCheck | None) -> Value:
    """Evaluate an expression whose operands each have one shape. A constant result has one row."""
    if id(node) in operands:
        return operands[id(node)]
    if isinstance(node, Literal):
        constant = literal_value(node)
        if node.shape is None:
            return NULL if constant is None else Value(constant)
        return Value(constant[None][:count])
    assert isinstance(node, Call)
    if size_check and node.function in _RELATIONS:
        _refuse_column_statistic(node, operands)
    given = [_compute(operand, operands, count, size_check) for operand in node.operands]
    try:
        if size_check:
            try:
                size_check.note(empty := _no_rows(_apply(node, _emptied(given))))
                if not count:
                    return empty
            except Uneven:
                if count != 1:
                    raise
        return _apply(node, given)
    except FAULTS as error:
        raise StepError(f"`{describe(node):.200}` fails: {error}") from None


def _no_rows(value: Value) -> Value:
    return take_value(value._replace(data=value.array), slice(0))


def _emptied(operands: list[Value]) -> list[Value]:
    """Cut the operands to no rows. Python's scalars stay if there is an array for them to adapt to."""
    has_array = any(isinstance(value.data, np.ndarray) for value in operands)
    return [
        _no_rows(value) if isinstance(value.data, np.ndarray) or not has_array else value
        for value in operands
    ]


def _apply(node: Call, operands: list[Any]) -> Value:
    if node.function == "field":
        raise TypeError("only a column has fields: take the field first, as in x['name'][0]")
    if node.function not in OPERATIONS:
        raise TypeError("this version of shardmill has no such function")
    operation = OPERATIONS[node.function]
    if operation.takes_constant:
        assert isinstance(node.operands[-1], Literal)
        operands = [operands[0], np.asarray(literal_value(node.operands[-1]))]
    return operation.apply(*(operands if operation.operands else [operands]), **node.options)


def _evaluate_groups(
    node: Node, operands: Operands, groups: Iterable[Integers], count: int, size_check: SizeCheck | None
) -> Value | pa.Array:
    """Evaluate each group of rows alone, and put the results in the rows' order."""
    distinct = {id(operand): operand for operand in operands.values()}
    present = []
    for rows in groups:
        gathered = {
            key: take_value(operand, rows) if isinstance(operand, Value) else operand.gather(rows)
            for key, operand in distinct.items()
        }
        chosen = {key: gathered[id(operand)] for key, operand in operands.items()}
        if not (result := _evaluate_dense(node, chosen, len(rows), size_check)).absent:
            present.append((rows, result))
    return scatter(present, count) if present else result
