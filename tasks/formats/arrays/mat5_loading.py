"""Load the variables of a version 5 MAT-file with SciPy, exactly and within the limit on expansion."""

import io
import struct
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardmill.storage.stores import Blob
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.hdf5.errors import damaged, truncated
from shardmill.tasks.readers.settings import Settings

with needs("reading MAT-files older than version 7.3", "matlab"):
    from scipy.io import matlab

_HEADER_BYTES, _TAG_BYTES = 128, 8
_COMPRESSED = 15
_PEEK_BYTES = 1024  # Of a compressed variable: enough to inflate its first tag.


class Inexact:
    """Stands for a complex array that SciPy can only read in single precision, though it is wider."""


def load_variables(blob: Blob, settings: Settings) -> Iterator[tuple[str, Any]]:
    """Yield each variable's name and value, one at a time since SciPy gives all objects one name."""
    if blob.size < _HEADER_BYTES:
        raise truncated("it ends inside its header")
    header = blob.read(0, _HEADER_BYTES)
    order, codec = ("<", "utf-16-le") if header.endswith(b"IM") else (">", "utf-16-be")
    for offset, size in _extents(blob, order, settings):
        try:
            yield from _load(header + blob.read(offset, size), codec).items()
        except (ValueError, TypeError, zlib.error, matlab.MatReadError) as error:
            raise damaged(str(error)) from None


def _extents(blob: Blob, order: str, settings: Settings) -> list[tuple[int, int]]:
    """Find each variable's offset and stored size, and check what they expand to before any is loaded."""
    extents, offset, expanded = [], _HEADER_BYTES, 0
    while offset + _TAG_BYTES <= blob.size:
        kind, size = struct.unpack(f"{order}II", blob.read(offset, _TAG_BYTES))
        if not size:
            raise damaged("a variable has no length")
        if offset + _TAG_BYTES + size > blob.size:
            raise truncated("it ends inside a variable")
        if kind == _COMPRESSED:
            start = blob.read(offset + _TAG_BYTES, min(size, _PEEK_BYTES))
            expanded += struct.unpack(f"{order}II", zlib.decompressobj().decompress(start, _TAG_BYTES))[1]
        extents.append((offset, _TAG_BYTES + size))
        offset += _TAG_BYTES + size
    settings.check_expansion(expanded, blob.size)
    return extents


def _load(content: bytes, codec: str) -> dict[str, Any]:
    def load(*, in_own_class: bool) -> dict[str, Any]:
        found = matlab.loadmat(
            io.BytesIO(content), mat_dtype=in_own_class, chars_as_strings=False, uint16_codec=codec
        )
        return {name: value for name, value in found.items() if not name.startswith("__")}

    # MATLAB stores doubles as small integers where it can. SciPy restores their class only by a cast that
    # drops imaginary parts, so a variable that has any is loaded both ways.
    with warnings.catch_warnings(record=True, action="always") as caught:
        variables = load(in_own_class=True)
    if any(warning.category is np.exceptions.ComplexWarning for warning in caught or ()):
        stored = load(in_own_class=False)
        return {name: _with_imaginary_parts(value, stored[name]) for name, value in variables.items()}
    return variables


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
