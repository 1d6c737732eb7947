"""What trees that read through NumPy share."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.encode import element_type, from_numpy
from shardmill.storage.errors import InputError
from shardmill.storage.types import NULL
from shardmill.tasks.sources.tree import Array

SLAB_BYTES = 64 << 20  # The most to decode at once where rows cannot be read a few at a time.

_element_type = functools.lru_cache(maxsize=256)(element_type)


def describe(path: str, shape: tuple[int, ...], dtype: np.dtype[Any], chunk_rows: int = 1) -> Array:
    nbytes = dtype.itemsize * math.prod(shape)
    try:
        return Array(path, None, shape, _element_type(dtype), nbytes, chunk_rows)
    except InputError as error:
        return unreadable(path, str(error), shape)


def unreadable(path: str, problem: str, shape: tuple[int, ...] = ()) -> Array:
    return Array(path, None, shape, NULL, 0, problem=problem)


def in_steps(
    read: Callable[[int, int], NDArray[Any]], start: int, stop: int, step: int, slab: int
) -> Iterator[pa.Array]:
    """Rows `step` at a time, from reads that end at multiples of `slab` rows."""
    held: list[NDArray[Any]] = []
    while start < stop:
        end = min(stop, (start // slab + 1) * slab)
        rows, start = read(start, end), end
        if held:
            lacking = step - sum(map(len, held))
            held, rows = [*held, rows[:lacking]], rows[lacking:]
            if sum(map(len, held)) == step:
                yield from_numpy(np.concatenate(held))
                held = []
        whole = len(rows) - len(rows) % step
        yield from (from_numpy(rows[at : at + step]) for at in range(0, whole, step))
        if whole < len(rows):
            held.append(rows[whole:].copy())
    if held:
        yield from_numpy(np.concatenate(held))
