"""The reader that replays a frame's steps on the rows of another reader."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from shardmill.storage.columns.types import Record, Schema, Type
from shardmill.storage.errors import InputError, UsageError
from shardmill.storage.inputs import InputFile
from shardmill.tasks.jobs.steps import Call, Map, Select, Step, calls
from shardmill.tasks.query.columns import row_bytes, subset
from shardmill.tasks.query.errors import StepError
from shardmill.tasks.query.expressions.describe import describe_step
from shardmill.tasks.query.expressions.evaluate import NeedsRows
from shardmill.tasks.query.expressions.nodes import input_columns
from shardmill.tasks.query.skipping import with_needed_rows, without_dropped
from shardmill.tasks.query.steps import analysis
from shardmill.tasks.query.steps.analysis import FRAME_BATCH_BYTES, Analysis, Needs
from shardmill.tasks.query.steps.column_facts import fills_after, meanings_after
from shardmill.tasks.query.steps.drift import DriftCheck
from shardmill.tasks.query.steps.functions import settle_numbers
from shardmill.tasks.query.steps.numbering import Numbered, in_multiples, number
from shardmill.tasks.query.steps.replay import Program, Replay
from shardmill.tasks.query.wrapping import (
    WHOLE_FILE,
    WrappingReader,
    has_rows,
    narrowed,
    raising_faults_of,
    trial_cuts,
)
from shardmill.tasks.readers.base import Constant, Cut, Layout, Probed, Reader, Reading, Rows, Split
from shardmill.tasks.readers.batches import only_gaps

# Gives the column for a table's call of `sm.load`, from its operands and the numbers of their rows.
Load: TypeAlias = Callable[[InputFile, Call, Sequence[pa.Array], Sequence[int]], pa.Array]

_MOST_SAMPLES = 8  # Of files with the same columns. Where others differ, the job widens its schema.


class _Decision(msgspec.Struct, array_like=True, frozen=True):
    inner: bytes
    named: Record  # The input columns that the steps name, as the first file to have each has it.


class _Detail(msgspec.Struct, array_like=True):
    inner: Split
    schema: Record  # Of the file's columns that may be read.
    needs: Needs | None  # None: no row passes the filters.
    is_closed: bool  # No column that the probe missed could belong in the result.
    is_whole: bool  # The file has no other split.


@functools.lru_cache(maxsize=4)
def _decode_decision(decision: bytes) -> _Decision:
    return msgspec.msgpack.decode(decision, type=_Decision)


class FrameReader(WrappingReader):
    """Gives the inner reader's rows after some steps. It reads only the columns that those need."""

    def __init__(self, inner: Reader, steps: tuple[Step, ...], load: Load | None = None) -> None:
        """With `load`, the steps may call `sm.load`, and `inner` sizes its splits and batches for that."""
        super().__init__(inner)
        self._steps, self._load = steps, load
        self._filters = any(step.rows == "drops" for step in steps)
        self._analyses: dict[Schema, Analysis] = {}
        self._misfits: dict[Schema, StepError] = {}
        self._samples: dict[tuple[str, ...], list[Analysis]] = {}
        self._seen: dict[str, None] = {}

    def settle(self, types: frozenset[Type]) -> Type | None:
        has_function = any(isinstance(step, Map) for step in self._steps)
        return super().settle(types) or (settle_numbers(types) if has_function else None)

    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        note = f"Steps: {'; '.join(map(describe_step, self._steps))}."
        if earlier:
            inner, named = msgspec.structs.astuple(_decode_decision(earlier.decision))
            notes = tuple(other for other in earlier.notes if other != note)
            layout = self._inner.arrange(files, replace(earlier, decision=inner, notes=notes))
            decision, rewritten = _Decision(layout.decision, named), None
        else:
            layout = self._inner.arrange(files, None)
            files = sorted(files, key=lambda probed: probed.file.name)
            decision = _Decision(layout.decision, self._find_named(files, layout.decision))
            rewritten = found.rewritten if (found := self._check(files, decision)) else frozenset()
        meanings = meanings_after(self._steps, layout.meanings, rewritten)
        return replace(
            layout,
            decision=msgspec.msgpack.encode(decision),
            notes=(*layout.notes, note),
            fills=fills_after(self._steps, layout.fills),
            meanings=(earlier.meanings if earlier else {}) | meanings,
        )

    def _find_named(self, files: Sequence[Probed], decision: bytes) -> Record:
        """Find the type of each input column that the steps name, in the first file that has it."""
        wanted: dict[str, Type | None] = dict.fromkeys(input_columns(self._steps))
        for _, cut in trial_cuts(self._cut_inner, files, decision):
            self._seen |= dict.fromkeys(cut.schema.names)
            wanted |= {name: kind for name, kind in cut.schema.fields if wanted.get(name, kind) is None}
            if None not in wanted.values():
                break
        return Record.of({name: kind for name, kind in wanted.items() if kind is not None})

    def _check(self, files: Sequence[Probed], decision: _Decision) -> Analysis | None:
        """Analyse the first file that the steps fit. The others will fail by name, unless none fits."""
        faults: list[str] = []
        samples = 0
        for file, cut in trial_cuts(self._cut_inner, files, decision.inner):
            try:
                return self._analyse(file, cut, decision)
            except StepError as error:
                faults.append(f"{error} (in {file.name})")
                samples += cut.schema not in self._misfits
            except InputError:
                continue
            if samples == _MOST_SAMPLES:
                break
        if faults:
            raise UsageError(faults[0])
        return None

    def _cut_inner(self, probed: Probed, decision: bytes, size: int) -> Cut:
        """Cut a file so that, if the steps call `row_index()`, each split knows its first row's index."""
        cut = self._inner.cut(probed, decision, size)
        if any(split.start is None for split in cut.splits) and self._counts_rows:
            cut = self._inner.cut(probed, decision, WHOLE_FILE)
            if any(split.start is None and split.is_reordered for split in cut.splits):
                raise UsageError(
                    "row_index() is not known for these shuffled or sorted rows: assign it to a column first"
                )
            if any(split.start is None for split in cut.splits[1:]):
                raise InputError("its rows cannot be numbered before they are read: convert it first")
        return cut

    @functools.cached_property
    def _counts_rows(self) -> bool:
        return calls("row_index", self._steps)

    def _program(self, file: InputFile, decision: _Decision) -> Program:
        load = functools.partial(self._load, file) if self._load else None
        return Program(self._steps, decision.named, list(self._seen), load)

    def _analyse(self, file: InputFile, cut: Cut, decision: _Decision) -> Analysis | None:
        """Find what the steps make of a file. Returns None if that takes rows, and they keep none."""
        schema = cut.schema
        if schema in self._misfits:
            raise self._misfits[schema]
        if schema in self._analyses:
            return self._analyses[schema]
        program = self._program(file, decision)
        try:
            found = analysis.from_types(program, schema)
        except StepError as error:
            self._misfits[schema] = error
            raise
        except NeedsRows:
            samples = self._samples.setdefault(schema.names, [])
            if len(samples) < _MOST_SAMPLES:
                if not (sampled := self._sample(file, cut, program, decision.inner)):
                    return None
                samples.append(sampled)
            found = samples[-1]
        return self._analyses.setdefault(schema, found._replace(schema=found.for_columns(schema)))

    def _sample(self, file: InputFile, cut: Cut, program: Program, decision: bytes) -> Analysis | None:
        reading = Reading(decision, cut.schema)
        items = (number(self._inner.read(file, split, reading), split) for split in cut.splits)
        with raising_faults_of(file):
            return analysis.from_rows(
                program, (item for each in items for item in each if isinstance(item, Numbered))
            )

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        decided = _decode_decision(decision)
        cut = self._cut_inner(probed, decided.inner, size)
        try:
            found = self._analyse(probed.file, cut, decided)
        except StepError:
            if has_rows(cut):
                raise
            found = None
        growth = 1
        if found and not self._load:
            growth = max(1, round(row_bytes(found.schema) / max(1, row_bytes(cut.schema))))
        if growth > 1:
            cut = self._cut_inner(probed, decided.inner, max(1, size // growth))
        # A format whose metadata does not count the rows may not list all the columns either.
        is_closed = any(isinstance(step, Select) for step in self._steps) or cut.splits[0].rows is not None
        needed = found.needs.columns(None) if found else ()
        schema = subset(cut.schema, needed) if is_closed else cut.schema
        splits = [
            Split(
                split.sources,
                split.nbytes * growth,
                0 if not found or split.rows == 0 else None if self._filters else split.rows,
                None if self._filters else split.start,
                msgspec.msgpack.encode(
                    _Detail(split, schema, found and found.needs, is_closed, len(cut.splits) == 1)
                ),
            )
            for split in cut.splits
        ]
        if found:
            return Cut(found.schema, splits)
        return Cut(analysis.schema_without_rows(self._program(probed.file, decided), cut.schema), splits)

    def read(self, file: InputFile, split: Split, reading: Reading) -> Iterator[Rows | Constant]:
        decision = _decode_decision(reading.decision)
        detail = msgspec.msgpack.decode(split.detail, type=_Detail)
        needs, program = detail.needs, self._program(file, decision)
        inner = _inner_reading(decision, detail, reading)
        if needs and not self._load:
            inner = with_needed_rows(self._inner, file, detail.inner, inner, program, needs, detail.schema)
        items = without_dropped(number(self._inner.read(file, detail.inner, inner), detail.inner), inner)
        step = needs.batch_rows if needs and not self._load else sys.maxsize
        if size := max((each.batch_size or 0 for each in self._steps if isinstance(each, Map)), default=0):
            items, step = in_multiples(items, size), max(size, step - step % size)
        drift = None
        if needs and detail.inner.rows is None:  # Where metadata counts the rows, it fixes their types too.
            drift = DriftCheck(self._steps, needs, None if detail.is_whole else detail.schema)
        for item in items:
            if not isinstance(item, Numbered):
                yield item
                continue
            if not needs:
                yield from only_gaps(np.zeros(1, np.int64))
            if drift:
                drift.see(item.rows.batch)
            rest: Numbered | None = item
            while needs and rest:
                first, rest = rest.split(step)
                replay = Replay(program, *first)
                yield from [replay.rows(reading.columns)] if replay else only_gaps(replay.gaps())


def _inner_reading(decision: _Decision, detail: _Detail, reading: Reading) -> Reading:
    """Say which input columns to read. Those that pass through are asked for in the job's types."""
    needs, kinds = detail.needs, dict(reading.schema.fields)
    passing = {old: kinds[new] for new, old in (needs.copies if needs else {}).items() if new in kinds}
    schema = Record(tuple((name, passing.get(name, kind)) for name, kind in detail.schema.fields))
    inner = Reading(decision.inner, schema, batch_bytes=FRAME_BATCH_BYTES)
    if not detail.is_closed and reading.columns is None:
        return inner
    return narrowed(inner, needs.columns(reading.columns) if needs else ())
