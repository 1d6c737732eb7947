"""The rows of `shardmill.range`, which need no file: `range://1000/2x2` is 1,000 rows of that shape."""

import math
import re
from collections.abc import Iterator

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.conform import schema_of
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import InputFile
from shardmill.tasks.readers.base import BATCH_BYTES, Reading, Split
from shardmill.tasks.readers.listing import ListedInput, ListingReader, ListingRequest
from shardmill.tasks.readers.stream import Outline

_ADDRESS = re.compile(r"range://([0-9]{1,20})(?:/([1-9][0-9]{0,19}(?:x[1-9][0-9]{0,19}){0,30}))?")
_LARGEST_ROW = 1 << 30
_LARGEST_RANGE = 1 << 44


class RangeReader(ListingReader):
    sentence = "A row is filled with its own number."

    def list_inputs(self, request: ListingRequest) -> list[ListedInput]:
        count, shape = _parse(request.address)
        return [ListedInput("range", f"{count} {shape}")]

    def outline(self, file: InputFile) -> Outline:
        count, shape = _parse(file.address)
        return Outline(schema_of(_rows(0, 0, shape)), count * _row_bytes(shape), count)

    def divide(self, file: InputFile, outline: Outline, size: int) -> list[Split]:
        count, shape = _parse(file.address)
        return [
            Split.of((stop - start) * _row_bytes(shape), stop - start, msgspec.msgpack.encode((start, stop)))
            for start, stop in _runs(0, count, shape, size) or [(0, 0)]
        ]

    def batches(self, file: InputFile, detail: bytes, reading: Reading) -> Iterator[pa.RecordBatch]:
        _, shape = _parse(file.address)
        first, end = msgspec.msgpack.decode(detail)
        return (_rows(start, stop, shape) for start, stop in _runs(first, end, shape, BATCH_BYTES))


def _parse(address: str) -> tuple[int, tuple[int, ...]]:
    if not (match := _ADDRESS.fullmatch(address)):
        raise UsageError(f"{address} is no range: give a count from 0, and a shape of whole numbers from 1")
    count, shape = int(match[1]), tuple(map(int, match[2].split("x"))) if match[2] else ()
    if _row_bytes(shape) > _LARGEST_ROW or count * _row_bytes(shape) > _LARGEST_RANGE:
        raise UsageError(f"{address} is past the limits of 1 GiB a row and 16 TiB in all: ask for less")
    return count, shape


def _row_bytes(shape: tuple[int, ...]) -> int:
    return 8 * math.prod(shape)


def _runs(first: int, end: int, shape: tuple[int, ...], nbytes: int) -> list[tuple[int, int]]:
    """Cut a range of rows into runs of about `nbytes`."""
    step = max(1, nbytes // _row_bytes(shape))
    return [(start, min(start + step, end)) for start in range(first, end, step)]


def _rows(start: int, stop: int, shape: tuple[int, ...]) -> pa.RecordBatch:
    values = np.arange(start, stop, dtype=np.int64).repeat(math.prod(shape))
    return batch_of({"data": arrays.fixed_rows(arrays.wrap(values), shape)})
