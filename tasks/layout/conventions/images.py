"""Images and maps, by the marks of several formats. Their lines are not rows."""

import re

from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.variables import Variable

NAME = "image"

_VERTICAL = re.compile(r"y|ydim(:.*)?|n?lat(itude)?|south_north|northing|height", re.IGNORECASE)
_HORIZONTAL = re.compile(r"x|xdim(:.*)?|n?lon(gitude)?|west_east|easting|width", re.IGNORECASE)
_GRIDS = "HDFEOS/GRIDS/"
_NEXUS_RANKS = {"image": 2, "rgb-image": 3, "rgba-image": 3, "hsl-image": 3, "cmyk-image": 3}


def apply(inventory: Inventory) -> None:
    for path, dataset in inventory.datasets.items():
        variable = inventory.decoded(path)
        if variable and not variable.marks.use and _is_image(inventory, path, variable):
            inventory.remark(dataset, convention=variable.marks.convention or NAME, use="image")


def _is_image(inventory: Inventory, path: str, variable: Variable) -> bool:
    shape, attributes = variable.shape or (), inventory.attributes(path)
    if len(shape) not in (2, 3):
        return False
    if inventory.text(path, "CLASS") == "IMAGE":  # HDF5's own mark. A third axis is colours, or else frames.
        return len(shape) == 2 or "INTERLACE_MODE" in attributes or shape[-1] in (3, 4)
    if _NEXUS_RANKS.get(inventory.text(path, "interpretation")) == len(shape):
        return True
    names = _dimension_names(inventory, path, variable)
    if any(_VERTICAL.fullmatch(name) for name in names[:1]) and any(map(_HORIZONTAL.fullmatch, names[1:2])):
        return True
    return len(shape) == 2 and (path.startswith(_GRIDS) or _is_projected(inventory, path))


def _dimension_names(inventory: Inventory, path: str, variable: Variable) -> tuple[str, ...]:
    labels = inventory.values(path, "DIMENSION_LABELS") or inventory.text(path, "DimensionNames").split(",")
    return variable.marks.axes or tuple(map(str, labels))


def _is_projected(inventory: Inventory, path: str) -> bool:
    """Whether CF says that it lies on a map projection, and is not a series at stations or along a track."""
    return "grid_mapping" in inventory.attributes(path) and "featureType" not in inventory.attributes("")
