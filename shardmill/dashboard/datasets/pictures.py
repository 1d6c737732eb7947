"""Draw an array as its shape suggests: as lines, an image or a heat map."""

import base64
import io
import math
import warnings
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from shardmill.dashboard.datasets.reduction import Floats, Surface, finite_range, most_telling
from shardmill.dataset.display import digits_for

SMALL, LARGE = 128, 512  # Pixels. A picture is shown at most 3/4 of this high, and twice this wide.
_MOST_LINES = 4
_MOST_ENCODED_PIXELS = 30_000_000
_MOST_LABEL = 31  # Bytes no greater than this are more likely labels than shades of grey.
_LOG_SPREAD = 100  # Of the greatest magnitude over the median, beyond which a linear scale shows one dot.

# Colours at even steps. Heat rises steadily in lightness, and phase ends where it began.
_HEAT = [(18, 14, 58), (48, 62, 140), (24, 132, 150), (74, 190, 124), (250, 236, 110)]
_PHASE = [(40, 26, 66), (70, 110, 200), (236, 232, 236), (204, 92, 70), (40, 26, 66)]


class Picture(msgspec.Struct, frozen=True):
    """One drawing of an array, as lines or a PNG, with what its caption says."""

    kind: Literal["lines", "image", "heat"]
    label: str  # What of the value it shows, if not simply all of it.
    low: float | None = None  # The range of the values that it stands for.
    high: float | None = None
    png: str = ""  # In base64.
    lines: list[list[float]] = []  # NaN, which JSON has as null, is a gap.
    floor: float | None = None  # The value at the foot of the lines.
    width: int = 0  # At which the PNG is to be shown.
    is_coarse: bool = False  # Whether even a phone has room for each of its pixels.
    whole: tuple[float, float] | None = None  # The range of the whole value, if a slice lacks some of it.
    digits: int = 3  # That the ranges need.


class _Scale(NamedTuple):
    """The range of some values, and the value that gets the lowest place or colour."""

    low: float
    high: float
    floor: float

    @classmethod
    def of(cls, surface: Surface, low: float, high: float) -> "_Scale":
        if surface.aspect == "phase":
            return cls(-math.pi, math.pi, -math.pi)
        if surface.aspect != "magnitude":
            return cls(low, high, low)
        # From zero, or the rounding errors in a steady tone would fill the picture.
        return cls(high if high - low <= surface.rounding * high else low, high, 0)


@np.errstate(all="ignore")
def draw(planes: Sequence[NDArray[Any]], side: int, fill: int | None = None) -> list[Picture]:
    """Draw an array of real numbers, or the two parts of a complex one. `fill` is left blank."""
    index, label = _face(planes[0].shape, may_be_colour=len(planes) == 1)
    pictures = []
    for aspect in ("",) if len(planes) == 1 else ("magnitude", "phase"):
        surface = Surface(tuple(planes), aspect, fill)
        picture = _draw_face(surface.changed(lambda plane: plane[index]), _joined(aspect, label), side)
        drawn, whole = (picture.low, picture.high), None
        if label and aspect != "phase" and surface.is_scannable:
            low, high, _ = _Scale.of(surface, *surface.range())
            whole = None if (low, high) == drawn or math.isnan(low) else (low, high)
        digits = max(digits_for(each, picture.digits) for each in (drawn, whole or ()))
        pictures.append(msgspec.structs.replace(picture, whole=whole, digits=digits))
    return pictures


def _draw_face(face: Surface, label: str, side: int) -> Picture:
    """Draw the line, plane or colour image that `_face` chose."""
    shape = face.shape
    if len(shape) == 3 and not _is_colour(shape):
        face = face.changed(lambda plane: np.moveaxis(plane, 0, -1))
    is_lines = len(shape) == 1 or (len(shape) == 2 and min(shape) <= _MOST_LINES <= max(shape) // 4)
    if is_lines:
        face = face.changed(lambda plane: np.atleast_2d(plane if shape[0] <= shape[-1] else plane.T))
    scanned = face.scannable()
    if (share := round(math.prod(shape) / math.prod(scanned.shape))) > 1:
        label = _joined(label, f"1 in {share:,}")
    if is_lines:
        return _lines(scanned, label, side)
    return _image(scanned, label, side) if len(shape) == 3 else _map(scanned, label, side)


def draw_encoded(data: pa.Buffer, side: int) -> Picture | None:
    """Draw bytes that are an image of a common format and a moderate size, or else return None."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(pa.BufferReader(data), formats=("PNG", "JPEG", "GIF", "WEBP"))
            if image.width * image.height > _MOST_ENCODED_PIXELS:
                return None
            is_deep = image.mode.startswith("I")
            pixels = np.asarray(image if is_deep else _reduced(image, side))
            return _image(Surface((pixels,)), image.format or "", side)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None


def _reduced(image: Image.Image, side: int) -> Image.Image:
    image.thumbnail((side, side))
    return image.convert("RGBA")


def _face(shape: tuple[int, ...], *, may_be_colour: bool) -> tuple[tuple[int | slice, ...], str]:
    """Choose the line, plane or colour image to draw. Return its index, also as text if it is a slice."""
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    last = tuple(shape[axis] for axis in axes[-3:])
    if may_be_colour and len(last) == 3 and (_is_colour(last) or (last[0] == 3 and min(last[1:]) > 4)):
        kept = axes[-3:]
    else:  # The last two long axes: short ones are channels.
        kept = sorted(axes, key=lambda axis: shape[axis] > _MOST_LINES)[-2:]
    index = tuple(slice(None) if axis in kept else length // 2 for axis, length in enumerate(shape))
    words = ", ".join(":" if axis in kept else str(place) for axis, place in enumerate(index))
    return index, f"[{words}]" if len(kept) < len(axes) else ""


def _is_colour(shape: tuple[int, ...]) -> bool:
    return shape[2] in (3, 4) and min(shape[:2]) > 4


def _steps(shape: tuple[int, ...], side: int) -> tuple[int, int]:
    """Return how many rows and columns make a pixel. Proportions are kept, unless a strip would vanish."""
    step = math.ceil(max(shape[0] / (side * 3 / 4), shape[1] / (side * 2)))
    down, across = (min(step, max(length * 8 // side, 1)) for length in shape[:2])
    return down, across


def _width(image: Image.Image, side: int) -> int:
    """Return the width at which an image is shown."""
    return math.ceil(min(side * 2, side * 3 / 4 * image.width / image.height))


def _scaled(values: Floats, low: float, high: float) -> Floats:
    """Map values from the range between `low` and `high` to that between 0 and 1."""
    return np.nan_to_num((values / 2 - low / 2) / (high / 2 - low / 2))


def _lines(face: Surface, label: str, side: int) -> Picture:
    if face.shape[1] > 2 * side:  # The least and greatest of each stretch, so that no spike is lost.
        values = np.stack(face.extremes(face.shape[0], side), axis=-1).reshape(face.shape[0], -1)
    else:
        values = face.floats()
    low, high, floor = _Scale.of(face, *finite_range(values))
    return Picture("lines", label, low, high, lines=values.tolist(), floor=floor)


def _image(face: Surface, label: str, side: int) -> Picture:
    """Draw a photograph, whose pixels are averaged."""
    # A fourth channel is as often depth or infrared as it is opacity.
    face = face.changed(lambda plane: plane[..., :3] if plane.ndim == 3 else plane)
    down, across = _steps(face.shape, 2 * side)
    thinned = face.changed(lambda plane: plane[::down, ::across])
    pixels, low, high = thinned.planes[0], None, None
    if pixels.dtype != np.uint8:
        low, high = face.range()
        pixels = _scaled(thinned.floats(), *((0, 1) if 0 <= low <= high <= 1 else (low, high))) * 255
    image = Image.fromarray(np.asarray(pixels, np.uint8))
    image.thumbnail((2 * side, side))
    return Picture("image", label, low, high, _png(image), width=_width(image, side))


def _map(face: Surface, label: str, side: int) -> Picture:
    """Draw a plane as a heat map or in grey, so that a line one value wide still shows."""
    down, across = _steps(face.shape, side)
    if face.aspect == "phase":  # Angles have no extremes.
        lows = highs = face.floats(np.s_[::down, ::across])
    else:
        lows, highs = face.extremes(math.ceil(face.shape[0] / down), math.ceil(face.shape[1] / across))
    values, (low, high, floor) = most_telling(lows, highs), _Scale.of(face, *finite_range(lows, highs))
    if not face.aspect and face.planes[0].dtype == np.uint8 and high > _MOST_LABEL:
        image = Image.fromarray(np.nan_to_num(values).astype(np.uint8))
        return Picture("image", label, low, high, _png(image), width=_width(image, side))
    shades, positive = _scaled(values, floor, high).clip(0, 1), values[values > 0]
    if low >= 0 and positive.size and high > _LOG_SPREAD * (median := float(np.median(positive))):
        logs = np.log1p(values / median)
        shades, label = _scaled(logs, *finite_range(logs)), _joined(label, "log")
    stops = np.array(_PHASE if face.aspect == "phase" else _HEAT)
    palette = [np.interp(np.linspace(0, len(stops) - 1, 255), range(len(stops)), part) for part in stops.T]
    image = Image.fromarray(np.where(np.isfinite(values), np.rint(shades * 254), 255).astype(np.uint8))
    image.putpalette(np.stack(palette, axis=1).astype(np.uint8).tobytes() + bytes(3))
    png, is_coarse = _png(image, transparency=255), image.width <= 2 * SMALL
    return Picture("heat", label, low, high, png, width=_width(image, side), is_coarse=is_coarse)


def _png(image: Image.Image, **settings: Any) -> str:
    image.save(file := io.BytesIO(), "PNG", compress_level=1, **settings)
    return base64.b64encode(file.getvalue()).decode()


def _joined(*labels: str) -> str:
    return ", ".join(filter(None, labels))
