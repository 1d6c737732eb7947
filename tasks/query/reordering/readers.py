"""The readers that give a query's rows after a step that needs all of them.

`arrange` asks for the exchange. The other methods use only what that has stored, in any process.
"""

import functools
from abc import abstractmethod
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from shardmill.storage import records
from shardmill.storage.columns.arrays import Integers
from shardmill.storage.columns.batches import batch_of
from shardmill.storage.columns.types import SOURCE_COLUMN, Record, Scalar, Schema
from shardmill.storage.dataset.gaps import gaps_after_keeping
from shardmill.storage.errors import InputError, UsageError
from shardmill.storage.inputs import InputFile
from shardmill.storage.stores import open_store
from shardmill.tasks.jobs.query import Query
from shardmill.tasks.jobs.steps import Exchanging, Sample, Sort, Unique
from shardmill.tasks.query.columns import take_rows
from shardmill.tasks.query.errors import no_such_column
from shardmill.tasks.query.expressions.describe import describe_step
from shardmill.tasks.query.keys import family
from shardmill.tasks.query.reordering import spills
from shardmill.tasks.query.reordering.orders import random_keys
from shardmill.tasks.query.reordering.results import ExchangeResult, KeptPages, ReadSplit
from shardmill.tasks.query.reordering.sorted_rows import open_sorted_rows
from shardmill.tasks.query.reordering.spills import SpillExtent
from shardmill.tasks.query.workspace import ExchangeRequest, Workspace
from shardmill.tasks.query.wrapping import WrappingReader, has_rows, in_types_of, trial_cuts
from shardmill.tasks.readers.base import Constant, Cut, Layout, Probed, Reader, Reading, Rows, Split
from shardmill.tasks.readers.batches import only_gaps
from shardmill.tasks.readers.row_sources import RowSources, naming_sources


class _Decision(msgspec.Struct, array_like=True, frozen=True):
    inner: bytes
    result: str  # Its key in the workspace.


@functools.lru_cache(maxsize=4)
def _decode(decision: bytes) -> _Decision:
    return msgspec.msgpack.decode(decision, type=_Decision)


def open_step(step: Exchanging, query: Query, inner: Reader, workspace: Workspace, *, trial: bool) -> Reader:
    """Return the reader of a step's result. `inner` reads `query`, whose rows the step is given."""
    kind = TrialReader if trial else ReorderedReader if step.rows == "reorders" else SelectedReader
    return kind(step, query, inner, workspace)


def check_step_keys(step: Exchanging, schemas: Sequence[Schema]) -> None:
    """Raise `UsageError` unless each of the step's keys is a column of single values in some schema."""
    known = {name: kind for schema in schemas for name, kind in schema.fields}
    for name in step.names if isinstance(step, Sort | Unique) else ():
        if name not in known and name != SOURCE_COLUMN:
            raise UsageError(no_such_column(name, f"`{describe_step(step)}`", known))
        kind = known.get(name)
        if kind and (family(kind) is None or (isinstance(kind, Scalar) and pa.types.is_interval(kind.arrow))):
            raise UsageError(
                f"`{describe_step(step)}` needs one value for each row, but {name!r} is {kind}: "
                "make a key of it first, such as its first element or its mean"
            )


class _StepReader(WrappingReader):
    def __init__(self, step: Exchanging, query: Query, inner: Reader, workspace: Workspace) -> None:
        super().__init__(inner)
        self._step, self._query, self._workspace = step, query, workspace
        self._folder = workspace.folder or ""

    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        layout = self._inner.arrange(files, None)
        notes = (*layout.notes, f"Then: {describe_step(self._step)}.")
        return replace(layout, decision=self._decide(files, layout.decision), notes=notes)

    @abstractmethod
    def _decide(self, files: Sequence[Probed], inner: bytes) -> bytes: ...


class TrialReader(_StepReader):
    """Checks the step and leaves the rows as they are. That is enough to find and check a frame's columns."""

    def _decide(self, files: Sequence[Probed], inner: bytes) -> bytes:
        schemas: set[Schema] = set()
        wanted = set(getattr(self._step, "names", ())) - {SOURCE_COLUMN}
        for cut in (
            cut for _, cut in trial_cuts(self._inner.cut, files if wanted else (), inner) if has_rows(cut)
        ):
            schemas.add(cut.schema)
            if not (wanted := wanted.difference(cut.schema.names)):
                break
        if schemas:
            check_step_keys(self._step, list(schemas))
        return inner

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        schema, splits = self._inner.cut(probed, decision, size)
        drops = self._step.rows == "drops"
        return Cut(
            schema,
            [
                replace(
                    split,
                    rows=None if drops and split.rows else split.rows,
                    detail=msgspec.msgpack.encode(split),
                )
                for split in splits
            ],
        )

    def read(self, file: InputFile, split: Split, reading: Reading) -> Iterator[Rows | Constant]:
        return self._inner.read(file, msgspec.msgpack.decode(split.detail, type=Split), reading)


class _ExchangedReader(_StepReader):
    _loaded: tuple[str, ExchangeResult] | None = None

    def _decide(self, files: Sequence[Probed], inner: bytes) -> bytes:
        assert self._workspace.exchange
        key = self._workspace.exchange(ExchangeRequest(self._step, self._query, self._inner, files, inner))
        return msgspec.msgpack.encode(_Decision(inner, key))

    def _result(self, decision: bytes) -> ExchangeResult:
        key = _decode(decision).result
        if not self._loaded or self._loaded[0] != key:
            self._loaded = key, records.load(open_store(self._folder), key, ExchangeResult)
        return self._loaded[1]


class _Range(msgspec.Struct, array_like=True, tag=True):
    index: str
    schema: Record
    start: int
    stop: int


class _Constants(msgspec.Struct, array_like=True, tag=True):
    extents: list[SpillExtent]


class ReorderedReader(_ExchangedReader):
    """Gives the rows of a shuffle or sort.

    Each input has a split of no rows, with its sources and their constants. The first input also has the
    splits with all the rows, which list no sources.
    """

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        result = self._result(decision)
        own = result.splits[probed.file.name]
        sources = list(dict.fromkeys(source for each in own for source in each.split.sources))
        extents = [each.constants for each in own if each.constants]
        nbytes = sum(extent.size for extent in extents)
        splits = [Split(sources, nbytes, 0, 0, msgspec.msgpack.encode(_Constants(extents)))]
        if probed.file.name == next(iter(result.splits)):
            table = open_sorted_rows(self._folder, result.index)
            for start, stop in table.ranges(size):
                detail = msgspec.msgpack.encode(_Range(result.index, result.schema, start, stop))
                splits.append(Split([], table.nbytes(start, stop), stop - start, None, detail))
        return Cut(result.schema, splits)

    def read(self, file: InputFile, split: Split, reading: Reading) -> Iterator[Rows | Constant]:
        detail = msgspec.msgpack.decode(split.detail, type=_Range | _Constants)
        if isinstance(detail, _Constants):
            for extent in detail.extents:
                for source, name, value in msgspec.msgpack.decode(extent.read(open_store(self._folder))):
                    yield Constant(source, name, spills.from_stream(value)[0])
            return
        table = open_sorted_rows(self._folder, detail.index)
        tags, sources = table.sources(detail.start, detail.stop)
        yield naming_sources(sources)
        codes = np.zeros(tags[-1] + 1, np.int32)
        codes[tags] = np.arange(len(tags))
        for batch in table.read(detail.start, detail.stop):
            named = zip(detail.schema.names, batch.columns, strict=False)
            columns = {
                name: each for name, each in named if reading.columns is None or name in reading.columns
            }
            yield Rows(batch_of(columns, len(batch)), RowSources(sources, codes[spills.tags_of(batch)]))


class _Selection(msgspec.Struct, array_like=True):
    found: ReadSplit
    schema: Record
    kept: str
    limit: int


class SelectedReader(_ExchangedReader):
    """Gives the rows that `unique` or `sample` keeps. It reads them from their inputs, as a filter does."""

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        result = self._result(decision)
        splits = [
            Split(
                found.split.sources,
                found.split.nbytes,
                None if found.rows else 0,
                None,
                msgspec.msgpack.encode(_Selection(found, result.schema, result.kept, result.limit)),
            )
            for found in result.splits[probed.file.name]
        ]
        return Cut(result.schema, splits)

    def read(self, file: InputFile, split: Split, reading: Reading) -> Iterator[Rows | Constant]:
        detail = msgspec.msgpack.decode(split.detail, type=_Selection)
        names = detail.schema.names if reading.columns is None else reading.columns
        schema = Record(tuple(field for field in detail.schema.fields if field[0] in names))
        inner = reading._replace(
            decision=_decode(reading.decision).inner, schema=in_types_of(reading, schema)
        )
        row, stop = detail.found.first_row, detail.found.first_row + detail.found.rows
        listed = self._listed(detail, row, stop)
        for item in self._inner.read(file, detail.found.split, inner):
            if isinstance(item, Constant) or not (count := len(item.batch)):
                yield item
                continue
            if isinstance(self._step, Sample):
                kept = np.flatnonzero(random_keys(self._step.seed, row, row + count) <= detail.limit)
            else:
                kept = listed[slice(*listed.searchsorted([row, row + count]))] - row
            gaps, row = gaps_after_keeping(item.gaps, count, kept), row + count
            if len(kept):
                yield Rows(take_rows(item.batch, kept), RowSources.of(item.runs).take(kept), gaps)
            else:
                yield from only_gaps(gaps)
        if row != stop:
            raise InputError(
                f"it gave other rows when read again for `{describe_step(self._step)}`: "
                "make each step before that give the same result every time"
            )

    def _listed(self, detail: _Selection, start: int, stop: int) -> Integers:
        """Return the rows from `start` to `stop` that `unique` keeps."""
        store = open_store(self._folder)
        lists = _kept_lists(self._folder, detail.kept) if detail.kept else []
        found = store.for_each(lambda kept: kept.between(store, start, stop), lists)
        return np.sort(np.concatenate([np.empty(0, np.int64), *found]))


@functools.lru_cache(maxsize=2)
def _kept_lists(folder: str, key: str) -> list[KeptPages]:
    return records.load(open_store(folder), key, list[KeptPages])
