"""The types of columns, and the Arrow type that stores each.

They say what Arrow's own types cannot: an enum's names, and that a tensor is the same tensor in
either encoding. They are hashable and serialise to JSON, so plans and receipts can hold them.
"""

from __future__ import annotations

import base64
import functools
from typing import Literal, TypeAlias

import msgspec
import pyarrow as pa

TensorEncoding: TypeAlias = Literal["arrow", "lists"]

MAX_COLUMNS = 20_000
SOURCE_COLUMN = "_source"
SOURCE_FIELD = pa.field(SOURCE_COLUMN, pa.dictionary(pa.int32(), pa.string()))


class _Type(msgspec.Struct, frozen=True, cache_hash=True, tag=str.lower, tag_field="kind"):
    pass


class Scalar(_Type, frozen=True):
    """Any Arrow type that is stored as it is: a number, text, a time, a decimal, a map."""

    name: str
    ipc: str = ""  # The type as a base64 IPC schema, where Arrow cannot parse its name.

    @property
    def arrow(self) -> pa.DataType:
        if self.ipc:
            return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(self.ipc))).field(0).type
        return pa.type_for_alias(self.name)

    def __str__(self) -> str:
        return _FAMILIAR_NAMES.get(self.name, self.name)


class Enum(_Type, frozen=True):
    """One of a list of names, stored as a dictionary that is the same in every part."""

    names: tuple[str, ...]

    def __str__(self) -> str:
        return f"enum({', '.join(self.names[:4])}{', …' if len(self.names) > 4 else ''})"


class Tensor(_Type, frozen=True):
    """An array of one shape in every row. Build it with `array_of`."""

    element: Type
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.element}{list(self.shape)}"


class List(_Type, frozen=True):
    """A 1-D array whose length varies, or that some rows lack."""

    element: Type

    def __str__(self) -> str:
        return f"{self.element}[?]"


class Ragged(_Type, frozen=True):
    """An array of any rank whose shape varies, or that some rows lack."""

    element: Type

    def __str__(self) -> str:
        return f"{self.element}[?, …]"


class Record(_Type, frozen=True):
    """Named fields: a compound, a complex number, or the columns of a whole table."""

    fields: tuple[tuple[str, Type], ...]

    @classmethod
    def of(cls, fields: dict[str, Type]) -> Record:
        return cls(tuple(fields.items()))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.fields)

    @property
    def is_complex(self) -> bool:
        if self.names != ("real", "imag") or self.fields[0][1] != self.fields[1][1]:
            return False
        part = innermost(self.fields[0][1])
        return part == LONG_DOUBLE or (isinstance(part, Scalar) and is_number(part.arrow))

    def __str__(self) -> str:
        if self == LONG_DOUBLE:
            return "longdouble"
        if self.is_complex:
            text = str(self.fields[0][1])
            part = text.partition("[")[0]
            whole = {"float32": "complex64", "float64": "complex128"}.get(part, f"complex<{part}>")
            return whole + text.removeprefix(part)
        return "{" + ", ".join(f"{name}: {field}" for name, field in self.fields) + "}"


Type: TypeAlias = Scalar | Enum | Tensor | List | Ragged | Record
Schema: TypeAlias = Record  # A table's columns, without `_source`.

_FAMILIAR_NAMES = {
    "halffloat": "float16",
    "float": "float32",
    "double": "float64",
    "large_string": "text",
    "large_binary": "bytes",
}


@functools.lru_cache(maxsize=1024)
def scalar(arrow: pa.DataType) -> Scalar:
    try:
        pa.type_for_alias(str(arrow))
    except ValueError:
        return Scalar(str(arrow), base64.b64encode(pa.schema([("", arrow)]).serialize()).decode())
    return Scalar(str(arrow))


NULL = scalar(pa.null())
TEXT = scalar(pa.large_string())
BYTES = scalar(pa.large_binary())
# Arrow has no long double: `value` is the nearest float64 for queries, `exact` its hexadecimal text.
LONG_DOUBLE = Record.of({"value": scalar(pa.float64()), "exact": TEXT})


def is_number(arrow: pa.DataType) -> bool:
    return pa.types.is_integer(arrow) or pa.types.is_floating(arrow)


def is_text(arrow: pa.DataType) -> bool:
    return arrow in (pa.string(), pa.large_string(), pa.string_view())


def is_text_or_bytes(arrow: pa.DataType) -> bool:
    is_bytes = arrow in (pa.binary(), pa.large_binary(), pa.binary_view())
    return is_bytes or is_text(arrow) or pa.types.is_fixed_size_binary(arrow)


def innermost(kind: Type) -> Type:
    """The type of the elements under every array axis."""
    while isinstance(kind, Tensor | List | Ragged):
        kind = kind.element
    return kind


def without_enums(kind: Type) -> Type:
    """Replace each enum in a type with text."""
    if isinstance(kind, Record):
        return Record(tuple((name, without_enums(field)) for name, field in kind.fields))
    if isinstance(kind, Tensor | List | Ragged):
        return msgspec.structs.replace(kind, element=without_enums(kind.element))
    return TEXT if isinstance(kind, Enum) else kind


def complex_of(part: Type) -> Record:
    return Record.of({"real": part, "imag": part})


def array_of(element: Type, shape: tuple[int, ...]) -> Type:
    """The type of a row that is an array. An array of records becomes a record of arrays."""
    if not shape:
        return element
    if isinstance(element, Record) and element != LONG_DOUBLE:
        return Record(tuple((name, array_of(field, shape)) for name, field in element.fields))
    if isinstance(element, Tensor):
        shape, element = shape + element.shape, element.element
    tensor = Tensor(element, shape)
    # Few readers can open a fixed-size list of nothing.
    return nullable(tensor) if 0 in shape else tensor


def nullable(kind: Type) -> Type:
    """Widen a type so that rows may be null. Parquet readers fail on a null fixed-size list."""
    match kind:
        case Tensor(element, shape):
            return List(element) if len(shape) == 1 else Ragged(element)
        case Record(fields):
            return Record(tuple((name, nullable(field)) for name, field in fields))
    return kind


@functools.lru_cache(maxsize=4096)
def arrow_type(kind: Type, tensors: TensorEncoding = "arrow") -> pa.DataType:
    match kind:
        case Scalar():
            return kind.arrow
        case Enum():
            return pa.dictionary(pa.int32(), pa.string())
        case Record(fields):
            return pa.struct([(name, arrow_type(field, tensors)) for name, field in fields])
        case List(element):
            return pa.large_list(arrow_type(element, tensors))
        case Ragged(element):
            data = pa.large_list(arrow_type(element, tensors))
            return pa.struct([("data", data), ("shape", pa.list_(pa.int64()))])
        case Tensor(element, shape):
            arrow = arrow_type(element, tensors)
            if tensors == "arrow" and len(shape) > 1 and is_number(arrow):
                return pa.fixed_shape_tensor(arrow, shape)
            return functools.reduce(pa.list_, reversed(shape), arrow)


@functools.lru_cache(maxsize=64)
def arrow_schema(schema: Schema, tensors: TensorEncoding = "arrow") -> pa.Schema:
    return pa.schema(list(arrow_type(schema, tensors)))


def part_schema(schema: Schema, tensors: TensorEncoding) -> pa.Schema:
    """The Arrow schema of a stored part: the columns, then `_source`."""
    return arrow_schema(schema, tensors).append(SOURCE_FIELD)


def apart_from_source(name: str) -> str:
    """Return the name under which an input's column is read. Its own `_source` becomes `__source`."""
    return f"_{name}" if name.lstrip("_") == "source" and name != "source" else name
