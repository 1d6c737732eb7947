"""What a column's numbers stand for. Rows from two places may share a column only if that agrees."""

import msgspec


class AxisLabels(msgspec.Struct, frozen=True):
    """Digests of the names or coordinates along one axis of a column."""

    name: str
    order_digest: bytes
    set_digest: bytes  # The same for the same labels in any order.
    direction: int  # 1 if they are numbers that only rise, and -1 if they only fall.
    may_differ: bool  # Other labels are only another place, as with the tiles of a map.


class Meaning(msgspec.Struct, frozen=True, omit_defaults=True):
    units: str = ""
    calendar: str | None = None  # Set for times that stay numbers, whose `units` name an epoch.
    axes: tuple[AxisLabels, ...] = ()
