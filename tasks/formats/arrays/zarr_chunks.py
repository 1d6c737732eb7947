"""Decode the chunks of a Zarr array with numcodecs, in this thread.

Zarr's own reading hands every chunk to an event loop and a pool of threads, which costs more than decoding.
"""

import itertools
import lzma
import posixpath
import zlib
from collections.abc import Sequence
from typing import Any

import numcodecs
import numpy as np
from numpy.typing import NDArray

from shardmill.storage.columns.arrays import allocate
from shardmill.storage.errors import InputError
from shardmill.storage.stores import Store

_COMPRESSORS = {"ZstdCodec": numcodecs.Zstd, "BloscCodec": numcodecs.Blosc, "GzipCodec": numcodecs.GZip}
_DECODING_ERRORS = (RuntimeError, ValueError, IndexError, OSError, EOFError, zlib.error, lzma.LZMAError)


class ZarrChunks:
    """Reads ranges of an array of numbers whose chunks are separate files."""

    def __init__(
        self, store: Store, array: Any, codecs: Sequence[Any], dtype: np.dtype[Any], order: Any
    ) -> None:
        self._store, self._array, self._codecs = store, array, codecs
        self._dtype, self._order = dtype, order
        self._shape, self._chunk = array.shape, array.chunks

    @classmethod
    def of(cls, store: Store, array: Any) -> "ZarrChunks | None":
        """Return the chunks of a `zarr.Array`, or None if only Zarr itself can decode them."""
        metadata, dtype = array.metadata, array.dtype
        if dtype.kind not in "biufc" or not array.shape or not all(array.shape):
            return None
        if metadata.zarr_format == 2:
            codecs = [each for each in (*(metadata.filters or ()), metadata.compressor) if each is not None]
            return cls(store, array, codecs[::-1], dtype, metadata.order)
        first, *names = (type(codec).__name__ for codec in metadata.codecs)
        if first != "BytesCodec" or not _COMPRESSORS.keys() >= set(names):
            return None
        is_big_endian = metadata.codecs[0].to_dict().get("configuration", {}).get("endian") == "big"
        codecs = [_COMPRESSORS[name]() for name in reversed(names)]
        return cls(store, array, codecs, dtype.newbyteorder(">" if is_big_endian else "<"), "C")

    def read(self, start: int, stop: int, axis: int = 0) -> NDArray[Any]:
        """Read a range of one axis, and all of the others."""
        bounds = [(start, stop) if at == axis else (0, length) for at, length in enumerate(self._shape)]
        overlaps = [_overlaps(low, high, size) for (low, high), size in zip(bounds, self._chunk, strict=True)]
        pieces = [tuple(zip(*piece, strict=True)) for piece in itertools.product(*overlaps)]
        if len(pieces) == 1:
            index, within_chunk, _ = pieces[0]
            return self._decode(index)[within_chunk]
        values = allocate(tuple(high - low for low, high in bounds), self._dtype.newbyteorder("="))

        def copy(piece: Any) -> None:
            index, within_chunk, within_values = piece
            values[within_values] = self._decode(index)[within_chunk]

        self._store.for_each(copy, pieces)
        return values

    def _decode(self, index: tuple[int, ...]) -> NDArray[Any]:
        """Read one whole chunk. One that was never written holds the fill value."""
        key = posixpath.join(self._array.path, self._array.metadata.encode_chunk_key(index))
        try:
            data: Any = self._store.read(key)
        except (FileNotFoundError, NotADirectoryError):
            fill = self._array.fill_value
            return np.broadcast_to(np.array(0 if fill is None else fill, self._dtype), self._chunk)
        try:
            for codec in self._codecs:
                if isinstance(codec, numcodecs.Blosc):
                    check_blosc_size(key, data)
                data = codec.decode(data)
            cells = numcodecs.compat.ensure_contiguous_ndarray(data).view(self._dtype)
            return cells.reshape(self._chunk, order=self._order)
        except _DECODING_ERRORS as error:
            raise _damaged(key, str(error)) from None


def check_blosc_size(key: str, data: bytes) -> None:
    """Refuse a Blosc frame that is shorter than its header says. numcodecs would read on past its end."""
    if len(data) < max(16, int.from_bytes(data[12:16], "little")):
        raise _damaged(key, f"it has only {len(data):,} bytes")


def _damaged(key: str, cause: str) -> InputError:
    return InputError(f"the chunk {key} is cut short or damaged ({cause}): copy it again")


def _overlaps(start: int, stop: int, size: int) -> list[tuple[int, slice, slice]]:
    """List the chunks that a range of an axis meets, with the overlap's place in each and in the range."""
    found = []
    for edge in range(start - start % size, stop, size):
        low, high = max(start, edge), min(stop, edge + size)
        found.append((edge // size, slice(low - edge, high - edge), slice(low - start, high - start)))
    return found
