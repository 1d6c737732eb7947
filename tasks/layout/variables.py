"""A dataset or attribute as its writer meant it: its stored arrays, and how to decode them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import pyarrow as pa

from shardmill.storage.columns.types import BYTES, NULL, TEXT, Type, arrow_type
from shardmill.storage.columns.unify import TypeConflict, unify
from shardmill.tasks.readers.tree import Array

if TYPE_CHECKING:
    from shardmill.tasks.layout.fetching import Values

# Two meanings are special. Any other is a convention's own word, and the empty one is a plain value.
STORED = "as stored"
ANY_MEANING = "anything"

Use = Literal[
    "",
    "rows",  # Its first axis is the rows of a table or a series.
    "bucket",  # It is one of several numbered arrays whose rows are stacked.
    "whole",  # It makes sense only in one piece, like a map.
    "image",  # It is a picture or a map, and may be an item by itself.
    "coordinate",  # It labels an axis of other variables.
    "aside",  # It does not run along the rows, whatever its length.
    "bookkeeping",  # It is the format's own, and holds no data.
    "link",  # It is a link that was not followed.
]


class Marks(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, cache_hash=True):
    """What a file declares about a variable."""

    convention: str = ""
    note: str = ""  # For the plan: what was done, or why nothing was.
    use: Use = ""
    axes: tuple[str, ...] = ()  # Their names, as far as they are known.
    label: str = ""  # Its name within its table, which ends its path.
    meaning: str = ""  # Values with different meanings never share a column.
    row_axis: int = 0  # The axis that rows run along, unless `--axis` says otherwise.

    @property
    def axis(self) -> str:
        """The name of the first axis, if it has one."""
        return self.axes[0] if self.axes else ""


UNMARKED = Marks()


class Decoder(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """Turns stored cells into a variable's own. This one changes nothing."""

    def keeps_rows(self, variable: Variable) -> bool:
        """Whether a range of its rows needs only that range of its first stored array."""
        return bool(variable.shape) and (variable.shape or ())[:1] == (variable.stored[0].shape or ())[:1]

    def cells(self, values: Values, variable: Variable, rows: range) -> Iterator[pa.Array]:
        """Read the flat cells of `rows.step` rows at a time. A scalar counts as one row."""
        if self.keeps_rows(variable):
            batches = values.stored_cells(variable.stored[0], rows)
            return (self.convert(cells, variable, check=values.reference) for cells in batches)
        cells = self.convert(values.tree.cells(variable.stored[:1]), variable, check=values.reference)
        return in_steps(cells, variable, rows)

    def convert(self, cells: pa.Array, variable: Variable, *, check: bool) -> pa.Array:
        """Decode a batch of stored cells. With `check`, fail unless the result recovers them."""
        return cells

    def undone(self, variable: Variable) -> Variable:
        """Return the variable as stored, for a column that some other file's values cannot be decoded for."""
        array = variable.stored[0]
        stored = variable.but(
            shape=array.shape, element=array.element, nbytes=array.nbytes, decoder=Decoder()
        )
        return stored.marked(note="kept as stored, as it cannot be decoded in one way in every file")


class Variable(msgspec.Struct, frozen=True, gc=False):
    """A dataset or attribute, with the shape and type that it has once decoded."""

    path: str
    attribute: str | None
    shape: tuple[int, ...] | None
    element: Type
    nbytes: int
    stored: tuple[Array, ...] = ()
    decoder: Decoder | None = None  # None: it is its one stored array, under that array's own name.
    marks: Marks = UNMARKED

    @classmethod
    def of(cls, array: Array) -> Variable:
        return cls(array.path, array.attribute, array.shape, array.element, array.nbytes, (array,))

    @classmethod
    def mention(cls, path: str, attribute: str | None = None, marks: Marks = UNMARKED) -> Variable:
        """Make a variable that the plan lists but that is never read, such as a link."""
        return cls(path, attribute, None, NULL, 0, marks=marks)

    @property
    def name(self) -> str:
        return name_of(self.path, self.attribute)

    @property
    def arrow(self) -> pa.DataType:
        return arrow_type(self.element)

    def but(self, **changes: Any) -> Variable:
        return msgspec.structs.replace(self, **changes)

    def marked(self, **changes: Any) -> Variable:
        return self.but(marks=msgspec.structs.replace(self.marks, **changes))


def in_steps(cells: pa.Array, variable: Variable, rows: range) -> Iterator[pa.Array]:
    """Cut all of a variable's flat cells into those of `rows.step` rows at a time."""
    width = math.prod((variable.shape or ())[1:])
    return (cells[start * width : min(rows.stop, start + rows.step) * width] for start in rows)


def name_of(path: str, attribute: str | None) -> str:
    """Name a dataset, or an attribute as `path@attribute`. An item that is itself a dataset is `data`."""
    return path or "data" if attribute is None else f"{path}@{attribute}"


def with_distinct_names(variables: list[Variable]) -> list[Variable]:
    """Rename each attribute whose name a dataset has: beside the dataset `a@b`, it becomes `a@@b`."""
    if not any("@" in each.path for each in variables):
        return variables

    def spelling(path: str, attribute: str | None) -> str:
        # Within the item `g`, both the dataset `g/@a` and the attribute `g@a` are named `@a`.
        return name_of(path, attribute).replace("/@", "@")

    taken = {spelling(each.path, None) for each in variables if each.attribute is None}
    distinct = []
    for each in variables:
        if (attribute := each.attribute) is not None and each.stored:
            while spelling(each.path, attribute) in taken:
                attribute = f"@{attribute}"
            taken.add(spelling(each.path, attribute))
        is_same = attribute == each.attribute
        distinct.append(each if is_same else each.but(attribute=attribute, decoder=each.decoder or Decoder()))
    return distinct


def is_text(element: Type) -> bool:
    return element in (TEXT, BYTES)


def common_type(types: Iterable[Type]) -> Type | None:
    try:
        return unify(types)
    except TypeConflict:
        return None


def join_path(group: str, name: str) -> str:
    return f"{group}/{name}" if group and name else group or name
