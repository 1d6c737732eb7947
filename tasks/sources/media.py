"""What the readers of images, sound, video and record files share."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage import arrays
from shardmill.storage.conform import type_of
from shardmill.storage.encode import from_numpy, from_rows
from shardmill.storage.errors import MissingExtraError
from shardmill.storage.types import List, Ragged, Schema, Type, arrow_type, scalar
from shardmill.storage.unify import unify
from shardmill.tasks.sources.base import BATCH_BYTES, Probed
from shardmill.tasks.sources.stream import Outline

T = TypeVar("T")
Positive: TypeAlias = Annotated[int, msgspec.Meta(gt=0)]
Size: TypeAlias = tuple[Positive, Positive]  # Width, then height.


class Block(NamedTuple):
    """A place in a file of records where reading can begin, and what lies between it and the next."""

    offset: int
    nbytes: int
    rows: int


@contextlib.contextmanager
def needs(purpose: str, extra: str) -> Iterator[None]:
    """Wrap the imports of an optional library."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(purpose, extra) from error


def in_batches(items: Iterable[T], nbytes: Callable[[T], int], limit: int = BATCH_BYTES) -> Iterator[list[T]]:
    held: list[T] = []
    total = 0
    for item in items:
        held.append(item)
        total += nbytes(item)
        if total >= limit:
            yield held
            held, total = [], 0
    if held:
        yield held


def numbered(name: str, seen: Counter[str]) -> str:
    """A constant's name, which gains `#2`, `#3` and so on when it is repeated."""
    seen[name] += 1
    return name if seen[name] == 1 else f"{name}#{seen[name]}"


def outlines_of(files: Sequence[Probed]) -> Iterator[Outline]:
    return map(msgspec.msgpack.Decoder(Outline).decode, {file.probes[0].detail for file in files})


def varies(schema: Schema, column: str) -> bool:
    """Whether the job already stores a column with a shape for each row."""
    return any(name == column and isinstance(kind, List | Ragged) for name, kind in schema.fields)


def array_column(rows: Sequence[NDArray[Any] | None], ragged: bool) -> pa.Array:
    """Arrays as a column, of one shape if they have one. Asking for `ragged` saves converting it later."""
    first = rows[0]
    if first is None or len({None if row is None else (row.shape, row.dtype) for row in rows}) > 1:
        return from_rows(rows)
    block = first[None] if len(rows) == 1 else np.array(rows)
    if not ragged or block.dtype.kind not in "iuf" or not block.dtype.isnative:
        return from_numpy(block)
    # With a small file for each row, making these few objects is much of the whole job.
    element, data_type, offsets, ragged_type, shapes = _ragged_parts(block.shape, block.dtype)
    values = pa.Array.from_buffers(element, block.size, [None, pa.py_buffer(np.ascontiguousarray(block))])
    data = pa.Array.from_buffers(data_type, len(rows), [None, offsets], children=[values])
    if first.ndim == 1:
        return data
    return pa.Array.from_buffers(ragged_type, len(rows), [None], children=[data, shapes])


@functools.lru_cache(maxsize=4096)
def _ragged_parts(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Any, ...]:
    """All of a ragged column but its values."""
    rows, *axes = shape
    element = pa.from_numpy_dtype(dtype)
    arrow = arrow_type(Ragged(scalar(element)))
    offsets = pa.py_buffer(np.arange(rows + 1) * math.prod(axes))
    edges = pa.py_buffer(np.arange(rows + 1, dtype=np.int32) * len(axes))
    shapes = pa.Array.from_buffers(arrow[1].type, rows, [None, edges], children=[numbers(axes * rows)])
    return element, arrow[0].type, offsets, arrow, shapes


def declared(column: pa.Array, known: Type, name: str) -> pa.Array:
    """Refuse to put values whose type the file states into a column that was settled as JSON's are."""
    unify([known, type_of(column)], column=name)
    return column


def numbers(values: Iterable[float], dtype: type = np.int64) -> pa.Array:
    return arrays.wrap(np.fromiter(values, dtype))


def batch_of(columns: dict[str, pa.Array]) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))


def group_blocks(blocks: Iterable[Block], end: int, size: int) -> Iterator[tuple[Block, int]]:
    """Join consecutive blocks up to about `size` decoded bytes, and give each group the offset of its end."""
    groups = list(in_batches(blocks, lambda block: block.nbytes, size * 4 // 5))
    stops = [*(group[0].offset for group in groups[1:]), end]
    for group, stop in zip(groups, stops, strict=False):
        yield Block(group[0].offset, sum(b.nbytes for b in group), sum(b.rows for b in group)), stop
