"""The file object that HDF5 reads through. It takes no lock, and shares no handle with the caller."""

import io
from typing import Any

from shardmill.storage.stores import Blob
from shardmill.tasks.formats.hdf5.direct.heap_objects import SIGNATURE, collection_size, objects_of


class CheckedStream(io.RawIOBase):
    """Checks each collection of the global heap, since HDF5 never returns from one with a run of zeros."""

    def __init__(self, blob: Blob) -> None:
        self._stream, self._size = blob.stream(), blob.size

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if offset > self._size:
            raise EOFError("data lies past its end")
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start, target = self._stream.tell(), memoryview(buffer)
        count: int = self._stream.readinto(target)  # type: ignore[attr-defined]
        if count < min(target.nbytes, self._size - start):  # HDF5 would make do with what it got.
            raise EOFError("it shrank while it was read")
        if count > 16 and bytes(target[: len(SIGNATURE)]) == SIGNATURE:
            size = collection_size(head := bytes(target))
            if size <= self._size - start:
                list(objects_of(head + self._stream.read(max(0, size - count))))
        return count

    def close(self) -> None:
        self._stream.close()
