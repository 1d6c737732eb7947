"""TFRecord files, compressed or not: a row for each record, with its checksums checked."""

import contextlib
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import msgspec
import pyarrow as pa

from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.conform import schema_of
from shardmill.storage.columns.encode import binaries
from shardmill.storage.columns.types import NULL, List, Record, Scalar, Tensor
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import InputFile
from shardmill.tasks.formats.batching import RecordBlock, group_blocks, in_batches, needs, outlines_of
from shardmill.tasks.formats.records.tfrecord.examples import columns_of
from shardmill.tasks.readers.base import BATCH_BYTES, Cut, Layout, Probed, Reading, Split
from shardmill.tasks.readers.compression import open_stream
from shardmill.tasks.readers.settings import Settings
from shardmill.tasks.readers.stream import Outline, StreamReader

with needs("Reading TFRecord files", "tfrecord"):
    from google_crc32c import value as crc32c

_HEADER = struct.Struct("<QI")  # The record's length, and the checksum of that.
_FRAMING = _HEADER.size + 4
_LARGEST_RECORD = 2 << 30  # Protobuf's own limit.
_SAMPLE = 32
_CUT_SHORT = "its last record is incomplete: it was cut short, so copy it again"


class TfRecordSettings(Settings, frozen=True):
    decode: bool = True


class _Range(NamedTuple):
    start: int = 0
    rows: int | None = None


class TfRecordReader(StreamReader):
    settings_type = TfRecordSettings
    settings: TfRecordSettings

    @contextlib.contextmanager
    def _open(self, file: InputFile) -> Iterator[BinaryIO]:
        """Open a file, decompressed if need be.

        A valid first checksum overrules a look of being compressed.
        """
        with file.open() as blob, blob.stream() as stream:
            if _is_header(stream.read(_HEADER.size)):
                stream.seek(0)
                yield stream
                return
        with open_stream(file, self.settings) as stream:
            yield stream

    def outline(self, file: InputFile) -> Outline:
        with self._open(file) as stream:
            first = itertools.islice(_records(stream), _SAMPLE)
            if not (sample := next(in_batches(first, len), [])):
                return Outline(Record(()), 0, 0, msgspec.msgpack.encode([]))
            batch = self._batch(sample, Record(()))
            blocks = list(_blocks(stream, file.size)) if stream.seekable() else []
            nbytes = file.size if blocks else file.size * 3
        rows = sum(block.rows for block in blocks) if blocks else None
        notes = () if self.settings.decode else ("Records are kept as bytes.",)
        return Outline(schema_of(batch), nbytes, rows, msgspec.msgpack.encode(blocks), notes)

    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        """Decide which features are lists: those that are in any file, even where they have one value."""
        layout = super().arrange(files, earlier)
        schemas = {outline.schema for outline in outlines_of(files)}
        lists = {name for s in schemas for name, kind in s.fields if isinstance(kind, List | Tensor)}
        decision = earlier.decision if earlier else msgspec.msgpack.encode(sorted(lists))
        return msgspec.structs.replace(layout, decision=decision)

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        schema, splits = super().cut(probed, decision, size)
        lists = msgspec.msgpack.decode(decision, type=set[str])
        fields = {
            name: List(kind) if name in lists and isinstance(kind, Scalar) and kind != NULL else kind
            for name, kind in schema.fields
        }
        return Cut(Record.of(fields), splits)

    def divide(self, file: InputFile, outline: Outline, size: int) -> list[Split]:
        blocks = msgspec.msgpack.decode(outline.detail, type=list[RecordBlock])
        return [
            Split.of(group.nbytes, group.rows, msgspec.msgpack.encode(_Range(group.offset, group.rows)))
            for group, _ in group_blocks(blocks, file.size, size)
        ] or [Split.of(outline.nbytes, outline.rows, msgspec.msgpack.encode(_Range()))]

    def batches(self, file: InputFile, detail: bytes, reading: Reading) -> Iterator[pa.RecordBatch]:
        start, rows = msgspec.msgpack.decode(detail, type=_Range)
        with self._open(file) as stream:
            if start:
                stream.seek(start)
            # A row has a place in every column, though its record may have few of them.
            width = _FRAMING + 8 * len(reading.schema.fields)
            for records in in_batches(itertools.islice(_records(stream), rows), lambda r: len(r) + width):
                yield self._batch(records, reading.schema)

    def _batch(self, records: list[bytes], schema: Record) -> pa.RecordBatch:
        columns = columns_of(records, schema) if self.settings.decode else {"record": binaries(records)}
        return batch_of(columns, len(records))


def _checksum(data: bytes) -> int:
    crc = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _is_header(header: bytes) -> bool:
    return len(header) == _HEADER.size and _HEADER.unpack(header)[1] == _checksum(header[:8])


def _length(header: bytes) -> int:
    if len(header) < _HEADER.size:
        raise InputError(_CUT_SHORT)
    length, checksum = _HEADER.unpack(header)
    if checksum != _checksum(header[:8]):
        raise InputError("a record's length fails its checksum: it is damaged or no TFRecord file")
    if length > _LARGEST_RECORD:
        raise InputError("one of its records is over 2 GiB, which is the limit")
    return length


def _records(stream: BinaryIO) -> Iterator[bytes]:
    while header := stream.read(_HEADER.size):
        data, checksum = stream.read(_length(header)), stream.read(4)
        if len(checksum) < 4:
            raise InputError(_CUT_SHORT)
        if int.from_bytes(checksum, "little") != _checksum(data):
            raise InputError("a record fails its checksum: it is damaged, so copy it again")
        yield data


def _blocks(stream: BinaryIO, size: int) -> Iterator[RecordBlock]:
    """Count the records by their lengths alone. A false length is caught when the records are read."""
    step = max(1024, min(size // 256, BATCH_BYTES))
    start = offset = rows = 0
    while offset < size:
        stream.seek(offset)
        header = stream.read(_HEADER.size)
        offset += _FRAMING + int.from_bytes(header[:8], "little")
        rows += 1
        if offset > size:
            _length(header)
            raise InputError(_CUT_SHORT)
        if offset - start >= step or offset == size:
            yield RecordBlock(start, offset - start, rows)
            start, rows = offset, 0
