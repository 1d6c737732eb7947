"""Where a column's buffers lie in each of many blocks, so that rows of any type are copied in a few calls.

Arrow's own `take` needs a call for each block, or else a copy of all of them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.dataset.memory import copy_bits, copy_bytes
from shardmill.dataset.offsets import offset_dtype
from shardmill.dataset.table import Rows, as_array, expanded, interval_of
from shardmill.storage.columns import arrays
from shardmill.storage.columns.arrays import Integers, offsets_of

_LONG_RUN = 8  # Shorter runs are quicker to copy a row at a time,
_LONG_UNEVEN_RUN = 32  # and so are these, if their lengths differ.
_FEW_ROWS = 512  # Looking for runs among fewer costs more than it saves.
_ONE_ZERO = pa.py_buffer(np.zeros(1, np.int64))


class Runs(NamedTuple):
    """Runs of consecutive rows, or of a column's elements. None leaves its block."""

    blocks: Integers
    starts: Integers  # Within the block.
    counts: Integers | int = 1  # One number for all, or one for each.

    @classmethod
    def of(cls, rows: Rows, edges: Integers, held: Rows | None = None) -> "Runs":
        """Place rows, in their order, in the blocks between `edges`. Those have all rows, or only `held`."""
        firsts = long_runs(rows := as_array(rows))
        starts = rows if firsts is None else rows[firsts[:-1]]
        if held is not None:
            starts = starts - held.start if isinstance(held, range) else held.searchsorted(starts)
        if firsts is not None:
            return cls.between(starts, starts + np.diff(firsts), edges)
        blocks = interval_of(edges, starts)
        return cls(blocks, starts - edges[blocks])

    @classmethod
    def between(cls, starts: Integers, stops: Integers, edges: Integers) -> "Runs":
        """Place ranges of rows, dividing those that cross from one block to the next."""
        blocks = interval_of(edges, starts)
        if (stops > edges[blocks + 1]).any():
            pieces = interval_of(edges, stops - 1) + 1 - blocks
            blocks = expanded(blocks, pieces)
            starts = np.maximum(starts.repeat(pieces), edges[blocks])
            stops = np.minimum(stops.repeat(pieces), edges[blocks + 1])
        counts = stops - starts
        return cls(blocks, starts - edges[blocks], counts.item(0) if (counts == counts[0]).all() else counts)

    @property
    def total(self) -> int:
        return len(self.blocks) * self.counts if isinstance(self.counts, int) else int(self.counts.sum())

    def singly(self) -> "Runs":
        """Make a run of each row."""
        if isinstance(self.counts, int) and self.counts == 1:
            return self
        counts = np.zeros_like(self.starts) + self.counts
        return Runs(self.blocks.repeat(counts), expanded(self.starts, counts))


def long_runs(rows: Integers) -> Integers | None:
    """Return the edges of the runs among some rows, if they are long enough to be copied whole."""
    if len(rows) < _FEW_ROWS:
        return None
    breaks = np.flatnonzero(rows[1:] - rows[:-1] != 1)
    if len(rows) < _LONG_RUN * (len(breaks) + 1):
        return None
    edges = np.concatenate([[0], breaks + 1, [len(rows)]])
    is_even = not np.diff(edges, 2).any()
    return edges if is_even or len(rows) >= _LONG_UNEVEN_RUN * len(breaks) else None


class Addresses:
    """One level of a column: its own buffers in each block, and its `children`. Threads may share it."""

    def __init__(self, arrow: pa.DataType, blocks: int) -> None:
        self.arrow = arrow
        self.known = np.zeros(blocks, bool)
        self._storage = arrow = arrow.storage_type if isinstance(arrow, pa.BaseExtensionType) else arrow
        self._offset_dtype = offset_dtype(arrow)
        self._is_struct, self._is_dictionary = pa.types.is_struct(arrow), pa.types.is_dictionary(arrow)
        self._size = arrow.list_size if pa.types.is_fixed_size_list(arrow) else None
        self._bits = _bit_width(arrow)
        is_known = self._is_struct or self._bits or self._offset_dtype or self._size is not None
        # Blocks of a rare type, such as a union, are simply kept and sliced.
        self._arrays: dict[int, pa.Array] | None = None if is_known else {}
        inner = [arrow.field(place).type for place in range(arrow.num_fields if is_known else 0)]
        inner = [arrow.value_type] if self._is_dictionary else inner
        self.children = [Addresses(each, blocks) for each in inner]
        self._buffers = np.zeros((3, blocks), np.int64)  # 0 stands for an absent or empty buffer.
        self._firsts = np.zeros(blocks, np.int64)  # Each array's own `offset`.
        self._is_sliced = self._has_nulls = False
        self._labels: pa.Array | None = None  # A dictionary's, while every block has the same.
        self._shares_labels = True
        self._kept: list[pa.Buffer] = []

    def add(self, block: int, array: pa.Array, mapped: pa.Buffer | None = None) -> None:
        """Note where a validated block lies. Its buffers are kept alive, unless they are part of `mapped`."""
        array = array.storage if isinstance(array, pa.ExtensionArray) else array
        if self._arrays is not None:
            self._arrays[block] = array
        else:
            self._add_buffers(block, array, mapped)
        if self._is_dictionary:
            labels = array.dictionary
            self._labels = labels if self._labels is None else self._labels
            if self._shares_labels and not labels.equals(self._labels):
                self._shares_labels = False  # Never set to True, which could undo another thread's finding.
            self.children[0].add(block, labels, mapped)
        else:
            for place, child in enumerate(self.children):
                child.add(block, array.field(place) if self._is_struct else array.values, mapped)
        self.known[block] = True

    def _add_buffers(self, block: int, array: pa.Array, mapped: pa.Buffer | None) -> None:
        if self._offset_dtype and not len(array):
            # An empty list's run still looks up one offset here, which Arrow may leave out and never checks.
            self._buffers[1, block] = _ONE_ZERO.address
            return
        for place, buffer in enumerate(array.buffers()[: self._storage.num_buffers]):
            if buffer and (place or array.null_count):
                self._buffers[place, block] = buffer.address
                if mapped is None or not 0 <= buffer.address - mapped.address < mapped.size:
                    self._kept.append(buffer)
        if array.offset:
            self._firsts[block], self._is_sliced = array.offset, True
        if array.null_count:
            self._has_nulls = True

    def take(self, runs: Runs) -> pa.Array:
        """Copy some rows, all of whose blocks have been added."""
        if not (total := runs.total) or pa.types.is_null(self.arrow):
            return pa.nulls(total, self.arrow)
        if self._arrays is not None:
            pieces = zip(*(each.tolist() for each in np.broadcast_arrays(*runs)), strict=True)
            taken = pa.concat_arrays([self._arrays[block].slice(at, count) for block, at, count in pieces])
        elif self._is_dictionary:
            taken = self._take_labelled(runs)
        else:
            taken = self._take_buffers(runs, total)
        return taken if self.arrow is self._storage else pa.ExtensionArray.from_storage(self.arrow, taken)

    def _take_buffers(self, runs: Runs, total: int) -> pa.Array:
        buffers, inner = [self._validity(runs)], runs
        if self._bits:
            buffers.append(self._copy(1, self._own(runs), self._bits))
        elif self._offset_dtype:
            inner = self.inner(runs)
            rows = runs.singly()
            offsets = offsets_of(np.asarray((inner if rows is runs else self.inner(rows)).counts))
            if offsets[-1] > np.iinfo(self._offset_dtype).max:
                raise pa.ArrowCapacityError(f"so many rows of {self.arrow} do not fit in one array")
            buffers.append(pa.py_buffer(offsets.astype(self._offset_dtype, copy=False)))
            if not self.children:
                buffers.append(self._copy(2, inner, 8))
        else:
            inner = self.inner(runs)
        children = [child.take(inner) for child in self.children] or None
        return pa.Array.from_buffers(self._storage, total, buffers, children=children)

    def _take_labelled(self, runs: Runs) -> pa.Array:
        buffers = [self._validity(runs), self._copy(1, self._own(runs), self._bits)]
        codes = pa.Array.from_buffers(self._storage.index_type, runs.total, buffers)
        if self._shares_labels:
            return pa.DictionaryArray.from_buffers(self._storage, len(codes), buffers, self._labels)
        # Each block has labels of its own, as `_source` has, so the rows' labels are numbered again.
        present = arrays.unwrap(codes.is_valid(), bool)
        places = arrays.unwrap(codes, codes.type.to_pandas_dtype())[present].astype(np.int64)
        found = self.children[0].take(Runs(runs.singly().blocks[present], places)).dictionary_encode()
        numbers = np.zeros(len(codes), codes.type.to_pandas_dtype())
        numbers[present] = arrays.unwrap(found.indices, np.int32)
        buffers[1] = pa.py_buffer(numbers)
        return pa.DictionaryArray.from_buffers(self._storage, len(codes), buffers, found.dictionary)

    def inner(self, runs: Runs) -> Runs:
        """Return where some rows lie in this level's children, or in the bytes of its text."""
        if self._is_struct:  # Each field has been sliced as the struct was.
            return runs
        blocks, starts, counts = self._own(runs)
        if self._size is not None:
            return Runs(blocks, starts * self._size, counts * self._size)
        assert self._offset_dtype
        width = self._offset_dtype.itemsize
        addresses = self._buffers[1].take(blocks) + starts * width
        firsts, lasts = (
            copy_bytes(at, width).view(self._offset_dtype).astype(np.int64, copy=False)
            for at in (addresses, addresses + counts * width)
        )
        return Runs(blocks, firsts, lasts - firsts)

    def extents(self, runs: Runs) -> Iterator[tuple[Integers, Integers]]:
        """Yield the addresses between which some rows have their bytes, for each buffer."""
        if self._arrays is not None:
            return
        if self._has_nulls:
            yield self._extent(0, self._own(runs), 1)
        if self._bits:
            yield self._extent(1, self._own(runs), self._bits)
            return
        inner = self.inner(runs)
        if self._offset_dtype and not self.children:
            yield self._extent(2, inner, 8)
        for child in self.children:
            yield from child.extents(inner)

    def _own(self, runs: Runs) -> Runs:
        """Count from the start of this level's buffers, and not from that of an array that was sliced."""
        return runs._replace(starts=runs.starts + self._firsts[runs.blocks]) if self._is_sliced else runs

    def _extent(self, place: int, runs: Runs, bits: int) -> tuple[Integers, Integers]:
        addresses = self._buffers[place].take(runs.blocks)
        stops = addresses - (-(runs.starts + runs.counts) * bits // 8)
        return addresses + runs.starts * bits // 8, np.where(addresses, stops, 0)

    def _copy(self, place: int, runs: Runs, bits: int) -> pa.Buffer:
        addresses = self._buffers[place].take(runs.blocks)
        if bits == 1:
            return copy_bits(addresses, runs.starts, runs.counts)
        return pa.py_buffer(copy_bytes(addresses + runs.starts * (bits // 8), runs.counts * (bits // 8)))

    def _validity(self, runs: Runs) -> pa.Buffer | None:
        if not self._has_nulls:
            return None
        blocks, starts, counts = self._own(runs)
        addresses = self._buffers[0].take(blocks)
        if (has_none := addresses == 0).all():
            return None
        all_valid = np.full(np.max(counts) // 8 + 1, 255, np.uint8)
        addresses[has_none] = all_valid.ctypes.data
        return copy_bits(addresses, np.where(has_none, 0, starts), counts)


def _bit_width(arrow: pa.DataType) -> int:
    """Return the width of a flat type's values or of a dictionary's indices, and 0 for any other type."""
    try:
        return 0 if arrow.num_fields else arrow.bit_width
    except ValueError:
        return 0


def addresses_of(blocks: list[pa.Array]) -> Addresses:
    """Note where some arrays of one type lie, and keep them alive."""
    found = Addresses(blocks[0].type, len(blocks))
    for block, array in enumerate(blocks):
        found.add(block, array)
    return found
