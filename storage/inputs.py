"""An input, as jobs and datasets record it."""

import itertools
import re
from collections.abc import Collection

import msgspec
from msgspec.structs import replace

from shardmill.storage.errors import InputError
from shardmill.storage.naming import path_between
from shardmill.storage.records import digest
from shardmill.storage.stores import Blob, Entry, Store, open_store

_DIGITS = re.compile(r"([0-9]+)")


class InputFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """One version of one input: a file, a folder such as a Zarr store, or a piece of a table or stream."""

    root: str  # The folder or URL that the user named. Links may be followed only below it.
    name: str  # Unique in a dataset. It is the path from `root`, unless `path` is set.
    size: int
    stamp: str  # Changes when the contents do.
    marker: str = ""  # Set for a folder that is one input, such as a Zarr store: the file that marks it.
    via: "SideInput | None" = None
    address: str = ""  # Set for an input that its reader lists: the folder or URL of its table or stream.
    pin: bytes = b""  # That reader's own note of what to read, and at which version.

    # Datasets of format 1 have none of the rest.
    path: str = ""  # From `root`, for a file that has moved or whose own name was taken.
    inode: str = ""  # On a file system, its number and ctime. If they differ, the contents decide.
    checksum: str = ""  # Of all of a small file, and of samples of a large one.
    needs: "tuple[Dependency, ...]" = ()
    member: str = ""  # Inside a zip archive, the end of `location` that follows the archive's: "/day/a.h5".

    @classmethod
    def of_folder(cls, root: str, name: str, marker: Entry, entries: Collection[Entry]) -> "InputFile":
        """Describe a folder that is one input. Its fingerprint covers every file in it."""
        contents = digest(sorted((entry.key[len(name) :].lstrip("/"), *entry[1:]) for entry in entries))
        size = sum(entry.size for entry in entries)
        return cls(root, name, size, f"{marker.stamp}/{contents}", marker.key.rpartition("/")[2])

    @property
    def location(self) -> str:
        return f"{self.root.rstrip('/')}/{self.path or self.name}"

    @property
    def folder(self) -> str:
        return self.location.rpartition("/")[0] or "/"

    @property
    def archive(self) -> str:
        """The location of the zip archive that holds a `member`."""
        return self.location.removesuffix(self.member)

    @property
    def own(self) -> "InputFile":
        """The input as its own side of a combined job knows it."""
        return self.via.file.own if self.via else self

    @property
    def sides(self) -> tuple[int, ...]:
        """The side that it is on in each combination of frames, from the outermost in."""
        return (self.via.side, *self.via.file.sides) if self.via else ()

    def with_own(self, own: "InputFile") -> "InputFile":
        """Return the same input of a combined job, with another record on its own side."""
        return replace(self, via=replace(self.via, file=self.via.file.with_own(own))) if self.via else own

    @property
    def fingerprint(self) -> tuple[int, str]:
        return self.size, self.stamp

    def under(self, root: str) -> "InputFile":
        """Return the same file, named from another folder above it."""
        between = path_between(root, self.root)
        return replace(self, root=root, name=between + self.name, path=self.path and between + self.path)

    def named(self, name: str) -> "InputFile":
        """Return the same file, as the source of another name."""
        path = self.path or self.name
        return replace(self, name=name, path="" if path == name else path)

    def named_like(self, other: "InputFile") -> "InputFile":
        """Return the same file with another's name, on each side that it came through too."""
        if self.via and other.via:
            via = replace(self.via, file=self.via.file.named_like(other.via.file))
            return replace(self.named(other.name), via=via)
        return self.named(other.name)

    def needed_files(self) -> "list[InputFile]":
        """Return the files that it depends on, as they were recorded, but counted from where it now is."""
        return [need.file if need.file.root else replace(need.file, root=self.folder) for need in self.needs]

    @property
    def is_nested_archive(self) -> bool:
        return self.member.lower().endswith(".zip")

    def open(self) -> Blob:
        if self.is_nested_archive:
            raise InputError("it is a zip archive inside another: unpack the outer one")
        if self.member:
            return _open_zip(self.archive).open(self.member[1:])
        return open_store(self.root).open(self.path or self.name)

    def open_folder(self) -> Store:
        """Open an input that is a folder, as a store of its files."""
        return _open_zip(self.archive, self.member[1:]) if self.member else open_store(self.location)

    def stat(self) -> Entry | None:
        """Return the size and stamp that the file has now, if it exists."""
        if self.member[1:]:
            return _open_zip(self.archive).stat(self.member[1:])
        return open_store(self.root).stat(self.path or self.name)

    def beside(self, name: str) -> "InputFile":
        """Name another file in the same folder. It has no size or stamp yet."""
        return InputFile(
            self.folder, name, 0, "", member=self.member and f"{self.member.rpartition('/')[0]}/{name}"
        )

    def has_changed(self) -> bool:
        """Whether the file, or one that it needs, has come, gone, or taken another size or stamp."""
        if self.via:
            return self.via.file.has_changed()
        if self.address:  # Only its reader can tell, and checks as it reads.
            return False
        if self.needs and any(
            need.has_changed() if need.stamp else need.stat() for need in self.needed_files()
        ):
            return True
        try:
            if self.marker:  # This is asked for every shard, and a folder may hold millions of chunks.
                entry = self.open_folder().stat(self.marker)
                return entry is None or entry.stamp != self.stamp.rpartition("/")[0]
            entry = self.stat()
        except PermissionError:  # Reading it fails too, and says why.
            return False
        return entry is None or (entry.size, entry.stamp) != self.fingerprint

    def exists(self) -> bool:
        return self.stat() is not None


def _open_zip(location: str, folder: str = "") -> Store:
    from shardmill.storage.stores.archives import ZipStore  # zipfile is slow to import.

    return ZipStore(location, folder)


class Dependency(msgspec.Struct, frozen=True, omit_defaults=True):
    """Another file that an input's rows are read from, such as the target of a link."""

    # With no `root`, its name counts from the input's own folder. With no `stamp`, it was missing.
    file: InputFile
    is_absorbed: bool = False  # The input gives this file's rows, so it must not be an input itself.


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
    """Make a sort key that puts `ep2` before `ep10`."""
    pieces: list[str | int] = _DIGITS.split(name)
    pieces[1::2] = map(int, pieces[1::2])
    return pieces, name


def some_of(names: Collection[str], most: int = 3) -> str:
    """List the first few names, and count the rest, for a message."""
    shown = ", ".join(itertools.islice(names, most))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
