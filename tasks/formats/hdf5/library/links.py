"""Open HDF5 objects by path. Links are followed here, since HDF5 would follow them to any file."""

import contextlib
import functools
import os
import posixpath
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from h5py import h5f, h5fd, h5g, h5i, h5l, h5o, h5p

from shardmill.storage.errors import InputError
from shardmill.storage.evidence import current_state
from shardmill.storage.inputs import Dependency, InputFile
from shardmill.storage.stores import Blob, open_store
from shardmill.tasks.formats.hdf5.errors import Explained, NoSuchPath
from shardmill.tasks.formats.hdf5.library.checked_stream import CheckedStream
from shardmill.tasks.formats.hdf5.names import to_bytes, to_text
from shardmill.tasks.formats.hdf5.parser.superblock import read_superblock
from shardmill.tasks.readers.remarks import Remarks

_MOST_HOPS = 16  # HDF5's own limit.
_OPEN_GROUPS = 64
_CYCLE = "it forms a cycle"


class Unreachable(Exception):
    """Why a link, or a file that a dataset needs, is not followed."""


class Missing(Unreachable):
    """The target does not exist."""


class Found(NamedTuple):
    """An open group, dataset or named type."""

    id: Any
    file: "File"
    address: int


class File:
    """An HDF5 file that is open in h5py."""

    def __init__(self, blob: Blob) -> None:
        self.path = blob.path
        self.superblock = read_superblock(blob)
        self._stream, self._named = CheckedStream(blob), None
        access = _access()
        access.set_fileobj_driver(h5fd.fileobj_driver, self._stream)
        try:
            with Explained():
                self.id = h5f.open(repr(self._stream).encode(), h5f.ACC_RDONLY, access)
        except BaseException:
            self._stream.close()
            raise

    def reopen_by_name(self, item: Any) -> Any:
        """Open a virtual dataset again. HDF5 finds its sources only from a file that it opened by name."""
        if self.path is None:
            return item
        if self._named is None:
            access = _access()
            access.set_file_locking(False, True)
            access.set_fapl_stdio()  # The default driver would share the caller's handle, if it has one.
            self._named = h5f.open(os.fsencode(self.path), h5f.ACC_RDONLY, access)
        return h5o.open(self._named, h5i.get_name(item))

    @property
    def root(self) -> Found:
        group = h5g.open(self.id, b"/")
        return Found(group, self, address_of(group))

    @functools.cached_property
    def paths(self) -> dict[int, str]:
        """A path to each object, by address. HDF5 would search the whole file for every reference."""
        root = self.root  # Named, since its links do not keep it open.
        found = {root.address: "/"}

        def note(name: bytes, link: Any) -> None:
            if link.type == h5l.TYPE_HARD:
                found.setdefault(link.u, f"/{to_text(name)}")

        root.id.links.visit(note, info=True)
        return found

    def close(self) -> None:
        self.id.close()
        self._stream.close()
        if self._named is not None:
            self._named.close()


def _access() -> Any:
    access = h5p.create(h5p.FILE_ACCESS)
    access.set_cache(0, 1, 0, 0.0)  # Rows are read in whole chunks, so a chunk cache only takes memory.
    return access


def open_path(path: str) -> Blob:
    return open_store(os.path.dirname(path)).open(os.path.basename(path))


def address_of(item: Any) -> int:
    return h5g.get_objinfo(item).objno[0]


class Files:
    """An input file and the files that it refers to, which must lie under the input's folder."""

    def __init__(self, blob: Blob, folder: str) -> None:
        self.main = File(blob)
        self._folder = folder
        self._others: dict[str, File] = {}
        self._needs: dict[str, InputFile] = {}  # By path, each as it was before it was first opened.
        self._peers: set[str | None] = set()
        self._followed: list[str] = []
        self._lineage = functools.lru_cache(_OPEN_GROUPS)(self._descend)

    def find(self, path: str) -> Found:
        return self._lineage(path)[-1]

    def _descend(self, path: str) -> tuple[Found, ...]:
        if not path:
            return (self.main.root,)
        parent, _, name = path.rpartition("/")
        above = self._lineage(parent)
        found = self._step(above[-1], _stored_name(above[-1], name), [])
        if any(found[1:] == ancestor[1:] for ancestor in above):
            raise Unreachable(_CYCLE)
        if found.file is not above[-1].file:
            self._followed.append(path)
            if _is_peer(above[-1], found):
                self._peers.add(found.file.path)
        return (*above, found)

    def remarks(self) -> Remarks:
        """Report the other files that have been looked for, and the links that led to them."""
        needs = (Dependency(file, path not in self._peers) for path, file in self._needs.items())
        return Remarks(tuple(needs), followed_links={path: [] for path in self._followed})

    def target(self, path: str) -> str:
        """Say where a link that cannot be followed points."""
        parent, _, name = path.rpartition("/")
        try:
            group = self.find(parent)
        except Unreachable:
            raise NoSuchPath(path) from None
        link = _stored_name(group, name)
        if not isinstance(group.id, h5g.GroupID) or not group.id.links.exists(link):
            raise NoSuchPath(path)
        info = group.id.links.get_info(link)
        if info.type == h5l.TYPE_HARD:
            return group.file.paths[info.u]
        if info.type not in (h5l.TYPE_SOFT, h5l.TYPE_EXTERNAL):
            return "an unknown target"
        value = group.id.links.get_val(link)
        return to_text(value if info.type == h5l.TYPE_SOFT else b"::".join(value))

    def walk(self, start: Found, path: bytes, hops: list[bytes]) -> Found:
        found = start.file.root if path.startswith(b"/") else start
        for name in path.split(b"/"):
            if name not in (b"", b"."):
                found = self._step(found, name, hops)
        return found

    def _step(self, group: Found, name: bytes, hops: list[bytes]) -> Found:
        if not isinstance(group.id, h5g.GroupID) or not group.id.links.exists(name):
            raise Missing("its target does not exist")
        info = group.id.links.get_info(name)
        if info.type == h5l.TYPE_HARD:
            return Found(h5o.open(group.id, name), group.file, info.u)
        hops.append(name)
        if len(hops) > _MOST_HOPS:
            raise Unreachable(_CYCLE)
        if info.type == h5l.TYPE_SOFT:
            return self.walk(group, group.id.links.get_val(name), hops)
        if info.type != h5l.TYPE_EXTERNAL:
            raise Unreachable("only the program that wrote it knows its kind")
        file_name, path = group.id.links.get_val(name)
        return self.walk(self.open(group.file, os.fsdecode(file_name)).root, path, hops)

    def locate(self, referrer: File, name: str) -> str:
        """Return the path of a file that `referrer` names, and note that the input needs it."""
        if referrer.path is None:
            raise Unreachable("other files are followed only on a file system")
        path = _placed(os.path.join(os.path.dirname(referrer.path), name))
        folder = os.path.realpath(self._folder)
        if os.path.commonpath([os.path.realpath(path), folder]) != folder:
            raise Unreachable("it leads outside the input's folder")
        if path not in self._needs and path != (main := _placed(self.main.path or "")):
            beside = os.path.dirname(main)
            state = current_state(InputFile(beside, os.path.relpath(path, beside), 0, ""))
            self._needs[path] = msgspec.structs.replace(state, root="")
        if not os.path.isfile(path):
            raise Missing("the file is missing")
        return path

    def open(self, referrer: File, name: str) -> File:
        if os.path.isabs(name) and not os.path.exists(name):
            name = os.path.basename(name)  # As HDF5 does, for files that were moved together.
        path = self.locate(referrer, name)
        if path == _placed(self.main.path or ""):
            return self.main
        if path not in self._others:
            with open_path(path) as blob:
                try:
                    self._others[path] = File(blob)
                except InputError as error:
                    raise InputError(f"it refers to {name}: {error}") from None
        return self._others[path]

    @contextlib.contextmanager
    def closing_new(self) -> Iterator[None]:
        """Close the files that are opened meanwhile, of which there may be thousands in all."""
        count = len(self._others)
        try:
            yield
        finally:
            while len(self._others) > count:
                self._others.popitem()[1].close()

    def close(self) -> None:
        self._lineage.cache_clear()
        for file in (self.main, *self._others.values()):
            file.close()


def _is_peer(group: Found, target: Found) -> bool:
    """Tell whether a link leads to another input, as where one run borrows the geometry of another.

    Such a file is laid out like the linking one, with data of its own. Any other belongs to the linking one.
    """
    theirs = h5g.open(target.file.id, posixpath.dirname(h5i.get_name(target.id)))
    if len(theirs) != len(group.id) or set(theirs) != set(group.id):
        return False
    return any(group.id.links.get_info(name).type == h5l.TYPE_HARD for name in group.id)


def _placed(path: str) -> str:
    """Resolve symbolic links in a path's folders only. HDF5 counts relative names from a link to a file."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def _stored_name(group: Found, name: str) -> bytes:
    return to_bytes(name, lambda literal: group.id.links.exists(literal))
