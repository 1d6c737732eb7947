"""Put rows in order by their keys, and give each row a random key."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from shardmill.storage.columns.arrays import Integers, unwrap
from shardmill.storage.columns.batches import batch_of
from shardmill.tasks.query.columns import distinct_values, is_text

_KEYS_AT_ONCE = 1 << 16


def random_keys(seed: int, start: int, stop: int) -> NDArray[np.uint64]:
    """Return the keys of the rows with these numbers. No two rows of a frame get the same one."""
    keys = np.arange(start, stop, dtype=np.uint64)
    for turn, factor in enumerate((0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xD6E8FEB86659FD93)):
        keys += np.uint64(xxhash.xxh3_64_intdigest(str(seed).encode(), turn))
        keys *= np.uint64(factor)
        keys ^= keys >> np.uint64(29)
    return keys


def sample_limit(seed: int, rows: int, count: int) -> int:
    """Return the greatest of the `count` least random keys of so many rows, holding few of them at once."""

    def every_key() -> Iterator[NDArray[np.uint64]]:
        for start in range(0, rows, _KEYS_AT_ONCE):
            yield random_keys(seed, start, min(start + _KEYS_AT_ONCE, rows))

    margin = 4 * math.isqrt(count) + 4
    while True:
        low, high = (
            min(max(0, (edge << 64) // rows), 2**64 - 1) for edge in (count - margin, count + margin)
        )
        below, near = 0, []
        for keys in every_key():
            below += int(np.count_nonzero(keys < low))
            near.append(keys[(keys >= low) & (keys <= high)])
        if 0 < count - below <= sum(map(len, near)):
            return int(np.sort(np.concatenate(near))[count - below - 1])
        margin *= 4


def stable_order(keys: Sequence[pa.Array], descending: Sequence[bool]) -> Integers:
    """Return the rows in the order of their keys. In either direction, NaN and then null come last."""
    keys = list(map(_comparable, keys))
    words = [each for each in map(_as_words, keys) if each is not None]
    if len(words) < len(keys):
        return _arrow_order(keys, descending)
    *earlier, last = (~each if way else each for each, way in zip(words, descending, strict=True))
    order = order_of_words(last)
    for each in reversed(earlier):
        order = order[order_of_words(each[order])]
    return order


def _arrow_order(keys: Sequence[pa.Array], descending: Sequence[bool]) -> Integers:
    import pyarrow.compute as pc

    columns = {str(number): column for number, column in enumerate(keys)}
    ways = ["descending" if is_descending else "ascending" for is_descending in descending]
    order = pc.sort_indices(batch_of(columns), sort_keys=list(zip(columns, ways, strict=True)))
    return unwrap(order, np.int64)


def _comparable(column: pa.Array) -> pa.Array:
    """Convert the types that Arrow does not sort."""
    if pa.types.is_dictionary(column.type):
        return column.dictionary_decode()
    if isinstance(column, pa.ExtensionArray):
        return column.storage
    return column.cast(pa.float32()) if pa.types.is_float16(column.type) else column


def _as_words(column: pa.Array) -> NDArray[np.uint64] | None:
    """Return unsigned integers that sort as the column does, if it has only numbers, times or text."""
    arrow = column.type
    if column.null_count:
        return None
    values: NDArray[Any]
    if is_text(column):
        texts, places = distinct_values(column)
        ranks = np.empty(len(texts), np.uint64)
        ranks[_arrow_order([texts], [False])] = np.arange(len(texts))
        return ranks[places]
    if pa.types.is_boolean(arrow):
        return unwrap(column, bool).astype(np.uint64)
    if pa.types.is_unsigned_integer(arrow):
        return unwrap(column, f"u{arrow.byte_width}").astype(np.uint64, copy=False)
    if pa.types.is_floating(arrow):
        if np.isnan(values := unwrap(column, f"f{arrow.byte_width}")).any():
            return None
        values = (values.astype(np.float64) + 0.0).view(np.int64)  # The sum makes 0.0 of -0.0.
        values ^= (values >> 63) & (2**63 - 1)
    elif pa.types.is_integer(arrow) or (pa.types.is_temporal(arrow) and not pa.types.is_interval(arrow)):
        values = unwrap(column, f"i{arrow.byte_width}").astype(np.int64, copy=False)
    else:
        return None
    return values.view(np.uint64) ^ np.uint64(1 << 63)


def order_of_words(words: NDArray[np.uint64]) -> Integers:
    """Do a stable `argsort` several times faster, by sorting each word together with its row's number."""
    if not len(words):
        return np.empty(0, np.int64)
    row_bits, packed = len(words).bit_length(), words - words.min()
    lost_bits = max(0, int(packed.max()).bit_length() + row_bits - 64)
    packed >>= np.uint64(lost_bits)
    packed <<= np.uint64(row_bits)
    packed |= np.arange(len(words), dtype=np.uint64)
    packed.sort()
    order = (packed & np.uint64((1 << row_bits) - 1)).view(np.int64)
    if lost_bits:  # Rows that tie in the bits that were kept are put right by all of theirs.
        packed >>= np.uint64(row_bits)
        ties = packed[1:] == packed[:-1]
        places = np.flatnonzero(np.append(ties, False) | np.append(False, ties))
        order[places] = order[places][words[order[places]].argsort(kind="stable")]
    return order
