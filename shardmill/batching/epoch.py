"""How one pass over the rows is cut into steps, and shared among ranks and workers.

An epoch puts its rows in one order, in which each has a *position*. A *step* is the next
`size * world_size` positions, and every rank takes one batch from it. A rank's workers take the steps in
turn. All of this follows from the options, so processes agree without talking.
"""

import dataclasses
import os
from collections.abc import Iterator
from typing import Literal, Self, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from shardmill.storage.columns.arrays import Integers
from shardmill.storage.errors import UsageError

SHUFFLE_BYTES = 128 << 20

Shuffle: TypeAlias = bool | Literal["blocks"]
Seed: TypeAlias = tuple[int, ...]  # For `np.random.default_rng`.
Purpose: TypeAlias = Literal["order", "block", "weights", "batch"]
_PURPOSES = get_args(Purpose)


def check_at_least(least: int, **numbers: int) -> None:
    for name, number in numbers.items():
        if not hasattr(number, "__index__"):
            raise TypeError(f"{name} must be a whole number, not {number!r:.60}")
        if number < least:
            raise UsageError(f"{name} must be at least {least}, not {number}")


@dataclasses.dataclass(frozen=True, eq=False)
class Epoch:
    """One process's part in one pass. `Batched.batches` describes the fields that users give."""

    size: int
    _: dataclasses.KW_ONLY
    shuffle: Shuffle = False
    seed: int | None = None
    epoch: int = 0
    weights: NDArray[np.float64] | None = None
    drop_last: bool = False
    even: bool = True
    rank: int = 0
    world_size: int = 1
    start: int = 0
    prefetch: int = 2
    buffer_size: int = SHUFFLE_BYTES

    resumed_at: int = 0  # The position from which steps, and so `start`, are counted.
    worker: int = 0
    workers: int = 1
    multiple: int = 1  # The rows handed out are a multiple of this, for a trainer that divides them itself.

    def __post_init__(self) -> None:
        # A saved state must hold plain values.
        vars(self).update({name: it.item() for name, it in vars(self).items() if isinstance(it, np.generic)})
        check_at_least(1, size=self.size, world_size=self.world_size, buffer_size=self.buffer_size)
        check_at_least(0, rank=self.rank, start=self.start, epoch=self.epoch, prefetch=self.prefetch)
        check_at_least(0, seed=self.seed or 0)
        if self.shuffle not in (False, True, "blocks"):
            raise UsageError(f"shuffle must be True, False or 'blocks', not {self.shuffle!r}")
        if self.rank >= self.world_size:
            raise UsageError(f"rank must be below world_size ({self.world_size}), not {self.rank}")
        if self.shuffle and self.seed is None and (self.world_size > 1 or self.start):
            raise UsageError("ranks and resumed epochs must agree on the shuffled order: give a seed")
        if self.weights is not None and not self.shuffle:
            raise UsageError("weights draw rows at random: give shuffle=True or shuffle='blocks' with them")

    def seeded(self) -> Self:
        """Return a copy with a new random seed, or itself if it has one."""
        return (
            self
            if self.seed is not None
            else dataclasses.replace(self, seed=int.from_bytes(os.urandom(8)) >> 1)
        )

    def seed_for(self, purpose: Purpose, number: int = 0) -> Seed:
        """Return a seed that differs for each epoch, purpose and number."""
        assert self.seed is not None
        return self.seed, self.epoch, _PURPOSES.index(purpose), number

    def batch_seed(self, step: int) -> Seed:
        """Return the seed of this rank's batch in a step. Neither resuming nor workers change it."""
        return self.seed_for("batch", self.position_of(step) // self.size + self.rank)

    @property
    def step_size(self) -> int:
        return self.size * self.world_size

    @property
    def granule(self) -> int:
        """The rows handed to all ranks together are a multiple of this."""
        return self.multiple * (self.step_size if self.drop_last else self.world_size if self.even else 1)

    def position_of(self, step: int) -> int:
        return self.resumed_at + step * self.step_size

    def end(self, total: int) -> int:
        """Return the position after the last of `total` rows that any rank gets."""
        return total - max(0, total - self.resumed_at) % self.granule

    def share(self, rows: int) -> slice:
        """Return this rank's part of a step of so many rows. If they do not divide, low ranks get more."""
        each, extra = divmod(rows, self.world_size)
        first = self.rank * each + min(self.rank, extra)
        return slice(first, first + each + (self.rank < extra))

    def steps(self, total: int) -> range:
        """Return the steps in which this worker gives a batch."""
        stop = -((self.resumed_at + self.rank - self.end(total)) // self.step_size)
        return range(self.start + self.worker, stop, self.workers)

    def shares(self, total: int) -> Iterator[range]:
        """Yield the positions in each of this worker's batches."""
        end, step_size = self.end(total), self.step_size
        for first in map(self.position_of, self.steps(total)):
            step = range(first, min(end, first + step_size))
            yield step[self.share(len(step))]

    def positions(self, total: int, within: range, by_lane: bool = False) -> Integers:
        """Return those of some positions that are in this worker's batches, in ascending order.

        A rank takes consecutive positions of each step or, `by_lane`, those whose lanes are adjacent.
        """
        steps, width, end = self.steps(total), self.step_size, self.end(total)
        before = len(range(steps.start, (within.start - self.resumed_at) // width, steps.step))
        until = len(range(steps.start, -((self.resumed_at - within.stop) // width), steps.step))
        steps = steps[before:until]
        firsts = self.resumed_at + np.arange(steps.start, steps.stop, steps.step) * width
        is_whole = firsts + width <= end
        shares = [self._shares_of(firsts[is_whole], min(width, end), by_lane)]
        if not is_whole.all():
            shares.append(self._shares_of(firsts[-1:], end - firsts.item(-1), by_lane))
        own = np.concatenate(shares)
        return own[slice(*own.searchsorted([within.start, within.stop]))]

    def _shares_of(self, firsts: Integers, width: int, by_lane: bool) -> Integers:
        share = self.share(width)
        if not by_lane or self.world_size == 1:
            return (firsts[:, None] + np.arange(width)[share]).ravel()
        reversed_bits = lanes(width)
        by_lanes = reversed_bits[(firsts[:, None] + np.arange(width)) % len(reversed_bits)].argsort()
        return (firsts[:, None] + np.sort(by_lanes[:, share])).ravel()


def lanes(count: int) -> Integers:
    """Return each number with its bits reversed, up to the first power of two that is at least `count`.

    That is a position's *lane*. Any run of consecutive positions is spread evenly over the lanes.
    """
    table = np.zeros(1, np.int64)
    while len(table) < count:
        table = np.concatenate([2 * table, 2 * table + 1])
    return table
