"""Which samples one worker reads in an epoch, and when their bytes are fetched."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from shardmill.batching import orders
from shardmill.batching.epoch import Epoch
from shardmill.batching.streams import THREADS, map_ahead
from shardmill.dataset.cache import Cache
from shardmill.dataset.fetching import RowFetcher
from shardmill.dataset.lookups import Buffer, Fetched, Lookup, divided
from shardmill.dataset.sidecars import fetcher_for
from shardmill.dataset.table import Rows, joined, pick
from shardmill.storage.columns.batches import join
from shardmill.storage.dataset.parts import ROW_GROUP_BYTES

_SHARED_BUFFERS = 3  # Workers are at most a buffer or two apart.

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Samples come in *portions*, which are fetched together and then cut into batches."""

    fetcher: RowFetcher
    samples: Rows
    lookups: list[Lookup]
    fresh_rows: float
    epoch: Epoch
    per_row: int = 1  # A sample's row is its number divided by this.

    def mapped(self) -> tuple[RowFetcher, Iterator[Rows]]:
        """Return the fetcher for memory-mapped data, and the samples of each batch."""
        epoch, samples = self.epoch, self.samples
        if not epoch.shuffle:
            fetcher = (
                fetcher_for(self.fetcher.table, is_one_pass=True)
                if isinstance(samples, range)
                else self.fetcher
            )
            return fetcher, (pick(samples, share) for share in epoch.shares(len(samples)))
        if epoch.shuffle == "blocks":
            portions = map_ahead(
                self._read_ahead, itertools.chain.from_iterable(self._by_blocks()), min(1, epoch.prefetch)
            )
        else:
            portions = (pick(samples, places) for places in orders.permuted(epoch, len(samples)))
        return self.fetcher, map(
            joined, _regrouped(((portion, lambda samples: samples) for portion in portions), epoch.size)
        )

    def buffered(self, shared_folder: str | None, at_once: int) -> Iterator[Fetched]:
        """Yield each batch's samples and rows, from buffers of blocks. `at_once` batches share a copy."""
        epoch = self.epoch
        most_shared = _SHARED_BUFFERS * max(epoch.buffer_size, ROW_GROUP_BYTES * THREADS)
        shared = Cache(shared_folder, most_shared) if shared_folder else None
        fetcher = fetcher_for(self.fetcher.table, is_one_pass=True, shared=shared)

        def load(portion: Rows) -> tuple[Rows, Callable[[Rows], Fetched]]:
            held = [(each, Buffer(fetcher, each.covered(portion), each.columns)) for each in self.lookups]
            return portion, lambda samples: (samples, [each.arrow(buffer, samples) for each, buffer in held])

        portions = (
            map(joined, filter(None, map(list, self._by_blocks()))) if epoch.shuffle else self._in_order()
        )
        for pieces in _regrouped(map_ahead(load, portions, min(1, epoch.prefetch)), at_once * epoch.size):
            samples = joined([samples for samples, _ in pieces])
            batches = [join(list(each)) for each in zip(*(batches for _, batches in pieces), strict=True)]
            yield from divided((samples, batches), epoch.size)

    def _read_ahead(self, portion: Rows) -> Rows:
        for lookup in self.lookups if self.fetcher.is_cold() else ():
            self.fetcher.read_ahead(lookup.covered(portion), lookup.columns, whole_blocks=True)
        return portion

    def _buffered_samples(self, nbytes: int) -> int:
        """Count the samples that fill a buffer, by all columns, so that choosing some changes no order."""
        return max(1, int(self.fetcher.rows_in(nbytes, tuple(self.fetcher.table.kinds)) / self.fresh_rows))

    def _in_order(self) -> Iterator[Rows]:
        epoch, total = self.epoch, len(self.samples)
        span, end = (
            self._buffered_samples(min(epoch.buffer_size, ROW_GROUP_BYTES * THREADS)),
            epoch.end(total),
        )
        for first in range(epoch.position_of(epoch.start), end, span):
            within = range(first, min(end, first + span))
            own = within if epoch.world_size == epoch.workers == 1 else epoch.positions(total, within)
            if len(own):
                yield pick(self.samples, own)

    def _by_blocks(self) -> Iterator[Iterator[Rows]]:
        """Yield the portions of each buffer in turn."""
        epoch, samples, edges = self.epoch, self.samples, self.fetcher.table.blocks.edges * self.per_row
        if isinstance(samples, range):
            edges = (edges - samples.start).clip(0, len(samples))
        else:
            order = samples.argsort(kind="stable")
            samples = samples[order]
            edges = samples.searchsorted(edges)
            if epoch.weights is not None:
                epoch = dataclasses.replace(epoch, weights=epoch.weights[order])
        for portions in orders.by_blocks(epoch, edges, self._buffered_samples(epoch.buffer_size)):
            yield (pick(samples, places) for places in portions)


def _regrouped(portions: Iterable[tuple[Rows, Callable[[Rows], T]]], size: int) -> Iterator[list[T]]:
    """Cut portions into batches of `size` samples. Each portion's own function reads its piece of a batch."""
    pieces: list[T] = []
    lacking = size
    for portion, read in portions:
        while len(portion):
            piece, portion = portion[:lacking], portion[lacking:]
            pieces.append(read(piece))
            if not (lacking := lacking - len(piece)):
                yield pieces
                pieces, lacking = [], size
        del read  # Its buffer can go before the next but one is fetched.
    if pieces:
        yield pieces
