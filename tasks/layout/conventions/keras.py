"""Keras: a model's weights make sense only together, however large one layer is."""

from shardmill.tasks.layout.conventions.inventory import Inventory

NAME = "Keras"


def apply(inventory: Inventory) -> None:
    is_marked = bool(inventory.having("weight_names"))
    for path, dataset in inventory.datasets.items():
        if is_marked or path.rpartition("/")[0].endswith("/vars"):
            inventory.remark(dataset, convention=NAME, use="whole")
