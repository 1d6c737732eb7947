"""Read the members of a zip archive as the files of a store. No member is ever written under its name."""

import bisect
import functools
import lzma
import stat
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeVar

from shardmill.storage.errors import InputError
from shardmill.storage.stores import open_store
from shardmill.storage.stores.base import Blob, Entry, Store
from shardmill.storage.stores.derived import BlobRange, MemoryBlob, TemporaryBlob

B = TypeVar("B", bound=Blob)

_IN_MEMORY_BYTES = 4 << 20
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_LOCAL_HEADER = struct.Struct("<26xHH")
_ENCRYPTED = 0x01


class _Archive(NamedTuple):
    """One version of a zip file."""

    folder: str
    entry: Entry

    def open(self) -> Blob:
        return open_store(self.folder).open(self.entry.key)


class _Directory(NamedTuple):
    members: dict[str, zipfile.ZipInfo]
    names: list[str]  # Sorted.


class ZipStore(Store):
    """The members of the archive at `location`, or those in its `folder`. It cannot be written to.

    A member's stamp is its CRC, so it stays the same when the archive is made again with others.
    """

    def __init__(self, location: str, folder: str = "") -> None:
        self.location, self._prefix = f"{location}/{folder}".rstrip("/"), folder and f"{folder}/"
        above, _, name = location.rpartition("/")
        entry = open_store(above or "/").stat(name)
        self._archive = entry and _Archive(above or "/", entry)

    @property
    def _directory(self) -> _Directory:
        return _read_directory(self._archive) if self._archive else _Directory({}, [])

    def open(self, key: str) -> Blob:
        member = self._directory.members.get(self._prefix + key)
        if not member or not self._archive:
            raise FileNotFoundError(f"{self.location}/{key}")
        if member.flag_bits & _ENCRYPTED or member.compress_type not in _METHODS:
            raise InputError("it is encrypted, or compressed by a rare method: unpack the archive with 7z")
        if member.file_size <= _IN_MEMORY_BYTES:
            return _unpack(self._archive, member, lambda stream: MemoryBlob(stream.read(member.file_size)))
        if member.compress_type == zipfile.ZIP_STORED:
            return _stored_bytes(self._archive, member)
        return _unpack_large(self._archive, member).reopen()

    def read(self, key: str) -> bytes:
        with self.open(key) as blob:
            return blob.read(0, blob.size)

    def stat(self, key: str) -> Entry | None:
        try:
            member = self._directory.members.get(self._prefix + key)
        except InputError:  # A damaged archive has lost its members.
            return None
        return Entry(key, member.file_size, crc_stamp(member.CRC)) if member else None

    def walk(self, folder: str = "", enter: Callable[[str], bool] | None = None) -> Iterator[Entry]:
        names, below = self._directory.names, folder and f"{folder}/"
        enters = functools.cache(enter or bool)
        for at in range(bisect.bisect_left(names, self._prefix + below), len(names)):
            if not names[at].startswith(self._prefix + below):
                return
            key = names[at].removeprefix(self._prefix)
            above = (key[:end] for end in range(len(below), len(key)) if key[end] == "/")
            if all(map(enters, above)) and (entry := self.stat(key)):
                yield entry

    def _refuse(self, *_: object) -> NoReturn:
        raise NotImplementedError("an archive is only read")

    create = write_new = publish = delete = delete_folder = names = _refuse  # type: ignore[assignment]


def crc_stamp(crc: int) -> str:
    """Return the stamp of a member that has this CRC."""
    return f"crc-{crc:08x}"


@functools.lru_cache(maxsize=8)
def _read_directory(archive: _Archive) -> _Directory:
    try:
        with archive.open() as blob, blob.stream() as stream, zipfile.ZipFile(stream) as opened:
            listed = opened.infolist()
    except (zipfile.BadZipFile, NotImplementedError):
        raise InputError("the zip archive is cut short or damaged: copy it again") from None
    members: dict[str, zipfile.ZipInfo] = {}
    for member in listed:
        steps = [step for step in member.filename.replace("\\", "/").split("/") if step not in ("", ".")]
        if ".." in steps:
            raise InputError(f"the member {member.filename!r} would leave the archive: pack it again without")
        if not steps or member.filename.endswith(("/", "\\")) or stat.S_ISLNK(member.external_attr >> 16):
            continue
        members["/".join(steps)] = member  # The last of a name counts: that is how a member is replaced.
    return _Directory(members, sorted(members))


def _stored_bytes(archive: _Archive, member: zipfile.ZipInfo) -> Blob:
    blob = archive.open()
    try:
        lengths = _LOCAL_HEADER.unpack(blob.read(member.header_offset, _LOCAL_HEADER.size))
    except BaseException:
        blob.close()
        raise
    return BlobRange(blob, member.header_offset + _LOCAL_HEADER.size + sum(lengths), member.compress_size)


def _unpack(archive: _Archive, member: zipfile.ZipInfo, keep: Callable[[Any], B]) -> B:
    """Decompress a member, no further than its declared size, and check its CRC."""
    try:
        with _stored_bytes(archive, member) as stored, stored.stream() as stream:
            return keep(zipfile.ZipExtFile(stream, "r", member))
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError):
        raise InputError("it is damaged in its zip archive: copy that again") from None


@functools.lru_cache(maxsize=1)  # A process reads the splits of one member in turn.
def _unpack_large(archive: _Archive, member: zipfile.ZipInfo) -> TemporaryBlob:
    return _unpack(archive, member, TemporaryBlob.of)
