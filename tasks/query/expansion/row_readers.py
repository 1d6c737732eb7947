"""The readers that make many rows of each row of another reader: for `explode` and `patches`."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.storage.columns.arrays import Integers, offsets_of
from shardmill.storage.columns.batches import batch_of, columns_of, take_column
from shardmill.storage.columns.conform import schema_of
from shardmill.storage.columns.types import NULL, Ragged, Record, Schema, Tensor, Type
from shardmill.storage.dataset.gaps import gaps_within
from shardmill.storage.errors import UsageError
from shardmill.storage.inputs import InputFile, some_of
from shardmill.tasks.jobs.expansions import Explode, Patches
from shardmill.tasks.query.columns import null_column, row_bytes, widest_row
from shardmill.tasks.query.errors import StepError
from shardmill.tasks.query.expansion import slices
from shardmill.tasks.query.expansion.reader import ExpandingReader, How
from shardmill.tasks.query.wrapping import InnerSplit, in_types_of, raising_faults_of, with_rows
from shardmill.tasks.readers.base import (
    BATCH_BYTES,
    Constant,
    Cut,
    Probed,
    Reader,
    Reading,
    Rows,
    Split,
)
from shardmill.tasks.readers.batches import only_gaps
from shardmill.tasks.readers.row_sources import RowSources

# Gives the changed columns of some new rows, from the number of the first and the old row of each.
_Maker: TypeAlias = Callable[[int, Integers], dict[str, pa.Array]]


class _RowByRow(ExpandingReader[How]):
    """Each row makes its own new rows, in which its other columns repeat."""

    def __init__(self, inner: Reader, how: How) -> None:
        super().__init__(inner, how)
        self._schemas: dict[Schema, Schema] = {}

    @abstractmethod
    def _fixed_count(self, kinds: dict[str, Type]) -> int | None:
        """Count the rows that each row makes, if the types tell."""

    @abstractmethod
    def _counts(self, columns: dict[str, pa.Array]) -> Integers:
        """Count the rows that each row makes."""

    @abstractmethod
    def _made(self, columns: dict[str, pa.Array], counts: Integers) -> _Maker:
        """Return the function that makes the changed columns of any stretch of the new rows."""

    def cut(self, probed: Probed, decision: bytes, size: int) -> Cut:
        cut = self._inner.cut(probed, decision, size)
        if not self._fits(cut):
            return Cut(cut.schema, [self._outer(split, cut.schema, 0, 1) for split in cut.splits])
        schema, count = self._schema(probed.file, cut, decision), self._fixed_count(dict(cut.schema.fields))
        growth = max(1, round((count or 1) * row_bytes(schema) / max(1, row_bytes(cut.schema))))
        if growth > 1:
            cut = self._inner.cut(probed, decision, max(1, size // growth))
        return Cut(schema, [self._outer(split, cut.schema, count, growth) for split in cut.splits])

    def _outer(self, split: Split, schema: Schema, count: int | None, growth: int) -> Split:
        rows, start = (
            0 if number == 0 else None if number is None or count is None else number * count
            for number in (split.rows, split.start)
        )
        detail = msgspec.msgpack.encode(InnerSplit(split, schema))
        return Split(split.sources, split.nbytes * growth, rows, start, detail)

    def _schema(self, file: InputFile, cut: Cut, decision: bytes) -> Schema:
        """Find the result's types. Those of pieces of ragged arrays are taken from the first rows."""
        if cut.schema not in self._schemas:
            columns = {name: null_column(kind, 0) for name, kind in cut.schema.fields}
            kinds = (
                kind
                for name, each in cut.schema.fields
                if name in self._named
                for kind in slices.array_kinds(name, each)
            )
            if any(isinstance(kind, Ragged) for kind in kinds):
                if (first := self._first_rows(file, cut, decision)) is None:
                    return Record.of(dict(cut.schema.fields) | dict.fromkeys(self._named, NULL))
                made = columns_of(first)
            else:
                none = np.empty(0, np.int64)
                made = self._made(columns, none)(0, none)
            found = dict(schema_of(batch_of(made)).fields)
            changed = {
                name: kind for name, kind in found.items() if name in self._named or name not in columns
            }
            self._schemas[cut.schema] = Record.of(dict(cut.schema.fields) | changed)
        return self._schemas[cut.schema]

    def _first_rows(self, file: InputFile, cut: Cut, decision: bytes) -> pa.RecordBatch | None:
        reading = self._narrowed(Reading(decision, cut.schema, frozenset()), cut.schema)
        with raising_faults_of(file):
            items = (item for split in cut.splits for item in self._read(file, split, reading))
            return next((rows.batch for rows in with_rows(items)), None)

    def read(self, file: InputFile, split: Split, reading: Reading) -> Iterator[Rows | Constant]:
        detail = msgspec.msgpack.decode(split.detail, type=InnerSplit)
        own = {name: kind for name, kind in detail.schema.fields if name in self._named}
        schema = Record.of(dict(in_types_of(reading, detail.schema).fields) | own)
        return self._read(file, detail.split, self._narrowed(reading, schema))

    def _read(self, file: InputFile, split: Split, reading: Reading) -> Iterator[Rows | Constant]:
        for item in self._inner.read(file, split, reading):
            yield from self._expand(item) if isinstance(item, Rows) and len(item.batch) else [item]

    def _expand(self, rows: Rows) -> Iterator[Rows]:
        columns = columns_of(rows.batch)
        columns |= {name: pa.nulls(len(rows.batch)) for name in self._named if name not in columns}
        counts = self._counts(columns)
        edges, make = offsets_of(counts), self._made(columns, counts)
        gaps, total = np.unique(edges[rows.gaps]), edges.item(-1)
        sources = RowSources.of(rows.runs)
        if not total:
            yield from only_gaps(gaps)
            return
        others = {name: column for name, column in columns.items() if name not in self._named}
        first = make(0, edges.searchsorted([0], "right") - 1)
        step = max(1, BATCH_BYTES // (8 + sum(map(widest_row, [*others.values(), *first.values()]))))
        for start in range(0, total, step):
            stop = min(total, start + step)
            owners = edges.searchsorted(np.arange(start, stop), "right") - 1
            repeated = {name: take_column(column, owners) for name, column in others.items()}
            runs = sources.take(owners)
            yield Rows(
                batch_of(columns | repeated | make(start, owners)), runs, gaps_within(gaps, start, stop)
            )


class ExplodeReader(_RowByRow[Explode]):
    @property
    def _named(self) -> tuple[str, ...]:
        return self._how.names

    def _check_types(self, kinds: dict[str, Type]) -> None:
        if len(lengths := self._lengths(kinds) - {None}) > 1:
            sizes = " and ".join(map(str, sorted(filter(None, lengths))))
            raise StepError(
                f"the arrays in {some_of(self._named)} have {sizes} slices: explode those of one length"
            )

    def _lengths(self, kinds: dict[str, Type]) -> set[int | None]:
        parts = (kind for name in self._named for kind in slices.array_kinds(name, kinds[name]))
        return {kind.shape[0] if isinstance(kind, Tensor) else None for kind in parts}

    def _fixed_count(self, kinds: dict[str, Type]) -> int | None:
        return None if None in (lengths := self._lengths(kinds)) else lengths.pop()

    def _counts(self, columns: dict[str, pa.Array]) -> Integers:
        return slices.leading_axes({name: columns[name] for name in self._named}, 1)[:, 0]

    def _made(self, columns: dict[str, pa.Array], counts: Integers) -> _Maker:
        every = {name: slices.slices_of(name, columns[name], counts) for name in self._named}
        return lambda start, owners: {name: every[name].slice(start, len(owners)) for name in every}


class PatchReader(_RowByRow[Patches]):
    @property
    def _named(self) -> tuple[str, ...]:
        return (self._how.name,)

    def _check_types(self, kinds: dict[str, Type]) -> None:
        slices.check_patches(self._how, kinds)

    def _try_on(self, files: Sequence[tuple[InputFile, Cut]], decision: bytes) -> None:
        for file, cut in files:
            count = self._fixed_count(dict(cut.schema.fields))
            if count or (count is None and self._first_rows(file, cut, decision)):
                return
        raise UsageError(slices.no_patch_fits(self._how))

    def _fixed_count(self, kinds: dict[str, Type]) -> int | None:
        return slices.fixed_tile_count(self._how, kinds[self._how.name])

    def _counts(self, columns: dict[str, pa.Array]) -> Integers:
        return slices.tile_counts(self._how, columns[self._how.name])

    def _made(self, columns: dict[str, pa.Array], counts: Integers) -> _Maker:
        edges, column = offsets_of(counts), columns[self._how.name]
        return lambda start, owners: slices.cut_tiles(
            self._how, column, owners, np.arange(start, start + len(owners)) - edges[owners]
        )
