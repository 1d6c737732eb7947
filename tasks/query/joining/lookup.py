"""Index the stored right side of a join by its keys, and find the rows that have given keys.

The index is a table of entries (hash of a key, row), sorted by hash and then by row. The seed of the hashes
is chosen so that no two keys of the right side share one.
"""

import contextlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns.arrays import Integers, unwrap, wrap
from shardmill.storage.stores import Store, open_store
from shardmill.tasks.query.joining.mapped import MappedTable, store_table
from shardmill.tasks.query.keys import Keys, shown
from shardmill.tasks.query.reordering.orders import order_of_words
from shardmill.tasks.query.reordering.sorted_rows import SortedRows, make_index
from shardmill.tasks.query.reordering.spills import Ordering, SpillWriter, by_numbers

ROWS = "rows"  # The key of the right side's own table.

_ENTRY = pa.schema([("0", pa.uint64()), ("1", pa.int64())])  # A spill names its columns by their numbers.
_HASH, _ROW = _ENTRY.names
_BY_HASH = Ordering((0,), (False,))
_SPILL_BLOCK_BYTES = 64 << 10


class RepeatedKey(Exception):
    """Two rows have the key that the message shows."""


class _Collision(Exception):
    """Two different keys have one hash."""


class Matches(NamedTuple):
    """What was found for each of some keys. The other fields mean nothing where the count is 0."""

    counts: Integers
    rows: Integers  # Of the first match.
    entries: Integers  # Of the first match in the index. The others follow it.


class KeyLookup:
    """Finds the rows that have given keys, in a table that `store_index` has indexed."""

    def __init__(self, store: Store, names: Sequence[str], seed: int) -> None:
        self.table, self._index = MappedTable(store, ROWS), MappedTable(store, "index")
        self._names, self._seed = names, seed
        self.is_resident = self.table.is_resident and self._index.is_resident
        self._last_hashes = np.array([block[_HASH][-1].as_py() for block in self._index.blocks()], np.uint64)

    def find(self, keys: Keys, *, finds_all: bool) -> Matches:
        """Look up each key. Without `finds_all`, one match at most is counted."""
        hashes = keys.hashes(self._seed)
        order = order_of_words(hashes)  # Searches in order stay in the processor's cache.
        hashes, found = hashes[order], Matches(*np.zeros((3, len(hashes)), np.int64))
        for span, block, start, places in self._search(hashes, "left"):
            own = order[span]
            found.counts[own] = unwrap(block[_HASH], np.uint64)[places] == hashes[span]
            found.rows[own] = unwrap(block[_ROW], np.int64)[places]
            if finds_all:
                found.entries[own] = start + places
        if finds_all:
            ends = np.full(len(hashes), len(self._index))
            for span, _, start, places in self._search(hashes, "right"):
                ends[order[span]] = start + places
            found.counts[:] *= ends - found.entries
        if len(
            hits := np.flatnonzero(found.counts)
        ):  # A key may only share its hash with one of the table's.
            found.counts[hits] *= keys.take(hits).matches(
                Keys.of(self.table.take(found.rows[hits], self._names))
            )
        return found

    def _search(
        self, hashes: NDArray[np.uint64], side: Literal["left", "right"]
    ) -> Iterator[tuple[slice, pa.RecordBatch, int, Integers]]:
        """Do a `searchsorted` of ascending hashes in the index, leaving out any that fall past its end.

        Yields each span of hashes that fall in one block, that block, its first entry and their places in it.
        """
        edges = np.append(0, hashes.searchsorted(self._last_hashes, "right" if side == "left" else "left"))
        numbers = np.flatnonzero(np.diff(edges)).tolist()
        for block, number in zip(self._index.blocks(numbers), numbers, strict=True):
            span = slice(edges[number], edges[number + 1])
            places = unwrap(block[_HASH], np.uint64).searchsorted(hashes[span], side)
            yield span, block, self._index.edges.item(number), places

    def rows_at(self, entries: Integers) -> Integers:
        """Return the rows that these entries of the index point to."""
        return unwrap(self._index.take(entries, [_ROW])[0], np.int64)

    def some_key(self) -> str:
        """Return the first key, as text for a message."""
        firsts = [unwrap(block[_ROW], np.int64).min() for block in self._index.blocks()]
        return shown(self.table.take(np.array([min(firsts)]), self._names), 0) if firsts else "no key at all"


def store_index(store: Store, names: Sequence[str], *, is_unique: bool) -> int:
    """Index the stored rows by these columns, and return the seed of the hashes.

    Raises `RepeatedKey` if the keys are to be unique and are not.
    """
    table = MappedTable(store, ROWS)
    for seed in itertools.count():
        with contextlib.suppress(_Collision), tempfile.TemporaryDirectory(prefix="shardmill-") as folder:
            entries = _sorted_entries(table, names, seed, folder)
            store_table(store, "index", _ENTRY, _checked(entries, table, names, is_unique))
            break
    return seed


def _sorted_entries(
    table: MappedTable, names: Sequence[str], seed: int, folder: str
) -> Iterator[pa.RecordBatch]:
    """Yield the entries of the index in order. They are sorted as a frame's rows are, through a spill."""
    store = open_store(folder)
    with store.create_scratch("entries") as target:
        writer = SpillWriter(target, "entries", _BY_HASH, _SPILL_BLOCK_BYTES)
        for block, start in zip(table.blocks(), table.edges, strict=False):
            keys = Keys.of([block[name] for name in names])
            if len(rows := np.flatnonzero(~keys.absent)):
                writer.add(by_numbers([wrap(keys.hashes(seed)[rows]), wrap(start + rows)]))
        footer = writer.finish()
    entries = SortedRows(folder, make_index(store, _BY_HASH, [footer], [0], []))
    return entries.read(0, len(entries))


def _checked(
    batches: Iterable[pa.RecordBatch], table: MappedTable, names: Sequence[str], is_unique: bool
) -> Iterator[pa.RecordBatch]:
    """Pass on the sorted entries, and compare the keys of neighbours that have one hash."""
    hashes, rows = np.empty(0, np.uint64), np.empty(0, np.int64)
    for batch in batches:
        hashes = np.append(hashes[-1:], unwrap(batch[_HASH], np.uint64))
        rows = np.append(rows[-1:], unwrap(batch[_ROW], np.int64))
        if len(pairs := np.flatnonzero(hashes[1:] == hashes[:-1])):
            first, second = table.take(rows[pairs], names), table.take(rows[pairs + 1], names)
            if not Keys.of(first).matches(Keys.of(second)).all():
                raise _Collision
            if is_unique:
                raise RepeatedKey(shown(first, int(rows[pairs].argmin())))
        yield batch
