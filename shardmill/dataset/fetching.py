"""Read any rows of a table, as Arrow or as NumPy."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.batching.streams import THREADS, map_ahead
from shardmill.dataset.addresses import Addresses, Runs, addresses_of, long_runs
from shardmill.dataset.cache import Cache
from shardmill.dataset.gather import Gatherer
from shardmill.dataset.maps import Maps
from shardmill.dataset.paging import DiskWatch, will_need
from shardmill.dataset.remote import RemotePart
from shardmill.dataset.table import Columns, Rows, Table, as_array, cut, interval_of
from shardmill.storage.columns.arrays import Integers, wrap
from shardmill.storage.columns.batches import batch_of, empty_batch, join, take_column
from shardmill.storage.columns.decode import Values, to_numpy
from shardmill.storage.columns.types import NULL, SOURCE_COLUMN, Enum, Record, Scalar, Tensor, Type
from shardmill.storage.dataset.parts import ROW_GROUP_BYTES, decode_batches, read_batches
from shardmill.storage.stores import is_url
from shardmill.tasks.readers.base import BATCH_BYTES

_REMOTE_BYTES = 64 << 20  # Asked of an object store at once, as each request mostly waits.
_LEAST_REMOTE_THREADS = 8
_MOST_REMOTE_PARTS = 1024  # Whose footers are kept.
_SHORT_BYTES = 4 << 20  # The system's own read-ahead serves a longer range well.
_MOST_RUNS = 1 << 14  # To ask for more, one by one, takes longer than to read what lies between them.
_MOST_MAPS = 4096  # Kept between reads.
_MOST_MAPS_AT_ONCE = 16_384  # For one read. Linux allows a process 65,530.
_ONE_PASS_BYTES = 32 << 20
_CACHE_BYTES = 64 << 20


class Found(NamedTuple):
    """Some of the rows that were asked for: their places among those, and where they lie in a column."""

    places: Integers
    column: Addresses
    runs: Runs  # One for each row.


class RowFetcher:
    """Reads any rows of a table. It keeps what it has mapped or decoded, within bounds.

    With `is_one_pass` it keeps little. Through `shared`, processes pass on the blocks that they decode.
    """

    def __init__(self, table: Table, is_one_pass: bool = False, shared: Cache | None = None) -> None:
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
        """Tell whether all the parts that hold these rows may be mapped at once."""
        if min(len(rows), len(self.table.parts)) <= _MOST_MAPS_AT_ONCE:
            return True
        return len(cut(rows, self.table.part_edges)) <= _MOST_MAPS_AT_ONCE

    def is_cold(self) -> bool:
        """Tell whether mapped rows may come from the disk, so that `read_ahead` is worth its cost."""
        return self.table.is_mapped and self._disk.is_cold()

    def read_ahead(self, rows: Rows, columns: Columns, *, whole_blocks: bool = False) -> None:
        """Ask the disk for all the bytes of some mapped rows at once, and do not wait for them.

        With `whole_blocks`, that is all from the first row to the last in each block.
        """
        if not len(rows) or not self._can_map(rows):
            return
        if isinstance(rows, range):
            follows, self._next_row = rows.start == self._next_row, rows.stop
            if follows or self._is_one_pass or len(rows) > self.rows_in(_SHORT_BYTES, columns):
                return
        edges, maps = self.table.blocks.edges, self._current_maps()
        runs = _covering(rows, edges, whole_blocks)
        served = self._gatherer(columns).will_read(maps, runs)
        if rest := tuple(name for name in columns if name not in (*served, *self.table.listed_columns)):
            for alike in cut(rows, self.table.type_edges(rest)):
                runs = _covering(alike, edges, whole_blocks)
                found = maps.columns(runs, rest, is_cold=True).values()
                if extents := [extent for column in found for extent in column.extents(runs)]:
                    will_need(*map(np.concatenate, zip(*extents, strict=True)))

    def numpy(self, rows: Rows, columns: Columns) -> dict[str, Values]:
        """Read rows as NumPy arrays. A range may come as read-only views. Other rows are always a copy."""
        found: dict[str, Values] = {}
        is_gathered = isinstance(rows, range) or long_runs(rows) is None
        if self.table.is_mapped and len(rows) and is_gathered and self._can_map(rows):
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
            return empty_batch(self.table.arrow_schema(columns))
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
        """Yield the rows in order, a block or so at a time."""
        if not isinstance(rows, range):
            step = self.rows_in(ROW_GROUP_BYTES if self.table.is_mapped else _CACHE_BYTES, columns)
            for at in range(0, len(rows), step):
                if self.is_cold():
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
            span, block = range(piece[0], piece[-1] + 1), interval_of(edges, piece[0])
            # A slice saves a copy, but keeps its whole block in memory.
            if len(span) == len(piece) and 2 * len(piece) > edges[block + 1] - edges[block]:
                return next(self.scan(span, columns))
            return self.arrow(piece, columns)

        pieces = cut(rows, edges := self.table.blocks.edges)
        # Processes that began with the same block would only wait for each other.
        order = np.random.default_rng().permutation(len(pieces)) if self._shared else np.arange(len(pieces))
        batches = list(map_ahead(read, [pieces[at] for at in order], len(pieces), self._threads))
        return [batches[at] for at in order.argsort()]

    def row_bytes(self, columns: Columns) -> float:
        """Estimate the decoded size of a row. Where rows vary in size, each block counts as full."""
        width = sum(row_width(self.table.kinds[name]) for name in columns)
        if math.isfinite(width):
            return width
        full = len(self.table.blocks.parts) * self._block_bytes
        return max(full, sum(snapshot.nbytes for snapshot in self.table.snapshots)) / max(1, self.table.rows)

    def rows_in(self, nbytes: int, columns: Columns) -> int:
        return max(1, int(nbytes / (self.row_bytes(columns) + 8)))  # Each row also has a number.

    def find(self, rows: Integers, name: str) -> Iterator[Found]:
        """Find some rows of a column without copying them. Each result is good until the next is taken."""
        table = self.table
        if table.is_mapped and self._can_map(rows) and len(table.type_edges((name,))) == 2:
            maps, runs = self._current_maps(), Runs.of(rows, table.blocks.edges).singly()
            yield Found(np.arange(len(rows)), maps.columns(runs, (name,))[name], runs)
            return
        for places in _grouped(rows, table.blocks.edges):
            first, last = rows[places].min(), rows[places].max()
            column = addresses_of([self.arrow(range(first, last + 1), (name,))[name]])
            yield Found(places, column, Runs(np.zeros_like(places), rows[places] - first))

    def _take(self, rows: Integers, columns: Columns) -> pa.RecordBatch:
        """Read scattered rows. Types are widened last, as widening a block would copy all of it."""
        table, edges = self.table, self.table.blocks.edges
        if table.is_mapped and self._can_map(rows):
            if len(table.snapshots) == 1:
                return self._copy(rows, columns)
            groups = _grouped(rows, table.type_edges(columns))
            pieces = [self._copy(rows[places], columns) for places in groups]
        else:
            groups = _grouped(rows, edges)
            blocks = interval_of(edges, rows[[places[0] for places in groups]]).tolist()
            pieces = [
                table.fit(batch.take(wrap(rows[places] - edges[block])), columns)
                for places, block, batch in zip(groups, blocks, self._blocks(blocks, columns), strict=True)
            ]
        return in_order(pieces, groups)

    def _copy(self, rows: Integers, columns: Columns) -> pa.RecordBatch:
        """Copy mapped rows that are all stored alike."""
        maps, runs = self._current_maps(), Runs.of(rows, self.table.blocks.edges)
        taken = {name: column.take(runs) for name, column in maps.columns(runs, columns).items()}
        return self.table.fit(batch_of(taken), columns)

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


def _covering(rows: Rows, edges: Integers, whole_blocks: bool) -> Runs:
    """Return ascending runs that hold these rows: with `whole_blocks`, or if there are many, one a block."""
    rows = np.sort(as_array(rows))
    breaks = np.diff(rows) > 1
    if whole_blocks or np.count_nonzero(breaks) > _MOST_RUNS:
        breaks = np.diff(interval_of(edges, rows)) > 0
    return Runs.between(rows[np.append(True, breaks)], rows[np.append(breaks, True)] + 1, edges)


def _grouped(rows: Integers, edges: Integers) -> list[Integers]:
    """Return the places among some rows of those in each interval that has any."""
    held = interval_of(edges, rows)
    order = held.argsort(kind="stable")
    return np.split(order, np.flatnonzero(np.diff(held[order])) + 1)


def in_order(pieces: list[pa.RecordBatch], places: list[Integers]) -> pa.RecordBatch:
    """Join batches, and put each of their rows at its place."""
    order, batch = np.concatenate(places), join(pieces)
    if (order[:-1] < order[1:]).all():
        return batch
    return batch_of({name: take_column(batch[name], order.argsort()) for name in batch.schema.names})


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


def row_width(kind: Type) -> float:
    """Return the bytes in a row of a type, or infinity if its rows vary."""
    if isinstance(kind, Tensor):
        return math.prod(kind.shape) * row_width(kind.element)
    if isinstance(kind, Record):
        return sum(row_width(field) for _, field in kind.fields)
    if isinstance(kind, Scalar) and pa.types.is_primitive(kind.arrow) and kind != NULL:
        return max(1, kind.arrow.bit_width // 8)
    return 4 if isinstance(kind, Enum) else math.inf
