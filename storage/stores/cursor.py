"""A seekable file object over anything that can be read at an offset."""

import errno
import io
from collections.abc import Callable
from typing import Any


class Cursor(io.BufferedIOBase):
    """A seekable file over a function that fills a buffer from an offset.

    It is no `RawIOBase`, because some libraries wrap those in a buffer that closes them when it is collected.
    """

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
        if target := memoryview(buffer).cast("B")[: max(0, self._size - self._position)]:
            self._fill(target, self._position)
        self._position += target.nbytes
        return target.nbytes

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._size - self._position)
        buffer = bytearray(left if size is None or size < 0 else min(size, left))
        self.readinto(buffer)
        return bytes(buffer)

    def read1(self, size: int = -1) -> bytes:
        return self.read(size if size >= 0 else io.DEFAULT_BUFFER_SIZE)

    def close(self) -> None:
        self._on_close()
        super().close()
