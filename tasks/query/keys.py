"""Compare and hash columns by their exact values, whatever their types: int32 3 equals float64 3.0."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from shardmill.storage.columns.arrays import Mask, missing, unwrap, wrap
from shardmill.storage.columns.compare import first_difference
from shardmill.storage.columns.conform import conform, type_of
from shardmill.storage.columns.decode import to_numpy
from shardmill.storage.columns.types import NULL, Enum, Scalar, Type, is_number, is_text_or_bytes
from shardmill.storage.columns.unify import TypeConflict, unify
from shardmill.tasks.query.columns import distinct_values, is_text

_TICKS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_LARGE, _FRACTION = np.uint64(1), np.uint64(2)  # Kinds of number: a whole one past int64, and any other.


class Keys(NamedTuple):
    """Columns in a form in which equal values have equal words. A word is a uint64, or bytes for text."""

    words: list[NDArray[Any]]
    absent: Mask  # The rows that have a null.

    @classmethod
    def of(cls, columns: Sequence[pa.Array]) -> "Keys":
        absent = np.zeros(len(columns[0]), bool)
        for column in columns:
            if (nulls := missing(column)) is not None:
                absent |= nulls
        return cls([] if absent.all() else [word for column in columns for word in _words(column)], absent)

    def take(self, rows: NDArray[Any] | slice) -> "Keys":
        return Keys([word[rows] for word in self.words], self.absent[rows])

    def matches(self, other: "Keys") -> Mask:
        """Return which rows are equal on both sides. A null matches nothing."""
        same = ~(self.absent | other.absent)
        for ours, theirs in zip(self.words, other.words, strict=False):
            same &= ours == theirs
        return same

    def equals(self, other: "Keys") -> Mask:
        """Return which rows of one column are equal on both sides, where a null equals a null."""
        return self.matches(other) | (self.absent & other.absent)

    def hashes(self, seed: int) -> NDArray[np.uint64]:
        """Hash each row, so that equal keys get one hash whatever their types."""
        mixed = np.full(len(self.absent), seed, np.uint64)
        for word in self.words:
            if word.dtype == object:
                each = (xxhash.xxh3_64_intdigest(text or b"", seed) for text in word)
                word = np.fromiter(each, np.uint64, len(word))
            mixed ^= word
            for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
                mixed *= np.uint64(factor)
                mixed ^= mixed >> np.uint64(31)
        return mixed


def family(kind: Type) -> str | None:
    """Name the values that a type can equal, or return None for an array or a struct."""
    if not isinstance(kind, Scalar) or kind.arrow.num_fields:
        return "text" if isinstance(kind, Enum) else None
    arrow = kind.arrow
    if is_number(arrow) or pa.types.is_boolean(arrow):
        return "number"
    if pa.types.is_timestamp(arrow) or pa.types.is_date(arrow):
        return "time"
    return "text" if is_text_or_bytes(arrow) else "duration" if pa.types.is_duration(arrow) else str(kind)


def are_comparable(ours: Type, theirs: Type) -> bool:
    """Tell whether values of one type can equal those of the other."""
    families = {family(kind) for kind in (ours, theirs) if kind != NULL}
    return len(families) < 2 and None not in families


def _words(column: pa.Array) -> list[NDArray[Any]]:
    arrow = column.type
    if pa.types.is_dictionary(arrow):
        codes = unwrap(column.indices, arrow.index_type.to_pandas_dtype())  # Those of nulls hold anything.
        return [word.take(codes, mode="clip") for word in _words(column.dictionary)]
    match family(type_of(column)):
        case "number":
            return _number_words(unwrap(column, arrow.to_pandas_dtype()))
        case "time" | "duration":
            ticks = unwrap(column, f"i{arrow.byte_width}").astype(np.int64)
            if pa.types.is_date32(arrow):
                ticks, rate = ticks * 86_400, 1
            else:
                rate = _TICKS_A_SECOND[getattr(arrow, "unit", "ms")]
            return [(ticks // rate).view(np.uint64), (ticks % rate * (10**9 // rate)).view(np.uint64)]
        case "text":
            return [np.asarray(to_numpy(column.cast(pa.large_binary())))]
    return [np.array([str(value).encode() for value in column.to_pylist()], object)]


def _number_words(values: NDArray[Any]) -> list[NDArray[Any]]:
    """Return each number's 64 bits, and what they stand for: 0 for an int64, `_LARGE` or `_FRACTION`."""
    if values.dtype == np.uint64:
        return [values, (values >> np.uint64(63)) * _LARGE]
    if values.dtype.kind != "f":
        return [values.astype(np.int64, copy=False).view(np.uint64), np.zeros(len(values), np.uint64)]
    values = np.where(np.isnan(values), np.nan, values.astype(np.float64))  # NaN has many bit patterns.
    is_whole = (values == np.floor(values)) & (values >= -(2.0**63)) & (values < 2.0**64)
    sizes = np.where(is_whole, abs(values), 0).astype(np.uint64)
    return [
        np.where(is_whole, np.where(values < 0, -sizes, sizes), values.view(np.uint64)),
        np.where(is_whole, (values >= 2.0**63) * _LARGE, _FRACTION),
    ]


def repeats(columns: Sequence[pa.Array]) -> Mask:
    """Return whether each row after the first has the key of the row before it. A null equals a null."""
    same = np.ones(len(columns[0]) - 1, bool)
    for column in columns:
        keys = Keys.of([wrap(distinct_values(column)[1]) if is_text(column) else column])
        same &= keys.take(slice(-1)).equals(keys.take(slice(1, None)))
    return same


def first_mismatch(ours: pa.Array, theirs: pa.Array) -> int | None:
    """Return the first row in which two columns of one length differ. Here a null equals a null."""
    kinds = type_of(ours), type_of(theirs)
    if are_comparable(*kinds):
        differs = ~Keys.of([ours]).equals(Keys.of([theirs]))
        return int(differs.argmax()) if differs.any() else None
    try:
        common = unify(kinds)
    except TypeConflict:
        return 0 if len(ours) else None
    return first_difference(conform(ours, common), conform(theirs, common), common)


def shown(columns: Sequence[pa.Array], row: int) -> str:
    """Return one row of some columns as text for a message."""
    values = [column[row].as_py() for column in columns]
    texts = [f"{value!r:.80}" if isinstance(value, str) else f"{value!s:.80}" for value in values]
    return texts[0] if len(texts) == 1 else f"({', '.join(texts)})"
