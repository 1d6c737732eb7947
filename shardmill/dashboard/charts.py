"""The geometry of the pages' charts. Paths fill a box of 1000 by 100, which the page stretches."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from shardmill.dashboard.jobs import count_states
from shardmill.worker.queue.ledger.records import ProgressSample

_MOST_TILES = 600
_MOST_STEPS = 60
_SAMPLES_PER_STEP = 3  # Running units report every few seconds, so neighbouring samples differ wildly.


class Tile(NamedTuple):
    state: str
    first: int  # Counted from 1, like `last`.
    last: int


class Throughput(NamedTuple):
    path: str
    peak: float  # Bytes a second.
    start: float
    end: float


def shard_map(letters: str) -> list[Tile]:
    """Make a tile for each unit or, if they are many, for each run of them. No run hides a failure."""
    step, tiles = math.ceil(len(letters) / _MOST_TILES) or 1, []
    for start in range(0, len(letters), step):
        counts = count_states(letters[start : start + step])
        state = next(state for state in ("failed", "running", "waiting", "done") if counts[state])
        tiles.append(Tile(state, start + 1, start + counts.total()))
    return tiles


def throughput(samples: Sequence[ProgressSample]) -> Throughput | None:
    """Chart a job's rate over time, or return None until there is an interval to measure."""
    if len(samples) < 2:
        return None
    step = max(len(samples) // _MOST_STEPS, min(_SAMPLES_PER_STEP, len(samples) // 8), 1)
    kept = [*samples[: max(len(samples) - step, 1) : step], samples[-1]]
    rates = [max(b.nbytes - a.nbytes, 0) / (b.time - a.time) for a, b in itertools.pairwise(kept)]
    start, end, peak = kept[0].time, kept[-1].time, max(rates)
    middles = [((a.time + b.time) / 2 - start) / (end - start) for a, b in itertools.pairwise(kept)]
    return Throughput(_path([0, *middles, 1], [rates[0], *rates, rates[-1]], 0, peak or 1), peak, start, end)


def trace(values: Sequence[float | None], low: float, high: float) -> str:
    """Return the SVG path through evenly spaced values, with a gap at each None."""
    return _path([place / max(len(values) - 1, 1) for place in range(len(values))], values, low, high)


def _path(places: Sequence[float], values: Sequence[float | None], low: float, high: float) -> str:
    # Halves, because the span of two floats may not be one.
    span, commands, is_drawing = high / 2 - low / 2, [], False
    for place, value in zip(places, values, strict=True):
        if value is not None:
            height = (value / 2 - low / 2) / span if span else 0.5
            point = f"{place * 1000:.0f} {100 - height * 100:.1f}"
            commands.append(f"L{point}" if is_drawing else f"M{point}h0")  # A lone point shows as a dot.
        is_drawing = value is not None
    return "".join(commands)
