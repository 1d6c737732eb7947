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
    datatype_of,
    fields_read_as_integers,
)
from shardmill.tasks.formats.hdf5.library.external import segments
from shardmill.tasks.formats.hdf5.library.links import Files, Found, Unreachable
from shardmill.tasks.formats.hdf5.library.needs import NeedsChecker, prepare
from shardmill.tasks.formats.hdf5.library.reading import (
    AttributeFetcher,
    ExternalFetcher,
    Fetcher,
    TransposedFetcher,
)
from shardmill.tasks.formats.hdf5.names import to_bytes, to_text
from shardmill.tasks.formats.hdf5.places import (
    INLINE_BYTES,
    Chunked,
    Contiguous,
    Indirect,
    Inline,
    Place,
    stored_dtype,
)
from shardmill.tasks.readers.tree import Group, Link, StoredClasses

_MOST_LISTED_CHUNKS = 250_000


class Library:
    """Describes a file through h5py. With `reference`, it records no places, so h5py reads the values too."""

    def __init__(self, blob: Blob, folder: str, *, reference: bool) -> None:
        self._reference = reference
        self.files = Files(blob, folder)
        self._checker = NeedsChecker(self.files)
        self.written_chunks: dict[str, tuple[tuple[int, ...], int]] = {}  # By path: their shape and number.

    def _open(self, path: str) -> Any:
        """Open an object, or return None for a link that is not followed."""
        try:
            return self.files.find(path).id
        except Unreachable:
            return None

    def members(self, group: str) -> GroupListing:
        item = self._open(group)
        if not isinstance(item, h5g.GroupID):
            return GroupListing(None, [])
        names: list[bytes] = []
        item.links.iterate(names.append)
        return GroupListing(self.files.find(group)[1:], [to_text(name) for name in sorted(names)])

    def address(self, group: str, name: bytes) -> int:
        """Return the address of a member of a group, if it is a hard link."""
        item = self.files.find(group).id
        if not item.links.exists(name) or (link := item.links.get_info(name)).type != h5l.TYPE_HARD:
            raise Unexpected
        return link.u

    def node(self, path: str) -> Group | Link | ObjectEntry:
        try:
            found = self.files.find(path)
        except Unreachable as reason:
            return Link(path, self.files.target(path), str(reason))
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
        return found.file is self.files.main and found.file.superblock.is_64_bit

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
        is_plain = datatype.stored and not (shape is None or datatype.is_variable or self._reference)
        if is_plain and 0 < math.prod(shape) * datatype.size <= INLINE_BYTES:
            values = np.empty(shape, f"V{kind.get_size()}")
            item.read(values, kind)
            return ObjectEntry(shape, datatype, Inline(datatype.stored, values.tobytes()))
        return ObjectEntry(shape, datatype)

    def _item(self, path: str, attribute: str | None) -> Found:
        """Open a dataset or attribute that was described before."""
        try:
            found = self.files.find(path)
        except Unreachable:
            raise NoSuchPath(path) from None
        if attribute is None:
            return found
        name = to_bytes(attribute, functools.partial(h5a.exists, found.id))
        return found._replace(id=h5a.open(found.id, name))

    def stored_classes(self, path: str, attribute: str | None) -> StoredClasses:
        return fields_read_as_integers(self._item(path, attribute).id.get_type())

    def fetcher(self, path: str, attribute: str | None, *, is_transposed: bool) -> Fetcher:
        found = self._item(path, attribute)
        if attribute is not None:
            return AttributeFetcher(found.file, found.id)
        found, creation = prepare(found)
        self._checker.check(found, creation)
        if creation.get_external_count():
            if is_transposed:
                raise InputError("external storage cannot be read with its axes reversed; use --raw")
            return ExternalFetcher(found.file, found.id, segments(self.files, found, creation))
        return (TransposedFetcher if is_transposed else Fetcher)(found.file, found.id)

    def close(self) -> None:
        self.files.close()


def _declared_shape(found: Found, creation: Any) -> tuple[int, ...] | None:
    """Return a dataset's shape without opening its virtual sources, as asking it for its shape may."""
    if creation.get_layout() == h5d.VIRTUAL:
        return creation.get_virtual_vspace(0).shape
    return found.id.shape


def _place(found: Found, creation: Any, shape: tuple[int, ...], datatype: Datatype) -> Place:
    """Find where a dataset's bytes are, or raise `Unexpected` if they cannot be read directly."""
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
    """Return the bytes of one cell of the fill value, or none if it is zero."""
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
