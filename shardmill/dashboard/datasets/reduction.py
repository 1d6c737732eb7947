"""Shrink a large array to the size of a picture without losing its extremes, in little memory."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]

# A larger array is drawn from this many evenly spread values. Magnitudes and angles cost more to find.
_MOST_SCANNED = {"": 1 << 26, "magnitude": 1 << 24, "phase": 1 << 20}
_CELLS_AT_ONCE = 1 << 16
_UNUSUAL_SPREAD = 3  # Times the median spread of the values in a pixel.


class Surface(NamedTuple):
    """Real numbers, or the magnitudes or phases of complex ones. Each is worked out only when it is read."""

    planes: tuple[NDArray[Any], ...]  # The numbers, or their real and imaginary parts.
    aspect: str = ""  # "magnitude" or "phase", if they are complex.
    fill: int | None = None  # Stands for a missing value.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.planes[0].shape

    @property
    def rounding(self) -> float:
        """The relative error that storing the parts may have put into a magnitude."""
        dtype = self.planes[0].dtype
        return 4 * float(np.finfo(dtype).eps) if dtype.kind == "f" else 0

    @property
    def is_scannable(self) -> bool:
        return math.prod(self.shape) <= _MOST_SCANNED[self.aspect]

    def changed(self, view: Callable[[NDArray[Any]], NDArray[Any]]) -> "Surface":
        """Return the same surface with each plane sliced or transposed by `view`."""
        return self._replace(planes=tuple(map(view, self.planes)))

    def scannable(self) -> "Surface":
        """Return all of a plane or image, or as many evenly spread values as there is time to read."""
        if self.is_scannable:
            return self
        excess, (height, width) = math.prod(self.shape) / _MOST_SCANNED[self.aspect], self.shape[:2]
        shorter = min(math.ceil(math.sqrt(excess)), max(min(height, width) // 64, 1))
        down, across = (shorter, math.ceil(excess / shorter))[:: 1 if height <= width else -1]
        return self.changed(lambda plane: plane[::down, ::across])

    def floats(self, index: Any = ...) -> Floats:
        """Read some of the values, with NaN for whatever cannot be drawn."""
        parts = [np.ma.filled(plane[index].astype(np.float64), np.nan) for plane in self.planes]
        values: Floats = parts[0]
        if self.aspect:
            values = np.hypot(*parts) if self.aspect == "magnitude" else np.arctan2(parts[1], parts[0])
        elif self.fill is not None:
            values[values == self.fill] = np.nan
        values[np.isinf(values)] = np.nan
        return values

    def range(self) -> tuple[float, float]:
        """Return the least and the greatest finite value."""
        axis = int(np.argmax(self.shape))
        step = max(_CELLS_AT_ONCE * self.shape[axis] // math.prod(self.shape), 1)
        along = self.changed(lambda plane: np.moveaxis(plane, axis, 0))
        bands = (along.floats(np.s_[at : at + step]) for at in range(0, self.shape[axis], step))
        return finite_range(np.array([finite_range(band) for band in bands]))

    def extremes(self, height: int, width: int) -> tuple[Floats, Floats]:
        """Divide a plane among so many pixels, and return the least and the greatest value in each."""
        if self.shape[0] < self.shape[1]:  # Bands across the longer axis are the smaller.
            lows, highs = self.changed(np.transpose).extremes(width, height)
            return lows.T, highs.T
        rows = np.arange(height + 1) * self.shape[0] // height
        columns = np.arange(width) * self.shape[1] // width
        step = max(_CELLS_AT_ONCE * height // math.prod(self.shape), 1)
        lows, highs = np.empty((2, height, width))
        for first in range(0, height, step):
            edges = rows[first : first + step + 1]
            band = self.floats(np.s_[edges[0] : edges[-1]])
            for found, extreme in ((lows, np.fmin), (highs, np.fmax)):
                strips = extreme.reduceat(band, edges[:-1] - edges[0], axis=0)
                found[first : first + step] = extreme.reduceat(strips, columns, axis=1)
        return lows, highs


def finite_range(*arrays: Floats) -> tuple[float, float]:
    """Return the least and the greatest value of some arrays. NaN is passed over, unless it is all."""
    lows, highs = ([extreme.reduce(each, axis=None) for each in arrays] for extreme in (np.fmin, np.fmax))
    return float(np.fmin.reduce(lows)), float(np.fmax.reduce(highs))


def most_telling(lows: Floats, highs: Floats) -> Floats:
    """Choose each pixel's value: its greatest, unless its least is the one that stands out.

    Always to take the one further from the middle would turn plain noise into salt and pepper.
    """
    known = np.isfinite(highs)
    if not known.any() or np.ptp(highs[known]) == 0:
        return lows
    spreads = highs - lows
    is_dip = np.median(lows[known]) - lows > highs - np.median(highs[known])
    return np.where(is_dip & (spreads > _UNUSUAL_SPREAD * np.median(spreads[known])), lows, highs)
