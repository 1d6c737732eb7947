"""Read rows in pieces that suit the file, and hand them on in pieces that suit the caller."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from shardmill.tasks.sources.hdf5.buffers import allocate

ReadRows: TypeAlias = Callable[[int, int], NDArray[Any]]

BAND_BYTES = 128 << 20  # For the decoded chunks of all the columns being read.
_BLOCK_BYTES = 24 << 20  # For reading ahead in all of them.


class Demand(NamedTuple):
    """What one column would like to hold. A band is the chunks that cover the same rows."""

    row_bytes: int
    band_rows: int
    chunk_bytes: int
    block_bytes: int


class Budget:
    """Shares memory among the columns that are being read at once."""

    def __init__(self) -> None:
        self._columns = self._band_bytes = 0

    def claim(self, demand: Demand, sign: int = 1) -> None:
        self._columns += sign
        self._band_bytes += sign * demand.band_rows * demand.row_bytes

    def release(self, demand: Demand) -> None:
        self.claim(demand, -1)

    def band_rows(self, demand: Demand) -> int:
        """How many rows of a band to keep. Fewer than it has means decoding its chunks again."""
        # Decoding needs a whole chunk in memory anyway.
        passes = -(-self._band_bytes // max(BAND_BYTES, 2 * demand.chunk_bytes))
        return -(-demand.band_rows // max(passes, 1))

    def block_rows(self, demand: Demand, step: int) -> int:
        """How many rows to convert at once: enough steps that a narrow column costs few calls."""
        size = min(demand.block_bytes, _BLOCK_BYTES // self._columns)
        return step * max(1, size // max(1, step * demand.row_bytes))


def blocks(read: ReadRows, rows: range, size: int, band_rows: int, kept_rows: int) -> Iterator[NDArray[Any]]:
    """`rows`, `size` at a time, from reads that end where a band or the kept part of one does."""
    window: Any = None
    top = bottom = rows.start  # The rows that `window` holds.
    for start in rows[::size]:
        stop = min(start + size, rows.stop)
        block, filled = None, start
        while filled < stop:
            if filled == bottom:
                window = None  # Free it before the next is allocated.
                band = (stop - 1) // band_rows * band_rows
                edge = min(band + -(-(stop - band) // kept_rows) * kept_rows, band + band_rows)
                top, bottom = filled, min(edge, rows.stop)
                window = read(top, bottom)
            if (top, bottom) == (start, stop):
                block, window, filled = window, None, stop
                break
            # A view would keep the whole window alive for as long as the caller holds its rows.
            if block is None:
                block = allocate((stop - start, *window.shape[1:]), window.dtype)
            end = min(stop, bottom)
            _copy(block[filled - start : end - start], window[filled - top : end - top])
            filled = end
        assert block is not None
        yield block


def _copy(target: NDArray[Any], source: NDArray[Any]) -> None:
    if target.dtype.names and not target.dtype.hasobject:  # NumPy would copy field by field.
        target, source = target.view(f"V{target.itemsize}"), source.view(f"V{source.itemsize}")
    target[...] = source
