"""Parse the header of a netCDF-3 file: the classic, 64-bit offset and 64-bit data (CDF-5) formats.

No library will do. netCDF4 cannot read ranges of an object store, and reads a truncated file as zeros. SciPy
cannot read CDF-5, and either maps a local file or loads all of it.
"""

import functools
import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardmill.storage.stores import Blob
from shardmill.tasks.formats.hdf5.errors import damaged, truncated

_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12
# Numbered from 1.
_TYPES = tuple(map(np.dtype, ("i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8")))
_USUAL_HEADER_BYTES = 8 << 10


class Attribute(NamedTuple):
    """An attribute's value. It is hashable, so that the many which repeat are converted only once."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    data: bytes

    @property
    def values(self) -> NDArray[Any]:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


Attributes: TypeAlias = dict[str, Attribute]


class NetcdfVariable(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    attributes: Attributes
    offset: int
    is_record: bool  # Its first dimension is unlimited, so its rows alternate with those of other variables.

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


class NetcdfHeader(NamedTuple):
    attributes: Attributes
    variables: dict[str, NetcdfVariable]
    record_bytes: int

    def stride(self, variable: NetcdfVariable) -> int:
        """The distance in bytes from one row of a variable to the next."""
        return self.record_bytes if variable.is_record else variable.row_bytes


# A file's size, its header's bytes and their meaning. The files of one product often share all three.
_latest: tuple[int, bytes, NetcdfHeader] | None = None


def read_header(blob: Blob) -> NetcdfHeader:
    """Parse the header, and check that the file holds all the data that it describes."""
    global _latest
    if latest := _latest:  # Another thread may replace it.
        size, stored, header = latest
        if size == blob.size and blob.read(0, len(stored)) == stored:
            return header
    parser = _Parser(blob)
    header = parser.header()
    for name, variable in header.variables.items():
        rows = variable.shape[0] if variable.shape else 1
        if rows and variable.offset + (rows - 1) * header.stride(variable) + variable.row_bytes > blob.size:
            raise truncated(f"it ends before the last value of {name}")
    _latest = blob.size, parser.parsed, header
    return header


class _Parser:
    """Reads the fields of a header in order."""

    def __init__(self, blob: Blob) -> None:
        self._blob, self._data, self._at = blob, b"", 0
        version = self._bytes(4)[3]
        self._count_bytes, self._offset_bytes = 8 if version == 5 else 4, 4 if version == 1 else 8

    @property
    def parsed(self) -> bytes:
        return self._data[: self._at]

    def header(self) -> NetcdfHeader:
        records = self._count()
        dimensions = [(self._name(), self._count()) for _ in self._list(_DIMENSIONS)]
        attributes = self._attributes()
        variables = {self._name(): self._variable(dimensions) for _ in self._list(_VARIABLES)}
        in_records = {name: variable for name, variable in variables.items() if variable.is_record}
        sizes = [variable.row_bytes for variable in in_records.values()]
        record_bytes = sizes[0] if len(sizes) == 1 else sum(map(_padded, sizes))
        if in_records and records == 256**self._count_bytes - 1:  # It was streamed, so its size tells.
            records = (self._blob.size - min(each.offset for each in in_records.values())) // record_bytes
        for name, variable in in_records.items():
            variables[name] = variable._replace(shape=(max(0, records), *variable.shape[1:]))
        return NetcdfHeader(attributes, variables, record_bytes)

    def _variable(self, dimensions: list[tuple[str, int]]) -> NetcdfVariable:
        numbers = [self._count() for _ in range(self._count())]
        if any(number >= len(dimensions) for number in numbers):
            raise damaged("a variable has a dimension that the header lacks")
        names = tuple(dimensions[number][0] for number in numbers)
        shape = tuple(dimensions[number][1] for number in numbers)
        if 0 in shape[1:]:
            raise damaged("a variable's unlimited dimension is not its first")
        attributes, dtype = self._attributes(), self._dtype()
        self._count()  # Its size, which overflows for large variables.
        offset = int.from_bytes(self._bytes(self._offset_bytes))
        if names:
            attributes["_ARRAY_DIMENSIONS"] = _text_attribute(names)
        return NetcdfVariable(shape, dtype, attributes, offset, shape[:1] == (0,))

    def _attributes(self) -> Attributes:
        return {self._name(): self._attribute_value() for _ in self._list(_ATTRIBUTES)}

    def _attribute_value(self) -> Attribute:
        dtype = self._dtype()
        count = self._count()
        data = self._bytes(count * dtype.itemsize)
        return _text_attribute(data) if dtype.kind == "S" else Attribute(dtype, (count,), data)

    def _list(self, tag: int) -> range:
        found, length = int.from_bytes(self._bytes(4)), self._count()
        if found != tag and (found or length):
            raise damaged("its netCDF header is out of order")
        return range(length)

    def _dtype(self) -> np.dtype[Any]:
        if not 1 <= (number := int.from_bytes(self._bytes(4))) <= len(_TYPES):
            raise damaged("its netCDF header names an unknown type")
        return _TYPES[number - 1]

    def _name(self) -> str:
        if not (name := self._bytes(self._count()).rstrip(b"\0")):
            raise damaged("its netCDF header has an empty name")
        return name.decode(errors="backslashreplace")

    def _count(self) -> int:
        return int.from_bytes(self._bytes(self._count_bytes))

    def _bytes(self, count: int) -> bytes:
        start = self._at
        self._at += count + -count % 4
        if self._at > len(self._data):
            if self._at > self._blob.size:
                raise truncated("it ends inside its header")
            self._data = self._blob.read(0, min(self._blob.size, 2 * self._at + _USUAL_HEADER_BYTES))
        return self._data[start : start + count]


@functools.lru_cache(maxsize=1024)
def _text_attribute(text: bytes | tuple[str, ...]) -> Attribute:
    values = np.array(text)
    return Attribute(values.dtype, values.shape, values.tobytes())


def _padded(size: int) -> int:
    return size + -size % 4
