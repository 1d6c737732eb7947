"""The files through which workers exchange rows. Each unit writes one, whoever will read its rows.

A spill holds sorted runs of rows, each cut into blocks that can be read alone, and then a footer with the
place and the first and last key of every block. Each row has a tag: its source's number, or its own.
"""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from shardmill.storage.columns.arrays import offsets_of, unwrap
from shardmill.storage.columns.batches import batch_of, join, take_column
from shardmill.storage.errors import StorageError
from shardmill.storage.stores import Store, Writable
from shardmill.tasks.query.columns import take_rows
from shardmill.tasks.query.reordering.orders import stable_order

RUN_BYTES = 48 << 20  # Sorted in memory at once, which takes about three times as much.
ROW_OVERHEAD_BYTES = 16  # What sorting needs for each row, however narrow.
_END_OF_STREAM_BYTES = 8

BLOCK = np.dtype(
    [
        *((name, np.int64) for name in ("offset", "size", "rows", "tags")),  # `tags` is where a copy lies.
        ("checksum", np.uint64),
        ("file", np.int32),
        ("begins_run", bool),
    ]
)


class Ordering(msgspec.Struct, frozen=True):
    """How the rows of a spill are sorted. Its columns are named by their numbers, and the tag is last."""

    keys: tuple[int, ...]
    descending: tuple[bool, ...]

    def keys_of(self, batch: pa.RecordBatch) -> list[pa.Array]:
        return [batch[number] for number in self.keys]


class SpillExtent(msgspec.Struct, frozen=True, array_like=True):
    """Some bytes of a spill."""

    key: str
    offset: int
    size: int
    checksum: int

    def read(self, store: Store) -> bytes:
        return read_spill_extents(store, [self])


def read_spill_extents(store: Store, extents: Sequence[SpillExtent]) -> bytes:
    """Return the bytes of some extents that follow one another in one spill."""
    first, last = extents[0], extents[-1]
    with store.open(first.key) as blob:
        data = blob.read(first.offset, last.offset + last.size - first.offset)
    for each in extents:
        check_intact(
            store, each.key, memoryview(data)[each.offset - first.offset :][: each.size], each.checksum
        )
    return data


class Footer(msgspec.Struct, frozen=True):
    header: bytes  # The schema and dictionaries, with which any blocks make an Arrow stream.
    blocks: bytes  # A `BLOCK` for each.
    end_keys: bytes  # An Arrow stream with the first and the last key of each block.
    sources: list[str]  # By their tags.


def check_intact(store: Store, key: str, data: bytes | memoryview, checksum: int) -> None:
    """Refuse damaged bytes, and delete their file so that the next run writes it anew."""
    if xxhash.xxh3_64_intdigest(data) != checksum:
        store.delete([key])
        raise StorageError(f"{store.location}/{key} was damaged while the job ran: run it again")


def as_stream(batch: pa.RecordBatch) -> bytes:
    target = pa.BufferOutputStream()
    with pa.ipc.new_stream(target, batch.schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True)) as writer:
        writer.write_batch(batch)
    return target.getvalue().to_pybytes()


def from_stream(data: bytes) -> pa.RecordBatch:
    return pa.ipc.open_stream(data).read_next_batch()


def by_numbers(columns: Sequence[pa.Array]) -> pa.RecordBatch:
    """Make a batch whose columns are named by their numbers, so that none can clash with a key or a tag."""
    return batch_of({str(number): column for number, column in enumerate(columns)})


def rows_in(batch: pa.RecordBatch, nbytes: int) -> int:
    """Return how many of a batch's rows take about so many bytes."""
    return max(1, nbytes * len(batch) // max(1, batch.nbytes))


def even_slices(batch: pa.RecordBatch, nbytes: int) -> Iterator[pa.RecordBatch]:
    """Cut a batch into views of about so many bytes, even where sorting has put its largest rows together."""
    if len(batch) == 1 or pa.ipc.get_record_batch_size(batch) < 2 * nbytes:
        yield batch
        return
    step = min(rows_in(batch, nbytes), (len(batch) + 1) // 2)
    for start in range(0, len(batch), step):
        yield from even_slices(batch.slice(start, step), nbytes)


def tags_of(batch: pa.RecordBatch) -> np.ndarray:
    """Return the last column of a spill's rows."""
    return unwrap(batch[-1], batch[-1].type.to_pandas_dtype())


class SpillWriter:
    """Writes one spill. Rows are either added in any order, or appended in theirs."""

    def __init__(self, target: Writable, key: str, ordering: Ordering, block_bytes: int) -> None:
        self._target, self._key, self._ordering, self._block_bytes = target, key, ordering, block_bytes
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = self._written = 0
        self._blocks: list[tuple[int, int, int, int, int, int, bool]] = []
        self._end_keys: list[pa.RecordBatch] = []
        self._header = b""

    def write(self, data: bytes | memoryview) -> SpillExtent:
        extent = SpillExtent(self._key, self._written, len(data), xxhash.xxh3_64_intdigest(data))
        self._target.write(data)
        self._written += len(data)
        return extent

    def add(self, batch: pa.RecordBatch) -> None:
        """Hold rows until there are enough to sort into a run."""
        self._held.append(batch)
        self._held_bytes += batch.nbytes + len(batch) * ROW_OVERHEAD_BYTES
        if self._held_bytes >= RUN_BYTES:
            self._write_run()

    def _write_run(self) -> None:
        # A column at a time stays in the processor's cache from its joining to its sorting.
        pieces = list(zip(*(batch.columns for batch in self._held), strict=True))
        self._held, self._held_bytes = [], 0
        keys = [pa.concat_arrays(pieces[number]) for number in self._ordering.keys]
        order = stable_order(keys, self._ordering.descending)
        run = [take_column(pa.concat_arrays(pieces.pop(0)), order) for _ in range(len(pieces))]
        self.append(by_numbers(run), begins_run=True)

    def append(self, batch: pa.RecordBatch, *, begins_run: bool) -> None:
        """Write sorted rows, which begin a run or continue the last."""
        # The tags are also stored apart, so that a part's sources can be known before its rows are read.
        tags_at = self.write(tags_of(batch).data.cast("B")).offset
        self._header = self._header or as_stream(batch[:0])[:-_END_OF_STREAM_BYTES]
        blocks, tag_bytes = list(even_slices(batch, self._block_bytes)), batch[-1].type.byte_width
        edges = offsets_of(np.array(list(map(len, blocks))))
        ends = np.stack([edges[:-1], edges[1:] - 1], axis=1).ravel()
        self._end_keys.append(take_rows(by_numbers(self._ordering.keys_of(batch)), ends))
        for start, block in zip(edges.tolist(), blocks, strict=False):
            extent = self.write(memoryview(block.serialize()))
            place = extent.offset, extent.size, len(block), tags_at + start * tag_bytes
            self._blocks.append((*place, extent.checksum, 0, begins_run and not start))

    def finish(self, sources: Sequence[str] = ()) -> SpillExtent:
        """Write any rows that are still held, and return the place of the footer."""
        if self._held:
            self._write_run()
        end_keys = as_stream(join(self._end_keys)) if self._blocks else b""
        footer = Footer(self._header, np.array(self._blocks, BLOCK).tobytes(), end_keys, list(sources))
        return self.write(msgspec.msgpack.encode(footer))
