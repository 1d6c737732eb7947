"""Which items one worker reads in an epoch, and when their bytes are fetched."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from shardmill.batching import orders
from shardmill.batching.epoch import Epoch
from shardmill.batching.streams import THREADS, map_ahead
from shardmill.dataset.cache import Cache
from shardmill.dataset.fetching import RowFetcher
from shardmill.dataset.lookups import Buffer, Fetched, Lookup, divided
from shardmill.dataset.sidecars import fetcher_for
from shardmill.dataset.table import Rows, as_array, pick
from shardmill.storage.columns.batches import join
from shardmill.storage.dataset.parts import ROW_GROUP_BYTES

_SHARED_BUFFERS = 3  # Workers are at most a buffer or two apart.

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Items come in *runs*, which are fetched together and then cut into batches."""

    reader: RowFetcher
    items: Rows
    lookups: list[Lookup]
    fresh_rows: float
    epoch: Epoch
    per_row: int = 1  # An item's row is its number divided by this.

    def mapped(self) -> tuple[RowFetcher, Iterator[Rows]]:
        """For memory-mapped data: the items of each batch, and the fetcher to read them with."""
        epoch, items = self.epoch, self.items
        if not epoch.shuffle:
            reader = (
                fetcher_for(self.reader.table, is_one_pass=True) if isinstance(items, range) else self.reader
            )
            return reader, (pick(items, share) for share in epoch.shares(len(items)))
        if epoch.shuffle == "blocks":
            runs = map_ahead(
                self._read_ahead, itertools.chain.from_iterable(self._by_blocks()), min(1, epoch.prefetch)
            )
        else:
            runs = (pick(items, places) for places in orders.permuted(epoch, len(items)))
        return self.reader, map(_joined, _regrouped(((run, _same) for run in runs), epoch.size))

    def buffered(self, shared_folder: str | None, at_once: int) -> Iterator[Fetched]:
        """Yield each batch's items and rows, from buffers of blocks. `at_once` batches share a copy."""
        epoch = self.epoch
        most_shared = _SHARED_BUFFERS * max(epoch.buffer_size, ROW_GROUP_BYTES * THREADS)
        shared = Cache(shared_folder, most_shared) if shared_folder else None
        reader = fetcher_for(self.reader.table, is_one_pass=True, shared=shared)

        def load(run: Rows) -> tuple[Rows, Callable[[Rows], Fetched]]:
            held = [(each, Buffer(reader, each.covered(run), each.columns)) for each in self.lookups]
            return run, lambda items: (items, [each.arrow(buffer, items) for each, buffer in held])

        runs = map(_joined, filter(None, map(list, self._by_blocks()))) if epoch.shuffle else self._in_order()
        for pieces in _regrouped(map_ahead(load, runs, min(1, epoch.prefetch)), at_once * epoch.size):
            items = _joined([items for items, _ in pieces])
            batches = [join(list(each)) for each in zip(*(batches for _, batches in pieces), strict=True)]
            yield from divided((items, batches), epoch.size)

    def _read_ahead(self, run: Rows) -> Rows:
        for lookup in self.lookups if self.reader.is_cold() else ():
            self.reader.read_ahead(lookup.covered(run), lookup.columns, whole_blocks=True)
        return run

    def _buffered_items(self, nbytes: int) -> int:
        """All columns count, so that the order does not depend on which are read."""
        return max(1, int(self.reader.rows_in(nbytes, tuple(self.reader.table.kinds)) / self.fresh_rows))

    def _in_order(self) -> Iterator[Rows]:
        epoch, total = self.epoch, len(self.items)
        span, end = self._buffered_items(min(epoch.buffer_size, ROW_GROUP_BYTES * THREADS)), epoch.end(total)
        for first in range(epoch.position_of(epoch.start), end, span):
            within = range(first, min(end, first + span))
            own = within if epoch.world_size == epoch.workers == 1 else epoch.positions(total, within)
            if len(own):
                yield pick(self.items, own)

    def _by_blocks(self) -> Iterator[Iterator[Rows]]:
        """The runs of each buffer in turn."""
        epoch, items, edges = self.epoch, self.items, self.reader.table.blocks.edges * self.per_row
        if isinstance(items, range):
            edges = (edges - items.start).clip(0, len(items))
        else:
            order = items.argsort(kind="stable")
            items = items[order]
            edges = items.searchsorted(edges)
            if epoch.weights is not None:
                epoch = dataclasses.replace(epoch, weights=epoch.weights[order])
        for runs in orders.by_blocks(epoch, edges, self._buffered_items(epoch.buffer_size)):
            yield (pick(items, places) for places in runs)


def _regrouped(runs: Iterable[tuple[Rows, Callable[[Rows], T]]], size: int) -> Iterator[list[T]]:
    """Cut runs into batches of `size` items. Each run's own function reads its piece of a batch."""
    pieces: list[T] = []
    lacking = size
    for run, read in runs:
        while len(run):
            piece, run = run[:lacking], run[lacking:]
            pieces.append(read(piece))
            if not (lacking := lacking - len(piece)):
                yield pieces
                pieces, lacking = [], size
        del read  # Its buffer can go before the next but one is fetched.
    if pieces:
        yield pieces


def _same(items: Rows) -> Rows:
    return items


def _joined(pieces: list[Rows]) -> Rows:
    return pieces[0] if len(pieces) == 1 else np.concatenate(list(map(as_array, pieces)))
