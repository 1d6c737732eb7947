"""An input file, as jobs and datasets record it."""

import itertools
import re
from collections.abc import Collection

import msgspec

from shardmill.storage.records import digest
from shardmill.storage.stores import Blob, Entry, open_store


class InputFile(msgspec.Struct, frozen=True, omit_defaults=True):
    root: str  # The folder or URL that the input named. Links may be followed only below it.
    name: str  # Relative to `root`, and unique in a dataset.
    size: int
    stamp: str
    marker: str = ""  # Set for a folder that is one input, such as a Zarr store: the file that marks it.
    via: "SideInput | None" = None

    @classmethod
    def of_folder(cls, root: str, name: str, marker: Entry, entries: Collection[Entry]) -> "InputFile":
        """Its fingerprint covers every file in it."""
        contents = digest(sorted((entry.key[len(name) :].lstrip("/"), *entry[1:]) for entry in entries))
        size = sum(entry.size for entry in entries)
        return cls(root, name, size, f"{marker.stamp}/{contents}", marker.key.rpartition("/")[2])

    @property
    def location(self) -> str:
        return f"{self.root.rstrip('/')}/{self.name}"

    @property
    def fingerprint(self) -> tuple[int, str]:
        return self.size, self.stamp

    def under(self, root: str) -> "InputFile":
        """The same file, named from another folder above it."""
        return msgspec.structs.replace(self, root=root, name=self.location[len(root) :].lstrip("/"))

    def open(self) -> Blob:
        return open_store(self.root).open(self.name)

    def has_changed(self) -> bool:
        if self.via:
            return self.via.file.has_changed()
        try:
            if self.marker:  # This is asked for every shard, and a folder may hold millions of chunks.
                entry = open_store(self.location).stat(self.marker)
                return entry is None or entry.stamp != self.stamp.rpartition("/")[0]
            entry = open_store(self.root).stat(self.name)
        except PermissionError:  # Reading it fails too, and says why.
            return False
        return entry is None or (entry.size, entry.stamp) != self.fingerprint


class SideInput(msgspec.Struct, frozen=True):
    """How a file came into a job that combines several inputs."""

    side: int
    reader: str
    file: InputFile  # As that side alone would name it.
    peers: int  # How many files the side has.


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
