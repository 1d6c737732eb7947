"""PyTables: its indexes and marks are left out, and its bools, times, text and pickles are decoded."""

import functools
import itertools
import re

import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.conform import conform
from shardmill.storage.columns.encode import binaries, shape_rows, texts
from shardmill.storage.columns.types import BYTES, TEXT, List, Record, Tensor, Type, arrow_type, scalar
from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.conventions.pickles import looks_pickled
from shardmill.tasks.layout.variables import Decoder, Variable, from_code_units, is_readable, numbers

NAME = "PyTables"
PICKLE_NOTE = "a pickle, which is never run, kept as bytes"

_CLASSES = {"GROUP", "ARRAY", "CARRAY", "EARRAY", "VLARRAY", "TABLE"}
_MARKS = re.compile(
    r"CLASS|VERSION|FLAVOR|EXTDIM|NROWS|FILTERS|AUTO_INDEX|PSEUDOATOM|PYTABLES_FORMAT_VERSION|FIELD_\d+_(NAME|FILL)"
)
_BOOL, _UINT8, _UINT32 = scalar(pa.bool_()), scalar(pa.uint8()), scalar(pa.uint32())
_INT32, _INT64 = scalar(pa.int32()), scalar(pa.int64())
_STORED_AS: dict[Type, tuple[str, Type]] = {
    _UINT8: ("bitfield", _BOOL),
    _INT32: ("time", scalar(pa.timestamp("s"))),
    _INT64: ("time", scalar(pa.timestamp("us"))),
}
_ATOMS = {"object": List(_UINT8), "vlstring": List(_UINT8), "vlunicode": List(_UINT32)}


class Strings(Decoder, frozen=True):
    """Text or bytes from rows of code units, or bytes from text."""

    def convert(self, cells: pa.Array, variable: Variable, *, check: bool) -> pa.Array:
        if not arrays.is_list(cells.type):
            return cells.view(pa.large_binary())
        units, offsets, *_ = arrays.take_apart(cells, List(_UINT8))
        rows = [numbers(units)[start:stop] for start, stop in itertools.pairwise(offsets)]
        if units.type == pa.uint32():
            return from_code_units(rows)
        return (texts if variable.element == TEXT else binaries)([row.tobytes() for row in rows])


class Atoms(Decoder, frozen=True):
    """Bools and times from integers, wherever the variable's type has them."""

    def convert(self, cells: pa.Array, variable: Variable, *, check: bool) -> pa.Array:
        return _restored(cells, variable.stored[0].element, variable.element)


def _restored(cells: pa.Array, stored: Type, meant: Type) -> pa.Array:
    """Convert cells to the type that is meant, in which some integers are bools or times."""
    if stored == meant:
        return cells
    if isinstance(stored, Record) and isinstance(meant, Record):
        kinds = dict(meant.fields)
        fields = {name: _restored(cells.field(name), kind, kinds[name]) for name, kind in stored.fields}
        return arrays.record(fields, len(cells))
    if isinstance(stored, Tensor) and isinstance(meant, Tensor):
        flat = arrays.fixed_values(cells, len(stored.shape))
        return shape_rows(_restored(flat, stored.element, meant.element), len(cells), stored.shape)
    if meant == _BOOL:
        return conform(cells, meant)
    counts = numbers(cells).astype(np.int64)
    if stored == _INT64:  # Its halves are the seconds and the microseconds.
        counts = (counts >> 32) * 1_000_000 + counts.astype(np.int32)
    return arrays.wrap(counts).view(arrow_type(meant))


def apply(inventory: Inventory) -> None:
    classes = inventory.texts("CLASS")
    for path in (path for path, kind in classes.items() if kind == "TINDEX"):
        inventory.discard_as_one(inventory.under(path), path, NAME, "a PyTables index")
    for path in (path for path, kind in classes.items() if kind in _CLASSES):
        for attribute in inventory.unclaimed(inventory.attributes(path).values()):
            _decode_attribute(inventory, attribute)
        dataset = inventory.datasets.get(path)
        if dataset and is_readable(dataset) and not inventory.is_claimed(dataset):
            _decode_dataset(inventory, dataset)


def _decode_attribute(inventory: Inventory, attribute: Variable) -> None:
    name = attribute.attribute or ""
    text = inventory.text(attribute.path, name)
    if _MARKS.fullmatch(name) or (name == "TITLE" and not text):
        inventory.discard([attribute], NAME)
    elif looks_pickled(text):
        inventory.replace(attribute, as_pickle(attribute))


def as_pickle(variable: Variable) -> Variable:
    return variable.but(element=BYTES, decoder=Strings()).marked(
        convention=NAME, note=PICKLE_NOTE, decoding="pickle"
    )


def _decode_dataset(inventory: Inventory, dataset: Variable) -> None:
    atom = inventory.text(dataset.path, "PSEUDOATOM")
    if _ATOMS.get(atom) != dataset.element:
        element = meant_type(inventory, dataset)
        if element != dataset.element:
            decoded = dataset.but(element=element, decoder=Atoms())
            inventory.replace(dataset, decoded.marked(convention=NAME, note="bools and times decoded"))
    elif atom == "object":
        inventory.replace(dataset, as_pickle(dataset))
    else:
        decoded = dataset.but(element=TEXT, decoder=Strings())
        inventory.replace(dataset, decoded.marked(convention=NAME, note="decoded as text"))


def meant_type(inventory: Inventory, dataset: Variable) -> Type:
    """The type of a dataset's cells, given how PyTables stores bools and times."""
    stored_classes = functools.cache(lambda: inventory.tree.stored_classes(dataset.stored[0]))

    def meant(kind: Type, names: tuple[str, ...]) -> Type:
        if isinstance(kind, Record):
            return Record.of({name: meant(field, (*names, name)) for name, field in kind.fields})
        if isinstance(kind, Tensor):
            return Tensor(meant(kind.element, names), kind.shape)
        stored_class, plain = _STORED_AS.get(kind, ("", kind))
        return plain if stored_class and stored_classes().get(names) == stored_class else kind

    return meant(dataset.element, ())
