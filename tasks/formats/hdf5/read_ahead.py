"""Read rows in pieces that suit the file, and hand them on in pieces that suit the caller."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from shardmill.storage.columns.arrays import allocate
from shardmill.tasks.formats.hdf5.cells import is_variable
from shardmill.tasks.formats.hdf5.places import Chunked, Direct, Indirect, Place, decoded_whole, stored_dtype
from shardmill.tasks.readers.tree import Array

ReadRows: TypeAlias = Callable[[int, int], NDArray[Any]]

BAND_BYTES = 96 << 20  # For the decoded chunks of all the columns being read.


class _Sizes(NamedTuple):
    block: int  # What one column reads at once.
    heap_block: int  # Larger, since collections at the edges of a block are read again for the next.
    all_blocks: int
    extent: int  # The least that is worth a read of its own.


_LOCAL = _Sizes(256 << 10, 2 << 20, 32 << 20, 128 << 10)
_REMOTE = _Sizes(16 << 20, 16 << 20, 48 << 20, 1 << 20)


class Demand(NamedTuple):
    """The memory that one column would like for reading ahead. A band is the rows best read together."""

    row_bytes: int
    band_rows: int
    band_bytes: int  # Of the part that is asked for.
    chunk_bytes: int
    is_in_heap: bool


def demand_of(array: Array, place: Place, rows: range, *, is_remote: bool) -> Demand:
    shape, sizes = array.shape or (1,), _REMOTE if is_remote else _LOCAL
    row_bytes = max(1, array.nbytes // shape[0])
    dtype = stored_dtype(place.stored) if isinstance(place, Direct) else None
    cell_bytes = max(1, row_bytes // (math.prod(shape[1:]) or 1)) if dtype is None else dtype.itemsize
    band_rows, chunk = array.chunk_rows, decoded_whole(place)
    # Where the cells of a row lie apart, take enough rows that each read is long.
    if not chunk and isinstance(place, Chunked) and place.chunk[1:] != shape[1:]:
        band_rows = min(place.chunk[0], -(-sizes.extent // (math.prod(place.chunk[1:]) * cell_bytes)))
    elif not chunk and isinstance(place, Indirect) and place.is_transposed:
        band_rows = -(-sizes.extent // cell_bytes)
    is_in_heap = dtype is not None and is_variable(dtype)
    band_bytes = min(band_rows, len(rows)) * row_bytes
    return Demand(row_bytes, band_rows, band_bytes, math.prod(chunk) * cell_bytes, is_in_heap)


class Budget:
    """Shares memory among the columns that are being read at once."""

    def __init__(self, *, is_remote: bool) -> None:
        self._sizes = _REMOTE if is_remote else _LOCAL
        self._columns = self._band_bytes = 0

    def claim(self, demand: Demand, sign: int = 1) -> None:
        self._columns += sign
        self._band_bytes += sign * demand.band_bytes

    def release(self, demand: Demand) -> None:
        self.claim(demand, -1)

    def kept_rows(self, demand: Demand) -> int:
        """Choose how many rows of a band to keep. If that is not all, its chunks are decoded again."""
        # Decoding needs a whole chunk in memory anyway.
        passes = -(-self._band_bytes // max(BAND_BYTES, 2 * demand.chunk_bytes))
        if passes <= 1 or demand.band_bytes <= self._block_bytes(demand):
            return demand.band_rows
        return -(-demand.band_bytes // (demand.row_bytes * passes))

    def block_rows(self, demand: Demand, step: int) -> int:
        """Choose how many rows to convert at once: enough steps that a narrow column costs few calls."""
        return step * max(1, self._block_bytes(demand) // (step * demand.row_bytes))

    def _block_bytes(self, demand: Demand) -> int:
        wanted = self._sizes.heap_block if demand.is_in_heap else self._sizes.block
        return min(wanted, self._sizes.all_blocks // self._columns)


def blocks(read: ReadRows, rows: range, size: int, band_rows: int, kept_rows: int) -> Iterator[NDArray[Any]]:
    """Yield `rows`, `size` at a time, from reads that end where a band or the kept part of one does."""
    window: Any = None
    top = bottom = rows.start  # The rows that `window` holds.
    for start in rows[::size]:
        stop = min(start + size, rows.stop)
        block: Any = None
        filled = start
        while filled < stop:
            if filled == bottom:
                window = None  # Free it before the next is allocated.
                band = (stop - 1) // band_rows * band_rows
                edge = min(band + -(-(stop - band) // kept_rows) * kept_rows, band + band_rows)
                top, bottom = filled, min(edge, rows.stop)
                window = read(top, bottom)
            end = min(stop, bottom)
            piece = window[filled - top : end - top]
            # A view keeps the whole window alive for as long as the caller holds its rows.
            if len(piece) == stop - start and window.nbytes <= 2 * piece.nbytes:
                block = piece
            else:
                if block is None:
                    block = allocate((stop - start, *window.shape[1:]), window.dtype)
                _copy(block[filled - start : end - start], piece)
            filled = end
            del piece
        yield block


def _copy(target: NDArray[Any], source: NDArray[Any]) -> None:
    if target.dtype.names and not target.dtype.hasobject:  # NumPy would copy field by field.
        target, source = target.view(f"V{target.itemsize}"), source.view(f"V{source.itemsize}")
    target[...] = source
