"""Shorten the locations in a list, and keep the parts in which they differ."""

import re
from collections.abc import Iterable

_SHORT_CHARACTERS = 30
_LAST_PARTS = 2


def short_names(locations: Iterable[str]) -> dict[str, str]:
    """Return a short name for each location. No two are the same.

    A name is the last two parts of its path. Where those do not tell it from the others, it also has the
    parts before them that differ, as in `run-007/…/out/arrow`.
    """
    alike: dict[tuple[str, ...], list[list[str]]] = {}
    for location in set(locations):
        parts = location.split("/")
        alike.setdefault(tuple(parts[-_LAST_PARTS:]), []).append(parts)
    return {"/".join(parts): _shorten(parts, group) for group in alike.values() for parts in group}


def _shorten(parts: list[str], group: list[list[str]]) -> str:
    kept = [
        part if back < _LAST_PARTS or any(other[::-1][back : back + 1] != [part] for other in group) else "…"
        for back, part in enumerate(reversed(parts))
    ]
    return re.sub(r"(…/)+", "…/", "/".join(reversed(kept))).removeprefix("…/")


def short_inputs(listed: Iterable[str]) -> dict[str, str]:
    """Return a short name for each job's list of inputs. It shows only the first input."""
    firsts = {inputs: re.split(r", (?=/|\w+://)", inputs)[0] for inputs in listed}
    names = short_names(first for first in firsts.values() if not _is_plain(first))
    return {
        inputs: names.get(first, first) + " and more" * (first != inputs) for inputs, first in firsts.items()
    }


def _is_plain(location: str) -> bool:
    """Whether it is best shown whole: it is short, or it is a URL that names little but a server."""
    return len(location) <= _SHORT_CHARACTERS or ("://" in location and location.count("/") <= 3)
