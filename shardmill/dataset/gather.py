"""Read columns of fixed width from the memory maps straight into NumPy arrays.

Unlike `Addresses`, this makes no Arrow arrays, parses few blocks, and lets columns share calls.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from shardmill.dataset.addresses import Runs
from shardmill.dataset.maps import Maps
from shardmill.dataset.memory import CACHED_BYTES, copy_bits, copy_bytes, copy_words
from shardmill.dataset.paging import will_need
from shardmill.dataset.table import Columns, Rows, Table, interval_of
from shardmill.storage.columns import arrays
from shardmill.storage.columns.arrays import allocate
from shardmill.storage.columns.decode import Values, join_complex, set_real, to_numpy
from shardmill.storage.columns.types import Record, Scalar, Tensor, Type, arrow_type

_FEW_ROWS = 4096  # Up to here, a call for each column costs more than its copy, so columns share calls.
_FEW_BITS = 8  # Up to here, a row's bits are quickest to fetch one by one.
_MOST_LAYOUTS = 256
_FLOATS = (np.dtype("f4"), np.dtype("f8"))


class _Leaf(NamedTuple):
    """One buffer of values in each block."""

    number: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # Of a row.
    cells: int

    @property
    def bits(self) -> int:
        """Of each cell."""
        return 1 if self.dtype.kind == "b" else self.dtype.itemsize * 8


class _Scattered(NamedTuple):
    """Fetches a copy of any rows."""

    starts: arrays.Integers  # The address of each leaf of each row's block.
    within: arrays.Integers

    def __call__(self, leaf: _Leaf) -> NDArray[Any]:
        starts = self.starts[leaf.number]
        if leaf.dtype.kind != "b":
            return _copy(starts + self.within * (leaf.cells * leaf.dtype.itemsize), leaf)
        first = self.within * leaf.cells
        if leaf.cells <= _FEW_BITS:
            bits = np.frombuffer(copy_bits(starts, first, leaf.cells), np.uint8)
            cells = np.unpackbits(bits, count=len(first) * leaf.cells, bitorder="little")
            return cells.view(bool).reshape(-1, *leaf.shape)
        # A row may begin at any bit of a byte, so this can read one byte past its end.
        width = (leaf.cells + 14) // 8
        octets = copy_bytes(starts + (first >> 3), width).reshape(-1, width)
        shifts = sliding_window_view(np.unpackbits(octets, 1, bitorder="little").view(bool), leaf.cells, 1)
        return shifts[np.arange(len(first)), first & 7].reshape(-1, *leaf.shape)

    def numbers(self, leaves: list[int], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Copy leaves that hold one number in each row, all in one call. Each gives a row of the result."""
        return copy_words(self.starts[leaves], self.within, dtype)

    def complex(self, real: _Leaf, imag: _Leaf) -> NDArray[Any]:
        """Join complex parts a few rows at a time, so that the copy in between stays in the CPU's cache."""
        values = allocate((len(self.within), *real.shape), f"c{real.dtype.itemsize * 2}")
        width = real.cells * real.dtype.itemsize
        reals, imags = self.starts[[real.number, imag.number]] + self.within * width
        step = max(1, CACHED_BYTES // width)
        for rows in (slice(start, start + step) for start in range(0, len(values), step)):
            set_real(values[rows], _copy(reals[rows], real))
            values[rows].imag = _copy(imags[rows], imag)
        return values


class _Consecutive(NamedTuple):
    """Fetches a range of rows: as a view, if one block holds it."""

    pieces: list[tuple[pa.Buffer, list[int], int, int]]  # A part, its leaves' offsets, first row, row count.

    def __call__(self, leaf: _Leaf) -> NDArray[Any]:
        views = []
        for memory, offsets, first, count in self.pieces:
            at, skipped, cells = offsets[leaf.number], first * leaf.cells, count * leaf.cells
            if leaf.dtype.kind == "b":
                bits = pa.Array.from_buffers(pa.bool_(), cells, [None, memory], 0, at * 8 + skipped)
                views.append(arrays.unwrap(bits, bool))
            else:
                views.append(np.frombuffer(memory, leaf.dtype, cells, at + skipped * leaf.dtype.itemsize))
        if len(views) > 1:
            views = [np.concatenate(views, out=allocate((sum(map(len, views)),), leaf.dtype))]
        return views[0].reshape(-1, *leaf.shape) if leaf.shape else views[0]


_Build: TypeAlias = Callable[[_Scattered | _Consecutive], Values]


def _complex(real: _Leaf, imag: _Leaf, fetch: _Scattered | _Consecutive) -> NDArray[Any]:
    if isinstance(fetch, _Scattered) and real.dtype in _FLOATS:
        return fetch.complex(real, imag)
    return join_complex(fetch(real), fetch(imag))


def _copy(addresses: arrays.Integers, leaf: _Leaf) -> NDArray[Any]:
    return copy_bytes(addresses, leaf.cells * leaf.dtype.itemsize).view(leaf.dtype).reshape(-1, *leaf.shape)


class Gatherer:
    """Reads those of the columns that have a fixed width, in the blocks where they have no nulls."""

    def __init__(self, table: Table, columns: Columns) -> None:
        self._table = table
        self._leaves: list[_Leaf] = []
        self._builds: dict[str, _Build] = {}
        self._alike: dict[np.dtype[Any], dict[str, int]] = {}  # The leaves of plain columns, by name.
        for name in columns:
            if _is_fixed(table.kinds[name]):
                self._builds[name] = self._plan(table.kinds[name], ())
                if isinstance(table.kinds[name], Scalar) and (leaf := self._leaves[-1]).dtype.kind != "b":
                    self._alike.setdefault(leaf.dtype, {})[name] = leaf.number
        blocks = len(table.blocks.parts)
        self._seen = np.zeros(blocks, bool)
        self._direct = np.zeros((blocks, len(self._builds)), bool)
        self._wholly_direct: set[int] = set()  # Once it holds every block, reads skip their checks.
        self._offsets = np.zeros((len(self._leaves), blocks), np.int64)  # From the start of the part.
        # By snapshot, row count and header: the leaves' offsets from the header, and how far they reach.
        self._layouts: dict[tuple[str, int, bytes], tuple[arrays.Integers, int]] = {}
        self._bits = np.array([leaf.cells * leaf.bits for leaf in self._leaves], np.int64)

    def _plan(self, kind: Type, shape: tuple[int, ...]) -> _Build:
        if isinstance(kind, Tensor):
            return self._plan(kind.element, shape + kind.shape)
        if isinstance(kind, Record):
            fields = {name: self._plan(field, shape) for name, field in kind.fields}
            if not kind.is_complex:
                return lambda fetch: {name: build(fetch) for name, build in fields.items()}
            real, imag = self._leaves[-2:]
            return functools.partial(_complex, real, imag)
        leaf = _Leaf(len(self._leaves), _dtype(kind), shape, math.prod(shape))
        self._leaves.append(leaf)
        return lambda fetch: fetch(leaf)

    def will_read(self, maps: Maps, runs: Runs) -> list[str]:
        """Start reading some rows from the disk, and name the columns that this covers."""
        if not self._builds:
            return []
        if new := set(runs.blocks[~self._seen[runs.blocks]].tolist()):
            maps.will_parse(new)
            for block in new:
                self._survey(maps, block)
        leaves = self._offsets.take(runs.blocks, 1) + maps.addresses(self._table.blocks.parts[runs.blocks])
        bits = self._bits[:, None]
        will_need(leaves + bits * runs.starts // 8, leaves - (-bits * (runs.starts + runs.counts) // 8))
        direct = self._direct[runs.blocks]
        return [name for place, name in enumerate(self._builds) if direct[:, place].all()]

    def read(self, maps: Maps, rows: Rows) -> dict[str, Values]:
        """Read the columns that it can serve. `rows` is not empty, and every one of them exists."""
        if not self._builds:
            return {}
        blocks = self._table.blocks
        direct = [True] * len(self._builds)
        found: dict[str, Values] = {}
        fetch: _Scattered | _Consecutive
        if isinstance(rows, range):
            pieces = []
            for block, first, count in blocks.overlaps(rows):
                if not self._seen[block]:
                    self._survey(maps, block)
                memory = maps.memory(blocks.parts.item(block))
                pieces.append((memory, self._offsets[:, block].tolist(), first, count))
                if block not in self._wholly_direct:
                    direct = list(map(min, direct, self._direct[block].tolist()))
            fetch = _Consecutive(pieces)
        else:
            held = interval_of(blocks.edges, rows)
            if len(self._wholly_direct) < len(self._seen):
                for block in set(held[~self._seen[held]].tolist()):
                    self._survey(maps, block)
                direct = self._direct[held].all(0).tolist()
            starts = self._offsets.take(held, 1) + maps.addresses(blocks.parts[held])
            fetch = _Scattered(starts, rows - blocks.edges[held])
            if len(rows) <= _FEW_ROWS and all(direct):
                for dtype, leaves in self._alike.items():
                    found.update(zip(leaves, fetch.numbers(list(leaves.values()), dtype), strict=True))
        builds = itertools.compress(self._builds.items(), direct)
        return found | {name: build(fetch) for name, build in builds if name not in found}

    def _survey(self, maps: Maps, block: int) -> None:
        """Find a block's buffers. Most blocks have the same header as another, and so need no parsing."""
        blocks, header = self._table.blocks, maps.header(block)
        memory, rows = (
            maps.memory(blocks.parts.item(block)),
            blocks.edges.item(block + 1) - blocks.edges.item(block),
        )
        start = header.address - memory.address
        key = self._table.snapshot_of(block).identity, rows, header.to_pybytes()
        offsets, reach = self._layouts.get(key, (None, 0))
        if offsets is not None and not start % 8 and start + reach < memory.size - 1:
            self._offsets[:, block], self._direct[block] = start + offsets, True
            maps.count_as_read(block)
        else:
            self._parse(maps, block)
            if self._direct[block].all() and not start % 8:
                offsets = self._offsets[:, block] - start
                if len(self._layouts) < _MOST_LAYOUTS and offsets.min() > 0:
                    self._layouts[key] = offsets, (offsets - (-rows * self._bits // 8)).max()
        self._seen[block] = True
        if self._direct[block].all():
            self._wholly_direct.add(block)

    def _parse(self, maps: Maps, block: int) -> None:
        """Find the leaves of a block. Only one that lies within its part, with a byte to spare, is direct."""
        table, leaves = self._table, iter(self._leaves)
        memory, stored = maps.memory(table.blocks.parts.item(block)), table.snapshot_of(block).kinds
        batch = maps.batch(block, tuple(self._builds))
        for place, name in enumerate(self._builds):
            column = batch[name] if stored.get(name) == table.kinds[name] else None
            direct = True
            for values, leaf in zip(_flat_arrays(column, table.kinds[name]), leaves, strict=False):
                if values is None or values.offset:
                    direct = False
                    continue
                offset = self._offsets[leaf.number, block] = values.buffers()[1].address - memory.address
                direct &= 0 <= offset < memory.size - 1 - len(batch) * leaf.cells * leaf.bits / 8
                direct &= not offset % leaf.dtype.itemsize
            self._direct[block, place] = direct


@functools.lru_cache(maxsize=256)
def _dtype(kind: Type) -> np.dtype[Any]:
    empty = to_numpy(pa.nulls(0, arrow_type(kind)), kind)
    return np.dtype(object) if isinstance(empty, dict) else empty.dtype


def _is_fixed(kind: Type) -> bool:
    """Tell whether NumPy reads every row of the type from bytes of one length, as they lie."""
    if isinstance(kind, Tensor):
        return _is_fixed(kind.element)
    if isinstance(kind, Record):
        is_pair = kind.is_complex and _dtype(kind).kind != "c"
        return bool(kind.fields) and not is_pair and all(_is_fixed(field) for _, field in kind.fields)
    return isinstance(kind, Scalar) and _dtype(kind).kind != "O" and not pa.types.is_date32(kind.arrow)


def _flat_arrays(column: pa.Array | None, kind: Type) -> Iterator[pa.Array | None]:
    """Yield the values of each leaf, or None if there are nulls on the way down to it."""
    column = None if column is None or column.null_count else column
    if isinstance(kind, Tensor):
        values = None if column is None else arrays.fixed_values(column, len(kind.shape))
        yield from _flat_arrays(values, kind.element)
    elif isinstance(kind, Record):
        for place, (_, field) in enumerate(kind.fields):
            yield from _flat_arrays(None if column is None else column.field(place), field)
    else:
        yield column
