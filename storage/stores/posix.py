"""A store on a local or mounted file system."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from stat import S_ISDIR
from typing import TYPE_CHECKING, BinaryIO

from shardmill.storage.stores.base import Blob, Entry, Store, Writable

if TYPE_CHECKING:
    import pyarrow as pa

_LEADS_NOWHERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_WRITE_BACK_BYTES = 8 << 20
_STREAM_BUFFER_BYTES = 8 << 10  # With no size given, `open` would ask whether the file is a terminal.


def read_exactly(descriptor: int, buffer: memoryview, offset: int) -> None:
    """Fill a buffer from an open file, or raise `EOFError`."""
    while buffer.nbytes:
        if not (count := os.preadv(descriptor, [buffer], offset)):
            raise EOFError(f"the file ends before byte {offset + buffer.nbytes:,}")
        buffer, offset = buffer[count:], offset + count


class PosixBlob(Blob):
    """A local file. It is read with `pread`, because a mapped file that shrinks kills the process."""

    path: str

    def __init__(self, path: str) -> None:
        self.path = path
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self.size = os.fstat(self._file.fileno()).st_size

    def read_into(self, buffer: memoryview, offset: int) -> None:
        read_exactly(self._file.fileno(), buffer, offset)

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self._file.fileno(), size, offset) if offset + size <= self.size else b""
        return data if len(data) == size else super().read(offset, size)

    def is_locked(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(self._file, fcntl.LOCK_UN)
        except OSError as error:  # Any other error means that the mount has no locks.
            return isinstance(error, BlockingIOError)
        return False

    def stream(self) -> BinaryIO:
        return open(self.path, "rb", buffering=_STREAM_BUFFER_BYTES)

    def arrow_file(self, *, mapped: bool = False) -> pa.NativeFile:
        import pyarrow as pa

        return pa.memory_map(self.path) if mapped else pa.OSFile(self.path)

    def close(self) -> None:
        self._file.close()


class _EagerFile:
    """A file whose data starts for the disk as it is written, so that `fsync` has little to wait for."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._begun, self._written = file, 0, 0

    def write(self, data: bytes | memoryview) -> None:
        self._written += self._file.write(data)
        if (fresh := self._written - self._begun) >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
            # Linux begins to write dirty pages on this advice, and keeps them cached.
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._file.fileno(), self._begun, fresh, os.POSIX_FADV_DONTNEED)
            self._begun = self._written


class PosixStore(Store):
    """A folder. Each file is written as a hidden draft, flushed, and then given its name."""

    def __init__(self, location: str) -> None:
        self.location, self._prefix = location, f"{location.rstrip('/')}/"

    def _path(self, key: str) -> str:
        return self._prefix + key

    def open(self, key: str) -> Blob:
        return PosixBlob(self._path(key))

    def read(self, key: str) -> bytes:
        return Path(self._path(key)).read_bytes()

    def stat(self, key: str) -> Entry | None:
        try:
            status = os.stat(self._path(key))
        except OSError as error:
            if error.errno not in _LEADS_NOWHERE:
                raise
            return None
        return None if S_ISDIR(status.st_mode) else Entry(key, status.st_size, str(status.st_mtime_ns))

    def walk(self, folder: str = "", enter: Callable[[str], bool] | None = None) -> Iterator[Entry]:
        return self._walk(
            folder, os.path.realpath(self._path(folder)), enter or (lambda _: True), frozenset()
        )

    def _walk(
        self, folder: str, real: str, enter: Callable[[str], bool], ancestors: frozenset[str]
    ) -> Iterator[Entry]:
        if real in ancestors:  # A link back up the tree would never end.
            return
        try:
            children = list(os.scandir(real))
        except (FileNotFoundError, NotADirectoryError):
            return
        for child in children:
            key = f"{folder}/{child.name}" if folder else child.name
            if _is_folder(child):
                if enter(key):
                    below = os.path.realpath(child.path) if child.is_symlink() else child.path
                    yield from self._walk(key, below, enter, ancestors | {real})
            elif entry := self.stat(key):
                yield entry
            elif child.is_symlink():  # A dangling link must fail by name, not vanish.
                yield Entry(key, 0, "")

    def names(self, folder: str) -> list[str]:
        # With no `stat` after the listing, a file that is being replaced by another cannot hide both.
        try:
            with os.scandir(self._path(folder)) as children:
                return sorted(c.name for c in children if not c.name.startswith(".") and not _is_folder(c))
        except (FileNotFoundError, NotADirectoryError):
            return []

    @contextlib.contextmanager
    def _draft(self, path: str) -> Iterator[BinaryIO]:
        folder, name = os.path.split(path)
        draft = Path(folder, f".{name}.{os.urandom(6).hex()}.draft")
        try:
            _make_folder(folder)
            file = draft.open("wb")
        except OSError as error:  # The draft's name would mean nothing to the user.
            raise OSError(error.errno, _cause(error, draft), self.location) from None
        try:
            with file:
                yield file
        finally:
            draft.unlink(missing_ok=True)
        _sync_folder(folder)

    @contextlib.contextmanager
    def create(self, key: str) -> Iterator[Writable]:
        with self._draft(self._path(key)) as file:
            yield _EagerFile(file)
            _sync_file(file)
            os.replace(file.name, self._path(key))

    @contextlib.contextmanager
    def create_scratch(self, key: str) -> Iterator[Writable]:
        with self._draft(self._path(key)) as file:
            yield file
            file.close()
            os.replace(file.name, self._path(key))

    def write_new(self, key: str, data: bytes) -> bool:
        with self._draft(self._path(key)) as file:
            file.write(data)
            _sync_file(file)
            return _name_if_absent(file.name, self._path(key))

    def publish(self, folder: str, names: Mapping[str, str]) -> None:
        if not names:
            return
        target = self._path(folder)
        gathering = self._path(os.path.dirname(next(iter(names))) + ".gathered")
        for key, name in names.items():
            _move(self._path(key), gathering, name)
        try:
            _sync_folder(gathering)
            os.rename(gathering, target)  # A new folder arrives whole.
        except OSError:
            for name in names.values():
                _move(os.path.join(gathering, name), target, name)
        for name in names.values():
            os.stat(os.path.join(target, name))
        _sync_folder(target)
        _sync_folder(os.path.dirname(target))

    def move(self, key: str, target: str) -> None:
        folder, name = os.path.split(self._path(target))
        _move(self._path(key), folder, name)
        os.stat(self._path(target))
        _sync_folder(folder)

    def delete(self, keys: Iterable[str]) -> None:
        paths = [Path(self._path(key)) for key in keys]
        for path in paths:
            path.unlink(missing_ok=True)
        for folder in {str(path.parent) for path in paths}:
            with contextlib.suppress(FileNotFoundError):
                _sync_folder(folder)

    def delete_folder(self, folder: str) -> None:
        shutil.rmtree(self._path(folder), ignore_errors=True)


def _is_folder(child: os.DirEntry[str]) -> bool:
    """Whether it is a folder or a link to one. Unlike `is_dir`, this takes any broken link for a file."""
    return os.path.isdir(child) if child.is_symlink() else child.is_dir()


def _cause(error: OSError, path: Path) -> str | None:
    """Say why a file could not be created at this path."""
    if isinstance(error, FileExistsError | NotADirectoryError):
        return "it is, or lies under, something that is not a folder"
    if isinstance(error, PermissionError):
        folder = next(filter(os.path.exists, path.parents))
        owner = folder.stat().st_uid
        return f"user {os.geteuid()} may not write in {folder}, which belongs to user {owner}"
    return error.strerror


def _move(path: str, folder: str, name: str) -> None:
    """Move a file, unless an earlier or racing call already has."""
    if not os.path.exists(path):
        return
    _make_folder(folder)
    with contextlib.suppress(FileNotFoundError):
        try:
            os.replace(path, os.path.join(folder, name))
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            # The folder is a mount of its own, or a link to another disk.
            with open(path, "rb") as file, PosixStore(folder).create(name) as target:
                shutil.copyfileobj(file, target)
            os.unlink(path)


def _name_if_absent(draft: str, path: str) -> bool:
    """Give a draft its name unless that is taken, and say whether this call did."""
    try:
        os.link(draft, path)
    except FileExistsError:
        return os.stat(draft).st_nlink > 1  # NFS sends a call again when its answer is lost.
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        return _rename_under_lock(draft, path)
    return True


def _rename_under_lock(draft: str, path: str) -> bool:
    """Do what `_name_if_absent` does, on a mount with no hard links, such as exFAT or SMB."""
    with open(os.path.join(os.path.dirname(path), ".lock"), "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if os.path.exists(path):
            return False
        os.rename(draft, path)
        return True


def _make_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        parent = os.path.dirname(folder) or "."
        _make_folder(parent)
        os.makedirs(folder, exist_ok=True)
        _sync_folder(parent)


def _sync_file(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts cannot flush a folder.
            raise
    finally:
        os.close(descriptor)
