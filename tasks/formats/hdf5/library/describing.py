"""Describe and read anything in a file through h5py, which is the reference for the fast paths."""

import contextlib
import functools
import math
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5s, h5t

from shardmill.storage.errors import InputError
from shardmill.storage.stores import Blob
from shardmill.tasks.formats.hdf5.direct.filters import can_undo
from shardmill.tasks.formats.hdf5.direct.index import pack_keys
from shardmill.tasks.formats.hdf5.entries import Attributes, Datatype, GroupListing, ObjectEntry
from shardmill.tasks.formats.hdf5.errors import NoSuchPath, Unexpected
from shardmill.tasks.formats.hdf5.library.conversions import (
    conversion_of,
    datatype_of,
    fields_read_as_integers,
)
from shardmill.tasks.formats.hdf5.library.external import segments
from shardmill.tasks.formats.hdf5.library.links import Files, Found, Unreachable
from shardmill.tasks.formats.hdf5.library.needs import Checker, prepare
from shardmill.tasks.formats.hdf5.library.reading import (
    AttributeReader,
    ExternalReader,
    TransposedReader,
    ValueFetcher,
)
from shardmill.tasks.formats.hdf5.names import to_bytes, to_text
from shardmill.tasks.formats.hdf5.places import (
    INLINE_BYTES,
    Chunked,
    Contiguous,
    Indirect,
    Inline,
    InlineText,
    Place,
    stored_dtype,
)
from shardmill.tasks.readers.remarks import Remarks
from shardmill.tasks.readers.tree import Group, Link, StoredClasses

_MOST_LISTED_CHUNKS = 250_000


class Library:
    """With `reference`, entries get no places, so that all of their values are read here too."""

    def __init__(self, blob: Blob, folder: str, *, reference: bool) -> None:
        self._reference = reference
        self._files = Files(blob, folder)
        self._checker = Checker(self._files)
        self.written_chunks: dict[str, tuple[tuple[int, ...], int]] = {}  # By path: their shape and number.

    def remarks(self) -> Remarks:
        return self._files.remarks()

    def paths(self) -> dict[int, str]:
        return self._files.main.paths

    def _open(self, path: str) -> Any:
        """None for a link that is not followed, which has neither members nor attributes."""
        try:
            return self._files.find(path).id
        except Unreachable:
            return None

    def members(self, group: str) -> GroupListing:
        item = self._open(group)
        if not isinstance(item, h5g.GroupID):
            return GroupListing(None, [])
        names: list[bytes] = []
        item.links.iterate(names.append)
        return GroupListing(self._files.find(group)[1:], [to_text(name) for name in sorted(names)])

    def address(self, group: str, name: bytes) -> int:
        """Of a hard link's target."""
        item = self._files.find(group).id
        if not item.links.exists(name) or (link := item.links.get_info(name)).type != h5l.TYPE_HARD:
            raise Unexpected
        return link.u

    def node(self, path: str) -> Group | Link | ObjectEntry:
        try:
            found = self._files.find(path)
        except Unreachable as reason:
            return Link(path, self._files.target(path), str(reason))
        if not isinstance(found.id, h5d.DatasetID):
            return Group(path)
        datatype = datatype_of(found.id.get_type())
        found, creation = prepare(found)
        try:
            place: Place = Indirect(self._checker.check(found, creation))
        except InputError as error:
            return ObjectEntry(_declared_shape(found, creation), datatype, problem=str(error))
        shape = found.id.shape
        if shape is not None and datatype.stored and not self._reference and self._is_direct(found):
            with contextlib.suppress(Unexpected):
                place = _place(found, creation, shape, datatype)
        if isinstance(place, Indirect) and found.file.path and creation.get_layout() == h5d.CHUNKED:
            self.written_chunks[path] = creation.get_chunk(), found.id.get_num_chunks()
        return ObjectEntry(shape, datatype, place)

    def _is_direct(self, found: Found) -> bool:
        return found.file is self._files.main and found.file.superblock.is_64_bit

    def attributes(self, path: str) -> Attributes:
        names: list[bytes] = []
        item = self._open(path)
        if item is not None and h5a.get_num_attrs(item):
            h5a.iterate(item, names.append)
        enums = datatype_of(item.get_type()).enums if isinstance(item, h5d.DatasetID) else ()
        return Attributes({name: self._attribute(h5a.open(item, name)) for name in names}, enums)

    def _attribute(self, item: Any) -> ObjectEntry:
        kind, shape = item.get_type(), item.shape
        datatype = datatype_of(kind)
        if shape is None or not datatype.stored or self._reference:
            return ObjectEntry(shape, datatype)
        if not datatype.is_variable and 0 < math.prod(shape) * datatype.size <= INLINE_BYTES:
            values = np.empty(shape, f"V{kind.get_size()}")
            item.read(values, kind)
            return ObjectEntry(shape, datatype, Inline(datatype.stored, values.tobytes()))
        if not shape and datatype.is_variable and isinstance(kind, h5t.TypeStringID):
            dtype, memory = conversion_of(kind)
            item.read(values := np.empty((), dtype), memory)
            if len(text := _as_bytes(values.item())) <= INLINE_BYTES:
                return ObjectEntry(shape, datatype, InlineText(text))
        return ObjectEntry(shape, datatype)

    def _item(self, path: str, attribute: str | None) -> Found:
        """A dataset or attribute that was described before."""
        try:
            found = self._files.find(path)
        except Unreachable:
            raise NoSuchPath(path) from None
        if attribute is None:
            return found
        name = to_bytes(attribute, functools.partial(h5a.exists, found.id))
        return found._replace(id=h5a.open(found.id, name))

    def stored_classes(self, path: str, attribute: str | None) -> StoredClasses:
        return fields_read_as_integers(self._item(path, attribute).id.get_type())

    def reader(self, path: str, attribute: str | None, *, is_transposed: bool) -> ValueFetcher:
        found = self._item(path, attribute)
        if attribute is not None:
            return AttributeReader(found.file, found.id)
        found, creation = prepare(found)
        self._checker.check(found, creation)
        if creation.get_external_count():
            if is_transposed:
                raise InputError("external storage cannot be read with its axes reversed; use --raw")
            return ExternalReader(found.file, found.id, segments(self._files, found, creation))
        return (TransposedReader if is_transposed else ValueFetcher)(found.file, found.id)

    def close(self) -> None:
        self._files.close()


def _as_bytes(text: str | bytes | None) -> bytes:
    return text.encode(errors="surrogateescape") if isinstance(text, str) else text or b""


def _declared_shape(found: Found, creation: Any) -> tuple[int, ...] | None:
    """Asking a virtual dataset for its shape may open its sources."""
    if creation.get_layout() == h5d.VIRTUAL:
        return creation.get_virtual_vspace(0).shape
    return found.id.shape


def _place(found: Found, creation: Any, shape: tuple[int, ...], datatype: Datatype) -> Place:
    item, dtype = found.id, stored_dtype(datatype.stored)
    if creation.get_layout() != h5d.CHUNKED:
        size = math.prod(shape) * dtype.itemsize
        if not size or item.get_storage_size() != size or creation.get_external_count():
            raise Unexpected
        if (offset := item.get_offset()) is None:
            raise Unexpected
        return Contiguous(datatype.stored, offset)
    filters = [creation.get_filter(place) for place in range(creation.get_nfilters())]
    # Older libraries differ in whether a chunk's address counts the user block.
    is_doubtful = found.file.superblock.base and h5py.version.hdf5_version_tuple < (2,)
    # If only a later axis can grow, HDF5 lists the chunks with the wrong coordinates.
    growing = [limit == h5s.UNLIMITED for limit in item.get_space().get_simple_extent_dims(True)]
    if (
        is_doubtful
        or (sum(growing) == 1 and not growing[0])
        or not can_undo([number for number, *_ in filters])
    ):
        raise Unexpected
    if item.get_num_chunks() > _MOST_LISTED_CHUNKS:
        raise Unexpected
    listed: list[Any] = []
    item.chunk_iter(listed.append)
    listed.sort()
    keys = pack_keys(len(shape), ((address, size, mask, *first) for first, mask, address, size in listed))
    pipeline = tuple((number, parameters[0] if parameters else 0) for number, _, parameters, _ in filters)
    return Chunked(
        datatype.stored, creation.get_chunk(), pipeline, _fill(creation, item.get_type(), dtype), keys, None
    )


def _fill(creation: Any, kind: Any, dtype: np.dtype[Any]) -> bytes:
    """One cell, or nothing for zeros."""
    is_unused = creation.get_fill_time() == h5d.FILL_TIME_NEVER
    if is_unused or creation.fill_value_defined() != h5d.FILL_VALUE_USER_DEFINED:
        return b""
    if kind.get_class() in (h5t.INTEGER, h5t.FLOAT):
        creation.get_fill_value(number := np.zeros(1, dtype))
        return number.tobytes()
    if kind.get_class() == h5t.STRING:  # netCDF fills text with "".
        creation.get_fill_value(text := np.zeros(1, h5py.string_dtype()))
        if not text[0]:
            return b""
    raise Unexpected
