"""Where the bytes of a part's blocks and rows lie, found without reading them."""

import struct
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.dataset.table import locate
from shardmill.storage.columns.arrays import Integers

TRAILER_BYTES = 10  # An Arrow file ends with its footer's length and "ARROW1".
_MESSAGE = np.dtype([("start", "<i8"), ("header", "<i4"), ("", "V4"), ("body", "<i8")])
_DICTIONARIES, _BATCHES = 2, 3  # Their places among the fields of `Footer`, in Arrow's File.fbs.


class Runs(NamedTuple):
    """Runs of consecutive rows, none of which leaves its block. They are in ascending order."""

    blocks: Integers
    starts: Integers  # Within the block.
    stops: Integers

    @classmethod
    def of(cls, rows: Integers, edges: Integers, bridges_gaps: bool = False) -> "Runs":
        """The runs that cover some rows. With `bridges_gaps`, there is one for each block."""
        ordered = np.sort(rows)
        blocks = locate(edges, ordered)
        breaks = np.flatnonzero((np.diff(blocks) > 0) | ((np.diff(ordered) > 1) & (not bridges_gaps)))
        firsts, lasts = np.append(0, breaks + 1), np.append(breaks, -1)
        blocks = blocks[firsts]
        return cls(blocks, ordered[firsts] - edges[blocks], ordered[lasts] + 1 - edges[blocks])


def footer_start(part: pa.Buffer) -> int:
    length = int.from_bytes(part[-TRAILER_BYTES:][:4], "little")
    return max(0, part.size - TRAILER_BYTES - length)


def messages(part: pa.Buffer) -> tuple[NDArray[Any], NDArray[Any]]:
    """The `start`, `header` length and `body` length of an Arrow file's dictionaries, and of its batches.

    pyarrow reads these from the footer too, but does not show them.
    """
    footer = memoryview(part)[footer_start(part) :]

    def number(code: str, at: int) -> int:
        return struct.unpack_from(f"<{code}", footer, at)[0]

    def vector(field: int) -> NDArray[Any]:
        table = number("I", 0)
        fields = table - number("i", table)
        if not (offset := number("H", fields + 4 + 2 * field)):
            return np.empty(0, _MESSAGE)
        start = table + offset + number("I", table + offset)
        return np.frombuffer(footer, _MESSAGE, number("I", start), start + 4)

    try:
        return vector(_DICTIONARIES), vector(_BATCHES)
    except struct.error:
        raise ValueError("its footer cannot be read") from None


class Extent(NamedTuple):
    """One buffer of a column in one block."""

    buffer: pa.Buffer
    bits: int  # Of each element.
    # How a row's number leads to its first element: at each level of nesting, a factor or the offsets.
    nesting: tuple[int | memoryview, ...]
    is_index: bool = False  # Offsets or a dictionary's indices, which are checked whole before any is used.

    def of_rows(self, start: int, stop: int) -> tuple[int, int]:
        """The addresses between which some rows have their bytes in this buffer."""
        for level in self.nesting:
            if start == stop:
                return 0, 0
            start, stop = (
                (start * level, stop * level) if isinstance(level, int) else (level[start], level[stop])
            )
        address, stop = self.buffer.address, stop + self.is_index
        return address + start * self.bits // 8, address - (-stop * self.bits // 8)


def extents(batch: pa.RecordBatch) -> list[Extent]:
    """The buffers of a batch as it lies in a file. No value is read."""
    return [found for column in batch.columns for found in _walk(column.type, iter(column.buffers()), ())]


def _walk(
    arrow: pa.DataType, buffers: Iterator[pa.Buffer | None], nesting: tuple[int | memoryview, ...]
) -> Iterator[Extent]:
    if isinstance(arrow, pa.BaseExtensionType):
        arrow = arrow.storage_type
    validity, values, data, *_ = *(next(buffers, None) for _ in range(arrow.num_buffers)), None, None
    if validity:
        yield Extent(validity, 1, nesting)
    if pa.types.is_fixed_size_list(arrow):
        nesting = (*nesting, arrow.list_size)
    elif values and (code := _offset_code(arrow)):
        width = struct.calcsize(code)
        yield Extent(values, 8 * width, nesting, is_index=True)
        nesting = (*nesting, memoryview(values)[: values.size // width * width].cast(code))
        if data:
            yield Extent(data, 8, nesting)
    elif values and arrow.num_buffers == 2 and not arrow.num_fields and not arrow.has_variadic_buffers:
        yield Extent(values, arrow.bit_width, nesting, is_index=pa.types.is_dictionary(arrow))
    for place in range(arrow.num_fields):
        yield from _walk(arrow.field(place).type, buffers, nesting)


def _offset_code(arrow: pa.DataType) -> Literal["q", "i"] | None:
    """The `struct` code of a type's offsets, or None if it has none."""
    if arrow in (pa.large_string(), pa.large_binary()) or pa.types.is_large_list(arrow):
        return "q"
    return "i" if arrow in (pa.string(), pa.binary()) or isinstance(arrow, pa.ListType | pa.MapType) else None
