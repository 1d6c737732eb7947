"""The shuffled orders of an epoch. They are computed a piece at a time, and never stored.

Each order comes as portions of row numbers which, end to end, are one worker's batches.
"""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from shardmill.batching.epoch import Epoch, Seed, lanes
from shardmill.storage.columns.arrays import Integers, offsets_of

_PORTION_ROWS = 1 << 14  # Enough to hide the cost of NumPy's calls.
_BUFFER_PORTION_ROWS = 1 << 18  # The same, where each of many blocks needs calls of its own.
_MOST_LANES = 1 << 16
_TABULATED_ROWS = 1 << 16  # A cipher on fewer bits than this mixes poorly.
_ROUNDS = 6


class Permutation:
    """A random permutation of `range(count)` that maps any number without knowing the others.

    It is a Feistel cipher on the fewest bits that hold `count`. A result that is too large is enciphered
    again until it fits, which keeps the mapping one to one.
    """

    def __init__(self, count: int, seed: Seed) -> None:
        random, bits = np.random.default_rng(seed), (count - 1).bit_length()
        self._count, self._high_bits, self._low_bits = count, bits // 2, bits - bits // 2
        self._table = random.permutation(count) if count <= _TABULATED_ROWS else None
        self._keys = random.integers(1 << 32, size=_ROUNDS, dtype=np.uint32)

    def __getitem__(self, numbers: Integers) -> Integers:
        if self._table is not None:
            return self._table[numbers]
        mapped = self._encipher(numbers)
        outside = np.flatnonzero(mapped >= self._count)
        while len(outside):
            mapped[outside] = again = self._encipher(mapped[outside])
            outside = outside[again >= self._count]
        return mapped

    def _encipher(self, numbers: Integers) -> Integers:
        high = (numbers >> self._low_bits).astype(np.uint32)
        low = (numbers & ((1 << self._low_bits) - 1)).astype(np.uint32)
        for key, bits in zip(self._keys, itertools.cycle([self._high_bits, self._low_bits])):
            noise = (low ^ key) * np.uint32(0x85EBCA6B)  # MurmurHash3's mixing constants.
            noise ^= noise >> 15
            noise *= np.uint32(0xC2B2AE35)
            high, low = low, high ^ (noise >> (32 - bits))
        return high.astype(np.int64) << self._low_bits | low


class _Draws:
    """Which row each of an epoch's draws is. Draws are numbered in the rows' order.

    With weights, each row is drawn as often as its share of them says, rounded up or down at random
    (systematic sampling). Without, each is drawn once.
    """

    def __init__(self, epoch: Epoch) -> None:
        self._firsts = None
        if epoch.weights is not None:
            count, sums = len(epoch.weights), np.concatenate([[0], epoch.weights.cumsum()])
            offset = np.random.default_rng(epoch.seed_for("weights")).random()
            self._firsts = (sums / sums[-1] * count + offset).astype(np.int64).clip(max=count)

    def rows(self, draws: Integers) -> Integers:
        return draws if self._firsts is None else self._firsts.searchsorted(draws, "right") - 1

    def firsts(self, rows: Integers) -> Integers:
        return rows if self._firsts is None else self._firsts[rows]


def permuted(epoch: Epoch, total: int) -> Iterator[Integers]:
    """Yield a permutation of all rows, for data in which any row costs as little to read as the next."""
    order, draws = Permutation(total, epoch.seed_for("order")), _Draws(epoch)
    span = -(-_PORTION_ROWS // epoch.size) * epoch.step_size * epoch.workers
    for first in range(epoch.position_of(epoch.start), total, span):
        yield draws.rows(order[epoch.positions(total, range(first, first + span))])


def by_blocks(epoch: Epoch, edges: Integers, buffer_rows: int) -> Iterator[Iterator[Integers]]:
    """Visit the blocks between `edges` in random order, mixing about `buffer_rows` rows at a time.

    A buffer's rows, block after block, fill its positions in the order of their lanes. So every step
    draws evenly on all of the buffer's blocks, and yet each rank, which takes adjacent lanes, needs
    only its own share of them. This yields the portions of each buffer in turn.
    """
    total, draws = edges.item(-1), _Draws(epoch)
    edges = _at_most(np.diff(edges).max(), np.unique(draws.firsts(edges)))
    blocks = np.random.default_rng(epoch.seed_for("order")).permutation(len(edges) - 1)
    firsts, sizes = edges[blocks], np.diff(edges)[blocks]
    positions = offsets_of(sizes)
    # Buffers are of one size, as a small last one would mix poorly.
    goals = np.linspace(0, total, min(len(blocks), -(-total // buffer_rows)) + 1)
    for start, stop in itertools.pairwise(np.unique(positions.searchsorted(goals)).tolist()):
        if positions[stop] > epoch.position_of(epoch.start):
            yield map(draws.rows, _mixed(epoch, total, firsts[start:stop], positions[start : stop + 1]))


def _mixed(epoch: Epoch, total: int, firsts: Integers, edges: Integers) -> Iterator[Integers]:
    """Yield the order of a buffer whose blocks begin at the rows `firsts` and fill the positions `edges`."""
    start, stop = edges.item(0), edges.item(-1)
    lane_of = lanes(min(stop - start, _MOST_LANES))
    lane_count = len(lane_of)
    # Reversing bits twice changes nothing, so the table also gives each lane's first position.
    lane_starts = start + offsets_of((stop - start - (lane_of - start) % lane_count - 1) // lane_count + 1)

    @functools.cache
    def order_of(block: int) -> Permutation:
        return Permutation(
            edges.item(block + 1) - edges.item(block), epoch.seed_for("block", edges.item(block))
        )

    span = _BUFFER_PORTION_ROWS * epoch.world_size * epoch.workers
    for first in range(start, stop, span):
        if len(own := epoch.positions(total, range(first, min(stop, first + span)), by_lane=True)):
            slots = lane_starts[lane_of[own % lane_count]] + (own - start) // lane_count
            order = slots.argsort()
            pieces = np.split(order, slots[order].searchsorted(edges[1:-1]))
            for block, places in enumerate(pieces):
                if len(places):
                    own[places] = firsts[block] + order_of(block)[slots[places] - edges[block]]
            yield own


def _at_most(size: int, edges: Integers) -> Integers:
    """Divide the intervals that are longer than `size`, as weights make those of often drawn blocks."""
    long = np.flatnonzero(np.diff(edges) > size)
    return np.unique(np.concatenate([edges, *(np.arange(edges[at], edges[at + 1], size) for at in long)]))
