"""The bytes of a file's metadata, and the checksum that guards them in the newer layouts."""

import functools
import struct

from shardmill.storage.stores import Blob
from shardmill.tasks.formats.hdf5.errors import Unexpected

UNDEFINED = 2**64 - 1
CHECKSUM_BYTES = 4

_WORDS = struct.Struct("<III")
_MASK = 0xFFFF_FFFF
_LONGEST_CHECKED = 32 << 10  # The library is quicker at more.


class Metadata:
    def __init__(self, blob: Blob, base: int) -> None:
        self._stream, self.base, self.end = blob.stream(), base, blob.size - base

    def read(self, address: int, size: int) -> bytes:
        if address + size > self.end:
            raise Unexpected
        self._stream.seek(self.base + address)
        return self._stream.read(size)

    def read_checked(self, address: int, size: int, signature: bytes) -> bytes:
        """Read a block, and check its signature and the checksum that follows it."""
        if not len(signature) <= size <= _LONGEST_CHECKED:
            raise Unexpected
        block = self.read(address, size + CHECKSUM_BYTES)
        if not block.startswith(signature) or not has_checksum(block):
            raise Unexpected
        return block[:size]

    def close(self) -> None:
        self._stream.close()


@functools.lru_cache(maxsize=256)  # Files that one program wrote have many blocks in common.
def has_checksum(block: bytes) -> bool:
    """Whether a block ends with the lookup3 hash (Bob Jenkins's) of the rest of it."""
    size = len(block) - CHECKSUM_BYTES
    *rounds, last = _WORDS.iter_unpack(block[:size] + bytes(-size % _WORDS.size))
    a = b = c = 0xDEADBEEF + size
    # A word is cut to 32 bits only before it is rotated.
    for x, y, z in rounds:
        a, b, c = a + x, b + y, c + z & _MASK
        a, c = (a - c ^ (c << 4 | c >> 28)) & _MASK, c + b
        b, a = (b - a ^ (a << 6 | a >> 26)) & _MASK, a + c
        c, b = (c - b ^ (b << 8 | b >> 24)) & _MASK, b + a
        a, c = (a - c ^ (c << 16 | c >> 16)) & _MASK, c + b
        b, a = (b - a ^ (a << 19 | a >> 13)) & _MASK, a + c
        c, b = (c - b ^ (b << 4 | b >> 28)) & _MASK, b + a
    older, newer, oldest = a + last[0], b + last[1] & _MASK, c + last[2]
    for turn in (14, 11, 25, 16, 4, 14, 24):
        mixed = (oldest ^ newer) - (newer << turn | newer >> 32 - turn) & _MASK
        oldest, older, newer = older, newer, mixed
    return newer == int.from_bytes(block[size:], "little")
