"""Describe the objects of a file in HDF5's classic layout, which is what h5py writes by default.

Opening an object through the library costs more than reading a small dataset, so the plain cases are
parsed here. Anything else, damage included, raises one of `DECLINED`, and the library describes it.
"""

import bisect
import functools
import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from shardmill.storage.stores import Blob
from shardmill.tasks.sources.hdf5 import index, messages
from shardmill.tasks.sources.hdf5.buffers import remember
from shardmill.tasks.sources.hdf5.datatypes import plain_datatype
from shardmill.tasks.sources.hdf5.names import to_text
from shardmill.tasks.sources.hdf5.places import (
    INLINE_BYTES,
    Attributes,
    Chunked,
    Contiguous,
    Datatype,
    Entry,
    Inline,
    Listing,
    Place,
    Unexpected,
)
from shardmill.tasks.sources.tree import Group

DECLINED = (Unexpected, struct.error, LookupError, ValueError)

_PREFIX = struct.Struct("<BxHxxxxIxxxx")
_MESSAGE = struct.Struct("<HHBxxx")
_PAIR = struct.Struct("<QQ")
_LOCAL_HEAP = struct.Struct("<8sQ8xQ")
_LEAF = struct.Struct("<6sH")
_SYMBOL = struct.Struct("<QQ24x")
_UNDEFINED = 2**64 - 1
_CACHED = 256


class _Header(NamedTuple):
    bodies: dict[int, bytes]  # By message type.
    attributes: list[tuple[bytes, int]]  # Each message's body and its offset in the file.
    lineage: tuple[int, ...]  # The addresses of the groups above the object, then its own.


class _Node(NamedTuple):
    """A node of a group's B-tree."""

    names: list[bytes]  # The last name under each child.
    children: list[int]
    height: int  # -1 for a leaf, whose children are objects.


class Classic:
    def __init__(self, blob: Blob, base: int, root: int) -> None:
        self._stream, self._size = blob.stream(), blob.size
        self._base, self._root = base, root
        self._headers: dict[str, _Header] = {}
        self._nodes: dict[int, _Node] = {}
        self._heaps: dict[int, bytes] = {}

    def members(self, group: str) -> Listing:
        tree, heap = _PAIR.unpack(self._header(group).bodies[messages.SYMBOL_TABLE])
        names = [to_text(name) for leaf in self._leaves(tree, heap, None, set()) for name in leaf.names]
        return Listing(self._header(group).lineage[-1], names)

    def node(self, path: str) -> Group | Entry:
        bodies = self._header(path).bodies
        if messages.SYMBOL_TABLE in bodies:
            return Group(path)
        shape = messages.shape_of(bodies[messages.DATASPACE])
        datatype = _datatype(bodies[messages.DATATYPE])
        layout = bodies[messages.LAYOUT]
        size = math.prod(shape) * datatype.size
        if layout.startswith(messages.CHUNKED):
            return Entry(shape, datatype, self._chunked(bodies, shape, datatype))
        if layout.startswith(messages.CONTIGUOUS):
            address, held = _PAIR.unpack_from(layout, 2)
            if held == size and (not size or self._base + address + size <= self._size):
                return Entry(
                    shape, datatype, Contiguous(datatype.stored, self._base + address if size else 0)
                )
        if (
            layout.startswith(messages.COMPACT)
            and int.from_bytes(layout[2:4], "little") == size <= len(layout) - 4
        ):
            return Entry(shape, datatype, Inline(datatype.stored, layout[4 : 4 + size]))
        raise Unexpected

    def attributes(self, path: str) -> Attributes:
        entries, header = {}, self._header(path)
        for body, offset in header.attributes:
            name, message, shape, start = messages.parse_attribute(body)
            datatype = _datatype(message)
            size = math.prod(shape) * datatype.size
            if start + size > len(body):
                raise Unexpected
            place: Place = Contiguous(datatype.stored, offset + start)
            if size <= INLINE_BYTES:
                place = Inline(datatype.stored, body[start : start + size])
            entries[name] = Entry(shape, datatype, place)
        is_dataset = messages.LAYOUT in header.bodies
        return Attributes(entries, _datatype(header.bodies[messages.DATATYPE]).enums if is_dataset else ())

    def close(self) -> None:
        self._stream.close()

    def _read(self, address: int, size: int) -> bytes:
        if self._base + address + size > self._size:
            raise Unexpected
        self._stream.seek(self._base + address)
        return self._stream.read(size)

    def _header(self, path: str) -> _Header:
        if header := self._headers.get(path):
            return header
        address = self._root
        above: tuple[int, ...] = ()
        if path:
            parent, _, name = path.rpartition("/")
            group = self._header(parent)
            address, above = self._look_up(group, name.encode()), group.lineage
        if address in above:
            raise Unexpected
        return remember(self._headers, path, self._parse_header(address, above), _CACHED)

    def _parse_header(self, address: int, above: tuple[int, ...]) -> _Header:
        version, count, size = _PREFIX.unpack(self._read(address, _PREFIX.size))
        if version != 1:
            raise Unexpected
        header = _Header({}, [], (*above, address))
        blocks = [(address + _PREFIX.size, size)]
        for start, size in blocks:
            block, at = self._read(start, size), 0
            while at < size:
                kind, length, flags = _MESSAGE.unpack_from(block, at)
                at, count = at + _MESSAGE.size + length, count - 1
                if count < 0 or at > size or flags & messages.SHARED or kind not in messages.UNDERSTOOD:
                    raise Unexpected
                if kind == messages.ATTRIBUTE:
                    header.attributes.append((block[at - length : at], self._base + start + at - length))
                elif kind == messages.CONTINUATION:
                    blocks.append(_PAIR.unpack_from(block, at - length))
                elif kind:
                    header.bodies[kind] = block[at - length : at]
        if count:
            raise Unexpected
        return header

    def _look_up(self, group: _Header, name: bytes) -> int:
        address, heap = _PAIR.unpack(group.bodies[messages.SYMBOL_TABLE])
        node = self._node(address, heap, None)
        while node.height >= 0:
            node = self._node(node.children[bisect.bisect_left(node.names, name)], heap, node.height - 1)
        # A soft link has no address, so reading its header fails.
        return node.children[node.names.index(name)]

    def _leaves(self, address: int, heap: int, height: int | None, seen: set[int]) -> Iterator[_Node]:
        if address in seen:
            raise Unexpected
        seen.add(address)
        node = self._node(address, heap, height)
        if node.height < 0:
            yield node
        else:
            for child in node.children:
                yield from self._leaves(child, heap, node.height - 1, seen)

    def _node(self, address: int, heap: int, height: int | None) -> _Node:
        node = self._nodes.get(address)
        if node is None:
            node = remember(self._nodes, address, self._parse_node(address, heap, height == -1), 4 * _CACHED)
        if height is not None and node.height != height:
            raise Unexpected
        return node

    def _parse_node(self, address: int, heap: int, is_leaf: bool) -> _Node:
        if is_leaf:
            signature, count = _LEAF.unpack(self._read(address, _LEAF.size))
            is_valid, height = signature == b"SNOD\x01\x00", -1
            pairs = list(_SYMBOL.iter_unpack(self._read(address + _LEAF.size, count * _SYMBOL.size)))
        else:
            signature, kind, height, count = index.NODE.unpack(self._read(address, index.NODE.size))
            is_valid = (signature, kind) == (b"TREE", 0)
            body = self._read(address + index.NODE.size + 8, count * _PAIR.size)
            pairs = [(key, child) for child, key in _PAIR.iter_unpack(body)]
        if not is_valid:
            raise Unexpected
        text = self._names(heap)
        return _Node([text[at : text.index(0, at)] for at, _ in pairs], [child for _, child in pairs], height)

    def _names(self, heap: int) -> bytes:
        if text := self._heaps.get(heap):
            return text
        signature, size, address = _LOCAL_HEAP.unpack(self._read(heap, _LOCAL_HEAP.size))
        if not signature.startswith(b"HEAP\x00"):
            raise Unexpected
        return remember(self._heaps, heap, self._read(address, size), 4 * _CACHED)

    def _chunked(self, bodies: dict[int, bytes], shape: tuple[int, ...], datatype: Datatype) -> Chunked:
        size = datatype.size
        address, chunk = messages.parse_chunking(bodies[messages.LAYOUT], len(shape), size)
        filters = messages.parse_filters(bodies[messages.FILTERS]) if messages.FILTERS in bodies else ()
        fill = messages.parse_fill(bodies[messages.FILL], size)
        keys, height = b"", 0
        if address != _UNDEFINED:
            keys, height = index.parse_node(self._read(address, index.node_bytes(len(shape))), len(shape))
        return Chunked(datatype.stored, chunk, filters, fill, keys, height, self._base)


@functools.lru_cache(maxsize=1024)
def _datatype(message: bytes) -> Datatype:
    datatype = plain_datatype(message)
    if datatype.size != messages.cell_size(message):
        raise Unexpected
    return datatype
