"""Undo HDF5's built-in filters and h5py's LZF, for many chunks at a time."""

from collections.abc import Sequence
from typing import Any

import deflate
import numpy as np

from shardmill.tasks.formats.hdf5.direct import fletcher
from shardmill.tasks.formats.hdf5.direct.buffers import Octets, allocate_octets
from shardmill.tasks.formats.hdf5.errors import Corrupt, Unexpected

DEFLATE, SHUFFLE, FLETCHER32, LZF = 1, 2, 3, 32000

_MERGED_BYTES = 8 << 20  # Merging planes takes copies, which a larger chunk should be spared.
_WRONG_SIZE = "a chunk has the wrong size"


def can_undo(filters: Sequence[int]) -> bool:
    """Whether `undo` can decode chunks that have these filters.

    Shuffle alone is left to h5py, since nothing would then show that an edge chunk was stored unfiltered.
    """
    return set(filters) <= {DEFLATE, SHUFFLE, FLETCHER32, LZF} and set(filters) != {SHUFFLE}


def undo(chunks: Any, filters: Sequence[tuple[int, int]], mask: int, size: int) -> Octets:
    """Decode chunks that skipped the same filters (`mask`) into one row of `size` bytes each."""
    applied = [each for place, each in enumerate(filters) if not mask >> place & 1]
    while applied:
        number, parameter = applied.pop()
        if number in (DEFLATE, LZF):
            checksums = sum(earlier == FLETCHER32 for earlier, _ in applied)
            chunks = (_inflate if number == DEFLATE else _expand_lzf)(
                chunks, size + checksums * fletcher.CHECKSUM_BYTES
            )
        elif number == SHUFFLE:
            chunks = _unshuffle(_matrix(chunks), parameter)
        else:
            chunks = _verified(chunks)
    decoded = _matrix(chunks)
    if decoded.shape[1] != size:
        raise Corrupt(_WRONG_SIZE)
    return decoded


def _matrix(chunks: Any) -> Octets:
    if isinstance(chunks, np.ndarray):
        return chunks
    if len(set(map(len, chunks))) > 1:
        raise Corrupt(_WRONG_SIZE)
    joined = chunks[0] if len(chunks) == 1 else b"".join(chunks)
    return np.frombuffer(joined, np.uint8).reshape(len(chunks), -1)


def _inflate(chunks: Any, size: int) -> list[bytearray]:
    try:
        return [deflate.zlib_decompress(chunk, size) for chunk in chunks]
    except (deflate.DeflateError, OverflowError):
        raise Unexpected("a compressed chunk is corrupt") from None


def _expand_lzf(chunks: Any, size: int) -> list[Any]:
    """Decode with imagecodecs, which is several times as fast as h5py. Without it, h5py takes over."""
    # LZF has no checksum, so an edge chunk that was stored unfiltered could pass for a compressed one.
    if max(map(len, chunks)) >= size:
        raise Unexpected
    try:
        from imagecodecs import lzf_decode

        return [lzf_decode(chunk, out=size) for chunk in chunks]
    except (ImportError, RuntimeError):
        raise Unexpected from None


def _unshuffle(chunks: Octets, width: int) -> Octets:
    count, size = chunks.shape
    if width < 2 or size < width:
        return chunks
    whole = size - size % width
    planes: Any = chunks[:, :whole].reshape(count, width, -1)
    # Merging pairs of planes runs on vector instructions; writing every nth byte does not.
    while planes.shape[1] % 2 == 0 and planes.itemsize < 8 and whole == size < _MERGED_BYTES:
        wider = f"<u{2 * planes.itemsize}"
        merged = planes[:, 1::2].astype(wider)
        merged *= 1 << 8 * planes.itemsize
        merged += planes[:, ::2].astype(wider)
        planes = merged
    if planes.shape[1] == 1:
        return planes.reshape(count, -1).view(np.uint8)
    result = allocate_octets(count, size)
    result[:, whole:] = chunks[:, whole:]
    cells = result[:, :whole].view(planes.dtype).reshape(count, -1, planes.shape[1])
    if planes.shape[1] > planes.shape[2]:
        cells[...] = planes.transpose(0, 2, 1)
    else:
        for place in range(planes.shape[1]):
            cells[:, :, place] = planes[:, place]
    return result


def _verified(chunks: Any) -> list[memoryview]:
    """Check the Fletcher-32 checksum with which each chunk ends, and return the chunks without it."""
    views = [memoryview(chunk) for chunk in chunks]
    if min(map(len, views)) <= fletcher.CHECKSUM_BYTES:
        raise Corrupt(_WRONG_SIZE)
    if not fletcher.holds(views):
        raise Unexpected("a chunk fails its Fletcher-32 checksum")
    return [view[: -fletcher.CHECKSUM_BYTES] for view in views]
