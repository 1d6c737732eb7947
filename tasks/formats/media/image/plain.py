"""Everyday PNG, JPEG and TIFF files. Pillow and tifffile take longer to open a small one than to decode it.

Whatever is unusual or doubtful is left to them, and `verify` checks these results against theirs.
"""

import io
import struct
from typing import BinaryIO

from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.media.image.pixels import Form, Pixels

with needs("Reading images", "image"):
    import imagecodecs
    from PIL import ExifTags, Image

TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_CHANNELS = {
    b"\x08\0\0\0": (),
    b"\x08\2\0\0": (3,),
    b"\x08\6\0\0": (4,),
}  # By depth, colours and methods.
_TELLING_CHUNKS = (b"acTL", b"tRNS", b"eXIf", b"CgBI")
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_JPEG_CHANNELS = {(8, 1): (), (8, 3): (3,)}  # By depth and number of components.
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_APP1, _APP2, _START_OF_SCAN = 0xE1, 0xE2, 0xDA


def plain_form(stream: BinaryIO, raw: bool) -> Form | None:
    """Describe a plain 8-bit grey, RGB or RGBA picture from its header. None for any other."""
    try:
        if (mark := stream.read(2)) == b"\xff\xd8":
            return _jpeg_form(stream, raw)
        return _png_form(stream) if mark + stream.read(6) == _PNG else None
    except (struct.error, SyntaxError, ValueError):
        return None
    finally:
        stream.seek(0)


def _png_form(stream: BinaryIO) -> Form | None:
    name, width, height, kind = struct.unpack(">4x4sII4s5x", stream.read(25))
    if name != b"IHDR" or kind not in _PNG_CHANNELS:
        return None
    while True:
        size, name = struct.unpack(">I4s", stream.read(8))
        if name == b"IDAT":
            return Form((height, width, *_PNG_CHANNELS[kind]), "u1")
        keyword = stream.read(min(size, 4))
        if name in _TELLING_CHUNKS or (name in _TEXT_CHUNKS and keyword in (b"XML:", b"Raw ", b"exif")):
            return None
        stream.seek(size + 4 - len(keyword), io.SEEK_CUR)


def _jpeg_form(stream: BinaryIO, raw: bool) -> Form | None:
    shape, orientation = None, None
    while True:
        lead, marker, size = struct.unpack(">BBH", stream.read(4))
        if lead != 0xFF or marker == 0xFF or size < 2:
            return None
        if marker == _START_OF_SCAN:
            turn = orientation if isinstance(orientation, int) and not raw else 1
            return Form(shape, "u1", "", turn) if shape else None
        segment = stream.read(size - 2)
        if marker in _HUFFMAN_FRAMES:
            depth, height, width, components = struct.unpack_from(">BHHB", segment)
            channels = _JPEG_CHANNELS.get((depth, components))
            shape = None if channels is None else (height, width, *channels)
        elif marker == _APP1 and segment.startswith(b"Exif\0\0") and orientation is None:
            (exif := Image.Exif()).load(segment)
            orientation = exif.get(ExifTags.Base.Orientation, 1)
        elif marker in (_APP1, _APP2) and (segment.startswith(b"MPF\0") or b"tiff:Orientation" in segment):
            return None


def looks_whole(data: bytes) -> bool:
    """Tell whether this is a PNG or JPEG file that ends as one should."""
    if data.startswith(_PNG):
        return data.endswith(b"IEND\xaeB`\x82")
    return data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9")


def decode_plain(data: bytes) -> Pixels | None:
    """Decode a file that has a plain form, or return None if only Pillow or tifffile can judge it."""
    is_png = data.startswith(_PNG)
    try:
        if data.startswith(TIFF_MARKS):
            return imagecodecs.tiff_decode(data)
        if looks_whole(data) and not (is_png and b"eXIf" in data):
            return imagecodecs.spng_decode(data) if is_png else imagecodecs.jpeg8_decode(data)
    except (RuntimeError, ValueError, IndexError):
        pass
    return None
