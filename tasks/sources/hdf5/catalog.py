"""What a file holds: parsed directly where that is possible, and through h5py elsewhere."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from shardmill.storage.stores import Blob
from shardmill.tasks.sources.hdf5.classic import DECLINED, Classic
from shardmill.tasks.sources.hdf5.errors import Explained
from shardmill.tasks.sources.hdf5.limits import RepeatGuard, check_depth
from shardmill.tasks.sources.hdf5.places import Attributes, Entry
from shardmill.tasks.sources.hdf5.superblock import Superblock
from shardmill.tasks.sources.tree import Group, Link

if TYPE_CHECKING:
    from shardmill.tasks.sources.hdf5.library import Library

_T = TypeVar("_T")


class Catalog:
    def __init__(self, blob: Blob, folder: str, superblock: Superblock, *, reference: bool) -> None:
        self._blob, self._folder, self._superblock, self._reference = blob, folder, superblock, reference
        self._guard = RepeatGuard()
        self._classic: Classic | None = None
        self._library: Library | None = None

    @property
    def library(self) -> "Library":
        """Opened, and h5py imported, only when needed."""
        if self._library is None:
            from shardmill.tasks.sources.hdf5.library import Library

            self._library = Library(self._blob, self._folder, reference=self._reference)
        return self._library

    def members(self, group: str) -> list[str]:
        identity, names = self._ask(lambda reader: reader.members(group))
        self._guard.count(group, identity, len(names))
        return names

    def node(self, path: str) -> Group | Link | Entry:
        check_depth(path)
        return self._ask(lambda reader: reader.node(path))

    def attributes(self, path: str) -> Attributes:
        return self._ask(lambda reader: reader.attributes(path))

    def _ask(self, question: "Callable[[Classic | Library], _T]") -> _T:
        base, _, root = self._superblock
        if root is not None and not self._reference:
            if self._classic is None:
                self._classic = Classic(self._blob, base, root)
            try:
                return question(self._classic)
            except DECLINED:
                pass
        with Explained():
            return question(self.library)

    def close(self) -> None:
        for reader in (self._classic, self._library):
            if reader:
                reader.close()
        self._classic = self._library = None
