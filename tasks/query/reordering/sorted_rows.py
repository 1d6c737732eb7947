"""Read any range of the rows of many spills, as if they were one sorted table.

The blocks of all runs are ranked by their first keys. Counting their rows then tells which blocks may hold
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
from shardmill.tasks.query.reordering import spills
from shardmill.tasks.query.reordering.orders import stable_order
from shardmill.tasks.query.reordering.spills import BLOCK, Extent, Footer, Ordering
from shardmill.tasks.readers.base import BATCH_BYTES

_FEW_SOURCES = 256  # Up to so many, naming them all is cheaper than finding which a range has.


class Index(msgspec.Struct, frozen=True):
    """Where the blocks of some spills are, and how they rank."""

    ordering: Ordering
    files: list[str]
    first_tags: list[int]  # What to add to the tags in each file.
    header: bytes
    blocks: bytes  # A `BLOCK` for each, run after run.
    order: bytes  # The number of each block, by its first key.
    sources: bytes  # An Arrow stream of their names, by their tags.


def make_index(
    store: Store,
    ordering: Ordering,
    footers: Sequence[Extent],
    first_tags: Sequence[int],
    sources: Sequence[str],
) -> Index:
    """Index some spills, given in the order of the rows that they were made from."""
    header, blocks, first_keys = b"", [np.empty(0, BLOCK)], []
    for number, footer in enumerate(store.for_each(functools.partial(read_footer, store), footers)):
        blocks.append(np.frombuffer(footer.blocks, BLOCK).copy())
        blocks[-1]["file"] = number
        if footer.blocks:
            header = footer.header
            first_keys.append(spills.from_stream(footer.first_keys))
    order = stable_order(join(first_keys).columns, ordering.descending).tobytes() if first_keys else b""
    names = spills.as_stream(spills.numbered([texts(sources)]))
    files = [footer.key for footer in footers]
    return Index(ordering, files, list(first_tags), header, np.concatenate(blocks).tobytes(), order, names)


def read_footer(store: Store, footer: Extent) -> Footer:
    return msgspec.msgpack.decode(footer.read(store), type=Footer)


@functools.lru_cache(maxsize=2)
def open_sorted_rows(folder: str, key: str) -> "SortedRows":
    """Open a stored index. Its key is a digest of its spills, so what it holds never changes."""
    return SortedRows(folder, records.load(open_store(folder), key, Index))


class SortedRows:
    """The rows of some spills in the order of their keys. Rows that tie keep the order that they had."""

    def __init__(self, folder: str, index: Index) -> None:
        self._folder, self._index = folder, index
        self._blocks = blocks = np.frombuffer(index.blocks, BLOCK)
        order, rows = np.frombuffer(index.order, np.int64), blocks["rows"]
        self._ranks = np.empty_like(order)
        self._ranks[order] = np.arange(len(order))
        # For each block, the rank of the first one that all its rows are known to come before.
        following = np.roll(np.where(blocks["begins_run"], len(order), self._ranks), -1)
        self._ends = np.where(rows == 1, self._ranks + 1, following)
        # For each rank, the most and the fewest rows that can come before that block's first.
        self._most = offsets_of(rows[order])
        self._fewest = np.bincount(self._ends, rows, len(order) + 1).astype(np.int64).cumsum()
        self._bytes = offsets_of(blocks["size"][order])
        self._sources = spills.from_stream(index.sources)[0]

    def __len__(self) -> int:
        return int(self._most[-1])

    def nbytes(self, start: int, stop: int) -> int:
        return int(np.ptp(np.interp([start, stop], self._most, self._bytes)))

    def ranges(self, size: int, start: int = 0, stop: int | None = None) -> list[tuple[int, int]]:
        """Cut the rows, or some of them, into even ranges of at most about `size` bytes."""
        stop = len(self) if stop is None else stop
        low, high = np.interp([start, stop], self._most, self._bytes)
        count = min(stop - start, math.ceil((high - low) / size))
        inner = np.interp(np.linspace(low, high, count + 1)[1:-1], self._bytes, self._most).round()
        return list(itertools.pairwise(sorted({start, *inner.astype(np.int64).tolist(), stop})))

    def _blocks_for(self, start: int, stop: int) -> tuple[np.ndarray, int]:
        """Return the blocks that may hold these rows, and the number of rows in the blocks before them."""
        low, high = self._most.searchsorted(start, "right") - 1, self._fewest.searchsorted(stop)
        return self._blocks[(self._ranks < high) & (self._ends > low)], int(self._fewest[low])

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

        store.for_each(mark, _by_file(self._blocks_for(start, stop)[0]))
        used = np.flatnonzero(is_used)
        return used, self._sources.take(wrap(used)).to_pylist()

    def read(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        """Yield these rows in batches of the usual size, holding about one run's worth at a time."""
        if start >= stop:
            return
        nbytes, ordering = self.nbytes(start, stop), self._index.ordering
        size = spills.RUN_BYTES * nbytes // (nbytes + (stop - start) * spills.ROW_OVERHEAD_BYTES)
        for first, last in self.ranges(max(1, size), start, stop):
            blocks, before = self._blocks_for(first, last)
            held = self._load(blocks)
            order = stable_order(ordering.keys_of(held), ordering.descending)[first - before : last - before]
            step = spills.rows_in(held, BATCH_BYTES)
            for row in range(0, len(order), step):
                yield spills.take_rows(held, order[row : row + step])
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
                spills.check(store, key, view[place : place + size], checksum)
                place += size

        store.for_each(fetch, range(len(by_file)))
        batch = join(list(pa.ipc.open_stream(buffer)))
        tags = spills.tags_of(batch)
        tags = tags + np.repeat(np.array(index.first_tags, tags.dtype)[blocks["file"]], blocks["rows"])
        return spills.numbered([*batch.columns[:-1], wrap(tags)])


def _by_file(blocks: np.ndarray) -> list[np.ndarray]:
    return np.split(blocks, np.flatnonzero(np.diff(blocks["file"])) + 1)


def _joined_ranges(offsets: Integers, sizes: Integers) -> tuple[list[int], list[int]]:
    """Join each range of bytes to the one before, if it starts where that ends."""
    firsts = np.flatnonzero(np.append(True, offsets[1:] != (offsets + sizes)[:-1]))
    return offsets[firsts].tolist(), np.add.reduceat(sizes, firsts).tolist()
