"""What a file holds: parsed directly where that is possible, and through h5py elsewhere."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from shardmill.storage.stores import Blob
from shardmill.tasks.sources.hdf5.classic import DECLINED, Classic
from shardmill.tasks.sources.hdf5.errors import LIBRARY_ERRORS, explained
from shardmill.tasks.sources.hdf5.places import Datatype, Entry
from shardmill.tasks.sources.hdf5.superblock import Superblock
from shardmill.tasks.sources.tree import Group, Link

if TYPE_CHECKING:
    from shardmill.tasks.sources.hdf5.library import Library

_T = TypeVar("_T")


class Catalog:
    def __init__(self, blob: Blob, folder: str, superblock: Superblock, *, reference: bool) -> None:
        self._blob, self._folder, self._superblock, self._reference = blob, folder, superblock, reference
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
        return self._ask(lambda reader: reader.members(group))

    def node(self, path: str) -> Group | Link | Entry:
        return self._ask(lambda reader: reader.node(path))

    def datatype(self, path: str) -> Datatype | None:
        """None unless `path` is a dataset."""
        return self._ask(lambda reader: reader.datatype(path))

    def attributes(self, path: str) -> dict[bytes, Entry]:
        return self._ask(lambda reader: reader.attributes(path))

    def _ask(self, question: "Callable[[Classic | Library], _T]") -> _T:
        base, _, root = self._superblock
        if root is not None and not self._reference:
            if self._classic is None:
                self._classic = Classic(self._blob, base, root)
            try:
                return question(self._classic)
            except (*DECLINED, *LIBRARY_ERRORS):
                pass
        with explained():
            return question(self.library)

    def close(self) -> None:
        for reader in (self._classic, self._library):
            if reader:
                reader.close()
        self._classic = self._library = None
