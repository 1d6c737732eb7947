"""Turn an image's stored pixels into the row that was asked for: upright, in one mode and of one size."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardmill.storage.errors import InputError
from shardmill.tasks.formats.batching import Size, needs
from shardmill.tasks.readers.settings import Settings

with needs("Reading images", "image"):
    from PIL import Image

Pixels: TypeAlias = NDArray[Any]

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_STRIP_PIXELS = 1 << 20
_LUMA = np.array([0.299, 0.587, 0.114])


class ImageSettings(Settings, frozen=True):
    decode: bool = True
    size: Size | None = None
    mode: Literal["L", "RGB", "RGBA"] | None = None


class Form(NamedTuple):
    """One page, as its header describes it."""

    shape: tuple[int, ...]  # Height, width, and channels if there are several.
    dtype: str
    mode: str = ""  # Only where the number of channels would mislead: CMYK, say.
    orientation: int = 1  # As in EXIF.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Picture(Protocol):
    """An open image file."""

    count: int  # Of pages or frames.
    notes: list[str]
    constants: dict[str, NDArray[Any] | str]

    @property
    def is_plain(self) -> bool: ...

    def form(self, page: int) -> Form: ...

    def pixels(self, page: int) -> Pixels: ...


def final_shape(form: Form, settings: ImageSettings) -> tuple[int, ...]:
    height, width, *channels = form.shape
    if 5 <= form.orientation <= 8:
        height, width = width, height
    if settings.size:
        width, height = settings.size
    if settings.mode:
        channels = [] if settings.mode == "L" else [len(settings.mode)]
    return height, width, *channels


def rows_of(picture: Picture, pages: range, settings: ImageSettings) -> Iterator[Pixels]:
    for page in pages:
        yield finish(picture.pixels(page), picture.form(page), settings)


def finish(pixels: Pixels, form: Form, settings: ImageSettings) -> Pixels:
    pixels = upright(pixels, form.orientation)
    if settings.mode:
        pixels = _in_mode(pixels, form.mode, settings.mode)
    return _resized(pixels, settings.size) if settings.size else pixels


def upright(pixels: Pixels, orientation: int) -> Pixels:
    if 5 <= orientation <= 8:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels


def by_strips(height: int, width: int, make: Callable[[int, int], Pixels]) -> Pixels:
    """Make a picture a strip of lines at a time, so that the copies on the way stay small."""
    step = max(1, _STRIP_PIXELS // max(1, width))
    first = make(0, min(step, height))
    if height <= step:
        return first
    pixels = np.empty((height, *first.shape[1:]), first.dtype)
    for top in range(0, height, step):
        pixels[top : top + step] = make(top, min(top + step, height)) if top else first
    return pixels


def _in_mode(pixels: Pixels, mode: str, wanted: str) -> Pixels:
    mode = mode or MODES.get(math.prod(pixels.shape[2:]), "")
    if mode == wanted:
        return pixels
    height, width = pixels.shape[:2]
    return by_strips(height, width, lambda top, bottom: _converted(pixels[top:bottom], mode, wanted))


def _converted(pixels: Pixels, mode: str, wanted: str) -> Pixels:
    channels = math.prod(pixels.shape[2:])
    if mode == "1":
        pixels, mode = pixels * np.uint8(255), "L"
    if pixels.dtype == np.uint8 and mode in Image.MODES:
        return np.asarray(Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes()).convert(wanted))
    if mode not in MODES.values():
        raise InputError(f"its {channels} channels of {pixels.dtype} are not grey or RGB: leave out `mode`")
    # Pillow would cut these to 8 bits.
    planes = pixels.reshape(*pixels.shape[:2], channels)
    colours = planes[..., :3] if channels > 2 else planes[..., :1]
    if wanted == "L":
        return _rounded(colours @ _LUMA, pixels.dtype) if channels > 2 else colours[..., 0]
    opaque = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "iu" else 1
    result = np.full((*pixels.shape[:2], len(wanted)), opaque, pixels.dtype)
    result[..., :3] = colours
    if wanted == "RGBA" and mode.endswith("A"):
        result[..., 3] = planes[..., -1]
    return result


def _resized(pixels: Pixels, size: Size) -> Pixels:
    if pixels.shape[1::-1] == size:
        return pixels
    if pixels.dtype == np.uint8 and pixels.shape[2:] in ((), (3,)):
        return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR))
    planes = np.moveaxis(pixels.reshape(*pixels.shape[:2], -1), 2, 0)
    resized = [
        Image.fromarray(plane.astype("f4")).resize(size, Image.Resampling.BILINEAR) for plane in planes
    ]
    return _rounded(np.dstack(list(map(np.asarray, resized))), pixels.dtype).reshape(
        size[1], size[0], *pixels.shape[2:]
    )


def _rounded(values: Pixels, dtype: np.dtype[Any]) -> Pixels:
    if dtype.kind in "iu":
        values = np.rint(values, dtype=np.float64).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype)
