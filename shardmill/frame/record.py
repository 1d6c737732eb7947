"""What a frame has recorded: where its rows come from, and the steps so far."""

from __future__ import annotations

from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from shardmill.storage.inputs import some_of
from shardmill.tasks.jobs.expansions import Expansion
from shardmill.tasks.jobs.query import Combination, Expand, Join, JoinStep, Query, Scan, with_steps
from shardmill.tasks.jobs.steps import Column, Map, Node, Step, changes
from shardmill.tasks.query.expansion.arguments import describe_expansion
from shardmill.tasks.query.expressions.describe import describe_step
from shardmill.tasks.query.expressions.expr import (
    Expr,
    as_expression,
    check_lineage,
    node_of,
    row_index,
    unbound,
)
from shardmill.tasks.query.expressions.nodes import as_stored
from shardmill.tasks.query.steps.functions import fingerprint_of


class Combined(NamedTuple):
    """The rows of several frames, concatenated, zipped or joined."""

    kind: type[Combination]
    sides: tuple[Recording, ...]
    options: dict[str, Any] = {}  # noqa: RUF012 (never changed)


class Expanded(NamedTuple):
    """New rows that are made out of a frame's."""

    rows: Recording
    how: Expansion


class Recording(NamedTuple):
    """A query that is still being written. Its batch functions have no fingerprints yet."""

    origin: Scan | Combined | Expanded
    steps: tuple[Step, ...] = ()

    def then(self, step: Step | JoinStep) -> Recording:
        if isinstance(step, JoinStep):
            return Recording(Combined(Join, (self, Recording(step.table)), {"on": step.on, "how": "left"}))
        return Recording(self.origin, (*self.steps, step))

    def expanded(self, how: Expansion) -> Recording:
        return Recording(Expanded(self, how))

    def column(self, name: str) -> Expr:
        """Take a column. As in pandas, it keeps its present values if its name is later assigned to."""
        after = self._last_change(name)
        return Expr(Column(name, after), lineage=self._lineage(after))

    def row_index(self) -> Expr:
        return row_index(self._lineage(0))

    def node(self, value: Any) -> Node:
        """Make the record of an expression or a constant, for the next step."""
        expression = as_expression(value)
        check_lineage(expression, (self.origin, *self.steps))
        return unbound(node_of(expression), lambda column: column.after == self._last_change(column.name))

    def _lineage(self, count: int) -> tuple[Any, ...]:
        """Return the origin and the steps with which a frame must begin to use a column of this one.

        They are the `count` steps that made the column, and all that have chosen or moved rows.
        """
        filters = (number for number, step in enumerate(self.steps, 1) if step.rows != "keeps")
        return (self.origin, *self.steps[: max([count, *filters])])

    def _last_change(self, name: str) -> int:
        """Count the steps up to the last that may have changed a column."""
        numbers = range(len(self.steps), 0, -1)
        return next((number for number in numbers if changes(self.steps[number - 1], name)), 0)

    def query(self) -> Query:
        """Return it as a job holds it, with each function's fingerprint as it is now."""
        steps = [
            replace(step, fingerprint=fingerprint_of(step.function)) if isinstance(step, Map) else step
            for step in self.steps
        ]
        origin = self.origin
        if isinstance(origin, Scan):
            return with_steps(origin, as_stored(steps))
        if isinstance(origin, Expanded):
            return with_steps(Expand(origin.rows.query(), origin.how), as_stored(steps))
        base = origin.kind(tuple(side.query() for side in origin.sides), **origin.options)
        return with_steps(base, as_stored(steps))

    def lines(self) -> list[str]:
        """Describe the origin and each step, for people."""
        if isinstance(self.origin, Scan):
            options = (f"{name}={value!r}" for name, value in msgspec.to_builtins(self.origin.read).items())
            first = [", ".join([f"read {some_of(self.origin.inputs)}", *options])]
        elif isinstance(self.origin, Expanded):
            first = [*self.origin.rows.lines(), describe_expansion(self.origin.how)]
        else:
            options = (f"{name}={value!r}" for name, value in self.origin.options.items() if value)
            first = [" ".join([self.origin.kind.__name__.lower(), *options])]
            for side in self.origin.sides:
                first += [f"  {'  ' if number else '- '}{line}" for number, line in enumerate(side.lines())]
        return [*first, *map(describe_step, self.steps)]
