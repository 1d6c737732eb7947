"""Files that `shardmill export` wrote. Each dataset is a column, with marks for what HDF5 has no type for."""

from collections.abc import Iterator

import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.encode import ragged_rows
from shardmill.storage.columns.types import (
    BYTES,
    SOURCE_COLUMN,
    List,
    Ragged,
    Scalar,
    apart_from_source,
    scalar,
)
from shardmill.tasks.layout.conventions.columns import TableColumn
from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.fetching import Values
from shardmill.tasks.layout.variables import Decoder, Variable, numbers

NAME = "shardmill"
MARK = "shardmill_export"  # An attribute of the root.
NULLS = ".is_null"  # Ends the name of the dataset that marks another's nulls.
FORM = "shardmill_form"  # An attribute: "bytes" on lists of uint8, or "ragged" on a group of data and shape.
ZONE = "timezone"  # An attribute of times, which are stored in UTC.

_BYTE_LISTS = List(scalar(pa.uint8()))


class Retyped(TableColumn, frozen=True):
    """Gives times their zone, and makes bytes of lists of uint8."""

    def cells(self, values: Values, variable: Variable, rows: range) -> Iterator[pa.Array]:
        assert isinstance(variable.element, Scalar)
        for cells in super().cells(values, variable, rows):
            if variable.element != BYTES:
                yield cells.view(variable.element.arrow)
                continue
            lists = arrays.take_apart(cells, _BYTE_LISTS)
            offsets, data = pa.py_buffer(lists.offsets), pa.py_buffer(numbers(lists.values))
            yield pa.Array.from_buffers(
                BYTES.arrow, len(cells), [arrays.validity(lists.absent), offsets, data]
            )


class Reshaped(Decoder, frozen=True):
    """Makes arrays of varying shape from their flat values and their shapes."""

    def cells(self, values: Values, variable: Variable, rows: range) -> Iterator[pa.Array]:
        streams = [values.stored_cells(each, rows) for each in variable.stored]
        for data, shapes, *mask in zip(*streams, strict=True):
            absent = numbers(mask[0]) != 0 if mask else None
            yield ragged_rows(data.flatten(), list(map(tuple, shapes.to_pylist())), absent)


def apply(inventory: Inventory) -> None:
    datasets = inventory.datasets
    inventory.discard_attributes([MARK], [""], NAME)
    for group, form in inventory.texts(FORM).items():
        if form == "ragged":
            _join_ragged(inventory, group)
    for dataset in list(inventory.unclaimed(datasets.values())):
        if not (dataset.path.endswith(NULLS) and dataset.path.removesuffix(NULLS) in datasets):
            _restore(inventory, dataset)


def _join_ragged(inventory: Inventory, group: str) -> None:
    data, shape, mask = (inventory.datasets.get(group + end) for end in ("/data", "/shape", NULLS))
    if not (data and shape and isinstance(data.element, List) and isinstance(shape.element, List)):
        return
    parts = [data, shape, *([mask] if mask else [])]
    if all(part.shape == data.shape for part in parts):
        stored = tuple(array for part in parts for array in part.stored)
        column = data.but(path=group, element=Ragged(data.element.element), stored=stored, decoder=Reshaped())
        inventory.absorb(parts, column.marked(use="rows"), NAME, "decoded into arrays of varying shape")
        inventory.discard(inventory.under(group), NAME)


def _restore(inventory: Inventory, dataset: Variable) -> None:
    """Give a dataset the nulls, the type and the name of the column that it was exported from."""
    path, element, parts = dataset.path, dataset.element, [dataset]
    if (mask := inventory.datasets.get(path + NULLS)) and mask.shape == dataset.shape:
        parts.append(mask)
    zone = inventory.text(path, ZONE)
    if zone and isinstance(element, Scalar) and pa.types.is_timestamp(element.arrow):
        element = scalar(pa.timestamp(element.arrow.unit, zone))
    elif inventory.text(path, FORM) == "bytes" and element == _BYTE_LISTS:
        element = BYTES
    column, is_masked = dataset.marked(use="rows"), len(parts) > 1
    if is_masked or element != dataset.element:
        decoder = (TableColumn if element == dataset.element else Retyped)(is_masked=is_masked)
        stored = tuple(array for part in parts for array in part.stored)
        column = column.but(element=element, stored=stored, decoder=decoder)
        inventory.absorb(parts, column, NAME, "decoded into the column that was exported")
        inventory.discard_attributes([FORM, ZONE], [path], NAME)
    elif apart_from_source(path) != path:
        column = column.but(path=apart_from_source(path), decoder=Decoder())
        inventory.absorb(parts, column, NAME, f"renamed, as every row gets a {SOURCE_COLUMN}")
    else:
        inventory.remark(dataset, convention=NAME, use="rows")
