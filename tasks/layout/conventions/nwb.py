"""Neurodata Without Borders: the columns of a table share their rows, and an indexed one is ragged."""

from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.conventions.ragged import Index, ragged
from shardmill.tasks.layout.variables import Variable, is_integer, is_readable, join_path

NAME = "NWB"

_METADATA = ("general", "specifications", "file_create_date")


def apply(inventory: Inventory) -> None:
    _mark_tables(inventory)
    if "nwb_version" in inventory.attributes(""):
        for name in _METADATA:
            for dataset in inventory.unclaimed(inventory.datasets_under(name)):
                inventory.remark(dataset, use="aside")


def _mark_tables(inventory: Inventory) -> None:
    for table, attribute in inventory.having("colnames").items():
        if not (ids := inventory.datasets.get(join_path(table, "id"))) or not ids.shape:
            continue
        for name in ["id", *map(str, inventory.read(attribute))]:
            if stored := inventory.datasets.get(join_path(table, name)):
                column = _with_indexes(inventory, stored)
                if (column.shape or ())[:1] == ids.shape:
                    inventory.replace(stored, column.marked(convention=NAME, use="rows", axes=(table,)))
                    inventory.discard(_indexes(inventory, stored), NAME, "decoded into ragged rows")


def _indexes(inventory: Inventory, column: Variable) -> list[Variable]:
    """List a column's index, that index's own index, and so on."""
    index = inventory.datasets.get(f"{column.path}_index")
    is_index = index and inventory.text(index.path, "neurodata_type") == "VectorIndex"
    return [index, *_indexes(inventory, index)] if index and is_index else []


def _with_indexes(inventory: Inventory, stored: Variable) -> Variable:
    """Return a column divided by all of its indexes, or without a shape if one does not fit."""
    column = inventory.current(stored)[0]
    for each in _indexes(inventory, stored):
        index, length = Index(each, "ends"), (column.shape or (-1,))[0]
        is_usable = is_readable(each) and is_integer(each.element) and each.rank == 1
        if not is_usable or index.total(inventory.tree, length) != length:
            inventory.keep_stored(stored, NAME, f"{each.path} does not fit it")
            return column.but(shape=None)
        column = ragged(column, index)
    return column
