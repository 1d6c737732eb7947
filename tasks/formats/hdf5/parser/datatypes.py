"""What the cells of an HDF5 datatype become."""

import functools
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from shardmill.storage.columns.conform import type_of
from shardmill.tasks.formats.hdf5.cells import Follow, enum_members, is_variable, pointed_dtype, to_column
from shardmill.tasks.formats.hdf5.direct.heap import follow_nothing
from shardmill.tasks.formats.hdf5.entries import Datatype, ObjectEntry
from shardmill.tasks.formats.hdf5.parser.type_parser import parse_datatype
from shardmill.tasks.formats.hdf5.places import Inline, StoredType

_ENUM_ATTRIBUTE = "__enum__"


@functools.lru_cache(maxsize=1024)
def plain_datatype(message: bytes) -> Datatype:
    """Parse an encoded type whose cells can be read directly. Any other raises `Unexpected`."""
    return _plain(*parse_datatype(message))


def _plain(stored: StoredType, dtype: np.dtype[Any]) -> Datatype:
    return describe_dtype(dtype, follow_nothing)._replace(stored=msgspec.msgpack.encode(stored))


def describe_dtype(dtype: np.dtype[Any], follow: Follow) -> Datatype:
    element = type_of(to_column(np.empty(0, dtype), follow))
    return Datatype(element, dtype.itemsize, b"", is_variable(dtype), tuple(_enums(dtype, _ENUM_ATTRIBUTE)))


def is_enum_table(attribute: str | None) -> bool:
    return attribute is not None and attribute.partition(".")[0] == _ENUM_ATTRIBUTE


def _enums(dtype: np.dtype[Any], attribute: str) -> Iterator[tuple[str, ObjectEntry]]:
    """Describe each enum's names and codes as an attribute, since its column holds only the names."""
    dtype = dtype.base
    for name in dtype.names or ():
        yield from _enums(dtype[name], f"{attribute}.{name}")
    if (pointed := pointed_dtype(dtype)) is not None:
        yield from _enums(pointed, attribute)
    if rows := [(name.encode(), code) for name, code in enum_members(dtype)]:
        width = max(len(name) for name, _ in rows) or 1
        fields = (("name", 0, StoredType(f"S{width}")), ("code", width, StoredType(dtype.str)))
        table = StoredType(f"V{width + dtype.itemsize}", fields=fields)
        datatype = _plain(table, table.dtype)
        place = Inline(datatype.stored, np.array(rows, table.dtype).tobytes())
        yield attribute, ObjectEntry((len(rows),), datatype, place)
