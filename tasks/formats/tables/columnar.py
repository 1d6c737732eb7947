"""What Parquet and Arrow files share: blocks of rows that can be read alone, and a schema with metadata."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import pyarrow as pa

from shardmill.storage.columns.encode import texts
from shardmill.storage.inputs import InputFile
from shardmill.storage.stores import Blob
from shardmill.tasks.readers.base import Constant, Reading, Split
from shardmill.tasks.readers.stream import Outline, StreamReader

SMALL_BYTES = 1 << 20


class RowBlock(msgspec.Struct, array_like=True, gc=False):
    """A row group or a record batch."""

    place: int  # Its number, or its offset in a stream.
    nbytes: int
    rows: int | None


class RowBlocks(msgspec.Struct, array_like=True):
    """The blocks of a file, or of one split of it."""

    blocks: list[RowBlock]
    notes: Any = None  # The reader's own.
    is_first: bool = True  # The first split of a file yields its constants.


_BLOCKS = msgspec.msgpack.Decoder(RowBlocks)


class ColumnarReader(StreamReader):
    """Shares a file out by its blocks, which `outline` lists as `RowBlocks`."""

    sentence = "A row is one row of a file."

    @staticmethod
    def blocks_of(detail: bytes) -> RowBlocks:
        return _BLOCKS.decode(detail)

    def divide(self, file: InputFile, outline: Outline, size: int) -> list[Split]:
        if outline.nbytes <= size:
            return super().divide(file, outline, size)
        whole = self.blocks_of(outline.detail)
        runs: list[list[RowBlock]] = [[]]
        filled = 0
        for block in whole.blocks:
            if runs[-1] and filled + block.nbytes / 2 > size:
                runs.append([])
                filled = 0
            runs[-1].append(block)
            filled += block.nbytes
        return [
            Split.of(*totals(run), msgspec.msgpack.encode(RowBlocks(run, whole.notes, run is runs[0])))
            for run in runs
        ]

    def wanted(self, schema: pa.Schema, reading: Reading) -> list[int] | None:
        """List the places of the columns to read, if not all. At least one is read, to count the rows."""
        if reading.columns is None and not self.options.include and not self.options.exclude:
            return None
        is_wanted = self.keeps if reading.columns is None else reading.columns.__contains__
        return [place for place, name in enumerate(schema.names) if is_wanted(name)] or [0][: len(schema)]

    def constants(self, file: InputFile, schema: pa.Schema) -> Iterator[Constant]:
        """Yield the file's own metadata, such as the class names that Hugging Face records."""
        for key, value in (schema.metadata or {}).items():
            if self.keeps(name := f"@{key.decode(errors='backslashreplace')}"):
                yield Constant(file.name, name, texts([value]))


def arrow_source(blob: Blob, *, mapped: bool = False) -> pa.NativeFile:
    """Open a file for Arrow.

    A small one is read in one go, which spares a second open and Arrow's threads.
    """
    if blob.size >= SMALL_BYTES:
        return blob.arrow_file(mapped=mapped)
    return pa.BufferReader(next(blob.read_ranges([0], [blob.size])))


def totals(blocks: Sequence[RowBlock]) -> tuple[int, int | None]:
    """Add up the bytes and the rows of some blocks."""
    counts = [block.rows for block in blocks]
    return sum(block.nbytes for block in blocks), None if None in counts else sum(filter(None, counts))
