"""The right side of a join, stored once with an index of its keys, and memory-mapped by every worker.

The index is a list of (hash of a key, row), in partitions that are each sorted by hash. Pages of a large
file are given back as soon as they have been read, so memory does not grow with the table.
"""

import contextlib
import itertools
import mmap
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.storage.columns.arrays import Integers, offsets_of, unwrap, wrap
from shardmill.storage.columns.batches import batch_of, join, join_small, take_column
from shardmill.storage.dataset.manifest import Encoding
from shardmill.storage.dataset.parts import PartWriter
from shardmill.storage.stores import Store
from shardmill.tasks.query.keys import Keys, shown

_BLOCK_BYTES = 8 << 20
_RESIDENT_BYTES = 8 << 20  # A file up to this size stays in memory.
_PARTITION_ROWS = 1 << 20
_ROWS_AT_ONCE = 1 << 17
_PLAIN = Encoding("arrow", "none", "arrow")
_ENTRY = np.dtype([("hash", np.uint64), ("row", np.int64)])
_INDEX_SCHEMA = pa.schema([("hash", pa.uint64()), ("row", pa.int64())])


class RepeatedKey(Exception):
    """Two rows have the key that the message shows."""


class _Collision(Exception):
    """Two different keys have one hash."""


class MappedTable:
    """An Arrow file whose rows can be taken in any order. One in an object store is downloaded first."""

    def __init__(self, store: Store, key: str) -> None:
        with (
            store.open(key) as blob,
            open(blob.path, "rb") if blob.path else tempfile.TemporaryFile() as file,
        ):
            if not blob.path:
                file.writelines(blob.blocks())
                file.flush()
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        reader = pa.ipc.open_file(pa.py_buffer(self._map))
        self._blocks: list[pa.RecordBatch] = []
        for number in range(reader.num_record_batches):
            self._blocks.append(reader.get_batch(number))
            self._release()
        self.edges = offsets_of(np.array(list(map(len, self._blocks))))
        self.row_bytes = len(self._map) // max(1, len(self))

    def __len__(self) -> int:
        return int(self.edges[-1])

    @property
    def is_resident(self) -> bool:
        return len(self._map) <= _RESIDENT_BYTES

    def _release(self) -> None:
        if not self.is_resident:
            self._map.madvise(mmap.MADV_DONTNEED)

    def visit(self, blocks: Integers) -> Iterator[tuple[int, pa.RecordBatch, Integers]]:
        """Yield each block that is asked for: its number, its rows, and the places that ask for it."""
        order = blocks.astype(np.min_scalar_type(len(self._blocks))).argsort(kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1) if len(order) else ():
            number = int(blocks[places[0]])
            yield number, self._blocks[number], places
            self._release()

    def batches(self) -> Iterator[pa.RecordBatch]:
        return (block for _, block, _ in self.visit(np.arange(len(self._blocks))))

    def take(self, rows: Integers, names: Iterable[str]) -> list[pa.Array]:
        """Return these columns of these rows, of which there must be at least one."""
        if len(self._blocks) == 1:
            return [take_column(self._blocks[0][name], rows) for name in names]
        names, pieces, order = list(names), [], []
        for number, block, places in self.visit(self.edges.searchsorted(rows, "right") - 1):
            within = rows[places] - self.edges[number]
            pieces.append(batch_of({name: take_column(block[name], within) for name in names}))
            order.append(places)
        if len(pieces) == 1:
            return list(pieces[0].columns)
        back = np.empty_like(rows)
        back[np.concatenate(order)] = np.arange(len(rows))
        return [take_column(column, back) for column in join(pieces).columns]


class Matches(NamedTuple):
    """For each key, where its entries start in the index and how many there are."""

    starts: Integers
    counts: Integers


class KeyLookup:
    """Finds the rows that have given keys, in what `store_rows` and `store_index` have written."""

    def __init__(self, store: Store, names: Sequence[str], seed: int) -> None:
        self.table, self._index = MappedTable(store, "rows"), MappedTable(store, "index")
        self._names, self._seed = names, seed
        self.is_resident = self.table.is_resident and self._index.is_resident

    def find(self, keys: Keys) -> Matches:
        hashes, edges = keys.hashes(self._seed), self._index.edges
        starts, counts = np.zeros((2, len(hashes)), np.int64)
        for number, block, places in self._index.visit(_partition_of(hashes, len(edges) - 1)):
            places = places[hashes[places].argsort()]  # Searches in order stay in the processor's cache.
            known, wanted = unwrap(block["hash"], np.uint64), hashes[places]
            first = known.searchsorted(wanted)
            starts[places], counts[places] = (
                edges[number] + first,
                known.searchsorted(wanted, "right") - first,
            )
        # Entries of one hash have one key, so comparing with the first is enough.
        if len(found := np.flatnonzero(counts)):
            theirs = Keys.of(self.table.take(self.rows_at(starts[found]), self._names))
            counts[found] *= keys.take(found).matches(theirs)
        return Matches(starts, counts)

    def rows_at(self, entries: Integers) -> Integers:
        return unwrap(self._index.take(entries, ["row"])[0], np.int64)

    def is_in_order(self, matches: Matches) -> bool:
        """Whether the first matches of successive keys lie in successive rows, or at least never go back."""
        entries = matches.starts[matches.counts > 0]
        return not len(entries) or bool((np.diff(self.rows_at(entries)) >= 0).all())

    def some_key(self) -> str:
        """Return the first key, as text for a message."""
        if not len(self._index):
            return "no key at all"
        rows = (unwrap(block["row"], np.int64) for block in self._index.batches() if len(block))
        return shown(self.table.take(np.array([min(map(np.min, rows))]), self._names), 0)


def store_rows(store: Store, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    with PartWriter(store, "rows", schema, _PLAIN) as writer:
        for batch in join_small(batches, _BLOCK_BYTES):
            writer.write(batch)


def store_index(store: Store, names: Sequence[str], *, is_unique: bool) -> int:
    """Index the stored rows by these columns, and return the seed of the hashes.

    Raises `RepeatedKey` if the keys are to be unique and are not.
    """
    table = MappedTable(store, "rows")
    for seed in itertools.count():
        with contextlib.suppress(_Collision), PartWriter(store, "index", _INDEX_SCHEMA, _PLAIN) as writer:
            for entries in _partitions(table, names, seed):
                _check_repeats(table, names, entries, is_unique)
                writer.write(batch_of({name: wrap(entries[name]) for name in _INDEX_SCHEMA.names}))
            break
    return seed


def _partition_of(hashes: np.ndarray, count: int) -> Integers:
    return (hashes % np.uint64(count)).astype(np.int64)


def _partitions(table: MappedTable, names: Sequence[str], seed: int) -> Iterator[np.ndarray]:
    """Yield the entries of each partition in turn, sorted by hash and then by row."""
    count = 1 + len(table) // _PARTITION_ROWS
    folder = tempfile.mkdtemp(prefix="shardmill-")
    try:
        for block, start in zip(table.batches(), table.edges, strict=False):
            keys = Keys.of([block[name] for name in names])
            rows = np.flatnonzero(~keys.absent)
            entries = np.rec.fromarrays([keys.hashes(seed)[rows], start + rows], _ENTRY)
            numbers = _partition_of(entries["hash"], count)
            for number in range(count):
                with open(f"{folder}/{number}", "ab") as file:
                    file.write(entries[numbers == number].tobytes())
        for number in range(count):
            held = np.fromfile(f"{folder}/{number}", _ENTRY) if len(table) else np.empty(0, _ENTRY)
            yield held[held["hash"].argsort(kind="stable")]
    finally:
        shutil.rmtree(folder)


def _check_repeats(table: MappedTable, names: Sequence[str], entries: np.ndarray, is_unique: bool) -> None:
    repeats = np.flatnonzero(entries["hash"][1:] == entries["hash"][:-1])
    for start in range(0, len(repeats), _ROWS_AT_ONCE):
        some = repeats[start : start + _ROWS_AT_ONCE]
        first, second = (table.take(entries["row"][places], names) for places in (some, some + 1))
        if not Keys.of(first).matches(Keys.of(second)).all():
            raise _Collision
        if is_unique:
            raise RepeatedKey(shown(first, int(entries["row"][some].argmin())))
