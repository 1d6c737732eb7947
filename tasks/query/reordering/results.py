"""The records that an exchange leaves for the readers here."""

import msgspec
import numpy as np

from shardmill.storage.columns.arrays import Integers
from shardmill.storage.columns.types import Record
from shardmill.storage.stores import Store
from shardmill.tasks.query.reordering.spills import SpillExtent, read_spill_extents
from shardmill.tasks.readers.base import Split

PAGE_ROWS = 4096


class ReadSplit(msgspec.Struct, frozen=True, array_like=True):
    """A split of the step's input, as the exchange found it."""

    split: Split
    first_row: int  # Among all the rows of the input.
    rows: int
    constants: SpillExtent | None  # If the split's rows were spilled, and it had any constants.


class KeptPages(msgspec.Struct, frozen=True, array_like=True):
    """The numbers of some of the rows that `unique` keeps, stored in ascending pages."""

    pages: list[SpillExtent]
    firsts: list[int]

    def between(self, store: Store, start: int, stop: int) -> Integers:
        low, high = np.searchsorted(self.firsts, [start, stop])
        pages = self.pages[max(0, low - 1) : high]
        rows = np.frombuffer(read_spill_extents(store, pages) if pages else b"", np.int64)
        return rows[(rows >= start) & (rows < stop)]


class ExchangeResult(msgspec.Struct, frozen=True):
    """A finished exchange."""

    schema: Record
    splits: dict[str, list[ReadSplit]]  # By the name of their input, in order.
    index: str = ""  # For a shuffle or sort: the key of the rows' `SpillIndex`.
    kept: str = ""  # For unique: the key of a list of `KeptPages`.
    limit: int = -1  # For a sample: the greatest random key that is kept.
