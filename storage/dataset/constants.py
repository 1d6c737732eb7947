"""Values that belong to a whole source, stored once in a file beside the part that first mentions it.

Each can have any type, so each is a one-row Arrow IPC stream in a binary column.
"""

import contextlib
from collections.abc import Container, Iterator

import pyarrow as pa

from shardmill.storage.columns.encode import binaries, texts
from shardmill.storage.dataset.manifest import Encoding, PartFile
from shardmill.storage.dataset.parts import PartWriter
from shardmill.storage.stores import Store

_SCHEMA = pa.schema({"source": pa.large_string(), "name": pa.large_string(), "value": pa.large_binary()})
_ENCODING = Encoding("arrow", "lz4", "arrow")
_VALUE_OPTIONS = pa.ipc.IpcWriteOptions(allow_64bit=True)
_BATCH_BYTES = 1 << 20


class ConstantWriter(contextlib.ExitStack):
    """Writes the constants of one part. It creates no file if there are none."""

    def __init__(self, store: Store, key: str) -> None:
        super().__init__()
        self._writer = PartWriter(store, key, _SCHEMA, _ENCODING)
        self._held: list[tuple[str, str, bytes]] = []
        self._held_bytes = 0

    def add(self, source: str, name: str, value: pa.Array) -> None:
        batch = pa.RecordBatch.from_arrays([value], ["value"])
        target = pa.BufferOutputStream()
        with pa.ipc.new_stream(target, batch.schema, options=_VALUE_OPTIONS) as stream:
            stream.write_batch(batch)
        self._held_bytes += target.tell()
        self._held.append((source, name, target.getvalue().to_pybytes()))
        if self._held_bytes >= _BATCH_BYTES:
            self._flush()

    def _flush(self) -> None:
        if not self._writer.batch_rows:
            self.enter_context(self._writer)
        sources, names, values = zip(*self._held, strict=True)
        self._writer.write(
            pa.RecordBatch.from_arrays([texts(sources), texts(names), binaries(values)], schema=_SCHEMA)
        )
        self._held, self._held_bytes = [], 0

    def finish(self) -> PartFile | None:
        if self._held:
            self._flush()
        self.close()
        return self._writer.file if self._writer.batch_rows else None


def read_constants(
    store: Store, file: PartFile, sources: Container[str]
) -> Iterator[tuple[str, str, pa.Array]]:
    """Yield the source, name and one-row value of each constant of these sources."""
    with store.open(file.path) as blob, blob.arrow_file() as stream:
        reader = pa.ipc.open_file(stream)
        for batch in map(reader.get_batch, range(reader.num_record_batches)):
            for row, source in enumerate(batch["source"].to_pylist()):
                if source in sources:
                    value = pa.ipc.open_stream(batch["value"][row].as_py()).read_next_batch()[0]
                    yield source, batch["name"][row].as_py(), value
