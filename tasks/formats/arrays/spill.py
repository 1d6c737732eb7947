"""Keep arrays that had to be loaded whole: in memory while they are few, and then in a temporary file."""

import contextlib
import errno
import tempfile
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardmill.storage.errors import StorageError
from shardmill.storage.stores.derived import TemporaryBlob
from shardmill.tasks.formats.arrays.flat import FlatArray

HELD_BYTES = 32 << 20
_WRITE_BYTES = 4 << 20


class KeptArrays:
    """Arrays by their paths. They are stored for reading with their axes reversed, as MATLAB has them."""

    def __init__(self) -> None:
        self._held: dict[str, NDArray[Any]] = {}
        self._spilled: dict[str, FlatArray] = {}
        self._nbytes = 0
        self._file: IO[bytes] | None = None
        self._opened = contextlib.ExitStack()

    def __contains__(self, path: str) -> bool:
        return path in self._held or path in self._spilled

    def add(self, path: str, values: NDArray[Any], *, may_spill: bool) -> None:
        """Keep an array. If memory is full and it may not be spilled, it is forgotten."""
        if path in self:
            return
        if self._nbytes + values.nbytes <= HELD_BYTES:
            self._held[path], self._nbytes = values, self._nbytes + values.nbytes
        elif may_spill:
            try:
                self._spilled[path] = self._spill(values.T)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                raise StorageError(f"{tempfile.gettempdir()} is full: set TMPDIR to a larger disk") from None

    def _spill(self, values: NDArray[Any]) -> FlatArray:
        if not self._file:
            self._file = self._opened.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._blob = self._opened.enter_context(TemporaryBlob(self._file))
        offset, step = self._blob.size, max(1, _WRITE_BYTES * len(values) // values.nbytes)
        for at in range(0, len(values), step):
            self._file.write(values[at : at + step].tobytes())
        self._file.flush()
        self._blob.size += values.nbytes
        return FlatArray(self._blob, offset, values.shape, values.dtype)

    def read(self, path: str, start: int, stop: int, axis: int, *, is_reversed: bool) -> NDArray[Any]:
        """Read a range of one axis of an array, or of its reverse, and return it with that axis first."""
        if flat := self._spilled.get(path):
            flat = flat if is_reversed else flat._replace(shape=flat.shape[::-1], is_fortran=True)
            return flat.read(start, stop, axis)
        values = self._held[path]
        return np.moveaxis(values.T if is_reversed else values, axis, 0)[start:stop]

    def close(self) -> None:
        self._held.clear()
        self._opened.close()
