"""The ways to make new rows out of a query's, as immutable records. `tasks/query/expansion` runs them."""

from typing import Literal, TypeAlias

import msgspec

Offsets: TypeAlias = int | tuple[int, ...]  # A number n stands for 0 to n - 1.


class _Expansion(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, tag=str.lower):
    pass


class Explode(_Expansion, frozen=True):
    """A row for each slice along the first axis of these columns."""

    names: tuple[str, ...]


class Patches(_Expansion, frozen=True):
    """A row for each tile of a column."""

    name: str
    shape: tuple[int, ...]  # Along a row's first axes.
    stride: tuple[int, ...]


class Windows(_Expansion, frozen=True):
    """A row for each window. `Dataset.windows` describes the fields."""

    offsets: int | tuple[int, ...] | dict[str, Offsets]
    stride: int = 1
    by: tuple[str, ...] = ()
    crosses_sources: bool = False
    on: str | None = None
    step: int | float | str | None = None  # Text is a count and a unit of NumPy's, as in "6h".
    pad: Literal["edge"] | None = None


class Take(_Expansion, frozen=True):
    """Some rows, windows or patches of one dataset, in any order."""

    items: tuple[bytes, ...]  # Compressed chunks of their numbers.
    count: int
    parts: int  # The numbers hold while the dataset begins with this many parts, which have this digest.
    digest: str
    of: Windows | Patches | None = None


Expansion: TypeAlias = Explode | Patches | Windows | Take
