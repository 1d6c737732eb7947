"""Check HDF5's Fletcher-32 checksum, for many chunks at a time.

It is two sums modulo 65535: of a chunk's big-endian 16-bit words, and of their running totals. With the words
laid out as a table, both follow from the sums of its rows and of its columns.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from shardmill.storage.columns.arrays import Integers

CHECKSUM_BYTES = 4

_MODULUS = 65535
_ROW_PAIRS = 1024
_MOST_ROWS = 256  # That are summed at once, so that they stay in the cache for all their sums.


def holds(chunks: list[memoryview]) -> bool:
    """Tell whether each chunk ends with the checksum of the rest of it."""
    pairs = _tables([chunk[:-CHECKSUM_BYTES] for chunk in chunks])
    sums = _sums(pairs[:, :_MOST_ROWS])
    for top in range(_MOST_ROWS, pairs.shape[1], _MOST_ROWS):
        rows = pairs[:, top : top + _MOST_ROWS]
        sums[:, 1] += sums[:, 0] * 2 * rows[0].size
        sums = (sums + _sums(rows)) % _MODULUS
    stated = np.frombuffer(b"".join([chunk[-CHECKSUM_BYTES:] for chunk in chunks]), ">u2")
    # The words were read with their bytes swapped, which swaps those of the sums too.
    return not np.count_nonzero((sums.ravel() - stated) % _MODULUS)


def _tables(chunks: list[memoryview]) -> NDArray[np.uint32]:
    """Lay out chunks as tables of pairs of words. Zeros fill the first cells, where they change no sum."""
    longest = -(-max(map(len, chunks)) // 4)
    columns = min(longest, _ROW_PAIRS)
    size = 4 * columns * -(-longest // columns)
    padded = ((bytes(size - len(chunk) & ~1), chunk, bytes(len(chunk) % 2)) for chunk in chunks)
    pieces = [piece for each in padded for piece in each if piece]
    data = pieces[0] if len(pieces) == 1 else b"".join(pieces)
    return np.frombuffer(data, "<u4").reshape(len(chunks), -1, columns)


def _sums(pairs: NDArray[np.uint32]) -> Integers:
    """Return both sums of each table.

    Summing pairs spares widening the words. Where a sum overflows, that of the second words makes it good.
    """
    _, rows, columns = pairs.shape
    second = pairs >> 16
    both, seconds = (
        np.concatenate([np.add.reduce(words, axis, np.uint32) for axis in (1, 2)], 1)
        for words in (pairs, second)
    )
    both -= _MODULUS * seconds
    return np.concatenate([both, seconds[:, columns:]], 1) @ _weights(rows, columns)


@functools.lru_cache(maxsize=64)
def _weights(rows: int, columns: int) -> Integers:
    """How often the two sums count each column, each row, and then the second words of each row.

    A word is in the running totals of the rest of its row, and of all the rows after it.
    """
    total = np.repeat([0, 1, 0], [columns, rows, rows])
    running = [np.arange(columns, 0, -1) * 2, np.arange(rows)[::-1] * 2 * columns, np.full(rows, -1)]
    return np.column_stack([total, np.concatenate(running)])
