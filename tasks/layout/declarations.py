"""What a file declares about its values, and the standard that all the files of a dataset are held to.

Conventions fill in a file's `Declarations` when it is probed. They differ from file to file, so they are
kept apart from forms, which many files share. The `alignment` package agrees on a `Standard` from them.
"""

from typing import Literal, TypeAlias

import msgspec

from shardmill.storage.columns.types import Type
from shardmill.tasks.layout.patterns import Pattern
from shardmill.tasks.layout.variables import name_of, path_within
from shardmill.tasks.readers.tree import Array

Label: TypeAlias = str | int | float


class Clock(msgspec.Struct, frozen=True, array_like=True):
    """How stored numbers count time, once `scale` and `offset` are applied."""

    units: str  # Such as "days since 1850-01-01".
    calendar: str
    scale: float
    offset: float


class Declared(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """What a file says about one variable."""

    units: str = ""
    units_attribute: str = ""  # The full name of the attribute that gives them.
    fills: tuple[int | float, ...] = ()  # Stored values that stand for no value, unless they are decoded.
    clock: Clock | None = None
    axes: dict[str, str] = {}  # From each name in its `Marks.axes` that has labels to their path.
    shape_of: tuple[tuple[str, int], ...] = ()  # It lists these lengths, of the axes with these names.

    @property
    def any_units(self) -> str:
        """Its units, even if they are those of times."""
        return self.units or (self.clock.units if self.clock else "")


class Labels(msgspec.Struct, frozen=True, array_like=True):
    """The names or coordinates along one axis: digests to compare them by, and where to read them."""

    variable: str
    stored: tuple[Array, ...]
    element: Type
    decoder: bytes
    count: int
    order_digest: bytes
    set_digest: bytes  # The same for the same labels in any order.
    are_names: bool  # Other labels mean other things, as with genes, and not just another place.
    are_distinct: bool
    direction: int  # 1 if they are numbers that only rise, and -1 if they only fall.


class Declarations(msgspec.Struct, array_like=True, omit_defaults=True):
    """All that one file declares, by the full names of its variables and the paths of its axes."""

    variables: dict[str, Declared] = {}
    axes: dict[str, Labels] = {}


class StandardAxis(msgspec.Struct, frozen=True):
    """The labels that an axis has in the dataset."""

    name: str
    labels: bytes  # A MessagePack list.
    count: int
    order_digest: bytes
    set_digest: bytes
    direction: int
    # What becomes of a file with other labels: it is refused, it keeps its own, or it is joined to these.
    others: Literal["refused", "kept", "outer", "inner"]
    columns: tuple[str, ...] = ()  # Those that had this axis when it was agreed on.


class StandardClock(msgspec.Struct, frozen=True):
    """How a column of times that stay numbers counts them."""

    name: str
    units: str
    calendar: str
    is_float: bool  # Some file's times are fractions in these units, so all are stored as floats.


class Standard(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """What each column means in every row. Names are those within an item. Datasets store this record."""

    units: tuple[tuple[str, str], ...] = ()
    fills: tuple[tuple[str, int | None], ...] = ()  # Of integers. A file's other fill values become null.
    clocks: tuple[StandardClock, ...] = ()
    axes: tuple[StandardAxis, ...] = ()
    numeric: tuple[str, ...] = ()  # Attributes that are numbers, or else a word such as "None".
    floats: tuple[str, ...] = ()  # Floats in some files, so the fill values of others' integers become NaN.

    def axis(self, name: str) -> StandardAxis:
        return next(axis for axis in self.axes if axis.name == name)


NO_STANDARD = Standard()


def local_name(items: Pattern, path: str) -> str:
    """Name a dataset as it is known within its item. One that is in no item gets a leading slash."""
    item = items.item_of(path) if items else ""
    return f"/{path}" if item is None else name_of(path_within(item, path), None)
