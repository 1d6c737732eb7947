"""What datasets and their windows share: indexing, batches and formats."""

import copy
import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

import numpy as np
import pyarrow as pa

from shardmill.arguments import parse_size
from shardmill.batching.formats import BatchFormat, Dtypes, FormatName, check_names
from shardmill.dataset.epoch import Epoch, pick
from shardmill.dataset.fetching import THREADS, RowFetcher
from shardmill.dataset.streams import PIECE_BYTES, map_ahead, prefetched
from shardmill.dataset.table import Columns, Rows, as_array
from shardmill.storage.columns.arrays import Integers, offsets_of
from shardmill.storage.columns.batches import rebatch, take
from shardmill.storage.columns.decode import Values, split_rows, to_numpy
from shardmill.storage.columns.types import Type
from shardmill.storage.dataset.parts import ROW_GROUP_BYTES
from shardmill.storage.errors import UsageError

if TYPE_CHECKING:
    from shardmill.dataset.loader import TorchBatches

_THREADED_BYTES = 1 << 20  # A smaller batch is copied in less time than threads take to swap.


class BatchOptions(TypedDict, total=False):
    shuffle: bool
    seed: int | None
    epoch: int
    drop_last: bool
    rank: int
    world_size: int
    start: int
    prefetch: int
    buffer_size: int | str
    columns: Sequence[str] | None
    format: FormatName | None
    dtype: Dtypes
    pad: bool | float


class View:
    """Some rows and columns of a table. Methods that change it return another view, and copy no data."""

    _length = 1  # The consecutive rows in each item. `_rows` has the first of each.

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
        return list(self._columns)

    @property
    def types(self) -> dict[str, Type]:
        """Each column's type. As text it reads like `complex64[1024]`."""
        return {name: self._reader.table.kinds[name] for name in self._columns}

    def select(self, columns: str | Sequence[str]) -> Self:
        """Only these columns, in this order. The others are never read."""
        names = (columns,) if isinstance(columns, str) else tuple(dict.fromkeys(columns))
        check_names(names, dict.fromkeys(self._columns))
        if not names:
            raise UsageError("select at least one column")
        return self._changed(_columns=names)

    def subset(self, index: Any) -> Self:
        """Only the rows that a slice, a list of numbers or a mask picks."""
        return self._changed(_rows=self._pick(index))

    def with_format(
        self, format: FormatName | None = None, *, dtype: Dtypes = None, pad: bool | float | None = None
    ) -> Self:
        """Change how rows are handed over. What is left out stays as it is, if the new format has it."""
        if isinstance(dtype, Mapping):
            check_names(dtype, self._reader.table.kinds)
        name, old = format or self._format.name, self._format
        dtype = old.dtype if dtype is None and name != "arrow" else dtype
        if pad is None:
            pad = False if name in ("arrow", "pandas") else old.pad
        return self._changed(_format=BatchFormat(name, dtype, pad))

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
        return name in self._columns

    def __getitems__(self, numbers: Sequence[int]) -> list[Any]:
        """Several rows for a torch `DataLoader`, read at once."""
        return self._items(self._reader, self._pick(numbers))

    def __iter__(self) -> Iterator[Any]:
        reader = RowFetcher(self._reader.table, is_one_pass=isinstance(self._rows, range))
        step = len(self) and min(1024, self._items_in(ROW_GROUP_BYTES))
        for start in range(0, len(self), step or 1):
            yield from self._items(reader, self._rows[start : start + step])

    def batches(self, size: int, **options: Unpack[BatchOptions]) -> Iterator[Any]:
        """One pass over the rows, `size` at a time.

        `shuffle`, `seed`, `epoch`: the order follows from the seed and the epoch, or is new each time.
        `drop_last`: leave out a last batch that is short.
        `rank`, `world_size`: this process's share. Each gets `len(self) // world_size` rows.
        `start`: the number of this rank's batches that are done already.
        `prefetch`: how many batches to read ahead in the background.
        `buffer_size`: the bytes to shuffle among, where random access is costly.
        `columns`, `format`, `dtype`, `pad`: as for `select` and `with_format`.
        """
        view, epoch = self._plan(size, dict(options))
        return view._batches(epoch)

    def to_torch(self, size: int, **options: Unpack[BatchOptions]) -> "TorchBatches":
        """`batches` as an `IterableDataset`, for a `DataLoader` with `batch_size=None` and any workers."""
        from shardmill.dataset.loader import TorchBatches, distributed_ranks

        view, epoch = self._plan(size, {"format": "torch", **distributed_ranks(), **options})
        return TorchBatches(view._batches, epoch, len(view))

    def _plan(self, size: int, options: dict[str, Any]) -> tuple[Self, Epoch]:
        if unknown := options.keys() - (known := BatchOptions.__annotations__):
            raise UsageError(f"there is no option {min(unknown)!r}: the options are {', '.join(known)}")
        if isinstance(options.get("buffer_size"), str):
            options["buffer_size"] = parse_size(options["buffer_size"])
        columns = options.pop("columns", None)
        view = self if columns is None else self.select(columns)
        formats = {name: options.pop(name, None) for name in ("format", "dtype", "pad")}
        return view.with_format(**formats), Epoch(size, **options)

    def _batches(self, epoch: Epoch, worker: int = 0, workers: int = 1) -> Iterator[Any]:
        if not len(self):
            return
        table = self._reader.table
        is_one_pass = not table.is_mapped or (not epoch.shuffle and isinstance(self._rows, range))
        reader = RowFetcher(table, is_one_pass=True) if is_one_pass else self._reader
        if table.is_mapped:
            threads = min(THREADS, epoch.prefetch) if epoch.size > self._items_in(_THREADED_BYTES) else 1
            read = functools.partial(self._read, reader)
            yield from map_ahead(read, epoch.batches(self._rows, worker, workers), epoch.prefetch, threads)
            return
        most = reader.rows_in(epoch.buffer_size, self._columns)
        most = most if epoch.shuffle else min(most, self._items_in(ROW_GROUP_BYTES * THREADS))
        buffers = epoch.buffers(self._rows, table.blocks.edges, most, worker, workers)
        loaded = map_ahead(functools.partial(self._load, reader, epoch.size), buffers, min(1, epoch.prefetch))
        stream = rebatch(itertools.chain.from_iterable(loaded), epoch.size * self._length)
        yield from prefetched(map(self._present, stream), epoch.prefetch)

    def _load(self, reader: RowFetcher, size: int, firsts: Rows) -> Iterator[pa.RecordBatch]:
        """Read all that some items need now, each row once, and hand them out later."""
        if isinstance(firsts, range) and self._length == 1:
            return iter([reader.arrow(firsts, self._columns)])
        rows = self._covered(np.sort(as_array(firsts)))
        held = reader.hold(rows, self._columns)
        places = rows.searchsorted(as_array(firsts))
        step = size * max(1, self._items_in(PIECE_BYTES) // size)
        return (
            take(held, as_array(self._spread(places[at : at + step]))) for at in range(0, len(places), step)
        )

    def _covered(self, firsts: Integers) -> Integers:
        """The rows that sorted items cover, once each."""
        counts = np.diff(firsts, append=firsts[-1] + self._length).clip(max=self._length)
        offsets = offsets_of(counts)
        return np.repeat(firsts - offsets[:-1], counts) + np.arange(offsets[-1])

    def _spread(self, firsts: Rows) -> Rows:
        """Every row of some items, given the first row of each."""
        if self._length == 1:
            return firsts
        if len(firsts) == 1 and isinstance(firsts, range):
            return range(firsts.start, firsts.start + self._length)
        return (as_array(firsts)[:, None] + np.arange(self._length)).ravel()

    def _items_in(self, nbytes: int) -> int:
        return max(1, self._reader.rows_in(nbytes, self._columns) // self._length)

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

    def _read(self, reader: RowFetcher, firsts: Rows) -> Any:
        if self._format.is_tabular:
            return self._present(reader.arrow(self._spread(firsts), self._columns))
        return self._format.finish(self._prepare(reader.numpy(self._spread(firsts), self._columns)))

    def _present(self, batch: pa.RecordBatch) -> Any:
        kinds = self._reader.table.kinds
        if self._format.is_tabular:
            return self._format.from_arrow(batch, kinds)
        columns = {name: to_numpy(batch[name], kinds[name]) for name in self._columns}
        return self._format.finish(self._prepare(columns))

    def _prepare(self, columns: dict[str, Values]) -> dict[str, Values]:
        return self._format.prepare(columns, self._reader.table.kinds)

    def _items(self, reader: RowFetcher, firsts: Rows) -> list[Any]:
        if self._format.is_tabular:
            batch, length = reader.arrow(self._spread(firsts), self._columns), self._length
            return [self._present(batch.slice(at, length)) for at in range(0, len(batch), length)]
        columns = self._prepare(reader.numpy(self._spread(firsts), self._columns))
        return list(map(self._format.finish, split_rows(columns, len(firsts))))


def _without_nulls(index: Any) -> Any:
    """Whatever lies under a null must pick no row."""
    if index.dtype.kind != "b" and np.ma.is_masked(index):
        raise IndexError("some of these row numbers are null: leave them out with `compressed()`")
    return index.filled(False)
