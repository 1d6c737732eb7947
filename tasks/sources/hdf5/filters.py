"""Undo HDF5's built-in filters, for many chunks at a time."""

from collections.abc import Sequence
from typing import Any

import deflate
import numpy as np

from shardmill.tasks.sources.hdf5.buffers import Octets, allocate_octets
from shardmill.tasks.sources.hdf5.places import Unexpected

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3

_CHECKSUM_BYTES = 4
_MODULUS = 65535
_ROW_WORDS = 1024


def can_undo(filters: Sequence[int]) -> bool:
    """A file may leave its edge chunks unfiltered, and with shuffle alone nothing would show it."""
    return set(filters) <= {DEFLATE, SHUFFLE, FLETCHER32} and set(filters) != {SHUFFLE}


def undo(chunks: Any, filters: Sequence[tuple[int, int]], mask: int, size: int) -> Octets:
    """Decode chunks that skipped the same filters (`mask`) into one row of `size` bytes each."""
    applied = [each for place, each in enumerate(filters) if not mask >> place & 1]
    while applied:
        number, parameter = applied.pop()
        if number == DEFLATE:
            checksums = sum(earlier == FLETCHER32 for earlier, _ in applied)
            chunks = _inflate(chunks, size + checksums * _CHECKSUM_BYTES)
        elif number == SHUFFLE:
            chunks = _unshuffle(_matrix(chunks), parameter)
        else:
            chunks = [_verified(np.frombuffer(chunk, np.uint8)) for chunk in chunks]
    decoded = _matrix(chunks)
    if decoded.shape[1] != size:
        raise Unexpected
    return decoded


def _matrix(chunks: Any) -> Octets:
    if isinstance(chunks, np.ndarray):
        return chunks
    if len(set(map(len, chunks))) > 1:
        raise Unexpected
    joined = chunks[0] if len(chunks) == 1 else b"".join(chunks)
    return np.frombuffer(joined, np.uint8).reshape(len(chunks), -1)


def _inflate(chunks: Any, size: int) -> list[bytearray]:
    try:
        return [deflate.zlib_decompress(chunk, size) for chunk in chunks]
    except (deflate.DeflateError, OverflowError):
        raise Unexpected from None


def _unshuffle(chunks: Octets, width: int) -> Octets:
    count, size = chunks.shape
    if width < 2 or size < width:
        return chunks
    whole = size - size % width
    planes: Any = chunks[:, :whole].reshape(count, width, -1)
    if width in (2, 4, 8) and whole == size and size < 8 << 20:
        # Merging pairs of planes runs on vector instructions; writing every nth byte does not.
        while planes.shape[1] > 1:
            merged = planes[:, 1::2].astype(f"<u{2 * planes.itemsize}")
            merged <<= 8 * planes.itemsize
            merged |= planes[:, ::2]
            planes = merged
        return planes.reshape(count, -1).view(np.uint8)
    result = allocate_octets(count, size)
    result[:, whole:] = chunks[:, whole:]
    cells = result[:, :whole].reshape(count, -1, width)
    if width > planes.shape[2]:
        cells[...] = planes.transpose(0, 2, 1)
    else:
        for place in range(width):
            cells[:, :, place] = planes[:, place]
    return result


def _verified(chunk: Octets) -> Octets:
    data, checksum = chunk[:-_CHECKSUM_BYTES], chunk[-_CHECKSUM_BYTES:]
    if not len(data) or _fletcher32(data) != [half % _MODULUS for half in checksum.view("<u2").tolist()]:
        raise Unexpected
    return data


def _fletcher32(data: Octets) -> list[int]:
    """The sum of the big-endian words, and the sum of its running totals."""
    count = (len(data) + 1) // 2
    rows = -(-count // _ROW_WORDS)
    if len(data) != 2 * rows * _ROW_WORDS:
        data = np.concatenate([data, np.zeros(2 * rows * _ROW_WORDS - len(data), np.uint8)])
    words = data.view("<u2").reshape(rows, _ROW_WORDS)
    by_row = words.sum(axis=1, dtype=np.uint32) % _MODULUS
    by_column = words.sum(axis=0, dtype=np.uint32 if rows <= _MODULUS else np.uint64) % _MODULUS
    total = int(by_row.sum())
    weighted = _ROW_WORDS * int(by_row @ np.arange(rows)) + int(by_column @ np.arange(_ROW_WORDS))
    # Swapping a word's bytes multiplies it by 256 under this modulus.
    return [256 * total % _MODULUS, 256 * (count * total - weighted) % _MODULUS]
