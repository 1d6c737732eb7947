"""Recognise the files of the `hdf5` reader by their first bytes. Every job imports this, so it is light."""

import re

from shardmill.storage.errors import InputError
from shardmill.storage.stores import Blob
from shardmill.tasks.readers.format import CODECS
from shardmill.tasks.readers.lookalikes import HEAD_BYTES, lookalike

NETCDF_3 = re.compile(rb"CDF[\x01\x02\x05]")
MAT_5 = re.compile(rb"MATLAB.{118}(\0\x01IM|\x01\0MI)", re.DOTALL)

_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class NotHdf5(InputError):
    """A file has no HDF5 signature. The message says what it is instead, and `head` is its first bytes."""

    @property
    def head(self) -> bytes:
        return self.args[0]

    def __str__(self) -> str:
        if not self.head:
            return "the file is empty (0 bytes); copy it again or leave it out"
        if found := lookalike(self.head):
            return f"not an HDF5 file but {found}"
        return "not an HDF5 file (it has no HDF5 signature); leave it out or choose a --reader"


def find_superblock(blob: Blob) -> tuple[int, bytes]:
    """Return the size of the user block and the first bytes after it, or raise `NotHdf5`."""
    first = _head(blob, 0)
    if first.startswith(_SIGNATURE):
        return 0, first
    # Each further look may be a request to an object store.
    base = blob.size if NETCDF_3.match(first) or MAT_5.match(first) else 512
    while base + len(_SIGNATURE) <= blob.size:
        if (head := _head(blob, base)).startswith(_SIGNATURE):
            return base, head
        base *= 2
    raise NotHdf5(first)


def has_signature(blob: Blob) -> bool:
    """Whether the file is HDF5, netCDF-3 or a MAT-file, even if it is compressed as a whole."""
    try:
        find_superblock(blob)
    except NotHdf5 as other:
        head = other.head
        if CODECS.match(head):
            from shardmill.tasks.readers.compression import first_bytes

            head = first_bytes(blob, 2 * HEAD_BYTES)
        return _SIGNATURE in (head[:8], head[512:520]) or bool(NETCDF_3.match(head) or MAT_5.match(head))
    return True


def _head(blob: Blob, offset: int) -> bytes:
    return blob.read(offset, min(HEAD_BYTES, blob.size - offset)) if blob.size else b""
