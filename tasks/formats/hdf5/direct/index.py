"""Find the chunks that hold some rows.

A classic file indexes them in a B-tree, which is descended only as far as each read needs, so that neither
a probe nor a plan grows with the number of chunks. The newer indexes are listed whole.
"""

import bisect
import functools
import itertools
import struct
import sys
from collections.abc import Iterable
from typing import Any, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardmill.storage.stores import Blob
from shardmill.tasks.formats.hdf5.direct.buffers import Prefetched
from shardmill.tasks.formats.hdf5.errors import Unexpected
from shardmill.tasks.formats.hdf5.places import Chunked

# For each chunk or lower node, in C order: `first` cell and `address`; for a chunk, `size` and filter `mask`.
Keys: TypeAlias = NDArray[np.void]

NODE = struct.Struct("<4sBBH16x")  # Signature, kind, height and number of children.
_CHILDREN = 64
_MANY_LEAVES = 6
_TALLEST_COUNTED = 2  # An index of this height holds up to 262,144 chunks.
_PREFETCH_BYTES = 32 << 20


@functools.cache
def _key(rank: int, *, listed: bool = False) -> np.dtype[Any]:
    if listed:
        return np.dtype([("address", "<i8"), ("size", "<u4"), ("mask", "u1"), ("first", "<u4", (rank,))])
    return np.dtype(
        [("size", "<u4"), ("mask", "<u4"), ("first", "<i8", (rank,)), ("", "V8"), ("address", "<i8")]
    )


def node_bytes(rank: int) -> int:
    return NODE.size + _CHILDREN * _key(rank).itemsize


def parse_node(node: bytes | memoryview, rank: int) -> tuple[bytes, int]:
    """Return a B-tree node's keys and its height."""
    signature, kind, height, count = NODE.unpack_from(node)
    end = NODE.size + count * _key(rank).itemsize
    if (signature, kind) != (b"TREE", 1) or end > len(node):
        raise Unexpected
    return bytes(node[NODE.size : end]), height


def pack_keys(rank: int, chunks: Iterable[tuple[int, ...]]) -> bytes:
    """Encode a list of chunks, given the address, size, mask and first cell of each, in C order."""
    try:
        return b"".join(itertools.starmap(struct.Struct(f"<qIB{rank}I").pack, chunks))
    except struct.error:
        raise Unexpected from None


class ChunkIndex:
    def __init__(self, blob: Prefetched, place: Chunked) -> None:
        self._blob, self._place = blob, place
        self._nodes: dict[int, dict[int, bytes]] = {}  # By height: the last read's, which the next may share.

    def covering(self, start: int, stop: int) -> Keys:
        """Return the chunks that were written in these rows."""
        keys = _top(self._place)
        for height in range(self._place.height or 0, 0, -1):
            keys = self._load(_select(self._place, keys, height, start, stop), height - 1)
        return _select(self._place, keys, 0, start, stop)

    def _load(self, parents: Keys, height: int) -> Keys:
        rank, known = len(self._place.chunk), self._nodes.get(height, {})
        size, addresses = node_bytes(rank), (parents["address"] + self._place.base).tolist()
        if len(set(addresses)) < len(addresses) or not all(
            0 < a <= self._blob.size - size for a in addresses
        ):
            raise Unexpected
        missing = [address for address in addresses if address not in known]
        if not height and self._blob.path is None and len(missing) >= _MANY_LEAVES:
            known |= self._read_nodes(missing[:1], height)
            self._prefetch(np.frombuffer(known[missing.pop(0)], parents.dtype), missing)
        known |= self._read_nodes(missing, height)
        self._nodes[height] = nodes = {address: known[address] for address in addresses}
        return np.frombuffer(b"".join(nodes.values()), parents.dtype)

    def _read_nodes(self, addresses: list[int], height: int) -> dict[int, bytes]:
        rank = len(self._place.chunk)
        pieces = self._blob.read_ranges(addresses, [node_bytes(rank)] * len(addresses))
        nodes = [parse_node(piece, rank) for piece in pieces]
        if any(stated != height for _, stated in nodes):
            raise Unexpected
        return {address: keys for address, (keys, _) in zip(addresses, nodes, strict=True)}

    def _prefetch(self, sample: Keys, leaves: list[int]) -> None:
        """Fetch many leaves and the chunks among them in one request, if little else lies there."""
        leaf_bytes = node_bytes(len(self._place.chunk))
        start, stop = min(leaves), max(leaves) + leaf_bytes
        expected = len(leaves) * (leaf_bytes + int(sample["size"].sum()))
        if stop - start <= min(1.125 * expected, _PREFETCH_BYTES):
            self._blob.hold(start, stop)


def count_written(blob: Blob, place: Chunked) -> int | None:
    """Count the chunks that were written. Return None if the index is damaged, or too costly to read."""
    if not place.height:
        return len(place.keys) // _key(len(place.chunk), listed=place.height is None).itemsize
    if blob.path is None or place.height > _TALLEST_COUNTED:
        return None
    try:
        return len(ChunkIndex(Prefetched(blob), place).covering(0, sys.maxsize))
    except (Unexpected, EOFError):
        return None


def narrow(place: Chunked, start: int, stop: int) -> Chunked:
    """Keep only the part of the index that these rows need."""
    keys = _select(place, _top(place), place.height or 0, start, stop)
    return msgspec.structs.replace(place, keys=keys.tobytes())


def _top(place: Chunked) -> Keys:
    return np.frombuffer(place.keys, _key(len(place.chunk), listed=place.height is None))


def _select(place: Chunked, keys: Keys, height: int, start: int, stop: int) -> Keys:
    rows = keys["first"][:, 0]
    # The newer indexes have checksums. In a damaged classic node, a search would pass over chunks unnoticed.
    if place.height is not None and (listed := rows.tolist()) != sorted(listed):
        raise Unexpected
    # `np.searchsorted` would copy the whole column, which is not contiguous.
    low = bisect.bisect_left(rows, start - start % place.chunk[0], key=int)
    high = bisect.bisect_left(rows, stop, low, key=int)
    return keys[max(0, low - 1) if height else low : high]  # The node before may reach into these rows.
