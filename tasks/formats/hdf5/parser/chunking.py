"""Parse the layout message of a chunked dataset, and the top of its chunk index."""

import itertools
import math
import struct

from shardmill.tasks.formats.hdf5.direct import index
from shardmill.tasks.formats.hdf5.errors import Unexpected
from shardmill.tasks.formats.hdf5.parser.metadata import UNDEFINED, Metadata

_SINGLE_CHUNK, _FIXED_ARRAY = 1, 3
_SIZE_IS_STATED = 0x02
_ARRAY_HEADER = struct.Struct(
    "<5x?BBQQ"
)  # Filtered or not, an entry's size, page bits, entries, their address.
_ARRAY_PREFIX_BYTES = 14


def parse_chunking(
    metadata: Metadata, layout: bytes, shape: tuple[int, ...], cell_size: int
) -> tuple[tuple[int, ...], bytes, int | None]:
    """Return the `chunk`, `keys` and `height` of a `Chunked` place."""
    rank = len(shape)
    if layout[0] == 3:
        axes, address, *sizes = struct.unpack_from(f"<BQ{rank + 1}I", layout, 2)
    else:
        flags, axes, width = layout[2:5]
        at = 5 + width * (rank + 1)
        sizes = [int.from_bytes(layout[start : start + width], "little") for start in range(5, at, width)]
    chunk = tuple(sizes[:-1])
    if not rank or axes != rank + 1 or sizes[-1] != cell_size or not all(chunk):
        raise Unexpected
    if layout[0] > 3:
        entries = _entries(metadata, layout[at:], flags, math.prod(sizes))
        starts = [range(0, length, size) for length, size in zip(shape, chunk, strict=True)]
        if len(entries) != math.prod(map(len, starts)):  # The index has room for the dataset to grow.
            raise Unexpected
        rows = zip(entries, itertools.product(*starts), strict=True)
        return (
            chunk,
            index.pack_keys(rank, (entry + first for entry, first in rows if entry[0] != UNDEFINED)),
            None,
        )
    if address == UNDEFINED:
        return chunk, b"", 0
    return chunk, *index.parse_node(metadata.read(address, index.node_bytes(rank)), rank)


def _entries(metadata: Metadata, description: bytes, flags: int, chunk_bytes: int) -> list[tuple[int, ...]]:
    """List each chunk's address, size and filter mask in C order, from the two simplest kinds of index."""
    if description[0] == _SINGLE_CHUNK and flags == _SIZE_IS_STATED:
        size, mask, address = struct.unpack_from("<xQIQ", description)
        return [(address, size, mask)]
    if description[0] == _SINGLE_CHUNK and not flags:
        return [(*struct.unpack_from("<xQ", description), chunk_bytes, 0)]
    if description[0] != _FIXED_ARRAY or flags:
        raise Unexpected
    header = metadata.read_checked(struct.unpack_from("<xxQ", description)[0], _ARRAY_HEADER.size, b"FAHD\0")
    is_filtered, width, page_bits, count, address = _ARRAY_HEADER.unpack(header)
    if count > 1 << page_bits:
        raise Unexpected
    block = metadata.read_checked(address, _ARRAY_PREFIX_BYTES + count * width, b"FADB\0")[
        _ARRAY_PREFIX_BYTES:
    ]
    if not is_filtered:
        return [(address, chunk_bytes, 0) for (address,) in struct.iter_unpack("<Q", block)]
    entries = struct.iter_unpack(f"<Q{width - 12}sI", block)
    return [(address, int.from_bytes(size, "little"), mask) for address, size, mask in entries]
