"""Cut a table that `sm.load` draws on by the size of what its rows load, and find the files that they name.

A few kilobytes of such a table may stand for gigabytes. So the planner reads it, with a dry run of the steps
that loads nothing, and each split is a range of its rows.
"""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from shardmill.storage.columns.arrays import Integers
from shardmill.storage.columns.types import NULL, Record, Schema
from shardmill.storage.errors import UsageError
from shardmill.storage.evidence import inode_of
from shardmill.storage.inputs import Dependency, InputFile
from shardmill.tasks.jobs.steps import Call, Map, Step, calls_in
from shardmill.tasks.query.columns import row_bytes
from shardmill.tasks.query.expressions.nodes import input_columns
from shardmill.tasks.query.loading.loader import Loader, find_file
from shardmill.tasks.query.loading.requests import LoadRequest, requests_of, root_of
from shardmill.tasks.query.steps.analysis import FRAME_BATCH_BYTES
from shardmill.tasks.query.steps.lazy_columns import LazyColumn
from shardmill.tasks.query.steps.numbering import Numbered, number
from shardmill.tasks.query.steps.replay import Program, Replay
from shardmill.tasks.query.workspace import Workspace
from shardmill.tasks.query.wrapping import WrappingReader, raising_faults_of
from shardmill.tasks.readers.base import Constant, Cut, Layout, Probed, Reader, Reading, Rows, Split

_TABLE_SPLIT_BYTES = 4 << 20  # Each range of rows reads its split of the table from the start.
_SAMPLES = 8  # Of the requests in each batch of the table, whose sizes stand for the others'.
_MOST_ROWS = 1024  # Loaded in one batch.


class _NotLoaded(Exception):
    """A step needs what a dry run does not load."""


def _not_loaded() -> NoReturn:
    raise _NotLoaded


class _DryRun(Replay):
    """Finds what each call of `sm.load` will ask for. A step that needs the loaded values is passed over."""

    def __init__(self, program: Program, batch: Numbered, table: InputFile) -> None:
        self._table = table
        self._pending: list[tuple[Call, list[LazyColumn]]] = []
        self._has_skipped_function = False
        # For each call, its requests with their places in the batch.
        self.requests: list[tuple[Call, list[tuple[int, LoadRequest]]]] = []
        super().__init__(program, *batch)
        self._collect()

    def _load(self, call: Call, operands: list[LazyColumn]) -> LazyColumn:
        if self._has_skipped_function:
            raise UsageError("a load cannot follow a batch function that gets loaded arrays: load first")
        self._pending.append((call, operands))
        return LazyColumn(self._kept_rows, _not_loaded)

    def _perform(self, step: Step) -> None:
        try:
            super()._perform(step)
        except _NotLoaded:
            self._has_skipped_function |= isinstance(step, Map)
            self._collect()

    def _collect(self) -> None:
        """Note the requests of the rows that are kept so far, for the real run would load them by now."""
        kept, rows = self._kept_rows.since(0), self._kept_rows.row_indices().data.tolist()
        places = range(len(rows)) if kept is None else kept.tolist()
        for call, operands in self._pending if rows else ():
            try:
                requests = requests_of(call, self._table, [lazy.arrow() for lazy in operands], rows)
            except _NotLoaded:
                raise UsageError(
                    "the arguments of a load cannot themselves be loaded: convert twice"
                ) from None
            pairs = zip(places, requests, strict=True)
            self.requests.append((call, [(place, request) for place, request in pairs if request]))
        self._pending = []


@dataclass
class _Survey:
    """What a dry run found in one split of the table."""

    split: Split
    rows: int = 0
    # The row at which each run of one source begins, the source, and that row's index in it.
    runs: list[tuple[int, str, int]] = field(default_factory=list)
    loading: list[Integers] = field(default_factory=list)  # For each batch, the rows that load any file,
    versions: list[Integers] = field(default_factory=list)  # and a hash of the stamps of each one's files.
    mean_bytes: int = 0  # Of what such a row loads.
    most_bytes: int = 0


class _Detail(msgspec.Struct, array_like=True):
    inner: Split
    edges: list[int]  # The rows of `inner` at which this split's batches start and end.
    is_last: bool
    version: str  # Of the files that it loads, so that it is done again if one of them changes.


class LoadingTableReader(WrappingReader):
    """Gives a table's rows as they are, in splits and batches that suit what they will load."""

    def __init__(self, inner: Reader, steps: tuple[Step, ...], workspace: Workspace) -> None:
        super().__init__(inner)
        self.loader, self._workspace = Loader(reference=inner.reference), workspace
        self._program = Program(steps, Record.of(dict.fromkeys(input_columns(steps), NULL)))
        self._surveys: dict[tuple[str, bytes], tuple[Schema, list[_Survey]]] = {}
        self._versions: dict[tuple[str, str, str], str] = {}
        self._folders: dict[tuple[int, ...], set[str]] = {}  # Of the tables on each side of the query.

    def arrange(self, files: Sequence[Probed], earlier: Layout | None) -> Layout:
        for file, _ in files:
            self._folders.setdefault(file.sides, set()).add(file.own.folder)
        return self._inner.arrange(files, earlier)

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        file = probed.file
        if (key := (file.name, decision)) not in self._surveys:
            schema, splits = self._inner.cut(probed, decision, _TABLE_SPLIT_BYTES)
            reading, counts = Reading(decision, schema), Counter[str]()
            with raising_faults_of(file):
                self._surveys[key] = schema, [self._survey(file, split, reading, counts) for split in splits]
        schema, surveys = self._surveys[key]
        return Cut(schema, [split for survey in surveys for split in _ranges(survey, schema, size)])

    def _survey(self, file: InputFile, split: Split, reading: Reading, counts: Counter[str]) -> _Survey:
        """Make a dry run of one split. `counts` has the rows of each source in the splits before it."""
        if split.is_reordered and len(self._folders.get(file.sides, ())) > 1:
            loads = (call for call in calls_in(self._program.steps) if call.function == "load")
            if not all(call.options.get("root") for call in loads):
                raise UsageError(
                    "after a shuffle or sort, the rows of tables in several folders no longer tell which "
                    "folder their files are in: give load a root, or load before that step"
                )
        survey = _Survey(split)
        started = replace(split, start=counts[split.sources[0]] if split.sources else 0)
        for item in number(self._inner.read(file, split, reading), started):
            if isinstance(item, Numbered):
                self._note_loads(file, item, survey)
                row, survey.rows = survey.rows, survey.rows + len(item.rows.batch)
                for source, count in item.rows.runs if split.sources else ():
                    survey.runs.append((row, source, counts[source]))
                    counts[source] += count
                    row += count
        return survey

    def _note_loads(self, table: InputFile, batch: Numbered, survey: _Survey) -> None:
        """Add to the survey which rows of a batch load something, and about how much."""
        found = _DryRun(self._program, batch, table).requests
        stamps: dict[int, str] = defaultdict(str)
        mean = most = 0
        for call, requests in (entry for entry in found if entry[1]):
            for place, request in requests:
                stamps[place] += self._version(table, call, request)
            sample = requests[:: math.ceil(len(requests) / _SAMPLES)]
            sizes = [self.loader.size_of(table, call, request) for _, request in sample]
            mean, most = mean + sum(sizes) // len(sizes), most + max(sizes)
        places = sorted(stamps)
        survey.loading.append(survey.rows + np.array(places, np.int64))
        survey.versions.append(
            np.array([xxhash.xxh3_64_intdigest(stamps[place].encode()) >> 1 for place in places], np.int64)
        )
        survey.mean_bytes, survey.most_bytes = max(mean, survey.mean_bytes), max(most, survey.most_bytes)

    def _version(self, table: InputFile, call: Call, request: LoadRequest) -> str:
        """Record the file that a row names as one that its table needs, and return its stamp."""
        root = root_of(call, table)
        if (key := (table.name, root, request.file)) not in self._versions:
            file, contents = find_file(root, request)
            self._versions[key] = f"{file.size}:{file.stamp}"
            # Without a root, a file is looked for beside the table, wherever that has moved.
            given = call.options.get("root", "")
            needs = (
                Dependency(replace(each, root=given, inode=inode_of(each.location))) for each in contents
            )
            self._workspace.needs.setdefault(table.own.location, {}).update(dict.fromkeys(needs))
        return self._versions[key]

    def read(self, file: InputFile, split: Split, reading: Reading) -> Iterator[Rows | Constant]:
        detail = msgspec.msgpack.decode(split.detail, type=_Detail)
        edges, row = detail.edges, 0
        is_first = not edges[0]  # Then it gives the constants, which may come after its last row.
        for item in number(self._inner.read(file, detail.inner, reading), detail.inner):
            if isinstance(item, Constant):
                if is_first:
                    yield item
            elif isinstance(item, Rows) and (item.runs or edges[0] <= row <= edges[-1]):
                yield item  # It names sources, or is a gap in this range.
            rest = item if isinstance(item, Numbered) else None
            while rest and row < edges[-1]:
                first, rest = rest.split(edges[bisect.bisect_right(edges, row)] - row)
                if row >= edges[0]:
                    yield first.rows
                row += len(first.rows.batch)
            if row >= edges[-1] and not is_first and not detail.is_last:
                return


def _ranges(survey: _Survey, schema: Schema, size: int) -> Iterator[Split]:
    """Cut one split of the table into ranges of rows that load about `size` bytes."""
    inner = survey.split
    loading, versions = (
        np.concatenate([np.empty(0, np.int64), *each]) for each in (survey.loading, survey.versions)
    )
    each = max(1, size // max(1, survey.mean_bytes))
    in_batch = min(_MOST_ROWS, max(1, FRAME_BATCH_BYTES // max(1, survey.most_bytes)))
    sources = [source for source, _ in itertools.groupby(source for _, source, _ in survey.runs)]
    is_interleaved = len(set(sources)) < len(sources)
    for first in range(0, max(1, len(loading)), each):
        chosen = loading[first : first + each].tolist()
        start = chosen[0] if first else 0
        stop = loading.item(first + each) if first + each < len(loading) else survey.rows
        edges = [start, *chosen[in_batch::in_batch], stop]
        names, index = inner.sources, inner.start
        if survey.runs:
            begins, source, index = survey.runs[
                bisect.bisect_right(survey.runs, start, key=lambda run: run[0]) - 1
            ]
            index += start - begins
            names = names[names.index(source) :] if first and not is_interleaved else names
        version = xxhash.xxh3_64_hexdigest(versions[first : first + each].tobytes())
        yield Split(
            names,
            len(chosen) * survey.mean_bytes + (stop - start) * row_bytes(schema),
            None if inner.rows is None else stop - start,
            None if is_interleaved or (first and not names) else index,
            msgspec.msgpack.encode(_Detail(inner, edges, stop == survey.rows, version)),
        )
