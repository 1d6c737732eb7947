"""Write and read the files that hold rows: Arrow IPC or Parquet, checksummed as they are written."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import pyarrow as pa
import xxhash

from shardmill.storage.columns.types import SOURCE_COLUMN
from shardmill.storage.dataset.manifest import Encoding, PartFile
from shardmill.storage.errors import StorageError
from shardmill.storage.stores import Blob, Store, Writable

ROW_GROUP_BYTES = 16 << 20  # A reader holds one row group at a time.


class _ChecksummedFile:
    closed = False

    def __init__(self, target: Writable) -> None:
        self._target: Writable | None = target
        self.hash = xxhash.xxh3_128()
        self.nbytes = 0

    def write(self, data: Any) -> None:
        if self._target:
            view = memoryview(data)
            self.hash.update(view)
            self._target.write(view)
            self.nbytes += view.nbytes

    def detach(self) -> None:
        """Ignore further writes, for an abandoned Parquet writer writes its footer when it is collected."""
        self._target = None


class PartWriter(contextlib.ExitStack):
    """Streams batches into one file, which exists only once the `with` block has ended well."""

    def __init__(self, store: Store, key: str, schema: pa.Schema, encoding: Encoding) -> None:
        super().__init__()
        self._store, self._key, self._schema, self._encoding = store, key, schema, encoding
        self._writer: Any = None  # Opened with the first batch, whose values choose Parquet's encodings.
        self.batch_rows: list[int] = []

    def __enter__(self) -> Self:
        self._target = _ChecksummedFile(self.enter_context(self._store.create(self._key)))
        self.callback(self._target.detach)
        self.push(self._write_footer)
        return self

    def write(self, rows: pa.RecordBatch | pa.Table) -> None:
        """Write one record batch or row group. Only a row group may be given as a table of several pieces."""
        writer = self._opened(rows)
        if self._encoding.format == "parquet":
            from shardmill.storage.dataset.parquet import write_row_group

            write_row_group(writer, rows)
        else:
            writer.write_batch(rows)
        self.batch_rows.append(len(rows))

    @property
    def file(self) -> PartFile:
        return PartFile(self._key, sum(self.batch_rows), self._target.nbytes, self._target.hash.hexdigest())

    def _opened(self, first: pa.RecordBatch | pa.Table | None) -> Any:
        if self._writer is None:
            target = pa.PythonFile(self._target, mode="w")
            self._writer = _open_writer(target, self._schema, self._encoding, first)
        return self._writer

    def _write_footer(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            self._opened(None).close()


def _open_writer(
    target: pa.NativeFile, schema: pa.Schema, encoding: Encoding, first: pa.RecordBatch | pa.Table | None
) -> Any:
    if encoding.format == "parquet":
        from shardmill.storage.dataset.parquet import open_writer

        return open_writer(target, schema, encoding.compression, first)
    compression = None if encoding.compression == "none" else encoding.compression
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False, allow_64bit=True)
    return pa.ipc.new_file(target, schema, options=options)


def _is_parquet(blob: Blob) -> bool:
    return blob.read(0, 4) == b"PAR1"  # A staged part has no extension.


def read_batches(
    store: Store, path: str, numbers: Iterable[int], columns: Sequence[str] | None = None
) -> Iterator[pa.RecordBatch]:
    """Read record batches or row groups by number. `conform` restores the types that Parquet alters."""
    with store.open(path) as blob, blob.arrow_file() as file:
        yield from decode_batches(file, _is_parquet(blob), numbers, columns)


def decode_batches(
    file: pa.NativeFile, is_parquet: bool, numbers: Iterable[int], columns: Sequence[str] | None
) -> Iterator[pa.RecordBatch]:
    """Do as `read_batches`, from a part that is open already."""
    if is_parquet:
        from shardmill.storage.dataset.parquet import read_row_groups

        yield from read_row_groups(file, numbers, columns)
    else:
        names = pa.ipc.open_file(file).schema.names if columns else []
        wanted = set(columns or ())
        # With no fields named, all are read. That is quicker than leaving out `_source` alone.
        is_all = wanted | {SOURCE_COLUMN} == set(names)
        fields = [] if is_all else [place for place, name in enumerate(names) if name in wanted]
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        reader = pa.ipc.open_file(file, options=options)
        for batch in map(reader.get_batch, numbers):
            yield batch if columns is None else batch.select(columns)


def read_sources(store: Store, path: str, numbers: Iterable[int]) -> Iterator[pa.DictionaryArray]:
    """Read the `_source` column of record batches or row groups."""
    return (batch[0] for batch in read_batches(store, path, numbers, [SOURCE_COLUMN]))


def describe_file(store: Store, path: str) -> tuple[pa.Schema, list[int]]:
    """Read from a part itself its schema, and the rows of each record batch or row group."""
    with store.open(path) as blob, blob.arrow_file(mapped=True) as file:
        if _is_parquet(blob):
            from shardmill.storage.dataset.parquet import describe_row_groups

            return describe_row_groups(file)
        reader = pa.ipc.open_file(file)
        last = pa.ipc.IpcReadOptions(included_fields=[len(reader.schema) - 1], use_threads=False)
        narrow = pa.ipc.open_file(file, options=last)
        return reader.schema, [len(narrow.get_batch(number)) for number in range(reader.num_record_batches)]


def misplaced(store: Store, folders: Sequence[str], files: Iterable[PartFile]) -> list[str]:
    """Return the paths of the files, all within these folders, that are missing or have the wrong size."""
    listed = {entry.key: entry.size for folder in folders for entry in store.walk(folder)}
    # On NFS a listing may lack a fresh file that can be opened by name.
    doubtful = ((file, store.stat(file.path)) for file in files if listed.get(file.path) != file.nbytes)
    return [file.path for file, entry in doubtful if entry is None or entry.size != file.nbytes]


def checked_blocks(store: Store, file: PartFile) -> Iterator[bytes | memoryview]:
    """Yield the file's bytes. Raises `StorageError` by the end if they are not those that were written."""
    digest = xxhash.xxh3_128()
    entry = store.stat(file.path)
    if entry is None or entry.size != file.nbytes:
        found = "is missing" if entry is None else f"has {entry.size:,} bytes instead of {file.nbytes:,}"
        raise StorageError(f"{store.location}/{file.path} {found}")
    with store.open(file.path) as blob:
        for block in blob.blocks():
            digest.update(block)
            yield block
    if digest.hexdigest() != file.checksum:
        raise StorageError(f"{store.location}/{file.path} does not match its checksum")


def check_file(store: Store, file: PartFile) -> None:
    """Raise `StorageError` unless the file has its recorded size and checksum."""
    for _ in checked_blocks(store, file):
        pass
