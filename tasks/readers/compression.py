"""Read a file that may be compressed as a whole, within the limit on expansion."""

import contextlib
import io
import lzma
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from shardmill.storage.errors import InputError
from shardmill.storage.inputs import InputFile
from shardmill.storage.stores import Blob
from shardmill.storage.stores.derived import TemporaryBlob
from shardmill.tasks.readers.format import CODECS
from shardmill.tasks.readers.settings import Settings

_STEP_BYTES = 1 << 20
_FIRST_BYTES = 4 << 10


@contextlib.contextmanager
def open_stream(file: InputFile, settings: Settings) -> Iterator[BinaryIO]:
    """Open a file for reading, decompressed. The stream is seekable only if the file is not compressed."""
    with file.open() as blob, _decompressed(blob, settings) as stream:
        yield stream


def first_bytes(blob: Blob, count: int) -> bytes:
    """Read up to `count` bytes from the start of a file, decompressed. A damaged file gives none."""
    with contextlib.suppress(InputError), _decompressed(blob, Settings()) as stream:
        return stream.read(count)
    return b""


def unpack(file: InputFile, settings: Settings) -> Blob:
    """Decompress a file into a temporary one, for formats that must be read at any place."""
    with open_stream(file, settings) as stream:
        return TemporaryBlob.of(stream)


@contextlib.contextmanager
def _decompressed(blob: Blob, settings: Settings) -> Iterator[BinaryIO]:
    with blob.stream() as stored:
        # By the first bytes: TFRecords are often compressed with no suffix, and browsers unpack `.gz` files.
        match = CODECS.match(stored.read(10))
        stored.seek(0)
        yield io.BufferedReader(_Inflater(stored, str(match.lastgroup), settings)) if match else stored


class _Gradual(io.RawIOBase):
    """Reads little at first, since Arrow inflates all that it is given and a probe wants only the start."""

    def __init__(self, stored: BinaryIO) -> None:
        self._stored = stored

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self._stored.read(min(size, _FIRST_BYTES + 4 * self._stored.tell()))


class _Inflater(io.RawIOBase):
    def __init__(self, stored: BinaryIO, codec: str, settings: Settings) -> None:
        self._stored, self._codec, self._settings = stored, codec, settings
        self._stream: Any = (
            lzma.open(stored) if codec == "xz" else pa.CompressedInputStream(_Gradual(stored), codec)  # noqa: SIM115
        )
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._stream.readinto(memoryview(buffer)[:_STEP_BYTES])
        except (OSError, EOFError, lzma.LZMAError) as error:
            if getattr(error, "errno", None):  # The storage failed, not the data.
                raise
            raise InputError(f"its {self._codec} data is cut short or damaged: copy it again") from error
        self._position += count
        self._settings.check_expansion(self._position, self._stored.tell())
        return count
