"""Runs of consecutive rows from one source, for episodes and signals."""

import numpy as np

from shardmill.batching.epoch import Seed, check_at_least
from shardmill.dataset.lookups import Lookup
from shardmill.dataset.table import Rows, as_array, locate
from shardmill.dataset.view import View
from shardmill.report.outcomes import count
from shardmill.storage.columns.arrays import offsets_of
from shardmill.storage.columns.decode import Values, map_values
from shardmill.storage.columns.types import SOURCE_COLUMN


class Windows(View):
    """Indexed and batched like a dataset whose every row has one more axis, of `length` steps."""

    def __init__(self, view: View, length: int, stride: int) -> None:
        check_at_least(1, length=length, stride=stride)
        rows = as_array(view._rows)
        runs = locate(view._reader.table.sources.edges, rows)
        breaks = np.flatnonzero((np.diff(rows) != 1) | (np.diff(runs) != 0)) + 1
        edges = np.concatenate([[0], breaks, [len(rows)]])
        counts = ((np.diff(edges) - length) // stride + 1).clip(min=0)
        offsets = offsets_of(counts)
        places = np.repeat(edges[:-1] - offsets[:-1] * stride, counts) + np.arange(offsets[-1]) * stride
        super().__init__(view._reader, rows[places], view._columns, view._format)
        self._length, self._fresh_rows = length, min(length, stride)

    def __repr__(self) -> str:
        return f"<{count(len(self), 'window')} of {count(self._length, 'row')}: {', '.join(self._columns)}>"

    def _lookups(self) -> list[Lookup]:
        return [Lookup(self._columns, self._length)]

    def _prepare(self, items: Rows, columns: dict[str, Values], seed: Seed | None) -> dict[str, Values]:
        length = self._length
        windows = map_values(
            super()._prepare(items, columns, seed),
            lambda rows: rows.reshape(len(rows) // length, length, *rows.shape[1:]),
        )
        if SOURCE_COLUMN in windows:
            windows[SOURCE_COLUMN] = windows[SOURCE_COLUMN][:, 0]
        return windows
