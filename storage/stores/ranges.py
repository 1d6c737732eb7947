"""Read a file for which every request is slow, in few requests and without fetching much that is unwanted."""

from __future__ import annotations

import bisect
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, cast

from shardmill.storage.stores.base import Blob, R, T
from shardmill.storage.stores.cursor import Cursor

BLOCK_BYTES = 16 << 10  # The least that a small read fetches.
_REQUEST_BYTES = 4 << 20
_WINDOW_BYTES = 32 << 20  # Fetched at once.
_CACHE_BYTES = 32 << 20
_SPECULATIVE_BYTES = 16 << 20  # Of gaps, fetched in the hope that a later read will want them.
_LARGEST_GAP = 768 << 10  # Fetching more than this takes longer than another request.
_WANTED_PER_WASTED = 8  # So many bytes that are wanted may bring one that is not.
_THREADS = 16

Range = tuple[int, int]


def concurrently(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map a function in threads. None outlives the call, so that the process may fork afterwards."""
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(function, items))


class _BlockCache:
    """Keeps fetched blocks that hold more than was asked for. The oldest are dropped first."""

    def __init__(self) -> None:
        self._blocks: dict[int, memoryview] = {}
        self._starts: list[int] = []
        self._nbytes = 0
        self._lock = threading.Lock()  # pyarrow reads from several threads.

    def add(self, start: int, data: memoryview) -> None:
        with self._lock:
            if start in self._blocks:
                self._drop(start)
            self._blocks[start] = data
            self._nbytes += len(data)
            bisect.insort(self._starts, start)
            while self._nbytes > _CACHE_BYTES:
                self._drop(next(iter(self._blocks)))

    def _drop(self, start: int) -> None:
        self._nbytes -= len(self._blocks.pop(start))
        del self._starts[bisect.bisect_left(self._starts, start)]

    def prefix(self, start: int, stop: int) -> list[memoryview]:
        """Return as much of the start of this range as is held."""
        pieces = []
        with self._lock:
            while index := bisect.bisect_right(self._starts, start):
                first = self._starts[index - 1]
                if not (piece := self._blocks[first][start - first : stop - first]):
                    break
                pieces.append(piece)
                start += len(piece)
        return pieces


def _length(pieces: list[memoryview]) -> int:
    return sum(map(len, pieces))


def _fill(buffer: memoryview, pieces: list[memoryview]) -> memoryview:
    """Copy pieces to the start of a buffer, and return the rest of it."""
    for piece in pieces:
        buffer[: len(piece)], buffer = piece, buffer[len(piece) :]
    return buffer


def _plan_requests(ranges: list[Range], allowance: int) -> tuple[list[Range], int]:
    """Return the requests that cover sorted ranges, and how many bytes of gaps they cover too.

    They cover each gap that is small beside the range after it, and up to `allowance` bytes of other gaps.
    """
    runs: list[list[int]] = []
    gaps = 0
    for start, stop in ranges:
        gap = start - runs[-1][1] if runs else _LARGEST_GAP + 1
        cost = gap if gap * _WANTED_PER_WASTED > stop - start else 0
        if gap > _LARGEST_GAP or cost > allowance:
            runs.append([start, stop])
            continue
        if gap > 0:
            allowance -= cost
            gaps += gap
        runs[-1][1] = max(runs[-1][1], stop)
    requests: list[Range] = []
    for start, stop in runs:
        count = max(1, round((stop - start) / _REQUEST_BYTES))
        requests += itertools.pairwise(start + (stop - start) * n // count for n in range(count + 1))
    return requests, gaps


class RemoteBlob(Blob):
    """A file that is read by range requests. Nearby ranges share one, and the gaps between them are kept.

    Where the chunks of several arrays alternate, the gaps of one array are thus the reads of the next.
    """

    def __init__(self, size: int, head: memoryview, fetch: Callable[[int, int], memoryview]) -> None:
        self.size, self._fetch = size, fetch
        self._cache = _BlockCache()
        self._cache.add(0, head)
        self._gap_bytes = self._reused_bytes = 0
        self._last_block = range(len(head))

    def read_into(self, buffer: memoryview, offset: int) -> None:
        for at in range(0, buffer.nbytes, _WINDOW_BYTES):
            target = buffer[at : at + _WINDOW_BYTES]
            (pieces,) = self._gather([(offset + at, offset + at + target.nbytes)])
            _fill(target, pieces)

    def read_ranges(self, offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[bytes | memoryview]:
        ranges = zip(offsets, sizes, itertools.accumulate(sizes, initial=0), strict=False)
        for _, window in itertools.groupby(ranges, lambda item: item[2] // _WINDOW_BYTES):
            for pieces in self._gather([(int(offset), int(offset + size)) for offset, size, _ in window]):
                yield pieces[0] if len(pieces) == 1 else b"".join(pieces)

    def _gather(self, ranges: list[Range]) -> list[list[memoryview]]:
        """Return the pieces that make up each range, fetching those that are not cached."""
        self._check_end(max(stop for _, stop in ranges))
        held = [self._cache.prefix(*wanted) for wanted in ranges]
        missing = [(start + _length(head), stop) for (start, stop), head in zip(ranges, held, strict=True)]
        missed = sorted(rest for rest in missing if rest[0] < rest[1])
        # If an earlier read's gaps held some of these ranges, their own gaps have been read already.
        requests, gaps = _plan_requests(missed, self._allowance() if len(missed) == len(ranges) else 0)
        self._gap_bytes += gaps
        self._reused_bytes += sum(map(_length, held))
        bodies = concurrently(lambda request: self._fetch(*request), requests)
        starts = [start for start, _ in requests]

        def cut(start: int, stop: int) -> list[memoryview]:
            numbers = range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop))
            return [bodies[n][max(0, start - starts[n]) : stop - starts[n]] for n in numbers if start < stop]

        for start, body in zip(starts, bodies, strict=True) if gaps else ():
            self._cache.add(start, body)
        return [head + cut(*rest) for head, rest in zip(held, missing, strict=True)]

    def _allowance(self) -> int:
        """Return how many bytes of gaps the next read may fetch: plenty, while nearly all get used."""
        unused = self._gap_bytes - self._reused_bytes
        if self._gap_bytes and unused * _WANTED_PER_WASTED <= self._reused_bytes:
            return _SPECULATIVE_BYTES
        return max(0, min(self.size // _WANTED_PER_WASTED, _SPECULATIVE_BYTES) - max(0, unused))

    def _read_cached(self, buffer: memoryview, offset: int) -> None:
        """Fetch a block around a small read. Blocks grow for as long as the reads stay close together."""
        held = self._cache.prefix(offset, offset + buffer.nbytes)
        buffer, offset = _fill(buffer, held), offset + _length(held)
        last = self._last_block
        is_close = last.start <= offset < last.stop + min(len(last), 4 * BLOCK_BYTES)
        size = min(2 * len(last), _REQUEST_BYTES) if is_close else BLOCK_BYTES
        if buffer.nbytes > max(size, 16 * BLOCK_BYTES):
            self.read_into(buffer, offset)
        elif buffer.nbytes:
            block = self._fetch(offset, min(offset + max(size, buffer.nbytes), self.size))
            self._last_block = range(offset, offset + len(block))
            self._cache.add(offset, block)
            buffer[:] = block[: buffer.nbytes]

    def stream(self) -> BinaryIO:
        # No buffer is added, since it would fetch bytes that nobody asked for.
        return cast(BinaryIO, Cursor(self._read_cached, self.size))

    def close(self) -> None:
        self._cache = _BlockCache()
