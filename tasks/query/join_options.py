"""Check the arguments of a join, before any file is looked at."""

import typing
from collections.abc import Mapping
from typing import Any

from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.query import JoinKind


def join_options(on: Any, how: str, many: bool, suffix: str) -> dict[str, Any]:
    """Return the fields of a `Join` other than its sides."""
    if isinstance(on, Mapping):
        pairs = tuple(on.items())
    else:
        pairs = tuple((name, name) for name in (on if isinstance(on, list | tuple) else [on]))
    if not pairs or not all(isinstance(name, str) and name for pair in pairs for name in pair):
        raise UsageError(
            f"on={on!r:.60} does not name columns: give a name, a list or {{'ours': 'theirs'}}, "
            "after assigning any expression to a column"
        )
    if how not in typing.get_args(JoinKind):
        raise UsageError(f"there is no {how!r} join: choose from {', '.join(typing.get_args(JoinKind))}")
    return {"on": pairs, "how": how, "many": bool(many), "suffix": checked_suffix(suffix)}


def checked_suffix(suffix: Any) -> str:
    if not isinstance(suffix, str | None):
        raise UsageError(f"a suffix is text, such as '_right', not {suffix!r:.60}")
    return suffix or ""
