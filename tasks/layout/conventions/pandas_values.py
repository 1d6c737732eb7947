"""Two of pandas' encodings: periods, which are counts of a frequency, and text that is stored in a pickle."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.conform import conform, type_of
from shardmill.storage.columns.encode import from_numpy, texts
from shardmill.storage.columns.types import List, scalar
from shardmill.storage.errors import InputError
from shardmill.tasks.layout.conventions.pickles import PickledCall, PickledName, parse
from shardmill.tasks.layout.conventions.wrappers import Wrapper
from shardmill.tasks.layout.fetching import Values, spread
from shardmill.tasks.layout.variables import Decoder, Variable, cells_in_steps, numbers
from shardmill.tasks.readers.tree import Array, Tree

_LARGEST_PICKLE = 64 << 20  # Parsing takes about ten times as much memory.

_FIXED_UNITS = {
    "Day": "D",
    "Hour": "h",
    "Minute": "m",
    "Second": "s",
    "Milli": "ms",
    "Micro": "us",
    "Nano": "ns",
}
_EPOCH = np.zeros(1, "M8[D]")
_MONTHS = {"MonthEnd": 1, "QuarterEnd": 3, "YearEnd": 12}


class Periods(Wrapper, frozen=True):
    """The time at which each period starts: `count * length + shift` of a NumPy unit since 1970."""

    unit: str  # Or "B", for business days.
    length: int = 1
    shift: int = 0

    def convert(self, cells: pa.Array, variable: Variable, *, check: bool) -> pa.Array:
        counts = numbers(cells)
        absent, nulls = counts == np.iinfo(np.int64).min, arrays.missing(cells)
        absent = absent if nulls is None else absent | nulls
        counts = np.where(absent, 0, counts) * self.length + self.shift
        starts = np.busday_offset(_EPOCH, counts) if self.unit == "B" else counts.view(f"M8[{self.unit}]")
        return from_numpy(np.ma.MaskedArray(starts.astype(f"M8[{variable.arrow.unit}]"), absent))


def as_periods(counts: Variable, frequency: object) -> Variable:
    """Decode the counts of an index of periods, if its pickled frequency is one that pandas gives periods."""
    if not (isinstance(frequency, PickledCall) and isinstance(frequency.function, PickledName)):
        return counts
    name, arguments = frequency.function.name, frequency.arguments
    # After the multiple and a flag comes the month that ends a year, or the day that ends a week.
    end = arguments[2] if type(arguments) is tuple and len(arguments) == 3 else None
    fields: tuple[str, int, int]
    if name in _FIXED_UNITS or name == "BusinessDay":
        fields = _FIXED_UNITS.get(name, "B"), 1, 0
    elif name == "MonthEnd" or (name in _MONTHS and isinstance(end, int)):
        fields = "M", _MONTHS[name], (end or 12) - 12
    elif name == "Week" and isinstance(end, int):
        fields = "D", 7, (end + 1) % 7 - 10
    else:
        return counts
    if str(counts.element) != "int64":
        return counts
    element = scalar(pa.timestamp("ns" if name == "Nano" else "us"))
    return (
        Periods.around(counts, *fields).but(element=element).marked(note="periods, as the times they start")
    )


class PickledColumn(Decoder, frozen=True):
    """One column of a block of Python objects, which the fixed format stores as one pickle."""

    place: int

    def keeps_rows(self, variable: Variable) -> bool:
        return False

    def cells(self, values: Values, variable: Variable, rows: range) -> Iterator[pa.Array]:
        column = plain_columns(values.tree, variable.stored[0])[self.place]
        if column is None:
            raise InputError("it changed while it was being read: run again once it is complete")
        return cells_in_steps(conform(column, variable.element), variable, rows)

    def undone(self, variable: Variable) -> Variable:
        return variable


def pickled_columns(tree: Tree, block: Variable) -> list[Variable | None]:
    """Return a variable for each column of a pickled block, or None for each that is not plain values."""
    return [
        None
        if cells is None
        else block.but(
            shape=(len(cells),), element=type_of(cells), nbytes=cells.nbytes, decoder=PickledColumn(place)
        )
        for place, cells in enumerate(plain_columns(tree, block.stored[0]))
    ]


def plain_columns(tree: Tree, block: Array) -> list[pa.Array | None]:
    if block.shape != (1,) or block.element != List(scalar(pa.uint8())):
        return []
    data = arrays.take_apart(tree.cells([block]), block.element).values
    return _parsed_columns(numbers(data).tobytes()) if len(data) <= _LARGEST_PICKLE else []


@functools.lru_cache(maxsize=1)  # Each of a block's columns asks for it, in each of its splits.
def _parsed_columns(pickled: bytes) -> list[pa.Array | None]:
    """Find the cells in a pickled array, whose state is a version, a shape, a type, an order and a list."""
    match parse(pickled, with_bytes=True)[1]:
        case PickledCall((_, (int() as rows,), _, _, list() as cells)) if rows == len(cells):
            return [_column(cells)]
        case PickledCall((_, (int() as rows, int() as width), _, _, list() as cells)) if (
            0 < rows * width == len(cells)
        ):
            return [_column(cells[place::width]) for place in range(width)]
    return []


def _column(cells: list[Any]) -> pa.Array | None:
    """Text, or bools, with nulls for what pandas counts as missing."""
    is_present = np.array([not _is_missing(cell) for cell in cells], bool)
    present = [cell for cell, is_kept in zip(cells, is_present, strict=True) if is_kept]
    kinds = set(map(type, present))
    if not kinds:
        return pa.nulls(len(cells))
    if kinds <= {str, bytes}:
        column = texts(
            [cell.encode(errors="surrogatepass") if type(cell) is str else cell for cell in present]
        )
    elif kinds == {bool}:
        column = arrays.wrap(np.array(present))
    else:
        return None
    return spread(column, is_present)


def _is_missing(cell: object) -> bool:
    return (
        cell is None
        or (type(cell) is float and math.isnan(cell))
        or (type(cell) is PickledName and cell.name == "NA")
    )
