"""Pair the rows of two frames by position, wherever the files of either begin and end.

A row belongs to its file in the first frame. The files of the second add no rows of their own, only their
constants; the decision lists their splits, so that any split of the first can find its partners.
"""

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import msgspec
import pyarrow as pa

from shardmill.storage.errors import InputError, UsageError
from shardmill.storage.files import InputFile, some_of
from shardmill.storage.types import Record, Schema
from shardmill.storage.unify import TypeConflict, unify_schemas
from shardmill.tasks.batches import RunQueue
from shardmill.tasks.frames.analysis import row_bytes
from shardmill.tasks.frames.replay import batch_of
from shardmill.tasks.frames.sides import Combination, inner, joined_layout, outer_name, renamed, via
from shardmill.tasks.frames.source import raising_faults_of, subset
from shardmill.tasks.options import ReadOptions
from shardmill.tasks.sources.base import Constant, Cut, Layout, Probed, Reading, Rows, Split

_SPLIT_BYTES = 4 << 20  # Finding a row means reading its split from the start.
_KEPT_BYTES = 32 << 20
_UNPAIRED = "its rows cannot be paired while another file of the zip fails"


class _Partner(msgspec.Struct, array_like=True):
    file: InputFile
    split: Split


class _Pairs(msgspec.Struct, array_like=True):
    decisions: list[bytes]  # Of the two sides.
    schema: Record  # Of the second.
    firsts: dict[
        str, list[int]
    ]  # For each file of the first: the row at which each split starts, and its end.
    partners: list[_Partner]
    edges: list[int]  # The row at which each partner starts, and the end of the last.


class _Detail(msgspec.Struct, array_like=True):
    inner: Split
    schema: Record
    first: int = 0


@functools.lru_cache(maxsize=2)
def _decode(decision: bytes) -> _Pairs:
    return msgspec.msgpack.decode(decision, type=_Pairs)


class ZipSource(Combination):
    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        if earlier:
            raise UsageError(
                "the rows of a zip are paired by position, so its files cannot change: use --mode overwrite"
            )
        sides = self.by_side(files)
        sentence = "A row is a row of one frame beside the same row of another."
        if any(not side or len(side) < via(side[0].file).peers for side in sides):
            return Layout(sentence)  # A file has failed. Without it, the rows after it would be mispaired.
        layouts = [self.arrange_side(side, None) for side in sides]
        decisions = [layout.decision for layout in layouts]
        cuts = [
            [self._counted(probed, decision) for probed in side]
            for side, decision in zip(sides, decisions, strict=True)
        ]
        schema = self._check(*cuts)
        firsts, row = {}, 0
        for probed, (_, counts) in zip(sides[0], cuts[0], strict=True):
            firsts[probed.file.name] = list(itertools.accumulate(counts, initial=row))
            row += sum(counts)
        partners = [
            _Partner(probed.file, split)
            for probed, (cut, _) in zip(sides[1], cuts[1], strict=True)
            for split in cut.splits
        ]
        edges = list(itertools.accumulate((count for _, counts in cuts[1] for count in counts), initial=0))
        decision = msgspec.msgpack.encode(_Pairs(decisions, schema, firsts, partners, edges))
        return joined_layout(sentence, decision, layouts)

    def _counted(self, probed: Probed, decision: bytes) -> tuple[Cut, list[int]]:
        """A file's splits and their rows, which are read if its metadata does not count them."""
        source, file = self.source_of(probed.file), via(probed.file).file
        with raising_faults_of(probed.file, named=True):
            cut = source.cut(inner(probed), decision, _SPLIT_BYTES)
            schema = subset(cut.schema, ())
            reading = Reading(decision, schema, frozenset(schema.names))
            return cut, [
                sum(map(len, _batches(source.read(file, split, reading))))
                if split.rows is None
                else split.rows
                for split in cut.splits
            ]

    def _check(self, *sides: list[tuple[Cut, list[int]]]) -> Schema:
        """The schema of the second side."""
        ours, theirs = (sum(sum(counts) for _, counts in side) for side in sides)
        if ours != theirs:
            raise UsageError(
                f"zip pairs frames of one length, but the first has {ours:,} rows and the second {theirs:,}"
            )
        schemas = [[cut.schema for cut, counts in side if any(counts) or not ours] for side in sides]
        try:
            schema = unify_schemas(schemas[1], self._sources[1].settle)
        except TypeConflict as conflict:
            raise UsageError(f"in the second frame of the zip, {conflict}: convert it with astype") from None
        if both := {name for schema in set(schemas[0]) for name in schema.names}.intersection(schema.names):
            raise UsageError(
                f"both frames of the zip have {some_of(sorted(both))}: rename or delete one first"
            )
        return schema

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        if not decision:
            raise InputError(_UNPAIRED)
        pairs, file = _decode(decision), probed.file
        cut_at = functools.partial(self.source_of(file).cut, inner(probed), pairs.decisions[via(file).side])

        def outer(split: Split, nbytes: int, rows: int, schema: Schema, first: int = 0) -> Split:
            detail = msgspec.msgpack.encode(_Detail(split, schema, first))
            return Split(
                [outer_name(file, source) for source in split.sources], nbytes, rows, split.start, detail
            )

        cut = cut_at(_SPLIT_BYTES if via(file).side else size)
        if via(file).side:
            schema = subset(
                cut.schema, ()
            )  # Constants come with rows, so the smallest column is read for them.
            share = row_bytes(schema) / max(1, row_bytes(cut.schema))
            return Cut(
                pairs.schema, [outer(split, int(split.nbytes * share), 0, schema) for split in cut.splits]
            )
        edges = pairs.firsts[file.name]
        # The work of a split includes its partners.
        extra = sum(partner.split.nbytes for partner in pairs.partners[:64]) // max(1, pairs.edges[:65][-1])
        growth = round(1 + extra / max(1, row_bytes(cut.schema)))
        cut = cut_at(max(1, size // growth)) if growth > 1 else cut
        if any(split.rows is None for split in cut.splits):
            cut = cut_at(_SPLIT_BYTES)
        else:
            edges = list(itertools.accumulate((split.rows or 0 for split in cut.splits), initial=edges[0]))
        splits = [
            outer(split, split.nbytes + extra * (stop - start), stop - start, cut.schema, start)
            for split, (start, stop) in zip(cut.splits, itertools.pairwise(edges), strict=True)
        ]
        return Cut(Record(cut.schema.fields + pairs.schema.fields), splits)

    def read(self, file: InputFile, split: Split, reading: Reading) -> Iterator[Rows | Constant]:
        pairs, detail = _decode(reading.decision), msgspec.msgpack.decode(split.detail, type=_Detail)
        side = via(file).side
        own = _reading_for(
            pairs.decisions[side], detail.schema, reading._replace(columns=frozenset()) if side else reading
        )
        items = renamed(file, self.source_of(file).read(via(file).file, detail.inner, own))
        if side:
            yield from (item for item in items if isinstance(item, Constant))
        elif reading.columns is not None and reading.columns.isdisjoint(pairs.schema.names):
            yield from items
        else:
            theirs = _reading_for(pairs.decisions[1], pairs.schema, reading)
            yield from _beside(
                items, self._partners(pairs, theirs, detail.first, detail.first + (split.rows or 0))
            )

    def _partners(self, pairs: _Pairs, reading: Reading, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        for number in range(
            bisect.bisect_right(pairs.edges, start) - 1, bisect.bisect_left(pairs.edges, stop)
        ):
            partner, row = pairs.partners[number], pairs.edges[number]
            encoded = msgspec.msgpack.encode((self.options, partner))
            is_small = partner.split.nbytes <= _KEPT_BYTES
            for batch in (_kept_partner if is_small else _read_partner)(encoded, reading, self.reference):
                if row + len(batch) > start:
                    yield batch[max(0, start - row) : stop - row]
                if (row := row + len(batch)) >= stop:
                    break
            if row < min(stop, pairs.edges[number + 1]) or row > pairs.edges[number + 1]:
                raise InputError(
                    f"its partner {partner.file.name} has other rows than were counted: run again"
                )
            if partner.file.has_changed():
                raise InputError(
                    f"its partner {partner.file.name} changed while it was being read: run again"
                )


def _read_partner(encoded: bytes, reading: Reading, reference: bool) -> Iterator[pa.RecordBatch]:
    options, partner = msgspec.msgpack.decode(encoded, type=tuple[ReadOptions, _Partner])
    source, file = ZipSource(options, reference=reference).source_of(partner.file), via(partner.file).file
    with raising_faults_of(partner.file, named=True):
        yield from _batches(source.read(file, partner.split, reading))


@functools.lru_cache(maxsize=1)
def _kept_partner(encoded: bytes, reading: Reading, reference: bool) -> list[pa.RecordBatch]:
    """One split of labels may serve thousands of small files in a row."""
    return list(_read_partner(encoded, reading, reference))


def _batches(items: Iterable[Rows | Constant]) -> Iterator[pa.RecordBatch]:
    return (item.batch for item in items if isinstance(item, Rows) and len(item.batch))


def _reading_for(decision: bytes, schema: Schema, reading: Reading) -> Reading:
    kinds = dict(reading.schema.fields)
    schema = Record(tuple((name, kinds.get(name, kind)) for name, kind in schema.fields))
    if reading.columns is None:
        return Reading(decision, schema)
    schema = subset(schema, reading.columns)
    return Reading(decision, schema, frozenset(schema.names))


def _beside(
    items: Iterable[Rows | Constant], partners: Iterator[pa.RecordBatch]
) -> Iterator[Rows | Constant]:
    theirs = None
    for item in items:
        if isinstance(item, Constant):
            yield item
            continue
        ours, runs = item.batch, RunQueue(item.runs)
        while len(ours):
            if (theirs := theirs or next(partners, None)) is None:
                raise InputError("it has more rows than were counted: run again")
            count = min(len(ours), len(theirs))
            names = [*ours.schema.names, *theirs.schema.names]
            columns = dict(zip(names, [*ours[:count].columns, *theirs[:count].columns], strict=True))
            if len(columns) < len(names):
                raise InputError("it has a column that the other frame of the zip has too: rename one")
            yield Rows(batch_of(columns, count), runs.take(count))
            ours, theirs = ours[count:], theirs[count:]
    next(partners, None)  # Let it check its last file.
