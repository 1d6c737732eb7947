"""Read any rows of a table, as Arrow or as NumPy."""

import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.dataset.gather import Gatherer
from shardmill.dataset.maps import Maps
from shardmill.dataset.streams import PIECE_BYTES, map_ahead
from shardmill.dataset.table import Columns, Rows, Table, cut, locate
from shardmill.storage.columns.arrays import Integers, wrap
from shardmill.storage.columns.batches import join, join_small
from shardmill.storage.columns.decode import Values, to_numpy
from shardmill.storage.columns.types import NULL, SOURCE_COLUMN, Enum, Record, Scalar, Tensor, Type
from shardmill.storage.dataset.parts import ROW_GROUP_BYTES, read_batches
from shardmill.tasks.readers.base import BATCH_BYTES

THREADS = min(8, os.cpu_count() or 1)
_REMOTE_THREADS = 8  # They mostly wait.
_MOST_MAPS = 4096  # Kept between reads.
_MOST_MAPS_AT_ONCE = 16_384  # For one read. Linux allows a process 65,530.
_ONE_PASS_BYTES = 32 << 20
_CACHE_BYTES = 64 << 20
_SLICES_PER_TAKE = 8  # What one call of Arrow's `take` costs, in slices of one row.


class RowFetcher:
    """Keeps what it has mapped or decoded, within bounds. It has no lock, so a fork cannot leave one held."""

    def __init__(self, table: Table, is_one_pass: bool = False) -> None:
        """A reader for one pass lets go of each part soon after reading it."""
        self.table, self._is_one_pass = table, is_one_pass
        self._threads = _REMOTE_THREADS if table.is_remote else THREADS
        self._maps: Maps | None = None
        self._gatherer = functools.lru_cache(maxsize=16)(functools.partial(Gatherer, table))
        self._decoded = _Recent(0 if is_one_pass else _CACHE_BYTES)

    def __reduce__(self) -> tuple[Any, ...]:
        return RowFetcher, (self.table, self._is_one_pass)

    def _current_maps(self) -> Maps:
        if (maps := self._maps) is None or maps.is_full:
            limits = (1, _ONE_PASS_BYTES) if self._is_one_pass else (_MOST_MAPS, math.inf)
            maps = self._maps = Maps(self.table, *limits)
        return maps

    def _can_map(self, rows: Rows) -> bool:
        """Whether all the parts that hold these rows may be mapped at once."""
        if min(len(rows), len(self.table.parts)) <= _MOST_MAPS_AT_ONCE:
            return True
        return len(cut(rows, self.table.part_edges)) <= _MOST_MAPS_AT_ONCE

    def numpy(self, rows: Rows, columns: Columns) -> dict[str, Values]:
        """A range may come as read-only views. Other rows are always a copy."""
        found: dict[str, Values] = {}
        if self.table.is_mapped and len(rows) and self._can_map(rows):
            found = self._gatherer(columns).read(self._current_maps(), rows)
        if SOURCE_COLUMN in columns:
            found[SOURCE_COLUMN] = self.table.sources.names[self.table.sources.codes_of(rows)]
        if rest := tuple(name for name in columns if name not in found):
            for name, column in zip(rest, self.arrow(rows, rest).columns, strict=True):
                found[name] = to_numpy(column, self.table.kinds[name])
        return {name: found[name] for name in columns}

    def arrow(self, rows: Rows, columns: Columns) -> pa.RecordBatch:
        if not len(rows):
            schema = self.table.arrow_schema(columns)
            return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)
        if SOURCE_COLUMN in columns:
            # Making this column is far quicker than uniting the parts' dictionaries.
            place = columns.index(SOURCE_COLUMN)
            origin, others = self.table.sources.column(rows), columns[:place] + columns[place + 1 :]
            if not others:
                return pa.RecordBatch.from_arrays([origin], [SOURCE_COLUMN])
            return self.arrow(rows, others).add_column(place, SOURCE_COLUMN, origin)
        if not isinstance(rows, range):
            return self._take(rows, columns)
        # Decoded blocks are kept and can be written to, so the caller gets a copy.
        return (join if self.table.is_mapped else pa.concat_batches)(list(self.scan(rows, columns)))

    def scan(self, rows: Rows, columns: Columns) -> Iterator[pa.RecordBatch]:
        """The rows in order, a block or so at a time."""
        if not isinstance(rows, range):
            step = self.rows_in(ROW_GROUP_BYTES if self.table.is_mapped else _CACHE_BYTES, columns)
            yield from (self.arrow(rows[at : at + step], columns) for at in range(0, len(rows), step))
            return
        overlaps, row = list(self.table.blocks.overlaps(rows)), rows.start
        may_be_renamed = SOURCE_COLUMN in columns and len(self.table.snapshots) > 1
        blocks = self._blocks([block for block, _, _ in overlaps], columns)
        for (_, first, count), block in zip(overlaps, blocks, strict=True):
            batch = self.table.fit(block.slice(first, count), columns)
            if may_be_renamed:
                origin = self.table.sources.column(range(row, row := row + count))
                batch = batch.set_column(columns.index(SOURCE_COLUMN), SOURCE_COLUMN, origin)
            yield batch

    def hold(self, rows: Integers, columns: Columns) -> list[pa.RecordBatch]:
        """Ascending rows in pieces of a few megabytes. To join them all would need twice the memory."""
        pieces = cut(rows, self.table.blocks.edges)
        read = map_ahead(functools.partial(self.arrow, columns=columns), pieces, self._threads, self._threads)
        return list(join_small(read, PIECE_BYTES))

    def row_bytes(self, columns: Columns) -> float:
        """About what a row decodes to. Where rows vary in size, each block counts as full."""
        width = sum(_width(self.table.kinds[name]) for name in columns)
        if math.isfinite(width):
            return width
        is_parquet = any(snapshot.encoding.format == "parquet" for snapshot in self.table.snapshots)
        full = len(self.table.blocks.parts) * (ROW_GROUP_BYTES if is_parquet else BATCH_BYTES)
        return max(full, sum(snapshot.nbytes for snapshot in self.table.snapshots)) / max(1, self.table.rows)

    def rows_in(self, nbytes: int, columns: Columns) -> int:
        return max(1, int(nbytes / (self.row_bytes(columns) + 8)))  # Each row also has a number.

    def _take(self, rows: Integers, columns: Columns) -> pa.RecordBatch:
        """Rows are picked before their types are widened, which would copy a whole block for each."""
        table = self.table
        held = locate(table.blocks.edges, rows)
        within, order = rows - table.blocks.edges[held], held.argsort(kind="stable")
        distinct, starts = np.unique(held[order], return_index=True)
        blocks = distinct.tolist()
        batches = zip(blocks, self._blocks(blocks, columns), strict=True)
        if table.is_mapped and len(rows) <= min(len(blocks) * _SLICES_PER_TAKE, _MOST_MAPS_AT_ONCE):
            if len(table.snapshots) == 1:
                order = np.arange(len(rows))  # Slices can be joined in any order.
            by_block, places = dict(batches), zip(held[order].tolist(), within[order].tolist(), strict=True)
            pieces = ((block, by_block[block].slice(row, 1)) for block, row in places)
            unite = pa.concat_batches
        else:
            inner, edges = wrap(within[order]), itertools.pairwise([*starts.tolist(), len(rows)])
            groups = zip(batches, edges, strict=True)
            pieces, unite = (
                ((block, batch.take(inner.slice(a, b - a))) for (block, batch), (a, b) in groups),
                join,
            )
        runs = itertools.groupby(pieces, lambda piece: table.snapshot_of(piece[0]))
        taken = join([table.fit(unite([piece for _, piece in run]), columns) for _, run in runs])
        return taken if (order[:-1] < order[1:]).all() else taken.take(wrap(order.argsort()))

    def _blocks(self, blocks: list[int], columns: Columns) -> Iterator[pa.RecordBatch]:
        if self.table.is_mapped:
            views = (self._current_maps().batch(block, columns) for block in blocks)
            if self._can_map(self.table.blocks.edges[blocks]):
                return views
            return (view.copy_to(pa.default_cpu_memory_manager()) for view in views)
        known = {block: self._decoded.get((block, columns)) for block in blocks}
        stretches = list(self._stretches(block for block in blocks if known[block] is None))
        depth = self._threads if len(stretches) > 1 else 0
        decoded = map_ahead(functools.partial(self._decode, columns), stretches, depth, self._threads)
        fresh = itertools.chain.from_iterable(decoded)
        return (next(fresh) if known[block] is None else known[block] for block in blocks)

    def _stretches(self, blocks: Iterable[int]) -> Iterator[list[int]]:
        """Blocks to read with one opening of their part."""
        for part, group in itertools.groupby(blocks, self.table.blocks.parts.item):
            is_parquet = self.table.parts[part][0].encoding.format == "parquet"
            wanted, step = list(group), 1 if is_parquet else ROW_GROUP_BYTES // BATCH_BYTES
            yield from (wanted[start : start + step] for start in range(0, len(wanted), step))

    def _decode(self, columns: Columns, stretch: list[int]) -> list[pa.RecordBatch]:
        snapshot, part = self.table.parts[self.table.blocks.parts[stretch[0]]]
        numbers = self.table.blocks.numbers[stretch].tolist()
        with snapshot.reading(part.file.path):
            read = read_batches(snapshot.store, part.file.path, numbers, snapshot.held(columns))
            batches = list(map(self.table.checked, read, stretch))
            for batch in batches:
                snapshot.check_offsets(batch)
        for block, batch in zip(stretch, batches, strict=True):
            self._decoded.put((block, columns), batch)
        return batches


class _Recent:
    """Decoded blocks: those added last, up to about `nbytes`, and as many before them."""

    def __init__(self, nbytes: int) -> None:
        self._most_bytes, self._young_bytes = nbytes, 0
        self._young: dict[tuple[int, Columns], pa.RecordBatch] = {}
        self._old = self._young

    def get(self, key: tuple[int, Columns]) -> pa.RecordBatch | None:
        return self._young.get(key, self._old.get(key))

    def put(self, key: tuple[int, Columns], batch: pa.RecordBatch) -> None:
        if self._young_bytes > self._most_bytes:
            self._old, self._young, self._young_bytes = self._young, {}, 0
        self._young[key] = batch
        self._young_bytes += batch.get_total_buffer_size() + 8192


def _width(kind: Type) -> float:
    """The bytes in a row: infinite if there is no telling."""
    if isinstance(kind, Tensor):
        return math.prod(kind.shape) * _width(kind.element)
    if isinstance(kind, Record):
        return sum(_width(field) for _, field in kind.fields)
    if isinstance(kind, Scalar) and pa.types.is_primitive(kind.arrow) and kind != NULL:
        return max(1, kind.arrow.bit_width // 8)
    return 4 if isinstance(kind, Enum) else math.inf
