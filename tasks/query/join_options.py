"""Check the arguments of a join, before any file is looked at."""

import os
import typing
from collections.abc import Iterable, Mapping
from typing import Any

from shardmill.storage.errors import UsageError
from shardmill.tasks.inputs.addresses import input_location
from shardmill.tasks.jobs.query import JoinKind, JoinStep, Scan


def join_options(on: Any, how: str, many: bool, suffix: str) -> dict[str, Any]:
    """Return the fields of a `Join` other than its sides."""
    if how not in typing.get_args(JoinKind):
        raise UsageError(f"there is no {how!r} join: choose from {', '.join(typing.get_args(JoinKind))}")
    return {"on": _key_pairs(on), "how": how, "many": bool(many), "suffix": checked_suffix(suffix)}


def _key_pairs(on: Any) -> tuple[tuple[str, str], ...]:
    if isinstance(on, Mapping):
        pairs = tuple(on.items())
    else:
        pairs = tuple((name, name) for name in (on if isinstance(on, list | tuple) else [on]))
    if not pairs or not all(isinstance(name, str) and name for pair in pairs for name in pair):
        raise UsageError(
            f"on={on!r:.60} does not name columns: give a name, a list or {{'ours': 'theirs'}}, "
            "after assigning any expression to a column"
        )
    return pairs


def parse_joins(written: Iterable[tuple[str, Any]]) -> list[JoinStep]:
    """Make a step of each `join` option, with the `on` options that follow it."""
    tables: list[Any] = []
    keys: list[dict[Any, Any]] = [{}]  # Any that come before the first table are its own too.
    for keyword, given in written:
        if keyword == "join":
            keys += [{}] * bool(tables)
            tables.append(given)
        elif keyword == "on" and isinstance(given, Mapping):
            keys[-1] |= given
        elif keyword == "on":
            for key in given if isinstance(given, list | tuple) else [given]:
                ours, _, theirs = str(key).partition("=")
                keys[-1][ours] = theirs or ours
    if len(tables) != len([on for on in keys if on]):
        raise UsageError("--join and --on go together, as in --join labels.csv --on trace")
    if not all(isinstance(table, str | os.PathLike) for table in tables):
        raise UsageError("join takes the location of a table: for a frame, use df.join(other, on=...)")
    return [
        JoinStep(Scan((input_location(table),)), _key_pairs(on))
        for table, on in zip(tables, keys, strict=False)
    ]


def checked_suffix(suffix: Any) -> str:
    if not isinstance(suffix, str | None):
        raise UsageError(f"a suffix is text, such as '_right', not {suffix!r:.60}")
    return suffix or ""
