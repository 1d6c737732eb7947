"""One value of any type and size, in a few words and pictures."""

from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.dashboard.datasets.pictures import LARGE, SMALL, Picture, draw, draw_encoded
from shardmill.dataset.display import brief
from shardmill.report.outcomes import count, size
from shardmill.storage.columns.arrays import take_apart
from shardmill.storage.columns.decode import split_rows, to_numpy
from shardmill.storage.columns.types import BYTES, TEXT, List, Ragged, Record, Scalar, Tensor, Type, is_number

_MOST_SPELT = 8  # An array of more numbers is drawn.
_MOST_TEXT = {SMALL: 120, LARGE: 1800}  # Bytes, by the size of the pictures beside it.
_MOST_BYTES = 32


class Preview(msgspec.Struct, frozen=True):
    text: str  # The value, its start, or the shape of what is drawn.
    pictures: tuple[Picture, ...] = ()


def preview(cell: pa.Array, kind: Type, side: int) -> Preview:
    """Of an array's only row. `side` is `SMALL` or `LARGE`."""
    if cell.null_count:
        return Preview("null")
    if kind in (TEXT, BYTES):
        return _of_buffer(cell[0].as_buffer(), kind, side)
    parts = [_numbers(cell, kind)]
    if isinstance(kind, Record) and kind.is_complex:
        parts = [_numbers(part, kind.fields[0][1]) for part in cell.flatten()]
    planes = [part for part in parts if part is not None and part.size > _MOST_SPELT]
    if len(planes) == len(parts) and len({plane.shape for plane in planes}) == 1:
        return Preview(_shape(planes[0].shape), tuple(draw(planes, side)))
    return Preview(_words(cell, kind, _MOST_TEXT[side]))


def _numbers(cell: pa.Array, kind: Type) -> NDArray[Any] | None:
    """The row as an array, if it is one of numbers. It is a view, so only what is drawn is ever read."""
    if not isinstance(kind, Tensor | List | Ragged) or cell.null_count:
        return None
    element = kind.element.element if isinstance(kind.element, Tensor) else kind.element
    if isinstance(element, Scalar) and (is_number(element.arrow) or pa.types.is_boolean(element.arrow)):
        return split_rows(to_numpy(cell, kind), 1)[0]
    return None


def _shape(shape: tuple[int, ...]) -> str:
    if len(shape) == 1:
        return count(shape[0], "value")
    return " \N{MULTIPLICATION SIGN} ".join(map("{:,}".format, shape))


def _of_buffer(data: pa.Buffer, kind: Type, side: int) -> Preview:
    if kind == BYTES and (picture := draw_encoded(data, side)):
        return Preview(size(data.size), (picture,))
    start = data[: _MOST_TEXT[side] if kind == TEXT else _MOST_BYTES].to_pybytes()
    words = start.decode(errors="ignore") if kind == TEXT else repr(start)
    return Preview(words if len(start) == data.size else f"{words}… ({size(data.size)})")


def _words(cell: pa.Array, kind: Type, room: int) -> str:
    """About `room` characters at most. Numbers keep every digit."""
    if cell.null_count:
        return "null"
    if isinstance(kind, Tensor | List | Ragged):
        pieces, items = take_apart(cell, kind), list[str]()
        while len(items) < min(len(pieces.values), _MOST_SPELT) and room > 0:
            items.append(_words(pieces.values.slice(len(items), 1), kind.element, room))
            room -= len(items[-1]) + 2
        if len(items) < len(pieces.values):
            return f"[{', '.join([*items, '…'])}] ({_shape(pieces.shapes()[0])})"
        return _nested(np.array(items, object).reshape(pieces.shapes()[0])) if items else "[]"
    (value,) = split_rows(to_numpy(cell, kind), 1)
    if isinstance(value, np.ndarray) and 0 < value.size <= _MOST_SPELT:
        return _nested(value)
    if kind in (TEXT, BYTES) or isinstance(value, dict | list | np.ndarray):
        return brief(value)
    return str(value)


def _nested(items: Any) -> str:
    return f"[{', '.join(map(_nested, items))}]" if np.ndim(items) else str(items)
