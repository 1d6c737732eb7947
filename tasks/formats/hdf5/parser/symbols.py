"""The B-trees in which classic groups keep their members."""

import bisect
import struct
from collections.abc import Iterator
from typing import NamedTuple

from shardmill.tasks.formats.hdf5.direct.buffers import remember
from shardmill.tasks.formats.hdf5.direct.index import NODE
from shardmill.tasks.formats.hdf5.errors import Unexpected
from shardmill.tasks.formats.hdf5.parser.messages import PAIR
from shardmill.tasks.formats.hdf5.parser.metadata import Metadata

_LOCAL_HEAP = struct.Struct("<8sQ8xQ")
_LEAF = struct.Struct("<6sH")
_SYMBOL = struct.Struct("<QQ24x")
_CACHED = 1024


class _Node(NamedTuple):
    names: list[bytes]  # The last name under each child.
    children: list[int]
    height: int  # -1 for a leaf, whose children are objects.


class Symbols:
    """Reads the members of old-style groups. Each method takes a group's symbol table message."""

    def __init__(self, metadata: Metadata) -> None:
        self._read = metadata.read
        self._nodes: dict[int, _Node] = {}
        self._heaps: dict[int, bytes] = {}

    def members(self, table: bytes) -> list[tuple[bytes, int]]:
        """List the name and address of each member of a group."""
        address, heap = PAIR.unpack(table)
        leaves = self._leaves(address, heap, None, set())
        return [member for leaf in leaves for member in zip(leaf.names, leaf.children, strict=True)]

    def address(self, table: bytes, name: bytes) -> int:
        """Find the address of one member of a group. A soft link's is undefined."""
        address, heap = PAIR.unpack(table)
        node = self._node(address, heap, None)
        while node.height >= 0:
            node = self._node(node.children[bisect.bisect_left(node.names, name)], heap, node.height - 1)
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
            node = remember(self._nodes, address, self._parse_node(address, heap, height == -1), _CACHED)
        if height is not None and node.height != height:
            raise Unexpected
        return node

    def _parse_node(self, address: int, heap: int, is_leaf: bool) -> _Node:
        if is_leaf:
            signature, count = _LEAF.unpack(self._read(address, _LEAF.size))
            is_valid, height = signature == b"SNOD\x01\x00", -1
            pairs = list(_SYMBOL.iter_unpack(self._read(address + _LEAF.size, count * _SYMBOL.size)))
        else:
            signature, kind, height, count = NODE.unpack(self._read(address, NODE.size))
            is_valid = (signature, kind) == (b"TREE", 0)
            body = self._read(address + NODE.size + 8, count * PAIR.size)
            pairs = [(key, child) for child, key in PAIR.iter_unpack(body)]
        if not is_valid:
            raise Unexpected
        text = self._heap(heap)
        return _Node([text[at : text.index(0, at)] for at, _ in pairs], [child for _, child in pairs], height)

    def _heap(self, heap: int) -> bytes:
        if text := self._heaps.get(heap):
            return text
        signature, size, address = _LOCAL_HEAP.unpack(self._read(heap, _LOCAL_HEAP.size))
        if not signature.startswith(b"HEAP\x00"):
            raise Unexpected
        return remember(self._heaps, heap, self._read(address, size), _CACHED)
