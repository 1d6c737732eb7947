"""Ask the system to read just the needed pages of a memory map, many at once.

Left alone, it would read them one fault at a time, each with hundreds of kilobytes around it.
"""

import ctypes
import mmap
import resource

import numpy as np
from numpy.typing import ArrayLike

from shardmill.storage.columns.arrays import offsets_of

# For one call, Linux reads no more than the device's limit, which may be as low as the first of these.
# Calls are therefore that far apart, but each asks for more, as larger reads are quicker.
_ADVICE_BYTES, _MOST_ADVICE_BYTES = 128 << 10, 4 << 20
_QUIET_READS = 8

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def will_need(starts: ArrayLike, stops: ArrayLike) -> None:
    """Start reading the pages between these pairs of addresses, and do not wait for them."""
    first, last = np.asarray(starts, np.int64).ravel(), np.asarray(stops, np.int64).ravel()
    if not len(order := np.flatnonzero(first < last)):
        return
    order = order[first[order].argsort()]
    first, last = first[order] & -mmap.PAGESIZE, np.maximum.accumulate(last[order])
    breaks = np.flatnonzero(first[1:] >= last[:-1] + mmap.PAGESIZE)
    first, last = first[np.append(0, breaks + 1)], last[np.append(breaks, -1)]
    calls = -((first - last) // _ADVICE_BYTES)
    edges = offsets_of(calls)
    addresses = np.repeat(first - edges[:-1] * _ADVICE_BYTES, calls) + np.arange(edges[-1]) * _ADVICE_BYTES
    sizes = (np.repeat(last, calls) - addresses).clip(max=_MOST_ADVICE_BYTES)
    for address, size in zip(addresses.tolist(), sizes.tolist(), strict=True):
        _madvise(address, size, mmap.MADV_WILLNEED)


class DiskWatch:
    """Tells whether reads come from the disk. Advice costs a call a row, which data in memory must not pay.

    It goes by the process's own counters, as `mincore` tells nothing of files that another user owns.
    """

    def __init__(self) -> None:
        self._count, self._quiet_reads = -1, 0

    def is_cold(self) -> bool:
        """Tell whether the process has read from a disk during the last few calls."""
        usage = resource.getrusage(resource.RUSAGE_SELF)
        count = usage.ru_inblock + usage.ru_majflt
        self._count, self._quiet_reads = count, self._quiet_reads + 1 if count == self._count else 0
        return self._quiet_reads < _QUIET_READS
