"""What the readers of images, sound, video and record files share."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, NamedTuple, TypeAlias, TypeVar

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.storage.columns import arrays
from shardmill.storage.columns.conform import type_of
from shardmill.storage.columns.types import Type
from shardmill.storage.columns.unify import unify
from shardmill.storage.errors import MissingExtraError
from shardmill.tasks.readers.base import BATCH_BYTES, Probed
from shardmill.tasks.readers.stream import Outline

T = TypeVar("T")
Positive: TypeAlias = Annotated[int, msgspec.Meta(gt=0)]
Size: TypeAlias = tuple[Positive, Positive]  # Width, then height.


class RecordBlock(NamedTuple):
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
    """Group items into lists, each of which ends once it holds `limit` bytes."""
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
    """Return a constant's name, which gains `#2`, `#3` and so on when it is repeated."""
    seen[name] += 1
    return name if seen[name] == 1 else f"{name}#{seen[name]}"


def outlines_of(files: Sequence[Probed]) -> Iterator[Outline]:
    """Decode each distinct outline that the files have."""
    return map(msgspec.msgpack.Decoder(Outline).decode, {file.probes[0].detail for file in files})


def declared(column: pa.Array, known: Type, name: str) -> pa.Array:
    """Return a column whose type the file states. Raises if `known`, which may be inferred, conflicts."""
    unify([known, type_of(column)], column=name)
    return column


def numbers(values: Iterable[float], dtype: type = np.int64) -> pa.Array:
    """Make an Arrow array of numbers, without the import of pandas that `pa.array` causes."""
    return arrays.wrap(np.fromiter(values, dtype))


def group_blocks(blocks: Iterable[RecordBlock], end: int, size: int) -> Iterator[tuple[RecordBlock, int]]:
    """Join consecutive blocks up to about `size` decoded bytes, and give each group the offset of its end."""
    groups = list(in_batches(blocks, lambda block: block.nbytes, size * 4 // 5))
    stops = [*(group[0].offset for group in groups[1:]), end]
    for group, stop in zip(groups, stops, strict=False):
        yield RecordBlock(group[0].offset, sum(b.nbytes for b in group), sum(b.rows for b in group)), stop
