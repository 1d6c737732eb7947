"""Choose a Parquet encoding for a column from a sample of its values.

Integers are never split into byte streams, though that is the quickest: many readers cannot decode it.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns.arrays import unwrap
from shardmill.storage.dataset.bounds import bounds_dtype

_SAMPLE = 4096
_LARGEST_DICTIONARY = 100_000  # Values. Filling one that then overflows takes as long as all the rest.
_MOST_REPEATS = 0.4  # The share of values that equal the one before, past which run lengths are smaller.


def choose_encoding(cells: pa.Array, compression: str, *, is_element: bool) -> str | None:
    """Name the encoding for a flat column, or for the elements of arrays. None stands for a dictionary."""
    arrow, dtype = cells.type, bounds_dtype(cells.type)
    if dtype == "bool":
        return "PLAIN"
    # Parquet stores a small integer in four bytes, and an enum without a dictionary loses its order.
    if dtype in ("int8", "uint8") or pa.types.is_dictionary(arrow):
        return None
    repeats = not is_element  # What is usual, where there is no sample.
    if dtype and len(cells) >= _SAMPLE:
        values = unwrap(cells, dtype)
        step = len(values) // _SAMPLE | 1  # An even step might always meet the same place in a row.
        sample, following = values[:-1:step], values[1::step]
        if values.dtype.kind != "f" and _changes_slowly(sample, following):
            return "DELTA_BINARY_PACKED"
        repeats = _estimate_distinct(sample) <= min(_LARGEST_DICTIONARY, len(values) // 4)
    if repeats:
        return None
    if dtype in ("int16", "uint16"):
        return "DELTA_BINARY_PACKED"
    # Floats compress better byte by byte. DuckDB cannot read that for float16.
    is_split = is_element and dtype in ("float32", "float64") and compression != "none"
    return "BYTE_STREAM_SPLIT" if is_split else "PLAIN"


def least_of_narrow_range(cells: pa.ChunkedArray) -> int | None:
    """Return the least of integers that span at most 256 values, unless they come in runs. Otherwise None."""
    if not pa.types.is_integer(cells.type):
        return None
    chunks = [unwrap(chunk, str(cells.type)) for chunk in cells.chunks if len(chunk)]
    sample = chunks[len(chunks) // 2][: 16 * _SAMPLE]
    if np.mean(sample[1:] == sample[:-1]) > _MOST_REPEATS or int(sample.max()) - int(sample.min()) > 255:
        return None
    least, greatest = min(int(chunk.min()) for chunk in chunks), max(int(chunk.max()) for chunk in chunks)
    return least if greatest - least <= 255 else None


def _changes_slowly(sample: NDArray[Any], following: NDArray[Any]) -> bool:
    """Whether the step from one integer to the next takes fewer bits than the integer."""
    values = sample.astype(float)
    return bool(2 * np.ptp(following - values) < np.ptp(values))


def _estimate_distinct(sample: NDArray[Any]) -> float:
    """Estimate how many values a column holds, from those that a sample met once and twice (Chao1)."""
    ordered = np.sort(sample.view(f"u{sample.itemsize}"))
    counts = np.diff(np.flatnonzero(ordered[1:] != ordered[:-1]), prepend=-1, append=len(ordered) - 1)
    once, twice = np.count_nonzero(counts == 1), np.count_nonzero(counts == 2)
    return float(len(counts) + once * (once - 1) / (2 * (twice + 1)))
