"""TIFF files of any depth and any number of pages, through tifffile."""

import math
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from shardmill.storage.errors import InputError
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.media.image.pixels import Form, Pixels

with needs("Reading TIFF files", "image"):
    import tifffile

_CUT_SHORT = "its pages lead past its end: it is cut short or damaged, so copy it again"
_MODES = {
    tifffile.PHOTOMETRIC.MINISWHITE: "white-is-zero",
    tifffile.PHOTOMETRIC.SEPARATED: "CMYK",
    tifffile.PHOTOMETRIC.CIELAB: "CIELAB",
    tifffile.PHOTOMETRIC.YCBCR: "YCbCr",
}
_JPEG_COMPRESSIONS = (6, 7, 33003, 33007, 34892)
# In Deflate and PackBits, libtiff overlooks damage that tifffile reports.
_PLAIN_COMPRESSIONS = (tifffile.COMPRESSION.NONE, tifffile.COMPRESSION.LZW)
_PLAIN_BYTES = 8 << 20
_PLAIN_DESCRIPTION = 256  # The plan holds it, for every file.
_ORIENTATION = 274


class TiffPicture:
    """An open TIFF file. With `shown`, pixels are the shades that a viewer shows, not the stored numbers."""

    def __init__(self, stream: BinaryIO, raw: bool, shown: bool) -> None:
        # Nameless, so that no other file is looked for; and no vendor's shortcut skips a page's header.
        handle = tifffile.FileHandle(stream, name="image.tif")
        self._file: Any = tifffile.TiffFile(handle, is_ome=False, is_scanimage=False)
        self._raw, self._shown = raw, shown
        self._pages = self._file.pages
        self.count = len(self._pages)
        self._check_last_link()
        self._current = 0, self._pages.first
        self._form: tuple[int, Form] | None = None
        first = self._pages.first
        self.notes = ["The SubIFDs of TIFF pages, such as pyramid levels, are left out."] * bool(
            first.subifds
        )
        self.constants: dict[str, NDArray[Any] | str] = {}
        if first.description:
            self.constants["@description"] = first.description
        if first.photometric == tifffile.PHOTOMETRIC.PALETTE and first.colormap is not None and not shown:
            self.constants["@palette"] = first.colormap.T
            self.notes.append("A TIFF's palette is kept as the constant @palette, and not applied.")
        # ImageJ past 4 GB and MetaMorph write one header, followed by the pixels of every page.
        self._is_stack = self.count == 1 and self._stacked_pages() > 1
        if self._is_stack:
            self.count = self._stacked_pages()
            if first.dataoffsets[0] + self.count * first.nbytes > handle.size:
                raise InputError(_CUT_SHORT)

    @property
    def is_plain(self) -> bool:
        """Whether this is one small, everyday page, which libtiff decodes sooner than tifffile opens it."""
        page: Any = self._pages.first
        return (
            self.count == 1
            and page.nbytes + self._file.filehandle.size < _PLAIN_BYTES
            and len(page.description) < _PLAIN_DESCRIPTION
            and page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
            and page.compression in _PLAIN_COMPRESSIONS
            and (page.planarconfig, page.fillorder) == (1, 1)
            and page.dtype.kind in "uif"
            and page.bitspersample == 8 * page.dtype.itemsize
            and all(page.databytecounts)
            and not (self._shown and page.samplesperpixel == 1)
        )

    def _check_last_link(self) -> None:
        """Refuse a file whose last page links to one that is not there, which tifffile only logs."""
        handle, size = self._file.filehandle, self._file.tiff.offsetsize
        if self.count:
            handle.seek(self._pages.next_page_offset)
        if not self.count or handle.read(size) != bytes(size):
            raise InputError(_CUT_SHORT)

    def _stacked_pages(self) -> int:
        file, first = self._file, self._pages.first
        if file.is_imagej:
            return int(file.imagej_metadata.get("images", 1))
        if file.is_stk or (file.is_shaped and "truncated" in first.description):
            return math.prod(file.series[0].shape) // first.size
        return 1

    def _page(self, page: int) -> Any:
        if self._current[0] != page and not self._is_stack:
            self._current = page, self._pages[page].aspage()
        return self._current[1]

    def form(self, page: int) -> Form:
        if self._form is None or self._form[0] != page:
            self._form = page, self._describe(self._page(page))
        return self._form[1]

    def _describe(self, found: Any) -> Form:
        if found.dtype is None or found.imagedepth > 1:
            raise InputError(
                "its pages are volumes, or of an unknown type: keep it encoded with decode=false"
            )
        if not self._is_stack and self.count > 1 and '"truncated": true' in found.description:
            raise InputError(
                "among its pages is a stack with one header for all its planes: "
                "write it again without truncate=True, or keep it encoded with decode=false"
            )
        if (
            max(map(sum, zip(found.dataoffsets, found.databytecounts, strict=True)))
            > self._file.filehandle.size
        ):
            raise InputError(_CUT_SHORT)
        channels = (found.samplesperpixel,) if found.samplesperpixel > 1 else ()
        dtype, mode = "u1" if found.dtype == bool else found.dtype.str[1:], _MODES.get(found.photometric, "")
        if (shades := self._shades(found)) is not None:
            channels, dtype, mode = shades.shape[1:], shades.dtype.str[1:], ""
        elif found.dtype == bool:
            mode = mode or "1"
        elif mode == "YCbCr" and found.compression in _JPEG_COMPRESSIONS:  # These are decoded to RGB.
            mode = ""
        orientation = 1 if self._raw else int(found.tags.valueof(_ORIENTATION, 1))
        return Form((found.imagelength, found.imagewidth, *channels), dtype, mode, orientation)

    def _shades(self, found: Any) -> Pixels | None:
        """Return the shade that each stored number shows as, if shades are asked for."""
        if (
            not self._shown
            or found.samplesperpixel > 1
            or found.dtype.kind not in "bu"
            or found.dtype.itemsize > 2
        ):
            return None
        if found.photometric == tifffile.PHOTOMETRIC.PALETTE:
            return (found.colormap.T >> 8).astype(np.uint8)
        shades = np.arange(1 << found.bitspersample, dtype=np.uint16)
        if found.bitspersample <= 8:
            shades = (shades * 255 // shades[-1]).astype(np.uint8)
        return shades[::-1] if found.photometric == tifffile.PHOTOMETRIC.MINISWHITE else shades

    def pixels(self, page: int) -> Pixels:
        found, form = self._page(page), self.form(page)
        if self._is_stack:
            start, dtype = found.dataoffsets[0] + page * found.nbytes, self._file.byteorder + found.dtype.char
            self._file.filehandle.seek(start)
            planes = self._file.filehandle.read_array(dtype, found.size).reshape(found.shaped)
        else:
            planes = found.asarray(squeeze=False, maxworkers=1)
        if (shades := self._shades(found)) is not None:
            return shades.take(planes.reshape(form.shape[:2]), axis=0)
        # Its axes are separate planes, depth, height, width and interleaved samples.
        return np.moveaxis(planes, 0, -1).reshape(form.shape).astype(form.dtype, copy=False)
