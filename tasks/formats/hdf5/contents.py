"""What a file holds: parsed directly where that is possible, and through h5py elsewhere."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from shardmill.storage.stores import Blob
from shardmill.tasks.formats.hdf5.direct.index import count_written
from shardmill.tasks.formats.hdf5.entries import Attributes, ObjectEntry
from shardmill.tasks.formats.hdf5.errors import Explained, damaged
from shardmill.tasks.formats.hdf5.limits import RepeatGuard, check_group_depth
from shardmill.tasks.formats.hdf5.parser.metadata import Metadata
from shardmill.tasks.formats.hdf5.parser.objects import DECLINED, Parser
from shardmill.tasks.formats.hdf5.parser.superblock import Superblock
from shardmill.tasks.formats.hdf5.places import Chunked, Indirect, Place
from shardmill.tasks.readers.remarks import NO_REMARKS, Remarks
from shardmill.tasks.readers.tree import Group, Link

if TYPE_CHECKING:
    from shardmill.tasks.formats.hdf5.library.describing import Library

_T = TypeVar("_T")


class FileContents:
    """Puts each question about a file to our parser and, if that declines, to h5py."""

    def __init__(self, blob: Blob, folder: str, superblock: Superblock, *, reference: bool) -> None:
        self._blob, self._folder, self._reference = blob, folder, reference
        self._guard = RepeatGuard()
        self._chunked: dict[str, ObjectEntry] = {}  # By path: the datasets that may have chunks.
        self._base, self._root = superblock.base, None if reference else superblock.root
        self._parser: Parser | None = None  # Made on the first question: reading rows usually asks none.
        self._library: Library | None = None

    @property
    def library(self) -> "Library":
        """The file as h5py has it. It is opened, and h5py is imported, on first use."""
        if self._library is None:
            from shardmill.tasks.formats.hdf5.library.describing import Library

            self._library = Library(self._blob, self._folder, reference=self._reference)
        return self._library

    def members(self, group: str) -> list[str]:
        identity, names = self._ask(lambda describer: describer.members(group))
        unique = set(names)
        if len(unique) < len(names) or not unique.isdisjoint(("", ".")) or "/" in "".join(names):
            raise damaged(f"the group /{group} has members with impossible names")
        self._guard.count(group, identity, len(names))
        return names

    def node(self, path: str) -> Group | Link | ObjectEntry:
        check_group_depth(path)
        found = self._ask(lambda describer: describer.node(path))
        if isinstance(found, ObjectEntry) and found.shape and isinstance(found.place, Chunked | Indirect):
            self._chunked[path] = found
        return found

    def remarks(self) -> Remarks:
        """Report the other files that the nodes so far need, and their chunks that were never written."""
        unwritten = {}
        for path, entry in self._chunked.items():
            chunk, written = self._written_chunks(path, entry.place)
            if written is not None:
                total = math.prod(
                    -(-length // step) for length, step in zip(entry.shape or (), chunk, strict=True)
                )
                if written < total < 1 << 63:
                    unwritten[path] = total - written, total
        return replace(self._library.files.remarks() if self._library else NO_REMARKS, unwritten=unwritten)

    def _written_chunks(self, path: str, place: Place | None) -> tuple[tuple[int, ...], int | None]:
        if isinstance(place, Chunked):
            return place.chunk, count_written(self._blob, place)
        return self._library.written_chunks.get(path, ((), None)) if self._library else ((), None)

    def attributes(self, path: str) -> Attributes:
        return self._ask(lambda describer: describer.attributes(path))

    def paths(self) -> dict[int, str]:
        """Return a path to each object, by its address."""
        return self.library.files.main.paths

    def _look_up(self, group: str, name: bytes) -> int:
        with Explained():
            return self.library.address(group, name)

    def _ask(self, question: "Callable[[Parser | Library], _T]") -> _T:
        if self._root is not None:
            self._parser = self._parser or Parser(Metadata(self._blob, self._base), self._root, self._look_up)
            try:
                return question(self._parser)
            except DECLINED:
                pass
        with Explained():
            return question(self.library)

    def close(self) -> None:
        for describer in (self._parser, self._library):
            if describer:
                describer.close()
        self._parser = self._library = None
