"""Where an array's bytes are and what they mean: all that reading it without h5py needs."""

from __future__ import annotations

import functools
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np

HEAP_ID = np.dtype([("length", "<u4"), ("collection", "<u8"), ("index", "<u4")])
INLINE_BYTES = 256


class StoredType(msgspec.Struct, frozen=True, omit_defaults=True):
    """The bytes of one cell as the file holds them: a NumPy dtype that can be serialised."""

    code: str
    fields: tuple[tuple[str, int, StoredType], ...] = ()  # Name, offset and type.
    base: StoredType | None = None  # The element of an array, or of a sequence in the heap.
    shape: tuple[int, ...] = ()
    enum: tuple[tuple[str, int], ...] = ()
    ending: Literal["", "nul", "spaces"] = ""  # How fixed text ends, if not as NumPy's does.
    in_heap: bool = False
    is_reference: bool = False  # The address of an object.

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.in_heap:
            return np.dtype(self.code, metadata={"heap": self.base.dtype if self.base else None})
        if self.is_reference:
            return np.dtype(self.code, metadata={"address": True})
        if self.base:
            return np.dtype((self.base.dtype, self.shape))
        if self.fields:
            names, offsets, members = zip(*self.fields, strict=True)
            formats, size = [member.dtype for member in members], np.dtype(self.code).itemsize
            return np.dtype({"names": names, "offsets": offsets, "formats": formats, "itemsize": size})
        if self.enum:
            return np.dtype(self.code, metadata={"enum": dict(self.enum)})
        return np.dtype(self.code, metadata={"ending": self.ending}) if self.ending else np.dtype(self.code)


@functools.lru_cache(maxsize=1024)
def stored_dtype(encoded: bytes) -> np.dtype[Any]:
    return msgspec.msgpack.decode(encoded, type=StoredType).dtype


class _Place(msgspec.Struct, frozen=True, array_like=True, gc=False):
    pass


class Contiguous(_Place, frozen=True, tag=0):
    stored: bytes  # An encoded `StoredType`.
    offset: int


class Inline(_Place, frozen=True, tag=1):
    """The place of a small value whose bytes the probe has kept."""

    stored: bytes
    data: bytes


class Chunked(_Place, frozen=True, tag=3):
    stored: bytes
    chunk: tuple[int, ...]
    filters: tuple[tuple[int, int], ...]  # Each one's id and first parameter, in the order of writing.
    fill: bytes  # One cell, or empty for zeros.
    keys: bytes  # The top node of the chunk index; see `index.py`.
    height: int | None  # Levels of the index below `keys`; None if they list every chunk.
    base: int = 0  # What the index's addresses count from.


class Indirect(_Place, frozen=True, tag=4):
    """The place of an array that only the format's own library can read."""

    chunk: tuple[int, ...] = ()  # What it must decode whole.
    is_transposed: bool = False


Direct: TypeAlias = Contiguous | Inline | Chunked
Place: TypeAlias = Direct | Indirect

encode_place = msgspec.msgpack.Encoder().encode
_decoder = msgspec.msgpack.Decoder(Place)


def decoded_whole(place: Place) -> tuple[int, ...]:
    """Return the shape of the chunks if each must be decoded whole, and an empty one otherwise."""
    if isinstance(place, Indirect) or (isinstance(place, Chunked) and place.filters):
        return place.chunk
    return ()


def decode_place(encoded: bytes) -> Place:
    return _decoder.decode(encoded) if encoded else Indirect()
