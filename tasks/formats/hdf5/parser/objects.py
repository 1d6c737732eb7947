"""Describe a file's objects from its own bytes.

Opening an object through the library costs more than reading a small dataset, so the plain cases are
parsed here. Anything else, damage included, raises one of `DECLINED`, and the library describes it.
"""

import contextlib
import functools
import math
import struct
from collections.abc import Callable

from shardmill.tasks.formats.hdf5.direct.buffers import remember
from shardmill.tasks.formats.hdf5.entries import Attributes, Datatype, GroupListing, ObjectEntry
from shardmill.tasks.formats.hdf5.errors import Unexpected
from shardmill.tasks.formats.hdf5.names import to_text
from shardmill.tasks.formats.hdf5.parser import messages
from shardmill.tasks.formats.hdf5.parser.chunking import parse_chunking
from shardmill.tasks.formats.hdf5.parser.datatypes import plain_datatype
from shardmill.tasks.formats.hdf5.parser.dense import dense_messages
from shardmill.tasks.formats.hdf5.parser.headers import Header, parse_header
from shardmill.tasks.formats.hdf5.parser.metadata import Metadata
from shardmill.tasks.formats.hdf5.parser.symbols import Symbols
from shardmill.tasks.formats.hdf5.places import INLINE_BYTES, Chunked, Contiguous, Inline, Place
from shardmill.tasks.readers.tree import Group

DECLINED = (Unexpected, struct.error, LookupError, ValueError)

_CACHED = 256


class Parser:
    """Describes a file's groups, datasets and attributes without h5py.

    `look_up` gives the address of a member of a group that has too many to be parsed here.
    """

    def __init__(self, metadata: Metadata, root: int, look_up: Callable[[str, bytes], int]) -> None:
        self._metadata, self._root, self._look_up = metadata, root, look_up
        self._symbols = Symbols(metadata)
        self._headers: dict[str, Header] = {}
        self._large_groups: set[int] = set()  # By address: those whose links only `look_up` can find.

    def members(self, group: str) -> GroupListing:
        header = self._header(group)
        if table := header.bodies.get(messages.SYMBOL_TABLE):
            members = self._symbols.members(table)
            names = [name for name, _ in members]
            if len(members) <= _CACHED:  # They are about to be looked up.
                header.links.update(members)
        else:
            self._add_dense_links(header)
            names = sorted(header.links)
        return GroupListing(header.lineage[-1], list(map(to_text, names)))

    def node(self, path: str) -> Group | ObjectEntry:
        bodies = self._header(path).bodies
        if messages.SYMBOL_TABLE in bodies or messages.LINK_INFO in bodies:
            return Group(path)
        shape, datatype = messages.shape_of(bodies[messages.DATASPACE]), _datatype(bodies[messages.DATATYPE])
        return ObjectEntry(shape, datatype, self._place(bodies, shape, datatype))

    def _place(self, bodies: dict[int, bytes], shape: tuple[int, ...], datatype: Datatype) -> Place:
        layout, size, base = bodies[messages.LAYOUT], math.prod(shape) * datatype.size, self._metadata.base
        kind = layout[1] if 3 <= layout[0] <= 5 else None
        if kind == messages.CHUNKED:
            filters = messages.parse_filters(bodies[messages.FILTERS]) if messages.FILTERS in bodies else ()
            fill = messages.parse_fill(bodies[messages.FILL], datatype.size)
            chunk, keys, height = parse_chunking(self._metadata, layout, shape, datatype.size)
            return Chunked(datatype.stored, chunk, filters, fill, keys, height, base)
        if kind == messages.CONTIGUOUS:
            address, held = messages.PAIR.unpack_from(layout, 2)
            if held == size and (not size or address + size <= self._metadata.end):
                return Contiguous(datatype.stored, base + address if size else 0)
        if kind == messages.COMPACT and int.from_bytes(layout[2:4], "little") == size <= len(layout) - 4:
            return Inline(datatype.stored, layout[4 : 4 + size])
        raise Unexpected

    def attributes(self, path: str) -> Attributes:
        entries, header = {}, self._header(path)
        dense = dense_messages(self._metadata, header.bodies, messages.ATTRIBUTE_INFO)
        for body, address in (*header.attributes, *dense):
            name, message, shape, start = messages.parse_attribute(body)
            datatype = _datatype(message)
            size = math.prod(shape) * datatype.size
            if start + size > len(body):
                raise Unexpected
            place: Place = Contiguous(datatype.stored, self._metadata.base + address + start)
            if size <= INLINE_BYTES:
                place = Inline(datatype.stored, body[start : start + size])
            entries[name] = ObjectEntry(shape, datatype, place)
        is_dataset = messages.LAYOUT in header.bodies
        return Attributes(entries, _datatype(header.bodies[messages.DATATYPE]).enums if is_dataset else ())

    def close(self) -> None:
        self._metadata.close()

    def _header(self, path: str) -> Header:
        if header := self._headers.get(path):
            return header
        lineage: tuple[int, ...] = (self._root,)
        if path:
            parent, _, name = path.rpartition("/")
            group = self._header(parent)
            # A link that is not hard has no address, so reading its header fails.
            address = self._address(group, parent, name.encode())
            if address in group.lineage:
                raise Unexpected
            lineage = (*group.lineage, address)
        return remember(self._headers, path, parse_header(self._metadata, lineage), _CACHED)

    def _address(self, group: Header, path: str, name: bytes) -> int:
        if name in group.links:
            return group.links[name]
        if table := group.bodies.get(messages.SYMBOL_TABLE):
            return self._symbols.address(table, name)
        if group.links or messages.LINK_INFO not in group.bodies:
            raise Unexpected
        if group.lineage[-1] not in self._large_groups:
            with contextlib.suppress(Unexpected):
                self._add_dense_links(group)
                return group.links[name]
            self._large_groups.add(group.lineage[-1])
        return self._look_up(path, name)

    def _add_dense_links(self, group: Header) -> None:
        dense = dense_messages(self._metadata, group.bodies, messages.LINK_INFO)
        group.links.update([messages.parse_link(body) for body, _ in dense])


@functools.lru_cache(maxsize=1024)
def _datatype(message: bytes) -> Datatype:
    datatype = plain_datatype(message)
    if datatype.size != messages.cell_size(message):
        raise Unexpected
    return datatype
