"""Cooler: a contact matrix has a row for each pixel, and its bins and indexes are stored once."""

from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.variables import join_path

NAME = "Cooler"


def apply(inventory: Inventory) -> None:
    for root in inventory.having("nnz"):
        # A file of single cells has many matrices with names of their own, which stay side by side.
        if join_path(root, "pixels/bin1_id") not in inventory.datasets or root.startswith("cells/"):
            continue
        for dataset in inventory.unclaimed(inventory.datasets_under(root)):
            is_pixel = dataset.path.startswith(join_path(root, "pixels/"))
            inventory.remark(dataset, convention=NAME, use="rows" if is_pixel else "aside")
