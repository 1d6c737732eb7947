"""The columns that both sides of a `join` or `zip` have: checked to be equal, or told apart by a suffix."""

from collections.abc import Collection, Mapping
from typing import Any

import msgspec
import pyarrow as pa

from shardmill.storage.columns.types import Record, Schema
from shardmill.storage.errors import InputError, UsageError
from shardmill.tasks.query.keys import first_mismatch, shown


class Overlap(msgspec.Struct, array_like=True, frozen=True):
    """What becomes of the second side's columns whose names the first side has too."""

    shared: tuple[str, ...] = ()  # Kept once.
    renamed: dict[str, str] = {}  # The second side's new names.

    @classmethod
    def between(cls, ours: Collection[str], theirs: Collection[str], suffix: str) -> "Overlap":
        both = tuple(name for name in theirs if name in ours)
        if not suffix:
            return cls(both)
        if taken := [name + suffix for name in both if name + suffix in ours or name + suffix in theirs]:
            raise UsageError(f"there already is a column {taken[0]!r}: choose another suffix")
        return cls((), {name: name + suffix for name in both})

    def added(self, theirs: Schema) -> Schema:
        """Return the columns that the second side adds to the result."""
        fields = (field for field in theirs.fields if field[0] not in self.shared)
        return Record(tuple((self.renamed.get(name, name), kind) for name, kind in fields))

    def needed(self, theirs: Schema, wanted: Collection[str] | None) -> list[str]:
        """Name the second side's columns to read. Shared ones are checked even if nothing uses them."""
        return [
            name
            for name in theirs.names
            if wanted is None or name in self.shared or self.renamed.get(name, name) in wanted
        ]

    def check(self, ours: Mapping[str, pa.Array], theirs: Mapping[str, pa.Array], file: str) -> None:
        """Raise `UsageError` if a shared column differs between some rows of `file` and their partners."""
        for name in self.shared:
            count = len(ours[name] if name in ours else theirs.get(name, ()))
            left, right = (side.get(name, pa.nulls(count)) for side in (ours, theirs))
            if (row := first_mismatch(left, right)) is not None:
                raise UsageError(
                    f"both frames have the column {name!r}, and a row of {file} has {shown([left], row)} "
                    f"where its partner has {shown([right], row)}: if that column tells which rows belong "
                    "together, join on it; to keep both columns, pass suffix='_right'"
                )

    def combine(self, ours: Mapping[str, pa.Array], theirs: Mapping[str, pa.Array]) -> dict[str, pa.Array]:
        """Return the first side's columns, and then those that the second adds."""
        added = {self.renamed.get(name, name): theirs[name] for name in theirs if name not in self.shared}
        if late := added.keys() & ours.keys():
            raise InputError(f"it has a column {min(late)!r}, as the other frame has: rename one")
        return {**ours, **added}


def checked_suffix(suffix: Any) -> str:
    """Check the `suffix` of a join or zip. None stands for no suffix."""
    if not isinstance(suffix, str | None):
        raise UsageError(f"a suffix is text, such as '_right', not {suffix!r:.60}")
    return str(suffix or "")
