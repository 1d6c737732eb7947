"""Read the links or attributes of an object that has too many for its header, as netCDF-4's often have.

HDF5 calls that dense storage: the messages lie in a fractal heap, and a B-tree lists their places in it.
A tall tree, or a heap of several levels, is left to h5py.
"""

import bisect
import itertools
import struct
from collections.abc import Iterator

from shardmill.tasks.formats.hdf5.errors import Unexpected
from shardmill.tasks.formats.hdf5.parser import messages
from shardmill.tasks.formats.hdf5.parser.metadata import CHECKSUM_BYTES, UNDEFINED, Metadata, has_checksum

# A node's size, a record's size, the height, and the root's address and number of records.
_TREE = struct.Struct("<6xIHHxxQH8x")
_NODE_PREFIX_BYTES = 6
_CHILD = struct.Struct("<QB")  # A leaf's address and number of records.
_NODE_BYTES = 512  # The size that HDF5 gives them, on which the width of that number depends.
# Of filters and flags; the table's width, first and largest block; an offset's bits; the root and its rows.
_HEAP = struct.Struct("<7xHB100xHQQHxxQH")
_BLOCKS_HAVE_CHECKSUMS = 0x02
_BLOCK_PREFIX_BYTES = 13  # Before the block's own offset.
_LARGEST_BLOCK = 8 << 10  # h5py is quicker at the checksums of larger ones.
# By the message that points to the tree: the kind of its records, and the form of one around its heap id.
_RECORDS = {
    messages.LINK_INFO: (b"\x05", struct.Struct("<4xB4sH0s")),
    messages.ATTRIBUTE_INFO: (b"\x08", struct.Struct("<B5sH1s8x")),
}


def dense_messages(metadata: Metadata, bodies: dict[int, bytes], kind: int) -> Iterator[tuple[bytes, int]]:
    """Yield the body and address of each link (`LINK_INFO`) or attribute (`ATTRIBUTE_INFO`) in the heap."""
    if kind not in bodies:
        return
    order_bytes = (8 if kind == messages.LINK_INFO else 2) * (bodies[kind][1] & 1)
    heap_address, tree = messages.PAIR.unpack_from(bodies[kind], 2 + order_bytes)
    if heap_address == UNDEFINED:
        return
    code, record = _RECORDS[kind]
    ids = list(record.iter_unpack(_records(metadata, tree, code, record.size)))
    heap = _FractalHeap(metadata, heap_address)
    for is_apart, offset, size, flags in ids:
        if is_apart or any(flags):  # It is too large for the heap's blocks, or is shared.
            raise Unexpected
        yield heap.read(int.from_bytes(offset, "little"), size)


def _records(metadata: Metadata, address: int, code: bytes, size: int) -> bytes:
    """Return all the records of a B-tree, back to back and in no order."""
    node_bytes, stated, height, root, count = _TREE.unpack(
        metadata.read_checked(address, _TREE.size, b"BTHD\0" + code)
    )
    if (node_bytes, stated) != (_NODE_BYTES, size) or height > 1:
        raise Unexpected

    def node(at: int, nbytes: int, signature: bytes) -> bytes:
        return metadata.read_checked(at, _NODE_PREFIX_BYTES + nbytes, signature + code)[_NODE_PREFIX_BYTES:]

    if not height:
        return node(root, count * size, b"BTLF\0")
    inner = node(root, count * size + (count + 1) * _CHILD.size, b"BTIN\0")
    leaves = (node(at, held * size, b"BTLF\0") for at, held in _CHILD.iter_unpack(inner[count * size :]))
    return b"".join([inner[: count * size], *leaves])


class _FractalHeap:
    """A table of blocks, whose size doubles from row to row. Offsets count through all of them."""

    def __init__(self, metadata: Metadata, address: int) -> None:
        header = metadata.read_checked(address, _HEAP.size, b"FRHP\0")
        filters, flags, width, first, largest, bits, root, rows = _HEAP.unpack(header)
        is_small = first << max(0, rows - 2) <= min(largest, _LARGEST_BLOCK)
        if filters or not (width and is_small and flags & _BLOCKS_HAVE_CHECKSUMS):
            raise Unexpected
        self._metadata, self._prefix_bytes = metadata, _BLOCK_PREFIX_BYTES + (bits + 7) // 8
        self._addresses: tuple[int, ...] = (root,)
        if rows:
            table = metadata.read_checked(root, self._prefix_bytes + 8 * width * rows, b"FHIB\0")
            self._addresses = struct.unpack_from(f"<{width * rows}Q", table, self._prefix_bytes)
        self._sizes = [first << max(0, place // width - 1) for place in range(len(self._addresses))]
        self._starts = list(itertools.accumulate(self._sizes, initial=0))
        self._blocks: dict[int, bytes] = {}

    def read(self, offset: int, size: int) -> tuple[bytes, int]:
        """Return an object and its address."""
        place = bisect.bisect(self._starts, offset) - 1
        at = offset - self._starts[place]
        if place not in self._blocks:
            self._blocks[place] = self._read_block(place)
        if at + size > self._sizes[place]:
            raise Unexpected
        return self._blocks[place][at : at + size], self._addresses[place] + at

    def _read_block(self, place: int) -> bytes:
        block, at = self._metadata.read(self._addresses[place], self._sizes[place]), self._prefix_bytes
        # The checksum lies within the block, and counts there as zeros.
        before, checksum, after = block[:at], block[at : at + CHECKSUM_BYTES], block[at + CHECKSUM_BYTES :]
        if not before.startswith(b"FHDB\0") or not has_checksum(
            before + bytes(CHECKSUM_BYTES) + after + checksum
        ):
            raise Unexpected
        return block
