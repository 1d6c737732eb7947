"""Blobs that are not stored files themselves: a range of another blob, and copies in memory or on disk."""

from __future__ import annotations

import contextlib
import io
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, BinaryIO

from shardmill.storage.errors import StorageError
from shardmill.storage.stores.base import Blob
from shardmill.storage.stores.cursor import Cursor
from shardmill.storage.stores.posix import read_exactly


class BlobRange(Blob):
    """`size` bytes of another blob, from `start`. Closing it closes the other."""

    def __init__(self, whole: Blob, start: int, size: int) -> None:
        self._whole, self._start, self.size = whole, start, size

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._check_end(offset + buffer.nbytes)
        self._whole.read_into(buffer, self._start + offset)

    def read_ranges(self, offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[bytes | memoryview]:
        for offset, size in zip(offsets, sizes, strict=True):
            self._check_end(offset + size)
        return self._whole.read_ranges([self._start + offset for offset in offsets], sizes)

    def stream(self) -> BinaryIO:
        whole: Any = self._whole.stream()  # An object store's own stream saves requests by reading ahead.

        def fill(buffer: memoryview, offset: int) -> None:
            whole.seek(self._start + offset)
            if whole.readinto(buffer) < buffer.nbytes:
                raise EOFError("the file shrank while it was read")

        return io.BufferedReader(Cursor(fill, self.size, whole.close))

    def close(self) -> None:
        self._whole.close()


class MemoryBlob(Blob):
    """Bytes in memory."""

    def __init__(self, data: bytes) -> None:
        self._data, self.size = data, len(data)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._check_end(offset + buffer.nbytes)
        buffer[:] = memoryview(self._data)[offset : offset + buffer.nbytes]

    def stream(self) -> BinaryIO:
        return io.BytesIO(self._data)

    def close(self) -> None:
        pass


class TemporaryBlob(Blob):
    """A local file that has no name, and so cannot outlive the processes that have it open."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = io.FileIO(os.dup(file.fileno()))
        self.size = os.fstat(self._file.fileno()).st_size

    @classmethod
    def of(cls, stream: IO[bytes]) -> TemporaryBlob:
        """Copy the rest of a stream."""
        return cls.of_blocks(iter(lambda: stream.read(1 << 20), b""))

    @classmethod
    def of_blocks(cls, blocks: Iterable[bytes | memoryview]) -> TemporaryBlob:
        """Copy a file that arrives in blocks."""
        with _blaming_the_disk():
            file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        with file:
            for block in blocks:
                with _blaming_the_disk():
                    while block:
                        block = block[file.write(block) :]
            return cls(file)

    def reopen(self) -> TemporaryBlob:
        """Return another blob of the same bytes, which is closed apart from this one."""
        return TemporaryBlob(self._file)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        read_exactly(self._file.fileno(), buffer, offset)

    def close(self) -> None:
        self._file.close()

    def __del__(self) -> None:
        self.close()


@contextlib.contextmanager
def _blaming_the_disk() -> Iterator[None]:
    """Stop the job at a fault of the temporary folder, so that no healthy input is skipped for it."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"cannot copy an input to the temporary folder ({error.strerror}): "
            "set TMPDIR to a folder with more room"
        ) from None
