"""Check the arguments of a join, before any file is looked at."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shardmill.storage.errors import UsageError
from shardmill.tasks.inputs.addresses import input_location
from shardmill.tasks.jobs.options import ReadOptions, as_settings
from shardmill.tasks.jobs.query import JoinStep, Scan
from shardmill.tasks.query.arguments import column_names


def key_pairs(on: Any) -> tuple[tuple[str, str], ...]:
    """Return each key's column on the left and on the right, given a name, a list or a dict."""
    remedy = "give a name, a list or {'ours': 'theirs'}, after assigning any expression to a column"
    if not (ours := column_names(on, remedy)):
        raise UsageError(f"a join needs a key: {remedy}")
    return tuple(
        zip(ours, column_names(on.values(), remedy) if isinstance(on, Mapping) else ours, strict=True)
    )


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
    return JoinStep(Scan((input_location(table),), read), key_pairs(on))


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
