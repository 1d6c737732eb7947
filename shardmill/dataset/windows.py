"""Windows over a dataset's rows, for episodes, signals and time series."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.batching.epoch import Seed
from shardmill.batching.formats import BatchFormat, check_names
from shardmill.dataset.lookups import Lookup
from shardmill.dataset.mapping import Function
from shardmill.dataset.sidecars import fetcher_for
from shardmill.dataset.table import Rows, Table, as_array, expanded, pick
from shardmill.dataset.view import View
from shardmill.report.outcomes import count
from shardmill.storage.columns.arrays import Integers
from shardmill.storage.columns.decode import Values, map_values
from shardmill.storage.dataset.gaps import NO_GAPS, read_gaps
from shardmill.storage.errors import UsageError
from shardmill.tasks.jobs import expansions
from shardmill.tasks.jobs.query import stored_query
from shardmill.tasks.query.expansion import windows
from shardmill.tasks.query.expansion.windows import Anchors


class Windows(View):
    """Windows, indexed and batched like the rows of a dataset. Get them from `Dataset.windows`."""

    def __init__(self, view: View, rule: expansions.Windows) -> None:
        table, rows = view._fetcher.table, view._rows
        check_names(windows.keys_of(rule), table.kinds)
        check_names(rule.offsets if isinstance(rule.offsets, dict) else (), dict.fromkeys(view._columns))
        windows.check_windows(
            rule, {name: table.kinds[name] for name in (*view._columns, *windows.keys_of(rule))}
        )
        for origin in filter(None, (snapshot.catalog.origin for snapshot in table.snapshots)):
            windows.check_gaps_are_known(rule, stored_query(origin.options))
        edges = _run_edges(table, rows, rule)
        places = windows.anchor_rows(rule, edges, range(len(rows)))
        if len(rows) and not len(places):
            raise windows.no_window_fits(rule, int(np.diff(edges).max()))
        super().__init__(view._fetcher, pick(rows, places), view._columns, view._format)
        self._rule, self._fresh_rows = rule, min(sum(windows.reach_of(rule)) + 1, rule.stride)
        starts = as_array(pick(rows, edges[:-1]))
        order = starts.argsort()
        self._starts, self._stops = starts[order], (starts + np.diff(edges))[order]
        if rule.pad and (self._starts[1:] < self._stops[:-1]).any():
            raise UsageError("padded windows need each row at most once: repeat the windows, not their rows")
        self._check_format(self._format)

    def __repr__(self) -> str:
        span = count(sum(windows.reach_of(self._rule)) + 1, "row")
        return f"<{count(len(self), 'window')} of {span}: {', '.join(self._columns)}>"

    def _added(self) -> dict[str, str]:
        return {mask: mask.removesuffix(".is_pad") for mask in windows.masks_of(self._rule, self._columns)}

    def _check_format(self, format: BatchFormat) -> None:
        super()._check_format(format)
        if format.is_tabular and (self._rule.pad or isinstance(self._rule.offsets, dict)):
            raise UsageError(
                f"these windows are not rows of a table: in place of {format.name}, use numpy or torch, "
                "or take the batches of sm.read(windows)"
            )

    def _anchors(self, samples: Rows) -> Anchors:
        return _anchors(self._rule, self._starts, self._stops, samples)

    def _lookups(self) -> list[Lookup]:
        rule = self._rule
        groups = windows.by_offsets(rule, self._columns)
        if self._format.is_tabular and not isinstance(rule.offsets, dict):
            groups = {rule.offsets: self._columns}
        return [
            Lookup(columns, windows.length_of(offsets))
            if offsets is None or (isinstance(offsets, int) and not rule.pad)
            else _OffsetLookup(columns, windows.length_of(offsets), offsets, self)
            for offsets, columns in groups.items()
        ]

    def _prepare(self, samples: Rows, columns: dict[str, Values], seed: Seed | None) -> dict[str, Values]:
        batch = {}
        for name in self._columns:
            length = self._length_of(name)
            for key, values in super()._prepare(samples, {name: columns[name]}, seed).items():
                batch[key] = values if length is None else _with_steps(values, length)
        for name, offsets in windows.masks_of(self._rule, self._columns).items():
            batch[name] = self._anchors(samples).is_pad(offsets)
        return batch

    def _length_of(self, name: str) -> int | None:
        offsets = windows.offsets_for(self._rule, name)
        return None if offsets is None else windows.length_of(offsets)

    def _on_samples(self, function: Function) -> Function:
        lengths = {name: length for name in self._columns if (length := self._length_of(name))}
        return functools.partial(_on_each_step, function, lengths)


@dataclasses.dataclass
class _OffsetLookup(Lookup):
    """Rows at any offsets from each sample's own, kept within its run."""

    offsets: expansions.Offsets = 1
    view: Any = None

    def rows(self, samples: Rows) -> Rows:
        return self.view._anchors(samples).spread(self.offsets)

    def covered(self, samples: Rows) -> Rows:
        rows, before, after = self.view._anchors(samples)
        steps = np.unique(windows.steps_of(self.offsets))
        # A stretch of consecutive offsets at a time, so that long windows cost no more than short ones.
        stretches = np.split(steps, np.flatnonzero(np.diff(steps) > 1) + 1)
        firsts, lasts = (
            np.sort(np.concatenate([rows + np.clip(each[end], -before, after) for each in stretches]))
            for end in (0, -1)
        )
        return expanded(firsts, np.minimum(lasts + 1, np.append(firsts[1:], lasts[-1] + 1)) - firsts)


def _anchors(rule: expansions.Windows, starts: Integers, stops: Integers, samples: Rows) -> Anchors:
    """Say how many rows of its run each window has before its anchor and after it."""
    rows, (back, ahead) = as_array(samples), windows.reach_of(rule)
    if not rule.pad:
        return Anchors(rows, np.full(len(rows), back), np.full(len(rows), ahead))
    _, before, after = windows.anchors_in(rows, starts, stops)
    return Anchors(rows, before.clip(max=back), after.clip(max=ahead))


def _with_steps(values: Values, length: int) -> Values:
    return map_values(values, lambda rows: rows.reshape(len(rows) // length, length, *rows.shape[1:]))


def _on_each_step(
    function: Function, lengths: dict[str, int], batch: dict[str, Values], rng: "np.random.Generator"
) -> dict[str, Values]:
    """Apply a function that expects rows to the steps of windows."""

    def flat(steps: Any) -> Any:
        return steps.reshape(len(steps) * steps.shape[1], *steps.shape[2:])

    made = function({name: map_values(v, flat) if name in lengths else v for name, v in batch.items()}, rng)
    return {name: _with_steps(v, lengths[name]) if name in lengths else v for name, v in made.items()}


def gaps_in(table: Table) -> Integers:
    """Return the rows that follow any that a saved filter dropped."""
    found, first = [NO_GAPS], 0
    for snapshot in table.snapshots:
        for part in snapshot.catalog.parts:
            if part.has_gaps and part.constants:
                with snapshot.reading(part.constants.path):
                    found.append(read_gaps(snapshot.store, part) + first)
            first += part.file.rows
    return np.concatenate(found)


def _run_edges(table: Table, rows: Rows, rule: expansions.Windows) -> Integers:
    """Return the places among some rows at which a run begins, and then their number."""
    breaks = gaps_in(table) if rule.crosses_sources else np.concatenate([gaps_in(table), table.sources.edges])
    if isinstance(rows, range):
        places = (breaks - rows.start).clip(0, len(rows))
    else:
        places = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | np.isin(rows, breaks))
    return np.unique(np.concatenate([[0, len(rows)], places, *_key_breaks(table, rows, rule)]))


def _key_breaks(table: Table, rows: Rows, rule: expansions.Windows) -> Iterator[Integers]:
    keys, place = windows.keys_of(rule), 0
    last: list[pa.RecordBatch] = []
    for batch in fetcher_for(table, is_one_pass=True).scan(rows, keys) if keys else ():
        yield (
            np.flatnonzero(windows.key_breaks(rule, pa.concat_batches([*last, batch])))
            + place
            + 1
            - len(last)
        )
        last, place = [batch[-1:]], place + len(batch)
