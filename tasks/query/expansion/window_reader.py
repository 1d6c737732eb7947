"""The reader that makes a row of each window of another reader's rows.

A window belongs to the split that holds its anchor. That split also reads as many of its neighbours' rows as
its windows need, and is told how far into a run they begin, so that strides keep their places.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.storage.columns.arrays import Integers, offsets_of
from shardmill.storage.columns.types import Record, Schema, Tensor, Type, array_of, scalar
from shardmill.storage.errors import InputError, UsageError
from shardmill.storage.inputs import InputFile
from shardmill.tasks.jobs.expansions import Offsets, Windows
from shardmill.tasks.query.columns import row_bytes
from shardmill.tasks.query.errors import StepError
from shardmill.tasks.query.expansion import windows
from shardmill.tasks.query.expansion.reader import ExpandingReader
from shardmill.tasks.query.expansion.window_stream import RunTracker, WindowCutter
from shardmill.tasks.query.workspace import Workspace
from shardmill.tasks.query.wrapping import narrowed, raising_faults_of
from shardmill.tasks.readers.base import (
    Constant,
    Cut,
    Layout,
    Probed,
    Reader,
    Reading,
    Rows,
    Split,
)
from shardmill.tasks.readers.row_sources import named_sources, naming_sources

_PIECES = 8  # A split is this many of the inner reader's, so that a neighbour adds little to read.


class _Piece(msgspec.Struct, array_like=True):
    split: Split
    rows: int | None
    phase: int  # The rows of its first run that come before it.


class _Detail(msgspec.Struct, array_like=True):
    before: list[_Piece]
    own: list[_Piece]
    after: list[_Piece]
    schema: Record


class WindowReader(ExpandingReader[Windows]):
    def __init__(self, inner: Reader, how: Windows, workspace: Workspace, may_have_gaps: bool) -> None:
        """`may_have_gaps` is for an inner reader that counts its rows, but may still report gaps."""
        super().__init__(inner, how)
        self._workspace, self._may_have_gaps = workspace, may_have_gaps

    @property
    def _named(self) -> tuple[str, ...]:
        return windows.named_in(self._how)

    def _check_types(self, kinds: dict[str, Type]) -> None:
        try:
            windows.check_windows(self._how, kinds)
        except UsageError as error:
            raise StepError(str(error)) from None

    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        if self._how.crosses_sources and earlier:
            raise _across_files()
        return super().arrange(files, earlier)

    def _try_on(self, files: Sequence[tuple[InputFile, Cut]], decision: bytes) -> None:
        if self._how.crosses_sources and len(files) > 1:
            raise _across_files()
        needed, longest = 1 if self._how.pad else sum(windows.reach_of(self._how)) + 1, 0
        for file, cut in files:
            runs = RunTracker(self._how)
            with raising_faults_of(file):
                for places in (
                    p for split in cut.splits for p in self._places(file, split, cut.schema, decision, runs)
                ):
                    if (longest := max(longest, int(places.max()) + 1)) >= needed:
                        return
        if longest:
            raise windows.no_window_fits(self._how, longest)

    def _places(
        self, file: InputFile, split: Split, schema: Schema, decision: bytes, runs: RunTracker
    ) -> Iterator[Integers]:
        """Read only what it takes to find each row's place in its run."""
        reading = narrowed(Reading(decision, schema), windows.keys_of(self._how))
        found = (
            runs.places(item) for item in self._inner.read(file, split, reading) if isinstance(item, Rows)
        )
        return filter(len, found)

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        cut, rule = self._inner.cut(probed, decision, size), self._how
        schema = windowed_schema(rule, cut.schema) if self._fits(cut) else cut.schema
        growth = max(1.0, row_bytes(schema) / max(1, row_bytes(cut.schema)) / rule.stride)
        if len(cut.splits) == 1 and cut.splits[0].nbytes * growth <= size:
            pieces = [_Piece(split, split.rows, 0) for split in cut.splits]
        else:
            cut = self._inner.cut(probed, decision, max(1, int(size / growth / _PIECES)))
            pieces = self._pieces(probed.file, cut, decision)
        edges = list(itertools.accumulate((piece.rows or 0 for piece in pieces), initial=0))
        back, ahead = windows.reach_of(rule)
        splits = []
        for group in _groups(cut.splits, size / growth):
            start, stop, own = group.start, group.stop, pieces[group.start : group.stop]
            first = min(start, bisect.bisect_right(edges, max(0, edges[start] - back)) - 1)
            last = max(stop, bisect.bisect_left(edges, min(edges[-1], edges[stop] + ahead)))
            splits.append(
                Split(
                    list(dict.fromkeys(source for piece in own for source in piece.split.sources)),
                    int(sum(piece.split.nbytes for piece in own) * growth),
                    0 if all(piece.rows == 0 for piece in own) else None,
                    None if start else 0,
                    msgspec.msgpack.encode(_Detail(pieces[first:start], own, pieces[stop:last], cut.schema)),
                )
            )
        return Cut(schema, splits)

    def _pieces(self, file: InputFile, cut: Cut, decision: bytes) -> list[_Piece]:
        """Count each split's rows and find its phase, by reading one column if the metadata does not tell."""
        is_told = all(
            split.rows is not None and split.start is not None and (len(split.sources) < 2 or not split.start)
            for split in cut.splits
        )
        only_sources_break = not (
            self._may_have_gaps or self._how.crosses_sources or windows.keys_of(self._how)
        )
        if len(cut.splits) == 1 or (is_told and only_sources_break):
            return [_Piece(split, split.rows, split.start or 0) for split in cut.splits]
        runs, pieces = RunTracker(self._how), []
        with raising_faults_of(file):
            for split in cut.splits:
                found = [(len(p), p.item(0)) for p in self._places(file, split, cut.schema, decision, runs)]
                pieces.append(_Piece(split, sum(count for count, _ in found), found[0][1] if found else 0))
        return pieces

    def read(self, file: InputFile, split: Split, reading: Reading) -> Iterator[Rows | Constant]:
        detail, rule = msgspec.msgpack.decode(split.detail, type=_Detail), self._how
        inner = unwindowed_reading(rule, reading, detail.schema, windows.keys_of(rule))
        pieces = [*detail.before, *detail.own, *detail.after]
        runs = RunTracker(rule, next((piece.phase for piece in pieces if piece.rows != 0), 0))
        start = sum(piece.rows or 0 for piece in detail.before)
        stop = start + sum(piece.rows or 0 for piece in detail.own) if detail.after else 1 << 62
        cutter = WindowCutter(rule, range(start, stop), detail.schema)
        if split.is_reordered:
            readings = (self._inner.read(file, piece.split, inner) for piece in detail.own)
            yield naming_sources([source for items in readings for source in named_sources(items)])
        for number, piece in enumerate(pieces, -len(detail.before)):
            is_own, count = 0 <= number < len(detail.own), 0
            unmatched = self._workspace.unmatched.copy()
            for item in self._inner.read(file, piece.split, inner):
                if isinstance(item, Constant):
                    if is_own:
                        yield item
                    continue
                if len(places := runs.places(item)):
                    count += len(places)
                    yield from cutter.add(item, places)
                if not is_own and cutter.has_all_rows and number > 0:
                    break
            else:
                if piece.rows not in (None, count):
                    raise InputError(f"it gave {count:,} rows where {piece.rows:,} were counted: run again")
            if not is_own:  # The split that owns these rows counts those that a join did not match.
                self._workspace.unmatched = unmatched
        yield from cutter.finish()


def _across_files() -> UsageError:
    return UsageError(
        "a frame's windows cannot cross from one file to the next: sort the frame first, "
        "or convert it and save sm.read(ds.windows(..., by=None))"
    )


def _groups(splits: list[Split], size: float) -> list[range]:
    """Group consecutive splits up to about a size. Reordered ones list no sources, so they join no others."""
    numbers = offsets_of(np.array([split.nbytes for split in splits], np.int64))[:-1] // size
    is_reordered = np.array([split.is_reordered for split in splits])
    starts = np.flatnonzero((np.diff(numbers) > 0) | np.diff(is_reordered)) + 1
    return list(itertools.starmap(range, itertools.pairwise([0, *starts.tolist(), len(splits)])))


def windowed_schema(rule: Windows, schema: Schema) -> Schema:
    def with_axis(kind: Type, offsets: Offsets | None) -> Type:
        return kind if offsets is None else array_of(kind, (windows.length_of(offsets),))

    columns = {name: with_axis(kind, windows.offsets_for(rule, name)) for name, kind in schema.fields}
    masks = windows.masks_of(rule, schema.names)
    return Record.of(columns | {name: with_axis(scalar(pa.bool_()), each) for name, each in masks.items()})


def unwindowed_reading(rule: Windows, reading: Reading, schema: Schema, also: Iterable[str] = ()) -> Reading:
    """Ask for the columns behind the wanted ones. Single values are asked for in the job's types."""
    kinds = dict(schema.fields)
    for name, kind in reading.schema.fields:
        if name in kinds and windows.offsets_for(rule, name) is None:
            kinds[name] = kind
        elif name in kinds and isinstance(kind, Tensor):
            kinds[name] = array_of(kind.element, kind.shape[1:])
    if reading.columns is None:
        return reading._replace(schema=Record.of(kinds))
    wanted = [*reading.columns, *(name.removesuffix(".is_pad") for name in reading.columns), *also]
    return narrowed(reading._replace(schema=Record.of(kinds)), set(wanted))
