"""Buckets of like samples, as SeisBench packs its traces: `bucket0`, `bucket1`… are stacked."""

import re

from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.variables import last_name_of

NAME = "buckets"

_BUCKET = re.compile(r"bucket_?\d+")


def apply(inventory: Inventory) -> None:
    for dataset in inventory.unclaimed(inventory.datasets.values()):
        if dataset.rank > 1 and _BUCKET.fullmatch(last_name_of(dataset.path)):
            inventory.remark(dataset, convention=NAME, use="bucket")
