"""The messages of a classic object header, as the HDF5 file format specification lays them out."""

import functools
import struct

from shardmill.tasks.sources.hdf5.filters import can_undo
from shardmill.tasks.sources.hdf5.places import Unexpected

DATASPACE, DATATYPE, FILL, LAYOUT, FILTERS = 0x01, 0x03, 0x05, 0x08, 0x0B
ATTRIBUTE, CONTINUATION, SYMBOL_TABLE = 0x0C, 0x10, 0x11
_IGNORED = (0x00, 0x04, 0x0D, 0x0E, 0x12)  # Free space, a copy of the fill value, a comment, and times.
UNDERSTOOD = {DATASPACE, DATATYPE, FILL, LAYOUT, FILTERS, ATTRIBUTE, CONTINUATION, SYMBOL_TABLE, *_IGNORED}
SHARED = 0x02  # A flag: the message is stored elsewhere.
COMPACT, CONTIGUOUS, CHUNKED = b"\x03\x00", b"\x03\x01", b"\x03\x02"  # How a layout message starts.

_ATTRIBUTE = struct.Struct("<BBHHH")
_FILTER = struct.Struct("<HHxxH")
_FILL = struct.Struct("<BxBB")
_FILL_NEVER = 1


def _padded(size: int) -> int:
    return size + 7 & ~7


def cell_size(datatype: bytes) -> int:
    return int.from_bytes(datatype[4:8], "little")


@functools.lru_cache(maxsize=1024)
def shape_of(dataspace: bytes) -> tuple[int, ...]:
    version, rank, has_limits = dataspace[:3]
    shape = struct.unpack_from(f"<{rank}Q", dataspace, 8)
    limits = struct.unpack_from(f"<{rank}Q", dataspace, 8 + 8 * rank) if has_limits else shape
    if version != 1 or rank > 32 or any(map(int.__gt__, shape, limits)):
        raise Unexpected
    return shape


def parse_attribute(body: bytes) -> tuple[bytes, bytes, tuple[int, ...], int]:
    """The name, the datatype message, the shape, and where in the body the value starts."""
    version, flags, name_size, type_size, space_size = _ATTRIBUTE.unpack_from(body)
    if version == 1:
        name_at = 8
        type_at = name_at + _padded(name_size)
        space_at = type_at + _padded(type_size)
        value_at = space_at + _padded(space_size)
    elif version == 3 and not flags:
        name_at = 9
        type_at = name_at + name_size
        space_at = type_at + type_size
        value_at = space_at + space_size
    else:
        raise Unexpected
    name = body[name_at : body.index(0, name_at)]
    if len(name) != name_size - 1:
        raise Unexpected
    return (
        name,
        body[type_at : type_at + type_size],
        shape_of(body[space_at : space_at + space_size]),
        value_at,
    )


def parse_chunking(layout: bytes, rank: int, size: int) -> tuple[int, tuple[int, ...]]:
    """The address of the chunk index, and the shape of a chunk."""
    axes, address, *chunk, stated_size = struct.unpack_from(f"<BQ{rank + 1}I", layout, 2)
    if not rank or axes != rank + 1 or stated_size != size or not all(chunk):
        raise Unexpected
    return address, tuple(chunk)


@functools.lru_cache(maxsize=64)
def parse_filters(pipeline: bytes) -> tuple[tuple[int, int], ...]:
    """Each filter's id and first parameter."""
    version, count = pipeline[:2]
    filters, at = [], 8
    for _ in range(count):
        number, name_size, parameters = _FILTER.unpack_from(pipeline, at)
        at += _FILTER.size + _padded(name_size)
        filters.append((number, struct.unpack_from("<I", pipeline, at)[0] if parameters else 0))
        at += _padded(4 * parameters)
    if version != 1 or not can_undo([number for number, _ in filters]):
        raise Unexpected
    return tuple(filters)


def parse_fill(message: bytes, size: int) -> bytes:
    """One cell, or nothing for zeros."""
    version, when, is_defined = _FILL.unpack_from(message)
    held = struct.unpack_from("<i", message, 4)[0] if is_defined else 0
    if version > 2 or (held > 0 and not held == size <= len(message) - 8):
        raise Unexpected
    return message[8 : 8 + held] if held > 0 and when != _FILL_NEVER else b""
