"""Load the variables of a version 5 MAT-file with SciPy, one at a time and exactly."""

import io
import struct
import warnings
import zlib
from typing import Any

import numpy as np

from shardmill.storage.stores import Blob
from shardmill.storage.stores.derived import BlobRange
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.hdf5.errors import damaged, truncated
from shardmill.tasks.readers.settings import Settings

with needs("reading MAT-files older than version 7.3", "matlab"):
    from scipy.io import matlab

_HEADER_BYTES, _TAG_BYTES = 128, 8
_COMPRESSED = 15
_OPAQUE_CLASS = 17  # Of objects, which have no dimensions before their names.
_PEEK_BYTES = 4096  # Enough of a variable to find its name, whether or not it is compressed.


class Inexact:
    """Stands for a complex array that SciPy can only read in single precision, though it is wider."""


class Mat5File:
    """An open MAT-file. Opening it checks what its variables expand to, and loads none of them."""

    def __init__(self, blob: Blob, settings: Settings) -> None:
        if blob.size < _HEADER_BYTES:
            raise truncated("it ends inside its header")
        self._blob, self._header = blob, blob.read(0, _HEADER_BYTES)
        self._order = "<" if self._header.endswith(b"IM") else ">"
        self.variables: dict[str, BlobRange] = {}
        offset, expanded = _HEADER_BYTES, 0
        while offset + _TAG_BYTES <= blob.size:
            kind, size = struct.unpack(f"{self._order}II", blob.read(offset, _TAG_BYTES))
            if not size:
                raise damaged("a variable has no length")
            if offset + _TAG_BYTES + size > blob.size:
                raise truncated("it ends inside a variable")
            stored = BlobRange(blob, offset, _TAG_BYTES + size)
            name, nbytes = self._peek(stored, is_compressed=kind == _COMPRESSED)
            if name and not name.startswith("__"):  # The others hold MATLAB's own state.
                self.variables[name] = stored
            offset, expanded = offset + stored.size, expanded + nbytes
        settings.check_expansion(expanded, blob.size)

    def _peek(self, stored: Blob, *, is_compressed: bool) -> tuple[str, int]:
        """Read a variable's name, and its size once inflated."""
        head = stored.read(0, min(stored.size, _PEEK_BYTES))
        try:
            if is_compressed:
                head = zlib.decompressobj().decompress(head[_TAG_BYTES:], _PEEK_BYTES)
            nbytes, flags = struct.unpack_from(f"{self._order}4xI8xI", head)
            first, end = self._element(head, 3 * _TAG_BYTES)
            name = first if flags & 0xFF == _OPAQUE_CLASS else self._element(head, end)[0]
        except (zlib.error, struct.error) as error:
            raise damaged(str(error)) from None
        return name.decode("latin-1"), nbytes

    def _element(self, data: bytes, at: int) -> tuple[bytes, int]:
        """Return the bytes of the data element at a place, and where the next one begins."""
        kind, size = struct.unpack_from(f"{self._order}II", data, at)
        if short := kind >> 16:  # Up to four bytes are packed into the tag.
            return data[at + 4 : at + 4 + short], at + _TAG_BYTES
        return data[at + _TAG_BYTES : at + _TAG_BYTES + size], at + _TAG_BYTES + size + -size % _TAG_BYTES

    def load(self, name: str) -> Any:
        """Load one variable, as `scipy.io.loadmat` gives it."""
        content = io.BytesIO()
        content.write(self._header)
        content.writelines(self.variables[name].blocks())
        # MATLAB stores doubles as small integers where it can. SciPy restores their class only by a cast that
        # drops imaginary parts, so a variable that has any is loaded both ways.
        with warnings.catch_warnings(record=True, action="always") as caught:
            value = self._parse(content, in_own_class=True)
        if any(warning.category is np.exceptions.ComplexWarning for warning in caught or ()):
            return _with_imaginary_parts(value, self._parse(content, in_own_class=False))
        return value

    def _parse(self, content: io.BytesIO, *, in_own_class: bool) -> Any:
        codec = "utf-16-le" if self._order == "<" else "utf-16-be"
        try:
            found = matlab.loadmat(
                content, mat_dtype=in_own_class, chars_as_strings=False, uint16_codec=codec
            )
        except (ValueError, TypeError, zlib.error, matlab.MatReadError) as error:
            raise damaged(str(error)) from None
        return next(value for name, value in found.items() if not name.startswith("__"))

    def close(self) -> None:
        self._blob.close()


def _with_imaginary_parts(value: Any, stored: Any) -> Any:
    """Put back the complex arrays of `stored` in a value whose cast dropped their imaginary parts."""
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.names:
        for name in value.dtype.names:
            _with_imaginary_parts(np.asarray(value)[name], np.asarray(stored)[name])
    elif value.dtype == object:
        for place in np.ndindex(value.shape):
            value[place] = _with_imaginary_parts(value[place], stored[place])
    elif stored.dtype.kind == "c":
        if value.dtype.kind == "f" and value.itemsize == 4:
            return stored.astype(np.complex64)
        is_exact = stored.dtype == np.complex128 and (value.dtype.kind == "f" or value.itemsize < 8)
        return stored if is_exact else Inexact()
    return value
