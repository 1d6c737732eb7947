"""CF's encodings of numbers and text: packing, `_Unsigned` and arrays of characters."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns import arrays
from shardmill.storage.columns.encode import from_numpy, texts
from shardmill.storage.errors import InputError
from shardmill.tasks.layout.fetching import Values
from shardmill.tasks.layout.variables import Decoder, Variable, cells_in_steps, numbers


class Reinterpreted(Decoder, frozen=True):
    """Integers of the other signedness."""

    def convert(self, cells: pa.Array, variable: Variable, *, check: bool) -> pa.Array:
        return cells.view(variable.arrow)


class Packed(Decoder, frozen=True):
    """`stored * scale + offset`, with NaN for a fill value."""

    stored: str  # The dtype that the stored numbers are meant to have.
    unpacked: str
    scale: float
    offset: float
    fills: tuple[int | float, ...]

    def convert(self, cells: pa.Array, variable: Variable, *, check: bool) -> pa.Array:
        stored = numbers(cells).view(self.stored)
        values = self.unpack(stored)
        if check and stored.dtype.kind != "f" and not self._recovers(values, stored):
            raise InputError(
                f"the unpacked values of {variable.name!r} do not recover the stored ones: use --raw"
            )
        return arrays.wrap(values)

    def unpack(self, stored: NDArray[Any]) -> NDArray[Any]:
        with np.errstate(over="ignore", invalid="ignore"):
            values = np.multiply(stored, self.scale, dtype=self.unpacked)
            if self.offset:
                values += self.offset
        for fill in self.fills:
            np.copyto(values, np.nan, where=stored == fill)
        return values

    def _recovers(self, values: NDArray[Any], stored: NDArray[Any]) -> bool:
        is_fill = np.isin(stored, np.array(self.fills, stored.dtype))
        recovered = np.rint((values[~is_fill].astype(np.float64) - self.offset) / self.scale)
        return np.array_equal(np.isnan(values), is_fill) and np.array_equal(recovered, stored[~is_fill])


def can_recover(dtype: str, scale: float, offset: float, largest: float) -> bool:
    """Whether rounding moves no value by half a step, if no stored integer is larger than `largest`."""
    floats, size = np.finfo(dtype), 2 * abs(scale) * largest + abs(offset)
    is_in_range = float(floats.tiny) < abs(scale) < size < float(floats.max)
    return is_in_range and size * float(floats.eps) < abs(scale) / 2


class Characters(Decoder, frozen=True):
    """Text whose characters lie along the last axis, padded with NULs."""

    def convert(self, cells: pa.Array, variable: Variable, *, check: bool) -> pa.Array:
        width = (variable.stored[0].shape or (1,))[-1]
        _, offsets, data = cells.buffers()
        edges = np.frombuffer(offsets, np.int64, len(cells) + 1, cells.offset * 8)
        characters = np.zeros(len(cells), np.uint8)
        characters[np.diff(edges) > 0] = np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]]
        return from_numpy(characters.view(f"S{width}"))


class DimensionList(Decoder, frozen=True):
    """A dataset's `DIMENSION_LIST` as the probe read it, since following its references again is slow."""

    scales: list[list[str]]  # The paths of each axis's scales.

    def cells(self, values: Values, variable: Variable, rows: range) -> Iterator[pa.Array]:
        if values.reference:
            return super().cells(values, variable, rows)
        paths = texts([path for paths in self.scales for path in paths])
        offsets = arrays.offsets_of(np.array(list(map(len, self.scales))))
        return cells_in_steps(arrays.list_rows(paths, offsets), variable, rows)


def holds_characters(variable: Variable) -> bool:
    """Whether a variable is an array of single characters, which unlike strings take one byte each."""
    shape = variable.shape or (0,)
    return shape[-1] > 0 and str(variable.element) == "text" and 0 < variable.nbytes == math.prod(shape)
