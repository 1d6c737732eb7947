"""One value of any type and size, in a few words and pictures."""

from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.dashboard.datasets.pictures import Picture, draw, draw_encoded
from shardmill.dataset.display import brief
from shardmill.outcomes import count, size
from shardmill.storage.arrays import take_apart
from shardmill.storage.decode import split_rows, to_numpy
from shardmill.storage.types import BYTES, TEXT, List, Ragged, Record, Scalar, Tensor, Type, is_number

_MOST_SPELT = 8  # An array of more numbers is drawn.


class Preview(msgspec.Struct, frozen=True):
    text: str  # The value, its start, or the shape of what is drawn.
    pictures: list[Picture] = []


def preview(cell: pa.Array, kind: Type, side: int) -> Preview:
    """Of an array's only row. Pictures have about `side` pixels each way, and text as many characters."""
    if cell.null_count:
        return Preview("null")
    if kind in (TEXT, BYTES):
        return _of_buffer(cell[0].as_buffer(), kind, side)
    parts = [_numbers(cell, kind)]
    if isinstance(kind, Record) and kind.is_complex:
        parts = [_numbers(part, kind.fields[0][1]) for part in cell.flatten()]
    planes = [part for part in parts if part is not None and part.size > _MOST_SPELT]
    if len(planes) == len(parts) and len({plane.shape for plane in planes}) == 1:
        return Preview(
            " \N{MULTIPLICATION SIGN} ".join(map("{:,}".format, planes[0].shape)), draw(planes, side)
        )
    return Preview(_words(cell, kind, side))


def _numbers(cell: pa.Array, kind: Type) -> NDArray[Any] | None:
    """The row as an array, if it is one of numbers. It is a view, so only what is drawn is ever read."""
    if not isinstance(kind, Tensor | List | Ragged) or cell.null_count:
        return None
    element = kind.element.element if isinstance(kind.element, Tensor) else kind.element
    if isinstance(element, Scalar) and (is_number(element.arrow) or pa.types.is_boolean(element.arrow)):
        return split_rows(to_numpy(cell, kind), 1)[0]
    return None


def _of_buffer(data: pa.Buffer, kind: Type, side: int) -> Preview:
    if kind == BYTES and (picture := draw_encoded(data, side)):
        return Preview(size(data.size), [picture])
    start = data[: side * (side // 100)].to_pybytes()
    words = start.decode(errors="ignore") if kind == TEXT else repr(start[:32])
    is_whole = data.size <= (len(start) if kind == TEXT else 32)
    return Preview(words if is_whole else f"{words}… ({size(data.size)})")


def _words(cell: pa.Array, kind: Type, side: int) -> str:
    if cell.null_count:
        return "null"
    if isinstance(kind, Tensor | List | Ragged):
        pieces = take_apart(cell, kind)
        shown = min(len(pieces.values), _MOST_SPELT)
        items = [_words(pieces.values.slice(place, 1), kind.element, 0) for place in range(shown)]
        if shown < len(pieces.values):
            return f"[{', '.join(items)}, …] ({count(len(pieces.values), 'item')})"
        return _nested(np.array(items, object).reshape(pieces.shapes()[0])) if items else "[]"
    (value,) = split_rows(to_numpy(cell, kind), 1)
    if isinstance(value, np.ndarray) and 0 < value.size <= _MOST_SPELT:
        return _nested(value)
    if isinstance(value, dict | list | np.ndarray) or (not side and isinstance(value, str | bytes | float)):
        return brief(value)
    return str(value)[: side or None]


def _nested(items: Any) -> str:
    return f"[{', '.join(map(_nested, items))}]" if np.ndim(items) else str(items)
