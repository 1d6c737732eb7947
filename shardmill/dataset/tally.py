"""Count how often each value of a column occurs."""

from collections import Counter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shardmill.storage.columns.arrays import Integers


class Tally:
    """The count of each distinct value.

    Numbers and times stay in arrays, as a Python object for each would swamp a table of many columns.
    """

    def __init__(self, values: NDArray[Any] | None = None, repeats: Integers | None = None) -> None:
        """Start from `values`, which are distinct and sorted, and how often each `repeats`."""
        self._objects: Counter[Any] = Counter()
        self._values = np.empty(0) if values is None else values
        self._repeats = np.empty(0, np.int64) if repeats is None else repeats

    @classmethod
    def of(cls, cells: NDArray[Any]) -> Self:
        """Count the values in a flat array, leaving out None, NaN and NaT."""
        if cells.dtype != object:
            return cls(*np.unique(cells[cells == cells], return_counts=True))
        tally = cls()
        tally._objects.update(cells.tolist())
        del tally._objects[None]
        return tally

    def __len__(self) -> int:
        return len(self._objects) + len(self._values)

    def merge(self, other: "Tally") -> None:
        self._objects.update(other._objects)
        if not len(self._values):
            self._values, self._repeats = other._values, other._repeats
        elif len(other._values):
            values = np.concatenate([self._values, other._values])
            order = values.argsort(kind="stable")  # It sees the two sorted runs, and only merges them.
            values, repeats = values[order], np.concatenate([self._repeats, other._repeats])[order]
            starts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
            self._values, self._repeats = values[starts], np.add.reduceat(repeats, starts)

    def most_common(self, count: int | None = None) -> list[tuple[Any, int]]:
        order = (-self._repeats).argsort(kind="stable")[:count]
        values = self._values[order]
        plain = values if values.dtype.kind in "mM" else values.tolist()
        return self._objects.most_common(count) or list(
            zip(plain, self._repeats[order].tolist(), strict=True)
        )
