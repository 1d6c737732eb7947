"""Gather variable-length values from the global heap, with no Python object for each."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns import arrays
from shardmill.storage.columns.arrays import Integers
from shardmill.storage.columns.encode import as_text
from shardmill.storage.stores import Blob
from shardmill.tasks.formats.hdf5.cells import Follow, notes_of, paths_column, pointed_dtype, to_column
from shardmill.tasks.formats.hdf5.direct.buffers import Octets, read_extents, remember
from shardmill.tasks.formats.hdf5.direct.heap_objects import (
    DAMAGE,
    SIGNATURE,
    collection_size,
    locate_objects,
    objects_of,
)
from shardmill.tasks.formats.hdf5.errors import Corrupt, Unexpected
from shardmill.tasks.formats.hdf5.places import HEAP_ID

_FEW = 32  # So few values are quicker to fetch one by one.
_LISTED_COLLECTIONS = 4
_SMALLEST_COLLECTION = 4096
_LOADED_BYTES = 16 << 20


class Heap:
    """Follows a file's heap ids and references. `paths` gives the path of each object, by its address."""

    def __init__(self, blob: Blob, base: int, paths: Callable[[], Mapping[int, str]]) -> None:
        self._blob, self._base, self._paths = blob, base, paths
        self._listed: dict[int, dict[int, bytes]] = {}

    def follow(self, values: NDArray[Any]) -> pa.Array:
        """Return the cells that a flat array of heap ids or references points to."""
        if "address" in notes_of(values.dtype):
            return paths_column(list(map(self._paths().get, values.tolist())))
        element = pointed_dtype(values.dtype)
        ids = values.view(HEAP_ID)
        addresses, lengths = ids["collection"].astype(np.int64), ids["length"].astype(np.int64)
        lengths[addresses == 0] = 0
        sizes = lengths if element is None else lengths * element.itemsize
        present = slice(None) if sizes.all() else np.flatnonzero(sizes)
        data = self._gather(addresses[present], ids["index"][present].astype(np.int64), sizes[present])
        return _cells(element, arrays.offsets_of(lengths), data, self.follow)

    def _gather(self, addresses: Integers, indexes: Integers, sizes: Integers) -> Octets:
        """Return the bytes of some objects, back to back."""
        if len(sizes) <= 1 or (len(sizes) <= _FEW and sizes.sum() <= _SMALLEST_COLLECTION):
            wanted = zip(addresses.tolist(), indexes.tolist(), sizes.tolist(), strict=True)
            return np.frombuffer(b"".join(self._fetch(*each) for each in wanted), np.uint8)
        runs = np.append(0, np.flatnonzero(addresses[1:] != addresses[:-1]) + 1)
        collections, run_owners = np.unique(addresses[runs], return_inverse=True)
        extents = self._extents(collections, np.bincount(run_owners, np.add.reduceat(sizes + 20, runs)))
        if extents.sum() > max(_LOADED_BYTES, 2 * sizes.sum()):  # The values are scattered over the heap.
            halves = (slice(len(sizes) // 2), slice(len(sizes) // 2, None))
            return np.concatenate([self._gather(addresses[h], indexes[h], sizes[h]) for h in halves])
        owners = np.repeat(run_owners, np.diff(runs, append=len(addresses)))
        words, edges = self._load(collections, extents)
        return _pick(words, locate_objects(words, edges, owners, indexes, sizes), sizes)

    def _extents(self, collections: Integers, needed: NDArray[Any]) -> Integers:
        """Choose how much to read for each collection, of which about `needed` bytes are wanted.

        One that is nearly all wanted reaches up to the next, so its header need not be read first.
        """
        extents = np.diff(collections, append=collections[-1])
        unknown = np.flatnonzero((extents < 16) | (extents > 1.125 * needed + 256))
        heads = read_extents(self._blob, collections[unknown] + self._base, np.full_like(unknown, 16))
        extents[unknown] = _stated_extents(*heads.view("<i8").reshape(-1, 2).T)
        return extents & ~7

    def _load(self, collections: Integers, extents: Integers) -> tuple[Integers, Integers]:
        """Read some collections as words, and give the word at which each starts."""
        if extents.sum() > self._blob.size:
            raise Corrupt(DAMAGE)
        words = read_extents(self._blob, collections + self._base, extents).view("<i8")
        edges = arrays.offsets_of(extents // 8)
        ends = edges[:-1] + _stated_extents(words[edges[:-1]], words[edges[:-1] + 1]) // 8
        if (ends > edges[1:]).any():
            raise Corrupt(DAMAGE)
        for short in np.flatnonzero(ends < edges[1:]).tolist():
            words[ends[short] : edges[short + 1]] = 0
        return words, edges

    def _fetch(self, address: int, index: int, size: int) -> bytes:
        objects = self._listed.get(address)
        if objects is None:
            offset = self._base + address
            if not 0 <= offset <= self._blob.size - _SMALLEST_COLLECTION:
                raise Corrupt(DAMAGE)
            data = self._blob.read(offset, _SMALLEST_COLLECTION)
            if (rest := collection_size(data) - len(data)) > 0:
                data += self._blob.read(offset + len(data), rest)
            objects = {number: data[at + 16 : at + 16 + held] for at, number, held in objects_of(data)}
            remember(self._listed, address, objects, _LISTED_COLLECTIONS)
        if len(objects.get(index, b"")) != size:
            raise Corrupt(DAMAGE)
        return objects[index]


def follow_nothing(values: NDArray[Any]) -> pa.Array:
    """Return an empty column of the type that these heap ids or references would point to."""
    if "address" in notes_of(values.dtype):
        return paths_column([])
    return _cells(pointed_dtype(values.dtype), np.zeros(1, np.int64), np.empty(0, np.uint8), follow_nothing)


def _cells(element: np.dtype[Any] | None, offsets: Integers, data: Octets, follow: Follow) -> pa.Array:
    if element is not None:
        return arrays.list_rows(to_column(np.ndarray(offsets[-1], element, data), follow), offsets)
    if not data.all():  # HDF5 ends a string at a NUL.
        raise Unexpected
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return as_text(pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers))


def _pick(words: Integers, headers: Integers, sizes: Integers) -> Octets:
    """Take objects out of their collections with Arrow, by viewing objects and gaps as alternate strings."""
    order, chosen = np.argsort(headers, kind="stable"), np.empty_like(headers)
    is_new = np.diff(headers[order], prepend=-1) > 0  # Several cells may point to one object.
    chosen[order], order = 2 * np.cumsum(is_new) - 2, order[is_new]
    spans = np.empty((len(order), 2), np.int64)
    spans[:, 0] = headers[order] * 8 + 16
    spans[:, 1] = spans[:, 0] + sizes[order]
    buffers = [None, pa.py_buffer(spans), pa.py_buffer(words)]
    pieces = pa.Array.from_buffers(pa.large_binary(), spans.size - 1, buffers)
    return np.frombuffer(arrays.take(pieces, chosen).buffers()[2], np.uint8, sizes.sum())


def _stated_extents(signatures: Integers, extents: Integers) -> Integers:
    is_signed = signatures & 0xFF_FFFF_FFFF == int.from_bytes(SIGNATURE, "little")
    if not is_signed.all() or (extents < 16).any() or (extents >> 48).any():
        raise Corrupt(DAMAGE)
    if (extents % 8).any():
        raise Unexpected
    return extents
