"""Tell from a name whether a series of integers may index another array."""

import functools
import re

from shardmill.storage.columns.types import Record
from shardmill.tasks.layout.patterns import words
from shardmill.tasks.layout.variables import Variable, last_name_of

# What a word of a name says that the series holds. The words have no final "s", as in `nouns`.
_HOLDS = {
    "offsets": ("offset", "indptr", "ptr", "pointer", "rowsplit"),
    "ends": ("end", "stop", "cumulative"),
    "starts": ("start", "first", "begin"),
    "positions": ("index", "idx"),
    "lengths": ("length", "len"),
    "counts": ("count", "size", "rowsize", "n", "num", "number"),
}
_KEYWORDS = frozenset(word for found in _HOLDS.values() for word in found)
_FILLERS = {"of", "per", "row"}
_COUNT_PREFIX = re.compile("n(?=[a-z]{3,}s$)")  # As in nparticles.


@functools.lru_cache(maxsize=4096)
def nouns(name: str) -> frozenset[str]:
    """Return the words of a name, each without a plural's final "s"."""
    found = words(name.replace("row_splits", "rowsplits"))
    if len(found) == 1 and _COUNT_PREFIX.match(found[0]):
        found = ["n", found[0][1:]]
    return frozenset(word.removesuffix("s") for word in found)


def has_index_name(dataset: Variable) -> bool:
    """Whether a 1-D dataset, or a field of it, is named like an index. This is the quick first test."""
    if dataset.rank != 1:
        return False
    if isinstance(dataset.element, Record):
        return any(nouns(name) & _KEYWORDS for name in dataset.element.names)
    return not _KEYWORDS.isdisjoint(nouns(last_name_of(dataset.path)))


@functools.lru_cache(maxsize=4096)
def parse_index_name(name: str) -> tuple[str, frozenset[str]] | None:
    """Return what a name says that an index holds, and the name's other words."""
    found = nouns(name)
    holds = next((holds for holds, keywords in _HOLDS.items() if found.intersection(keywords)), None)
    return (holds, found - _KEYWORDS - _FILLERS) if holds else None
