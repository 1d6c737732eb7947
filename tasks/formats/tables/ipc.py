"""Arrow IPC files and streams, shared out by record batch."""

import contextlib
import itertools
from collections.abc import Iterator

import msgspec
import pyarrow as pa

from shardmill.storage.columns.batches import empty_batch, in_slices
from shardmill.storage.columns.conform import schema_of
from shardmill.storage.columns.foreign import adopt, has_dictionary, known_schema
from shardmill.storage.columns.types import Schema
from shardmill.storage.errors import InputError
from shardmill.storage.inputs import InputFile
from shardmill.storage.stores import Blob
from shardmill.tasks.formats.tables.columnar import (
    SMALL_BYTES,
    ColumnarReader,
    RowBlock,
    RowBlocks,
    arrow_source,
    totals,
)
from shardmill.tasks.readers.base import BATCH_BYTES, Constant, Reading
from shardmill.tasks.readers.settings import Settings
from shardmill.tasks.readers.stream import Outline

_MAPPED_BYTES = 64 << 20  # Larger batches are mapped, so that they need not fit in memory.
_HEAD_BYTES = 8 << 10
_CONTINUATION = b"\xff" * 4  # Begins each message.
_WHOLE = -1  # As the place of a block: all of the file.
_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)


class ArrowSettings(Settings, frozen=True):
    unclosed: bool = False  # Accept a stream with no end mark.


class ArrowReader(ColumnarReader):
    settings_type = ArrowSettings
    settings: ArrowSettings

    def outline(self, file: InputFile) -> Outline:
        with file.open() as blob, _explained():
            head = blob.read(0, min(_HEAD_BYTES, blob.size))
            if head.startswith(b"FEA1"):
                raise InputError(
                    "it is in the first Feather format, which is not Arrow: save it as version 2"
                )
            if not (is_file := head.startswith(b"ARROW1")):
                self._check_end(blob, head)
            if file.size < SMALL_BYTES and (schema := _leading_schema(head[8:] if is_file else head)):
                blocks = [RowBlock(_WHOLE, file.size, None)]
            else:
                with blob.arrow_file(mapped=True) as source:
                    sample, blocks = _index(blob, source) if is_file else _scan(blob, source)
                    schema = schema_of(adopt(_checked(sample)[:1024]))
        return Outline(schema, *totals(blocks), msgspec.msgpack.encode(RowBlocks(blocks, is_file)))

    def _check_end(self, blob: Blob, head: bytes) -> None:
        end = _CONTINUATION + bytes(4) if head.startswith(_CONTINUATION) else bytes(4)
        if not self.settings.unclosed and (blob.size < 8 or blob.read(blob.size - len(end), len(end)) != end):
            raise InputError(
                "it is no Arrow file, or is a stream with no end mark and so may be cut short: copy it "
                "again, or give --reader-option unclosed=true if its writer leaves the mark out"
            )

    def batches(
        self, file: InputFile, detail: bytes, reading: Reading
    ) -> Iterator[pa.RecordBatch | Constant]:
        share = self.blocks_of(detail)
        places = [block.place for block in share.blocks]
        is_huge = any(block.nbytes > _MAPPED_BYTES for block in share.blocks) and places != [_WHOLE]
        with file.open() as blob, arrow_source(blob, mapped=is_huge) as source, _explained():
            if share.notes:
                reader = pa.ipc.open_file(source, options=_OPTIONS)
                numbers = range(reader.num_record_batches) if places == [_WHOLE] else places
                batches: Iterator[pa.RecordBatch] = map(reader.get_batch, numbers)
            else:
                batches = reader = pa.ipc.open_stream(source, options=_OPTIONS)
                if places and places != [_WHOLE]:
                    source.seek(places[0])
                    batches = itertools.islice(reader, len(places))
            if share.is_first:
                yield from self.constants(file, reader.schema)
            wanted = self.wanted(reader.schema, reading)
            for batch in batches:
                self.settings.check_expansion(batch.get_total_buffer_size(), file.size, "a batch")
                yield from map(
                    adopt, in_slices(_checked(batch.select(wanted) if wanted else batch), BATCH_BYTES)
                )


def _leading_schema(head: bytes) -> Schema | None:
    """Read the schema from a file's first message without opening it in Arrow. None if that is not enough."""
    end = 8 + int.from_bytes(head[4:8], "little")
    has_rows = head[end : end + 4] == _CONTINUATION and head[end + 4 : end + 8].strip(b"\0")
    return known_schema(head[:end]) if head.startswith(_CONTINUATION) and has_rows else None


def _index(blob: Blob, source: pa.NativeFile) -> tuple[pa.RecordBatch, list[RowBlock]]:
    """Read the first batch of a file, and list its blocks."""
    reader = pa.ipc.open_file(source, options=_OPTIONS)
    count = reader.num_record_batches
    sample = reader.get_batch(0) if count else empty_batch(reader.schema)
    nbytes = max(blob.size // (count or 1), sample.get_total_buffer_size())
    return sample, [RowBlock(number, nbytes, len(sample) if count == 1 else None) for number in range(count)]


def _scan(blob: Blob, source: pa.NativeFile) -> tuple[pa.RecordBatch, list[RowBlock]]:
    """Read the first batch of a stream, and list its blocks."""
    reader = pa.ipc.open_stream(source, options=_OPTIONS)
    start = source.tell()
    if (sample := next(reader, None)) is None:
        return empty_batch(reader.schema), []
    # A batch may need the dictionaries before it, and a scan of a remote stream would fetch it all.
    if has_dictionary(reader.schema) or not blob.path:
        return sample, [RowBlock(_WHOLE, blob.size, None)]
    edges = [start, source.tell(), *(source.tell() for _ in pa.ipc.MessageReader.open_stream(source))]
    ratio = max(1, sample.get_total_buffer_size() // (edges[1] - start))
    return sample, [RowBlock(at, (after - at) * ratio, None) for at, after in itertools.pairwise(edges)]


def _checked(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Validate a batch's offsets, indices and text, since damaged ones would crash the dataset's users."""
    try:
        batch.validate(full=True)
    except pa.ArrowInvalid:  # Writers are lax about the range of times and decimals, which does no harm.
        for column in batch.columns:
            column.validate(full=not (pa.types.is_temporal(column.type) or pa.types.is_decimal(column.type)))
    return batch


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """Reword Arrow's complaint about a file, with a remedy."""
    try:
        yield
    except pa.ArrowInvalid as error:
        raise InputError(f"it is cut short, damaged or no Arrow file ({error}): copy it again") from None
