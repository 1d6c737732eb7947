"""A dataset or attribute as its writer meant it: its stored arrays, and how to decode them."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns.arrays import unwrap
from shardmill.storage.columns.conform import conform
from shardmill.storage.columns.encode import texts
from shardmill.storage.columns.types import BYTES, NULL, TEXT, Scalar, Type, arrow_type, is_number
from shardmill.storage.columns.unify import TypeConflict, unify
from shardmill.tasks.readers.tree import Array

if TYPE_CHECKING:
    from shardmill.tasks.layout.fetching import Values

# Two values of `Marks.decoding` are special. Any other is a convention's own word, or empty for plain values.
STORED = "as stored"
ANY_DECODING = "anything"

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
    decoding: str = ""  # What it was decoded as. Values that were decoded differently never share a column.
    latent_decoding: str = ""  # One that this item cannot prove, and takes if other items have it.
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
        return cells_in_steps(cells, variable, rows)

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


_SAVED_DECODER = msgspec.msgpack.Decoder(tuple[str, str, msgspec.Raw])


def save_decoder(decoder: Decoder | None) -> bytes:
    """Encode a decoder with the place of its class, so that loading it imports only its own convention."""
    if decoder is None:
        return b""
    kind = type(decoder)
    return msgspec.msgpack.encode((kind.__module__.removeprefix(f"{__package__}."), kind.__name__, decoder))


def load_decoder(saved: bytes) -> Decoder | None:
    if not saved:
        return None
    module, name, fields = _SAVED_DECODER.decode(saved)
    return _reader_of(module, name).decode(fields)


@functools.cache
def _reader_of(module: str, name: str) -> msgspec.msgpack.Decoder[Decoder]:
    kind = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    if not issubclass(kind, Decoder):
        raise TypeError(f"{name} is no decoder")
    return msgspec.msgpack.Decoder(kind)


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
    def rank(self) -> int:
        return len(self.shape or ())

    @property
    def length(self) -> int:
        """The length of its first axis, or 0 if it has none."""
        return self.shape[0] if self.shape else 0

    @property
    def arrow(self) -> pa.DataType:
        return arrow_type(self.element)

    def but(self, **changes: Any) -> Variable:
        """Return a copy with other values in these fields."""
        return msgspec.structs.replace(self, **changes)

    def marked(self, **changes: Any) -> Variable:
        """Return a copy with other values in these fields of its `marks`."""
        return self.but(marks=msgspec.structs.replace(self.marks, **changes))


def no_cells(element: Type) -> pa.Array:
    """Return an empty array of a type."""
    return conform(pa.nulls(0), element)


def from_code_units(lines: Iterable[NDArray[Any]]) -> pa.Array:
    """Make text of lines of UTF-16 or UTF-32. Half of a surrogate pair is not UTF-8, and makes it bytes."""
    found = []
    for line in lines:
        stored, encoding = ("<u4", "utf-32-le") if line.itemsize > 2 else ("<u2", "utf-16-le")
        text = line.astype(stored).tobytes().decode(encoding, "surrogatepass")
        found.append(text.encode(errors="surrogatepass"))
    return texts(found)


def cells_in_steps(cells: pa.Array, variable: Variable, rows: range) -> Iterator[pa.Array]:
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


def is_readable(variable: Variable) -> bool:
    return variable.shape is not None and bool(variable.stored) and not variable.stored[0].problem


@functools.lru_cache(maxsize=256)
def number_dtype(element: Type) -> np.dtype[Any] | None:
    if isinstance(element, Scalar) and is_number(element.arrow):
        return np.dtype(element.arrow.to_pandas_dtype())
    return None


def is_integer(element: Type) -> bool:
    return isinstance(element, Scalar) and pa.types.is_integer(element.arrow)


def numbers(cells: pa.Array) -> NDArray[Any]:
    """View flat Arrow numbers as a NumPy array."""
    return unwrap(cells, cells.type.to_pandas_dtype())


def is_text(element: Type) -> bool:
    return element in (TEXT, BYTES)


def common_type(types: Iterable[Type]) -> Type | None:
    """Return the type that holds all of these exactly, if there is one."""
    try:
        return unify(types)
    except TypeConflict:
        return None


def join_path(group: str, name: str) -> str:
    return f"{group}/{name}" if group and name else group or name


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def last_name_of(path: str) -> str:
    return path.rpartition("/")[2]


def path_within(group: str, path: str) -> str:
    """Return the rest of a path that is at or under a group."""
    return path[len(group) + 1 :] if group else path
