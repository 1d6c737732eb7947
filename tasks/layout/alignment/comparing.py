"""Refuse to put rows from several datasets or frames in one column, if it means something else in each."""

import itertools
from collections.abc import Iterator, Mapping

import msgspec

from shardmill.storage.dataset.manifest import Catalog
from shardmill.storage.errors import UsageError
from shardmill.tasks.layout.alignment.units import same_units
from shardmill.tasks.readers.base import Layout
from shardmill.tasks.readers.meanings import Meaning

_REMEDY = (
    "convert their files together, which aligns labels; or rescale or drop the column in a frame; "
    'or to stack the values as they are, concat frames from sm.read(..., align="none")'
)


def stored_meanings(catalog: Catalog) -> dict[str, Meaning]:
    """Return what a dataset's columns mean, if all its rows were read in one way."""
    return msgspec.convert(catalog.origin.layout, Layout).meanings if catalog.origin else {}


def common_meanings(places: Mapping[str, Mapping[str, Meaning]]) -> dict[str, Meaning]:
    """Combine the meanings of the columns of several places, which are named as messages name them.

    Raises `UsageError` if two places give a column other units, or other labels along an axis.
    """
    found: dict[str, dict[Meaning, str]] = {}
    for place, meanings in places.items():
        for name, meaning in meanings.items():
            found.setdefault(name, {}).setdefault(meaning, place)
    for name, held in found.items():
        for first, second in itertools.combinations(held, 2):
            if difference := next(_differences(first, second), ""):
                raise UsageError(
                    f"{name!r} does not mean the same in {held[first]} and {held[second]}, "
                    f"as {difference}: {_REMEDY}"
                )
    return {name: next(iter(held)) for name, held in found.items()}


def _differences(first: Meaning, second: Meaning) -> Iterator[str]:
    if first.units and second.units and not _count_alike(first, second):
        yield f"it is in {first.units!r} in one, and in {second.units!r} in the other"
    axes = {axis.name: axis for axis in first.axes}
    for axis in second.axes:
        own = axes.get(axis.name, axis)
        are_tiles = own.may_differ and axis.may_differ and own.set_digest != axis.set_digest
        if own.direction * axis.direction < 0 if are_tiles else own.order_digest != axis.order_digest:
            yield f"the labels along {axis.name!r} differ, or are in another order"


def _count_alike(first: Meaning, second: Meaning) -> bool:
    if first.calendar is None or second.calendar is None:
        return same_units(first.units, second.units)
    from shardmill.tasks.layout.alignment.clocks import conversion  # It loads CF, which few jobs need.

    factor, shift = conversion(first.units, first.calendar, second.units, second.calendar) or (0, 0)
    return factor == 1 and not shift
