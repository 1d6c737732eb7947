"""ODIM weather radar: each sweep or map is whole, and its counts become physical values."""

import math
import re

import pyarrow as pa

from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.conventions.wrappers import Recoded
from shardmill.tasks.layout.variables import Variable, number_dtype

NAME = "ODIM"

_DATA = re.compile(r"(dataset\d+)(/data\d+|/quality\d+|/data\d+/quality\d+)/data")


def apply(inventory: Inventory) -> None:
    for path, dataset in inventory.datasets.items():
        if not (match := _DATA.fullmatch(path)) or not (variable := inventory.decoded(path)):
            continue
        groups = [f"{match[1]}{match[2]}/what"]
        if "quality" not in path:  # A quantity takes from the groups above what it does not say itself.
            groups += [f"{match[1]}/what", "what"]
        what = {
            name: each for group in reversed(groups) for name, each in inventory.attributes(group).items()
        }
        if quantity := what.get("quantity"):
            units = inventory.text(quantity.path, "quantity")
            inventory.declare(variable, units=units, units_attribute=quantity.name)
        if variable.decoder is None:
            variable = _physical(inventory, variable, what)
        inventory.replace(
            dataset, variable.marked(convention=NAME, use="whole", axes=variable.marks.axes or ("y", "x"))
        )


def _physical(inventory: Inventory, variable: Variable, what: dict[str, Variable]) -> Variable:
    """Apply the gain, the offset and the `nodata` value in `what` to a dataset of counts."""

    def number(name: str, default: float) -> float:
        match inventory.read(what.get(name)):
            case [int() | float() as value] if math.isfinite(value):
                return value
        return default

    gain, offset, nodata = number("gain", 1) or 1, number("offset", 0), number("nodata", math.nan)
    if (dtype := number_dtype(variable.element)) is None:
        return variable
    if (gain, offset) != (1, 0):
        variable = Recoded.widened(pa.float64(), variable, (nodata,), gain, offset)
        return variable.marked(note="with its gain and offset applied, and NaN for nodata")
    if dtype.kind == "f" and not math.isnan(nodata):
        return Recoded.around(variable, (nodata,)).marked(note="with NaN for nodata")
    if float(nodata).is_integer():
        inventory.declare(variable, fills=(int(nodata),))
    return variable
