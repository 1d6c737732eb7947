"""Avro container files, through fastavro: a row for each record. A large file is shared out by its blocks.

Blocks are inflated here, because the library sets no limit on their size and skips their checksums.
"""

import bz2
import functools
import io
import itertools
import json
import lzma
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import msgspec
import pyarrow as pa

from shardmill.storage.columns.encode import texts
from shardmill.storage.columns.types import Record, arrow_type
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import InputFile
from shardmill.tasks.formats.batching import RecordBlock, group_blocks, in_batches, needs
from shardmill.tasks.formats.records.avro.schema import Translation, translate
from shardmill.tasks.readers.base import BATCH_BYTES, Constant, Reading, Split
from shardmill.tasks.readers.stream import Outline, StreamReader

with needs("Reading Avro files", "avro"):
    import fastavro

_MAGIC = b"Obj\x01"
_SYNC = bytes(16)
_METADATA = fastavro.parse_schema({"type": "map", "values": "bytes"})
_DAMAGED = "a block is incomplete: it is cut short or damaged, so copy it again"
_STEP_BYTES = 1 << 20


class _Header(NamedTuple):
    metadata: dict[str, bytes]
    sync: bytes

    @property
    def codec(self) -> str:
        return self.metadata.get("avro.codec", b"null").decode()


class _Decoding(NamedTuple):
    translation: Translation
    header: bytes  # Of a file with no compression, and with the translated schema.


class AvroReader(StreamReader):
    def outline(self, file: InputFile) -> Outline:
        with file.open() as blob, blob.stream() as stream:
            header = _read_header(stream)
            blocks, growth = [], 2 if header.codec == "null" else 4
            while (offset := stream.tell()) < file.size:
                rows, size = _read_sizes(stream, file.size)
                stream.seek(size, io.SEEK_CUR)
                if stream.read(len(_SYNC)) != header.sync:
                    raise InputError(_DAMAGED)
                blocks.append(RecordBlock(offset, size * growth, rows))
        rows, nbytes = sum(block.rows for block in blocks), sum(block.nbytes for block in blocks)
        self.settings.check_expansion(rows * 64, file.size)  # Records of nothing take no room.
        coarse = [group for group, _ in group_blocks(blocks, file.size, nbytes // 1024)]
        schema = _decoding(header.metadata["avro.schema"]).translation.kind
        assert isinstance(schema, Record)
        return Outline(schema, nbytes, rows, msgspec.msgpack.encode(coarse))

    def divide(self, file: InputFile, outline: Outline, size: int) -> list[Split]:
        blocks = msgspec.msgpack.decode(outline.detail, type=list[RecordBlock]) or [
            RecordBlock(file.size, 0, 0)
        ]
        return [
            Split.of(group.nbytes, group.rows, msgspec.msgpack.encode((group.offset, stop)))
            for group, stop in group_blocks(blocks, file.size, size)
        ]

    def batches(
        self, file: InputFile, detail: bytes, reading: Reading
    ) -> Iterator[pa.RecordBatch | Constant]:
        start, stop = msgspec.msgpack.decode(detail, type=tuple[int, int])
        with file.open() as blob, blob.stream() as stream:
            header = _read_header(stream)
            for key, value in header.metadata.items() if start == stream.tell() else ():
                if not key.startswith("avro."):
                    yield Constant(file.name, f"@{key}", texts([value]))
            translation, plain_header = _decoding(header.metadata["avro.schema"])
            stream.seek(start)
            # Python's objects are many times the size of the bytes that they come from.
            for blocks in in_batches(
                self._blocks(stream, header, stop), lambda b: len(b[1]), BATCH_BYTES // 8
            ):
                framed = (_long(rows) + _long(len(data)) + data + _SYNC for rows, data in blocks)
                records = fastavro.reader(io.BytesIO(plain_header + b"".join(framed)))
                count = sum(rows for rows, _ in blocks) * (BATCH_BYTES // 4)
                count = max(1, min(1 << 16, count // (1 + sum(len(data) for _, data in blocks))))
                while values := list(itertools.islice(records, count)):
                    yield pa.RecordBatch.from_struct_array(pa.array(values, arrow_type(translation.kind)))

    def _blocks(self, stream: BinaryIO, header: _Header, stop: int) -> Iterator[tuple[int, bytes]]:
        while stream.tell() < stop:
            rows, size = _read_sizes(stream, stop)
            data = stream.read(size)
            stream.seek(len(_SYNC), io.SEEK_CUR)
            yield rows, self._inflate(data, header.codec)

    def _inflate(self, data: bytes, codec: str) -> bytes:
        if codec == "null":
            return data
        if codec == "snappy":  # It cannot expand far, once its stated size is known to be possible.
            size = _read_varint(io.BytesIO(data))
            if size <= 32 * len(data):
                plain = pa.decompress(data[:-4], size, "snappy", asbytes=True)
                if zlib.crc32(plain).to_bytes(4) == data[-4:]:
                    return plain
            raise InputError("a block fails its checksum: it is damaged, so copy it again")
        pieces, total = [], 0
        for piece in _inflated(data, codec):
            pieces.append(piece)
            self.settings.check_expansion(total := total + len(piece), len(data), "a block")
        return b"".join(pieces)


def _inflated(data: bytes, codec: str) -> Iterator[bytes]:
    if codec == "deflate":
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        while not inflater.eof and (piece := inflater.decompress(data, _STEP_BYTES)):
            data = inflater.unconsumed_tail
            yield piece
        return
    openers: dict[str, Any] = {
        "bzip2": bz2.open,
        "xz": lzma.open,
        "zstandard": lambda stored: pa.CompressedInputStream(stored, "zstd"),
    }
    if codec not in openers:
        raise InputError(f"its codec {codec!r} is none of Avro's own: write it again with deflate")
    with openers[codec](io.BytesIO(data)) as stream:
        yield from iter(lambda: stream.read(_STEP_BYTES), b"")


def _read_header(stream: BinaryIO) -> _Header:
    if stream.read(len(_MAGIC)) != _MAGIC:
        raise InputError("it does not begin as an Avro container file does: leave it out")
    try:
        metadata: Any = fastavro.schemaless_reader(stream, _METADATA)
    except EOFError:
        metadata = {}
    if len(sync := stream.read(len(_SYNC))) < len(_SYNC):
        raise InputError("its header is incomplete: it was cut short, so copy it again")
    return _Header(metadata, sync)


def _read_varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        if not (byte := stream.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise InputError(_DAMAGED)


def _read_sizes(stream: BinaryIO, end: int) -> tuple[int, int]:
    """Read a block's count of records and of bytes. The lowest bit of each is its sign."""
    rows, size = _read_varint(stream), _read_varint(stream)
    if (rows | size) & 1 or stream.tell() + size // 2 > end:
        raise InputError(_DAMAGED)
    return rows // 2, size // 2


def _long(value: int) -> bytes:
    fastavro.schemaless_writer(sink := io.BytesIO(), "long", value)
    return sink.getvalue()


@functools.lru_cache(maxsize=16)
def _decoding(schema: bytes) -> _Decoding:
    translation = translate(json.loads(schema))
    fastavro.writer(sink := io.BytesIO(), translation.avro, [], sync_marker=_SYNC)
    return _Decoding(translation, sink.getvalue())
