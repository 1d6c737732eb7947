"""Pack ranges of files into shards, around the work that is already done."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import msgspec

from shardmill.storage.files import InputFile
from shardmill.storage.manifest import Encoding, Span
from shardmill.storage.receipts import Receipt
from shardmill.storage.types import Record
from shardmill.tasks.options import ReadOptions
from shardmill.tasks.sources.base import Split
from shardmill.tasks.stored import StoredForm, StoredRange

LARGEST_SHARD = 256 << 20
SMALLEST_SHARD = 4 << 20  # Below this, another process saves less than another part costs.
_FILE_COST_BYTES = 32 << 10  # Opening a file takes about as long as converting this much.


class FileRange(msgspec.Struct, frozen=True, tag="file", array_like=True):
    file: InputFile
    split: Split

    @property
    def rows(self) -> int | None:
        return self.split.rows

    @property
    def nbytes(self) -> int:
        return self.split.nbytes


Piece: TypeAlias = FileRange | StoredRange


class Recipe(msgspec.Struct, frozen=True):
    """What all the shards of a plan share."""

    basis: str
    read: ReadOptions
    decision: bytes
    schema: Record
    encoding: Encoding
    forms: dict[str, StoredForm]  # Of each dataset that rows are carried from.

    def unchanged(self, pieces: Sequence[Piece]) -> StoredRange | None:
        """The shard's only piece, if that is a whole stored part that will do as it is."""
        stored = pieces[0]
        if len(pieces) > 1 or not isinstance(stored, StoredRange) or stored.renamed or not stored.is_whole:
            return None
        return stored if self.forms[stored.dataset] == StoredForm(self.schema, self.encoding) else None


def empty_spans(piece: Piece) -> list[Span]:
    if isinstance(piece, StoredRange):
        return [Span(span.file, span.source, 0) for span in piece.part.spans]
    return [Span(piece.file.name, source, 0) for source in piece.split.sources]


def files_of(pieces: Sequence[Piece]) -> list[str]:
    return list(dict.fromkeys(span.file for piece in pieces for span in empty_spans(piece)))


def weight(nbytes: int) -> int:
    return max(nbytes, _FILE_COST_BYTES)


def even_shard_size(total: int, workers: int) -> int:
    """A size that gives every worker the same number of shards, and at least two to even out the end."""
    count = max(2, math.ceil(total / LARGEST_SHARD / workers)) * workers
    return max(SMALLEST_SHARD, math.ceil(total / count * 1.01))


class ReceiptIndex:
    """Finds finished work by the ranges that it covers."""

    def __init__(self, receipts: Sequence[Receipt]) -> None:
        self._by_first: dict[str, list[Receipt]] = {}
        for receipt in sorted(receipts, key=lambda receipt: -len(receipt.pieces)):
            self._by_first.setdefault(receipt.pieces[0], []).append(receipt)

    def starting_at(self, ids: list[str], start: int) -> list[Receipt]:
        """The receipts for the longest run of these pieces from `start` that has any."""
        found = self._by_first.get(ids[start], [])
        found = [receipt for receipt in found if receipt.pieces == ids[start : start + len(receipt.pieces)]]
        return [receipt for receipt in found if receipt.pieces == found[0].pieces]


def pack(
    pieces: Sequence[Piece], ids: list[str], size: int, done: ReceiptIndex
) -> Iterator[tuple[slice, list[Receipt]]]:
    """Cut consecutive pieces into shards, each with any receipts that it has."""
    start = 0
    while start < len(pieces):
        if receipts := done.starting_at(ids, start):
            stop = start + len(receipts[0].pieces)
        else:
            stop, filled = start + 1, weight(pieces[start].nbytes)
            while stop < len(pieces) and not done.starting_at(ids, stop):
                filled += weight(pieces[stop].nbytes)
                if filled > size:
                    break
                stop += 1
        yield slice(start, stop), receipts
        start = stop
