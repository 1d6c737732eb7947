"""Describe steps and expressions as text for people."""

import keyword
from typing import Any

import numpy as np

from shardmill.storage.columns.types import SOURCE_COLUMN
from shardmill.tasks.jobs.steps import (
    Column,
    Drop,
    Literal,
    Map,
    Node,
    Rename,
    Sample,
    Select,
    Set,
    Shuffle,
    Sort,
    Step,
    Unique,
    Where,
)
from shardmill.tasks.query.expressions.nodes import literal_value

SYMBOLS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "floor_divide": "//",
    "remainder": "%",
    "power": "**",
    "matmul": "@",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "left_shift": "<<",
    "right_shift": ">>",
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "logical_and": "and",
    "logical_or": "or",
}
_IMPLIED = {"file_name": SOURCE_COLUMN, "group_name": SOURCE_COLUMN, "load": "None"}  # As last operands.
_MOST_VALUES = 8


def describe_step(step: Step) -> str:
    """Word a step, as in `where snr > 0`."""
    match step:
        case Set(name, value):
            return f"set {name} = {describe(value)}"
        case Where(condition):
            return f"where {describe(condition)}"
        case Select(names) | Drop(names):
            return f"{type(step).__name__.lower()} {', '.join(names)}"
        case Rename(names):
            return "rename " + ", ".join(f"{old} to {new}" for old, new in names.items())
        case Shuffle(seed):
            return f"shuffle with seed {seed}"
        case Sort(names, descending):
            keys = (name + " descending" * way for name, way in zip(names, descending, strict=True))
            return f"sort by {', '.join(keys)}"
        case Unique(names):
            return f"unique {', '.join(names)}"
        case Sample(amount, seed):
            return f"sample {amount} with seed {seed}"
        case Map(function, _, names, arguments):
            given = [*(names or ()), *(f"{name}={value!r}" for name, value in arguments.items())]
            return f"map {function}({', '.join(given)})"


def _column_text(name: str) -> str:
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"col({name!r})"


def describe(node: Node) -> str:
    """Write an expression much as `--set` would take it."""
    if isinstance(node, Column):
        return _column_text(node.name) + ("" if node.after is None else f"<before step {node.after + 1}>")
    if isinstance(node, Literal):
        value = literal_value(node)
        if np.size(value) > _MOST_VALUES:
            return f"<{node.dtype}{list(value.shape)}>"
        return repr(value if node.shape is None else value.tolist())
    if node.function in SYMBOLS:
        return f" {SYMBOLS[node.function]} ".join(map(_enclosed, node.operands))
    if node.function == "index":
        return f"{_enclosed(node.operands[0])}[{', '.join(map(_index_text, node.options['key']))}]"
    if node.function == "field":
        return f"{_enclosed(node.operands[0])}[{node.options['name']!r}]"
    operands = list(map(describe, node.operands))
    while operands and operands[-1] == _IMPLIED.get(node.function):
        operands.pop()
    arguments = [*operands, *(f"{name}={value!r}" for name, value in node.options.items())]
    return f"{node.function.replace('absolute', 'abs')}({', '.join(arguments)})"


def _enclosed(node: Node) -> str:
    return f"({describe(node)})" if getattr(node, "function", "") in SYMBOLS else describe(node)


def _index_text(item: Any) -> str:
    if isinstance(item, dict):
        return ":".join("" if edge is None else str(edge) for edge in item["slice"]).removesuffix(":")
    return str(item)
