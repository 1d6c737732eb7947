"""Pad the ragged rows of a batch to one shape."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns.arrays import allocate
from shardmill.storage.columns.decode import Values, to_numpy
from shardmill.storage.columns.types import List, Ragged, Record, Type, arrow_type, complex_of, innermost
from shardmill.storage.errors import UsageError


def pad_fields(fields: dict[str, Values], kinds: Mapping[str, Type], fill: float) -> dict[str, Values]:
    """Make each ragged field one array, and add `NAME.shape` with its rows' shapes: -1 for a null row."""
    padded: dict[str, Values] = {}
    for name, values in fields.items():
        kind = kinds[name]
        if isinstance(values, dict):
            record = innermost(kind)
            assert isinstance(record, Record)
            is_ragged = isinstance(kind, List | Ragged)
            inner = {key: Ragged(field) if is_ragged else field for key, field in record.fields}
            padded[name] = pad_fields(values, inner, fill)
        elif element := _ragged_element(kind):
            if f"{name}.shape" in fields:
                raise UsageError(f"padding {name!r} would hide the column '{name}.shape': leave one out")
            padded[name], padded[f"{name}.shape"] = _pad(name, values, element, fill)
        else:
            padded[name] = values
    return padded


def _ragged_element(kind: Type) -> Type | None:
    if isinstance(kind, Record) and kind.is_complex:
        part = _ragged_element(kind.fields[0][1])
        return part and complex_of(part)
    return kind.element if isinstance(kind, List | Ragged) else None


def _pad(name: str, rows: NDArray[Any], element: Type, fill: float) -> tuple[NDArray[Any], NDArray[Any]]:
    present = {place: row for place, row in enumerate(rows) if row is not None}
    samples: list[Any] = list(present.values()) or [to_numpy(pa.nulls(0, arrow_type(element)), element)]
    if len({row.ndim for row in samples}) > 1:
        raise UsageError(f"the rows of {name!r} differ in their number of axes, so they cannot be padded")
    dtype = samples[0].dtype
    shapes = np.full((len(rows), samples[0].ndim), -1, np.int64)
    if present:
        shapes[list(present)] = [row.shape for row in samples]
    padded: Any = (np.empty if dtype.hasobject else allocate)(
        (len(rows), *shapes.max(0, initial=0).tolist()), dtype
    )
    padded[...] = _filler(name, fill, dtype)
    if any(type(row) is not np.ndarray for row in samples):
        padded = np.ma.MaskedArray(padded)
    for place, row in present.items():
        padded[(place, slice(len(row))) if row.ndim == 1 else (place, *map(slice, row.shape))] = row
    return padded, shapes


def _filler(name: str, fill: float, dtype: np.dtype[Any]) -> Any:
    if dtype.kind in "OmM":
        return None
    if dtype.kind in "iu" and not (np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max and fill == int(fill)):
        raise UsageError(f"{name!r} holds {dtype}, which cannot be padded with {fill}: choose another value")
    return False if dtype.kind == "b" else fill
