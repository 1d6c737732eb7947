"""Turn columns named by paths into structs, for `--nest`."""

from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


def nest(columns: dict[str, _T], record: Callable[[dict[str, _T]], _T]) -> dict[str, _T]:
    """Gather columns that share a group into one struct, made by `record`. Works on types or values."""
    order: dict[str, None] = {}
    groups: dict[str, dict[str, _T]] = {}
    for name, column in columns.items():
        group, _, field = name.partition("/")
        # A name stays whole if its slash is in an attribute's name, or if its group is a column too.
        if group and field and "@" not in group and group not in columns:
            groups.setdefault(group, {})[field] = column
            name = group
        order[name] = None
    return {name: record(nest(groups[name], record)) if name in groups else columns[name] for name in order}
