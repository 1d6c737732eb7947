"""Check the arguments of a join, before any file is looked at."""

import os
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shardmill.storage.errors import UsageError
from shardmill.tasks.inputs.addresses import input_location
from shardmill.tasks.jobs.options import ReadOptions, as_settings
from shardmill.tasks.jobs.query import JoinKind, JoinStep, Scan
from shardmill.tasks.query.combining.overlap import checked_suffix


def join_options(on: Any, how: str, many: bool, suffix: str) -> dict[str, Any]:
    """Return the fields of a `Join` other than its sides."""
    if how not in typing.get_args(JoinKind):
        raise UsageError(f"there is no {how!r} join: choose from {', '.join(typing.get_args(JoinKind))}")
    return {"on": _key_pairs(on), "how": str(how), "many": bool(many), "suffix": checked_suffix(suffix)}


def _key_pairs(on: Any) -> tuple[tuple[str, str], ...]:
    pairs = tuple(on.items()) if isinstance(on, Mapping) else tuple((name, name) for name in _listed(on))
    if not pairs or not all(isinstance(name, str) and name for pair in pairs for name in pair):
        raise UsageError(
            f"on={on!r:.60} does not name columns: give a name, a list or {{'ours': 'theirs'}}, "
            "after assigning any expression to a column"
        )
    return tuple((str(ours), str(theirs)) for ours, theirs in pairs)


def parse_joins(written: Iterable[tuple[str, Any]]) -> list[JoinStep]:
    """Make a step of each `join` option, with the `on` and `join_options` that follow it."""
    joins: list[list[tuple[str, Any]]] = []  # What comes before the first table is its own too.
    for keyword, given in written:
        if keyword in ("join", "on", "join_options"):
            if not joins or (keyword == "join" and "join" in dict(joins[-1])):
                joins.append([])
            joins[-1].append((keyword, given))
    return list(map(_join_step, joins))


def _join_step(options: list[tuple[str, Any]]) -> JoinStep:
    table = dict(options).get("join")
    on: dict[Any, Any] = {}
    settings: dict[str, Any] = {}
    for keyword, given in options:
        if keyword == "on":
            on |= given if isinstance(given, Mapping) else dict(map(_key_pair, _listed(given)))
        elif keyword == "join_options":
            settings |= given if isinstance(given, Mapping) else dict([_setting(given)])
    if table is None or not on:
        raise UsageError("--join and --on go together, as in --join labels.csv --on trace")
    if not isinstance(table, str | os.PathLike):
        raise UsageError("join takes the location of a table: for a frame, use df.join(other, on=...)")
    read = ReadOptions(reader_options=as_settings("join_options", settings))
    return JoinStep(Scan((input_location(table),), read), _key_pairs(on))


def _listed(given: Any) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [given]


def _key_pair(text: Any) -> tuple[str, str]:
    ours, _, theirs = str(text).partition("=")
    return ours, theirs or ours


def _setting(text: Any) -> tuple[str, str]:
    name, equals, value = str(text).partition("=")
    if not equals:
        raise UsageError("--join-option takes NAME=VALUE, as in table=labels")
    return name, value
