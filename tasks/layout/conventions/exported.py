"""Files that `shardmill export` wrote: every dataset is a column, and some have a mask of their nulls."""

from shardmill.storage.columns.types import SOURCE_COLUMN, apart_from_source
from shardmill.tasks.layout.conventions.columns import TableColumn
from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.variables import Decoder

NAME = "shardmill"
MARK = "shardmill_export"  # An attribute of the root.
NULLS = ".is_null"  # Ends the name of the dataset that marks another's nulls, which HDF5 has no form for.


def apply(inventory: Inventory) -> None:
    datasets = dict(inventory.datasets)
    inventory.discard_attributes([MARK], [""], NAME)
    for path, dataset in datasets.items():
        if path.endswith(NULLS) and path.removesuffix(NULLS) in datasets:
            continue
        column = dataset.marked(use="rows")
        if (mask := datasets.get(path + NULLS)) and mask.shape == dataset.shape:
            column = column.but(stored=(*dataset.stored, *mask.stored), decoder=TableColumn(is_masked=True))
            inventory.absorb([dataset, mask], column, NAME, "decoded into one column with nulls")
        elif apart_from_source(path) != path:
            column = column.but(path=apart_from_source(path), decoder=Decoder())
            inventory.absorb([dataset], column, NAME, f"renamed, as every row gets a {SOURCE_COLUMN}")
        else:
            inventory.remark(dataset, convention=NAME, use="rows")
