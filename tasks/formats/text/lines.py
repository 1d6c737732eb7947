"""Text files, a row to a line."""

from collections.abc import Iterator

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.types import TEXT, Record
from shardmill.storage.inputs import InputFile
from shardmill.tasks.formats.text.blocks import Grammar, TextRange, TextReaderBase, TextSettings
from shardmill.tasks.readers.base import Reading
from shardmill.tasks.readers.stream import Outline


class LineSettings(TextSettings, frozen=True):
    skip_blank: bool = False


class TextReader(TextReaderBase):
    sentence = "A row is one line of a file."
    settings_type = LineSettings
    settings: LineSettings

    def outline(self, file: InputFile) -> Outline:
        with self.open(file) as stream:
            nbytes, detail = self.measure(file, stream)
        return Outline(Record.of({"text": TEXT}), nbytes, None, detail)

    def batches(self, file: InputFile, detail: bytes, reading: Reading) -> Iterator[pa.RecordBatch]:
        with self.open(file) as stream:
            for _, data, *_ in self.blocks(stream, msgspec.msgpack.decode(detail, type=TextRange), Grammar()):
                if not data.isascii():
                    data.decode()  # Only to check it.
                yield pa.RecordBatch.from_arrays([self._lines(data)], ["text"])

    def _lines(self, data: bytes) -> pa.Array:
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
        if not data.endswith(b"\n"):
            ends = np.append(ends, len(data))
        sizes = np.diff(ends, prepend=-1) - 1
        if self.settings.skip_blank:
            sizes = sizes[sizes > 0]
        buffers = [None, pa.py_buffer(arrays.offsets_of(sizes)), pa.py_buffer(data.replace(b"\n", b""))]
        return pa.Array.from_buffers(pa.large_string(), len(sizes), buffers)
