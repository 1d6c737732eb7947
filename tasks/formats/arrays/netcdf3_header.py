"""Parse the header of a netCDF-3 file: the classic, 64-bit offset and 64-bit data (CDF-5) formats.

The netCDF library does not say where a variable's bytes are, and reads a truncated file as zeros.
"""

import math
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardmill.storage.stores import Blob
from shardmill.tasks.formats.hdf5.errors import damaged, truncated

Attributes: TypeAlias = dict[str, NDArray[Any]]

_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12
_TYPES = ("i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8")  # Numbered from 1.


class NetcdfVariable(NamedTuple):
    dimensions: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    attributes: Attributes
    offset: int
    is_record: bool  # Its first dimension is unlimited, so its rows alternate with those of other variables.

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


class Header(NamedTuple):
    attributes: Attributes
    variables: dict[str, NetcdfVariable]
    record_bytes: int

    def stride(self, variable: NetcdfVariable) -> int:
        """The distance in bytes from one row of a variable to the next."""
        return self.record_bytes if variable.is_record else variable.row_bytes


def read_header(blob: Blob) -> Header:
    """Parse the header, and check that the file holds all the data that it describes."""
    with blob.stream() as stream:
        header = _Parser(stream, blob.size).header()
    for name, variable in header.variables.items():
        rows = variable.shape[0] if variable.shape else 1
        if rows and variable.offset + (rows - 1) * header.stride(variable) + variable.row_bytes > blob.size:
            raise truncated(f"it ends before the last value of {name}")
    return header


class _Parser:
    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream, self._size, self._left = stream, size, size
        version = self._bytes(4)[3]
        self._count_bytes, self._offset_bytes = 8 if version == 5 else 4, 4 if version == 1 else 8

    def header(self) -> Header:
        records = self._count()
        dimensions = [(self._name(), self._count()) for _ in self._list(_DIMENSIONS)]
        attributes = self._attributes()
        variables = {self._name(): self._variable(dimensions) for _ in self._list(_VARIABLES)}
        in_records = {name: variable for name, variable in variables.items() if variable.is_record}
        sizes = [variable.row_bytes for variable in in_records.values()]
        record_bytes = sizes[0] if len(sizes) == 1 else sum(map(_padded, sizes))
        if in_records and records == 256**self._count_bytes - 1:  # It was streamed, so its size tells.
            records = (self._size - min(variable.offset for variable in in_records.values())) // record_bytes
        for name, variable in in_records.items():
            variables[name] = variable._replace(shape=(max(0, records), *variable.shape[1:]))
        return Header(attributes, variables, record_bytes)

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
        return NetcdfVariable(names, shape, dtype, attributes, offset, shape[:1] == (0,))

    def _attributes(self) -> Attributes:
        return {self._name(): self._attribute_value() for _ in self._list(_ATTRIBUTES)}

    def _attribute_value(self) -> NDArray[Any]:
        dtype = self._dtype()
        data = self._bytes(self._count() * dtype.itemsize)
        return np.array(data) if dtype.kind == "S" else np.frombuffer(data, dtype)

    def _list(self, tag: int) -> range:
        found, length = int.from_bytes(self._bytes(4)), self._count()
        if found != tag and (found or length):
            raise damaged("its netCDF header is out of order")
        return range(length)

    def _dtype(self) -> np.dtype[Any]:
        if not 1 <= (number := int.from_bytes(self._bytes(4))) <= len(_TYPES):
            raise damaged("its netCDF header names an unknown type")
        return np.dtype(_TYPES[number - 1])

    def _name(self) -> str:
        if not (name := self._bytes(self._count()).rstrip(b"\0")):
            raise damaged("its netCDF header has an empty name")
        return name.decode(errors="backslashreplace")

    def _count(self) -> int:
        return int.from_bytes(self._bytes(self._count_bytes))

    def _bytes(self, count: int) -> bytes:
        self._left -= _padded(count)
        if self._left < 0:
            raise truncated("it ends inside its header")
        return self._stream.read(_padded(count))[:count]


def _padded(size: int) -> int:
    return size + -size % 4
