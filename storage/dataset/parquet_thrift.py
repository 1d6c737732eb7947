"""Decode and encode Thrift's compact protocol, in which Parquet stores its footer and its page headers.

No schema is needed: each field keeps its number and its kind, so those that we do not know pass through.
"""

import itertools
from typing import Any

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _STRUCT = *range(1, 10), 12
_LONG_LIST = 15  # As a list's length, it says that the true length follows.


class Struct(dict[int, Any]):
    """The values of a struct by field number. A field may be changed or deleted, but not added."""

    def __init__(self) -> None:
        self.kinds: dict[int, int] = {}
        self.item_kinds: dict[int, int] = {}  # Of the fields that are lists.

    def encode(self) -> bytes:
        encoded = bytearray()
        for previous, number in itertools.pairwise([0, *self]):
            kind, value = self.kinds[number], self[number]
            kind = (
                (_FALSE, _TRUE)[value] if isinstance(value, bool) else kind
            )  # A boolean's kind is its value.
            if 0 < number - previous < 16:
                encoded.append((number - previous) << 4 | kind)
            else:
                encoded += bytes([kind]) + _encode(_I16, number)
            if kind == _LIST:
                encoded.append(min(len(value), _LONG_LIST) << 4 | self.item_kinds[number])
                encoded += varint(len(value)) if len(value) >= _LONG_LIST else b""
                encoded += b"".join(_encode(self.item_kinds[number], item) for item in value)
            elif kind not in (_TRUE, _FALSE):
                encoded += _encode(kind, value)
        return bytes(encoded) + b"\0"


def varint(number: int) -> bytes:
    """Encode a number seven bits to a byte, the lowest first."""
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def _encode(kind: int, value: Any) -> bytes:
    if kind == _STRUCT:
        return Struct.encode(value)
    if kind in (_I16, _I32, _I64):
        return varint(value << 1 ^ value >> 63)
    return varint(len(value)) + bytes(value) if kind == _BINARY else bytes(value)


class Decoder:
    """Reads structs that Arrow has just written, from `position` on. It is not meant for damaged data."""

    def __init__(self, data: memoryview, position: int) -> None:
        self._data, self.position = data, position

    def struct(self) -> Struct:
        struct, number = Struct(), 0
        while head := self._byte():
            number = number + (head >> 4) if head >> 4 else self._value(_I16)
            struct.kinds[number] = kind = head & 15
            if kind == _LIST:
                length, struct.item_kinds[number] = divmod(self._byte(), 16)
                length = self._varint() if length == _LONG_LIST else length
                struct[number] = [self._value(struct.item_kinds[number]) for _ in range(length)]
            else:
                struct[number] = kind == _TRUE if kind in (_TRUE, _FALSE) else self._value(kind)
        return struct

    def take(self, count: int) -> memoryview:
        self.position += count
        return self._data[self.position - count : self.position]

    def _value(self, kind: int) -> Any:
        if kind == _STRUCT:
            return self.struct()
        if kind in (_I16, _I32, _I64):
            number = self._varint()
            return number >> 1 ^ -(number & 1)
        return bytes(self.take(self._varint() if kind == _BINARY else {_BYTE: 1, _DOUBLE: 8}[kind]))

    def _byte(self) -> int:
        self.position += 1
        return self._data[self.position - 1]

    def _varint(self) -> int:
        number = shift = 0
        while (byte := self._byte()) > 0x7F:
            number, shift = number | (byte & 0x7F) << shift, shift + 7
        return number | byte << shift
