"""Turn options such as `--set`, `--where`, `--sort` and `--join` into steps."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.query import JoinStep
from shardmill.tasks.jobs.steps import Map, Node, Set, Step, Where
from shardmill.tasks.query.expressions.expr import Expr, as_expression, node_of, unbound
from shardmill.tasks.query.expressions.nodes import as_stored
from shardmill.tasks.query.expressions.parse import parse
from shardmill.tasks.query.joining.arguments import parse_joins
from shardmill.tasks.query.reordering.steps import joined_keys, shuffle_step, sort_step, unique_step

_EXCHANGING: dict[str, Callable[[Any], Step]] = {
    "shuffle": shuffle_step,
    "sort": sort_step,
    "unique": unique_step,
}


def parse_steps(written: Iterable[tuple[str, Any]]) -> tuple[Step | JoinStep, ...]:
    """Make steps from (option, value) pairs, in order. A value is one item, a list, or a mapping."""
    written = list(written)
    joins = iter(parse_joins(written))
    steps: list[Step | JoinStep] = []
    for keyword, given in joined_keys(written):
        if keyword not in ("on", "join_options"):
            steps += [next(joins)] if keyword == "join" else as_stored(_steps(keyword, given))
    return tuple(steps)


def _steps(keyword: str, given: Any) -> list[Step]:
    if keyword == "map":
        from shardmill.tasks.query.steps.functions import fingerprint_of

        return [Map(given, fingerprint_of(given))]
    if keyword in _EXCHANGING:
        return [_EXCHANGING[keyword](given)]
    if keyword == "set" and isinstance(given, Mapping):
        return [Set(name, _node(value)) for name, value in given.items()]
    items = [given] if isinstance(given, str | Expr) or not isinstance(given, Iterable) else given
    return [Where(_node(item)) if keyword == "where" else _assignment(item) for item in items]


def _assignment(text: Any) -> Set:
    name, _, value = text.partition("=") if isinstance(text, str) else ("", "", "")
    if not name.strip() or not value.strip() or value.startswith("=") or name.endswith(("<", ">", "!")):
        raise UsageError(f"{text!r} is not of the form NAME=EXPR, as in 'power=abs(x).mean()'")
    return Set(name.strip(), _node(value))


def _node(value: Any) -> Node:
    return unbound(node_of(parse(value) if isinstance(value, str) else as_expression(value)), lambda _: True)
