"""What datasets and their windows share: indexing, batches and formats.

A view is a sequence of *samples*, each named by one row of a table. A subclass says which rows of which
columns a sample has (`_lookups`), and how those are shaped once they are read (`_prepare`).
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
from shardmill.dataset.table import Columns, Rows, joined, pick
from shardmill.dataset.widths import sparse_width
from shardmill.storage.columns.decode import Values, split_rows, to_numpy
from shardmill.storage.columns.types import NULL, Type
from shardmill.storage.dataset.parts import ROW_GROUP_BYTES
from shardmill.storage.errors import UsageError

_GROUP_BYTES = 1 << 20  # A smaller batch is read in less time than threads take to swap.
_MOST_GROUPED = 64


class View(Batched):
    """Some rows and columns of a table. Methods that change it return another view, and copy no data."""

    _fresh_rows: float = 1  # About how many rows a sample has that the one before it has not.
    _per_row = 1  # The most samples in a row. A sample's row is its number divided by this.
    _functions: tuple[Function | Keep, ...] = ()  # Applied to each batch.

    def __init__(self, fetcher: RowFetcher, rows: Rows, columns: Columns, format: BatchFormat) -> None:
        self._fetcher, self._rows, self._columns, self._format = fetcher, rows, columns, format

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
            return list(self._numpy(self._fetcher, self._rows[:1], (0,)))
        return [*self._columns, *self._added()]

    def _added(self) -> dict[str, str]:
        """Return the columns that the view adds, each with the stored one that it comes with."""
        return {}

    @property
    def _kinds(self) -> dict[str, Type]:
        return self._fetcher.table.kinds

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

    def head(self, count: int = 5, *, format: FormatName | None = None) -> Any:
        """Read the first `count` rows as one batch, in this format or else the dataset's own.

        Example:
            first = ds.head(3, format="pandas")
        """
        check_at_least(0, count=count)
        return self.with_format(format)[:count]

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
            format: "numpy", "torch", "arrow" (a `RecordBatch`) or "pandas" (a `DataFrame`).
            dtype: A dict with a dtype for each of some columns, which casts as `astype` does. Or one dtype
                for all numbers, labels included: that refuses to change an integer's value, such as an
                id's, and keeps complex numbers complex.
            pad: Pad ragged rows to the largest in the batch: with zeros if True, or else with this value.
                `NAME.shape` has each row's own shape, or -1 for a null.
            decode: Columns of encoded pictures, such as JPEG or PNG, to hand over as pixels. They hold
                bytes or a 1-D array of uint8. Zeros after a JPEG or PNG are passed over.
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
            kinds | self._kinds, options, functools.partial(sparse_width, self._fetcher.table)
        )
        self._check_format(changed)
        return self._changed(_format=changed)

    def _check_format(self, format: BatchFormat) -> None:
        if format.is_tabular and self._functions:
            raise UsageError(f"map works on arrays: in place of {format.name}, use numpy or torch")

    def map(self, function: Function) -> Self:
        """Apply a function to each batch as it is read, such as an augmentation or a fitted preprocessor.

        Args:
            function: Called as `function(batch, rng)`, it returns a dict of the columns to add or replace.
                It gets NumPy columns, already decoded, cast and padded, and may change them. A single row
                comes as a batch of one. In an epoch, `rng` follows from the seed, the epoch and the batch.
                For rows that are read by index, it is new each time.

        Raises:
            UsageError: If the format is arrow or pandas, or later if the result does not fit the batch.

        Example:
            noisy = ds.map(lambda batch, rng: {"snr": batch["snr"] + rng.normal(size=len(batch["snr"]))})
        """
        check_function(function)
        function = self._on_samples(function) if getattr(function, "expects_rows", False) else function
        mapped = self._changed(_functions=(*self._functions, function))
        mapped._check_format(self._format)
        return mapped

    def _on_samples(self, function: Function) -> Function:
        """Adapt a function that expects a batch of rows to a batch of this view's samples."""
        return function

    def _refuse_functions(self, action: str) -> None:
        if self._functions:
            raise UsageError(
                f"{action} works on the stored rows, so it cannot follow map: call map afterwards, "
                "or store the results with a frame's map_batches"
            )

    def __getitem__(self, key: Any) -> Any:
        """Read a row by number, a column by name, or a batch by slice, list of numbers or mask."""
        if isinstance(key, str):
            return self.select(key)[:][key]
        if isinstance(key, list) and key and isinstance(key[0], str):
            return self.select(key)
        is_number = hasattr(key, "__index__") and getattr(key, "ndim", 0) == 0
        if not is_number or isinstance(key, bool | np.bool_):
            return self._read(self._fetcher, self._pick(key))
        if not -len(self) <= (number := operator.index(key)) < len(self):
            raise IndexError(f"there is no row {number:,} among {len(self):,}")
        row = int(self._rows[number])
        return self._samples(self._fetcher, range(row, row + 1))[0]

    def __contains__(self, name: object) -> bool:
        return name in self.columns

    def __getitems__(self, numbers: Sequence[int]) -> list[Any]:
        """Read several rows at once, for a torch `DataLoader`."""
        return self._samples(self._fetcher, self._pick(numbers))

    def __iter__(self) -> Iterator[Any]:
        fetcher = fetcher_for(self._fetcher.table, is_one_pass=isinstance(self._rows, range))
        step = len(self) and min(16 if self._may_grow else 1024, self._samples_in(ROW_GROUP_BYTES))
        for start in range(0, len(self), step or 1):
            yield from self._samples(fetcher, self._rows[start : start + step])

    @property
    def _may_grow(self) -> bool:
        """Whether a sample may be far larger than its stored rows, so that few are to be made in advance."""
        return bool(self._functions) or self._format.decodes

    def _batch_source(self, columns: Sequence[str] | None, formats: FormatOptions) -> Self:
        return (self if columns is None else self.select(columns)).with_format(**formats)

    def _count(self) -> int:
        return len(self)

    def _batches(self, epoch: Epoch, shared_folder: str | None = None) -> Iterator[Any]:
        """Read small batches several at a time, as each would cost more in calls than in copying."""
        if not len(self):
            return
        schedule = Schedule(
            self._fetcher, self._rows, self._lookups(), self._fresh_rows, epoch, self._per_row
        )
        seeds = map(epoch.batch_seed, epoch.steps(len(self)))
        fitting = self._samples_in(_GROUP_BYTES) // epoch.size
        count = 1 if self._may_grow else min(max(1, fitting), _MOST_GROUPED)
        if self._fetcher.table.is_mapped:
            fetcher, batches = schedule.mapped()
            read = functools.partial(self._read_group, fetcher, epoch.shuffle == "blocks")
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
        self, fetcher: RowFetcher, is_read_ahead: bool, group: list[tuple[Rows, Seed]]
    ) -> list[Any]:
        """Read some batches of one size, of which the last may be short."""
        one_by_one = (self._read(fetcher, samples, seed, is_read_ahead) for samples, seed in group)
        are_views = isinstance(group[0][0], range) and self._per_row == 1
        if len(group) == 1 or are_views:
            return list(one_by_one)
        batches, seeds = zip(*group, strict=True)
        every = joined(batches)
        lookups = self._lookups_for(fetcher, every, is_read_ahead)
        if self._format.is_tabular:
            fetched = every, [lookup.arrow(fetcher, every) for lookup in lookups]
            return [self._present(*each) for each in divided(fetched, len(batches[0]))]
        pieces = {}
        for lookup in lookups:
            for name, values in lookup.numpy(fetcher, every).items():
                if _has_masked_rows(values):  # One null cell would mask the rows of all these batches.
                    return list(one_by_one)
                pieces[name] = _pieces(values, len(every) * lookup.length, len(batches[0]) * lookup.length)
        return [
            self._format.finish(self._batch(samples, dict(zip(pieces, columns, strict=True)), seed))
            for samples, seed, *columns in zip(batches, seeds, *pieces.values(), strict=True)
        ]

    def _samples_in(self, nbytes: int) -> int:
        """Estimate how many samples fill so many bytes. It is at least one."""
        return max(1, int(nbytes / sum(lookup.sample_bytes(self._fetcher) for lookup in self._lookups())))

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
        """Say which rows each sample has, for each group of columns."""
        return [Lookup(self._columns)]

    def _prepare(self, samples: Rows, columns: dict[str, Values], seed: Seed | None) -> dict[str, Values]:
        """Turn the rows that were looked up into a batch of NumPy arrays, with one entry for each sample.

        In an epoch, `seed` follows from its seed, its number and the batch. Otherwise it is None.
        """
        return self._format.prepare(columns, self._kinds)

    def _batch(self, samples: Rows, columns: dict[str, Values], seed: Seed | None) -> dict[str, Values]:
        batch = self._prepare(samples, columns, seed)
        return (
            apply_functions(self._functions, batch, len(samples), seed, self._format)
            if self._functions
            else batch
        )

    def _lookups_for(self, fetcher: RowFetcher, samples: Rows, is_read_ahead: bool = False) -> list[Lookup]:
        """Return the lookups, having asked the disk for what they will read of some samples."""
        lookups = self._lookups()
        if not is_read_ahead and fetcher.is_cold():
            for lookup in lookups:
                lookup.read_ahead(fetcher, samples)
        return lookups

    def _numpy(
        self, fetcher: RowFetcher, samples: Rows, seed: Seed | None = None, is_read_ahead: bool = False
    ) -> dict[str, Values]:
        columns: dict[str, Values] = {}
        for lookup in self._lookups_for(fetcher, samples, is_read_ahead):
            columns |= lookup.numpy(fetcher, samples)
        return self._batch(samples, columns, seed)

    def _read(
        self, fetcher: RowFetcher, samples: Rows, seed: Seed | None = None, is_read_ahead: bool = False
    ) -> Any:
        """Read some samples as one batch."""
        if not self._format.is_tabular:
            return self._format.finish(self._numpy(fetcher, samples, seed, is_read_ahead))
        lookups = self._lookups_for(fetcher, samples, is_read_ahead)
        return self._present(samples, [lookup.arrow(fetcher, samples) for lookup in lookups], seed)

    def _present(self, samples: Rows, batches: list[pa.RecordBatch], seed: Seed | None = None) -> Any:
        """Make one batch in this view's format from the rows of each lookup."""
        kinds = self._kinds
        if self._format.is_tabular:
            return self._format.from_arrow(batches[0], kinds)
        columns = {
            name: to_numpy(batch[name], kinds[name]) for batch in batches for name in batch.schema.names
        }
        return self._format.finish(self._batch(samples, columns, seed))

    def _samples(self, fetcher: RowFetcher, samples: Rows) -> list[Any]:
        """Read some samples at once, and hand each over by itself."""
        if not self._format.is_tabular:
            return list(map(self._format.finish, split_rows(self._numpy(fetcher, samples), len(samples))))
        batches = [lookup.arrow(fetcher, samples) for lookup in self._lookups_for(fetcher, samples)]
        return [self._present(*each) for each in divided((samples, batches), 1)]


def _pieces(values: Values, total: int, size: int) -> list[Values]:
    """Cut a column of `total` rows into views of `size`. Only those that have nulls stay masked."""
    if isinstance(values, dict):
        fields = {name: _pieces(field, total, size) for name, field in values.items()}
        return [{name: each[at] for name, each in fields.items()} for at in range(-(-total // size))]
    pieces: list[Any] = [values[start : start + size] for start in range(0, total, size)]
    return (
        pieces if type(values) is np.ndarray else [each if each.mask.any() else each.data for each in pieces]
    )


def _has_masked_rows(values: Values) -> bool:
    """Tell whether a ragged column's rows are masked arrays. Either all of them are, or none."""
    if isinstance(values, dict):
        return any(map(_has_masked_rows, values.values()))
    for row in values.flat if values.dtype == object else ():
        if isinstance(row, np.ndarray) and row.dtype == object:
            if _has_masked_rows(row):
                return True
        elif row is not None:
            return np.ma.isMaskedArray(row)
    return False


def _without_nulls(index: Any) -> Any:
    """Turn a masked index into a plain one. A null in a mask picks no row, and a null number is refused."""
    if index.dtype.kind != "b" and np.ma.is_masked(index):
        raise IndexError("some of these row numbers are null: leave them out with `compressed()`")
    return index.filled(False)
