"""Read a file for which every request is slow, in few requests and without fetching much that is unwanted."""

from __future__ import annotations

import bisect
import io
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, BinaryIO, cast

from shardmill.storage.stores.base import Blob, R, T

if TYPE_CHECKING:
    import pyarrow as pa

BLOCK_BYTES = 16 << 10  # The least that a small read fetches.
_REQUEST_BYTES = 4 << 20
_WINDOW_BYTES = 32 << 20  # Fetched at once.
_SPARE_BYTES = 16 << 20
_LARGEST_GAP = 1 << 20  # Fetching more than this takes longer than another request.
_WASTE = 10  # One byte of gaps may be fetched for every so many that are asked for.
_THREADS = 16

Range = tuple[int, int]


def concurrently(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """No thread outlives the call, so that the process may fork afterwards."""
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(function, items))


class _Spares:
    """Bytes that were fetched without being asked for. The oldest are dropped first."""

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
            while self._nbytes > _SPARE_BYTES:
                self._drop(next(iter(self._blocks)))

    def _drop(self, start: int) -> None:
        self._nbytes -= len(self._blocks.pop(start))
        del self._starts[bisect.bisect_left(self._starts, start)]

    def prefix(self, start: int, stop: int) -> memoryview:
        """As much of the start of this range as one block holds."""
        with self._lock:
            if index := bisect.bisect_right(self._starts, start):
                first = self._starts[index - 1]
                return self._blocks[first][start - first : stop - first]
        return memoryview(b"")


def _plan(ranges: list[Range], allowance: int) -> tuple[list[Range], list[Range]]:
    """The requests that cover sorted ranges, and the gaps, up to `allowance` bytes, that they cover too."""
    runs: list[list[int]] = []
    gaps = []
    for start, stop in ranges:
        if not runs or (gap := start - runs[-1][1]) > min(_LARGEST_GAP, allowance):
            runs.append([start, stop])
            continue
        if gap > 0:
            allowance -= gap
            gaps.append((runs[-1][1], start))
        runs[-1][1] = max(runs[-1][1], stop)
    requests: list[Range] = []
    for start, stop in runs:
        count = max(1, round((stop - start) / _REQUEST_BYTES))
        requests += itertools.pairwise(start + (stop - start) * n // count for n in range(count + 1))
    return requests, gaps


class RemoteBlob(Blob):
    """Nearby ranges share a request, and the gaps between them are kept.

    Where the chunks of several arrays alternate, the gaps of one array are thus the reads of the next.
    """

    path = None

    def __init__(self, size: int, head: memoryview, fetch: Callable[[int, int], memoryview]) -> None:
        self.size, self._fetch = size, fetch
        self._spares = _Spares()
        self._spares.add(0, head)
        self._credit = min(size // 8, _REQUEST_BYTES)  # For gaps that a later read may want, and repay.
        self._last_block = range(len(head))

    def read_into(self, buffer: memoryview, offset: int) -> None:
        for at in range(0, buffer.nbytes, _WINDOW_BYTES):
            target = buffer[at : at + _WINDOW_BYTES]
            (pieces,) = self._gather([(offset + at, offset + at + target.nbytes)])
            for piece in pieces:
                target[: len(piece)], target = piece, target[len(piece) :]

    def read_ranges(self, offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[bytes | memoryview]:
        ranges = zip(offsets, sizes, itertools.accumulate(sizes, initial=0), strict=False)
        for _, window in itertools.groupby(ranges, lambda item: item[2] // _WINDOW_BYTES):
            for pieces in self._gather([(int(offset), int(offset + size)) for offset, size, _ in window]):
                yield pieces[0] if len(pieces) == 1 else b"".join(pieces)

    def _gather(self, ranges: list[Range]) -> list[list[memoryview]]:
        """The pieces that make up each range."""
        if (end := max(stop for _, stop in ranges)) > self.size:
            raise EOFError(f"the file ends before byte {end:,}")
        held = [self._spares.prefix(*wanted) for wanted in ranges]
        missing = [(start + len(head), stop) for (start, stop), head in zip(ranges, held, strict=True)]
        missed = sorted(rest for rest in missing if rest[0] < rest[1])
        # If an earlier read's gaps held some of these ranges, their own gaps have been read already.
        loan = self._credit if len(missed) == len(ranges) else 0
        share = sum(stop - start for start, stop in ranges) // _WASTE
        requests, gaps = _plan(missed, share + loan)
        spent = sum(stop - start for start, stop in gaps)
        self._credit = min(_SPARE_BYTES, self._credit + share + sum(map(len, held)) - spent)
        bodies = concurrently(lambda request: self._fetch(*request), requests)
        starts = [start for start, _ in requests]

        def cut(start: int, stop: int) -> list[memoryview]:
            numbers = range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop))
            return [bodies[n][max(0, start - starts[n]) : stop - starts[n]] for n in numbers if start < stop]

        for gap in gaps:
            self._spares.add(gap[0], memoryview(b"".join(cut(*gap))))
        return [[head] * bool(head) + cut(*rest) for head, rest in zip(held, missing, strict=True)]

    def read_cached(self, buffer: memoryview, offset: int) -> None:
        """Fetch a block around a small read. Blocks grow for as long as the reads stay close together."""
        while held := self._spares.prefix(offset, offset + buffer.nbytes):
            buffer[: len(held)], buffer, offset = held, buffer[len(held) :], offset + len(held)
        last = self._last_block
        is_close = last.start <= offset < last.stop + min(len(last), 4 * BLOCK_BYTES)
        size = min(2 * len(last), _REQUEST_BYTES) if is_close else BLOCK_BYTES
        if buffer.nbytes > max(size, _LARGEST_GAP // 4):
            self.read_into(buffer, offset)
        elif buffer.nbytes:
            block = self._fetch(offset, min(offset + max(size, buffer.nbytes), self.size))
            self._last_block = range(offset, offset + len(block))
            self._spares.add(offset, block)
            buffer[:] = block[: buffer.nbytes]

    def stream(self) -> BinaryIO:
        return cast(BinaryIO, _Stream(self))

    def arrow_file(self, *, mapped: bool = False) -> pa.NativeFile:
        import pyarrow as pa

        return pa.PythonFile(self.stream(), mode="r")

    def close(self) -> None:
        self._spares = _Spares()


class _Stream(io.BufferedIOBase):
    def __init__(self, blob: RemoteBlob) -> None:
        self._blob, self._position = blob, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._blob.size)[whence]) < 0:
            raise OSError("cannot seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")[: max(0, self._blob.size - self._position)]
        self._blob.read_cached(target, self._position)
        self._position += target.nbytes
        return target.nbytes

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._blob.size - self._position)
        buffer = bytearray(left if size is None or size < 0 else min(size, left))
        self.readinto(buffer)
        return bytes(buffer)

    def read1(self, size: int = -1) -> bytes:
        return self.read(size if size >= 0 else BLOCK_BYTES)
