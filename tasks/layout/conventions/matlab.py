"""MATLAB v7.3: arrays with MATLAB's order of axes, and its text, logicals, empties, cells and structs."""

import math

import numpy as np
import pyarrow as pa

from shardmill.storage.columns.types import NULL, TEXT, Type, array_of, scalar
from shardmill.storage.errors import InputError
from shardmill.tasks.layout import row_limits
from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.conventions.matlab_arrays import CellArray, CellItem, Matrix, Text
from shardmill.tasks.layout.variables import (
    ANY_DECODING,
    STORED,
    Decoder,
    Marks,
    Variable,
    common_type,
    is_integer,
    is_readable,
    join_path,
    parent_of,
)

NAME = "MATLAB"
REFERENCES = "#refs#"  # The group that holds the items of all cells.

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_ELEMENTS = {"double": "float64", "single": "float32", "logical": "bool", "canonical empty": "float64"}
_ELEMENTS |= {name: name for name in _INTEGERS}
_MARKS = ("MATLAB_class", "MATLAB_empty", "MATLAB_int_decode", "MATLAB_fields", "MATLAB_global", "H5PATH")
_ORDER = "in MATLAB's order of axes"
_NOTES = ("", "", _ORDER, f"{_ORDER}; if the samples run along the last, use --axis -1")  # By rank.
_SMALL_BYTES = 1 << 20
_MOST_COPIES = 100_000  # Cells that share items could otherwise multiply without end.


def apply(inventory: Inventory) -> None:
    file = _File(inventory)
    hidden = inventory.under(REFERENCES)
    for variable in inventory.unclaimed(inventory.under("")):
        if variable.path.partition("/")[0] != REFERENCES:
            inventory.replace(variable, *file.decode(variable, variable.path, ()))
    used = (
        each for each in hidden if each.path in file.used or file.classes.get(each.path) == "canonical empty"
    )
    inventory.discard_as_one(used, f"{REFERENCES}/*", NAME, "decoded into cells and structs")
    for variable in inventory.unclaimed(hidden):
        inventory.keep_stored(variable, NAME, "it is part of a MATLAB object", use="whole")


def _squeezed(shape: tuple[int, ...]) -> tuple[tuple[int, ...], str]:
    """Return the shape that a matrix is meant to have, and a word for a scalar or a vector."""
    if len(shape) != 2 or 1 not in shape:
        return shape, ""
    return ((), "scalar") if shape == (1, 1) else ((math.prod(shape),), "vector")


class _File:
    """Decodes the variables of one file, and notes which hidden items they use."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self.classes = inventory.texts("MATLAB_class")
        self.used: set[str] = set()
        self._count = 0

    def decode(self, variable: Variable, path: str, cells: tuple[str, ...]) -> list[Variable]:
        """Decode a stored variable into variables at `path`. `cells` are the cell arrays around it."""
        self._count += 1
        if self._count > len(self._inventory.under("")) + _MOST_COPIES:
            raise InputError(
                f"its cells repeat their items more than the limit of {_MOST_COPIES:,} times: use --raw"
            )
        row_limits.check_depth(path)
        self.used.add(variable.path)
        moved = variable if path == variable.path else variable.but(path=path, decoder=Decoder())
        if reason := self._obstacle(variable):
            return [
                moved.marked(
                    convention=NAME, note=f"kept as stored, as {reason}", use="whole", decoding=STORED
                )
            ]
        if variable.attribute in _MARKS or (cells and (variable.attribute or "").startswith("Python.")):
            marks = Marks(NAME, f"{NAME} bookkeeping", "bookkeeping")
            return [] if cells else [Variable.mention(path, variable.attribute, marks)]
        if variable.attribute is not None or not is_readable(variable):
            return [moved]
        if array := self._array(variable):
            return [array.but(path=path)]
        # The fields of an array of structs are cells in all but name.
        kind = self.classes.get(variable.path) or self.classes.get(parent_of(variable.path))
        if kind in ("cell", "struct") and variable.element == TEXT and variable.path not in cells:
            return self._cell(variable, path, (*cells, variable.path)) or [moved]
        return [moved]

    def _obstacle(self, variable: Variable) -> str:
        """Say why a variable must stay as stored, or return nothing if it can be decoded."""
        inventory, path = self._inventory, variable.path
        if any("MATLAB_sparse" in inventory.attributes(each) for each in (path, parent_of(path))):
            return "sparse MATLAB matrices are not decoded"
        kind = self.classes.get(path, "cell")
        is_object = kind not in _ELEMENTS and kind not in ("cell", "struct", "char")
        if (
            is_object
            or path.startswith("#subsystem#")
            or "MATLAB_object_decode" in inventory.attributes(path)
        ):
            return "it is part of a MATLAB object"
        return ""

    def _array(self, variable: Variable) -> Variable | None:
        """Decode numbers, text, or an empty array of any class."""
        kind = self.classes.get(variable.path, "")
        if not is_readable(variable) or not kind or self._obstacle(variable):
            return None
        element: Type = scalar(pa.type_for_alias(_ELEMENTS[kind])) if kind in _ELEMENTS else NULL
        if any(self._inventory.values(variable.path, "MATLAB_empty")) and is_integer(variable.element):
            marks = Marks(NAME, "decoded as empty", decoding=ANY_DECODING)
            if kind == "char":
                return variable.but(shape=(), element=TEXT, decoder=Text(is_empty=True), marks=marks)
            sizes = tuple(self._inventory.read(variable))
            sizes = sizes if 0 in sizes else (0, 0)
            return variable.but(
                shape=_squeezed(sizes)[0], element=element, nbytes=0, decoder=Matrix(sizes), marks=marks
            )
        sizes = (variable.shape or ())[::-1]
        if kind == "char" and is_integer(variable.element) and len(sizes) > 1 and 0 not in sizes:
            shape = () if len(sizes) == 2 and sizes[0] == 1 else (sizes[0], *sizes[2:])
            return variable.but(
                shape=shape, element=TEXT, decoder=Text(), marks=Marks(NAME, "decoded as text")
            )
        if kind not in _ELEMENTS:
            return None
        shape, decoding = _squeezed(sizes)
        element = element if kind == "logical" and is_integer(variable.element) else variable.element
        marks = Marks(NAME, _NOTES[min(len(shape), 3)], decoding=decoding)
        array = variable.stored[0]
        if len(shape) > 1 or (array.nbytes > _SMALL_BYTES and sizes[0] > 1):
            array = self._inventory.tree.transposed(array)
        return Variable(variable.path, None, shape, element, variable.nbytes, (array,), Matrix(sizes), marks)

    def _cell(self, variable: Variable, path: str, cells: tuple[str, ...]) -> list[Variable]:
        """Decode a cell array as one array if one type holds all its items, or else item by item."""
        stored_order = [str(target).lstrip("/") for target in self._inventory.read(variable)]
        if not stored_order or not all(map(self._inventory.under, stored_order)):
            return []
        targets = np.array(stored_order, object).reshape(variable.shape or ()).T
        shape, decoding = _squeezed(targets.shape)
        if (items := self._items(list(targets.flat))) is not None:
            kinds = (NULL if sizes is None else array_of(kind, sizes) for sizes, kind, *_ in items)
            if element := common_type(kinds):
                nbytes = sum(item[-1].nbytes for item in items)
                self.used.update(stored_order)
                marks = Marks(NAME, "its cells gathered into one array", decoding=decoding)
                return [
                    Variable(path, None, shape, element, nbytes, variable.stored, CellArray(items), marks)
                ]
        found = []
        for place, target in np.ndenumerate(targets.reshape(shape or 1)):
            item = join_path(path, ",".join(str(index + 1) for index in place))
            for each in self._inventory.under(target):
                found += self.decode(each, item + each.path.removeprefix(target), cells)
        return found

    def _items(self, targets: list[str]) -> list[CellItem] | None:
        """Describe the items of a cell array, or return None unless they are all arrays."""
        found = []
        for target in targets:
            dataset = self._inventory.datasets.get(target)
            if not (array := dataset and self._array(dataset)):
                return None
            found.append(array)
        # Among vectors, a scalar is a vector of one.
        is_vectors = any(each.rank == 1 and each.element != TEXT for each in found)
        items: list[CellItem] = []
        for each in found:
            assert isinstance(each.decoder, Matrix | Text)
            shape = None if each.shape == (0, 0) else (1,) if is_vectors and each.shape == () else each.shape
            items.append((shape, each.element, each.decoder, each.stored[0]))
        return items
