"""Preview one value of any type and size, in a few words and pictures."""

from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.dashboard.datasets.pictures import LARGE, SMALL, Picture, draw, draw_encoded
from shardmill.dashboard.datasets.spelling import word_for
from shardmill.dataset.display import brief
from shardmill.report.outcomes import count, size
from shardmill.storage.columns.arrays import take_apart
from shardmill.storage.columns.decode import split_rows, to_numpy
from shardmill.storage.columns.types import (
    BYTES,
    LONG_DOUBLE,
    TEXT,
    List,
    Ragged,
    Record,
    Scalar,
    Tensor,
    Type,
    is_number,
)

_MOST_NUMBERS = 16  # An array of more is drawn, unless it is a matrix with sides up to `_MOST_SIDE`.
_MOST_SIDE = 6
_MOST_ITEMS = 8  # Of an array of anything else.
_MOST_FIELDS = 40
_MOST_TEXT = {SMALL: 120, LARGE: 1800}  # Bytes, by the size of the pictures beside it.
_MOST_BYTES = 32


class Preview(msgspec.Struct, frozen=True):
    text: str  # The value, its start, or the shape of what is drawn. An ellipsis marks what is left out.
    pictures: tuple[Picture, ...] = ()
    matrix: list[list[str]] = []  # The same numbers as `text`, if they have rows and columns.


def preview(cell: pa.Array, kind: Type, side: int, fill: int | None = None) -> Preview:
    """Preview an array's only row. `side` is `SMALL` or `LARGE`, and pictures leave `fill` blank."""
    if cell.null_count:
        return Preview("null")
    if kind in (TEXT, BYTES) or pa.types.is_fixed_size_binary(cell.type):
        return _of_buffer(cell[0].as_buffer(), kind == TEXT, side)
    if not (planes := _planes(cell, kind)) or not planes[0].size:
        return Preview(_words(cell, kind, _MOST_TEXT[side]))
    first = planes[0]
    if _is_small(first.shape):
        values = split_rows(to_numpy(cell, kind), 1)[0]
        if isinstance(values, dict):  # Pairs of 64-bit integers have no complex dtype.
            return Preview(_words(cell, kind, _MOST_TEXT[side]))
        is_matrix = values.ndim == 2 and min(values.shape) > 1
        return Preview(_nested(values), matrix=[list(map(word_for, row)) for row in values if is_matrix])
    is_bytes = len(planes) == first.ndim == 1 and first.dtype in (np.uint8, np.int8)
    if is_bytes and (picture := draw_encoded(pa.py_buffer(np.ascontiguousarray(first)), side)):
        return Preview(size(first.size), (picture,))
    return Preview(_shape(first.shape), tuple(draw(planes, side, fill)))


def _is_small(shape: tuple[int, ...]) -> bool:
    return bool(np.prod(shape) <= _MOST_NUMBERS) or (len(shape) == 2 and max(shape) <= _MOST_SIDE)


def _planes(cell: pa.Array, kind: Type) -> list[NDArray[Any]]:
    """Return the row as an array of numbers, or as the two parts of complex ones, or else as no array.

    They are views, so only what is drawn is ever read.
    """
    if cell.null_count:
        return []
    if isinstance(kind, Record) and kind.is_complex:
        parts = [plane for part in cell.flatten() for plane in _planes(part, kind.fields[0][1])]
        return parts if len(parts) == 2 and parts[0].shape == parts[1].shape else []
    if not isinstance(kind, Tensor | List | Ragged):
        return []
    if _has_one_shape(kind.element):
        return split_rows(to_numpy(cell, kind), 1)
    if isinstance(kind.element, Record) and kind.element.is_complex:
        pieces, part_kind = take_apart(cell, kind), kind.element.fields[0][1]
        if _has_one_shape(part_kind):
            flats: list[Any] = [to_numpy(part, part_kind) for part in pieces.values.flatten()]
            return [flat.reshape(pieces.shapes()[0] + flat.shape[1:]) for flat in flats]
    return []


def _has_one_shape(kind: Type) -> bool:
    """Whether values of this type are numbers, or arrays of them that all have the same shape."""
    kind = kind.element if isinstance(kind, Tensor) else kind
    return isinstance(kind, Scalar) and (is_number(kind.arrow) or pa.types.is_boolean(kind.arrow))


def _shape(shape: tuple[int, ...]) -> str:
    if len(shape) == 1:
        return count(shape[0], "value")
    return " \N{MULTIPLICATION SIGN} ".join(map("{:,}".format, shape))


def _of_buffer(data: pa.Buffer, is_text: bool, side: int) -> Preview:
    if not is_text and (picture := draw_encoded(data, side)):
        return Preview(size(data.size), (picture,))
    start = data[: _MOST_TEXT[side] if is_text else _MOST_BYTES].to_pybytes()
    words = start.decode(errors="ignore") if is_text else repr(start)
    return Preview(words if len(start) == data.size else f"{words}… ({size(data.size)})")


def _words(cell: pa.Array, kind: Type, room: int) -> str:
    """Write an array's items until they fill `room` characters, and a record's fields. No digit is lost."""
    if cell.null_count:
        return "null"
    if isinstance(kind, Tensor | List | Ragged):
        pieces, items = take_apart(cell, kind), list[str]()
        most = _MOST_NUMBERS if _has_one_shape(kind.element) else _MOST_ITEMS
        while len(items) < min(len(pieces.values), most) and room > 0:
            items.append(_words(pieces.values.slice(len(items), 1), kind.element, room))
            room -= len(items[-1]) + 2
        if len(items) < len(pieces.values):
            return f"[{', '.join([*items, '…'])}] ({_shape(pieces.shapes()[0])})"
        return _nested(np.array(items, object).reshape(pieces.shapes()[0])) if items else "[]"
    if isinstance(kind, Record) and not kind.is_complex and kind != LONG_DOUBLE:
        fields = zip(kind.fields[:_MOST_FIELDS], cell.flatten(), strict=False)
        words = [f"{name}: {_words(child, field, room)}" for (name, field), child in fields]
        return "{" + ", ".join(words + ["…"] * (len(kind.fields) > _MOST_FIELDS)) + "}"
    (value,) = split_rows(to_numpy(cell, kind), 1)
    if isinstance(value, np.ndarray) and 0 < value.size <= _MOST_NUMBERS:
        return _nested(value)
    if isinstance(value, str | bytes) and isinstance(kind, Scalar):
        return repr(value[:room]) + "…" * (len(value) > room)
    if isinstance(value, dict | list | np.ndarray):
        return f"{brief(value).removesuffix('…')}…"  # Its numbers are rounded, so it may always be opened.
    return word_for(value)


def _nested(items: Any) -> str:
    return f"[{', '.join(map(_nested, items))}]" if np.ndim(items) else word_for(items)
