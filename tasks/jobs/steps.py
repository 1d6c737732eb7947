"""A frame's steps and their expressions, as immutable records. `tasks/query` runs them."""

from __future__ import annotations

import typing
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, TypeAlias

import msgspec

# What a step does to the rows that it is given. One that expands them may also drop some.
RowEffect: TypeAlias = typing.Literal["keeps", "drops", "expands", "reorders"]


class _Record(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, tag=str.lower):
    pass


class Column(_Record, frozen=True):
    name: str
    after: int | None = None  # As it was after this many steps, if a later one has changed it.


class Literal(_Record, frozen=True, cache_hash=True):
    """A Python value, which adapts to the other operand's dtype, or with a `shape` a NumPy one."""

    dtype: str
    values: tuple[bool | int | float | str, ...]  # What JSON has no exact number for is text.
    shape: tuple[int, ...] | None = None


class Call(_Record, frozen=True):
    function: str
    operands: tuple[Node, ...] = ()
    options: dict[str, Any] = {}


Node: TypeAlias = Column | Literal | Call


class _Step(_Record, frozen=True):
    rows: ClassVar[RowEffect] = "keeps"


class Set(_Step, frozen=True):
    name: str
    value: Node


class Where(_Step, frozen=True):
    rows: ClassVar[RowEffect] = "drops"
    condition: Node


class Select(_Step, frozen=True):
    names: tuple[str, ...]


class Drop(_Step, frozen=True):
    names: tuple[str, ...]


class Rename(_Step, frozen=True):
    names: dict[str, str]


class Map(_Step, frozen=True):
    """A registered batch function. Its code stays where it is: the fingerprint only tells if that changed."""

    function: str
    fingerprint: str = ""
    names: tuple[str, ...] | None = None  # The columns that it is given, if not all.
    arguments: dict[str, Any] = {}
    batch_size: int | None = None  # The most rows that it is given at once.


class Shuffle(_Step, frozen=True):
    rows: ClassVar[RowEffect] = "reorders"
    seed: int


class Sort(_Step, frozen=True):
    rows: ClassVar[RowEffect] = "reorders"
    names: tuple[str, ...]
    descending: tuple[bool, ...]


class Unique(_Step, frozen=True):
    rows: ClassVar[RowEffect] = "drops"
    names: tuple[str, ...]


class Sample(_Step, frozen=True):
    rows: ClassVar[RowEffect] = "drops"
    amount: int | float  # A number of rows, or a share of them.
    seed: int


Exchanging: TypeAlias = Shuffle | Sort | Unique | Sample  # Each needs all the rows before it can give one.
Step: TypeAlias = Set | Where | Select | Drop | Rename | Map | Exchanging


def changes(step: Step, name: str) -> bool:
    """Whether a step may replace or remove the column of this name."""
    match step:
        case Set():
            return step.name == name
        case Select(names):
            return name not in names
        case Drop(names):
            return name in names
        case Rename(names):
            return name in names or name in names.values()
    return isinstance(step, Map)


def calls_in(steps: Iterable[Step]) -> Iterator[Call]:
    nodes = (node for step in steps if isinstance(step, Set | Where) for node in nodes_in(step))
    return (node for node in nodes if isinstance(node, Call))


def nodes_in(step: Set | Where) -> Iterator[Node]:
    waiting = [step.value if isinstance(step, Set) else step.condition]
    while waiting:
        yield (node := waiting.pop())
        if isinstance(node, Call):
            waiting.extend(node.operands)


def calls(function: str, steps: Iterable[Step]) -> bool:
    """Whether an expression in the steps calls this function."""
    return any(call.function == function for call in calls_in(steps))
