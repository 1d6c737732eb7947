"""What a window is: where windows lie among rows, and which rows each has.

A *run* is consecutive rows that no window may leave. A window's *anchor* is its row at offset 0.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.storage.columns.arrays import Integers, Mask, offsets_of, wrap
from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.decode import to_numpy
from shardmill.storage.columns.encode import shape_rows
from shardmill.storage.columns.types import NULL, SOURCE_COLUMN, Enum, Scalar, Type, is_number
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs.expansions import Offsets, Windows
from shardmill.tasks.jobs.query import Query, Steps, steps_in, walk
from shardmill.tasks.jobs.steps import Sample, Sort, Where
from shardmill.tasks.query.expansion.arguments import time_step
from shardmill.tasks.query.keys import repeats

_STEP_TOLERANCE = 0.01  # Of a step, for floats: they seldom hold a frame's time exactly.


class Anchors(NamedTuple):
    rows: Integers
    before: Integers  # The rows of each one's run that come before it,
    after: Integers  # and after it.

    def part(self, start: int, stop: int) -> "Anchors":
        return Anchors(*(each[start:stop] for each in self))

    def spread(self, offsets: Offsets) -> Integers:
        """Return each window's rows in turn. Past an end of its run, a window repeats the row there."""
        moves = steps_of(offsets).clip(-self.before[:, None], self.after[:, None])
        return (self.rows[:, None] + moves).ravel()

    def is_pad(self, offsets: Offsets) -> Mask:
        steps = steps_of(offsets)
        return (steps < -self.before[:, None]) | (steps > self.after[:, None])


def steps_of(offsets: Offsets) -> Integers:
    return np.arange(offsets) if isinstance(offsets, int) else np.array(offsets, np.int64)


def length_of(offsets: Offsets | None) -> int:
    return 1 if offsets is None else offsets if isinstance(offsets, int) else len(offsets)


def offsets_for(rule: Windows, name: str) -> Offsets | None:
    """Return a column's offsets, or None if it gives only the anchor's value, with no new axis."""
    if isinstance(rule.offsets, dict):
        return rule.offsets.get(name)
    return None if name == SOURCE_COLUMN else rule.offsets


def by_offsets(rule: Windows, names: Iterable[str]) -> dict[Offsets | None, tuple[str, ...]]:
    """Group the columns that need the same rows."""
    groups: dict[Offsets | None, list[str]] = {}
    for name in names:
        groups.setdefault(offsets_for(rule, name), []).append(name)
    return {offsets: tuple(group) for offsets, group in groups.items()}


def masks_of(rule: Windows, names: Iterable[str]) -> dict[str, Offsets]:
    """Name the columns that padding adds to these, each with its offsets."""
    found = {f"{name}.is_pad": offsets_for(rule, name) for name in names} if rule.pad else {}
    return {name: offsets for name, offsets in found.items() if offsets is not None}


def reach_of(rule: Windows) -> tuple[int, int]:
    """Return how many rows a window needs before its anchor, and after it."""
    every = rule.offsets.values() if isinstance(rule.offsets, dict) else [rule.offsets]
    ends = [end for each in every for end in ([each - 1] if isinstance(each, int) else each)]
    return -min(0, *ends), max(0, *ends)


def keys_of(rule: Windows) -> tuple[str, ...]:
    """Name the columns whose values can end a run."""
    return tuple(dict.fromkeys([*rule.by, *filter(None, [rule.on])]))


def named_in(rule: Windows) -> tuple[str, ...]:
    return (*(rule.offsets if isinstance(rule.offsets, dict) else ()), *keys_of(rule))


def check_windows(rule: Windows, kinds: Mapping[str, Type]) -> None:
    """Check a rule against columns, among which are all that it names."""
    if taken := masks_of(rule, kinds).keys() & kinds.keys():
        raise UsageError(f"padding would hide the column {min(taken)!r}: rename it, or leave it out")
    for name in rule.by:
        kind = kinds[name]
        if not isinstance(kind, Scalar | Enum) or (isinstance(kind, Scalar) and kind.arrow.num_fields):
            raise UsageError(f"{name!r} holds {kind}: `by` takes a column with one plain value in each row")
    if rule.on and (kind := kinds[rule.on]) != NULL:
        arrow = kind.arrow if isinstance(kind, Scalar) else pa.null()
        is_instant = pa.types.is_timestamp(arrow) or pa.types.is_date32(arrow)
        if isinstance(rule.step, str):
            is_usable = is_instant or (pa.types.is_duration(arrow) and not rule.step.endswith(("M", "Y")))
        else:
            is_usable = is_number(arrow)
        if not is_usable:
            raise UsageError(
                f"{rule.on!r} holds {kind}, which cannot advance by {rule.step!r}: "
                "times take a step such as '6h', and numbers take a number"
            )


def check_gaps_are_known(rule: Windows, query: Query) -> None:
    """Refuse windows that could bridge dropped rows unseen: a sort keeps no record of an earlier filter."""
    for inner in (each for each in walk(query) if isinstance(each, Steps) and not rule.on):
        for place, step in enumerate(inner.steps):
            earlier = (
                itertools.chain(steps_in(inner.query), inner.steps[:place]) if isinstance(step, Sort) else ()
            )
            if any(isinstance(each, Where | Sample) for each in earlier):
                raise UsageError(
                    "these rows were filtered and then sorted, so a window could bridge dropped rows: "
                    "filter after the sort, or give the windows `on` and `step`"
                )


def key_breaks(rule: Windows, keys: pa.RecordBatch) -> Mask:
    """Tell for each row but the first whether its keys part it from the row before."""
    breaks = ~repeats([keys[name] for name in rule.by]) if rule.by else np.zeros(len(keys) - 1, bool)
    if rule.on and rule.step:
        breaks |= ~_advances(to_numpy(keys[rule.on]), rule.step)
    return breaks


def _advances(times: Any, step: float | str) -> Mask:
    """Tell for each time but the first whether it is one step after the last. A null is not."""
    if times.dtype == object:  # All are null.
        return np.zeros(len(times) - 1, bool)
    if isinstance(step, str):
        delta = time_step(step)
        unit = np.datetime_data(delta.dtype)[0]  # Months and years are counted by the calendar.
        return np.diff(times.astype(f"M8[{unit}]") if unit in ("M", "Y") else times) == delta
    if times.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            return np.ma.filled(abs(np.diff(times.astype(float)) - step) <= _STEP_TOLERANCE * step, False)
    return np.ma.filled(np.diff(times.astype(np.int64)) == step, False)


def anchor_rows(rule: Windows, edges: Integers, within: range) -> Integers:
    """Return the anchors among some rows. Run `r` has the rows from `edges[r]` up to `edges[r + 1]`."""
    before, after = (0, 0) if rule.pad else reach_of(rule)
    firsts, lasts = edges[:-1] + before, np.minimum(edges[1:] - after, within.stop) - 1
    firsts = np.where(firsts < within.start, within.start + (firsts - within.start) % rule.stride, firsts)
    counts = ((lasts - firsts) // rule.stride + 1).clip(min=0)
    offsets = offsets_of(counts)
    return np.repeat(firsts - offsets[:-1] * rule.stride, counts) + np.arange(offsets[-1]) * rule.stride


def anchors_in(rows: Integers, starts: Integers, stops: Integers) -> Anchors:
    """Place some anchors in their runs, which ascend and do not overlap."""
    runs = starts.searchsorted(rows, "right") - 1
    return Anchors(rows, rows - starts[runs], stops[runs] - 1 - rows)


def assemble(
    rule: Windows, anchors: Anchors, names: Iterable[str], take: Callable[[str, Integers], pa.Array]
) -> pa.RecordBatch:
    """Make a row for each window. `take` gives rows of a column."""
    names, count = list(names), len(anchors.rows)
    columns: dict[str, pa.Array] = {}
    for offsets, group in by_offsets(rule, names).items():
        rows = anchors.rows if offsets is None else anchors.spread(offsets)
        shape = () if offsets is None else (length_of(offsets),)
        columns |= {name: shape_rows(take(name, rows), count, shape) for name in group}
    masks = {
        name: shape_rows(wrap(anchors.is_pad(offsets)), count, (length_of(offsets),))
        for name, offsets in masks_of(rule, names).items()
    }
    return batch_of({name: columns[name] for name in names} | masks, count)


def no_window_fits(rule: Windows, longest: int | None = None) -> UsageError:
    found = "no run has so many" if longest is None else f"the longest run has {longest:,}"
    remedy = f"check that {rule.on!r} advances by {rule.step!r} from row to row, " * bool(rule.on)
    return UsageError(
        f"a window needs {sum(reach_of(rule)) + 1:,} consecutive rows, and {found}: {remedy}"
        f"shorten it, or give pad='edge'{'' if rule.crosses_sources else ', or by=None to cross sources'}"
    )
