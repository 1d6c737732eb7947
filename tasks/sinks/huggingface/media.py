"""Tell which columns are pictures or sound, and encode them exactly, as files that `datasets` decodes."""

import re
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns.decode import to_numpy
from shardmill.storage.columns.types import BYTES, List, Ragged, Schema, Tensor, Type, scalar
from shardmill.storage.errors import UsageError
from shardmill.tasks.formats import FORMATS
from shardmill.tasks.sinks.export.hub import encoded_files, png

RATE_COLUMN = "sample_rate"
_PICTURE_NAME = re.compile(r"(^|[^a-z])(image|img|picture|photo)s?$")
_SOUND_NAME = re.compile(r"(^|[^a-z])(audio|sound)$")
_SAMPLE_TYPES = ("uint8", "int16", "int32", "float32", "float64")  # Those that a WAV file holds.
_LEAST_SIDE = 8  # A smaller array is a picture only if its name says so.
_BYTE_TYPES = (BYTES, scalar(pa.binary()))


def picture_columns(schema: Schema, chosen: Sequence[str] | None) -> list[str]:
    """Return the columns that the user chose, or else those whose shape or name is that of pictures."""
    if chosen is not None:
        return _checked(schema, chosen, "images", _may_be_picture)
    return [name for name, kind in schema.fields if _may_be_picture(kind) and _seems_picture(name, kind)]


def sound_columns(schema: Schema, chosen: Sequence[str] | None, rate: int | None) -> list[str]:
    """Return the columns that the user chose, or else those that are named as sound."""
    kinds = dict(schema.fields)
    has_rate = bool(rate) or re.fullmatch(r"u?int\d+", str(kinds.get(RATE_COLUMN))) is not None
    if chosen is not None:
        if not has_rate and any(kinds.get(name, BYTES) not in _BYTE_TYPES for name in chosen):
            raise UsageError(f"sound needs a column {RATE_COLUMN} of integers, or --sink-option sample_rate")
        return _checked(schema, chosen, "audio", _may_be_sound)
    return [
        name
        for name, kind in schema.fields
        if _may_be_sound(kind)
        and (
            _is_named(name, _SOUND_NAME, "audio")
            if kind in _BYTE_TYPES
            else has_rate and (name == "samples" or _SOUND_NAME.search(name.lower()))
        )
    ]


def _checked(schema: Schema, chosen: Sequence[str], option: str, fits: Callable[[Type], bool]) -> list[str]:
    kinds = dict(schema.fields)
    for name in chosen:
        if name not in kinds or not fits(kinds[name]):
            cause = f"is {kinds[name]}" if name in kinds else "is no column"
            raise UsageError(
                f"{name!r} {cause}, so it cannot be stored as {option}: take it out of {option}="
            )
    return list(chosen)


def _is_named(name: str, words: re.Pattern[str], reader: str) -> bool:
    return bool(words.search(name.lower())) or f".{name.lower()}".endswith(FORMATS[reader].extensions)


def _fits_png(dtype: str, shape: tuple[int, ...]) -> bool:
    """Whether Pillow gives back pixels of this type and shape."""
    if len(shape) == 2:
        return dtype in ("uint8", "uint16") and all(shape)
    return len(shape) == 3 and dtype == "uint8" and shape[2] in (2, 3, 4) and all(shape)


def _may_be_picture(kind: Type) -> bool:
    if isinstance(kind, Tensor):
        return _fits_png(str(kind.element), kind.shape)
    return str(kind.element) in ("uint8", "uint16") if isinstance(kind, Ragged) else kind in _BYTE_TYPES


def _seems_picture(name: str, kind: Type) -> bool:
    if isinstance(kind, Tensor) and kind.shape[2:] in ((3,), (4,)) and min(kind.shape[:2]) >= _LEAST_SIDE:
        return True
    is_deep = isinstance(kind, Ragged) and str(kind.element) != "uint8"  # Pillow has no 16-bit colour.
    return not is_deep and _is_named(name, _PICTURE_NAME, "image")


def _may_be_sound(kind: Type) -> bool:
    if isinstance(kind, Tensor | List | Ragged):
        return str(kind.element) in _SAMPLE_TYPES and len(getattr(kind, "shape", ())) <= 2
    return kind in _BYTE_TYPES


def as_pictures(batch: pa.RecordBatch, name: str) -> pa.Array:
    def encoded(row: Any) -> bytes | None:
        if not isinstance(row, np.ndarray):
            return row
        if np.ma.is_masked(row) or not _fits_png(row.dtype.name, row.shape):
            raise _unfit(name, row, "PNG", "images")
        return png(np.asarray(row))

    return encoded_files([encoded(row) for row in to_numpy(batch[name])])


def as_sound(batch: pa.RecordBatch, name: str, rate: int | None) -> pa.Array:
    if batch[name].type in (pa.binary(), pa.large_binary()):
        return encoded_files(batch[name].to_pylist())
    rates = [rate] * len(batch) if rate else batch[RATE_COLUMN].to_pylist()
    rows = zip(to_numpy(batch[name]), rates, strict=True)
    return encoded_files([None if row is None else _wav(name, row, rate) for row, rate in rows])


def _wav(name: str, samples: Any, rate: int | None) -> bytes:
    """Encode samples, whose second axis, if any, is the channel."""
    channels = samples.shape[1] if samples.ndim == 2 else 1
    if np.ma.is_masked(samples) or samples.ndim not in (1, 2) or not 0 < channels <= 255:
        raise _unfit(name, samples, "WAV", "audio")
    step = channels * samples.itemsize
    if not rate or not 0 < rate * step < 1 << 32:
        raise UsageError(f"{name!r} cannot have the sample rate {rate}: give --sink-option sample_rate")
    form = (3 if samples.dtype.kind == "f" else 1, channels, rate, rate * step, step, 8 * samples.itemsize)
    data = np.asarray(samples).tobytes()
    padding = bytes(len(data) % 2)
    chunks = b"WAVEfmt " + struct.pack("<IHHIIHH", 16, *form) + b"data" + struct.pack("<I", len(data))
    return b"".join(
        [b"RIFF", struct.pack("<I", len(chunks) + len(data) + len(padding)), chunks, data, padding]
    )


def _unfit(name: str, row: NDArray[Any], form: str, option: str) -> UsageError:
    what = "nulls in it" if np.ma.is_masked(row) else f"the shape {row.shape}"
    return UsageError(
        f"a {form} file cannot hold a row of {name!r}, which has {what}: to keep the column as arrays, "
        f"give --sink-option {option}= with only the other columns, or none, after it"
    )
