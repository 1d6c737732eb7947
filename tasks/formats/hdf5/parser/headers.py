"""Split an object's header, of either version, into its messages."""

import struct
from collections.abc import Iterator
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


def parse_header(metadata: Metadata, lineage: tuple[int, ...]) -> Header:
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
            if at > end or flags & _SHARED or kind not in messages.UNDERSTOOD:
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


def message_kinds(metadata: Metadata, address: int) -> Iterator[int]:
    """Yield the type of each message in the header at `address`, whether or not we can parse it."""
    continued: list[tuple[int, int]] = []
    prefix = metadata.read(address, _CLASSIC_PREFIX.size)
    blocks = _classic_blocks if prefix[0] == 1 else _blocks
    for block, _, at, form in blocks(metadata, address, prefix, continued):
        while at + form.size <= len(block):
            kind, length, _ = form.unpack_from(block, at)
            if kind == messages.CONTINUATION:
                continued.append(messages.PAIR.unpack_from(block, at + form.size))
            if len(continued) > _MOST_BLOCKS:
                raise Unexpected
            at += form.size + length
            yield kind


# A block, its address, where its messages start and how each begins.
_Blocks = Iterator[tuple[bytes, int, int, struct.Struct]]


def _classic_blocks(
    metadata: Metadata, address: int, prefix: bytes, continued: list[tuple[int, int]]
) -> _Blocks:
    """`continued` grows as the caller finds the messages that point to further blocks."""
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
