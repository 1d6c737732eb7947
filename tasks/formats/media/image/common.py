"""PNG, JPEG and the other everyday formats, through Pillow, or imagecodecs where Pillow would lose bits."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from shardmill.storage.errors import InputError
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.media.image.pixels import MODES, Form, Pixels, by_strips
from shardmill.tasks.readers.settings import FREE_EXPANSION, Settings

with needs("Reading images", "image"):
    import imagecodecs
    from PIL import ExifTags, Image, ImageFile, ImageMode, UnidentifiedImageError

# Named, because Pillow opens some other formats by running a program on them.
_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "PPM", "WEBP", "AVIF", "JPEG2000", "QOI", "PCX", "ICO", "TGA")
_PNG_DEPTH = 24
_HEAD_BYTES = 1 << 16


class _Strictness:
    """Overrides Pillow's global settings while any thread decodes, and then gives the user's back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._limits: list[int] = []

    @contextlib.contextmanager
    def limited_to(self, pixels: int) -> Iterator[None]:
        with self._lock:
            if not self._limits:
                self._before = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
            self._limits.append(pixels)
            self._apply()
        try:
            yield
        finally:
            with self._lock:
                self._limits.remove(pixels)
                self._apply()

    def _apply(self) -> None:
        wanted = (max(self._limits), False) if self._limits else self._before
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = wanted


_STRICTNESS = _Strictness()


class CommonPicture:
    """An open file of one of the everyday formats. Its frames all have one form."""

    is_plain = False  # `plain_form` has found those that are, without Pillow.

    def __init__(self, stream: BinaryIO, stored: int, settings: Settings, raw: bool) -> None:
        self._stream, self._stored, self._settings, self._raw = stream, stored, settings, raw
        try:
            with self._strict():
                self._image: Any = Image.open(stream, formats=_FORMATS)
                self.count: int = getattr(self._image, "n_frames", 1)
        except UnidentifiedImageError:
            raise InputError("it is no image of a known format, or is cut short: copy it again") from None
        image = self._image
        self.notes: list[str] = []
        self.constants: dict[str, NDArray[Any] | str] = {}
        if image.format in ("MPO", "ICO"):
            self.count = 1
            self.notes.append(f"Only the main picture of an {image.format} file is read, not its previews.")
        is_animation = image.format == "GIF" and (self.count > 1 or image.info.get("duration"))
        if is_animation and not self._bytes(-64).rstrip(b"\0\r\n").endswith(b";"):
            raise InputError("its animation has no end mark: it was cut short, so copy it again")
        self._decode_deep = self._deep_decoder()
        self._mode = self._choose_mode()
        self._form = self._describe()
        if image.format == "PPM":
            self._refuse_series()

    def _refuse_series(self) -> None:
        """Refuse a Netpbm file that holds several pictures, since Pillow would read only the first."""
        image = self._image
        size = -(-image.width // 8) * image.height if image.mode == "1" else self._form.nbytes
        if re.match(rb"\s*P[1-7]\s", self._bytes(image.tile[0].offset + size, 8)):
            raise InputError("it holds several pictures end to end: part them with pamsplit")

    @contextlib.contextmanager
    def _strict(self) -> Iterator[None]:
        """Make Pillow refuse truncated and oversized files, whatever a training script has told it."""
        limit = max(FREE_EXPANSION, self._stored * self._settings.max_expansion)
        try:
            # A GIF's frames may outgrow its header. Pillow stops at twice so many pixels, of 4 bytes each.
            with _STRICTNESS.limited_to(limit // 8):
                yield
        except Image.DecompressionBombError:
            self._settings.check_expansion(limit + 1, self._stored, "its image")

    def form(self, page: int) -> Form:
        return self._form

    def pixels(self, page: int) -> Pixels:
        image = self._image
        if self._decode_deep:
            pixels = self._decode_deep(self._bytes(0))
            channels = self._form.shape[2:]
            # A PNG's transparent colour comes back as one more channel.
            return pixels[..., : channels[0]] if channels and pixels.ndim == 3 else pixels
        with self._strict():
            image.seek(page)
            self._settings.check_expansion(image.width * image.height * self.count, self._stored, "its image")
            image.load()
        self._form = self._form._replace(orientation=self._orientation())  # A PNG may tell it last.
        return by_strips(image.height, image.width, self._strip)

    def _strip(self, top: int, bottom: int) -> Pixels:
        image = self._image
        if bottom - top < image.height:
            with self._strict():
                image = image.crop((0, top, image.width, bottom))
        pixels = np.asarray(image if image.mode == self._mode or self._raw else image.convert(self._mode))
        return pixels.astype(self._form.dtype, copy=False)

    def _bytes(self, start: int, count: int = -1) -> bytes:
        place = self._stream.tell()
        self._stream.seek(start if start >= 0 else max(0, self._stream.seek(0, 2) + start))
        data = self._stream.read(count)
        self._stream.seek(place)
        return data

    def _deep_decoder(self) -> Callable[[bytes], Pixels] | None:
        image = self._image
        match image.format:
            case "PNG":
                is_deep = image.mode != "I;16" and self._bytes(_PNG_DEPTH, 1) == b"\x10"
                decoder = imagecodecs.png_decode if is_deep else None
            case "JPEG2000":
                size = re.search(rb"\xff\x4f\xff\x51.{38}(.)", self._bytes(0, _HEAD_BYTES), re.DOTALL)
                decoder = imagecodecs.jpeg2k_decode if size and size[1][0] & 0x7F > 7 else None
            case "AVIF":
                setup = re.search(rb"av1C..(.)", self._bytes(0, _HEAD_BYTES), re.DOTALL)
                decoder = imagecodecs.avif_decode if setup and setup[1][0] & 0x40 else None
            case "PPM":
                return self._netpbm_decoder()
            case _:
                return None
        if decoder and self.count > 1:
            raise InputError("it is animated and deeper than 8 bits: keep it encoded with decode=false")
        return decoder

    def _netpbm_decoder(self) -> Callable[[bytes], Pixels] | None:
        """Choose a decoder that keeps a Netpbm file's values, which Pillow would stretch to 8 or 16 bits."""
        image = self._image
        codec, _, start, arguments = image.tile[0]
        if image.mode not in ("L", "I", "RGB") or (codec == "raw" and image.mode != "I"):
            return None
        self._top = 65535 if codec == "raw" else arguments[-1]
        dtype = np.dtype("u2" if self._top > 255 else "u1")

        def decode(data: bytes) -> Pixels:
            count = self._form.nbytes // dtype.itemsize
            if codec == "ppm_plain":
                values = np.array(re.sub(rb"#.*", b"", data[start:]).split()[:count]).astype(dtype)
            else:
                values = np.frombuffer(data, dtype.newbyteorder(">"), count, start).astype(dtype)
            return values.reshape(self._form.shape)

        return decode

    def _choose_mode(self) -> str:
        image = self._image
        key = image.info.get("transparency")
        if image.mode in ("P", "PA") and not self._raw:
            self.notes.append("Palettes are applied; --raw keeps the indices, as label masks need.")
            return "RGBA" if image.has_transparency_data else "RGB"
        if image.mode in ("P", "PA") and image.palette:
            palette = Image.new("P", (1, 1))
            palette.putpalette(image.palette)
            self.constants["@palette"] = np.array(palette.getpalette(), np.uint8).reshape(-1, 3)
        if key is not None:
            self.constants["@transparency"] = np.array(list(key) if isinstance(key, bytes) else key)
            self.notes.append("A transparent colour is kept as the constant @transparency.")
        if image.format == "PNG" and image.tile[0].args in ("L;2", "L;4"):
            self.notes.append("Grey PNG pixels of 2 or 4 bits are stretched to 8.")
        if image.format == "PNG" and image.tile[0].args == "LA;16B":
            return "LA"
        # A GIF's later frames may add colours.
        return "RGB" if image.format == "GIF" and self.count > 1 and not self._raw else image.mode

    def _describe(self) -> Form:
        mode = ImageMode.getmode(self._mode)
        dtype = "u1" if mode.mode == "1" else mode.typestr[1:]
        if self._decode_deep:
            dtype = "u1" if self._image.format == "PPM" and self._top <= 255 else "u2"
        channels = len(mode.bands)
        width, height = self._image.size
        shape = (height, width) if channels == 1 else (height, width, channels)
        is_usual = mode.mode in MODES.values() or dtype != "u1" or mode.mode in ("P", "PA")
        return Form(shape, dtype, "" if is_usual else mode.mode, self._orientation())

    def _orientation(self) -> int:
        image = self._image
        if self._raw or image.info.keys().isdisjoint(("exif", "xmp", "Raw profile type exif")):
            return 1
        try:  # The PNG plug-in's own method would decode the pixels.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        except (SyntaxError, ValueError):
            self.notes.append("EXIF data that cannot be parsed is taken to say nothing of orientation.")
            return 1
        return orientation if isinstance(orientation, int) else 1
