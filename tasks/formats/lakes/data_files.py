"""The base of readers for tables that are lists of Parquet files, as Delta's and Iceberg's are.

Only listing needs the table's client. Each input's pin says all that there is to know of one data file.
"""

import contextlib
import functools
import posixpath
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from shardmill.storage.columns.arrays import Integers, wrap
from shardmill.storage.columns.conform import schema_of
from shardmill.storage.columns.foreign import adopt
from shardmill.storage.errors import InputError, UsageError
from shardmill.storage.inputs import InputFile
from shardmill.storage.records import digest
from shardmill.storage.stores import Blob, is_url, open_store
from shardmill.tasks.formats.lakes.base import SENTENCE, table_name, vanished, with_empty_input
from shardmill.tasks.formats.lakes.columns import (
    columns_to_read,
    only_adds_nulls,
    places_in,
    project,
    unpack_template,
)
from shardmill.tasks.formats.lakes.deletions import Deletions, deleted_rows
from shardmill.tasks.formats.tables.columnar import ColumnarReader, RowBlocks, totals
from shardmill.tasks.formats.tables.parquet import open_parquet, row_groups, stream_row_groups
from shardmill.tasks.readers.base import Reading
from shardmill.tasks.readers.listing import ListedInput, ListingReader, ListingRequest
from shardmill.tasks.readers.settings import Settings
from shardmill.tasks.readers.stream import Outline

_STORE_SCHEMES = {"s3a": "s3", "s3n": "s3", "gcs": "gs", "abfs": "az", "abfss": "az", "wasbs": "az"}


class DataFile(msgspec.Struct, frozen=True, array_like=True):
    """One Parquet file of a table. An empty table has one with no path, for the sake of its columns."""

    template: bytes  # From `pack_template`.
    path: str = ""  # From the table's folder if it lies there, and otherwise a whole location.
    size: int = 0
    deletions: tuple[Deletions, ...] = ()
    written: int = 0  # When, if the table says. It tells apart two files that had one path.
    version: int | None = None  # Of the table, if opening the file needs it. It has no bearing on the rows.


_PIN = msgspec.msgpack.Decoder(DataFile)


class DataFilesSettings(Settings, frozen=True):
    outside: bool = False  # Read files that the table names outside its own folder.


class ParquetOpener(NamedTuple):
    """What the Parquet reader needs of a file that is no input of its own: a way to open it."""

    open: Callable[[], Blob]


class DataFilesReader(ColumnarReader, ListingReader):
    """Reads the Parquet files that `data_files` lists, by row group."""

    sentence = SENTENCE
    settings: DataFilesSettings

    @abstractmethod
    def data_files(self, address: str) -> Iterable[DataFile]:
        """List the files of the version to read, oldest first."""

    def open_file(self, address: str, path: str, version: int | None) -> Blob:
        """Open one of the table's files."""
        return open_in_table(address, path)

    def list_inputs(self, request: ListingRequest) -> list[ListedInput]:
        held = {one.name: one for one in request.held}
        listed = []
        for data in self.data_files(request.address):
            self.check_paths(request.address, data)
            name = f"{table_name(request.address)}/{data.path.split('://')[-1].lstrip('/')}".rstrip("/")
            if name in held and _gives_same_rows(_PIN.decode(held[name].pin), data):
                listed.append(held[name])
            else:
                stamp = digest(replace(data, version=None))
                listed.append(ListedInput(name, stamp, msgspec.msgpack.encode(data), data.size))
        return with_empty_input(request, listed)

    def check_paths(self, address: str, data: DataFile) -> None:
        """Refuse files outside the table's folder, or a stranger's table could draw on the user's own."""
        for path in (data.path, *(record.path for record in data.deletions)):
            if (_is_whole(path) or ".." in path.split("/")) and not self.settings.outside:
                raise UsageError(
                    f"{address} names {path}, which is outside its folder: "
                    "if you trust the table, give --reader-option outside=true"
                )

    def outline(self, file: InputFile) -> Outline:
        data = _PIN.decode(file.pin)
        schema = schema_of(adopt(unpack_template(data.template).slice(0, 0)))
        if not data.path:
            return Outline(schema, 0, 0, msgspec.msgpack.encode(RowBlocks([])))
        with self._opened(file.address, data) as (_, reader, deleted):
            blocks, starts = row_groups(reader.metadata), _group_starts(reader.metadata)
        if len(deleted) and not 0 <= deleted[0] <= deleted[-1] < starts[-1]:
            raise InputError("the table deletes rows that it does not have: restore the table from a copy")
        live = np.diff(starts) - np.diff(np.searchsorted(deleted, starts))
        blocks = [replace(block, rows=int(live[block.place])) for block in blocks]
        return Outline(schema, *totals(blocks), msgspec.msgpack.encode(RowBlocks(blocks)))

    def batches(self, file: InputFile, detail: bytes, reading: Reading) -> Iterator[pa.RecordBatch]:
        groups = {block.place for block in self.blocks_of(detail).blocks}
        if not groups:
            return
        data = _PIN.decode(file.pin)
        template = unpack_template(data.template)
        if wanted := self.wanted(template.schema, reading):
            template = template.select(wanted)
        with self._opened(file.address, data) as (stored, reader, deleted):
            columns = columns_to_read(reader.schema_arrow, template.schema)
            blocks = [block for block in row_groups(reader.metadata) if block.place in groups]
            start, places = int(_group_starts(reader.metadata)[min(groups)]), None
            for batch in stream_row_groups(stored, reader, blocks, columns):
                places = places or places_in(batch.schema, template.schema)
                yield adopt(_without(project(batch, places, template), deleted, start))
                start += len(batch)

    @contextlib.contextmanager
    def _opened(
        self, address: str, data: DataFile
    ) -> Iterator[tuple[ParquetOpener, pq.ParquetFile, Integers]]:
        """Open a data file, and find the positions of its deleted rows."""
        open_file = functools.partial(self.open_file, address, version=data.version)
        stored = ParquetOpener(functools.partial(open_file, data.path))
        try:
            deleted = deleted_rows(data.deletions, open_file)
            with open_parquet(stored, "us") as reader:
                yield stored, reader, deleted
        except FileNotFoundError as error:
            raise vanished(address, error.filename or data.path) from None


def _gives_same_rows(old: DataFile, new: DataFile) -> bool:
    """Whether a file needs no second reading. A column that was added to the table later is null in it."""
    return old == new or (
        replace(old, template=new.template, version=new.version) == new
        and only_adds_nulls(old.template, new.template)
    )


def _group_starts(metadata: pq.FileMetaData) -> Integers:
    """The position of each row group's first row, and then the number of rows."""
    return np.cumsum([0, *(metadata.row_group(at).num_rows for at in range(metadata.num_row_groups))])


def _without(batch: pa.RecordBatch, deleted: Integers, start: int) -> pa.RecordBatch:
    """Drop the deleted rows of a batch whose first row is at the position `start`."""
    first, stop = np.searchsorted(deleted, [start, start + len(batch)])
    if first == stop:
        return batch
    is_live = np.ones(len(batch), bool)
    is_live[deleted[first:stop] - start] = False
    return batch.filter(wrap(is_live))


def _is_whole(path: str) -> bool:
    """Whether a path stands alone, rather than counting from a table's folder."""
    return path.startswith("/") or "://" in path


def store_location(uri: str) -> str:
    """Spell a location from a table's metadata as our stores do: `s3a://b/k` is `s3://b/k`."""
    if uri.startswith("file:"):
        return "/" + uri.removeprefix("file:").removeprefix("//localhost/").lstrip("/")
    if match := re.match(r"(\w+)://([^/@]*)[^/]*(.*)", uri, re.DOTALL):
        return f"{_STORE_SCHEMES.get(match[1], match[1])}://{match[2]}{match[3]}"
    return uri


def path_from(folder: str, uri: str) -> str:
    """A file's path from a table's folder, or its whole location if it lies elsewhere."""
    return store_location(uri).removeprefix(f"{store_location(folder).rstrip('/')}/")


def open_in_table(folder: str, path: str, credentials: dict[str, str] | None = None) -> Blob:
    """Open a file by its path as `DataFile` has it. Without `credentials`, the environment's are used."""
    above, name = posixpath.split(path if _is_whole(path) else f"{store_location(folder).rstrip('/')}/{path}")
    if credentials and is_url(above):
        from shardmill.storage.stores.objects import ObjectStore

        return ObjectStore(above, credentials).open(name)
    return open_store(above).open(name)
