"""Helpers for trees whose values come as NumPy arrays."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns.encode import element_type, from_numpy
from shardmill.storage.columns.types import NULL
from shardmill.storage.errors import InputError
from shardmill.tasks.layout.blocks import EMPTY_SLOT, decode_form
from shardmill.tasks.layout.questions import ask_about_rows
from shardmill.tasks.layout.reader import TreeReader
from shardmill.tasks.layout.survey import surveyed
from shardmill.tasks.readers.base import Layout, Probed
from shardmill.tasks.readers.tree import Array

SLAB_BYTES = 64 << 20  # The most to decode at once where rows cannot be read a few at a time.

_element_type = functools.lru_cache(maxsize=256)(element_type)


class ArrayReader(TreeReader):
    """Reads formats in which a file may be one nameless array, which becomes the column `data`."""

    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        if self.options.rows == "auto":
            _check_ranks(files)
        return super().arrange(files, earlier)


def _check_ranks(files: Sequence[Probed]) -> None:
    """Ask what to do with nameless arrays of different ranks, such as `X.npy` and `y.npy`."""
    ranks: dict[int, str] = {}
    for file in {file.probes[0].detail: file for file in files}.values():
        outside = surveyed(file).surveys[0].outside
        held = [each for each in decode_form(outside.forms[0]) if each.attribute is None]
        if [each.path for each in held] == ["data"] and (slots := held[0].slots) and slots[0] != EMPTY_SLOT:
            shape = tuple(outside.items[0].sizes[slot] for slot in slots)
            ranks.setdefault(len(shape), f"{file.file.name} has the shape {shape}")
    if len(ranks) > 1:
        raise ask_about_rows(
            f"the files hold different things: {' and '.join(ranks.values())}",
            ("convert each kind of file apart", "one dataset for each"),
            ("--rows slices", "stack their rows in one column"),
            ("--rows whole", "one row for each file"),
        )


def describe_array(path: str, shape: tuple[int, ...], dtype: np.dtype[Any], chunk_rows: int = 1) -> Array:
    nbytes = dtype.itemsize * math.prod(shape)
    try:
        return Array(path, None, shape, _element_type(dtype), nbytes, chunk_rows)
    except InputError as error:
        return unreadable(path, str(error), shape)


def describe_attribute(path: str, name: str, values: NDArray[Any]) -> Array:
    return Array(path, name, values.shape, _element_type(values.dtype), values.nbytes)


def unreadable(path: str, problem: str, shape: tuple[int, ...] = ()) -> Array:
    return Array(path, None, shape, NULL, 0, problem=problem)


def in_steps(
    read: Callable[[int, int], NDArray[Any]], start: int, stop: int, step: int, slab: int
) -> Iterator[pa.Array]:
    """Yield rows `step` at a time, from reads that end at multiples of `slab` rows."""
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
        ready = len(rows) - (len(rows) % step if start < stop else 0)
        yield from (from_numpy(rows[at : at + step]) for at in range(0, ready, step))
        if ready < len(rows):
            held.append(rows[ready:].copy())  # A view would keep all of the slab.
    if held:
        yield from_numpy(np.concatenate(held))
