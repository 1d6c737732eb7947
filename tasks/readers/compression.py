"""Read a file that may be compressed as a whole, within the limit on expansion."""

import contextlib
import io
import lzma
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from shardmill.storage.errors import InputError
from shardmill.storage.inputs import InputFile
from shardmill.tasks.readers.settings import Settings

_CODECS = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bz2>BZh[1-9](1AY&SY|\x17rE8P))|(?P<zstd>\x28\xb5\x2f\xfd|[P-_]\*M\x18)"
    rb"|(?P<lz4>\x04\x22\x4d\x18)|(?P<xz>\xfd7zXZ\0)"
)
_STEP_BYTES = 1 << 20
_FIRST_BYTES = 4 << 10


@contextlib.contextmanager
def open_stream(file: InputFile, settings: Settings) -> Iterator[BinaryIO]:
    """The file's bytes, decompressed. It is seekable only if the file is not compressed."""
    with file.open() as blob, blob.stream() as stored:
        # By the first bytes: TFRecords are often compressed with no suffix, and browsers unpack `.gz` files.
        match = _CODECS.match(stored.read(10))
        stored.seek(0)
        yield io.BufferedReader(_Inflater(stored, str(match.lastgroup), settings)) if match else stored


class _Gradual(io.RawIOBase):
    """Arrow inflates all that it is given, so it gets little at first: a probe wants only the start."""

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
