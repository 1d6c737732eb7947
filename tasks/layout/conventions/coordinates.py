"""The coordinate variables of netCDF, Zarr and HDF5's dimension scales, which label their axes."""

import re

from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.variables import Variable, last_name_of

# Along these axes a number names a channel, so other numbers are other things and not another tile.
_CHANNELS = re.compile(r"(chan(nel)?|band|p?lev(el)?|pressure_level)s?|isobaric.*", re.IGNORECASE)


def apply(inventory: Inventory) -> None:
    users: dict[str, list[Variable]] = {}
    for path, axes in inventory.dimensions.items():
        if variable := inventory.decoded(path):
            for axis in filter(None, axes):
                users.setdefault(axis, []).append(variable)
    for axis, along in users.items():
        name, labels = last_name_of(axis), inventory.decoded(axis)
        if labels and labels.marks.axis == name and not inventory.declared(labels).clock:
            inventory.label_axis(axis, name, labels, along, are_names=bool(_CHANNELS.fullmatch(name)))
