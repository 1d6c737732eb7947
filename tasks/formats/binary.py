"""Any files at all, a row to a file."""

from collections.abc import Iterator

import pyarrow as pa

from shardmill.storage.columns.encode import binaries
from shardmill.storage.columns.types import BYTES, Record
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import InputFile
from shardmill.tasks.readers.base import Reading
from shardmill.tasks.readers.compression import open_stream
from shardmill.tasks.readers.format import COMPRESSED_SUFFIX
from shardmill.tasks.readers.settings import Settings
from shardmill.tasks.readers.stream import Outline, StreamReader

_LARGEST_FILE = 2**31 - 1  # Parquet holds no longer value.
_STEP_BYTES = 8 << 20


class BinarySettings(Settings, frozen=True):
    decompress: bool = True  # Files with a suffix such as `.gz`.


class BinaryReader(StreamReader):
    sentence = "A row is one whole file."
    allows_no_bytes = True
    settings_type = BinarySettings
    settings: BinarySettings

    def outline(self, file: InputFile) -> Outline:
        _check_size(file.size)
        notes = ("Compressed files are stored unpacked.",) if self._unpacks(file) else ()
        return Outline(Record.of({"bytes": BYTES}), file.size, 1, notes=notes)

    def _unpacks(self, file: InputFile) -> bool:
        return self.settings.decompress and COMPRESSED_SUFFIX.search(file.name) is not None

    def batches(self, file: InputFile, detail: bytes, reading: Reading) -> Iterator[pa.RecordBatch]:
        if self._unpacks(file):
            content = bytearray()
            with open_stream(file, self.settings) as stream:
                while data := stream.read(_STEP_BYTES):
                    content += data
                    _check_size(len(content))
            value = bytes(content)
        else:
            with file.open() as blob, blob.stream() as stream:
                value = stream.read()
        yield pa.RecordBatch.from_arrays([binaries([value])], ["bytes"])


def _check_size(size: int) -> None:
    if size > _LARGEST_FILE:
        raise InputError("it is over the limit of 2 GiB for one value: leave it out")
