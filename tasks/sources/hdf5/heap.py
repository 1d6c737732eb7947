"""Gather variable-length values from the global heap, with no Python object for each.

The heap is a set of collections. Each has a header of two 8-byte words, then objects, which are an index
word, a size word and the bytes, padded to a word. Unused space has the index 0 and comes last.
"""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage import arrays
from shardmill.storage.arrays import Integers
from shardmill.storage.encode import as_text
from shardmill.storage.stores import Blob
from shardmill.tasks.sources.hdf5.buffers import Octets, read_extents, remember
from shardmill.tasks.sources.hdf5.cells import Follow, pointed_dtype, to_column
from shardmill.tasks.sources.hdf5.errors import Corrupt
from shardmill.tasks.sources.hdf5.places import HEAP_ID, Unexpected

SIGNATURE = b"GCOL\x01"
DAMAGE = "its variable-length values are corrupt"

_HEADER = struct.Struct("<H6xQ")  # An object's index and size. A collection's size is at the same place.
_INDEXES = 1 << 16
_FEW = 32  # So few values are quicker to fetch one by one.
_LISTED_COLLECTIONS = 4
_SMALLEST_COLLECTION = 4096
_LOADED_BYTES = 16 << 20
_LARGE_OBJECT_BYTES = 1024
_PRUNING_ROUNDS = 16


class Heap:
    def __init__(self, blob: Blob, base: int) -> None:
        self._blob, self._base = blob, base
        self._listed: dict[int, dict[int, bytes]] = {}

    def follow(self, values: NDArray[Any]) -> pa.Array:
        """The cells that a flat array of heap ids points to."""
        element = pointed_dtype(values.dtype)
        ids = values.view(HEAP_ID)
        addresses, lengths = ids["collection"].astype(np.int64), ids["length"].astype(np.int64)
        lengths[addresses == 0] = 0
        sizes = lengths if element is None else lengths * element.itemsize
        present = slice(None) if sizes.all() else np.flatnonzero(sizes)
        data = self._gather(addresses[present], ids["index"][present].astype(np.int64), sizes[present])
        return _cells(element, arrays.offsets_of(lengths), data, self.follow)

    def _gather(self, addresses: Integers, indexes: Integers, sizes: Integers) -> Octets:
        """The bytes of some objects, back to back."""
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
        headers = _scan(words, edges) if sizes.mean() < _LARGE_OBJECT_BYTES else None
        if headers is None or (chosen := _choose(words, edges, headers, owners, indexes)) is None:
            headers = _walk(words, edges)
            chosen = _choose(words, edges, headers, owners, indexes)
        spans = np.empty((len(headers), 2), np.int64)
        spans[:, 0] = headers * 8 + 16
        held = words[headers + 1]
        spans[:, 1] = spans[:, 0] + held
        if (
            chosen is None
            or (held[chosen] != sizes).any()
            or (spans[:, 1][chosen] > edges[owners + 1] * 8).any()
        ):
            raise Corrupt(DAMAGE)
        # Seen as strings, objects alternate with the gaps between them, and Arrow can pick them out.
        buffers = [None, pa.py_buffer(spans), pa.py_buffer(words)]
        pieces = pa.Array.from_buffers(pa.large_binary(), spans.size - 1, buffers)
        return np.frombuffer(pieces.take(arrays.wrap(2 * chosen)).buffers()[2], np.uint8, sizes.sum())

    def _extents(self, collections: Integers, needed: NDArray[Any]) -> Integers:
        """How much to read for each collection, of which about `needed` bytes are wanted.

        One that is nearly all wanted reaches up to the next, so its header need not be read first.
        """
        extents = np.diff(collections, append=collections[-1])
        unknown = np.flatnonzero((extents < 16) | (extents > 1.125 * needed + 256))
        heads = read_extents(self._blob, collections[unknown] + self._base, np.full_like(unknown, 16))
        extents[unknown] = _stated_extents(*heads.view("<i8").reshape(-1, 2).T)
        return extents & ~7

    def _load(self, collections: Integers, extents: Integers) -> tuple[Integers, Integers]:
        """Some collections as words, and the word at which each starts."""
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


def collection_size(head: bytes | memoryview) -> int:
    if head[: len(SIGNATURE)] != SIGNATURE:
        raise Corrupt(DAMAGE)
    return _HEADER.unpack_from(head)[1]


def objects_of(collection: bytes | memoryview) -> Iterator[tuple[int, int, int]]:
    """Where each object's header is, its index and its size, found by stepping from each to the next."""
    at, end = _HEADER.size, collection_size(collection)
    while at + _HEADER.size <= end:
        index, size = _HEADER.unpack_from(collection, at)
        step = _HEADER.size + size + 7 & ~7 if index else size  # Free space counts its own header.
        if not 0 < step <= end - at:
            raise Corrupt(DAMAGE)
        if index:
            yield at, index, size
        at += step


def follow_nothing(values: NDArray[Any]) -> pa.Array:
    """The cells of no heap ids, which show their type."""
    return _cells(pointed_dtype(values.dtype), np.zeros(1, np.int64), np.empty(0, np.uint8), follow_nothing)


def _cells(element: np.dtype[Any] | None, offsets: Integers, data: Octets, follow: Follow) -> pa.Array:
    if element is not None:
        return arrays.list_rows(to_column(np.ndarray(offsets[-1], element, data), follow), offsets)
    if not data.all():  # HDF5 ends a string at a NUL.
        raise Unexpected
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return as_text(pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers))


def _stated_extents(signatures: Integers, extents: Integers) -> Integers:
    is_signed = signatures & 0xFF_FFFF_FFFF == int.from_bytes(SIGNATURE, "little")
    if not is_signed.all() or (extents < 16).any() or (extents >> 48).any():
        raise Corrupt(DAMAGE)
    if (extents % 8).any():
        raise Unexpected
    return extents


def _scan(words: Integers, edges: Integers) -> Integers | None:
    """Which words are object headers, or None if the data look too much like headers to tell quickly.

    Take every word that could be one, then drop those that no other leads to until none is dropped.
    """
    headers = np.flatnonzero(words[:-1].view(np.uint64) - np.uint64(1) < _INDEXES - 1)
    sizes = words[headers + 1]
    plausible = sizes.view(np.uint64) < 8 * len(words)
    headers, sizes = headers[plausible], sizes[plausible]
    successors = np.minimum(headers + (sizes + 23 >> 3), len(words))
    for _ in range(_PRUNING_ROUNDS):
        is_reached = np.zeros(len(words) + 1, bool)
        is_reached[edges[:-1] + 2] = is_reached[successors] = True
        kept = is_reached[headers]
        if kept.all():
            return headers
        headers, successors = headers[kept], successors[kept]
    return None


def _walk(words: Integers, edges: Integers) -> Integers:
    """Which words are object headers."""
    octets = words.view(np.uint8).data
    starts = edges[:-1].tolist()
    return np.array(
        [start + at // 8 for start in starts for at, _, _ in objects_of(octets[8 * start :])], np.int64
    )


def _choose(
    words: Integers, edges: Integers, headers: Integers, owners: Integers, indexes: Integers
) -> Integers | None:
    """For each wanted object, its place in `headers`; None if any is not there."""
    if not len(headers) or indexes.max() >= _INDEXES:
        return None
    firsts = np.searchsorted(headers, edges)
    keys = np.repeat(np.arange(len(edges) - 1) * _INDEXES, np.diff(firsts)) + (words[headers] & _INDEXES - 1)
    wanted = owners * _INDEXES + indexes
    # Objects are numbered in order, unless some were deleted.
    chosen = np.clip(firsts[owners] + indexes - 1, 0, len(headers) - 1)
    if (keys[chosen] != wanted).any():
        order = np.argsort(keys, kind="stable")
        chosen = order[np.minimum(np.searchsorted(keys[order], wanted), len(headers) - 1)]
        if (keys[chosen] != wanted).any():
            return None
    return chosen
