"""An input file, as jobs and datasets record it."""

import itertools
import re
from collections.abc import Collection

import msgspec

from shardmill.storage.stores import Blob, open_store


class InputFile(msgspec.Struct, frozen=True):
    root: str  # The folder or URL that the input named. Links may be followed only below it.
    name: str  # Relative to `root`, and unique in a dataset.
    size: int
    stamp: str

    @property
    def location(self) -> str:
        return f"{self.root.rstrip('/')}/{self.name}"

    @property
    def fingerprint(self) -> tuple[int, str]:
        return self.size, self.stamp

    def under(self, root: str) -> "InputFile":
        """The same file, named from another folder above it."""
        return InputFile(root, self.location[len(root) :].lstrip("/"), self.size, self.stamp)

    def open(self) -> Blob:
        return open_store(self.root).open(self.name)

    def has_changed(self) -> bool:
        entry = open_store(self.root).stat(self.name)
        return entry is None or (entry.size, entry.stamp) != self.fingerprint


class Failure(msgspec.Struct, frozen=True):
    """Why one file could not be converted."""

    file: str
    cause: str


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `ep2` before `ep10`."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def some_of(names: Collection[str], most: int = 3) -> str:
    shown = ", ".join(itertools.islice(names, most))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
