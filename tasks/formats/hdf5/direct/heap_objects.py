"""Find objects within collections of the global heap.

A collection has a header of two 8-byte words, then objects, which are an index word, a size word and the
bytes, padded to a word. Unused space has the index 0 and comes last.
"""

import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from shardmill.storage.columns.arrays import Integers, offsets_of
from shardmill.tasks.formats.hdf5.errors import Corrupt

SIGNATURE = b"GCOL\x01"
DAMAGE = "its variable-length values are corrupt"

_HEADER = struct.Struct("<H6xQ")  # An object's index and size. A collection's size is at the same place.
_INDEXES = 1 << 16
_PRUNING_ROUNDS = 16
_LARGE_OBJECT_BYTES = 1024


def collection_size(head: bytes | memoryview) -> int:
    if head[: len(SIGNATURE)] != SIGNATURE:
        raise Corrupt(DAMAGE)
    return _HEADER.unpack_from(head)[1]


def objects_of(collection: bytes | memoryview) -> Iterator[tuple[int, int, int]]:
    """Yield the offset, index and size of each object, by stepping from each header to the next."""
    at, end = _HEADER.size, collection_size(collection)
    while at + _HEADER.size <= end:
        index, size = _HEADER.unpack_from(collection, at)
        step = _HEADER.size + size + 7 & ~7 if index else size  # Free space counts its own header.
        if not 0 < step <= end - at:
            raise Corrupt(DAMAGE)
        if index:
            yield at, index, size
        at += step


def locate_objects(
    words: Integers, edges: Integers, owners: Integers, indexes: Integers, sizes: Integers
) -> Integers:
    """Find the word at which each wanted object's header is. Collection `n` starts at `edges[n]`."""
    if indexes.max() >= _INDEXES:
        raise Corrupt(DAMAGE)
    headers = _predict(edges, owners, indexes, sizes)
    is_irregular = np.zeros(len(edges) - 1, bool)
    is_irregular[owners[~_matches(words, headers, indexes, sizes)]] = True
    if is_irregular.any():
        # Only those collections are searched, copied back to back.
        starts, stops = edges[:-1][is_irregular], edges[1:][is_irregular]
        some = np.concatenate([words[start:stop] for start, stop in zip(starts, stops, strict=True)])
        some_edges, lost = offsets_of(stops - starts), np.flatnonzero(is_irregular[owners])
        some_owners = (np.cumsum(is_irregular) - 1)[owners[lost]]
        found = _search(some, some_edges, some_owners, indexes[lost], sizes[lost])
        headers[lost] = found + (starts - some_edges[:-1])[some_owners]
    if (headers + (sizes + 23 >> 3) > edges[owners + 1]).any():
        raise Corrupt(DAMAGE)
    return headers


def _matches(words: Integers, headers: Integers, indexes: Integers, sizes: Integers) -> NDArray[np.bool_]:
    return (words[headers] & _INDEXES - 1 == indexes) & (words[headers + 1] == sizes)


def _predict(edges: Integers, owners: Integers, indexes: Integers, sizes: Integers) -> Integers:
    """Predict the headers, supposing that each collection begins with the wanted objects, in order.

    If every header of a collection is then as expected, each has led to the next, so they are the real ones.
    """
    order = np.argsort(owners * _INDEXES + indexes, kind="stable")
    owners, offsets = owners[order], offsets_of(sizes[order] + 23 >> 3)
    starts = edges[:-1] + 2 - offsets[np.searchsorted(owners, np.arange(len(edges) - 1))]
    headers = np.empty_like(order)
    headers[order] = np.minimum(starts[owners] + offsets[:-1], edges[-1] - 2)
    return headers


def _search(
    words: Integers, edges: Integers, owners: Integers, indexes: Integers, sizes: Integers
) -> Integers:
    for find in (_scan, _walk) if sizes.mean() < _LARGE_OBJECT_BYTES else (_walk,):
        if not len(headers := find(words, edges)):
            continue
        keys = (np.searchsorted(edges, headers, "right") - 1) * _INDEXES + (words[headers] & _INDEXES - 1)
        order, wanted = np.argsort(keys, kind="stable"), owners * _INDEXES + indexes
        chosen = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
        if (keys[chosen] == wanted).all() and _matches(words, headers[chosen], indexes, sizes).all():
            return headers[chosen]
    raise Corrupt(DAMAGE)


def _scan(words: Integers, edges: Integers) -> Integers:
    """Find the words that are object headers, or none if the data look too much like headers.

    Take every word that could be one, then drop those that no other leads to until none is dropped.
    """
    headers = np.flatnonzero(words[:-1].view(np.uint64) - np.uint64(1) < _INDEXES - 1)
    sizes = words[headers + 1]
    plausible = sizes.view(np.uint64) < 8 * len(words)
    headers, sizes = headers[plausible], sizes[plausible]
    successors = np.minimum(headers + (sizes + 23 >> 3), len(words))
    for _ in range(_PRUNING_ROUNDS if 2 * len(headers) < len(words) else 0):
        is_reached = np.zeros(len(words) + 1, bool)
        is_reached[edges[:-1] + 2] = is_reached[successors] = True
        kept = is_reached[headers]
        if kept.all():
            return headers
        headers, successors = headers[kept], successors[kept]
    return headers[:0]


def _walk(words: Integers, edges: Integers) -> Integers:
    """Find the words that are object headers, one by one."""
    octets, starts = words.view(np.uint8).data, edges[:-1].tolist()
    found = [start + at // 8 for start in starts for at, _, _ in objects_of(octets[8 * start :])]
    return np.array(found, np.int64)
