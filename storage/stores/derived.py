"""Blobs that are no stored file of their own: a range of another blob, and a temporary copy of a stream."""

from __future__ import annotations

import errno
import io
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, TYPE_CHECKING, Any, BinaryIO

from shardmill.storage.errors import StorageError
from shardmill.storage.stores.base import Blob

if TYPE_CHECKING:
    import pyarrow as pa


class _DerivedBlob(Blob):
    path = None

    def arrow_file(self, *, mapped: bool = False) -> pa.NativeFile:
        import pyarrow as pa

        return pa.PythonFile(self.stream(), "r")

    def _check(self, offset: int, size: int) -> None:
        if offset + size > self.size:
            raise EOFError(f"the file ends before byte {offset + size:,}")


class BlobRange(_DerivedBlob):
    """`size` bytes of another blob, from `start`. Closing it closes the other."""

    def __init__(self, whole: Blob, start: int, size: int) -> None:
        self._whole, self._start, self.size = whole, start, size

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._check(offset, buffer.nbytes)
        self._whole.read_into(buffer, self._start + offset)

    def read_ranges(self, offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[bytes | memoryview]:
        for offset, size in zip(offsets, sizes, strict=True):
            self._check(offset, size)
        return self._whole.read_ranges([self._start + offset for offset in offsets], sizes)

    def stream(self) -> BinaryIO:
        # An object store's own stream saves requests by reading ahead.
        return io.BufferedReader(_Cursor(self._whole.stream(), self._start, self.size))

    def close(self) -> None:
        self._whole.close()


class TemporaryBlob(_DerivedBlob):
    """The rest of a stream, copied to a file that has no name and so cannot outlive the process."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            shutil.copyfileobj(stream, self._file, 1 << 20)
            self._file.flush()
        except BaseException as error:
            self._file.raw.close()
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):  # No fault of the input.
                raise StorageError(
                    f"{tempfile.gettempdir()} has no room to unpack an input: set TMPDIR to a larger disk"
                ) from None
            raise
        self.size = self._file.tell()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._check(offset, buffer.nbytes)
        while buffer.nbytes:
            count = os.preadv(self._file.fileno(), [buffer], offset)
            buffer, offset = buffer[count:], offset + count

    def read_ranges(self, offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[bytes | memoryview]:
        for offset, size in zip(offsets, sizes, strict=True):
            self._check(offset, size)
            buffer = memoryview(bytearray(size))
            self.read_into(buffer, offset)
            yield buffer

    def stream(self) -> BinaryIO:
        return io.BufferedReader(_Cursor(io.FileIO(self._file.fileno(), closefd=False), 0, self.size))

    def close(self) -> None:
        self._file.close()


class _Cursor(io.RawIOBase):
    """A range of a seekable file, with a position of its own."""

    def __init__(self, file: Any, start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, "a seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(0, self._size - self._position)])
        self._position += count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()
