"""Write and read the files that hold rows: Arrow IPC or Parquet, checksummed as they are written."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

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
        """An abandoned Parquet writer still writes its footer when it is collected."""
        self._target = None


class PartWriter:
    """Streams batches into one file, which exists only once the `with` block has ended well."""

    def __init__(self, store: Store, key: str, schema: pa.Schema, encoding: Encoding) -> None:
        self._key = key
        self._session = self._open(store, schema, encoding)
        self._is_parquet = encoding.format == "parquet"
        self._writer: Any = None  # Opened with the first batch, whose values choose Parquet's encodings.
        self.batch_rows: list[int] = []

    @contextlib.contextmanager
    def _open(self, store: Store, schema: pa.Schema, encoding: Encoding) -> Iterator[None]:
        with store.create(self._key) as target:
            self._target = _ChecksummedFile(target)
            try:
                self._start = functools.partial(
                    _open_writer, pa.PythonFile(self._target, mode="w"), schema, encoding
                )
                yield
                (self._writer or self._start(None)).close()
            finally:
                self._target.detach()

    def __enter__(self) -> "PartWriter":
        self._session.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._session.__exit__(*error)

    def write(self, batch: pa.RecordBatch) -> None:
        self._writer = self._writer or self._start(batch)
        if self._is_parquet:
            from shardmill.storage.dataset.parquet import write_row_group

            write_row_group(self._writer, batch)
        else:
            self._writer.write_batch(batch)
        self.batch_rows.append(len(batch))

    @property
    def file(self) -> PartFile:
        return PartFile(self._key, sum(self.batch_rows), self._target.nbytes, self._target.hash.hexdigest())


def _open_writer(
    target: pa.NativeFile, schema: pa.Schema, encoding: Encoding, first: pa.RecordBatch | None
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
    """Record batches or row groups by number. Parquet alters a few types, which `conform` restores."""
    with store.open(path) as blob, blob.arrow_file() as file:
        yield from decode_batches(file, _is_parquet(blob), numbers, columns)


def decode_batches(
    file: pa.NativeFile, is_parquet: bool, numbers: Iterable[int], columns: Sequence[str] | None
) -> Iterator[pa.RecordBatch]:
    """As `read_batches`, from a part that is open already."""
    if is_parquet:
        from shardmill.storage.dataset.parquet import read_row_groups

        yield from read_row_groups(file, numbers, columns)
    else:
        names = pa.ipc.open_file(file).schema.names if columns else []
        wanted = set(columns or ())
        # With no fields named, all are read. That is quicker than leaving out `_source` alone.
        fields = [n for n, name in enumerate(names) if name in wanted] * (
            wanted | {SOURCE_COLUMN} != set(names)
        )
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        reader = pa.ipc.open_file(file, options=options)
        for batch in map(reader.get_batch, numbers):
            yield batch if columns is None else batch.select(columns)


def read_sources(store: Store, path: str, numbers: Iterable[int]) -> Iterator[pa.DictionaryArray]:
    """Read the `_source` column of record batches or row groups."""
    return (batch[0] for batch in read_batches(store, path, numbers, [SOURCE_COLUMN]))


def describe(store: Store, path: str) -> tuple[pa.Schema, list[int]]:
    """A part's schema, and the rows of each record batch or row group, as the file itself has them."""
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
    """The file's bytes. Raises `StorageError` by the end if they are not those that were written."""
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


def check(store: Store, file: PartFile) -> None:
    for _ in checked_blocks(store, file):
        pass
