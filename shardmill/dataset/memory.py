"""Copy from many places in memory at once, by their addresses.

A shuffled batch has rows in hundreds of blocks and many parts. Seen as places in one array that spans
the whole address space, they are all copied by a single call of NumPy or Arrow.

Nothing here checks an address. Callers pass only those of buffers that they have validated and keep alive.
"""

import functools
import itertools
import types
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns.arrays import Integers, allocate, offsets_of

CACHED_BYTES = 1 << 20  # A temporary copy of this size stays in the processor's cache.

_ADDRESS_SPACE = 1 << 48
_WIDEST_ITEM = (1 << 63) // _ADDRESS_SPACE  # NumPy refuses an array of 2**63 bytes.
_LONG_ITEM = 2048
_MOST_STRETCHES = 8  # Of equal sizes. Each costs a NumPy call, and with more, Arrow's one call is quicker.


@functools.lru_cache(maxsize=256)
def _items(width: int) -> NDArray[Any]:
    """Make an array whose item `i` is the `width` bytes at address `i + 1`."""
    layout = {"data": (1, True), "shape": (_ADDRESS_SPACE - 1,), "strides": (1,), "typestr": f"V{width}"}
    if width >= _LONG_ITEM:  # NumPy lets go of the GIL to copy rows, but not to copy a few long items.
        layout |= {"shape": (_ADDRESS_SPACE - 1, width), "strides": (1, 1), "typestr": "u1"}
    return np.asarray(types.SimpleNamespace(__array_interface__={"version": 3, **layout}))


@functools.cache
def _words(width: int) -> NDArray[Any]:
    """Make an array whose item `i` is the `width` bytes at address `(i + 1) * width`."""
    layout = {"data": (width, True), "shape": (_ADDRESS_SPACE // width - 1,), "typestr": f"u{width}"}
    return np.asarray(types.SimpleNamespace(__array_interface__={"version": 3, **layout}))


@functools.cache
def _elements(arrow: pa.DataType) -> pa.Array:
    """Make an Arrow array of all the bits or bytes from address 1 on."""
    memory = pa.foreign_buffer(1, _ADDRESS_SPACE)
    return pa.Array.from_buffers(arrow, _ADDRESS_SPACE * 8 // arrow.bit_width, [None, memory])


def copy_words(addresses: Integers, indices: Integers, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Copy one number, by its index, from each of some aligned arrays. This is the quickest way."""
    places = addresses >> (dtype.itemsize.bit_length() - 1)
    places += indices - 1
    return _words(dtype.itemsize)[places].view(dtype)


def copy_bytes(addresses: Integers, sizes: Integers | int) -> NDArray[np.uint8]:
    """Copy the bytes at each address, end to end. `sizes` is one number for all, or one for each."""
    if isinstance(sizes, int):
        if 0 < sizes <= _WIDEST_ITEM and len(addresses) * sizes <= CACHED_BYTES:
            return _items(sizes)[addresses - 1].view(np.uint8).ravel()
        sizes = np.full(len(addresses), sizes)
    stretches = np.flatnonzero(sizes[1:] != sizes[:-1]) + 1
    if len(stretches) > _MOST_STRETCHES or sizes.max(initial=0) > _WIDEST_ITEM:
        return np.frombuffer(_joined(pa.uint8(), addresses - 1, sizes), np.uint8, sizes.sum())
    offsets = offsets_of(sizes)
    copy = allocate((offsets.item(-1),), np.uint8)
    for start, stop in itertools.pairwise([0, *stretches.tolist(), len(sizes)]) if len(copy) else ():
        if size := sizes.item(start):
            # By pieces, as `malloc` would fault a large result in again for each batch.
            for first, last in itertools.pairwise([*range(start, stop, CACHED_BYTES // size), stop]):
                copy[offsets[first] : offsets[last]] = copy_bytes(addresses[first:last], size)
    return copy


def copy_bits(addresses: Integers, starts: Integers, counts: Integers | int) -> pa.Buffer:
    """Copy `counts` bits of each of some bitmaps, from bit `starts` on, into one bitmap."""
    if isinstance(counts, int) and counts <= 16:
        bits = starts[:, None] + np.arange(counts)
        octets = _words(1)[addresses[:, None] + (bits >> 3) - 1]
        return pa.py_buffer(np.packbits(octets >> (bits & 7).astype(np.uint8) & 1, bitorder="little"))
    return _joined(pa.bool_(), (addresses - 1) * 8 + starts, np.zeros_like(starts) + counts)


def _joined(arrow: pa.DataType, starts: Integers, counts: Integers) -> pa.Buffer:
    """Copy runs of bits or bytes of any lengths, by flattening a list view of them."""
    # A run of nothing may have no address.
    buffers = [None, pa.py_buffer(np.maximum(starts, 0)), pa.py_buffer(np.ascontiguousarray(counts))]
    view = pa.Array.from_buffers(pa.large_list_view(arrow), len(starts), buffers, children=[_elements(arrow)])
    flat = view.flatten()
    if not flat.buffers()[1].is_mutable:  # Arrow does not copy what lies in one piece.
        flat = pa.concat_arrays([flat])
    return flat.buffers()[1]
