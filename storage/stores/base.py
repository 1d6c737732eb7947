"""What shardmill needs from a place that holds files.

Keys are relative paths with `/`. A missing key raises `FileNotFoundError`, a failure that may pass
`TransientError`, a missing bucket `UsageError`, wrong settings `StorageError`, and any other `OSError`.
"""

from __future__ import annotations

import io
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, Protocol, Self, TypeVar

from shardmill.storage.stores.cursor import Cursor

if TYPE_CHECKING:
    import pyarrow as pa

FIRST_PROCESS = os.getpid()  # Any other is a fork, which has lost its parent's threads.
_BLOCK_BYTES = 8 << 20

T = TypeVar("T")
R = TypeVar("R")


class Entry(NamedTuple):
    """A file in a store."""

    key: str
    size: int
    stamp: str  # Changes when the content does: a modification time or an ETag.


class Writable(Protocol):
    """A file that `Store.create` is writing."""

    def write(self, data: bytes | memoryview, /) -> object: ...


class Blob(ABC):
    """One stored file, open for reading at any place. Reading past its end raises `EOFError`."""

    size: int
    path: str | None = None  # Set when libraries can open the file by name.

    @abstractmethod
    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill a writable byte buffer."""

    @abstractmethod
    def close(self) -> None: ...

    def read_ranges(self, offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[bytes | memoryview]:
        """Yield the ranges in the order given, in few requests and bounded memory."""
        for offset, size in zip(offsets, sizes, strict=True):
            self._check_end(offset + size)  # First, since a damaged header may ask for any size.
            buffer = memoryview(bytearray(size))
            self.read_into(buffer, offset)
            yield buffer

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`."""
        return bytes(next(self.read_ranges([offset], [size])))

    def stream(self) -> BinaryIO:
        """Return a new seekable file object, for libraries that make many small reads."""
        return io.BufferedReader(Cursor(self.read_into, self.size))

    def arrow_file(self, *, mapped: bool = False) -> pa.NativeFile:
        """Return a new file for pyarrow, memory-mapped where that is asked for and possible."""
        import pyarrow as pa

        return pa.PythonFile(self.stream(), "r")

    def _check_end(self, end: int) -> None:
        if end > self.size:
            raise EOFError(f"the file ends before byte {end:,}")

    def is_locked(self) -> bool:
        """Whether a program holds an exclusive `flock` on the file, as HDF5 does while it writes."""
        return False

    def blocks(self) -> Iterator[bytes | memoryview]:
        """Yield the whole file, a few megabytes at a time."""
        offsets = range(0, self.size, _BLOCK_BYTES)
        return self.read_ranges(offsets, [min(_BLOCK_BYTES, self.size - offset) for offset in offsets])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Store(ABC):
    """A folder, or a prefix in a bucket. A write is durable on return, and appears whole or not at all."""

    location: str

    @abstractmethod
    def open(self, key: str) -> Blob:
        """Open a file, to read pieces of it."""

    @abstractmethod
    def read(self, key: str) -> bytes:
        """Return a whole file."""

    @abstractmethod
    def stat(self, key: str) -> Entry | None:
        """Return the file at `key`, or None if there is none or it is a folder."""

    @abstractmethod
    def walk(self, folder: str = "", enter: Callable[[str], bool] | None = None) -> Iterator[Entry]:
        """Yield the files under a folder, in any order. Subfolders that `enter` declines are left out."""

    @abstractmethod
    def create(self, key: str) -> AbstractContextManager[Writable]:
        """Stream a file in, replacing any at `key`. An exception abandons it."""

    def create_scratch(self, key: str) -> AbstractContextManager[Writable]:
        """Create a file that need not outlast a power cut, because its readers check it."""
        return self.create(key)

    @abstractmethod
    def write_new(self, key: str, data: bytes) -> bool:
        """Write unless `key` exists, and say whether this call did.

        Of racing callers exactly one wins, though any that offered the very same bytes may be told so too.
        """

    def check_write_new(self) -> None:  # noqa: B027
        """Raise `UsageError` if `write_new` would replace a file here. Call it before a job writes."""

    @abstractmethod
    def publish(self, folder: str, names: Mapping[str, str]) -> None:
        """Give staged keys their names in `folder`, skipping any that an earlier call has published.

        The staged keys may or may not remain.
        """

    def move(self, key: str, target: str) -> None:
        """Give a staged file its name, in place of any that has it. The staged key may or may not remain.

        If the key is gone and the target exists, an earlier call has done this.
        """
        try:
            with self.open(key) as blob, self.create(target) as copy:
                for block in blob.blocks():
                    copy.write(block)
        except FileNotFoundError:
            if not self.stat(target):
                raise

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None:
        """Delete those of the keys that exist."""

    @abstractmethod
    def delete_folder(self, folder: str) -> None:
        """Delete everything under a folder, if it exists."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """List a folder's own files in order, without hidden ones and any that are still being written."""

    def for_each(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Map a function that makes requests of this store: several at once, where each has to wait."""
        return list(map(function, items))

    def together(self, *calls: Callable[[], Any]) -> list[Any]:
        """Make calls that do not depend on each other, several at once, and return their results."""
        return self.for_each(operator.call, calls)

    def opened_ahead(self, heads: Mapping[str, int]) -> AbstractContextManager[None]:
        """Fetch ahead the first bytes of files that the block will read. `heads` says how many of each.

        Until the block ends, this process may see the files as they were when it began.
        """
        return nullcontext()

    def write(self, key: str, data: bytes) -> None:
        """Write a whole file, replacing any at `key`."""
        with self.create(key) as target:
            target.write(data)
