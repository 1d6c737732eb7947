"""Read the header of an HDF5 file, and refuse a file that is plainly not whole."""

import contextlib
import struct
from collections.abc import Sequence
from typing import NamedTuple

from shardmill.storage.errors import InputError
from shardmill.storage.stores import Blob
from shardmill.tasks.formats.hdf5.errors import Unexpected, truncated
from shardmill.tasks.formats.hdf5.parser.headers import parse_header
from shardmill.tasks.formats.hdf5.parser.metadata import UNDEFINED, Metadata, has_checksum
from shardmill.tasks.formats.hdf5.signature import find_superblock

_ADDRESSES = struct.Struct("<6Q")
_BEING_WRITTEN = 0b101  # In the plain way, or for SWMR, whose writer holds no lock.
_CACHE_IMAGE = 0x18  # The type of its message in the superblock's extension.


class Superblock(NamedTuple):
    base: int  # The size of the user block. Addresses in the file count from here.
    is_64_bit: bool  # Addresses and lengths take 8 bytes, as in nearly every file.
    root: int | None  # The root group's address, unless only the library should read the metadata.
    has_cache_image: bool  # Its newest metadata is in one block that only the library can read.


def read_superblock(blob: Blob) -> Superblock:
    """Parse the superblock. Refuse a file that is being written, whose missing values read as zeros."""
    if blob.is_locked():
        raise InputError("a program has the file open for writing; run again once it is closed")
    base, head = find_superblock(blob)
    if len(head) < 48:
        raise truncated("it ends inside its header")
    version = head[8]
    if version >= 3 and head[11] & _BEING_WRITTEN:  # Earlier versions may keep these flags when closed.
        raise InputError("a program has the file open for writing; if none has, run h5clear -s on it")
    width, lengths = head[13:15] if version < 2 else head[9:11]
    start = {0: 24, 1: 28}.get(version, 12)
    stated_base, extension, end, fourth, _, sixth = _addresses(head[start:], width)
    # A user block put in front of a finished file moves its end too.
    if end + base - stated_base > blob.size:
        if version < 2 and fourth < blob.size:
            raise InputError("the file is one of several that hold one HDF5 file; join them with h5repart")
        raise truncated("it is shorter than its header says")
    is_64_bit = width == lengths == 8
    if version < 2:  # The fourth address is that of a driver, which may spread the file over several.
        root, is_plain = sixth, fourth == UNDEFINED
    else:  # The flags say that a program is writing the file.
        root, is_plain = fourth, version <= 3 and not head[11] and has_checksum(head[:48])
    has_image = version >= 2 and extension != UNDEFINED and _may_have_cache_image(blob, base, extension)
    return Superblock(base, is_64_bit, root if is_plain and is_64_bit else None, has_image)


def _addresses(data: bytes, width: int) -> Sequence[int]:
    if width == 8 and len(data) >= _ADDRESSES.size:
        return _ADDRESSES.unpack_from(data)
    return [int.from_bytes(data[place * width : (place + 1) * width], "little") for place in range(6)]


def _may_have_cache_image(blob: Blob, base: int, extension: int) -> bool:
    with contextlib.closing(Metadata(blob, base)) as metadata:
        try:
            parse_header(metadata, (extension,), understood=range(_CACHE_IMAGE))
        except (Unexpected, struct.error):
            return True
    return False
