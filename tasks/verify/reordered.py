"""Compare a shuffled dataset, or the like, with what running its whole query again gives."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from shardmill.storage import records
from shardmill.storage.columns.types import Schema
from shardmill.storage.dataset.manifest import Catalog, Origin, Part
from shardmill.storage.inputs import Failure
from shardmill.tasks.jobs.faults import Watcher, blame
from shardmill.tasks.jobs.query import exchanges_rows, stored_query
from shardmill.tasks.jobs.state import RunState
from shardmill.tasks.planning.comparison import CHANGED, RowComparison, stored_constants
from shardmill.tasks.planning.cutting import cut_inputs
from shardmill.tasks.planning.losses import rows_by_file
from shardmill.tasks.planning.plan import Exchange
from shardmill.tasks.planning.shards import InputSplit, even_shard_size, weight
from shardmill.tasks.query.opening import open_query
from shardmill.tasks.query.workspace import Workspace
from shardmill.tasks.readers.base import Layout, Probed, Reader, Reading, probe_whole
from shardmill.tasks.readers.stored import StoredRows, StoredSplit


class RangeComparison(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """The check of a range of the dataset's rows against the splits that should give them."""

    splits: list[InputSplit]
    first_row: int
    held: list[StoredSplit]
    listed: list[StoredSplit]  # Of no rows: the parts that have the constants of the splits' sources.
    decision: bytes
    workspace: str

    @property
    def label(self) -> str:
        return f"the rows from {self.first_row:,} on"

    @property
    def nbytes(self) -> int:
        return sum(split.nbytes for split in self.splits)

    def run(self, origin: Origin, schema: Schema, watcher: Watcher) -> list[Failure]:
        watcher.reading(self.label)
        reader = open_query(stored_query(origin.options), reference=True, workspace=Workspace(self.workspace))
        reading, constants = Reading(self.decision, schema), stored_constants(self.listed)
        failures: list[Failure] = []
        with blame(self.splits[0].file, failures):
            RowComparison(reader, reading, StoredRows(schema), constants, self.held).run(self.splits, 0, 1)
        return [Failure(self.label, failure.cause) for failure in failures]


class _Stretch(NamedTuple):
    """Splits that can be compared apart from the others, since the number of their rows is known."""

    splits: list[InputSplit]
    rows: int


def range_comparisons(job: RunState, catalog: Catalog, exchange: Exchange) -> list[RangeComparison]:
    """Plan the query again with the formats' own libraries. If an input fails, there are no checks."""
    assert catalog.origin
    query, nbytes = stored_query(catalog.origin.options), sum(part.file.nbytes for part in catalog.parts)
    size = even_shard_size(nbytes, job.spec.options.workers or 1)
    workspace = Workspace(job.workspace, lambda request: exchange(size, request))
    reader = open_query(query, reference=True, workspace=workspace)
    probed = _probed(job, reader, catalog)
    if job.failures():
        return []
    stored = msgspec.convert(catalog.origin.layout, Layout)
    decision = (reader.arrange(probed, None) if exchanges_rows(query) else stored).decision
    cuts = cut_inputs(reader, probed, decision, size)
    if cuts.failures:
        job.record_failures("plan", cuts.failures)
        return []
    (dataset,), checks, row = job.spec.inputs, [], 0
    parts_of: dict[str, list[int]] = {}
    for number, part in enumerate(catalog.parts):
        for span in part.spans:
            parts_of.setdefault(span.source, []).append(number)
    groups = list(_packed(_stretches(catalog, cuts.splits), size))
    for group in groups:
        sources = {source for split in group.splits for source in split.split.sources}
        parts = [catalog.parts[number] for number in {n for each in sources for n in parts_of.get(each, ())}]
        listed = [StoredSplit(dataset, part, 0, 0, False) for part in parts]
        held = list(_between(dataset, catalog.parts, row, None if group is groups[-1] else row + group.rows))
        checks.append(RangeComparison(group.splits, row, held, listed, decision, job.workspace))
        row += group.rows
    return checks


def _probed(job: RunState, reader: Reader, catalog: Catalog) -> list[Probed]:
    """Probe the inputs once for the run, and record those that fail."""
    if found := records.find(job.store, key := job.own("probes"), list[Probed]):
        return found
    probed, failures = [], list[Failure]()
    for file in catalog.files:
        if file.has_changed():
            failures.append(Failure(file.name, f"{file.location} {CHANGED}"))
            continue
        with blame(file, failures):
            probed.append(probe_whole(reader, file))
    if failures:
        job.record_failures("plan", failures)
    records.save(job.store, key, probed)
    return probed


def _stretches(catalog: Catalog, by_file: dict[str, list[InputSplit]]) -> list[_Stretch]:
    splits = [split for own in by_file.values() for split in own]
    if all(split.rows is not None for split in splits):
        return [_Stretch([split], split.rows or 0) for split in splits]
    if catalog.is_reordered:
        return [_Stretch(splits, 0)]
    rows = rows_by_file(catalog.parts)
    return [_Stretch(own, rows[name]) for name, own in by_file.items()]


def _packed(stretches: list[_Stretch], size: int) -> Iterator[_Stretch]:
    splits: list[InputSplit] = []
    rows = filled = 0
    for each in stretches:
        nbytes = sum(weight(split.nbytes) for split in each.splits)
        if splits and filled + nbytes > size:
            yield _Stretch(splits, rows)
            splits, rows, filled = [], 0, 0
        splits += each.splits
        rows, filled = rows + each.rows, filled + nbytes
    if splits:
        yield _Stretch(splits, rows)


def _between(dataset: str, parts: list[Part], start: int, stop: int | None) -> Iterator[StoredSplit]:
    """Yield the splits that hold these rows. Their sources are read from the `_source` column."""
    edges = itertools.accumulate((part.file.rows for part in parts), initial=0)
    for part, (first, end) in zip(parts, itertools.pairwise(edges), strict=True):
        low, high = max(start, first), end if stop is None else min(stop, end)
        if low < high:
            yield StoredSplit(
                dataset, replace(part, spans=[], is_interleaved=True), low - first, high - low, False
            )
