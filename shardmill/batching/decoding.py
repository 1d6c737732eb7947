"""Turn a batch's encoded pictures into pixels, and its sparse rows into a matrix."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.batching.streams import THREADS, map_ahead
from shardmill.storage.columns.decode import object_array
from shardmill.storage.columns.types import (
    List,
    Ragged,
    Record,
    Scalar,
    Tensor,
    Type,
    is_number,
    is_text_or_bytes,
    scalar,
)
from shardmill.storage.errors import UsageError

Names: TypeAlias = str | Iterable[str]
Dense: TypeAlias = Names | Mapping[str, int]

BYTE = scalar(pa.uint8())
_UNPADDED = (b"\xff\xd8", b"\x89PNG")  # Neither format ends in a zero.


def names_in(given: Names) -> tuple[str, ...]:
    if not isinstance(given, Iterable):
        raise UsageError(f"decode and dense take the names of columns, not {given!r:.60}")
    return (given,) if isinstance(given, str) else tuple(given)


def check_encoded(name: str, kind: Type) -> None:
    if isinstance(kind, Tensor | List | Ragged):
        is_encoded = kind.element == BYTE and not (isinstance(kind, Tensor) and len(kind.shape) > 1)
    else:
        is_encoded = isinstance(kind, Scalar) and is_text_or_bytes(kind.arrow)
    if not is_encoded:
        raise UsageError(f"{name!r} holds {kind}: decode takes bytes or a 1-D array of uint8 in each row")


def decode_pictures(name: str, rows: NDArray[Any], stack: bool) -> NDArray[Any]:
    """Decode each row, in threads. With `stack`, pictures of one shape and dtype become one array."""
    from shardmill.tasks.formats.media.image import decode_image
    from shardmill.tasks.formats.media.image.pixels import ImageSettings

    settings = ImageSettings()

    def decode(row: Any) -> NDArray[Any] | None:
        if row is None:
            return None
        data = row.encode() if isinstance(row, str) else row if isinstance(row, bytes) else row.tobytes()
        try:
            return decode_image(
                data.rstrip(b"\0") if data.startswith(_UNPADDED) else data, settings, False, False
            )
        except MemoryError:
            raise
        except Exception as error:  # Each format's library has its own.
            raise UsageError(
                f"a row of {name!r} is not a picture that can be decoded ({error}): filter it out"
            ) from None

    shares = np.array_split(rows, min(len(rows), 2 * THREADS) or 1)
    decoded = map_ahead(lambda share: list(map(decode, share)), shares, len(shares) - 1, THREADS)
    pictures: list[Any] = [picture for share in decoded for picture in share]
    forms = {None if each is None else (each.shape, each.dtype) for each in pictures}
    return np.stack(pictures) if stack and len(forms) == 1 and None not in forms else object_array(pictures)


def sparse_dtype(name: str, kind: Type) -> np.dtype[Any]:
    """Return the dtype of a column of sparse rows, and refuse any other column."""
    match dict(kind.fields) if isinstance(kind, Record) else None:
        case {
            "indices": List(Scalar() as index) | Tensor(Scalar() as index, (_,)),
            "data": List(Scalar() as cell) | Tensor(Scalar() as cell, (_,)),
        } if pa.types.is_integer(index.arrow) and (is_number(cell.arrow) or cell.arrow == pa.bool_()):
            return np.dtype(cell.arrow.to_pandas_dtype())
    raise UsageError(f"{name!r} holds {kind}: dense takes sparse rows, each with its indices and data")


def make_dense(name: str, rows: Mapping[str, Any], kind: Type, width: int) -> NDArray[Any]:
    """Make a matrix of sparse rows. Entries with one index add up, as in SciPy, and a null row is masked."""
    absent = np.array([row is None for row in rows["indices"]], bool)
    matrix = np.zeros((len(absent), width), sparse_dtype(name, kind))
    if not absent.all():
        indices, data = (np.concatenate(list(rows[part][~absent])) for part in ("indices", "data"))
        if len(indices) and not 0 <= indices.min() <= indices.max() < width:
            raise UsageError(
                f"a row of {name!r} has indices from {indices.min():,} to {indices.max():,}, "
                f"outside the width of {width:,}: give it as dense={{{name!r}: WIDTH}}"
            )
        starts = np.repeat(np.flatnonzero(~absent) * width, list(map(len, rows["indices"][~absent])))
        np.add.at(matrix.reshape(-1), starts + indices.astype(np.int64), data)
    return np.ma.MaskedArray(matrix, np.repeat(absent, width)) if absent.any() else matrix
