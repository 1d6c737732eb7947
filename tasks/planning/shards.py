"""Pack splits into shards, around the work that is already done."""

import math
from collections.abc import Iterator, Sequence
from typing import Generic, Protocol, TypeAlias, TypeVar

import msgspec

from shardmill.storage.columns.types import Record
from shardmill.storage.dataset.manifest import Encoding, Span
from shardmill.storage.inputs import InputFile
from shardmill.tasks.jobs.query import Query
from shardmill.tasks.readers.base import Split
from shardmill.tasks.readers.stored import StoredForm, StoredSplit

LARGEST_SHARD = 256 << 20
SMALLEST_SHARD = 4 << 20  # Below this, another process saves less than another part costs.
_FILE_COST_BYTES = 32 << 10  # Opening a file takes about as long as converting this much.


class InputSplit(msgspec.Struct, frozen=True, tag="file", array_like=True):
    file: InputFile
    split: Split

    @property
    def rows(self) -> int | None:
        return self.split.rows

    @property
    def nbytes(self) -> int:
        return self.split.nbytes


ShardSplit: TypeAlias = InputSplit | StoredSplit


class ShardPlan(msgspec.Struct, frozen=True):
    """What all the shards of a plan share."""

    basis: str
    query: Query
    decision: bytes
    schema: Record
    encoding: Encoding
    forms: dict[str, StoredForm]  # Of each dataset that rows are carried from.
    repacks: bool = False  # As in the listing.
    workspace: str | None = None  # The folder in which the planner left what all readers need.
    reference: bool = False  # Read through each format's own library alone.

    def unchanged(self, splits: Sequence[ShardSplit]) -> StoredSplit | None:
        """Return the shard's only split, if that is a whole stored part that will do as it is."""
        stored = splits[0]
        if len(splits) > 1 or not isinstance(stored, StoredSplit) or stored.renamed or not stored.is_whole:
            return None
        return stored if self.forms[stored.dataset] == StoredForm(self.schema, self.encoding) else None


def empty_spans(split: ShardSplit) -> list[Span]:
    """Return a span of no rows for each source that a split lists."""
    if isinstance(split, StoredSplit):
        return [Span(span.file, span.source, 0) for span in split.part.spans]
    return [Span(split.file.name, source, 0) for source in split.split.sources]


def is_reordered(split: ShardSplit) -> bool:
    """Whether a split has rows of sources that it does not list, as after a shuffle."""
    if isinstance(split, StoredSplit):
        return split.rows > 0 and split.part.is_reordered
    return split.split.is_reordered


def files_of(splits: Sequence[ShardSplit]) -> list[str]:
    return list(dict.fromkeys(span.file for split in splits for span in empty_spans(split)))


def weight(nbytes: int) -> int:
    """Return the work of converting a split of this size, in bytes."""
    return max(nbytes, _FILE_COST_BYTES)


def even_shard_size(total: int, workers: int) -> int:
    """Choose a size that gives every worker the same number of shards.

    Each gets at least four, since files seldom pack evenly and the others idle during the last one.
    """
    count = max(4, math.ceil(total / LARGEST_SHARD / workers)) * workers
    return max(SMALLEST_SHARD, math.ceil(total / count * 1.01))


class _Covering(Protocol):
    @property
    def splits(self) -> list[str]: ...


Done = TypeVar("Done", bound=_Covering)


class ReceiptIndex(Generic[Done]):
    """Finds finished work by the splits that it covers."""

    def __init__(self, receipts: Sequence[Done]) -> None:
        self._by_first: dict[str, list[Done]] = {}
        for receipt in sorted(receipts, key=lambda receipt: -len(receipt.splits)):
            self._by_first.setdefault(receipt.splits[0], []).append(receipt)

    def starting_at(self, ids: list[str], start: int) -> list[Done]:
        """Return the receipts for the longest run of these splits from `start` that has any."""
        found = self._by_first.get(ids[start], [])
        found = [receipt for receipt in found if receipt.splits == ids[start : start + len(receipt.splits)]]
        return [receipt for receipt in found if receipt.splits == found[0].splits]


def pack(
    splits: Sequence[ShardSplit], ids: list[str], size: int, done: ReceiptIndex[Done]
) -> Iterator[tuple[slice, list[Done]]]:
    """Cut consecutive splits into shards, each with any receipts that it has."""
    start = 0
    while start < len(splits):
        if receipts := done.starting_at(ids, start):
            stop = start + len(receipts[0].splits)
        else:
            stop, filled = start + 1, weight(splits[start].nbytes)
            while stop < len(splits) and not done.starting_at(ids, stop):
                filled += weight(splits[stop].nbytes)
                if filled > size:
                    break
                stop += 1
        yield slice(start, stop), receipts
        start = stop
