"""ROS 2 messages: read a `.msg` definition into a column type and a decoder of CDR bytes.

The decoder is made of closures. Libraries that match its speed generate code from the file's text.
"""

import functools
import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from shardmill.storage.columns.types import MAX_COLUMNS, TEXT, List, Record, Type, scalar
from shardmill.storage.errors import InputError

# From a message's body and a place in it, to a value and the place after it.
Decode: TypeAlias = Callable[[memoryview, int], tuple[Any, int]]

_CODES = {
    "bool": "?",
    "byte": "B",
    "char": "B",
    "int8": "b",
    "uint8": "B",
    "int16": "h",
    "uint16": "H",
    "int32": "i",
    "uint32": "I",
    "int64": "q",
    "uint64": "Q",
    "float32": "f",
    "float64": "d",
}
_TIME = "int32 sec\nuint32 nanosec"
_BUILT_IN = {"builtin_interfaces/Time": _TIME, "builtin_interfaces/Duration": _TIME}
# ROS gives a message with no fields this one, and sends it.
_PLACEHOLDER = ("uint8", "", "structure_needs_at_least_one_member")
_FIELD = re.compile(r"^[ \t]*([\w/]+)(?:<=\d+)?(\[(?:<=)?\d*\])?[ \t]+(\w+)\b(?![ \t]*=)", re.MULTILINE)
_DEEPEST = 32


class UnusableDefinition(Exception):
    """A message definition is incomplete, or uses `wstring`, whose encoding differs between middlewares."""


class _Codec(NamedTuple):
    kind: Type
    decode: Decode


class MessageType:
    def __init__(self, name: str, definition: str) -> None:
        main, *others = re.split(r"^=+\s*\nMSG: *(\S+)", definition, flags=re.MULTILINE)
        texts = _BUILT_IN | dict(zip(map(_short, others[::2]), others[1::2], strict=True))
        texts[_short(name)] = main
        big, little = (_Compiler(texts, order).message(_short(name), 0) for order in "><")
        self.kind = little.kind
        self._decoders = {b"\0\0": big.decode, b"\0\1": little.decode}

    def decode(self, data: memoryview) -> dict[str, Any]:
        try:
            value, end = self._decoders[bytes(data[:2])](data[4:], 0)
            if len(data) - 4 - end < 8:  # Writers pad a little.
                return value
        except (KeyError, ValueError, struct.error):
            pass
        raise InputError("a ROS 2 message does not fit its definition: keep it as bytes with decode=false")


message_type = functools.lru_cache(maxsize=256)(MessageType)


def _short(name: str) -> str:
    return name.replace("/msg/", "/")


class _Compiler:
    def __init__(self, texts: dict[str, str], order: str) -> None:
        self._texts, self._order = texts, order
        self._length = self._number("I").decode
        self._fields = 0

    def message(self, name: str, depth: int) -> _Codec:
        if name not in self._texts or depth > _DEEPEST or self._fields > MAX_COLUMNS:
            raise UnusableDefinition
        declared = _FIELD.findall(self._texts[name]) or [_PLACEHOLDER]
        self._fields += len(declared)
        package = name.partition("/")[0]
        codecs = {field: self._field(kind, bounds, package, depth) for kind, bounds, field in declared}
        steps = [(field, codec.decode) for field, codec in codecs.items()]

        def decode(body: memoryview, place: int) -> tuple[Any, int]:
            value = {}
            for field, step in steps:
                value[field], place = step(body, place)
            return value, place

        return _Codec(Record.of({field: codec.kind for field, codec in codecs.items()}), decode)

    def _field(self, kind: str, bounds: str, package: str, depth: int) -> _Codec:
        length = self._length
        if bounds[1:-1].isdigit():
            if not (count := int(bounds[1:-1])):
                raise UnusableDefinition
            length = lambda _, place: (count, place)  # noqa: E731
        if kind in _CODES:
            return self._numbers(_CODES[kind], length) if bounds else self._number(_CODES[kind])
        if kind == "string":
            item = _Codec(TEXT, self._text)
        else:
            item = self.message(_short(kind) if "/" in kind else f"{package}/{kind}", depth + 1)
        return _repeated(item, length) if bounds else item

    def _number(self, code: str) -> _Codec:
        unpack, size = struct.Struct(self._order + code).unpack_from, np.dtype(code).itemsize

        def decode(body: memoryview, place: int) -> tuple[Any, int]:
            place += -place % size
            return unpack(body, place)[0], place + size

        return _Codec(scalar(pa.from_numpy_dtype(np.dtype(code))), decode)

    def _numbers(self, code: str, length: Decode) -> _Codec:
        stored, native = np.dtype(self._order + code), np.dtype(code)

        def decode(body: memoryview, place: int) -> tuple[Any, int]:
            count, place = length(body, place)
            place += -place % stored.itemsize if count else 0
            values = np.frombuffer(body, stored, count, place).astype(native, copy=False)
            return values, place + values.nbytes

        return _Codec(List(scalar(pa.from_numpy_dtype(native))), decode)

    def _text(self, body: memoryview, place: int) -> tuple[Any, int]:
        size, place = self._length(body, place)
        if place + size > len(body):
            raise ValueError
        return str(body[place : place + size][:-1], "utf-8"), place + size


def _repeated(item: _Codec, length: Decode) -> _Codec:
    step = item.decode

    def decode(body: memoryview, place: int) -> tuple[Any, int]:
        count, place = length(body, place)
        values = []
        for _ in range(count):  # Every item takes a byte or more, so a false count soon fails.
            value, place = step(body, place)
            values.append(value)
        return values, place

    return _Codec(List(item.kind), decode)
