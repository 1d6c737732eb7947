"""Give each episode in a flat table of steps its own `_source`, so that windows and splits respect it."""

import itertools
from typing import TypeAlias

import numpy as np

from shardmill.storage.columns.arrays import Integers
from shardmill.tasks.layout.blocks import UnpackedItem, source_name
from shardmill.tasks.layout.variables import Decoder, Variable, join_path

NAME = "episodes"

Runs: TypeAlias = list[tuple[str, int]]  # The source and the length of each run of consecutive rows.


class Boundaries(Decoder, frozen=True):
    """Changes no value. It carries what the probe read to the cutting, which does not open the file."""

    ends: bytes  # The row after each episode's last, as little-endian 64-bit integers.


def as_boundaries(index: Variable, ends: Integers) -> Variable:
    """Mark the dataset that divides its item into episodes, which end at these rows."""
    marked = index.marked(convention=NAME, note="each episode is a source", use="aside")
    return marked.but(decoder=Boundaries(ends.astype("<i8").tobytes()))


def ends_in(item: UnpackedItem, rows: int) -> Integers | None:
    """Return where an item's episodes end, if its rows are their steps."""
    decoders = (each.decoder for each in item.variables if isinstance(each.decoder, Boundaries))
    found = (np.frombuffer(decoder.ends, "<i8") for decoder in decoders)
    return next((ends for ends in found if ends[-1] == rows > 0), None)


def runs_between(file: str, item: str, ends: Integers, start: int, stop: int) -> tuple[Runs, int]:
    """Return the episodes of rows `start` to `stop`, and the index of the first row within its episode."""
    first, last = np.searchsorted(ends, [start, stop - 1], "right").tolist()
    edges = itertools.pairwise([start, *ends[first:last].tolist(), stop])
    runs = [
        (source_name(file, join_path(item, f"episode_{number}")), high - low)
        for number, (low, high) in enumerate(edges, first)
        if high > low
    ]
    return runs, start - (int(ends[first - 1]) if first else 0)
