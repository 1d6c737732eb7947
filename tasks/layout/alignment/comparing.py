"""Tell whether the columns of two stored datasets mean the same, so that their rows can be merged."""

from collections.abc import Iterator

import msgspec

from shardmill.tasks.layout.alignment.clocks import conversion
from shardmill.tasks.layout.alignment.units import same_units
from shardmill.tasks.layout.decision import decode_decision
from shardmill.tasks.layout.declarations import NO_STANDARD, Standard


def standard_in(decision: bytes) -> Standard:
    """Return the standard in a layout's decision. Only the readers of trees of arrays store one."""
    try:
        return decode_decision(decision).standard
    except msgspec.DecodeError:
        return NO_STANDARD


def differences(first: Standard, second: Standard) -> Iterator[str]:
    """Describe each way in which rows held to two standards do not belong in the same columns."""
    units, fills = dict(first.units), dict(first.fills)
    for name, theirs in second.units:
        if not same_units(units.get(name, theirs), theirs):
            yield f"{name!r} is in {units[name]!r} in one, and in {theirs!r} in the other"
    for name, fill in second.fills:
        if fill is not None and fills.get(name) not in (None, fill):
            yield f"{name!r} has the fill value {fills[name]} in one, and {fill} in the other"
    clocks = {clock.name: clock for clock in first.clocks}
    for other in second.clocks:
        clock = clocks.get(other.name, other)
        factor, shift = conversion(clock.units, clock.calendar, other.units, other.calendar) or (0, 0)
        if factor != 1 or shift:
            yield f"{clock.name!r} is in {clock.units!r} in one, and in {other.units!r} in the other"
    axes = {axis.name: axis for axis in first.axes}
    for axis in second.axes:
        own = axes.get(axis.name, axis)
        are_tiles = own.others == axis.others == "kept" and own.set_digest != axis.set_digest
        if own.direction * axis.direction < 0 if are_tiles else own.order_digest != axis.order_digest:
            yield f"the labels along {axis.name!r} differ, or are in another order"
