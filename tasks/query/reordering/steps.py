"""Check the arguments of a shuffle, sort, unique or sample, and divide a frame's steps at one."""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.steps import (
    Call,
    Column,
    Drop,
    Exchanging,
    Node,
    Sample,
    Set,
    Shuffle,
    Sort,
    Step,
    Unique,
    Where,
    calls,
    changes,
)
from shardmill.tasks.query.arguments import column_names, whole_number
from shardmill.tasks.query.expressions.describe import describe_step

_CARRIED_INDEX = "row_index()"


def shuffle_step(seed: Any) -> Shuffle:
    return Shuffle(_seed(seed))


def sort_step(keys: Any, descending: Any = False) -> Sort:
    names = _keys(keys)
    ways = tuple(descending) if isinstance(descending, list | tuple) else (descending,) * len(names)
    if len(ways) != len(names) or not all(way in (True, False) for way in ways):
        raise UsageError(f"descending is True or False, or one of those for each key, not {descending!r:.60}")
    return Sort(names, tuple(map(bool, ways)))


def unique_step(keys: Any) -> Unique:
    return Unique(_keys(keys))


def sample_step(amount: Any, seed: Any) -> Sample:
    if isinstance(amount, numbers.Real) and not isinstance(amount, bool):
        if isinstance(amount, numbers.Integral) and 0 <= int(amount) < 2**63:
            return Sample(int(amount), _seed(seed))
        if 0 <= float(amount) <= 1:
            return Sample(float(amount), _seed(seed))
    raise UsageError(f"sample takes a share from 0.0 to 1.0 or a whole number of rows, not {amount!r:.60}")


def joined_keys(written: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Make one option of `--sort a --sort b`, which means by `a` and then by `b`. Likewise for `--unique`."""
    for keyword, group in itertools.groupby(written, lambda option: option[0]):
        options = list(group)
        if keyword in ("sort", "unique") and len(options) > 1:
            options = [(keyword, [key for _, key in options])]
        yield from options


def _seed(seed: Any) -> int:
    seed = int(seed) if isinstance(seed, str) and seed.isdecimal() and len(seed) < 21 else seed
    return whole_number("a seed", seed, 0, 2**64 - 1)


def _keys(given: Any) -> tuple[str, ...]:
    if not (names := column_names(given)):
        raise UsageError(f"give a key's column, or a list of them, not {given!r:.60}")
    return names


def around_last_exchange(steps: Sequence[Step]) -> tuple[Sequence[Step], Exchanging, tuple[Step, ...]]:
    """Return the steps before the last one that needs all the rows, that step, and the steps after it.

    If the later steps call `row_index()`, it is carried to them in a column that the first of them drops.
    """
    place, last = [(number, step) for number, step in enumerate(steps, 1) if isinstance(step, Exchanging)][-1]
    before, after = list(steps[: place - 1]), list(steps[place:])
    added: list[Step] = []
    if calls("row_index", after):
        before.append(Set(_CARRIED_INDEX, Call("row_index")))
        added.append(Drop((_CARRIED_INDEX,)))

    def rebased(node: Node) -> Node:
        """Make an expression count the steps from that one."""
        if isinstance(node, Call):
            if node.function == "row_index":
                return Column(_CARRIED_INDEX, 0)
            return replace(node, operands=tuple(map(rebased, node.operands)))
        if not isinstance(node, Column) or node.after is None:
            return node
        if any(changes(step, node.name) for step in steps[node.after : place]):
            raise UsageError(
                f"the earlier values of {node.name!r} are gone after `{describe_step(last)}`: "
                "assign them to a column before that"
            )
        return Column(node.name, max(0, node.after - place) + len(added))

    def later(step: Step) -> Step:
        if isinstance(step, Where):
            return Where(rebased(step.condition))
        return Set(step.name, rebased(step.value)) if isinstance(step, Set) else step

    return before, last, (*added, *map(later, after))
