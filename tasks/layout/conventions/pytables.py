"""PyTables: its indexes and marks are left out, and its bools, strings and pickles are told from numbers."""

import itertools
import re

import pyarrow as pa

from shardmill.storage import arrays
from shardmill.storage.conform import conform
from shardmill.storage.encode import binaries, texts
from shardmill.storage.types import BYTES, TEXT, List, Record, Tensor, Type, innermost, scalar
from shardmill.tasks.layout.conventions.inventory import Inventory, is_readable, numbers
from shardmill.tasks.layout.conventions.pickles import looks_pickled
from shardmill.tasks.layout.variables import Decoder, Variable

NAME = "PyTables"
PICKLE_NOTE = "a pickle, which is never run, kept as bytes"

_CLASSES = {"GROUP", "ARRAY", "CARRAY", "EARRAY", "VLARRAY", "TABLE"}
_MARKS = re.compile(
    r"CLASS|VERSION|FLAVOR|EXTDIM|NROWS|FILTERS|AUTO_INDEX|PSEUDOATOM|PYTABLES_FORMAT_VERSION|FIELD_\d+_(NAME|FILL)"
)
_BOOL, _UINT8, _UINT32 = scalar(pa.bool_()), scalar(pa.uint8()), scalar(pa.uint32())
_ATOMS = {"object": List(_UINT8), "vlstring": List(_UINT8), "vlunicode": List(_UINT32)}


class Strings(Decoder, frozen=True):
    """Text or bytes from rows of code units, or bytes from text."""

    def convert(self, cells: pa.Array, variable: Variable, *, check: bool) -> pa.Array:
        if not arrays.is_list(cells.type):
            return cells.view(pa.large_binary())
        units, offsets, *_ = arrays.take_apart(cells, List(_UINT8))
        rows = [numbers(units)[start:stop] for start, stop in itertools.pairwise(offsets)]
        if units.type == pa.uint32():
            return texts(
                [
                    row.astype("<u4")
                    .tobytes()
                    .decode("utf-32-le", "surrogatepass")
                    .encode(errors="surrogatepass")
                    for row in rows
                ]
            )
        return (texts if variable.element == TEXT else binaries)([row.tobytes() for row in rows])


class Bools(Decoder, frozen=True):
    """Bools from bytes, wherever the variable's type has them."""

    def convert(self, cells: pa.Array, variable: Variable, *, check: bool) -> pa.Array:
        return conform(cells, variable.element)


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
        convention=NAME, note=PICKLE_NOTE, meaning="pickle"
    )


def _decode_dataset(inventory: Inventory, dataset: Variable) -> None:
    atom = inventory.text(dataset.path, "PSEUDOATOM")
    if _ATOMS.get(atom) != dataset.element:
        element = with_bools(inventory, dataset)
        if element != dataset.element:
            inventory.replace(dataset, dataset.but(element=element, decoder=Bools()).marked(convention=NAME))
    elif atom == "object":
        inventory.replace(dataset, as_pickle(dataset))
    else:
        decoded = dataset.but(element=TEXT, decoder=Strings())
        inventory.replace(dataset, decoded.marked(convention=NAME, note="decoded as text"))


def with_bools(inventory: Inventory, dataset: Variable) -> Type:
    """The type of a dataset's cells, given that PyTables stores a bool as a bitfield."""
    element = dataset.element
    fields: dict[str, Type] = dict(element.fields) if isinstance(element, Record) else {"": element}
    if _UINT8 not in map(innermost, fields.values()):
        return element
    for name in inventory.tree.bitfields(dataset.stored[0]):
        kind = fields[name]
        if isinstance(kind, Tensor) and kind.element == _UINT8:
            fields[name] = Tensor(_BOOL, kind.shape)
        elif kind == _UINT8:
            fields[name] = _BOOL
    return Record.of(fields) if isinstance(element, Record) else fields[""]
