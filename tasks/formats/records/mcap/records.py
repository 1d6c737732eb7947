"""Walk the records of an MCAP file: its summary, its chunks and the messages in them."""

import io
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa

from shardmill.storage.errors import InputError
from shardmill.tasks.formats.batching import RecordBlock, needs
from shardmill.tasks.readers.settings import Settings

with needs("Reading MCAP files", "mcap"):
    from mcap import records
    from mcap.data_stream import ReadDataStream
    from mcap.opcode import Opcode
    from mcap.reader import SeekingReader

_MAGIC = b"\x89MCAP0\r\n"
_RECORD = struct.Struct("<BQ")  # Its opcode and length.
_MESSAGE = struct.Struct("<HIQQ")
_DAMAGED = "a record runs past its end: it is damaged, so copy it again"


class Channel(NamedTuple):
    topic: str
    encoding: str
    metadata: dict[str, str]
    type: str = ""
    language: str = ""  # Of the definition.
    definition: bytes = b""


class Message(NamedTuple):
    channel: int
    sequence: int
    log_time: int
    publish_time: int
    data: memoryview


class McapIndex(NamedTuple):
    channels: dict[int, Channel]
    chunks: list[RecordBlock]
    extras: list[int]  # Where the attachments and metadata records are.
    messages: int


def read_contents(stream: BinaryIO, size: int, settings: Settings) -> McapIndex:
    """List a file's channels and chunks, from its summary if that is complete, or else by reading it all."""
    if stream.read(len(_MAGIC)) != _MAGIC:
        raise InputError("it does not begin as an MCAP file does: leave it out")
    stream.seek(size - len(_MAGIC))
    if size < 3 * len(_MAGIC) or stream.read(len(_MAGIC)) != _MAGIC:
        raise InputError("it has no end mark: it was cut short, so copy it again or run `mcap recover`")
    stream.seek(0)
    summary: Any = SeekingReader(stream).get_summary()
    if not summary or not (stated := summary.statistics):
        return _scan(stream, size, settings)
    extras = sorted(index.offset for index in (*summary.attachment_indexes, *summary.metadata_indexes))
    found = len(summary.channels), len(summary.schemas), len(extras)
    if found != (stated.channel_count, stated.schema_count, stated.attachment_count + stated.metadata_count):
        return _scan(stream, size, settings)
    chunks = sorted(
        RecordBlock(at.chunk_start_offset, at.uncompressed_size, 0) for at in summary.chunk_indexes
    )
    settings.check_expansion(sum(chunk.nbytes for chunk in chunks), size)
    return McapIndex(_channels(summary.channels, summary.schemas), chunks, extras, stated.message_count)


def _scan(stream: BinaryIO, size: int, settings: Settings) -> McapIndex:
    channels, schemas, chunks, extras, messages, total = {}, {}, [], [], 0, 0
    for offset, opcode, body in _top_records(stream, 0, size):
        inner = [(opcode, memoryview(body))]
        if opcode == Opcode.CHUNK:
            inflated = _inflate(body, settings)
            settings.check_expansion(total := total + len(inflated), size)
            chunks.append(RecordBlock(offset, len(inflated), 0))
            inner = list(_chunk_records(inflated))
        elif opcode in (Opcode.ATTACHMENT, Opcode.METADATA):
            extras.append(offset)
        for code, data in inner:
            messages += code == Opcode.MESSAGE
            if code == Opcode.CHANNEL:
                channel = _parse(records.Channel, data)
                channels[channel.id] = channel
            elif code == Opcode.SCHEMA:
                schema = _parse(records.Schema, data)
                schemas[schema.id] = schema
    return McapIndex(_channels(channels, schemas), chunks, extras, messages)


def _channels(channels: dict[int, Any], schemas: dict[int, Any]) -> dict[int, Channel]:
    found = {}
    for number, channel in sorted(channels.items()):
        schema = schemas.get(channel.schema_id)
        described = (schema.name, schema.encoding, schema.data) if schema else ()
        found[number] = Channel(channel.topic, channel.message_encoding, channel.metadata, *described)
    return found


def read_messages(stream: BinaryIO, start: int, stop: int, settings: Settings) -> Iterator[Message]:
    message_code, unpack, head = int(Opcode.MESSAGE), _MESSAGE.unpack_from, _MESSAGE.size
    for _, opcode, body in _top_records(stream, start, stop):
        is_chunk = opcode == Opcode.CHUNK
        for code, data in (
            _chunk_records(_inflate(body, settings)) if is_chunk else [(opcode, memoryview(body))]
        ):
            if code == message_code:
                channel, sequence, log_time, publish_time = unpack(data)
                yield Message(channel, sequence, log_time, publish_time, data[head:])


def read_extras(stream: BinaryIO, offsets: list[int], size: int) -> Iterator[tuple[str, str | bytes]]:
    for offset in offsets:
        _, opcode, body = next(_top_records(stream, offset, size))
        if opcode == Opcode.ATTACHMENT:
            attachment = _parse(records.Attachment, body)
            yield f"attachments/{attachment.name}", attachment.data
        else:
            record = _parse(records.Metadata, body)
            yield from ((f"metadata/{record.name}@{key}", value) for key, value in record.metadata.items())


def _parse(kind: Any, body: bytes | memoryview) -> Any:
    return kind.read(ReadDataStream(io.BytesIO(body)))


def _top_records(stream: BinaryIO, start: int, stop: int) -> Iterator[tuple[int, int, bytes]]:
    offset = stream.seek(max(start, len(_MAGIC)))
    while offset < stop:
        opcode, length = _RECORD.unpack(stream.read(_RECORD.size))
        if opcode in (Opcode.DATA_END, Opcode.FOOTER):
            return
        if offset + _RECORD.size + length > stop:
            raise InputError(_DAMAGED)
        yield offset, opcode, stream.read(length)
        offset += _RECORD.size + length


def _chunk_records(chunk: memoryview) -> Iterator[tuple[int, memoryview]]:
    place, size = 0, len(chunk)
    while place < size:
        opcode, length = _RECORD.unpack_from(chunk, place)
        start, place = place + _RECORD.size, place + _RECORD.size + length
        if place > size or not opcode:
            raise InputError(_DAMAGED)
        yield opcode, chunk[start:place]


def _inflate(body: bytes, settings: Settings) -> memoryview:
    chunk = _parse(records.Chunk, body)
    if chunk.compression not in ("", "zstd", "lz4"):
        raise InputError(f"its compression {chunk.compression!r} is not MCAP's own: write it again with zstd")
    data = chunk.data
    if chunk.compression:
        settings.check_expansion(chunk.uncompressed_size, len(data), "a chunk")
        data = pa.decompress(data, chunk.uncompressed_size, chunk.compression, asbytes=True)
    if chunk.uncompressed_crc not in (0, zlib.crc32(data)):
        raise InputError("a chunk fails its checksum: it is damaged, so copy it again")
    return memoryview(data)
