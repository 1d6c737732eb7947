"""The order of one pass over a dataset, and each rank's and worker's share of it.

Everything follows from the options and the stored blocks, so processes agree without talking.
"""

import dataclasses
import operator
from collections.abc import Iterator

import numpy as np

from shardmill.dataset.streams import SHUFFLE_BYTES
from shardmill.dataset.table import Rows, as_array, cut
from shardmill.storage.columns.arrays import Integers, offsets_of
from shardmill.storage.errors import UsageError


def check_at_least(least: int, **numbers: int) -> None:
    for name, number in numbers.items():
        if operator.index(number) < least:
            raise UsageError(f"{name} must be at least {least}, not {number}")


def pick(rows: Rows, places: Rows) -> Rows:
    """The rows at some places among others."""
    if isinstance(places, range):
        return rows[places.start : places.stop]
    return places + rows.start if isinstance(rows, range) else rows[places]


@dataclasses.dataclass(frozen=True)
class Epoch:
    size: int
    _: dataclasses.KW_ONLY
    shuffle: bool = False
    seed: int | None = None
    epoch: int = 0
    drop_last: bool = False
    rank: int = 0
    world_size: int = 1
    start: int = 0
    prefetch: int = 2
    buffer_size: int = SHUFFLE_BYTES

    def __post_init__(self) -> None:
        check_at_least(1, size=self.size, world_size=self.world_size, buffer_size=self.buffer_size)
        check_at_least(0, rank=self.rank, start=self.start, epoch=self.epoch, prefetch=self.prefetch)
        check_at_least(0, seed=self.seed or 0)
        if self.rank >= self.world_size:
            raise UsageError(f"rank must be below world_size ({self.world_size}), not {self.rank}")
        if self.shuffle and self.seed is None and (self.world_size > 1 or self.start):
            raise UsageError("ranks and resumed epochs must agree on the shuffled order: give a seed")

    def _random(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng(None if self.seed is None else [self.seed, self.epoch, *purpose])

    def count(self, total: int) -> int:
        """The batches that each rank gets from `total` rows, counting those before `start`."""
        share = total // self.world_size
        return share // self.size if self.drop_last else -(-share // self.size)

    def _places(self, total: int, batches: range) -> range:
        """Where consecutive batches of this rank lie in the epoch's order."""
        share = total // self.world_size
        first, last = (
            self.rank * share + min(share, edge * self.size) for edge in (batches.start, batches.stop)
        )
        return range(first, last)

    def batches(self, rows: Rows, worker: int, workers: int) -> Iterator[Rows]:
        """The rows of each of a worker's batches, where any row costs as little to read as the next."""
        order = rows
        if self.shuffle:
            order = np.array(rows) if isinstance(rows, np.ndarray) else as_array(rows)
            self._random().shuffle(order)
        for number in range(self.start + worker, self.count(len(rows)), workers):
            yield pick(order, self._places(len(rows), range(number, number + 1)))

    def buffers(self, rows: Rows, edges: Integers, most: int, worker: int, workers: int) -> Iterator[Rows]:
        """A worker's rows, about `most` at a time, from few of the blocks between `edges`.

        Workers take turns to give a batch. In a shuffle, each has a lane of its own, and so other blocks.
        """
        count = self.count(len(rows))
        if workers > 1 and not self.shuffle:  # The loader's order must be the stored one.
            turns, step = range(self.start + worker, count, workers), max(1, most // (self.size * workers))
            for at in range(0, len(turns), step):
                own = (self._places(len(rows), range(turn, turn + 1)) for turn in turns[at : at + step])
                yield pick(rows, np.concatenate(list(map(as_array, own))))
            return
        lanes = offsets_of(np.array([len(range(lane, count, workers)) for lane in range(workers)])).tolist()
        done, lane = divmod(self.start + worker, workers)
        places = self._places(len(rows), range(lanes[lane] + done, lanes[lane + 1]))
        if not self.shuffle:
            yield from (pick(rows, places[start : start + most]) for start in range(0, len(places), most))
            return
        first = 0
        for number, blocks in enumerate(self._mixed_blocks(rows, edges, most)):
            last = first + sum(map(len, blocks))
            if max(first, places.start) < min(last, places.stop):
                order = self._random(number + 1).permutation(np.concatenate(list(map(as_array, blocks))))
                yield order[max(0, places.start - first) : places.stop - first]
            first = last

    def _mixed_blocks(self, rows: Rows, edges: Integers, most: int) -> Iterator[list[Rows]]:
        blocks = cut(rows, edges)
        held: list[Rows] = []
        count = 0
        for block in self._random().permutation(len(blocks)):
            held.append(blocks[block])
            if (count := count + len(held[-1])) >= most:
                yield held
                held, count = [], 0
        yield held
