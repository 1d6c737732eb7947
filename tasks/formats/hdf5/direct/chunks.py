"""Assemble rows from chunks."""

import bisect
import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.storage.columns.arrays import Integers, allocate
from shardmill.storage.stores import Blob
from shardmill.tasks.formats.hdf5.direct.buffers import (
    Octets,
    Prefetched,
    read_extents,
    read_pieces,
)
from shardmill.tasks.formats.hdf5.direct.filters import DEFLATE, undo
from shardmill.tasks.formats.hdf5.direct.index import ChunkIndex, Keys
from shardmill.tasks.formats.hdf5.errors import Corrupt, Unexpected
from shardmill.tasks.formats.hdf5.places import Chunked, stored_dtype

_DECODE_BYTES = 256 << 10  # Small chunks are decoded together, but no more than stay in the cache.
_LOCAL_FETCH_BYTES, _REMOTE_FETCH_BYTES = 512 << 10, 16 << 20
_MOST_CHUNKS = 1 << 15  # At once, since each costs some Python objects.
_LOOKED_UP_CHUNKS = 64  # At least, in a local file, since a look-up costs as much as decoding a small chunk.


class _FoundChunks(NamedTuple):
    """The chunks that were written in rows `first` to `last` of the grid."""

    first: int
    last: int
    rows: list[int]
    keys: Keys
    places: Integers


class ChunkGrid:
    """Reads rows of one chunked dataset. Its chunks form a grid, with an axis for each of the dataset's."""

    def __init__(self, blob: Blob, place: Chunked, shape: tuple[int, ...]) -> None:
        self._blob, self._place = Prefetched(blob), place
        self._index = ChunkIndex(self._blob, place)
        self._shape, self._dtype = shape, stored_dtype(place.stored)
        self._cell = np.dtype(f"V{self._dtype.itemsize}")
        self._height, *across = place.chunk
        self._row_bytes = math.prod(across) * self._dtype.itemsize  # Of one chunk.
        self._grid = [-(-length // size) for length, size in zip(shape[1:], across, strict=True)]
        # A chunk may be larger than the dataset; only the part of it that can hold data is kept.
        self._tile = list(map(min, across, shape[1:]))
        self._width = [count * size for count, size in zip(self._grid, self._tile, strict=True)]
        self._found: _FoundChunks | None = None

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Read rows `start` to `stop`, decoding each chunk that holds any of them once."""
        padded = (stop - start, *self._width)
        return np.ndarray(padded, self._dtype, self._assemble(start, stop, padded))[
            :, *map(slice, self._shape[1:])
        ]

    def _assemble(self, start: int, stop: int, padded: tuple[int, ...]) -> NDArray[Any]:
        height, span = self._height, max(1, _MOST_CHUNKS // math.prod(self._grid))
        if self._place.chunk[1:] == self._shape[1:] and stop - start <= span * height:
            rows = self._without_assembly(start, stop)
            if rows is not None:
                return rows
        rows = allocate(padded, self._cell)
        for first, last, low, high in _bands(start, stop, height, span):
            into = rows[first * height + low - start : (last - 1) * height + high - start]
            tiles = _as_tiles(into, (last - first, *self._grid), (high - low, *self._tile))
            keys, places = self._chunks(first, last)
            if len(keys) < (last - first) * math.prod(self._grid):
                into[...] = np.frombuffer(self._place.fill or bytes(rows.itemsize), rows.dtype)
            for some, decoded in self._decode(keys, low, high):
                cells = np.ndarray((len(decoded), *self._decoded_shape(low, high)), self._cell, decoded)
                kept = slice(low, high) if self._place.filters else slice(None)
                corners = (places[some, 0] - first, *places[some].T[1:])
                _scatter(tiles, corners, cells[:, kept, *map(slice, self._tile)])
        return rows

    def _decoded_shape(self, low: int, high: int) -> tuple[int, ...]:
        return self._place.chunk if self._place.filters else (high - low, *self._place.chunk[1:])

    def _chunks(self, first: int, last: int) -> tuple[Keys, Integers]:
        """Return the chunks in some rows of the grid, and the place of each in the grid."""
        if self._found is None or not self._found.first <= first <= last <= self._found.last:
            ahead = _LOOKED_UP_CHUNKS // math.prod(self._grid) if self._blob.path else 0
            self._found = self._look_up(first, max(last, first + ahead))
        _, _, rows, keys, places = self._found
        wanted = slice(bisect.bisect_left(rows, first), bisect.bisect_left(rows, last))
        return keys[wanted], places[wanted]

    def _look_up(self, first: int, last: int) -> _FoundChunks:
        keys = self._index.covering(first * self._height, last * self._height)
        places, misaligned = np.divmod(keys["first"], self._place.chunk)
        try:
            numbers = np.ravel_multi_index((places[:, 0] - first, *places.T[1:]), (last - first, *self._grid))
        except ValueError:
            raise Unexpected from None
        if np.count_nonzero(misaligned) or np.count_nonzero(numbers[1:] <= numbers[:-1]):
            raise Unexpected
        return _FoundChunks(first, last, places[:, 0].tolist(), keys, places)

    def _without_assembly(self, start: int, stop: int) -> Octets | None:
        """Read rows from chunks that hold whole rows, with no copy into place.

        None if that cannot be done.
        """
        height, row_bytes = self._height, self._row_bytes
        first, last = start // height, -(-stop // height)
        chunk_rows = (last - first) * height
        is_one_go = last - first == 1 or chunk_rows * row_bytes <= _DECODE_BYTES
        # A view of a few rows would keep their whole chunks in memory.
        if self._place.filters and (not is_one_go or 2 * (stop - start) < chunk_rows):
            return None
        keys, places = self._chunks(first, last)
        if len(keys) < last - first:
            return None
        if self._place.filters:
            pieces = [decoded.reshape(-1) for _, decoded in self._decode(keys, 0, height)]
            octets = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
            return octets[(start - first * height) * row_bytes :]
        tops = places[:, 0] * height
        return self._read_unfiltered(keys, np.maximum(start - tops, 0), np.minimum(stop - tops, height))

    def _read_unfiltered(self, keys: Keys, lows: Integers, highs: Integers) -> Octets:
        if (keys["size"] != self._height * self._row_bytes).any():
            raise Unexpected
        offsets = keys["address"] + self._place.base + lows * self._row_bytes
        return read_extents(self._blob, offsets, (highs - lows) * self._row_bytes)

    def _decode(self, keys: Keys, low: int, high: int) -> Iterator[tuple[slice, Octets]]:
        """Yield slices of `keys` with their chunks' bytes. Unfiltered ones give just rows `low` to `high`."""
        filters, size = self._place.filters, self._height * self._row_bytes
        sizes = keys["size"].tolist() if filters else [(high - low) * self._row_bytes] * len(keys)
        limit = _LOCAL_FETCH_BYTES if self._blob.path else _REMOTE_FETCH_BYTES
        per_fetch = max(1, limit * len(sizes) // (sum(sizes) or 1))
        for at in range(0, len(keys), per_fetch):
            some = keys[at : at + per_fetch]
            if not filters:
                octets = self._read_unfiltered(some, np.full(len(some), low), np.full(len(some), high))
                yield slice(at, at + per_fetch), octets.reshape(len(some), -1)
                continue
            offsets = (some["address"] + self._place.base).tolist()
            chunks = read_pieces(self._blob, offsets, sizes[at : at + per_fetch])
            for a, b, mask in _runs(some["mask"].tolist(), max(1, _DECODE_BYTES // size)):
                yield slice(at + a, at + b), self._undo(some[a:b], chunks[a:b], mask)

    def _undo(self, keys: Keys, chunks: list[bytes | memoryview], mask: int) -> Octets:
        size = self._height * self._row_bytes
        with contextlib.suppress(Corrupt):
            return undo(chunks, self._place.filters, mask, size)
        # A file may leave its edge chunks unfiltered, and zeros pass for their own checksum. HDF5 is not
        # shown a chunk that decodes to too few bytes, for it would fill the rest with stray memory.
        if all(number != DEFLATE for number, _ in self._place.filters) and min(map(len, chunks)) >= size:
            raise Unexpected("a chunk has the wrong size")
        # Programs that compress chunks themselves may store only those rows of the last one that exist.
        padded = np.zeros((len(chunks), size), np.uint8)
        for octets, chunk, top in zip(padded, chunks, keys["first"][:, 0].tolist(), strict=True):
            used = min(size, (self._shape[0] - top) * self._row_bytes)
            octets[:used] = undo([chunk], self._place.filters, mask, used)
        return padded


def _runs(masks: list[int], longest: int) -> Iterator[tuple[int, int, int]]:
    """Yield the start, stop and mask of each run of chunks that skipped the same filters."""
    stop = 0
    for mask, run in itertools.groupby(masks):
        start, stop = stop, stop + len(list(run))
        for at in range(start, stop, longest):
            yield at, min(at + longest, stop), mask


def _bands(start: int, stop: int, height: int, longest: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield runs of the grid's rows, `first` to `last`, whose chunks all give their rows `low` to `high`."""
    whole_rows = range(start + -start % height, stop, longest * height)
    for top, bottom in itertools.pairwise(
        sorted({start, *whole_rows, max(stop - stop % height, start), stop})
    ):
        first, last = top // height, -(-bottom // height)
        yield first, last, top - first * height, bottom - (last - 1) * height


def _as_tiles(rows: NDArray[Any], grid: tuple[int, ...], tile: tuple[int, ...]) -> NDArray[Any]:
    """Make a view whose first axes choose a chunk and whose last choose a cell in it."""
    split = rows.reshape([length for pair in zip(grid, tile, strict=True) for length in pair])
    return split.transpose(*range(0, split.ndim, 2), *range(1, split.ndim, 2))


def _scatter(tiles: NDArray[Any], coordinates: tuple[Any, ...], cells: NDArray[Any]) -> None:
    """Copy chunks into their places in a view from `_as_tiles`."""
    # Treat each run of adjacent bytes as one element, since NumPy is slow over short axes.
    while cells.ndim > 1 and (
        cells.shape[-1] == 1 or tiles.strides[-1] == cells.strides[-1] == cells.itemsize
    ):
        if (size := cells.shape[-1] * cells.itemsize) > _DECODE_BYTES:
            break
        tiles, cells = tiles.view(f"V{size}")[..., 0], cells.view(f"V{size}")[..., 0]
    tiles[coordinates] = cells
