"""Read any rows of a table, as Arrow or as NumPy."""

import functools
import itertools
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.batching.streams import map_ahead
from shardmill.dataset.cache import Cache
from shardmill.dataset.extents import Runs
from shardmill.dataset.gather import Gatherer
from shardmill.dataset.maps import Maps
from shardmill.dataset.paging import DiskWatch
from shardmill.dataset.remote import RemotePart
from shardmill.dataset.table import Columns, Rows, Table, as_array, cut, locate
from shardmill.storage.columns.arrays import Integers, wrap
from shardmill.storage.columns.batches import join
from shardmill.storage.columns.decode import Values, to_numpy
from shardmill.storage.columns.types import NULL, SOURCE_COLUMN, Enum, Record, Scalar, Tensor, Type
from shardmill.storage.dataset.parts import ROW_GROUP_BYTES, decode_batches, read_batches
from shardmill.storage.stores import is_url
from shardmill.tasks.readers.base import BATCH_BYTES

THREADS = min(8, os.cpu_count() or 1)
_REMOTE_BYTES = 64 << 20  # Asked of an object store at once, as each request mostly waits.
_LEAST_REMOTE_THREADS = 8
_MOST_REMOTE_PARTS = 1024  # Whose footers are kept.
_SHORT_BYTES = 4 << 20  # The system's own read-ahead serves a longer range well.
_MOST_RUNS = 1 << 14  # To ask for more, one by one, takes longer than to read what lies between them.
_MOST_MAPS = 4096  # Kept between reads.
_MOST_MAPS_AT_ONCE = 16_384  # For one read. Linux allows a process 65,530.
_ONE_PASS_BYTES = 32 << 20
_CACHE_BYTES = 64 << 20
_SLICES_PER_TAKE = 8  # What one call of Arrow's `take` costs, in slices of one row.


class RowFetcher:
    """Reads any rows of a table. It keeps what it has mapped or decoded, within bounds."""

    def __init__(self, table: Table, is_one_pass: bool = False, shared: Cache | None = None) -> None:
        """With `is_one_pass`, parts are let go soon. With `shared`, processes pass on decoded blocks."""
        self.table, self._is_one_pass, self._shared = table, is_one_pass, shared
        self._maps: Maps | None = None
        self._gatherer = functools.lru_cache(maxsize=16)(functools.partial(Gatherer, table))
        self._remote = functools.lru_cache(_MOST_REMOTE_PARTS)(functools.partial(RemotePart, table))
        self._decoded = _Recent(0 if is_one_pass else _CACHE_BYTES)
        self._disk, self._next_row = DiskWatch(), -1
        is_parquet = any(snapshot.encoding.format == "parquet" for snapshot in table.snapshots)
        self._block_bytes = ROW_GROUP_BYTES if is_parquet else BATCH_BYTES
        remote_threads = max(_LEAST_REMOTE_THREADS, _REMOTE_BYTES // self._block_bytes)
        self._threads = remote_threads if table.is_remote else THREADS

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.table, self._is_one_pass)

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

    def read_ahead(self, rows: Rows, columns: Columns, *, whole_blocks: bool = False) -> None:
        """If mapped rows are about to come from the disk, ask for all of their bytes at once.

        With `whole_blocks`, that is all from the first row to the last in each block.
        """
        if not (self.table.is_mapped and len(rows) and self._disk.is_cold()) or not self._can_map(rows):
            return
        if isinstance(rows, range):
            follows, self._next_row = rows.start == self._next_row, rows.stop
            if follows or self._is_one_pass or len(rows) > self.rows_in(_SHORT_BYTES, columns):
                return
        runs = Runs.of(as_array(rows), self.table.blocks.edges, whole_blocks)
        if len(runs.blocks) > _MOST_RUNS:
            runs = Runs.of(as_array(rows), self.table.blocks.edges, bridges_gaps=True)
        maps = self._current_maps()
        served = self._gatherer(columns).will_read(maps, runs)
        if rest := tuple(name for name in columns if name not in (*served, *self.table.listed_columns)):
            maps.will_read(runs, rest)

    def numpy(self, rows: Rows, columns: Columns) -> dict[str, Values]:
        """Read rows as NumPy arrays. A range may come as read-only views. Other rows are always a copy."""
        found: dict[str, Values] = {}
        if self.table.is_mapped and len(rows) and self._can_map(rows):
            found = self._gatherer(columns).read(self._current_maps(), rows)
        if SOURCE_COLUMN in columns and self.table.listed_columns:
            found[SOURCE_COLUMN] = self.table.sources.names[self.table.sources.codes_of(rows)]
        if rest := tuple(name for name in columns if name not in found):
            for name, column in zip(rest, self.arrow(rows, rest).columns, strict=True):
                found[name] = to_numpy(column, self.table.kinds[name])
        return {name: found[name] for name in columns}

    def arrow(self, rows: Rows, columns: Columns) -> pa.RecordBatch:
        """Read rows as one record batch, in the table's types."""
        if not len(rows):
            schema = self.table.arrow_schema(columns)
            return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)
        if SOURCE_COLUMN in columns and self.table.listed_columns:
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
            for at in range(0, len(rows), step):
                self.read_ahead(rows[at : at + step], columns)
                yield self.arrow(rows[at : at + step], columns)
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

    def hold(self, rows: Rows, columns: Columns) -> list[pa.RecordBatch]:
        """Read ascending rows, a piece for each block. The pieces are not to be changed."""

        def read(piece: Rows) -> pa.RecordBatch:
            if piece[-1] - piece[0] >= len(piece):
                return self.arrow(piece, columns)
            return next(self.scan(range(piece[0], piece[-1] + 1), columns))

        pieces = cut(rows, self.table.blocks.edges)
        # Processes that began with the same block would only wait for each other.
        order = np.random.default_rng().permutation(len(pieces)) if self._shared else np.arange(len(pieces))
        batches = list(map_ahead(read, [pieces[at] for at in order], len(pieces), self._threads))
        return [batches[at] for at in order.argsort()]

    def row_bytes(self, columns: Columns) -> float:
        """About what a row decodes to. Where rows vary in size, each block counts as full."""
        width = sum(_width(self.table.kinds[name]) for name in columns)
        if math.isfinite(width):
            return width
        full = len(self.table.blocks.parts) * self._block_bytes
        return max(full, sum(snapshot.nbytes for snapshot in self.table.snapshots)) / max(1, self.table.rows)

    def rows_in(self, nbytes: int, columns: Columns) -> int:
        return max(1, int(nbytes / (self.row_bytes(columns) + 8)))  # Each row also has a number.

    def _take(self, rows: Integers, columns: Columns) -> pa.RecordBatch:
        """Read scattered rows. Types are widened last, as widening a block would copy all of it."""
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
        missing = [block for block in blocks if known[block] is None]
        depth = self._threads if len(missing) > 1 else 0
        fresh = map_ahead(functools.partial(self._load, columns), missing, depth, self._threads)
        return (next(fresh) if known[block] is None else known[block] for block in blocks)

    def _load(self, columns: Columns, block: int) -> pa.RecordBatch:
        if self._shared:
            key = self.table.snapshot_of(block).identity, block, columns
            stream = self._shared.get(key, lambda: _serialised(self._decode(columns, block)))
            batch = pa.ipc.open_stream(stream).read_next_batch()
        else:
            batch = self._decode(columns, block)
        self._decoded.put((block, columns), batch)
        return batch

    def _decode(self, columns: Columns, block: int) -> pa.RecordBatch:
        part, numbers = self.table.blocks.parts.item(block), [self.table.blocks.numbers.item(block)]
        snapshot, path = self.table.parts[part][0], self.table.parts[part][1].file.path
        with snapshot.reading(path):
            if is_url(snapshot.location):
                is_parquet = snapshot.encoding.format == "parquet"
                (batch,) = decode_batches(
                    self._remote(part).open(), is_parquet, numbers, snapshot.held(columns)
                )
            else:
                (batch,) = read_batches(snapshot.store, path, numbers, snapshot.held(columns))
            snapshot.check_offsets(self.table.checked(batch, block))
        return batch


def _serialised(batch: pa.RecordBatch) -> pa.Buffer:
    target = pa.BufferOutputStream()
    with pa.ipc.new_stream(target, batch.schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True)) as writer:
        writer.write_batch(batch)
    return target.getvalue()


class _Recent:
    """Keeps decoded blocks: those added last, up to about `nbytes`, and as many before them."""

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
