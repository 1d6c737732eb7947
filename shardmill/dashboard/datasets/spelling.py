"""Write any value out in full, as lines, of which only one page is ever made."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage.columns.decode import split_rows, to_numpy
from shardmill.storage.columns.types import Type

LINES_PER_PAGE = 100
_WIDEST_ROW = 16  # A longer row of numbers is broken into lines of `_NUMBERS_PER_LINE`.
_NUMBERS_PER_LINE = 10
_BYTES_PER_LINE = 16
_CHARACTERS_PER_LINE = 2000


class Line(msgspec.Struct, frozen=True):
    label: str  # Where in the value it starts, as in `.gain[2, 10]`.
    text: str = ""
    numbers: tuple[str, ...] = ()


class _Run(NamedTuple):
    """Consecutive lines, any of which can be made without the others."""

    length: int
    line_at: Callable[[int], Line]


def spell(cell: pa.Array, kind: Type, first: int) -> tuple[list[Line], int]:
    """Return a page of the lines of an array's only row, starting at `first`, and how many there are."""
    lines, total = list[Line](), 0
    for run in _runs("", split_rows(to_numpy(cell, kind), 1)[0]):
        lines += map(
            run.line_at, range(max(first - total, 0), min(first + LINES_PER_PAGE - total, run.length))
        )
        total += run.length
    return lines, total


def word_for(value: Any) -> str:
    """Write a scalar with every digit."""
    return "null" if value is None or value is np.ma.masked else str(value)


def _runs(label: str, value: Any) -> Iterator[_Run]:
    if isinstance(value, list | tuple):  # The entries of a map.
        value = np.fromiter(value, object)
    if isinstance(value, dict) and value:
        for name, field in value.items():
            yield from _runs(f"{label}.{name}", field)
    elif isinstance(value, np.ndarray) and value.size and value.dtype == object:
        for index in np.ndindex(value.shape):
            yield from _runs(f"{label}{list(index)}", value[index])
    elif isinstance(value, np.ndarray) and value.size and value.ndim:
        yield _of_numbers(label, value)
    elif isinstance(value, bytes) and value:
        yield _of_bytes(label, value)
    else:
        yield _of_text(label, word_for(value))


def _of_numbers(label: str, values: NDArray[Any]) -> _Run:
    *outer, length = values.shape
    width = length if length <= _WIDEST_ROW else _NUMBERS_PER_LINE
    grid = (*outer, math.ceil(length / width))

    def line_at(number: int) -> Line:
        *index, piece = map(int, np.unravel_index(number, grid))
        numbers = values[tuple(index)][piece * width :][:width]
        return Line(f"{label}{[*index, piece * width]}", numbers=tuple(map(word_for, numbers)))

    return _Run(math.prod(grid), line_at)


def _of_bytes(label: str, data: bytes) -> _Run:
    def line_at(number: int) -> Line:
        piece = data[(start := number * _BYTES_PER_LINE) : start + _BYTES_PER_LINE]
        letters = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in piece)
        return Line(f"{label}[{start}]", f"{piece.hex(' '):{3 * _BYTES_PER_LINE}} {letters}")

    return _Run(math.ceil(len(data) / _BYTES_PER_LINE), line_at)


def _of_text(label: str, text: str) -> _Run:
    pieces = [
        line[start : start + _CHARACTERS_PER_LINE]
        for line in text.split("\n")
        for start in range(0, len(line) or 1, _CHARACTERS_PER_LINE)
    ]
    return _Run(len(pieces), lambda number: Line("" if number else label, pieces[number]))
