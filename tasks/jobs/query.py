"""What a job reads, as a tree: scans of inputs at its leaves, and what is done to their rows above."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from shardmill.storage.errors import StorageError
from shardmill.tasks.jobs.expansions import Expansion
from shardmill.tasks.jobs.options import ReadOptions
from shardmill.tasks.jobs.steps import Exchanging, Map, Step, calls


class _Query(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, tag=str.lower):
    pass


class Scan(_Query, frozen=True):
    """The rows of some inputs, all read by one reader."""

    inputs: tuple[str, ...] = ()
    read: ReadOptions = ReadOptions()


class Steps(_Query, frozen=True):
    """The rows of a query after a frame's steps."""

    query: Query
    steps: tuple[Step, ...]


class Expand(_Query, frozen=True):
    """New rows that are made out of a query's, such as its windows."""

    query: Query
    how: Expansion


class Concat(_Query, frozen=True):
    """The rows of several queries, one after another."""

    sides: tuple[Query, ...]


class Zip(_Query, frozen=True):
    """Each row of one query beside the same row of another."""

    sides: tuple[Query, ...]
    suffix: str = ""  # For the second side's columns that the first has too. With none, they must be equal.


JoinKind: TypeAlias = Literal["left", "inner", "semi", "anti"]


class Join(_Query, frozen=True):
    """Each row of one query beside the rows of another that have its key."""

    sides: tuple[Query, ...]
    on: tuple[tuple[str, str], ...]  # Each key's column on the left and on the right.
    how: JoinKind
    many: bool = False  # A key may repeat on the right.
    suffix: str = ""

    @property
    def left_keys(self) -> list[str]:
        return [ours for ours, _ in self.on]

    @property
    def right_keys(self) -> list[str]:
        return [theirs for _, theirs in self.on]

    @property
    def adds_columns(self) -> bool:
        return self.how in ("left", "inner")


Combination: TypeAlias = Concat | Zip | Join
Query: TypeAlias = Scan | Steps | Expand | Combination


class JoinStep(msgspec.Struct, frozen=True):
    """A left join with a table, as an option gives it among the steps."""

    table: Scan
    on: tuple[tuple[str, str], ...]


def with_steps(query: Query, steps: Iterable[Step | JoinStep]) -> Query:
    own: list[Step] = []
    for step in steps:
        if isinstance(step, JoinStep):
            query, own = Join((with_steps(query, own), step.table), step.on, "left"), []
        else:
            own.append(step)
    return Steps(query, tuple(own)) if own else query


def base_of(query: Query) -> Scan | Combination:
    """Return what lies under the query's own steps."""
    return base_of(query.query) if isinstance(query, Steps | Expand) else query


def walk(query: Query) -> Iterator[Query]:
    """Yield the query and every query within it, from left to right."""
    yield query
    if not isinstance(query, Scan):
        for inner in [query.query] if isinstance(query, Steps | Expand) else query.sides:
            yield from walk(inner)


def scans_in(query: Query) -> list[Scan]:
    return [inner for inner in walk(query) if isinstance(inner, Scan)]


def steps_in(query: Query) -> list[Step]:
    return [step for inner in walk(query) if isinstance(inner, Steps) for step in inner.steps]


def inputs_of(query: Query) -> tuple[str, ...]:
    return tuple(location for scan in scans_in(query) for location in scan.inputs)


def calls_functions(query: Query) -> bool:
    return any(isinstance(step, Map) for step in steps_in(query))


def exchanges_rows(query: Query) -> bool:
    """Whether some step needs all of its input, so that no row of the result follows from one input alone."""
    return any(isinstance(step, Exchanging) for step in steps_in(query))


def loads_files(query: Query) -> bool:
    return calls("load", steps_in(query))


def reader_name(query: Query) -> str:
    """Name what gives the rows, for people: a reader, or a combination such as `zip`."""
    base = base_of(query)
    return base.read.reader or "" if isinstance(base, Scan) else type(base).__name__.lower()


def map_scans(query: Query, change: Callable[[Scan], Scan]) -> Query:
    if isinstance(query, Scan):
        return change(query)
    if isinstance(query, Steps | Expand):
        return replace(query, query=map_scans(query.query, change))
    return replace(query, sides=tuple(map_scans(side, change) for side in query.sides))


def with_options(query: Query, **options: Any) -> Query:
    """Return the query with these read options set in every scan."""
    return map_scans(query, lambda scan: replace(scan, read=replace(scan.read, **options)))


def with_inputs(query: Query, inputs: tuple[str, ...]) -> Query:
    """Apply the query's way of reading to other inputs. The sides of a combination keep their own."""
    return map_scans(query, lambda scan: replace(scan, inputs=inputs)) if is_linear(query) else query


def with_reader(query: Query, reader: str | None) -> Query:
    """Name the query's reader, unless it has one. In a combination, each input names its own."""
    return with_options(query, reader=reader) if is_linear(query) and not reader_name(query) else query


def is_linear(query: Query) -> bool:
    """Whether the query is one scan, with or without steps."""
    return isinstance(base_of(query), Scan)


def stored_query(options: dict[str, Any]) -> Query:
    """Decode the query in a catalog's origin. A linear one is stored without its inputs."""
    try:
        if "type" in options:
            return msgspec.convert(options, Query)
        return from_format_1((), options)
    except msgspec.ValidationError as error:
        raise StorageError(f"the dataset was made by a later shardmill ({error}): upgrade") from None


def from_format_1(inputs: tuple[str, ...], options: dict[str, Any]) -> Query:
    """Build the tree from read options of format 1, which held a frame's steps and sides."""
    read: dict[str, Any] = {**options, "revision": 1}
    steps = msgspec.convert(read.pop("steps", ()), tuple[Step, ...])
    if sides := tuple(from_format_1(tuple(side["inputs"]), side["read"]) for side in read.pop("sides", ())):
        return with_steps(Zip(sides) if read["reader"] == "zip" else Concat(sides), steps)
    return with_steps(Scan(inputs, msgspec.convert(read, ReadOptions)), steps)
