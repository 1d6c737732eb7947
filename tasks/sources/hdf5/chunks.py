"""Index a dataset's chunks, and assemble rows from them."""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardmill.storage.arrays import Integers, offsets_of
from shardmill.storage.stores import Blob
from shardmill.tasks.sources.hdf5.buffers import Octets, allocate, read_extents
from shardmill.tasks.sources.hdf5.filters import undo
from shardmill.tasks.sources.hdf5.places import CHUNK_FIELDS, Chunked, Unexpected, index_dtype, stored_dtype

_DECODE_BYTES = 256 << 10  # Small chunks are decoded together, but no more than stay in the cache.
_FETCH_BYTES = 8 << 20


def _grid(shape: tuple[int, ...], chunk: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-length // size) for length, size in zip(shape, chunk, strict=True))


def pack_index(shape: tuple[int, ...], chunk: tuple[int, ...], table: Integers) -> tuple[str, bytes]:
    """`Chunked.widths` and `packed`, from a row for each chunk: offset, size, mask and first cell."""
    grid = _grid(shape, chunk)
    table = table[(table[:, 3:] < shape).all(axis=1)]
    coordinates, misaligned = np.divmod(table[:, 3:], chunk)
    if math.prod(grid) >> 62 or misaligned.any() or (table < 0).any():
        raise Unexpected
    numbers = coordinates @ np.array([math.prod(grid[axis + 1 :]) for axis in range(len(grid))])
    order = np.argsort(numbers, kind="stable")
    columns = [numbers[order], *table[order, :3].T]
    if (columns[0][1:] == columns[0][:-1]).any():
        raise Unexpected
    widths = "".join(np.min_scalar_type(column.max(initial=0)).char for column in columns)
    index = np.empty(len(table), index_dtype(widths))
    for name, column in zip(CHUNK_FIELDS, columns, strict=True):
        index[name] = column
    return widths, index.tobytes()


def _covering(place: Chunked, shape: tuple[int, ...], start: int, stop: int) -> NDArray[Any]:
    """The part of the index that holds these rows."""
    index, across = place.index, math.prod(_grid(shape, place.chunk)[1:])
    numbers = index["number"]
    # `np.searchsorted` would copy the whole column, which is not contiguous.
    low = bisect.bisect_left(numbers, start // place.chunk[0] * across, key=int)
    return index[low : bisect.bisect_left(numbers, -(-stop // place.chunk[0]) * across, low, key=int)]


def narrow(place: Chunked, shape: tuple[int, ...], start: int, stop: int) -> Chunked:
    return msgspec.structs.replace(place, packed=_covering(place, shape, start, stop).tobytes())


def read_chunked(blob: Blob, place: Chunked, shape: tuple[int, ...], start: int, stop: int) -> NDArray[Any]:
    """Rows `start` to `stop`, each chunk that holds any of them decoded once."""
    dtype, height = stored_dtype(place.stored), place.chunk[0]
    index = _covering(place, shape, start, stop)
    grid = _grid(shape, place.chunk)
    # A chunk may be larger than the dataset; only the part of it that can hold data is kept.
    tile = tuple(map(min, place.chunk[1:], shape[1:]))
    padded = (stop - start, *(count * size for count, size in zip(grid[1:], tile, strict=True)))
    is_complete = len(index) == (-(-stop // height) - start // height) * math.prod(grid[1:])
    if is_complete and not place.filters and place.chunk[1:] == shape[1:]:
        return np.ndarray(padded, dtype, _read_plain_rows(blob, place, index, start, stop))
    rows = allocate(padded, np.dtype(f"V{dtype.itemsize}"))
    if not is_complete:
        rows[...] = np.frombuffer(place.fill or bytes(dtype.itemsize), rows.dtype)
    for first, last, low, high in _bands(start, stop, height):
        into = rows[first * height + low - start : (last - 1) * height + high - start]
        tiles = _as_tiles(into, (last - first, *grid[1:]), (high - low, *tile))
        wanted = (slice(None), slice(low, high), *map(slice, tile))
        band = _covering(place, shape, first * height, last * height)
        for numbers, decoded in _decode(blob, place, band, low, high):
            cells = decoded.view(rows.dtype).reshape(len(numbers), -1, *place.chunk[1:])
            cells = cells[wanted if place.filters else (slice(None), slice(None), *wanted[2:])]
            coordinates = np.unravel_index(numbers - first * math.prod(grid[1:]), tiles.shape[: len(grid)])
            _scatter(tiles, coordinates, cells)
    return np.ndarray(padded, dtype, rows)[(slice(None), *map(slice, shape[1:]))]


def _bands(start: int, stop: int, height: int) -> Iterator[tuple[int, int, int, int]]:
    """Runs of chunk rows, `first` to `last`, of which the same rows, `low` to `high`, are wanted."""
    edges = sorted(
        {start, stop, min(-(-start // height) * height, stop), max(stop // height * height, start)}
    )
    for top, bottom in itertools.pairwise(edges):
        first, last = top // height, -(-bottom // height)
        yield first, last, top - first * height, bottom - (last - 1) * height


def _as_tiles(rows: NDArray[Any], grid: tuple[int, ...], tile: tuple[int, ...]) -> NDArray[Any]:
    """A view whose first axes choose a chunk and whose last choose a cell in it."""
    if 2 * len(grid) > 32:
        raise Unexpected
    split = rows.reshape([length for pair in zip(grid, tile, strict=True) for length in pair])
    return split.transpose(*range(0, split.ndim, 2), *range(1, split.ndim, 2))


def _scatter(tiles: NDArray[Any], coordinates: tuple[Any, ...], cells: NDArray[Any]) -> None:
    # Treat each run of adjacent bytes as one element, since NumPy is slow over short axes.
    while cells.ndim > 1 and all(a.shape[-1] == 1 or a.strides[-1] == a.itemsize for a in (tiles, cells)):
        if (size := cells.shape[-1] * cells.itemsize) > _DECODE_BYTES:
            break
        tiles, cells = tiles.view(f"V{size}")[..., 0], cells.view(f"V{size}")[..., 0]
    tiles[coordinates] = cells


def _read_plain_rows(blob: Blob, place: Chunked, index: NDArray[Any], start: int, stop: int) -> Octets:
    """Unfiltered chunks of whole rows need no assembly."""
    height = place.chunk[0]
    row_bytes = math.prod(place.chunk[1:]) * stored_dtype(place.stored).itemsize
    if (index["size"] != height * row_bytes).any():
        raise Unexpected
    tops = index["number"].astype(np.int64) * height
    lows, highs = np.maximum(start - tops, 0), np.minimum(stop - tops, height)
    return read_extents(blob, index["offset"].astype(np.int64) + lows * row_bytes, (highs - lows) * row_bytes)


def _decode(
    blob: Blob, place: Chunked, index: NDArray[Any], low: int, high: int
) -> Iterator[tuple[Integers, Octets]]:
    """Some chunks' numbers and their bytes. Unfiltered chunks give only their rows `low` to `high`."""
    row_bytes = math.prod(place.chunk[1:]) * stored_dtype(place.stored).itemsize
    size = place.chunk[0] * row_bytes
    per_fetch, per_decode = max(1, _FETCH_BYTES // size), max(1, _DECODE_BYTES // size)
    for fetched in (index[at : at + per_fetch] for at in range(0, len(index), per_fetch)):
        numbers, offsets, sizes, masks = (fetched[name].astype(np.int64) for name in CHUNK_FIELDS)
        if not place.filters:
            if (sizes != size).any():
                raise Unexpected
            wanted = np.full_like(sizes, (high - low) * row_bytes)
            yield numbers, read_extents(blob, offsets + low * row_bytes, wanted).reshape(len(numbers), -1)
            continue
        data, edges = read_extents(blob, offsets, sizes).data, offsets_of(sizes).tolist()
        chunks = list(map(data.__getitem__, map(slice, edges, edges[1:])))
        changes = (np.flatnonzero(masks[1:] != masks[:-1]) + 1).tolist()
        for a, b in itertools.pairwise(sorted({*range(0, len(chunks), per_decode), *changes, len(chunks)})):
            yield numbers[a:b], undo(chunks[a:b], place.filters, int(masks[a]), size)
