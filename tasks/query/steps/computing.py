"""Compute an expression from a batch's lazy columns.

Text often repeats, as the names of sources and classes do, and NumPy is slow with it. No row sees another,
so whatever depends on one such column alone is computed once for each of its values.
"""

import contextlib
from collections.abc import Iterator, Mapping

import pyarrow as pa

from shardmill.storage.columns.arrays import Integers
from shardmill.storage.columns.batches import take_column
from shardmill.tasks.jobs.steps import Call, Node
from shardmill.tasks.query.columns import distinct_values, is_text
from shardmill.tasks.query.errors import StepError
from shardmill.tasks.query.expressions.describe import describe
from shardmill.tasks.query.expressions.evaluate import FAULTS, SizeCheck, evaluate
from shardmill.tasks.query.expressions.jagged import Jagged
from shardmill.tasks.query.expressions.operands import decode, encode, take_value
from shardmill.tasks.query.expressions.operations.base import Value
from shardmill.tasks.query.steps.lazy_columns import LazyColumn

_LEAST_REPEATS = 4  # Of the average value, for it to be computed only once.


def compute(
    root: Node, leaves: Mapping[int, LazyColumn], count: int, size_check: SizeCheck | None
) -> Value | pa.Array:
    """Evaluate an expression for `count` rows. `leaves` has its columns, by the `id` of their nodes."""
    repeating = {column: found for column in set(leaves.values()) if (found := _repeated_text(column))}
    operands: dict[int, Value | Jagged] = {}
    waiting = [root]
    while waiting:
        if id(node := waiting.pop()) in leaves:
            with naming(node):
                operands[id(node)] = leaves[id(node)].operand()
        elif isinstance(node, Call):
            own = {key: leaves[key] for key in _leaves_in(node, leaves)} if repeating else {}
            if len(used := set(own.values())) != 1 or not (found := repeating.get(used.pop())):
                waiting.extend(reversed(node.operands))
                continue
            values, places = found
            result = evaluate(node, dict.fromkeys(own, decode(values)), len(values), size_check)
            if isinstance(result, Value) and (
                node is not root or result.absent or result.data.dtype.kind != "T"
            ):
                operands[id(node)] = take_value(result, places)
                continue
            column = take_column(encode(result, len(values)) if isinstance(result, Value) else result, places)
            if node is root:
                return column
            operands[id(node)] = decode(column)
    return evaluate(root, operands, count, size_check)


def _repeated_text(column: LazyColumn) -> tuple[pa.Array, Integers] | None:
    """Return a column's values and each row's place among them, if it is text that repeats."""
    if isinstance(made := column.computed(), Value) or not is_text(made) or not len(made):
        return None
    values, places = distinct_values(made)
    return (values, places) if len(values) * _LEAST_REPEATS <= len(places) else None


def _leaves_in(node: Node, leaves: Mapping[int, LazyColumn]) -> Iterator[int]:
    if id(node) in leaves:
        yield id(node)
    elif isinstance(node, Call):
        for operand in node.operands:
            yield from _leaves_in(operand, leaves)


@contextlib.contextmanager
def naming(node: Node) -> Iterator[None]:
    """Raise what NumPy refuses in the block as a `StepError` that shows the expression."""
    try:
        yield
    except FAULTS as error:
        raise StepError(f"`{describe(node):.200}` cannot be used: {error}") from None
