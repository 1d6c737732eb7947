"""Follow what is known of columns through a frame's steps: their fill values, units and labels."""

from collections.abc import Callable, Container, Iterable
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from shardmill.tasks.jobs.steps import Call, Column, Map, Node, Rename, Select, Set, Step, changes
from shardmill.tasks.readers.meanings import Meaning

_Fact = TypeVar("_Fact")

# These only move or pick the cells of their first operand, so its fill value is still one.
_MOVING = {
    "index",
    "take",
    "reshape",
    "ravel",
    "squeeze",
    "expand_dims",
    "transpose",
    "moveaxis",
    "swapaxes",
    "flip",
    "roll",
}
# The result of these is in the units of their first operand.
_SAME_UNITS = {*_MOVING, "sort", "min", "max", "mean", "median", "nanmin", "nanmax", "nanmean", "nanmedian"}
# Besides NumPy's ufuncs, these leave each cell in its place, so the labels of the axes still hold.
_CELLWISE = {"clip", "where", "round", "nan_to_num", "real", "imag", "angle"}


def fills_after(steps: Iterable[Step], fills: dict[str, int]) -> dict[str, int]:
    """Return the fill values of a frame's columns, given those of its input. A computed column has none."""

    def of_call(function: str, operands: list[int | None]) -> int | None:
        return operands[0] if function in _MOVING else None

    return _follow(steps, fills, of_call, rewritten=())


def meanings_after(
    steps: Iterable[Step], meanings: dict[str, Meaning], rewritten: Container[str] | None
) -> dict[str, Meaning]:
    """Return the meanings of a frame's columns. Arithmetic keeps the labels of axes, but not the units.

    `rewritten` names the columns that batch functions change, if that is known.
    """

    def of_call(function: str, operands: list[Meaning | None]) -> Meaning | None:
        if function == "astype":
            return operands[0]
        if function in _SAME_UNITS:
            return operands[0] and replace(operands[0], axes=())
        if function in _CELLWISE or isinstance(getattr(np, function, None), np.ufunc):
            return next((Meaning(axes=each.axes) for each in operands if each and each.axes), None)
        return None

    return _follow(steps, meanings, of_call, rewritten)


def _follow(
    steps: Iterable[Step],
    facts: dict[str, _Fact],
    of_call: Callable[[str, list[_Fact | None]], _Fact | None],
    rewritten: Container[str] | None,
) -> dict[str, _Fact]:
    """Carry a fact about each column, or each field of a record, through the steps.

    `of_call` gives the fact about a function's result from those about its operands. A batch function
    ends the facts about the `rewritten` columns, or about all if that is None.
    """
    history = [facts]  # After each number of steps, since an expression may name an earlier state.

    def fact_of(node: Node) -> _Fact | None:
        if isinstance(node, Call):
            return of_call(node.function, list(map(fact_of, node.operands)))
        if isinstance(node, Column):
            return history[-1 if node.after is None else node.after].get(node.name)
        return None

    for step in steps:
        before = history[-1]
        after = {name: fact for name, fact in before.items() if _is_kept(step, name)}
        if isinstance(step, Set) and (fact := fact_of(step.value)) is not None:
            after[step.name] = fact
        elif isinstance(step, Rename):
            after |= {new: before[old] for old, new in step.names.items() if old in before}
        elif isinstance(step, Map) and rewritten is not None:
            after = {
                name: fact
                for name, fact in before.items()
                if name not in rewritten and name.partition(".")[0] not in rewritten
            }
        history.append(after)
    return history[-1]


def _is_kept(step: Step, name: str) -> bool:
    """Whether a step leaves a column as it is, or a field such as `a.b` together with its record."""
    changed = changes(step, name), changes(step, name.partition(".")[0])
    return not (all(changed) if isinstance(step, Select) else any(changed))
