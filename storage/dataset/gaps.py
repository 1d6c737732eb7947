"""Record where a filter dropped rows, so that no window is made across such a place.

A gap is the number of the row that follows it. One at a part's length lies after its last row. They are
stored as a bitmap among the part's constants, under a source that no input can have.
"""

from collections.abc import Sequence

import numpy as np

from shardmill.storage.columns.arrays import Integers
from shardmill.storage.columns.encode import binaries
from shardmill.storage.dataset.constants import ConstantWriter, read_constants
from shardmill.storage.dataset.manifest import Part
from shardmill.storage.stores import Store

NO_GAPS: Integers = np.empty(0, np.int64)
_NO_SOURCE = ""


def write_gaps(constants: ConstantWriter, gaps: Sequence[Integers], rows: int) -> None:
    marks = np.zeros(rows + 1, bool)
    for some in gaps:
        marks[some] = True
    constants.add(_NO_SOURCE, "gaps", binaries([np.packbits(marks, bitorder="little").tobytes()]))


def read_gaps(store: Store, part: Part) -> Integers:
    """Return a part's gaps in ascending order."""
    if not (part.has_gaps and part.constants):
        return NO_GAPS
    ((_, _, bitmap),) = read_constants(store, part.constants, {_NO_SOURCE})
    return np.flatnonzero(np.unpackbits(np.frombuffer(bitmap[0].as_py(), np.uint8), bitorder="little"))


def gaps_within(gaps: Integers, start: int, stop: int) -> Integers:
    """Return the gaps among and beside the rows from `start` to `stop`, counted from `start`."""
    return gaps[gaps.searchsorted(start) : gaps.searchsorted(stop, "right")] - start if len(gaps) else gaps


def gaps_after_keeping(gaps: Integers, rows: int, kept: Integers) -> Integers:
    """Return the gaps among the `kept` of so many rows: the old ones, and those of the dropped rows."""
    skips = np.flatnonzero(np.diff(kept, prepend=-1, append=rows) != 1)
    return np.union1d(skips, kept.searchsorted(gaps)) if len(gaps) else skips
