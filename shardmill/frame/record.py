"""What a frame has recorded: where its rows come from, and the steps so far."""

from __future__ import annotations

from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from shardmill.storage.inputs import some_of
from shardmill.tasks.jobs.expansions import Expansion
from shardmill.tasks.jobs.query import (
    Expand,
    JoinStep,
    Query,
    Scan,
    Steps,
    with_steps,
)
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


class Recording(NamedTuple):
    """A query that is still being written. Its batch functions have no fingerprints yet."""

    origin: Query
    steps: tuple[Step, ...] = ()

    def tree(self) -> Query:
        return with_steps(self.origin, self.steps)

    def then(self, step: Step | JoinStep) -> Recording:
        if isinstance(step, JoinStep):
            return Recording(with_steps(self.tree(), [step]))
        return Recording(self.origin, (*self.steps, step))

    def expanded(self, how: Expansion) -> Recording:
        return Recording(Expand(self.tree(), how))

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
        return _fingerprinted(self.tree())


def _fingerprinted(query: Query) -> Query:
    match query:
        case Scan():
            return query
        case Expand(inner, how):
            return Expand(_fingerprinted(inner), how)
        case Steps(inner, steps):
            stamped = [
                replace(step, fingerprint=fingerprint_of(step.function)) if isinstance(step, Map) else step
                for step in steps
            ]
            return Steps(_fingerprinted(inner), as_stored(stamped))
    return replace(query, sides=tuple(map(_fingerprinted, query.sides)))


def describe_query(query: Query) -> list[str]:
    """Return a line for the origin of a query's rows, and one for each step."""
    match query:
        case Scan(inputs, read):
            options = (f"{name}={value!r}" for name, value in msgspec.to_builtins(read).items())
            return [", ".join([f"read {some_of(inputs)}", *options])]
        case Expand(inner, how):
            return [*describe_query(inner), describe_expansion(how)]
        case Steps(inner, steps):
            return [*describe_query(inner), *map(describe_step, steps)]
    options = (f"{name}={value!r}" for name, value in asdict(query).items() if value and name != "sides")
    lines = [" ".join([type(query).__name__.lower(), *options])]
    for side in query.sides:
        lines += [f"  {'  ' if number else '- '}{line}" for number, line in enumerate(describe_query(side))]
    return lines
