"""Memory maps of uncompressed Arrow parts. They hold no file open."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.dataset import footers
from shardmill.dataset.addresses import Addresses, Runs
from shardmill.dataset.offsets import index_buffers
from shardmill.dataset.paging import will_need
from shardmill.dataset.table import Columns, Table
from shardmill.storage.columns.arrays import Integers
from shardmill.storage.columns.types import TensorEncoding, Type

_READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)
_MOST_ARRAYS = 1 << 16  # Parsed and kept. They copy no data, but describing each takes about 1 kB.


class Maps:
    """Maps a table's parts as they are needed, and parses their blocks.

    It unmaps nothing, so an address from it is good while it lives, whatever other threads do.
    """

    def __init__(self, table: Table, most_parts: int, most_bytes: float = math.inf) -> None:
        self._table, self._most_parts = table, most_parts
        self._bytes_left = most_bytes  # Pages that were read count as the process's memory until unmapped.
        self._memory: dict[int, pa.Buffer] = {}
        self._messages: dict[int, NDArray[Any]] = {}
        self._readers: dict[int, pa.RecordBatchFileReader] = {}
        self._batches: dict[tuple[int, Columns | None], pa.RecordBatch] = {}
        self._columns: dict[tuple[str, Type | None, TensorEncoding], Addresses] = {}
        self._arrays = 0
        self._addresses = np.zeros(len(table.parts), np.int64)

    @property
    def is_full(self) -> bool:
        return len(self._memory) > self._most_parts or self._bytes_left < 0

    def memory(self, part: int) -> pa.Buffer:
        if part not in self._memory:
            snapshot, file = self._table.parts[part][0], self._table.parts[part][1].file
            with snapshot.reading(file.path), pa.memory_map(f"{snapshot.location}/{file.path}") as mapped:
                if mapped.size() != file.nbytes:
                    raise ValueError(f"it has {mapped.size():,} bytes instead of {file.nbytes:,}")
                self._memory.setdefault(part, mapped.read_buffer())
        return self._memory[part]

    def addresses(self, parts: Integers) -> Integers:
        """Return the address at which each of the parts begins."""
        found = self._addresses[parts]
        if found.all():
            return found
        for part in set(parts[found == 0].tolist()):
            self._addresses[part] = self.memory(part).address
        return self._addresses[parts]

    def batch(self, block: int, columns: Columns) -> pa.RecordBatch:
        """Return a block as stored, with those of the columns that it has, checked for damage."""
        if (found := self._batches.get((block, columns))) is None:
            snapshot, part = self._table.parts[self._table.blocks.parts.item(block)]
            found = self._unchecked(block, columns)
            with snapshot.reading(part.file.path):
                snapshot.check_offsets(self._table.checked(found, block))
            self._keep(block, columns, found)
        return found

    def header(self, block: int) -> pa.Buffer:
        """Return the bytes that say where a block's buffers lie, counting from the end of these bytes."""
        part = self._table.blocks.parts.item(block)
        start, length, *_ = self._messages_of(part).item(self._table.blocks.numbers.item(block))
        return self.memory(part)[start : start + length]

    def will_parse(self, blocks: Iterable[int]) -> None:
        """Start reading the headers of these blocks from the disk."""
        blocks = list(blocks)
        parts = set(self._table.blocks.parts[blocks].tolist()) - self._messages.keys()
        new = list(map(self.memory, parts))
        _will_need(memory[-footers.TRAILER_BYTES :] for memory in new)
        _will_need(memory[footers.footer_start(memory) :] for memory in new)
        _will_need(map(self.header, blocks))

    def columns(self, runs: Runs, names: Columns, is_cold: bool = False) -> dict[str, Addresses]:
        """Find some columns in the blocks of these runs, which all store them alike.

        Their addresses are good while this object lives.
        """
        snapshot, found = self._table.snapshot_of(runs.blocks.item(0)), {}
        for name in snapshot.held(names):
            if (key := (name, snapshot.kinds.get(name), snapshot.encoding.tensors)) not in self._columns:
                arrow = snapshot.arrow_schema.field(name).type
                self._columns.setdefault(key, Addresses(arrow, len(self._table.blocks.parts)))
            found[name] = self._columns[key]
        new = {block for each in found.values() for block in runs.blocks[~each.known[runs.blocks]].tolist()}
        if is_cold:
            self.will_parse(new)
            # Checking a block reads all of its offsets.
            arrays = (array for block in new for array in self._unchecked(block, names).columns)
            _will_need(buffer for each in arrays for buffer in index_buffers(each.type, iter(each.buffers())))
        for block in new:
            batch, memory = self.batch(block, names), self.memory(self._table.blocks.parts.item(block))
            for name, addresses in found.items():
                addresses.add(block, batch[name], memory)
        return found

    def _keep(self, block: int, columns: Columns | None, batch: pa.RecordBatch) -> None:
        if self._arrays > _MOST_ARRAYS:
            self._batches, self._arrays = {}, 0
        self._batches[block, columns] = batch
        self._arrays += batch.num_columns

    def _unchecked(self, block: int, columns: Columns) -> pa.RecordBatch:
        part = self._table.blocks.parts.item(block)
        snapshot, stored = self._table.parts[part]
        if (whole := self._batches.get((block, None))) is None:
            with snapshot.reading(stored.file.path):
                # Taken out while in use, as a reader serves one thread at a time.
                reader = self._readers.pop(part, None) or self._open(part)
                whole = reader.get_batch(self._table.blocks.numbers.item(block))
            if len(stored.batch_rows) > 1:
                self._readers[part] = reader
            self.count_as_read(block)
            self._keep(block, None, whole)
        return whole.select(snapshot.held(columns))

    def count_as_read(self, block: int) -> None:
        """Count a block's bytes towards `most_bytes`."""
        stored = self._table.parts[self._table.blocks.parts.item(block)][1]
        self._bytes_left -= stored.file.nbytes / len(stored.batch_rows)

    def _open(self, part: int) -> pa.RecordBatchFileReader:
        reader = pa.ipc.open_file(self.memory(part), options=_READ_OPTIONS)
        if reader.schema != self._table.parts[part][0].arrow_schema:
            raise ValueError("it does not have the dataset's schema")
        return reader

    def _messages_of(self, part: int) -> NDArray[Any]:
        if part not in self._messages:
            memory, (snapshot, stored) = self.memory(part), self._table.parts[part]
            with snapshot.reading(stored.file.path):
                self._readers[part] = self._open(part)
                dictionaries, batches = footers.messages(memory)
                if len(batches) < len(stored.batch_rows):
                    raise ValueError(f"it has {len(batches):,} batches instead of {len(stored.batch_rows):,}")
            _will_need(
                memory[start : start + header + body] for start, header, _, body in dictionaries.tolist()
            )
            self._messages[part] = batches
        return self._messages[part]


def _will_need(buffers: Iterable[pa.Buffer]) -> None:
    if ranges := [(buffer.address, buffer.address + buffer.size) for buffer in buffers]:
        will_need(*zip(*ranges, strict=True))
