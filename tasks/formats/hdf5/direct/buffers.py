"""Memory for values, and reading scattered bytes into it."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardmill.storage.columns.arrays import Integers, allocate, offsets_of
from shardmill.storage.stores import Blob

Octets: TypeAlias = NDArray[np.uint8]

_T = TypeVar("_T")


def allocate_octets(*shape: int) -> Octets:
    return allocate(shape, np.uint8)


def read_extents(blob: "Blob | Prefetched", offsets: Integers, sizes: Integers) -> Octets:
    """Read ranges of a file into one array, back to back. Neighbours are read in one call."""
    if len(offsets) and (offsets.min() < 0 or sizes.min() < 0 or (sizes > blob.size - offsets).any()):
        raise EOFError("data lies past its end")
    edges = offsets_of(sizes)
    octets = allocate_octets(int(edges[-1]))
    if not len(octets):
        return octets
    firsts = np.append(0, np.flatnonzero(offsets[1:] != offsets[:-1] + sizes[:-1]) + 1)
    starts, bounds = offsets[firsts].tolist(), np.append(edges[firsts], edges[-1])
    whole, lows = octets.data, bounds.tolist()
    targets = map(whole.__getitem__, map(slice, lows, lows[1:]))
    if blob.path is None:
        for target, data in zip(targets, blob.read_ranges(starts, np.diff(bounds).tolist()), strict=True):
            target[:] = data
    else:
        for target, start in zip(targets, starts, strict=True):
            blob.read_into(target, start)
    return octets


def read_pieces(blob: "Prefetched", offsets: list[int], sizes: list[int]) -> list[bytes | memoryview]:
    """Read ranges of a file, each into its own buffer. If little lies between them, one call does it."""
    ends = list(map(operator.add, offsets, sizes))
    start, stop = min(offsets), max(ends)
    if start < 0 or stop > blob.size:
        raise EOFError("data lies past its end")
    if blob.path is None or stop - start > 2 * sum(sizes):
        return list(blob.read_ranges(offsets, sizes))
    span = allocate_octets(stop - start).data
    blob.read_into(span, start)
    return [span[offset - start : end - start] for offset, end in zip(offsets, ends, strict=True)]


def remember(cache: dict[Any, _T], key: object, value: _T, limit: int) -> _T:
    """Store a value in a bounded cache, and return it.

    A cache on a method would tie its object into a cycle, and cost more to set up than a small file.
    """
    if len(cache) >= limit:
        cache.clear()
    cache[key] = value
    return value


class Prefetched:
    """A file that can keep one range in memory, so that reads within it cost no request."""

    def __init__(self, blob: Blob) -> None:
        self._blob, self.size, self.path = blob, blob.size, blob.path
        self.read_into = blob.read_into
        self._start, self._data = 0, memoryview(b"")

    def hold(self, start: int, stop: int) -> None:
        self._start, self._data = start, allocate_octets(stop - start).data
        self._blob.read_into(self._data, start)

    def read_ranges(self, offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[bytes | memoryview]:
        if not self._data:
            return self._blob.read_ranges(offsets, sizes)
        ranges = [(offset - self._start, size) for offset, size in zip(offsets, sizes, strict=True)]
        held = [
            self._data[at : at + size] if 0 <= at <= len(self._data) - size else None for at, size in ranges
        ]
        missing = [place for place, piece in enumerate(held) if piece is None]
        fetched = self._blob.read_ranges([offsets[n] for n in missing], [sizes[n] for n in missing])
        return (next(fetched) if piece is None else piece for piece in held)
