"""Nanopore FAST5: a file of one read is one row, as each read is in a file of many."""

from shardmill.tasks.layout.conventions.inventory import Inventory

NAME = "FAST5"


def apply(inventory: Inventory) -> None:
    if inventory.under("UniqueGlobalKey"):
        for dataset in inventory.datasets.values():
            inventory.remark(dataset, convention=NAME, use="whole")
