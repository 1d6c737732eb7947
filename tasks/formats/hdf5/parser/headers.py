"""Split an object's header, of either version, into its messages."""

import struct
from collections.abc import Container, Iterator
from typing import NamedTuple

from shardmill.tasks.formats.hdf5.errors import Unexpected
from shardmill.tasks.formats.hdf5.parser import messages
from shardmill.tasks.formats.hdf5.parser.metadata import CHECKSUM_BYTES, Metadata

_CLASSIC_PREFIX = struct.Struct("<BxHxxxxIxxxx")
_CLASSIC_MESSAGE = struct.Struct("<HHBxxx")
_MESSAGE, _ORDERED_MESSAGE = struct.Struct("<BHB"), struct.Struct("<BHBxx")
_HAS_ORDER, _HAS_LIMITS, _HAS_TIMES = 0x04, 0x10, 0x20
_SHARED = 0x02  # The message is stored elsewhere.
_MOST_BLOCKS = 4096


class Header(NamedTuple):
    bodies: dict[int, bytes]  # By message type.
    attributes: list[tuple[bytes, int]]  # Each message's body and its address.
    links: dict[bytes, int]  # Each name's address, if the group holds its links itself or has been listed.
    lineage: tuple[int, ...]  # The addresses of the groups above the object, then its own.


def parse_header(
    metadata: Metadata, lineage: tuple[int, ...], understood: Container[int] = messages.UNDERSTOOD
) -> Header:
    """Parse the header at the last of these addresses. An unknown message raises `Unexpected`."""
    header, count = Header({}, [], {}, lineage), 0
    continued: list[tuple[int, int]] = []
    prefix = metadata.read(lineage[-1], _CLASSIC_PREFIX.size)
    is_classic = prefix[0] == 1
    blocks = _classic_blocks if is_classic else _blocks
    for block, address, at, form in blocks(metadata, lineage[-1], prefix, continued):
        size, end = form.size, len(block)
        while at + size <= end:
            kind, length, flags = form.unpack_from(block, at)
            at, count = at + size + length, count + 1
            if at > end or flags & _SHARED or kind not in understood:
                raise Unexpected
            if kind == messages.ATTRIBUTE:
                header.attributes.append((block[at - length : at], address + at - length))
            elif kind == messages.LINK:
                name, target = messages.parse_link(block[at - length : at])
                header.links[name] = target
            elif kind == messages.CONTINUATION:
                continued.append(messages.PAIR.unpack_from(block, at - length))
                if len(continued) > _MOST_BLOCKS or continued[-1] in continued[:-1]:
                    raise Unexpected
            elif kind:
                header.bodies[kind] = block[at - length : at]
    if is_classic and count != _CLASSIC_PREFIX.unpack(prefix)[1]:
        raise Unexpected
    return header


# A block, its address, where its messages start and how each begins.
_Blocks = Iterator[tuple[bytes, int, int, struct.Struct]]


def _classic_blocks(
    metadata: Metadata, address: int, prefix: bytes, continued: list[tuple[int, int]]
) -> _Blocks:
    """Yield the blocks of a version 1 header. The caller adds to `continued` as it finds further ones."""
    continued.append((address + len(prefix), _CLASSIC_PREFIX.unpack(prefix)[2]))
    for start, size in continued:
        yield metadata.read(start, size), start, 0, _CLASSIC_MESSAGE


def _blocks(metadata: Metadata, address: int, prefix: bytes, continued: list[tuple[int, int]]) -> _Blocks:
    flags = prefix[5]
    at, width = 6 + 16 * bool(flags & _HAS_TIMES) + 4 * bool(flags & _HAS_LIMITS), 1 << (flags & 3)
    size = int.from_bytes(metadata.read(address + at, width), "little")
    form = _ORDERED_MESSAGE if flags & _HAS_ORDER else _MESSAGE
    yield metadata.read_checked(address, at + width + size, b"OHDR\x02"), address, at + width, form
    for start, size in continued:
        yield metadata.read_checked(start, size - CHECKSUM_BYTES, b"OCHK"), start, 4, form
