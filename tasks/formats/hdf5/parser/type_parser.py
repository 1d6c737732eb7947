"""Parse an encoded HDF5 datatype, if its bytes can be used as the file holds them."""

import struct
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from shardmill.tasks.formats.hdf5.errors import Unexpected, damaged
from shardmill.tasks.formats.hdf5.limits import DEEPEST_TYPE
from shardmill.tasks.formats.hdf5.names import to_text
from shardmill.tasks.formats.hdf5.places import HEAP_ID, StoredType

_BIG_ENDIAN, _SIGNED, _FLOAT_FORM = 0x01, 0x08, 0xFF70
_ENDINGS: tuple[Literal["nul", "", "spaces"], ...] = ("nul", "", "spaces")
# By size: bit offset, precision, the exponent's place and size, the mantissa's, and the bias.
_IEEE = {2: (0, 16, 10, 5, 0, 10, 15), 4: (0, 32, 23, 8, 0, 23, 127), 8: (0, 64, 52, 11, 0, 52, 1023)}
_NUMPY_TAG = b"NUMPY:"


def parse_datatype(message: bytes) -> tuple[StoredType, np.dtype[Any]]:
    """Parse a datatype message. Region references, and numbers that HDF5 must convert, raise `Unexpected`."""
    try:
        stored, _ = _Parser(message).datatype()
        return stored, stored.dtype
    except (struct.error, LookupError, ValueError, TypeError, OverflowError):
        raise Unexpected from None


class _Parser:
    def __init__(self, message: bytes) -> None:
        self._message, self._at, self._depth = message, 0, 0

    def datatype(self) -> tuple[StoredType, int]:
        """Parse the next type, and give the size that it states."""
        head, size = self._take("II")
        self._depth += 1
        if self._depth > DEEPEST_TYPE or not size:
            raise Unexpected
        stored = _CLASSES[head & 0x0F](self, head >> 4 & 0x0F, head >> 8, size)
        self._depth -= 1
        return stored, size

    def _take(self, layout: str) -> tuple[int, ...]:
        values = struct.unpack_from(f"<{layout}", self._message, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values

    def _bytes(self, size: int) -> bytes:
        self._at += size
        return self._message[self._at - size : self._at]

    def _name(self, version: int) -> str:
        size = self._message.index(0, self._at) + 1 - self._at
        return to_text(self._bytes(size if version >= 3 else size + 7 & ~7)[: size - 1])

    def integer(self, _version: int, flags: int, size: int) -> StoredType:
        if self._take("HH") != (0, 8 * size):
            raise Unexpected
        return _number("i" if flags & _SIGNED else "u", flags, size)

    def bitfield(self, _version: int, flags: int, size: int) -> StoredType:
        """Parse a bitfield as an integer with all its bits, however few it says that it uses."""
        self._take("HH")
        return _number("u", flags, size)

    def real(self, _version: int, flags: int, size: int) -> StoredType:
        sign_last_and_leading_one = 8 * size - 1 << 8 | 0x20
        if self._take("HHBBBBI") != _IEEE[size] or flags & _FLOAT_FORM != sign_last_and_leading_one:
            raise Unexpected
        return _number("f", flags, size)

    def time(self, _version: int, flags: int, size: int) -> StoredType:
        self._take("H")
        return _number("i", flags, size)

    def string(self, _version: int, flags: int, size: int) -> StoredType:
        return StoredType(f"S{size}", ending=_ENDINGS[flags & 0x0F])

    def opaque(self, _version: int, flags: int, size: int) -> StoredType:
        tag = self._bytes(flags & 0xFF).rstrip(b"\0")
        if not tag.startswith(_NUMPY_TAG):
            return StoredType(f"V{size}")
        dtype = np.dtype(tag.removeprefix(_NUMPY_TAG).decode())
        if dtype.kind not in "mM" or dtype.itemsize != size:
            raise Unexpected
        return StoredType(dtype.str)

    def compound(self, version: int, flags: int, size: int) -> StoredType:
        members = []
        for _ in range(flags & 0xFFFF):
            name = self._name(version)
            offset = int.from_bytes(self._bytes(4 if version < 3 else (size.bit_length() + 7) // 8), "little")
            if version == 1 and self._take("B27x") != (0,):  # An array member of HDF5 1.2.
                raise Unexpected
            member, stated = self.datatype()
            members.append((name, offset, member, member.dtype.itemsize - stated))
        if not members:
            raise Unexpected
        # The library encodes a type as it is in memory, where a string takes less room than in the file.
        grown = [(offset, growth) for _, offset, _, growth in members if growth]
        fields = tuple(
            (name, offset + sum(growth for at, growth in grown if at < offset), member)
            for name, offset, member, _ in members
        )
        return StoredType(f"V{size + sum(growth for _, growth in grown)}", fields=fields)

    def reference(self, _version: int, flags: int, size: int) -> StoredType:
        if flags or size != 8:  # A region's, or one of the kinds that HDF5 1.12 added.
            raise Unexpected
        return StoredType("<u8", is_reference=True)

    def enum(self, version: int, flags: int, size: int) -> StoredType:
        base, stated = self.datatype()
        names = [self._name(version) for _ in range(flags & 0xFFFF)]
        codes = np.frombuffer(self._bytes(size * len(names)), base.code).tolist()
        members = tuple(sorted(zip(names, codes, strict=True), key=lambda member: member[1]))
        is_bool = members == (("FALSE", 0), ("TRUE", 1))
        if not members or stated != size or base.dtype.kind not in "iu" or (is_bool and size > 1):
            raise Unexpected
        return StoredType("?") if is_bool else StoredType(base.code, enum=members)

    def sequence(self, _version: int, flags: int, size: int) -> StoredType:
        is_text = flags & 0x0F
        if is_text > 1:  # HDF5 would crash on it.
            raise damaged("a variable-length type is neither text nor a list")
        base, _ = self.datatype()
        return StoredType(f"V{HEAP_ID.itemsize}", base=None if is_text else base, in_heap=True)

    def array(self, version: int, _flags: int, size: int) -> StoredType:
        (rank,) = self._take("B" if version >= 3 else "B3x")
        shape = self._take(f"{rank}I" if version >= 3 else f"{rank}I{4 * rank}x")
        base, stated = self.datatype()
        if not shape or np.dtype((f"V{stated}", shape)).itemsize != size:
            raise Unexpected
        return StoredType("", base=base, shape=shape)

    def complex(self, _version: int, flags: int, size: int) -> StoredType:
        part, stated = self.datatype()
        if flags != 1 or size != 2 * stated:  # The flag: two parts of one type, real and imaginary.
            raise Unexpected
        return StoredType(f"V{size}", fields=(("real", 0, part), ("imag", stated, part)))


def _number(kind: str, flags: int, size: int) -> StoredType:
    return StoredType(np.dtype(f"{'>' if flags & _BIG_ENDIAN else '<'}{kind}{size}").str)


_CLASSES: dict[int, Callable[[_Parser, int, int, int], StoredType]] = {
    0: _Parser.integer,
    1: _Parser.real,
    2: _Parser.time,
    3: _Parser.string,
    4: _Parser.bitfield,
    5: _Parser.opaque,
    6: _Parser.compound,
    7: _Parser.reference,
    8: _Parser.enum,
    9: _Parser.sequence,
    10: _Parser.array,
    11: _Parser.complex,
}
