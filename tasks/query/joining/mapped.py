"""Write a table that every worker maps into memory, and take rows from it in any order.

The pages of a large one are given back as soon as they have been read, so memory does not grow with it.
"""

import mmap
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from shardmill.storage.columns.arrays import Integers, offsets_of
from shardmill.storage.columns.batches import join, join_small, take_column
from shardmill.storage.dataset.manifest import Encoding
from shardmill.storage.dataset.parts import PartWriter
from shardmill.storage.stores import Store
from shardmill.tasks.query.columns import divided, take_rows
from shardmill.tasks.query.reordering.orders import order_of_words

_BLOCK_BYTES = 8 << 20
_RESIDENT_BYTES = 8 << 20  # A file up to this size stays in memory.


def store_table(store: Store, key: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    """Write batches as a file that `MappedTable` opens."""
    with PartWriter(store, key, schema, Encoding("arrow", "none", "arrow")) as writer:
        for batch in join_small(batches, _BLOCK_BYTES):
            writer.write(batch)


class MappedTable:
    """An Arrow file, read a block at a time. One in an object store is downloaded first."""

    def __init__(self, store: Store, key: str) -> None:
        with (
            store.open(key) as blob,
            open(blob.path, "rb") if blob.path else tempfile.TemporaryFile() as file,
        ):
            if not blob.path:
                file.writelines(blob.blocks())
                file.flush()
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.is_resident = len(self._map) <= _RESIDENT_BYTES
        reader = pa.ipc.open_file(pa.py_buffer(self._map))
        self._blocks: list[pa.RecordBatch] = []
        for number in range(reader.num_record_batches):
            self._blocks.append(reader.get_batch(number))
            self._release()
        self.edges = offsets_of(np.array(list(map(len, self._blocks))))
        self.row_bytes = len(self._map) // max(1, len(self))

    def __len__(self) -> int:
        return int(self.edges[-1])

    def _release(self) -> None:
        if not self.is_resident:
            self._map.madvise(mmap.MADV_DONTNEED)

    def blocks(self, numbers: Iterable[int] | None = None) -> Iterator[pa.RecordBatch]:
        """Yield these blocks, or all. The pages of each are given back when the next is asked for."""
        for number in range(len(self._blocks)) if numbers is None else numbers:
            yield self._blocks[number]
            self._release()

    def take(self, rows: Integers, names: Iterable[str]) -> list[pa.Array]:
        """Return these columns of these rows, of which there must be at least one."""
        if len(self._blocks) == 1:
            return [take_column(self._blocks[0][name], rows) for name in names]
        names, order = list(names), order_of_words(rows.view(np.uint64))
        wanted = dict(divided(rows[order], self.edges))
        pairs = zip(self.blocks(wanted), wanted.values(), strict=True)
        ascending = join([take_rows(block.select(names), within) for block, within in pairs])
        back = np.empty_like(rows)
        back[order] = np.arange(len(rows))
        return list(take_rows(ascending, back).columns)
