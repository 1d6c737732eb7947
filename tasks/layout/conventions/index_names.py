"""Find the series of integers whose names suggest that they index another array."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from shardmill.storage.columns.types import Record
from shardmill.tasks.layout.conventions.columns import Column
from shardmill.tasks.layout.conventions.inventory import Inventory, is_integer, is_readable, number_dtype
from shardmill.tasks.layout.patterns import words
from shardmill.tasks.layout.variables import Variable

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


class Candidate(NamedTuple):
    """A series that may be an index: a dataset, a field of a compound, or a named column of a matrix."""

    dataset: Variable
    series: Variable
    holds: str  # A key of `_HOLDS`.
    subject: frozenset[str]  # The other words of its name, such as "hit" in `n_hits`.


@functools.lru_cache(maxsize=4096)
def nouns(name: str) -> frozenset[str]:
    """Return the words of a name, each without a plural's final "s"."""
    found = words(name.replace("row_splits", "rowsplits"))
    if len(found) == 1 and _COUNT_PREFIX.match(found[0]):
        found = ["n", found[0][1:]]
    return frozenset(word.removesuffix("s") for word in found)


def has_index_name(dataset: Variable) -> bool:
    """Whether a 1-D dataset, or a field of it, is named like an index. This is the quick first test."""
    if len(dataset.shape or ()) != 1:
        return False
    if isinstance(dataset.element, Record):
        return any(nouns(name) & _KEYWORDS for name in dataset.element.names)
    return not _KEYWORDS.isdisjoint(nouns(dataset.path.rpartition("/")[2]))


def candidates(inventory: Inventory, dataset: Variable) -> Iterator[Candidate]:
    """Yield the series of integers in a dataset that are named like an index."""
    for name, series in _series(inventory, dataset):
        if (parsed := _parse(name)) and is_readable(dataset):
            yield Candidate(dataset, series, *parsed)


@functools.lru_cache(maxsize=4096)
def _parse(name: str) -> tuple[str, frozenset[str]] | None:
    found = nouns(name)
    holds = next((holds for holds, keywords in _HOLDS.items() if found.intersection(keywords)), None)
    return (holds, found - _KEYWORDS - _FILLERS) if holds else None


def _series(inventory: Inventory, dataset: Variable) -> Iterator[tuple[str, Variable]]:
    shape, element = dataset.shape or (), dataset.element
    if len(shape) == 1 and is_integer(element):
        yield dataset.path.rpartition("/")[2], dataset
    elif len(shape) == 1 and isinstance(element, Record):
        for name, kind in element.fields:
            if is_integer(kind):
                yield name, dataset.but(path=name, element=kind, decoder=Column(name))
    elif len(shape) == 2 and "properties" in inventory.attributes(dataset.path):
        # Les Houches event files keep each table as a matrix of floats, and name its columns here.
        names = inventory.values(dataset.path, "properties")
        if len(names) == shape[1] and number_dtype(element) is not None:
            for place, name in enumerate(map(str, names)):
                yield name, dataset.but(path=name, shape=shape[:1], decoder=Column(None, place, shape[1]))
