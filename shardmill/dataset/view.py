"""What datasets and their windows share: indexing, batches and formats.

A view is a sequence of *items*, each named by one row of a table. A subclass says which rows of which
columns an item has (`_lookups`), and how those are shaped once they are read (`_prepare`).
"""

import copy
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from shardmill.batching.decoding import Dense, Names
from shardmill.batching.epoch import Epoch, Seed, check_at_least
from shardmill.batching.formats import BatchFormat, Dtypes, FormatName, FormatOptions, check_names
from shardmill.batching.options import Batched
from shardmill.batching.streams import THREADS, in_groups, map_ahead, prefetched
from shardmill.dataset.fetching import RowFetcher
from shardmill.dataset.lookups import Lookup, divided
from shardmill.dataset.mapping import Function, Keep, apply_functions, check_function
from shardmill.dataset.schedule import Schedule
from shardmill.dataset.sidecars import fetcher_for
from shardmill.dataset.table import Columns, Rows, as_array, pick
from shardmill.dataset.widths import sparse_width
from shardmill.storage.columns.decode import Values, split_rows, to_numpy
from shardmill.storage.columns.types import NULL, Type
from shardmill.storage.dataset.parts import ROW_GROUP_BYTES
from shardmill.storage.errors import UsageError

_GROUP_BYTES = 1 << 20  # A smaller batch is read in less time than threads take to swap.
_MOST_GROUPED = 64


class View(Batched):
    """Some rows and columns of a table. Methods that change it return another view, and copy no data."""

    _fresh_rows: float = 1  # About how many rows an item has that the one before it has not.
    _per_row = 1  # An item's row is its number divided by this.
    _functions: tuple[Function | Keep, ...] = ()  # Applied to each batch.

    def __init__(self, reader: RowFetcher, rows: Rows, columns: Columns, format: BatchFormat) -> None:
        self._reader, self._rows, self._columns, self._format = reader, rows, columns, format

    def _changed(self, **attributes: Any) -> Self:
        view = copy.copy(self)
        vars(view).update(attributes)
        return view

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def columns(self) -> list[str]:
        """The names of the columns. After `map`, they are found by reading one row."""
        if self._functions and len(self):
            return list(self._numpy(self._reader, self._rows[:1], (0,)))
        return [*self._columns, *self._added()]

    def _added(self) -> dict[str, str]:
        """The columns that the view adds, each with the stored one that it comes with."""
        return {}

    @property
    def _kinds(self) -> dict[str, Type]:
        return self._reader.table.kinds

    @property
    def types(self) -> dict[str, Type]:
        """Each column's type. As text it reads like `complex64[1024]`."""
        return {name: self._kinds[name] for name in self._columns}

    def select(self, columns: str | Sequence[str]) -> Self:
        """Keep only these columns, in this order. The others are never read.

        Raises:
            UsageError: If a column does not exist, or none is given.

        Example:
            labelled = ds.select(["x", "label"])
        """
        names = (columns,) if isinstance(columns, str) else tuple(dict.fromkeys(columns))
        if not names:
            raise UsageError("select at least one column")
        if self._functions:
            return self._changed(_functions=(*self._functions, Keep(names)))
        check_names(names, stored := {name: name for name in self._columns} | self._added())
        return self._changed(_columns=tuple(dict.fromkeys(map(stored.__getitem__, names))))

    def subset(self, index: Any) -> Self:
        """Keep only the rows that a slice, a list of numbers or a mask picks.

        Raises:
            IndexError: If a number is out of range, or a mask has the wrong length.

        Example:
            loud = ds.subset(ds["snr"] > 10)
        """
        return self._changed(_rows=self._pick(index))

    def head(self, count: int = 5) -> Any:
        """Read the first `count` rows as one batch.

        Example:
            first = ds.head(3)
        """
        check_at_least(0, count=count)
        return self[:count]

    def with_format(
        self,
        format: FormatName | None = None,
        *,
        dtype: Dtypes = None,
        pad: bool | float | None = None,
        decode: Names | None = None,
        dense: Dense | None = None,
    ) -> Self:
        """Change how rows are handed over. What is left out stays as it is, if the new format has it.

        Args:
            format: "numpy", "torch", "arrow" or "pandas".
            dtype: One dtype for all numbers, or a dict with one for each of some columns.
            pad: Pad ragged rows to the largest in the batch: with zeros if True, or else with this value.
            decode: Columns of encoded pictures, such as JPEG or PNG, to hand over as pixels.
            dense: Columns of sparse rows to hand over as a matrix, or a dict that gives each one's width.

        Raises:
            UsageError: If the format is unknown, or does not suit a column.

        Example:
            batch = ds.with_format("torch", dtype={"image": "float32"}, pad=True)[:8]
        """
        options = FormatOptions(format=format, dtype=dtype, pad=pad, decode=decode, dense=dense)
        # A function may add the columns that `dtype` names.
        kinds = dict.fromkeys(dtype, NULL) if self._functions and isinstance(dtype, Mapping) else {}
        changed = self._format.changed(
            kinds | self._kinds, options, functools.partial(sparse_width, self._reader.table)
        )
        self._check_format(changed)
        return self._changed(_format=changed)

    def _check_format(self, format: BatchFormat) -> None:
        if format.is_tabular and self._functions:
            raise UsageError(f"map works on arrays: in place of {format.name}, use numpy or torch")

    def map(self, function: Function) -> Self:
        """Apply a function to each batch as it is read, such as an augmentation or a fitted preprocessor.

        Args:
            function: Called as `function(batch, rng)` with a dict of NumPy columns, it returns a dict of
                those to add or replace. In an epoch, `rng` follows from the seed, the epoch and the batch.

        Raises:
            UsageError: If the format is arrow or pandas, or later if the result does not fit the batch.

        Example:
            noisy = ds.map(lambda batch, rng: {"snr": batch["snr"] + rng.normal(size=len(batch["snr"]))})
        """
        check_function(function)
        function = self._on_items(function) if getattr(function, "expects_rows", False) else function
        mapped = self._changed(_functions=(*self._functions, function))
        mapped._check_format(self._format)
        return mapped

    def _on_items(self, function: Function) -> Function:
        """Adapt a function that expects a batch of rows to a batch of this view's items."""
        return function

    def _refuse_functions(self, action: str) -> None:
        if self._functions:
            raise UsageError(
                f"{action} works on the stored rows, so it cannot follow map: call map afterwards, "
                "or store the results with a frame's map_batches"
            )

    def __getitem__(self, key: Any) -> Any:
        """A row by number, a column by name, or a batch by slice, list of numbers or mask."""
        if isinstance(key, str):
            return self.select(key)[:][key]
        if isinstance(key, list) and key and isinstance(key[0], str):
            return self.select(key)
        is_number = hasattr(key, "__index__") and getattr(key, "ndim", 0) == 0
        if not is_number or isinstance(key, bool | np.bool_):
            return self._read(self._reader, self._pick(key))
        if not -len(self) <= (number := operator.index(key)) < len(self):
            raise IndexError(f"there is no row {number:,} among {len(self):,}")
        row = int(self._rows[number])
        return self._items(self._reader, range(row, row + 1))[0]

    def __contains__(self, name: object) -> bool:
        return name in self.columns

    def __getitems__(self, numbers: Sequence[int]) -> list[Any]:
        """Several rows for a torch `DataLoader`, read at once."""
        return self._items(self._reader, self._pick(numbers))

    def __iter__(self) -> Iterator[Any]:
        reader = fetcher_for(self._reader.table, is_one_pass=isinstance(self._rows, range))
        step = len(self) and min(1024, self._items_in(ROW_GROUP_BYTES))
        for start in range(0, len(self), step or 1):
            yield from self._items(reader, self._rows[start : start + step])

    def _batch_source(self, columns: Sequence[str] | None, formats: FormatOptions) -> Self:
        return (self if columns is None else self.select(columns)).with_format(**formats)

    def _count(self) -> int:
        return len(self)

    def _batches(self, epoch: Epoch, shared_folder: str | None = None) -> Iterator[Any]:
        """Read small batches several at a time, as each would cost more in calls than in copying."""
        if not len(self):
            return
        schedule = Schedule(self._reader, self._rows, self._lookups(), self._fresh_rows, epoch, self._per_row)
        seeds = map(epoch.batch_seed, epoch.steps(len(self)))
        fitting = self._items_in(_GROUP_BYTES) // epoch.size
        # These make batches of unknown size, so only `prefetch` of them may be made in advance.
        may_grow = self._functions or self._format.decode or self._format.dense
        count = 1 if may_grow else min(max(1, fitting), _MOST_GROUPED)
        if self._reader.table.is_mapped:
            reader, batches = schedule.mapped()
            read = functools.partial(self._read_group, reader, epoch.shuffle == "blocks")
            threads = 1 if fitting else min(THREADS, epoch.prefetch)
            groups = map_ahead(
                read, in_groups(zip(batches, seeds, strict=True), count), epoch.prefetch, threads
            )
        else:
            fetched = zip(schedule.buffered(shared_folder, max(1, fitting)), seeds, strict=True)
            groups = prefetched(
                in_groups((self._present(*each, seed) for each, seed in fetched), count), epoch.prefetch
            )
        for group in groups:
            yield from group

    def _read_group(
        self, reader: RowFetcher, is_read_ahead: bool, group: list[tuple[Rows, Seed]]
    ) -> list[Any]:
        """Read some batches of one size, of which the last may be short."""
        are_views = isinstance(group[0][0], range) and self._per_row == 1
        if len(group) == 1 or are_views:
            return [self._read(reader, items, seed, is_read_ahead) for items, seed in group]
        batches, seeds = zip(*group, strict=True)
        every = np.concatenate(list(map(as_array, batches)))
        lookups = self._lookups_for(reader, every, is_read_ahead)
        if self._format.is_tabular:
            fetched = every, [lookup.arrow(reader, every) for lookup in lookups]
            return [self._present(*each) for each in divided(fetched, len(batches[0]))]
        pieces = {
            name: _pieces(values, len(every) * lookup.length, len(batches[0]) * lookup.length)
            for lookup in lookups
            for name, values in lookup.numpy(reader, every).items()
        }
        return [
            self._format.finish(self._batch(items, dict(zip(pieces, columns, strict=True)), seed))
            for items, seed, *columns in zip(batches, seeds, *pieces.values(), strict=True)
        ]

    def _items_in(self, nbytes: int) -> int:
        """Estimate how many items fill so many bytes. It is at least one."""
        return max(1, int(nbytes / sum(lookup.item_bytes(self._reader) for lookup in self._lookups())))

    def _pick(self, index: Any) -> Rows:
        if isinstance(index, slice):
            places = range(len(self))[index]
            if places.step == 1:
                return pick(self._rows, range(places.start, places.start + len(places)))
            return pick(self._rows, np.arange(places.start, places.stop, places.step))
        numbers = np.asarray(_without_nulls(index) if hasattr(index, "filled") else index)
        if (
            numbers.ndim != 1
            or isinstance(index, tuple)
            or (len(numbers) and numbers.dtype.kind not in "biu")
        ):
            raise TypeError("index with a number, a column's name, a slice, a list of numbers or a mask")
        if numbers.dtype.kind == "b":
            if len(numbers) != len(self):
                raise IndexError(f"a mask of {len(numbers):,} values cannot pick from {len(self):,} rows")
            return pick(self._rows, np.flatnonzero(numbers))
        for number in (numbers.min(), numbers.max()) if len(numbers) else ():
            if not -len(self) <= int(number) < len(self):
                raise IndexError(f"there is no row {number:,} among {len(self):,}")
        return pick(self._rows, numbers.astype(np.int64) % max(1, len(self)))

    def _lookups(self) -> list[Lookup]:
        """Which rows each item has, for each group of columns."""
        return [Lookup(self._columns)]

    def _prepare(self, items: Rows, columns: dict[str, Values], seed: Seed | None) -> dict[str, Values]:
        """Turn the rows that were looked up into a batch of NumPy arrays, with one entry for each item.

        In an epoch, `seed` follows from its seed, its number and the batch. Otherwise it is None.
        """
        return self._format.prepare(columns, self._kinds)

    def _batch(self, items: Rows, columns: dict[str, Values], seed: Seed | None) -> dict[str, Values]:
        batch = self._prepare(items, columns, seed)
        return (
            apply_functions(self._functions, batch, len(items), seed, self._format)
            if self._functions
            else batch
        )

    def _lookups_for(self, reader: RowFetcher, items: Rows, is_read_ahead: bool = False) -> list[Lookup]:
        """Return the lookups, having asked the disk for what they will read of some items."""
        lookups = self._lookups()
        if not is_read_ahead and reader.is_cold():
            for lookup in lookups:
                lookup.read_ahead(reader, items)
        return lookups

    def _numpy(
        self, reader: RowFetcher, items: Rows, seed: Seed | None = None, is_read_ahead: bool = False
    ) -> dict[str, Values]:
        columns: dict[str, Values] = {}
        for lookup in self._lookups_for(reader, items, is_read_ahead):
            columns |= lookup.numpy(reader, items)
        return self._batch(items, columns, seed)

    def _read(
        self, reader: RowFetcher, items: Rows, seed: Seed | None = None, is_read_ahead: bool = False
    ) -> Any:
        """Read some items as one batch."""
        if not self._format.is_tabular:
            return self._format.finish(self._numpy(reader, items, seed, is_read_ahead))
        lookups = self._lookups_for(reader, items, is_read_ahead)
        return self._present(items, [lookup.arrow(reader, items) for lookup in lookups], seed)

    def _present(self, items: Rows, batches: list[pa.RecordBatch], seed: Seed | None = None) -> Any:
        """Make one batch in this view's format from the rows of each lookup."""
        kinds = self._kinds
        if self._format.is_tabular:
            (batch,) = batches
            return self._format.from_arrow(batch, kinds)
        columns = {
            name: to_numpy(batch[name], kinds[name]) for batch in batches for name in batch.schema.names
        }
        return self._format.finish(self._batch(items, columns, seed))

    def _items(self, reader: RowFetcher, items: Rows) -> list[Any]:
        """Read some items at once, and hand each over by itself."""
        if not self._format.is_tabular:
            return list(map(self._format.finish, split_rows(self._numpy(reader, items), len(items))))
        batches = [lookup.arrow(reader, items) for lookup in self._lookups_for(reader, items)]
        return [self._present(*each) for each in divided((items, batches), 1)]


def _pieces(values: Values, total: int, size: int) -> list[Values]:
    """Cut a column of `total` rows into views of `size`. Only those that have nulls stay masked."""
    if isinstance(values, dict):
        fields = {name: _pieces(field, total, size) for name, field in values.items()}
        return [{name: each[at] for name, each in fields.items()} for at in range(-(-total // size))]
    pieces: list[Any] = [values[start : start + size] for start in range(0, total, size)]
    return (
        pieces if type(values) is np.ndarray else [each if each.mask.any() else each.data for each in pieces]
    )


def _without_nulls(index: Any) -> Any:
    """Turn a masked index into a plain one. A null in a mask picks no row, and a null number is refused."""
    if index.dtype.kind != "b" and np.ma.is_masked(index):
        raise IndexError("some of these row numbers are null: leave them out with `compressed()`")
    return index.filled(False)
