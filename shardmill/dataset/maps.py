"""Memory maps of uncompressed Arrow parts. They hold no file open."""

import numpy as np
import pyarrow as pa

from shardmill.dataset.table import Columns, Table
from shardmill.storage.arrays import Integers

_READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)
_MOST_BATCHES = 16_384


class Maps:
    """Only ever grows, so an address from it is good for as long as it lives, whatever other threads do."""

    def __init__(self, table: Table, most_parts: int) -> None:
        self._table, self._most_parts = table, most_parts
        self._memory: dict[int, pa.Buffer] = {}
        self._readers: dict[int, pa.RecordBatchFileReader] = {}
        self._batches: dict[tuple[int, Columns], pa.RecordBatch] = {}
        self._addresses = np.zeros(len(table.parts), np.int64)

    @property
    def is_full(self) -> bool:
        return len(self._memory) > self._most_parts or len(self._batches) > _MOST_BATCHES

    def memory(self, part: int) -> pa.Buffer:
        if part not in self._memory:
            snapshot, file = self._table.parts[part][0], self._table.parts[part][1].file
            with snapshot.reading(file.path), pa.memory_map(f"{snapshot.location}/{file.path}") as mapped:
                if mapped.size() != file.nbytes:
                    raise ValueError(f"it has {mapped.size():,} bytes instead of {file.nbytes:,}")
                self._memory.setdefault(part, mapped.read_buffer())
        return self._memory[part]

    def addresses(self, parts: Integers) -> Integers:
        """Where each of the parts begins."""
        found = self._addresses[parts]
        if found.all():
            return found
        for part in set(parts[found == 0].tolist()):
            self._addresses[part] = self.memory(part).address
        return self._addresses[parts]

    def parse(self, block: int, columns: Columns) -> pa.RecordBatch:
        part = self._table.blocks.parts.item(block)
        memory, (snapshot, stored) = self.memory(part), self._table.parts[part]
        with snapshot.reading(stored.file.path):
            # Taken out while in use, as a reader serves one thread at a time.
            reader = self._readers.pop(part, None) or pa.ipc.open_file(memory, options=_READ_OPTIONS)
            batch = reader.get_batch(self._table.blocks.numbers.item(block))
            if len(stored.batch_rows) > 1:
                self._readers[part] = reader
            return self._table.checked(batch, block).select(snapshot.held(columns))

    def batch(self, block: int, columns: Columns) -> pa.RecordBatch:
        """Like `parse`, but kept for the next call."""
        if (found := self._batches.get((block, columns))) is None:
            found = self._batches[block, columns] = self.parse(block, columns)
        return found
