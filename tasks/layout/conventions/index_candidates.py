"""Find the series of integers in a dataset whose names suggest that they index another array."""

from collections.abc import Iterator
from typing import NamedTuple

from shardmill.storage.columns.types import Record
from shardmill.tasks.layout.conventions.columns import TableColumn
from shardmill.tasks.layout.conventions.index_names import parse_index_name
from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.variables import Variable, is_integer, is_readable, last_name_of, number_dtype


class Candidate(NamedTuple):
    """A series that may be an index: a dataset, a field of a compound, or a named column of a matrix."""

    dataset: Variable
    series: Variable
    holds: str  # Such as "offsets" or "counts".
    subject: frozenset[str]  # The other words of its name, such as "hit" in `n_hits`.


def candidates(inventory: Inventory, dataset: Variable) -> Iterator[Candidate]:
    """Yield the series of integers in a dataset that are named like an index."""
    for name, series in _series(inventory, dataset):
        if (parsed := parse_index_name(name)) and is_readable(dataset):
            yield Candidate(dataset, series, *parsed)


def _series(inventory: Inventory, dataset: Variable) -> Iterator[tuple[str, Variable]]:
    """Yield each named series in a dataset: itself, its integer fields, or its columns."""
    shape, element = dataset.shape or (), dataset.element
    if len(shape) == 1 and is_integer(element):
        yield last_name_of(dataset.path), dataset
    elif len(shape) == 1 and isinstance(element, Record):
        for name, kind in element.fields:
            if is_integer(kind):
                yield name, dataset.but(path=name, element=kind, decoder=TableColumn(name))
    elif len(shape) == 2 and "properties" in inventory.attributes(dataset.path):
        # Les Houches event files keep each table as a matrix of floats, and name its columns here.
        names = inventory.values(dataset.path, "properties")
        if len(names) == shape[1] and number_dtype(element) is not None:
            for place, name in enumerate(map(str, names)):
                yield (
                    name,
                    dataset.but(path=name, shape=shape[:1], decoder=TableColumn(None, place, shape[1])),
                )
