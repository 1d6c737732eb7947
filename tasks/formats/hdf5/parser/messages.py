"""The messages of an object header, as the HDF5 file format specification lays them out."""

import functools
import struct

from shardmill.tasks.formats.hdf5.direct.filters import can_undo
from shardmill.tasks.formats.hdf5.errors import Unexpected
from shardmill.tasks.formats.hdf5.parser.metadata import UNDEFINED

DATASPACE, LINK_INFO, DATATYPE, FILL, LINK, LAYOUT, FILTERS = 0x01, 0x02, 0x03, 0x05, 0x06, 0x08, 0x0B
ATTRIBUTE, CONTINUATION, SYMBOL_TABLE, ATTRIBUTE_INFO = 0x0C, 0x10, 0x11, 0x15
# Free space, a copy of the fill value, hints for a group, a comment, two kinds of time and a count of links.
_IGNORED = {0x00, 0x04, 0x0A, 0x0D, 0x0E, 0x12, 0x16}
UNDERSTOOD = _IGNORED | {DATASPACE, LINK_INFO, DATATYPE, FILL, LINK, LAYOUT, FILTERS}
UNDERSTOOD |= {ATTRIBUTE, CONTINUATION, SYMBOL_TABLE, ATTRIBUTE_INFO}
COMPACT, CONTIGUOUS, CHUNKED = range(3)
PAIR = struct.Struct("<QQ")

_ATTRIBUTE = struct.Struct("<BBHHH")
_LINK_HAS_ORDER, _LINK_HAS_KIND, _LINK_HAS_CHARSET = 0x04, 0x08, 0x10
_FILL_NEVER, _FILL_IS_DEFINED = 1, 0x20
_FIRST_NAMED_FILTER = 256  # HDF5's own are stored with no name.
_NULL_SPACE = 2


def _padded(size: int) -> int:
    return size + 7 & ~7


def cell_size(datatype: bytes) -> int:
    return int.from_bytes(datatype[4:8], "little")


@functools.lru_cache(maxsize=1024)
def shape_of(dataspace: bytes) -> tuple[int, ...]:
    version, rank, has_limits, kind = dataspace[:4]
    at = 8 if version == 1 else 4
    shape = struct.unpack_from(f"<{rank}Q", dataspace, at)
    limits = struct.unpack_from(f"<{rank}Q", dataspace, at + 8 * rank) if has_limits else shape
    if version not in (1, 2) or kind == _NULL_SPACE or rank > 32 or any(map(int.__gt__, shape, limits)):
        raise Unexpected
    return shape


def parse_attribute(body: bytes) -> tuple[bytes, bytes, tuple[int, ...], int]:
    """Return the name, the datatype message, the shape, and where in the body the value starts."""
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


def parse_link(body: bytes) -> tuple[bytes, int]:
    """Return a link's name and its address, which is undefined unless the link is hard."""
    version, flags = body[:2]
    at = (
        2 + bool(flags & _LINK_HAS_KIND) + 8 * bool(flags & _LINK_HAS_ORDER) + bool(flags & _LINK_HAS_CHARSET)
    )
    start = at + (1 << (flags & 3))
    stop = start + int.from_bytes(body[at:start], "little")
    if version != 1:
        raise Unexpected
    is_hard = not (flags & _LINK_HAS_KIND and body[2])
    return body[start:stop], struct.unpack_from("<Q", body, stop)[0] if is_hard else UNDEFINED


@functools.lru_cache(maxsize=64)
def parse_filters(pipeline: bytes) -> tuple[tuple[int, int], ...]:
    """Return each filter's id and first parameter."""
    version, count = pipeline[:2]
    filters, at = [], 8 if version == 1 else 2
    for _ in range(count):
        if version == 1:
            number, name_size, parameters = struct.unpack_from("<HHxxH", pipeline, at)
            at, size = at + 8 + _padded(name_size), _padded(4 * parameters)
        elif int.from_bytes(pipeline[at : at + 2], "little") >= _FIRST_NAMED_FILTER:
            number, name_size, parameters = struct.unpack_from("<HHxxH", pipeline, at)
            at, size = at + 8 + name_size, 4 * parameters
        else:
            number, parameters = struct.unpack_from("<HxxH", pipeline, at)
            at, size = at + 6, 4 * parameters
        filters.append((number, struct.unpack_from("<I", pipeline, at)[0] if parameters else 0))
        at += size
    if version not in (1, 2) or not can_undo([number for number, _ in filters]):
        raise Unexpected
    return tuple(filters)


def parse_fill(message: bytes, size: int) -> bytes:
    """Return the bytes of one cell of the fill value, or none if it is zero."""
    if message[0] == 3:
        when, is_defined, at = message[1] >> 2 & 3, message[1] & _FILL_IS_DEFINED, 6
    else:
        when, is_defined, at = message[2], message[3], 8
    held = struct.unpack_from("<i", message, at - 4)[0] if is_defined else 0
    if message[0] > 3 or (held > 0 and not held == size <= len(message) - at):
        raise Unexpected
    return message[at : at + held] if held > 0 and when != _FILL_NEVER else b""
