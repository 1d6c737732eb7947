"""Where each row of one or more snapshots lies, and which source it came from."""

import functools
import itertools
import os
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.dataset.snapshot import Snapshot, without_caches
from shardmill.storage.columns.arrays import Integers, labels, offsets_of, wrap
from shardmill.storage.columns.conform import conform_batch
from shardmill.storage.columns.decode import object_array
from shardmill.storage.columns.types import SOURCE_COLUMN, SOURCE_FIELD, Enum, Record, Type, part_schema
from shardmill.storage.columns.unify import unify_schemas
from shardmill.storage.dataset.manifest import Part
from shardmill.storage.stores import is_url

Rows: TypeAlias = range | Integers  # Row numbers. A range has a step of 1.
Columns: TypeAlias = tuple[str, ...]


def as_array(rows: Rows) -> Integers:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


def locate(edges: Integers, rows: Any) -> Any:
    """Which of the intervals between `edges` holds each row."""
    return edges.searchsorted(rows, "right") - 1


def cut(rows: Rows, edges: Integers) -> list[Rows]:
    """The rows in ascending order, divided at the edges into pieces that are not empty."""
    if isinstance(rows, range):
        places = (edges - rows.start).clip(0, len(rows))
    else:
        rows = np.sort(rows)
        places = rows.searchsorted(edges)
    return [rows[start:stop] for start, stop in itertools.pairwise(places.tolist()) if start < stop]


class Blocks(NamedTuple):
    """The record batches or row groups of all parts, in row order."""

    edges: Integers  # Block `b` holds the rows from `edges[b]` up to `edges[b + 1]`.
    parts: Integers
    numbers: Integers  # Within the part.

    def overlaps(self, rows: range) -> Iterator[tuple[int, int, int]]:
        """Each block that holds some of the rows, with the first of them in it and their count."""
        block, row = int(locate(self.edges, rows.start)), rows.start
        while row < rows.stop:
            stop = min(rows.stop, self.edges.item(block + 1))
            yield block, row - self.edges.item(block), stop - row
            block, row = block + 1, stop


class Sources(NamedTuple):
    origins: dict[str, tuple[Snapshot, str]]  # By name: the snapshot, and the name there.
    names: NDArray[np.object_]
    edges: Integers  # Of the runs of rows that come from one source.
    codes: Integers  # Each run's place in `names`.

    def codes_of(self, rows: Rows) -> Integers:
        return self.codes[locate(self.edges, as_array(rows))]

    def column(self, rows: Rows) -> pa.Array:
        used, indices = np.unique(self.codes_of(rows), return_inverse=True)
        names = labels.__wrapped__(tuple(self.names[used]))  # Each batch has its own, not worth caching.
        return pa.DictionaryArray.from_arrays(wrap(indices.astype(np.int32)), names, safe=False)


class Table:
    """Snapshots end to end, under the one schema that holds them all."""

    def __init__(self, snapshots: Sequence[Snapshot], columns: Container[str] | None = None) -> None:
        self.snapshots = list(snapshots)
        self.rows = sum(snapshot.rows for snapshot in snapshots)
        schemas = [each.schema for each in snapshots if each.rows] or [each.schema for each in snapshots]
        if columns is not None:
            schemas = [
                Record(tuple(field for field in each.fields if field[0] in columns)) for each in schemas
            ]
        self.schema = unify_schemas(schemas)
        self.tensors = snapshots[0].encoding.tensors
        self.is_remote = any(is_url(each.location) for each in snapshots)
        # Whether any row can be read where it lies, so that random access costs little.
        self.is_mapped = not self.is_remote and all(
            (each.encoding.format, each.encoding.compression) == ("arrow", "none") for each in snapshots
        )

    def __getstate__(self) -> dict[str, Any]:
        return without_caches(self)

    @functools.cached_property
    def kinds(self) -> dict[str, Type]:
        return {**dict(self.schema.fields), SOURCE_COLUMN: Enum(())}

    @functools.cached_property
    def _arrow(self) -> pa.Schema:
        return part_schema(self.schema, self.tensors)

    def arrow_schema(self, columns: Columns) -> pa.Schema:
        return pa.schema(map(self._arrow.field, columns))

    @functools.cached_property
    def parts(self) -> list[tuple[Snapshot, Part]]:
        """Those that have rows."""
        return [(each, part) for each in self.snapshots for part in each.catalog.parts if part.file.rows]

    @functools.cached_property
    def part_edges(self) -> Integers:
        return offsets_of(np.array([part.file.rows for _, part in self.parts], np.int64))

    @functools.cached_property
    def blocks(self) -> Blocks:
        counts = np.array([len(part.batch_rows) for _, part in self.parts], np.int64)
        sizes = np.array([rows for _, part in self.parts for rows in part.batch_rows], np.int64)
        parts = np.repeat(np.arange(len(counts)), counts)
        return Blocks(offsets_of(sizes), parts, np.arange(len(sizes)) - offsets_of(counts)[parts])

    @functools.cached_property
    def sources(self) -> Sources:
        prefixes = _prefixes(self.snapshots)
        origins = {}
        codes: dict[str, int] = {}
        runs: list[list[int]] = []
        for snapshot in self.snapshots:
            first_run = len(runs)
            for span in (span for part in snapshot.catalog.parts for span in part.spans):
                name = prefixes.get(snapshot.location, "") + span.source
                origins[name] = snapshot, span.source
                code = codes.setdefault(name, len(codes))
                if len(runs) > first_run and runs[-1][0] == code:
                    runs[-1][1] += span.rows
                elif span.rows:
                    runs.append([code, span.rows])
        run_codes, sizes = np.array(runs, np.int64).reshape(-1, 2).T
        return Sources(origins, object_array(codes), offsets_of(sizes), run_codes.copy())

    def snapshot_of(self, block: int) -> Snapshot:
        return self.parts[self.blocks.parts.item(block)][0]

    def checked(self, batch: pa.RecordBatch, block: int) -> pa.RecordBatch:
        if len(batch) != (rows := self.blocks.edges.item(block + 1) - self.blocks.edges.item(block)):
            raise ValueError(f"a batch has {len(batch):,} rows instead of {rows:,}")
        batch.validate()  # That each buffer is long enough for its rows. No data is read.
        return batch

    def fit(self, batch: pa.RecordBatch, columns: Columns) -> pa.RecordBatch:
        """Rows as they were read, in the table's own types and with exactly these columns."""
        if len(self.snapshots) == 1 and self.snapshots[0].encoding.format == "arrow":
            return batch
        wanted = Record.of({name: self.kinds[name] for name in columns if name != SOURCE_COLUMN})
        fitted = conform_batch(batch, wanted, self.tensors)
        if SOURCE_COLUMN not in columns:
            return fitted
        return fitted.add_column(columns.index(SOURCE_COLUMN), SOURCE_FIELD, batch[SOURCE_COLUMN])


def _prefixes(snapshots: list[Snapshot]) -> dict[str, str]:
    """If datasets share a source name, what to put before the names of each to tell them apart."""
    held: dict[str, set[str]] = {}
    if len(snapshots) > 1:
        for snapshot in snapshots:
            held.setdefault(snapshot.location, set()).update(snapshot.catalog.sources)
    if sum(map(len, held.values())) == len(set().union(*held.values())):
        return {}
    folders = {location: f"{os.path.basename(location)}/" for location in held}
    return folders if len(set(folders.values())) == len(held) else {place: f"{place}/" for place in held}
