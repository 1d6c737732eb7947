"""Loom: a row for each cell, which the matrix and its layers keep along their second axis."""

from shardmill.tasks.layout.conventions.inventory import Inventory

NAME = "Loom"


def apply(inventory: Inventory) -> None:
    matrix = inventory.datasets.get("matrix")
    if not (matrix and matrix.rank == 2 and inventory.under("col_attrs")):
        return
    for dataset in inventory.datasets.values():
        group = dataset.path.partition("/")[0]
        if group in ("matrix", "layers") and dataset.shape == matrix.shape:
            inventory.remark(dataset, convention=NAME, use="rows", axes=("gene", "cell"), row_axis=1)
        elif group == "col_attrs":
            inventory.remark(dataset, convention=NAME, use="rows", axes=("cell",))
        else:
            axes = ("gene",) if group == "row_attrs" else ()
            inventory.remark(dataset, convention=NAME, use="aside", axes=axes)
