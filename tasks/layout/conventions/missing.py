"""Missing values in plain numbers, and netCDF variables that end before their unlimited dimension does."""

from shardmill.tasks.layout.conventions.cf import NAME
from shardmill.tasks.layout.conventions.cf_fills import ATTRIBUTES, fills_of, is_netcdf
from shardmill.tasks.layout.conventions.cf_values import Packed
from shardmill.tasks.layout.conventions.inventory import Inventory
from shardmill.tasks.layout.conventions.wrappers import Padded, Recoded
from shardmill.tasks.layout.variables import STORED, Variable, number_dtype


def apply(inventory: Inventory) -> None:
    declaring = {path for name in ATTRIBUTES for path in inventory.having(name)}
    paths, lengths = (
        (inventory.datasets, _dimension_lengths(inventory)) if is_netcdf(inventory) else (declaring, {})
    )
    for path in paths:
        if not (variable := inventory.decoded(path)):
            continue
        own, axes = variable.shape or (), inventory.dimensions.get(path, [])
        shape = tuple(lengths.get(axis, size) for axis, size in zip(axes, own, strict=False))
        shape += own[len(shape) :]
        changed, fill = _without_fills(inventory, path, variable, path in declaring, is_short=shape != own)
        if shape != own:
            note = "filled up to the length of its unlimited dimension"
            changed = Padded.to(shape, changed, fill).marked(
                convention=NAME, note="; ".join(filter(None, [changed.marks.note, note]))
            )
        if changed is not variable:
            inventory.replace(inventory.datasets[path], changed)


def _dimension_lengths(inventory: Inventory) -> dict[str, int]:
    """Find each dimension's length in its longest variable, as one is only stored as far as it is written."""
    lengths: dict[str, int] = {}
    for path, axes in inventory.dimensions.items():
        if variable := inventory.decoded(path):
            for axis, size in zip(axes, variable.shape or (), strict=False):
                if axis:
                    lengths[axis] = max(size, lengths.get(axis, 0))
    return lengths


def _without_fills(
    inventory: Inventory, path: str, variable: Variable, is_declared: bool, *, is_short: bool
) -> tuple[Variable, int | None]:
    """Turn the fill values of floats into NaN. Integers keep theirs, which is declared and returned."""
    dtype = number_dtype(variable.element)
    if dtype is None or isinstance(variable.decoder, Packed) or variable.marks.decoding == STORED:
        return variable, None
    # A sensor that saturates gives the default of the narrow and unsigned types as a true value.
    is_default_safe = dtype.kind != "u" and dtype.itemsize >= 4
    if not (fills := fills_of(inventory, path, dtype, with_default=is_default_safe or is_short)):
        return variable, None
    if dtype.kind != "f":
        inventory.declare(variable, fills=fills)
        return variable, int(fills[0])
    masked = Recoded.around(variable, fills)
    return masked.marked(convention=NAME, note="with NaN for fill values") if is_declared else masked, None
