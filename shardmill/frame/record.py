"""What a frame has recorded: where its rows come from, and the steps so far."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from shardmill.storage.inputs import some_of
from shardmill.tasks.jobs.options import ReadOptions, Side
from shardmill.tasks.query.describe import describe_step
from shardmill.tasks.query.expression import Expr, as_expression, check_lineage, node_of, row_index, unbound
from shardmill.tasks.query.functions import fingerprint_of
from shardmill.tasks.query.nodes import (
    Column,
    Drop,
    Map,
    Node,
    Rename,
    Select,
    Set,
    Step,
    Where,
    encode_steps,
)


class Combined(NamedTuple):
    how: Literal["concat", "zip"]
    sides: tuple[Recording, ...]


class Recording(NamedTuple):
    origin: Side | Combined  # A side's own steps are not in its options, but in `steps`.
    steps: tuple[Step, ...] = ()

    def then(self, step: Step) -> Recording:
        return Recording(self.origin, (*self.steps, step))

    def column(self, name: str) -> Expr:
        """As in pandas, it keeps today's values whatever is later assigned to its name."""
        after = self._last_change(name)
        return Expr(Column(name, after), lineage=self._lineage(after))

    def row_index(self) -> Expr:
        return row_index(self._lineage(0))

    def node(self, value: Any) -> Node:
        """An expression or a constant, ready to be part of the next step."""
        expression = as_expression(value)
        check_lineage(expression, (self.origin, *self.steps))
        return unbound(node_of(expression), lambda column: column.after == self._last_change(column.name))

    def _lineage(self, count: int) -> tuple[Any, ...]:
        """A column may be used in any frame that began with the steps that made it and chose its rows."""
        filters = (number for number, step in enumerate(self.steps, 1) if isinstance(step, Where))
        return (self.origin, *self.steps[: max([count, *filters])])

    def _last_change(self, name: str) -> int:
        numbers = range(len(self.steps), 0, -1)
        return next((number for number in numbers if _changes(self.steps[number - 1], name)), 0)

    def side(self) -> Side:
        """As a job's inputs and read options, with each function's fingerprint as it is now."""
        steps = [
            replace(step, fingerprint=fingerprint_of(step.function)) if isinstance(step, Map) else step
            for step in self.steps
        ]
        if isinstance(self.origin, Side):
            inputs, options = self.origin.inputs, self.origin.read
        else:
            sides = tuple(side.side() for side in self.origin.sides)
            inputs = tuple(location for side in sides for location in side.inputs)
            options = ReadOptions(reader=self.origin.how, sides=sides)
        return Side(inputs, replace(options, steps=encode_steps(steps)))

    def lines(self) -> list[str]:
        if isinstance(self.origin, Side):
            options = (f"{name}={value!r}" for name, value in msgspec.to_builtins(self.origin.read).items())
            first = [", ".join([f"read {some_of(self.origin.inputs)}", *options])]
        else:
            first = [self.origin.how]
            for side in self.origin.sides:
                first += [f"  {'  ' if number else '- '}{line}" for number, line in enumerate(side.lines())]
        return [*first, *map(describe_step, self.steps)]


def _changes(step: Step, name: str) -> bool:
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
