"""One shard as an export's sink sees it: rows in the sink's own types, and a place to stage files."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator

import pyarrow as pa

from shardmill.storage.columns.batches import join_small
from shardmill.storage.columns.conform import conform_batch
from shardmill.storage.columns.encode import texts
from shardmill.storage.columns.types import SOURCE_COLUMN, Schema, TensorEncoding
from shardmill.storage.stores import Store, Writable, is_url
from shardmill.tasks.readers.base import BATCH_BYTES, Constant, Rows
from shardmill.tasks.readers.row_sources import RowSources
from shardmill.tasks.sinks.export.constants import constant_line
from shardmill.tasks.sinks.shard_rows import ShardRows

SPLIT_COLUMN = "_split"


class Staging:
    """A hidden folder whose files the commit moves into sight. Any others are then deleted."""

    def __init__(self, store: Store, folder: str) -> None:
        self.store, self.folder = store, folder
        self.files: dict[str, int] = {}  # The key and size of each file so far.

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[Writable]:
        """Stream a file in."""
        with self.store.create(self.key(name)) as target:
            yield target
        self.add(name)

    @contextlib.contextmanager
    def path(self, name: str) -> Iterator[str]:
        """Give a local path to write a file at, for a library that needs one."""
        if is_url(self.store.location):
            with tempfile.TemporaryDirectory(prefix="shardmill-") as scratch:
                yield (path := os.path.join(scratch, name))
                with open(path, "rb") as file, self.create(name) as target:
                    shutil.copyfileobj(file, target)
            return
        path = f"{self.store.location}/{self.key(name)}"
        os.makedirs(os.path.dirname(path), exist_ok=True)
        yield path
        self.add(name, flush=True)

    def add(self, name: str, *, flush: bool = False) -> None:
        """Record a file that is in the folder. With `flush`, first make it durable."""
        with self.store.open(self.key(name)) as blob:
            self.files[self.key(name)] = blob.size
            if flush and blob.path:
                with open(blob.path, "rb") as file:
                    os.fsync(file.fileno())

    def key(self, name: str) -> str:
        """Return a staged file's key in the store."""
        return f"{self.folder}/{name}"


class ExportShard:
    """The rows of one shard, which can be read once.

    Attributes:
        id: The same for every attempt at these rows, and for no other shard.
        name: Unique to this attempt.
        split: The split that the rows belong to, or "".
        schema: The columns as the sink stores them, with any `_source` and `_split` after the others.
        staging: Where to write the shard's files.
    """

    def __init__(
        self,
        name: str,
        split: str,
        rows: ShardRows,
        schema: Schema,
        tensors: TensorEncoding,
        staging: Staging,
    ) -> None:
        self.id, self.name, self.split = name.partition("-")[0], name, split
        self.schema, self.staging = schema, staging
        self._rows, self._tensors = rows, tensors
        self.constants = Staging(staging.store, staging.folder)
        self.rows = self.nbytes = 0
        self.is_read = False
        self.error: Exception | None = None  # From reading. The sink's library may hide it in its own.

    def batches(self, nbytes: int = BATCH_BYTES) -> Iterator[pa.RecordBatch]:
        """Yield the rows in order, in batches of about `nbytes`."""
        try:
            with contextlib.ExitStack() as stack:
                opened: list[Writable] = []

                def keep(constant: Constant) -> None:
                    if not opened:
                        opened.append(stack.enter_context(self.constants.create("constants.jsonl")))
                    opened[0].write(constant_line(constant))

                for batch in join_small(map(self._stored, self._rows.rows(keep)), nbytes):
                    yield batch
                    self.rows, self.nbytes = self.rows + len(batch), self.nbytes + batch.nbytes
                    self._rows.watcher.wrote(self.rows, self.nbytes)
        except Exception as error:
            self.error = error
            raise
        self.is_read = True

    def _stored(self, rows: Rows) -> pa.RecordBatch:
        sources = RowSources.of(rows.runs).column()
        batch = rows.batch.append_column(SOURCE_COLUMN, sources.dictionary.take(sources.indices))
        if self.split and SPLIT_COLUMN not in batch.schema.names:
            batch = batch.append_column(SPLIT_COLUMN, pa.repeat(texts([self.split])[0], len(batch)))
        return conform_batch(batch, self.schema, self._tensors)  # It drops what the schema lacks.
