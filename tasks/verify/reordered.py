"""Compare a shuffled dataset, or the like, with what running its whole query again gives."""

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from shardmill.storage import records
from shardmill.storage.columns.types import Schema
from shardmill.storage.dataset.manifest import Catalog, Origin
from shardmill.storage.inputs import Failure, InputFile, some_of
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
from shardmill.tasks.readers.base import Layout, Probed, Reading, probe_whole
from shardmill.tasks.readers.stored import StoredDataset, StoredRows, StoredSplit
from shardmill.tasks.verify.packing import decoded_bytes, packed


class ProbeCheck(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """Checks that some inputs are unchanged, and stores their probes for `range_comparisons`."""

    files: list[InputFile]
    number: int

    @property
    def label(self) -> str:
        return some_of([file.name for file in self.files], 1)

    def run(self, job: RunState, origin: Origin, watcher: Watcher) -> list[Failure]:
        reader = open_query(stored_query(origin.options), reference=True)
        probed, failures = [], list[Failure]()
        for file in self.files:
            watcher.reading(file.name)
            if file.has_changed():
                failures.append(Failure(file.name, f"{file.location} {CHANGED}"))
                continue
            with blame(file, failures):
                probed.append(probe_whole(reader, file))
        records.save(job.store, job.own(f"probes/{self.number:06}"), probed)
        return failures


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

    def weight(self) -> int:
        return sum(weight(split.nbytes) for split in self.splits)


class _PartIndex:
    """Finds a dataset's parts by their rows, or by their sources."""

    def __init__(self, dataset: StoredDataset) -> None:
        self._location, self._parts = dataset.location, dataset.catalog.parts
        self._edges = list(itertools.accumulate((part.file.rows for part in self._parts), initial=0))
        self._numbers: dict[str, list[int]] = {}
        for number, part in enumerate(self._parts):
            for span in part.spans:
                self._numbers.setdefault(span.source, []).append(number)

    def between(self, start: int, stop: int) -> Iterator[StoredSplit]:
        """Yield the stored splits that hold these rows. Their sources are read from the `_source` column."""
        for number in range(bisect.bisect_right(self._edges, start) - 1, len(self._parts)):
            first, end = self._edges[number : number + 2]
            if first >= stop:
                return
            if (low := max(start, first)) < (high := min(stop, end)):
                part = replace(self._parts[number], spans=[], is_interleaved=True)
                yield StoredSplit(self._location, part, low - first, high - low, False)

    def with_sources_of(self, splits: list[InputSplit]) -> list[StoredSplit]:
        """Return a stored split of no rows for each part that lists a source of these splits."""
        sources = {source for split in splits for source in split.split.sources}
        numbers = {number for source in sources for number in self._numbers.get(source, ())}
        return [StoredSplit(self._location, self._parts[number], 0, 0, False) for number in numbers]


def range_comparisons(job: RunState, dataset: StoredDataset, exchange: Exchange) -> list[RangeComparison]:
    """Plan the query again with the formats' own libraries. If an input fails, there are no checks."""
    if job.failures():
        return []
    manifest, catalog = dataset.manifest, dataset.catalog
    assert catalog.origin
    query = stored_query(catalog.origin.options)
    nbytes = decoded_bytes(manifest.schema, manifest.rows, manifest.nbytes)
    size = even_shard_size(nbytes, job.spec.options.workers or 1)
    workspace = Workspace(job.workspace, lambda request: exchange(size, request))
    reader = open_query(query, reference=True, workspace=workspace)
    keys = [job.own(f"probes/{name}") for name in job.store.names(job.own("probes"))]
    probed = list(itertools.chain(*records.load_all(job.store, keys, list[Probed])))
    stored = msgspec.convert(catalog.origin.layout, Layout)
    decision = (reader.arrange(probed, None) if exchanges_rows(query) else stored).decision
    cuts = cut_inputs(reader, probed, decision, size)
    if cuts.failures:
        job.record_failures("plan", cuts.failures)
        return []
    groups = list(packed(_stretches(catalog, cuts.splits), _Stretch.weight, size))
    parts, checks, row = _PartIndex(dataset), [], 0
    for group in groups:
        splits = [split for stretch in group for split in stretch.splits]
        stop = manifest.rows if group is groups[-1] else row + sum(stretch.rows for stretch in group)
        held, listed = list(parts.between(row, stop)), parts.with_sources_of(splits)
        checks.append(RangeComparison(splits, row, held, listed, decision, job.workspace))
        row = stop
    return checks


def _stretches(catalog: Catalog, by_file: dict[str, list[InputSplit]]) -> list[_Stretch]:
    """Divide the splits as finely as their rows are known: singly, by file, or not at all."""
    splits = [split for own in by_file.values() for split in own]
    if all(split.rows is not None for split in splits):
        return [_Stretch([split], split.rows or 0) for split in splits]
    if catalog.is_reordered:
        return [_Stretch(splits, 0)]
    rows = rows_by_file(catalog.parts)
    return [_Stretch(own, rows[name]) for name, own in by_file.items()]
