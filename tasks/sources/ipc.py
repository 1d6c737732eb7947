"""Arrow IPC files and streams, shared out by record batch."""

import contextlib
import itertools
from collections.abc import Iterator

import msgspec
import pyarrow as pa

from shardmill.storage.conform import schema_of
from shardmill.storage.errors import InputError
from shardmill.storage.files import InputFile
from shardmill.storage.foreign import adopt, empty_batch, has_dictionary, in_slices
from shardmill.storage.stores import Blob
from shardmill.tasks.sources.base import BATCH_BYTES, Constant, Reading
from shardmill.tasks.sources.columnar import Blocks, ColumnarSource, RowBlock, totals
from shardmill.tasks.sources.settings import Settings
from shardmill.tasks.sources.stream import Outline

_MAPPED_BYTES = 64 << 20  # Larger batches are mapped, so that they need not fit in memory.
_WHOLE_STREAM = -1
_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)


class ArrowSettings(Settings, frozen=True):
    unclosed: bool = False  # Accept a stream with no end mark.


class ArrowSource(ColumnarSource):
    settings_type = ArrowSettings
    settings: ArrowSettings

    def outline(self, file: InputFile) -> Outline:
        with file.open() as blob, blob.arrow_file(mapped=True) as source, _explained():
            magic = blob.read(0, min(6, blob.size))
            if magic.startswith(b"FEA1"):
                raise InputError(
                    "it is in the first Feather format, which is not Arrow: save it as version 2"
                )
            if is_file := magic == b"ARROW1":
                reader = pa.ipc.open_file(source, options=_OPTIONS)
                count = reader.num_record_batches
                sample = reader.get_batch(0) if count else empty_batch(reader.schema)
                nbytes = max(file.size // (count or 1), sample.get_total_buffer_size())
                rows = len(sample) if count == 1 else None
                blocks = [RowBlock(number, nbytes, rows) for number in range(count)]
            else:
                sample, blocks = self._scan(blob, source)
            schema = schema_of(adopt(_checked(sample)[:1024]))
        return Outline(schema, *totals(blocks), msgspec.msgpack.encode(Blocks(blocks, is_file)))

    def _scan(self, blob: Blob, source: pa.NativeFile) -> tuple[pa.RecordBatch, list[RowBlock]]:
        reader = pa.ipc.open_stream(source, options=_OPTIONS)
        start = source.tell()
        end = b"\xff\xff\xff\xff\0\0\0\0" if blob.read(0, 1) == b"\xff" else b"\0\0\0\0"
        if blob.read(blob.size - len(end), len(end)) != end and not self.settings.unclosed:
            raise InputError(
                "the stream has no end mark, so it may be cut short: copy it again, "
                "or give --reader-option unclosed=true if its writer leaves that out"
            )
        if (sample := next(reader, None)) is None:
            return empty_batch(reader.schema), []
        # A batch may need the dictionaries before it, and a scan of a remote stream would fetch it all.
        if has_dictionary(reader.schema) or not blob.path:
            return sample, [RowBlock(_WHOLE_STREAM, blob.size, None)]
        edges = [start, source.tell(), *(source.tell() for _ in pa.ipc.MessageReader.open_stream(source))]
        ratio = max(1, sample.get_total_buffer_size() // (edges[1] - start))
        return sample, [RowBlock(at, (after - at) * ratio, None) for at, after in itertools.pairwise(edges)]

    def batches(
        self, file: InputFile, detail: bytes, reading: Reading
    ) -> Iterator[pa.RecordBatch | Constant]:
        share = self.blocks_of(detail)
        places = [block.place for block in share.blocks]
        is_huge = any(block.nbytes > _MAPPED_BYTES for block in share.blocks) and places != [_WHOLE_STREAM]
        with file.open() as blob, blob.arrow_file(mapped=is_huge) as source, _explained():
            if share.notes:
                reader = pa.ipc.open_file(source, options=_OPTIONS)
                batches: Iterator[pa.RecordBatch] = map(reader.get_batch, places)
            else:
                batches = reader = pa.ipc.open_stream(source, options=_OPTIONS)
                if places and places != [_WHOLE_STREAM]:
                    source.seek(places[0])
                    batches = itertools.islice(reader, len(places))
            if share.is_first:
                yield from self.constants(file, reader.schema)
            wanted = self.wanted(reader.schema.names, reading)
            for batch in batches:
                self.settings.check_expansion(batch.get_total_buffer_size(), file.size, "a batch")
                yield from map(adopt, in_slices(_checked(batch.select(wanted)), BATCH_BYTES))


def _checked(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Reading checks no offsets, indices or text, and damaged ones would crash whoever uses the dataset."""
    for column in batch.columns:
        column.validate(full=not (pa.types.is_temporal(column.type) or pa.types.is_decimal(column.type)))
    return batch


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except pa.ArrowInvalid as error:
        raise InputError(f"it is cut short, damaged or no Arrow file ({error}): copy it again") from None
