"""Keras: a model's weights make sense only together, however large one layer is."""

from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.variables import parent_of

NAME = "Keras"


def apply(inventory: Inventory) -> None:
    is_marked = bool(inventory.having("weight_names"))
    for path, dataset in inventory.datasets.items():
        if is_marked or parent_of(path).endswith("/vars"):
            inventory.remark(dataset, convention=NAME, use="whole")
