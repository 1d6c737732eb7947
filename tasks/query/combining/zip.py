"""Pair the rows of two frames by position, wherever the files of either begin and end.

A row belongs to its file in the first frame. The files of the second add no rows of their own, only their
constants; the decision lists their splits, so that any split of the first can find its partners.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from shardmill.storage.columns.batches import batch_of, columns_of
from shardmill.storage.columns.types import Record, Schema
from shardmill.storage.columns.unify import TypeConflict, unify_schemas
from shardmill.storage.dataset.gaps import gaps_within
from shardmill.storage.errors import InputError, UsageError
from shardmill.storage.inputs import InputFile
from shardmill.tasks.jobs.query import Zip
from shardmill.tasks.query.columns import row_bytes, subset
from shardmill.tasks.query.combining.cursor import SideCursor, SideSplit
from shardmill.tasks.query.combining.overlap import Overlap
from shardmill.tasks.query.combining.sides import (
    CombinedReader,
    joined_layout,
    outer_name,
    via,
)
from shardmill.tasks.query.wrapping import InnerSplit, in_types_of, narrowed, raising_faults_of, read_rows
from shardmill.tasks.readers.base import Constant, Cut, Layout, Probed, Reader, Reading, Rows, Split
from shardmill.tasks.readers.batches import RunQueue

_SPLIT_BYTES = 4 << 20  # Finding a row means reading its split from the start.
_SENTENCE = "A row is a row of one frame beside the same row of another."


class _Pairs(msgspec.Struct, array_like=True):
    decisions: list[bytes]  # Of the two sides.
    schema: Record  # Of the second.
    own_edges: dict[str, list[int]]  # The rows at which the splits of each file of the first start and end.
    partners: list[SideSplit]
    partner_edges: list[int]
    is_declared: bool  # Metadata counted every row, and so has listed every column.
    overlap: Overlap = Overlap()


class _Detail(InnerSplit):
    start: int = 0
    stop: int = 0


class _Counted(NamedTuple):
    file: InputFile
    cut: Cut
    counts: list[int]  # The rows of each split.


@functools.lru_cache(maxsize=2)
def _decode(decision: bytes) -> _Pairs:
    return msgspec.msgpack.decode(decision, type=_Pairs)


def _edges(counts: Iterable[int], start: int = 0) -> list[int]:
    return list(itertools.accumulate(counts, initial=start))


class ZipReader(CombinedReader):
    def __init__(self, query: Zip, open_side: Callable[..., Reader], *, reference: bool) -> None:
        super().__init__(query.sides, open_side, reference=reference)
        self._suffix = query.suffix
        self._cursors: dict[bytes, SideCursor] = {}  # By decision. One may serve thousands of small files.

    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        if earlier:
            raise UsageError(
                "a zip pairs rows by position, so its files cannot change: "
                "use --mode overwrite to replace all rows"
            )
        sides = self.by_side(files)
        if any(not side or len(side) < via(side[0].file).peers for side in sides):
            return Layout(_SENTENCE)  # A file has failed. Without it, the rows after it would be mispaired.
        layouts = [self.arrange_side(side, None) for side in sides]
        decisions = [layout.decision for layout in layouts]
        ours, theirs = ([self._counted(probed, decisions) for probed in side] for side in sides)
        starts = _edges(sum(counted.counts) for counted in ours)
        schema, overlap = self._check(ours, theirs)
        pairs = _Pairs(
            decisions,
            schema,
            {
                file.name: _edges(counts, start)
                for (file, _, counts), start in zip(ours, starts, strict=False)
            },
            [SideSplit(file, split) for file, cut, _ in theirs for split in cut.splits],
            _edges(count for counted in theirs for count in counted.counts),
            all(split.rows is not None for counted in ours + theirs for split in counted.cut.splits),
            overlap,
        )
        decision = msgspec.msgpack.encode(pairs)
        if overlap.shared:
            self._try_first_rows(sides[0], decision)
        return joined_layout(_SENTENCE, decision, layouts)

    def _try_first_rows(self, files: Sequence[Probed], decision: bytes) -> None:
        """Compare the shared columns of the first batch, so that most wrong zips fail before any work."""
        for probed in files:
            with raising_faults_of(probed.file, named=True):
                schema, splits = self.cut(probed, decision, _SPLIT_BYTES)
                reading = Reading(decision, schema, frozenset())
                if any(read_rows(self, probed.file, splits, reading)):
                    return

    def _counted(self, probed: Probed, decisions: list[bytes]) -> _Counted:
        """Count the rows of each split, by reading them if the metadata does not tell."""
        reader, decision = self.reader_of(probed.file), decisions[via(probed.file).side]

        def count(split: Split) -> int:
            reading = narrowed(Reading(decision, cut.schema), ())
            return sum(len(rows.batch) for rows in read_rows(reader, via(probed.file).file, [split], reading))

        with raising_faults_of(probed.file, named=True):
            cut = self.cut_side(probed, decision, _SPLIT_BYTES)
            counts = [count(split) if split.rows is None else split.rows for split in cut.splits]
        return _Counted(probed.file, cut, counts)

    def _check(self, *sides: list[_Counted]) -> tuple[Schema, Overlap]:
        """Check the lengths, and return the second side's schema and the columns that both sides have."""
        ours, theirs = (sum(sum(counted.counts) for counted in side) for side in sides)
        if ours != theirs:
            raise UsageError(
                f"zip pairs frames of one length, but the first has {ours:,} rows and the second {theirs:,}"
            )
        schemas = [[cut.schema for _, cut, counts in side if any(counts) or not ours] for side in sides]
        try:
            schema = unify_schemas(schemas[1], self.reader_of(sides[1][0].file).settle)
        except TypeConflict as conflict:
            raise UsageError(f"in the second frame of the zip, {conflict}: convert it with astype") from None
        names = {name for own in set(schemas[0]) for name in own.names}
        return schema, Overlap.between(names, schema.names, self._suffix)

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        if not decision:
            raise InputError("its rows cannot be paired while another file of the zip fails")
        pairs, file = _decode(decision), probed.file
        cut_at = functools.partial(self.cut_side, probed, pairs.decisions[via(file).side])

        def outer(detail: _Detail, nbytes: float, rows: int | None) -> Split:
            sources = [outer_name(file, source) for source in detail.split.sources]
            return Split(sources, int(nbytes), rows, detail.split.start, msgspec.msgpack.encode(detail))

        schema, splits = cut_at(_SPLIT_BYTES)
        if via(file).side:
            smallest = subset(schema, ())  # Constants come with rows, so one column is read for them.
            share = row_bytes(smallest) / max(1, row_bytes(schema))
            return Cut(
                pairs.overlap.added(pairs.schema),
                [outer(_Detail(s, smallest), s.nbytes * share, 0) for s in splits],
            )
        edges, partner_bytes = pairs.own_edges[file.name], row_bytes(pairs.schema)
        if all(split.rows is not None for split in splits):  # Then it can be cut anywhere.
            splits = cut_at(max(1, size // (1 + partner_bytes // max(1, row_bytes(schema))))).splits
            edges = _edges((split.rows or 0 for split in splits), edges[0])
        paired = []
        for split, (start, stop) in zip(splits, itertools.pairwise(edges), strict=True):
            rows = stop - start
            known = rows if pairs.is_declared or not rows else None
            paired.append(
                outer(_Detail(split, schema, start, stop), split.nbytes + partner_bytes * rows, known)
            )
        return Cut(Record(schema.fields + pairs.overlap.added(pairs.schema).fields), paired)

    def read(self, file: InputFile, split: Split, reading: Reading) -> Iterator[Rows | Constant]:
        pairs, detail = _decode(reading.decision), msgspec.msgpack.decode(split.detail, type=_Detail)
        side, wanted = via(file).side, reading.columns
        names = None if wanted is None else wanted.union(pairs.overlap.shared)
        own = narrowed(
            Reading(pairs.decisions[side], in_types_of(reading, detail.schema)), () if side else names
        )
        items = self.read_side(file, detail.split, own)
        if side:
            return (item for item in items if isinstance(item, Constant))
        names = None if wanted is None else frozenset(pairs.overlap.needed(pairs.schema, wanted))
        if names == frozenset():
            return items
        kinds = dict(in_types_of(reading, pairs.overlap.added(pairs.schema)).fields)
        fields = (
            (old, kinds.get(pairs.overlap.renamed.get(old, old), kind)) for old, kind in pairs.schema.fields
        )
        theirs = narrowed(Reading(pairs.decisions[1], Record(tuple(fields))), names)
        if reading.decision not in self._cursors:
            reader = self.reader_of(pairs.partners[0].file)
            self._cursors[reading.decision] = SideCursor(reader, pairs.partners, pairs.partner_edges)
        return _beside(items, self._cursors[reading.decision], theirs, detail, pairs.overlap, file.name)


def _beside(
    items: Iterable[Rows | Constant],
    cursor: SideCursor,
    reading: Reading,
    own: _Detail,
    overlap: Overlap,
    file: str,
) -> Iterator[Rows | Constant]:
    """Give each row the columns of its partner. A batch ends wherever one of either side does."""
    row = own.start
    for item in items:
        if isinstance(item, Constant) or not len(item.batch):
            yield item
            continue
        first, stop, runs = row, row + len(item.batch), RunQueue(item.runs)
        if stop > own.stop:
            raise InputError("it has more rows than were counted: run again")
        while row < stop:
            theirs = cursor.rows_from(row, reading)[: stop - row]
            start, count, row = row - first, len(theirs), row + len(theirs)
            left, right = columns_of(item.batch.slice(start, count)), columns_of(theirs)
            overlap.check(left, right, file)
            batch = batch_of(overlap.combine(left, right), count)
            yield Rows(batch, runs.take(count), gaps_within(item.gaps, start, start + count))
    cursor.check_unchanged()
    if row < own.stop:
        raise InputError("it has fewer rows than were counted: run again")
