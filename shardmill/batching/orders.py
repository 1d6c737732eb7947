"""The shuffled orders of an epoch. They are computed a piece at a time, and never stored.

Each function yields runs of row numbers which, end to end, are one worker's batches.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from shardmill.batching.epoch import Epoch, Seed, lanes
from shardmill.storage.columns.arrays import Integers, offsets_of

_RUN_ROWS = 1 << 14  # Enough to hide the cost of NumPy's calls.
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
    """A permutation of all rows, for data in which any row costs as little to read as the next."""
    order, draws = Permutation(total, epoch.seed_for("order")), _Draws(epoch)
    span = -(-_RUN_ROWS // epoch.size) * epoch.step_size * epoch.workers
    for first in range(epoch.position_of(epoch.start), total, span):
        yield draws.rows(order[epoch.positions(total, range(first, first + span))])


def by_blocks(epoch: Epoch, edges: Integers, buffer_rows: int) -> Iterator[Integers]:
    """The blocks between `edges` in random order, mixed a buffer of about `buffer_rows` rows at a time.

    A buffer's rows, block after block, fill its positions in the order of their lanes. So every step
    draws evenly on all of the buffer's blocks, and yet each rank, which takes adjacent lanes, needs
    only its own share of them.
    """
    total, draws = edges.item(-1), _Draws(epoch)
    edges = _at_most(np.diff(edges).max(), np.unique(draws.firsts(edges)))
    blocks = np.random.default_rng(epoch.seed_for("order")).permutation(len(edges) - 1)
    firsts, sizes = edges[blocks], np.diff(edges)[blocks]
    positions = offsets_of(sizes)
    # Buffers are of one size, as a small last one would mix poorly.
    goals = np.linspace(0, total, min(len(blocks), -(-total // buffer_rows)) + 1)
    for start, stop in itertools.pairwise(np.unique(positions.searchsorted(goals)).tolist()):
        buffer = range(positions[start], positions[stop])
        if len(own := epoch.positions(total, buffer, by_lane=True)):
            random = np.random.default_rng(epoch.seed_for("buffer", start))
            mixed = [firsts[block] + random.permutation(sizes[block]) for block in range(start, stop)]
            yield draws.rows(_laid_in_lanes(np.concatenate(mixed), buffer)[own - buffer.start])


def _at_most(size: int, edges: Integers) -> Integers:
    """Divide the intervals that are longer than `size`, as weights make those of often drawn blocks."""
    long = np.flatnonzero(np.diff(edges) > size)
    return np.unique(np.concatenate([edges, *(np.arange(edges[at], edges[at + 1], size) for at in long)]))


def _laid_in_lanes(values: Integers, positions: range) -> Integers:
    """The value at each position, if the lowest lane takes the first value and the highest the last."""
    table = lanes(len(positions))
    places = (table - positions.start) & (len(table) - 1)
    laid = np.empty_like(values)
    laid[places[places < len(positions)]] = values
    return laid
