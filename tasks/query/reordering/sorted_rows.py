"""Read any range of the rows of many spills, as if they were one sorted table.

The blocks of all runs are ranked by their first and last keys. Counting their rows then tells which may hold
the rows at given places in the whole order, without a look at any key. So equal keys need no special care.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.storage import records
from shardmill.storage.columns.arrays import Integers, offsets_of, wrap
from shardmill.storage.columns.batches import join
from shardmill.storage.columns.encode import texts
from shardmill.storage.stores import Store, open_store
from shardmill.tasks.query.columns import take_rows
from shardmill.tasks.query.reordering import spills
from shardmill.tasks.query.reordering.orders import stable_order
from shardmill.tasks.query.reordering.spills import BLOCK, Footer, Ordering, SpillExtent
from shardmill.tasks.readers.base import BATCH_BYTES

_FEW_SOURCES = 256  # Up to so many, naming them all is cheaper than finding which a range has.


class SpillIndex(msgspec.Struct, frozen=True):
    """Where the blocks of some spills are, and how they rank."""

    ordering: Ordering
    files: list[str]
    first_tags: list[int]  # What to add to the tags in each file.
    header: bytes
    blocks: bytes  # A `BLOCK` for each, run after run.
    order: bytes  # Of the blocks' first and last keys. Those of block n have the numbers 2n and 2n + 1.
    sources: bytes  # An Arrow stream of their names, by their tags.


def make_index(
    store: Store,
    ordering: Ordering,
    footers: Sequence[SpillExtent],
    first_tags: Sequence[int],
    sources: Sequence[str],
) -> SpillIndex:
    """Index some spills, given in the order of the rows that they were made from."""
    header, blocks, end_keys = b"", [np.empty(0, BLOCK)], []
    for number, footer in enumerate(store.for_each(functools.partial(read_footer, store), footers)):
        blocks.append(np.frombuffer(footer.blocks, BLOCK).copy())
        blocks[-1]["file"] = number
        if footer.blocks:
            header = footer.header
            end_keys.append(spills.from_stream(footer.end_keys))
    order = stable_order(join(end_keys).columns, ordering.descending).tobytes() if end_keys else b""
    names = spills.as_stream(spills.by_numbers([texts(sources)]))
    files = [footer.key for footer in footers]
    return SpillIndex(
        ordering, files, list(first_tags), header, np.concatenate(blocks).tobytes(), order, names
    )


def read_footer(store: Store, footer: SpillExtent) -> Footer:
    return msgspec.msgpack.decode(footer.read(store), type=Footer)


@functools.lru_cache(maxsize=2)
def open_sorted_rows(folder: str, key: str) -> "SortedRows":
    """Open a stored index. Its key is a digest of its spills, so what it holds never changes."""
    return SortedRows(folder, records.load(open_store(folder), key, SpillIndex))


class SortedRows:
    """The rows of some spills in the order of their keys. Rows that tie keep the order that they had."""

    def __init__(self, folder: str, index: SpillIndex) -> None:
        self._folder, self._index = folder, index
        self._blocks = blocks = np.frombuffer(index.blocks, BLOCK)
        ends, is_last = np.divmod(np.frombuffer(index.order, np.int64), 2)
        order, rows = ends[is_last == 0], blocks["rows"]
        # For each block, its rank by its first key, and that of the first block that all its rows precede.
        ranks = np.empty((2, len(blocks)), np.int64)
        ranks[is_last, ends] = np.cumsum(1 - is_last) - (1 - is_last)
        self._ranks, self._ends = ranks
        # For each rank, the most and the fewest rows that can come before that block's first.
        self._most = offsets_of(rows[order])
        self._fewest = np.bincount(self._ends, rows, len(order) + 1).astype(np.int64).cumsum()
        self._bytes = offsets_of(blocks["size"][order])
        self._sources = spills.from_stream(index.sources)[0]

    def __len__(self) -> int:
        return int(self._most[-1])

    def nbytes(self, start: int, stop: int) -> int:
        return int(np.ptp(np.interp([start, stop], self._most, self._bytes)))

    def ranges(self, size: int) -> list[tuple[int, int]]:
        """Cut the rows into even ranges of at most about `size` bytes."""
        count = min(len(self), math.ceil(self._bytes[-1] / size))
        inner = np.interp(np.linspace(0, self._bytes[-1], count + 1)[1:-1], self._bytes, self._most).round()
        return list(itertools.pairwise(sorted({0, *inner.astype(np.int64).tolist(), len(self)})))

    def _ranks_for(self, start: int, stop: int) -> tuple[int, int]:
        """Return the ranks of two blocks whose first rows are sure to have these rows between them."""
        return int(self._most.searchsorted(start, "right")) - 1, int(self._fewest.searchsorted(stop))

    def sources(self, start: int, stop: int) -> tuple[Integers, list[str]]:
        """Return the tags that these rows may have, in ascending order, and the source that each names."""
        if len(self._sources) <= _FEW_SOURCES:
            return np.arange(len(self._sources)), self._sources.to_pylist()
        store, is_used = open_store(self._folder), np.zeros(len(self._sources), bool)

        def mark(blocks: np.ndarray) -> None:
            file = blocks["file"][0]
            with store.open(self._index.files[file]) as blob:
                for data in blob.read_ranges(*_joined_ranges(blocks["tags"], blocks["rows"] * 4)):
                    is_used[np.frombuffer(data, np.int32) + self._index.first_tags[file]] = True

        low, end = self._ranks_for(start, stop)
        store.for_each(mark, _by_file(self._blocks[(self._ranks < end) & (self._ends > low)]))
        used = np.flatnonzero(is_used)
        return used, self._sources.take(wrap(used)).to_pylist()

    def read(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        """Yield these rows in batches of the usual size, holding about one run's worth at a time."""
        nbytes, ordering = max(1, self.nbytes(start, stop)), self._index.ordering
        size = spills.RUN_BYTES * nbytes // (nbytes + (stop - start) * spills.ROW_OVERHEAD_BYTES)
        low, end = self._ranks_for(start, stop)
        while start < stop:
            high = min(end, max(low + 1, int(self._bytes.searchsorted(self._bytes[low] + size))))
            is_held = (self._ranks < min(end, high + 1)) & (self._ends > low)
            held, before = self._load(self._blocks[is_held]), int(self._fewest[low])
            order = stable_order(ordering.keys_of(held), ordering.descending)
            if high < end:  # Rows that were not read may come after the first of the last block.
                first = self._blocks["rows"][is_held][: self._ranks[is_held].argmax()].sum()
                order = order[: (order == first).argmax()]
            order, step = order[start - before : stop - before], spills.rows_in(held, BATCH_BYTES)
            for row in range(0, len(order), step):
                yield from spills.even_slices(take_rows(held, order[row : row + step]), BATCH_BYTES)
            start, low = start + len(order), high
            del held, order

    def _load(self, blocks: np.ndarray) -> pa.RecordBatch:
        store, index, by_file = open_store(self._folder), self._index, _by_file(blocks)
        edges = (len(index.header) + offsets_of(np.array([own["size"].sum() for own in by_file]))).tolist()
        buffer = pa.allocate_buffer(edges[-1])
        view = memoryview(buffer).cast("B")
        view[: edges[0]] = index.header

        def fetch(number: int) -> None:
            own, place = by_file[number], edges[number]
            key = index.files[own["file"][0]]
            with store.open(key) as blob:
                for offset, size in zip(*_joined_ranges(own["offset"], own["size"]), strict=True):
                    blob.read_into(view[place : place + size], offset)
                    place += size
            place = edges[number]
            for size, checksum in own[["size", "checksum"]].tolist():
                spills.check_intact(store, key, view[place : place + size], checksum)
                place += size

        store.for_each(fetch, range(len(by_file)))
        batch = join(list(pa.ipc.open_stream(buffer)))
        tags = spills.tags_of(batch)
        tags = tags + np.repeat(np.array(index.first_tags, tags.dtype)[blocks["file"]], blocks["rows"])
        return spills.by_numbers([*batch.columns[:-1], wrap(tags)])


def _by_file(blocks: np.ndarray) -> list[np.ndarray]:
    return np.split(blocks, np.flatnonzero(np.diff(blocks["file"])) + 1)


def _joined_ranges(offsets: Integers, sizes: Integers) -> tuple[list[int], list[int]]:
    """Join each range of bytes to the one before, if it starts where that ends."""
    firsts = np.flatnonzero(np.append(True, offsets[1:] != (offsets + sizes)[:-1]))
    return offsets[firsts].tolist(), np.add.reduceat(sizes, firsts).tolist()
