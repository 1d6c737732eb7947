"""Read from an Arrow file's footer where its blocks lie."""

import struct
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

TRAILER_BYTES = 10  # An Arrow file ends with its footer's length and "ARROW1".
_MESSAGE = np.dtype([("start", "<i8"), ("header", "<i4"), ("", "V4"), ("body", "<i8")])
_DICTIONARIES, _BATCHES = 2, 3  # Their places among the fields of `Footer`, in Arrow's File.fbs.


def footer_start(part: pa.Buffer) -> int:
    length = int.from_bytes(part[-TRAILER_BYTES:][:4], "little")
    return max(0, part.size - TRAILER_BYTES - length)


def messages(part: pa.Buffer) -> tuple[NDArray[Any], NDArray[Any]]:
    """Find the `start`, `header` length and `body` length of a file's dictionaries, and of its batches.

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
