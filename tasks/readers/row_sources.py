"""The sources of rows that may each have another, as after a shuffle, held as one array."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns.arrays import Integers, labels, unwrap, wrap
from shardmill.storage.columns.batches import batch_of
from shardmill.tasks.readers.base import Constant, Rows


class RowSources(Sequence[tuple[str, int]]):
    """Stands in for a list of (source, count) runs. Only code that iterates over it pays for each run."""

    def __init__(self, names: Sequence[str], codes: NDArray[np.int32]) -> None:
        self.names = names  # Shared by the batches of a split. Some may repeat, or have no rows.
        self.codes = codes  # For each row, a place in `names`.

    @classmethod
    def of(cls, runs: Sequence[tuple[str, int]]) -> "RowSources":
        if isinstance(runs, RowSources):
            return runs
        codes = np.repeat(np.arange(len(runs), dtype=np.int32), [count for _, count in runs])
        return cls([source for source, _ in runs], codes)

    def take(self, rows: Integers | slice) -> "RowSources":
        return RowSources(self.names, self.codes[rows])

    def column(self) -> pa.DictionaryArray:
        """Return them as a `_source` column, whose dictionary has only the sources that have rows."""
        used = np.flatnonzero(np.bincount(self.codes, minlength=len(self.names)))
        numbers: dict[str, int] = {}
        codes = np.zeros(len(self.names), np.int32)
        codes[used] = [numbers.setdefault(self.names[code], len(numbers)) for code in used.tolist()]
        names = labels.__wrapped__(tuple(numbers))  # Each batch has its own, not worth caching.
        return pa.DictionaryArray.from_arrays(wrap(codes.take(self.codes)), names, safe=False)

    @functools.cached_property
    def _runs(self) -> list[tuple[str, int]]:
        starts = np.flatnonzero(np.diff(self.codes, prepend=-1))
        counts = np.diff(starts, append=len(self.codes)).tolist()
        return list(zip(map(self.names.__getitem__, self.codes[starts].tolist()), counts, strict=True))

    def __iter__(self) -> Iterator[tuple[str, int]]:
        return iter(self._runs)

    def __len__(self) -> int:
        return len(self._runs)

    def __getitem__(self, place: Any) -> Any:
        return self._runs[place]


def naming_sources(names: Sequence[str]) -> Rows:
    """Return the batch of no rows with which a split that lists no sources names those that it may have."""
    return Rows(batch_of({}), [(name, 0) for name in names])


def named_sources(items: Iterable[Rows | Constant]) -> list[str]:
    """Return the sources that the reading of such a split begins by naming. No rows are read."""
    return [source for source, _ in next(item.runs for item in items if isinstance(item, Rows))]


def joined_sources(batches: Sequence[Rows]) -> Sequence[tuple[str, int]]:
    """Return the sources of the rows of several batches, one after another."""
    first, every = batches[0].runs, [rows.runs for rows in batches]
    if isinstance(first, RowSources) and all(getattr(runs, "names", None) is first.names for runs in every):
        return RowSources(first.names, np.concatenate([RowSources.of(runs).codes for runs in every]))
    return [run for runs in every for run in runs]


class SourceCodes:
    """Gives sources their `numbers`, and numbers any others in the order in which it meets them."""

    def __init__(self, numbers: Mapping[str, int]) -> None:
        self.numbers = dict(numbers)
        self._last: tuple[Sequence[str], NDArray[np.int32]] = (), np.empty(0, np.int32)

    def of(self, runs: Sequence[tuple[str, int]]) -> NDArray[np.int32]:
        """Return the number of each row's source."""
        if not isinstance(runs, RowSources):
            return self._numbered(source for source, _ in runs).repeat([count for _, count in runs])
        if runs.names is not self._last[0]:
            self._last = runs.names, self._numbered(runs.names)
        return self._last[1].take(runs.codes)

    def _numbered(self, names: Iterable[str]) -> NDArray[np.int32]:
        return np.array([self.numbers.setdefault(name, len(self.numbers)) for name in names], np.int32)


def from_columns(columns: Iterable[pa.DictionaryArray], renamed: Mapping[str, str]) -> Iterator[RowSources]:
    """Convert the `_source` columns of a part, naming the sources again only if the dictionary changes."""
    dictionary, names = None, list[str]()
    for column in columns:
        if dictionary is None or not dictionary.equals(column.dictionary):
            dictionary, names = column.dictionary, column.dictionary.to_pylist()
            names = [renamed.get(name, name) for name in names] if renamed else names
        yield RowSources(names, unwrap(column.indices, np.int32))
