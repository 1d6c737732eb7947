"""Memory maps of uncompressed Arrow parts. They hold no file open."""

import math

import numpy as np
import pyarrow as pa

from shardmill.dataset.table import Columns, Table
from shardmill.storage.columns.arrays import Integers

_READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)
_MOST_ARRAYS = 1 << 16  # Parsed and kept. They copy no data, but describing each takes about 1 kB.


class Maps:
    """It unmaps nothing, so an address from it is good while it lives, whatever other threads do."""

    def __init__(self, table: Table, most_parts: int, most_bytes: float = math.inf) -> None:
        self._table, self._most_parts = table, most_parts
        self._bytes_left = most_bytes  # Pages that were read count as the process's memory until unmapped.
        self._memory: dict[int, pa.Buffer] = {}
        self._readers: dict[int, pa.RecordBatchFileReader] = {}
        self._batches: dict[tuple[int, Columns | None], pa.RecordBatch] = {}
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
        """Where each of the parts begins."""
        found = self._addresses[parts]
        if found.all():
            return found
        for part in set(parts[found == 0].tolist()):
            self._addresses[part] = self.memory(part).address
        return self._addresses[parts]

    def batch(self, block: int, columns: Columns | None = None) -> pa.RecordBatch:
        """A block as stored: those of the columns that it has, or all with their offsets unchecked."""
        if (found := self._batches.get((block, columns))) is not None:
            return found
        if columns is None:
            found = self._parse(block)
        else:
            snapshot, part = self._table.parts[self._table.blocks.parts.item(block)]
            found = self.batch(block).select(snapshot.held(columns))
            with snapshot.reading(part.file.path):
                snapshot.check_offsets(found)
        if self._arrays > _MOST_ARRAYS:
            self._batches, self._arrays = {}, 0
        self._batches[block, columns] = found
        self._arrays += found.num_columns
        return found

    def _parse(self, block: int) -> pa.RecordBatch:
        part = self._table.blocks.parts.item(block)
        memory, (snapshot, stored) = self.memory(part), self._table.parts[part]
        with snapshot.reading(stored.file.path):
            # Taken out while in use, as a reader serves one thread at a time.
            if (reader := self._readers.pop(part, None)) is None:
                reader = pa.ipc.open_file(memory, options=_READ_OPTIONS)
                if reader.schema != snapshot.arrow_schema:
                    raise ValueError("it does not have the dataset's schema")
            batch = reader.get_batch(self._table.blocks.numbers.item(block))
            self._bytes_left -= stored.file.nbytes / len(stored.batch_rows)
            if len(stored.batch_rows) > 1:
                self._readers[part] = reader
            return self._table.checked(batch, block)
