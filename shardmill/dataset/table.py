"""Where each row of one or more snapshots lies, and which source it came from."""

import functools
import itertools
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
from shardmill.storage.dataset.parts import read_sources
from shardmill.storage.naming import common_root, marks, path_between
from shardmill.storage.stores import is_url
from shardmill.tasks.readers.row_sources import SourceCodes, from_columns

_MOST_LISTED_ROWS = 1 << 22

Rows: TypeAlias = range | Integers  # Row numbers. A range has a step of 1.
Columns: TypeAlias = tuple[str, ...]


def as_array(rows: Rows) -> Integers:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


def pick(rows: Rows, places: Rows) -> Rows:
    """Return the rows at some places among others."""
    if isinstance(places, range):
        return rows[places.start : places.stop]
    return places + rows.start if isinstance(rows, range) else rows[places]


def joined(pieces: Sequence[Rows]) -> Rows:
    """Put rows end to end. Ranges that follow each other stay a range."""
    are_ranges = all(isinstance(piece, range) for piece in pieces)
    if are_ranges and all(before[-1] + 1 == after[0] for before, after in itertools.pairwise(pieces)):
        return range(pieces[0][0], pieces[-1][-1] + 1) if pieces else range(0)
    return np.concatenate(list(map(as_array, pieces)))


def expanded(firsts: Integers, counts: Integers) -> Integers:
    """Return the numbers of some ranges end to end, given the first of each and its length."""
    offsets = offsets_of(counts)
    return np.repeat(firsts - offsets[:-1], counts) + np.arange(offsets[-1])


def interval_of(edges: Integers, rows: Any) -> Any:
    """Return the number of the interval between `edges` that holds each row."""
    return edges.searchsorted(rows, "right") - 1


def cut(rows: Rows, edges: Integers) -> list[Rows]:
    """Sort rows, and divide them at the edges into pieces that are not empty."""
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
        """Yield each block that holds some of the rows, with the first of them in it and their count."""
        block, row = int(interval_of(self.edges, rows.start)), rows.start
        while row < rows.stop:
            stop = min(rows.stop, self.edges.item(block + 1))
            yield block, row - self.edges.item(block), stop - row
            block, row = block + 1, stop


class Sources:
    """The sources of a table's rows. Which row has which is worked out only when that is first asked."""

    def __init__(self, snapshots: list[Snapshot]) -> None:
        names = _source_names(snapshots)
        self.origins: dict[str, tuple[Snapshot, str]] = {}  # By name: the snapshot, and the name there.
        self._own_codes: list[tuple[Snapshot, dict[str, int]]] = []
        codes: dict[str, int] = {}
        for snapshot in snapshots:
            own = {}
            for source in snapshot.catalog.sources:
                name = names[snapshot.location, source]
                self.origins[name] = snapshot, source
                own[source] = codes.setdefault(name, len(codes))
            self._own_codes.append((snapshot, own))
        self.names: NDArray[np.object_] = object_array(codes)

    @functools.cached_property
    def _runs(self) -> tuple[Integers, Integers]:
        codes, sizes = map(
            np.concatenate, zip(*itertools.starmap(_source_runs, self._own_codes), strict=True)
        )
        return offsets_of(sizes), codes

    @property
    def edges(self) -> Integers:
        """The edges of the runs of rows that come from one source."""
        return self._runs[0]

    @property
    def codes(self) -> Integers:
        """Each run's place in `names`."""
        return self._runs[1]

    def codes_of(self, rows: Rows) -> Integers:
        return self.codes[interval_of(self.edges, as_array(rows))]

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
        """The parts that have rows, each with its snapshot."""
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

    def type_edges(self, columns: Columns) -> Integers:
        """Return the edges of the ranges of rows within which these columns are all stored alike."""
        groups = itertools.groupby(
            self.snapshots, lambda each: (each.encoding.tensors, [each.kinds.get(name) for name in columns])
        )
        return offsets_of(np.array([sum(each.rows for each in group) for _, group in groups]))

    @functools.cached_property
    def listed_columns(self) -> Columns:
        """`_source`, if it is best made from `sources` and not read as the other columns are.

        Where sources interleave, listing them means reading every block, and keeping a number for each row.
        """
        is_small = self.is_mapped and self.rows <= _MOST_LISTED_ROWS
        is_listed = (
            is_small or len(self.snapshots) > 1 or not any(part.is_interleaved for _, part in self.parts)
        )
        return (SOURCE_COLUMN,) if is_listed else ()

    @functools.cached_property
    def sources(self) -> Sources:
        return Sources(self.snapshots)

    def snapshot_of(self, block: int) -> Snapshot:
        return self.parts[self.blocks.parts.item(block)][0]

    def checked(self, batch: pa.RecordBatch, block: int) -> pa.RecordBatch:
        if len(batch) != (rows := self.blocks.edges.item(block + 1) - self.blocks.edges.item(block)):
            raise ValueError(f"a batch has {len(batch):,} rows instead of {rows:,}")
        batch.validate()  # That each buffer is long enough for its rows. No data is read.
        return batch

    def fit(self, batch: pa.RecordBatch, columns: Columns) -> pa.RecordBatch:
        """Give rows that were read the table's own types, and exactly these columns."""
        if len(self.snapshots) == 1 and self.snapshots[0].encoding.format == "arrow":
            return batch
        wanted = Record.of({name: self.kinds[name] for name in columns if name != SOURCE_COLUMN})
        fitted = conform_batch(batch, wanted, self.tensors)
        if SOURCE_COLUMN not in columns:
            return fitted
        return fitted.add_column(columns.index(SOURCE_COLUMN), SOURCE_FIELD, batch[SOURCE_COLUMN])


def _source_runs(snapshot: Snapshot, codes: dict[str, int]) -> tuple[Integers, Integers]:
    """Return the code and the length of each run of rows from one source."""
    found, sizes = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    numbering = SourceCodes(codes)
    for is_interleaved, parts in itertools.groupby(snapshot.catalog.parts, lambda part: part.is_interleaved):
        if not is_interleaved:
            spans = [span for part in parts for span in part.spans if span.rows]
            found.append(np.array([codes[span.source] for span in spans], np.int64))
            sizes.append(np.array([span.rows for span in spans], np.int64))
            continue
        for part in parts:
            with snapshot.reading(part.file.path):
                columns = read_sources(snapshot.store, part.file.path, range(len(part.batch_rows)))
                for sources in from_columns(columns, {}):
                    found.append(numbering.of(sources).astype(np.int64))
                    sizes.append(np.broadcast_to(1, len(sources.codes)))
    every = np.concatenate(found)
    starts = np.flatnonzero(np.diff(every, prepend=-1))
    return every[starts], np.add.reduceat(np.concatenate(sizes), starts)


def _source_names(snapshots: list[Snapshot]) -> dict[tuple[str, str], str]:
    """Name each source, given by its dataset's location and its name there, so that no two share a name."""
    held = dict.fromkeys((each.location, source) for each in snapshots for source in each.catalog.sources)
    if len({source for _, source in held}) == len(held):
        return {key: key[1] for key in held}
    numbers = {
        location: n for n, location in enumerate(dict.fromkeys(each.location for each in snapshots), 1)
    }
    root, named = common_root(list(numbers)), {}
    for location, source in held:
        name = path_between(root, location) + source
        named[next(name + mark for mark in marks(numbers[location]) if name + mark not in named)] = (
            location,
            source,
        )
    return {key: name for name, key in named.items()}
