"""Gather the evidence by which a later run tells whether a file is still the one that was read."""

import os

import xxhash
from msgspec.structs import replace

from shardmill.storage.inputs import InputFile
from shardmill.storage.stores import is_url

_SAMPLES, _SAMPLE_BYTES = 4, 4 << 10
WHOLE_CHECKSUM_BYTES = 256 << 10  # A file up to this size is checksummed whole.


def inode_of(location: str) -> str:
    """Return a local file's inode number and ctime, which no program can set back as it can the mtime."""
    try:
        status = None if is_url(location) else os.stat(location)
    except OSError:
        return ""
    return f"{status.st_ino}:{status.st_ctime_ns}" if status else ""


def current_state(file: InputFile) -> InputFile:
    """Return a plain file with the size, stamp and inode that it has now. A missing one has no stamp."""
    entry = file.stat()
    size, stamp = (entry.size, entry.stamp) if entry else (0, "")
    return replace(file, size=size, stamp=stamp, inode=inode_of(file.location), checksum="")


def checksum_of(file: InputFile) -> str:
    """Checksum a small file, or evenly spaced samples of a large one, which spares a second pass."""
    with file.open() as blob:
        if blob.size <= WHOLE_CHECKSUM_BYTES:
            return xxhash.xxh3_64_hexdigest(blob.read(0, blob.size) if blob.size else b"")
        offsets = [(blob.size - _SAMPLE_BYTES) * number // (_SAMPLES - 1) for number in range(_SAMPLES)]
        return xxhash.xxh3_64_hexdigest(b"".join(blob.read_ranges(offsets, [_SAMPLE_BYTES] * _SAMPLES)))
