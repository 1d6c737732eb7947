"""Read the blocks of a part in an object store with one request each, through the cache if there is one."""

import functools
import io
import threading
from typing import Any

import pyarrow as pa

from shardmill.dataset.table import Table
from shardmill.storage.stores import Blob

_TAIL_BYTES = 8 << 10  # Most footers fit in this.
_TRAILER_BYTES = 16  # After the footer, in either format, there are no more.


class RemotePart:
    """Keeps a part's footer, which every reading of a block begins with. Threads may share it."""

    def __init__(self, table: Table, part: int) -> None:
        self._snapshot, stored = table.parts[part]
        self._file, self.size = stored.file, stored.file.nbytes
        self._blob: Blob | None = None
        self._tail = pa.py_buffer(b"")
        self._lock = threading.RLock()

    def open(self) -> pa.NativeFile:
        return pa.PythonFile(_Cursor(self), mode="r")

    def read(self, start: int, stop: int) -> pa.Buffer:
        if stop < self.size - _TRAILER_BYTES:
            return self._cached(start, stop)
        with self._lock:
            if start < self.size - len(self._tail):
                self._tail = self._cached(max(0, min(start, self.size - _TAIL_BYTES)), self.size)
            first = self.size - len(self._tail)
            return self._tail[start - first : stop - first]

    def _cached(self, start: int, stop: int) -> pa.Buffer:
        fetch = functools.partial(self._fetch, start, stop)
        if cache := self._snapshot.cache:
            return cache.get((self._snapshot.location, self._file.checksum, start, stop), fetch)
        return pa.py_buffer(fetch())

    def _fetch(self, start: int, stop: int) -> bytes | memoryview:
        with self._lock:
            if self._blob is None:  # Opening costs a request, so it waits until the cache lacks something.
                blob = self._snapshot.store.open(self._file.path)
                if blob.size != self.size:
                    raise ValueError(f"it has {blob.size:,} bytes instead of {self.size:,}")
                self._blob = blob
        return next(self._blob.read_ranges([start], [stop - start]))


class _Cursor:
    """A file for pyarrow, which takes the buffers that it reads without copying them."""

    closed = False

    def __init__(self, part: RemotePart) -> None:
        self._part, self._position = part, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._part.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        self.closed = True

    def read(self, size: int) -> Any:
        start, stop = self._position, min(self._position + size, self._part.size)
        self._position = stop
        return self._part.read(start, stop) if start < stop else b""
