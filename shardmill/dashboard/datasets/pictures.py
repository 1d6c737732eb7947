"""Draw an array as its shape suggests: as lines, an image or a heat map."""

import base64
import io
import math
import warnings
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

Floats: TypeAlias = NDArray[np.float64]

SMALL, LARGE = 128, 512  # Pixels.
_MOST_LINES = 4
_MOST_SCANNED = 1 << 20  # A longer line is drawn from this many evenly spread values.
_MOST_ENCODED_PIXELS = 30_000_000
_LOG_SPREAD = 100  # Of the greatest magnitude over the median, beyond which a linear scale shows one dot.

# Colours at even steps. Heat rises steadily in lightness, and phase ends where it began.
_HEAT = [(18, 14, 58), (48, 62, 140), (24, 132, 150), (74, 190, 124), (250, 236, 110)]
_PHASE = [(40, 26, 66), (70, 110, 200), (236, 232, 236), (204, 92, 70), (40, 26, 66)]


class Picture(msgspec.Struct, frozen=True):
    kind: Literal["lines", "image", "heat"]
    label: str  # What of the value it shows, if not simply all of it.
    low: float | None = None  # The range of what is drawn.
    high: float | None = None
    png: str = ""  # In base64.
    lines: list[list[float]] = []  # NaN, which JSON has as null, is a gap.


@np.errstate(all="ignore")
def draw(planes: Sequence[NDArray[Any]], side: int) -> list[Picture]:
    """`planes` is an array of real numbers, or the two parts of a complex one."""
    index, label = _face(planes[0].shape, may_be_colour=len(planes) == 1)
    faces = [plane[index] for plane in planes]
    shape = faces[0].shape
    if len(shape) == 1 or (len(shape) == 2 and min(shape) <= _MOST_LINES <= max(shape) // 4):
        rows = [np.atleast_2d(face if shape[0] <= shape[-1] else face.T) for face in faces]
        step = math.ceil(max(shape) / _MOST_SCANNED)
        label = _joined(label, f"1 in {step:,}" if step > 1 else "")
        views = _views([_floats(row[:, ::step]) for row in rows])
        return [_lines(values, _joined(name, label), side, name == "phase") for name, values in views.items()]
    if len(shape) == 3 and not _is_colour(shape):
        faces = [np.moveaxis(faces[0], 0, -1)]
    if len(shape) == 3 or (
        len(faces) == 1 and faces[0].dtype == np.uint8 and _thinned(faces[0], side).max() > 31
    ):
        return [_image(faces[0], label, side)]  # Small bytes are more likely labels than shades of grey.
    views = _views([_floats(_thinned(face, side)) for face in faces])
    return [_heat(values, name, label) for name, values in views.items()]


def draw_encoded(data: pa.Buffer, side: int) -> Picture | None:
    """None unless the bytes are an image of a common format and a moderate size."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(pa.BufferReader(data), formats=("PNG", "JPEG", "GIF", "WEBP"))
            if image.width * image.height > _MOST_ENCODED_PIXELS:
                return None
            is_deep = image.mode.startswith("I")
            return _image(np.asarray(image if is_deep else _reduced(image, side)), image.format or "", side)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None


def _reduced(image: Image.Image, side: int) -> Image.Image:
    image.thumbnail((side, side))
    return image.convert("RGBA")


def _face(shape: tuple[int, ...], *, may_be_colour: bool) -> tuple[tuple[int | slice, ...], str]:
    """The index of the line, plane or colour image to draw, and how to write it if it leaves some out."""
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


def _views(parts: list[Floats]) -> dict[str, Floats]:
    if len(parts) == 1:
        return {"": parts[0]}
    return {"magnitude": np.hypot(*parts), "phase": np.arctan2(parts[1], parts[0])}


def _thinned(values: NDArray[Any], side: int) -> NDArray[Any]:
    """Evenly spread rows and columns. Proportions are kept, but a long strip stays wide enough to see."""
    step = math.ceil(max(values.shape[:2]) / side)
    down, across = (min(step, max(length * 4 // side, 1)) for length in values.shape[:2])
    return values[::down, ::across]


def _floats(values: NDArray[Any]) -> Floats:
    """With NaN for whatever cannot be drawn."""
    floats = np.ma.filled(values.astype(np.float64), np.nan)
    floats[np.isinf(floats)] = np.nan
    return floats


def _range(values: Floats) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (math.nan, math.nan)


def _scaled(values: Floats, low: float, high: float) -> Floats:
    return np.nan_to_num((values / 2 - low / 2) / (high / 2 - low / 2))


def _lines(values: Floats, label: str, side: int, is_phase: bool) -> Picture:
    low, high = (-math.pi, math.pi) if is_phase else _range(values)
    if values.shape[1] > 2 * side:  # The least and greatest of each stretch, so that no spike is lost.
        starts = np.linspace(0, values.shape[1], side, endpoint=False).astype(int)
        extremes = [extreme.reduceat(values, starts, axis=1) for extreme in (np.fmin, np.fmax)]
        values = np.stack(extremes, axis=-1).reshape(len(values), -1)
    return Picture("lines", label, low, high, lines=values.tolist())


def _image(values: NDArray[Any], label: str, side: int) -> Picture:
    pixels, low, high = _thinned(values, 2 * side), None, None
    if pixels.dtype != np.uint8:
        low, high = _range(floats := _floats(_thinned(values, side)))
        pixels = _scaled(floats, *((0, 1) if 0 <= low <= high <= 1 else (low, high))) * 255
    # A fourth channel is as often depth or infrared as it is opacity.
    image = Image.fromarray(np.asarray(pixels[..., :3] if pixels.ndim == 3 else pixels, np.uint8))
    image.thumbnail((side, side))
    return Picture("image", label, low, high, _png(image))


def _heat(values: Floats, name: str, label: str) -> Picture:
    low, high = (-math.pi, math.pi) if name == "phase" else _range(values)
    shades, positive = _scaled(values, low, high), values[values > 0]
    if low >= 0 and positive.size and high > _LOG_SPREAD * (median := float(np.median(positive))):
        logs = np.log1p(values / median)
        shades, label = _scaled(logs, *_range(logs)), _joined(label, "log")
    stops = np.array(_PHASE if name == "phase" else _HEAT)
    palette = [np.interp(np.linspace(0, len(stops) - 1, 255), range(len(stops)), part) for part in stops.T]
    image = Image.fromarray(np.where(np.isfinite(values), shades * 254, 255).astype(np.uint8))
    image.putpalette(np.stack(palette, axis=1).astype(np.uint8).tobytes() + bytes(3))
    return Picture("heat", _joined(name, label), low, high, _png(image, transparency=255))


def _png(image: Image.Image, **settings: Any) -> str:
    image.save(file := io.BytesIO(), "PNG", compress_level=1, **settings)
    return base64.b64encode(file.getvalue()).decode()


def _joined(*labels: str) -> str:
    return ", ".join(filter(None, labels))
