"""Blobs that are no stored file of their own: a range of another blob, and unpacked copies."""

from __future__ import annotations

import errno
import io
import os
import shutil
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import IO, TYPE_CHECKING, Any, BinaryIO

from shardmill.storage.errors import StorageError
from shardmill.storage.stores.base import Blob

if TYPE_CHECKING:
    import pyarrow as pa


class _DerivedBlob(Blob):
    path = None

    @abstractmethod
    def _fill(self, buffer: memoryview, offset: int) -> None:
        """Read bytes that are known to exist."""

    def _check(self, offset: int, size: int) -> None:
        if offset + size > self.size:
            raise EOFError(f"the file ends before byte {offset + size:,}")

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._check(offset, buffer.nbytes)
        self._fill(buffer, offset)

    def read_ranges(self, offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[bytes | memoryview]:
        for offset, size in zip(offsets, sizes, strict=True):
            self._check(offset, size)
            buffer = memoryview(bytearray(size))
            self._fill(buffer, offset)
            yield buffer

    def stream(self) -> BinaryIO:
        return io.BufferedReader(_Cursor(self._fill, self.size))

    def arrow_file(self, *, mapped: bool = False) -> pa.NativeFile:
        import pyarrow as pa

        return pa.PythonFile(self.stream(), "r")


class BlobRange(_DerivedBlob):
    """`size` bytes of another blob, from `start`. Closing it closes the other."""

    def __init__(self, whole: Blob, start: int, size: int) -> None:
        self._whole, self._start, self.size = whole, start, size

    def _fill(self, buffer: memoryview, offset: int) -> None:
        self._whole.read_into(buffer, self._start + offset)

    def read_ranges(self, offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[bytes | memoryview]:
        for offset, size in zip(offsets, sizes, strict=True):
            self._check(offset, size)
        return self._whole.read_ranges([self._start + offset for offset in offsets], sizes)

    def stream(self) -> BinaryIO:
        whole: Any = self._whole.stream()  # An object store's own stream saves requests by reading ahead.

        def fill(buffer: memoryview, offset: int) -> None:
            whole.seek(self._start + offset)
            if whole.readinto(buffer) < buffer.nbytes:
                raise EOFError("the file shrank while it was read")

        return io.BufferedReader(_Cursor(fill, self.size, whole.close))

    def close(self) -> None:
        self._whole.close()


class MemoryBlob(_DerivedBlob):
    def __init__(self, data: bytes) -> None:
        self._data, self.size = data, len(data)

    def _fill(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = memoryview(self._data)[offset : offset + buffer.nbytes]

    def stream(self) -> BinaryIO:
        return io.BytesIO(self._data)

    def close(self) -> None:
        pass


class TemporaryBlob(_DerivedBlob):
    """A local file that has no name, and so cannot outlive the processes that have it open."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = io.FileIO(os.dup(file.fileno()))
        self.size = os.fstat(self._file.fileno()).st_size

    @classmethod
    def of(cls, stream: IO[bytes]) -> TemporaryBlob:
        """Copy the rest of a stream."""
        try:
            with tempfile.TemporaryFile() as file:
                shutil.copyfileobj(stream, file, 1 << 20)
                file.flush()
                return cls(file)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            # This is no fault of the input, which must not be skipped for it.
            raise StorageError(
                f"{tempfile.gettempdir()} has no room to unpack an input: set TMPDIR to a larger disk"
            ) from None

    def reopen(self) -> TemporaryBlob:
        """The same bytes, to be closed apart from this blob."""
        return TemporaryBlob(self._file)

    def _fill(self, buffer: memoryview, offset: int) -> None:
        while buffer.nbytes:
            count = os.preadv(self._file.fileno(), [buffer], offset)
            buffer, offset = buffer[count:], offset + count

    def close(self) -> None:
        self._file.close()

    def __del__(self) -> None:
        self.close()


class _Cursor(io.RawIOBase):
    """A seekable file over a function that fills a buffer from an offset."""

    def __init__(
        self, fill: Callable[[memoryview, int], None], size: int, on_close: Callable[[], None] = lambda: None
    ) -> None:
        self._fill, self._size, self._on_close, self._position = fill, size, on_close, 0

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
        target = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        self._fill(target, self._position)
        self._position += target.nbytes
        return target.nbytes

    def close(self) -> None:
        self._on_close()
        super().close()
