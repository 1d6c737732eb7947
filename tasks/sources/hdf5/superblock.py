"""Find the start of an HDF5 file, and refuse one that is plainly not whole."""

from typing import NamedTuple

from shardmill.storage.errors import InputError
from shardmill.storage.stores import Blob

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_LONGEST = 128


class Superblock(NamedTuple):
    base: int  # The size of the user block. Addresses in the file count from here.
    is_64_bit: bool  # Addresses and lengths take 8 bytes, as in nearly every file.
    root: int | None  # The root group's address, if the file has the classic layout.


def _find(blob: Blob) -> tuple[int, bytes] | None:
    base = 0
    while base + len(_SIGNATURE) <= blob.size:
        head = blob.read(base, min(_LONGEST, blob.size - base))
        if head.startswith(_SIGNATURE):
            return base, head
        base = base * 2 or 512
    return None


def has_signature(blob: Blob) -> bool:
    """Whether the file is HDF5, with or without a user block before the signature."""
    return _find(blob) is not None


def truncated(detail: str) -> InputError:
    return InputError(f"the file is truncated ({detail}); copy it again, or wait until it is fully written")


def damaged(detail: object) -> InputError:
    return InputError(f"the file is damaged ({detail}); restore it from a copy")


def read_superblock(blob: Blob) -> Superblock:
    if not blob.size:
        raise InputError("the file is empty (0 bytes); copy it again or leave it out")
    found = _find(blob)
    if found is None:
        raise InputError("not an HDF5 file (it has no HDF5 signature); leave it out or choose a --reader")
    base, head = found
    if len(head) < 48:
        raise truncated("it ends inside its header")
    version = head[8]
    width, lengths = head[13:15] if version < 2 else head[9:11]
    start = {0: 24, 1: 28}.get(version, 12)
    stated_base, _, end, _, _, root = (
        int.from_bytes(head[start + i * width : start + (i + 1) * width], "little") for i in range(6)
    )
    # A user block put in front of a finished file moves its end too.
    if end + base - stated_base > blob.size:
        raise truncated("it is shorter than its header says")
    is_64_bit = width == lengths == 8
    return Superblock(base, is_64_bit, root if version < 2 and is_64_bit else None)
