"""BIOM: a row for each sample, with its counts as a sparse row."""

from shardmill.tasks.layout.conventions import sparse
from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.variables import Marks

NAME = "BIOM"


def apply(inventory: Inventory) -> None:
    shape, marks = inventory.values("", "shape")[::-1], Marks(NAME, sparse.NOTE, "rows")
    if sparse.decode(inventory, "sample/matrix", shape, is_by_column=False, marks=marks):
        for dataset in inventory.unclaimed(inventory.datasets_under("")):
            is_row = dataset.path.startswith(("sample/ids", "sample/metadata/"))
            inventory.remark(dataset, convention=NAME, use="rows" if is_row else "aside")
