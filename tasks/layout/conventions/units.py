"""An attribute that gives a dataset's units, as in CF, NeXus and NWB."""

from shardmill.tasks.layout.conventions.cf_times import UNITS as TIME_UNITS
from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.variables import name_of


def apply(inventory: Inventory) -> None:
    for attribute in ("Unit", "unit", "Units", "units"):
        for path, units in inventory.texts(attribute).items():
            if units.strip() and not TIME_UNITS.fullmatch(units) and (variable := inventory.decoded(path)):
                spelled = units.encode(errors="surrogateescape").decode(errors="replace").strip()
                inventory.declare(variable, units=spelled, units_attribute=name_of(path, attribute))
