"""Open the catalog of an Iceberg table that is to be written. Importing this module loads pyiceberg.

A table in a plain folder has no catalog. Its commit is the creation of `metadata/vN.metadata.json`, which
only one writer can do, as in Iceberg's Hadoop tables.
"""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import Any

from pyiceberg.catalog import MetastoreCatalog
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.exceptions import CommitFailedException, TableAlreadyExistsError
from pyiceberg.io import FileIO, InputFile, OutputFile
from pyiceberg.partitioning import UNPARTITIONED_PARTITION_SPEC
from pyiceberg.table import CommitTableResponse, CreateTableTransaction, StagedTable, Table, TableProperties
from pyiceberg.table.metadata import TableMetadataUtil, new_table_metadata
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER
from pyiceberg.table.update import update_table_metadata

from shardmill.storage.errors import UsageError
from shardmill.storage.stores import open_store
from shardmill.tasks.formats.lakes.catalogs.iceberg_client import table_in_catalog
from shardmill.tasks.formats.lakes.data_files import store_location


class Overtaken(Exception):
    """Another writer has committed since the table was loaded."""


@contextlib.contextmanager
def open_catalog(address: str) -> Iterator[tuple[Any, str, Table | None]]:
    """Give a table's catalog, its name there, and the table if it exists.

    A commit that loses a race raises `Overtaken`. pyiceberg would try again, and might repeat the rows.
    """
    find = table_in_catalog if address.startswith("iceberg://") else _table_in_folder
    with find(address) as (catalog, name, table):
        if table and (provider := TableProperties.WRITE_PY_LOCATION_PROVIDER_IMPL) in table.properties:
            raise UsageError(f"{address} names a class to import in {provider}: remove that property")
        commit = catalog.commit_table

        def commit_once(*arguments: Any) -> Any:
            try:
                return commit(*arguments)
            except (CommitFailedException, TableAlreadyExistsError):
                raise Overtaken from None

        catalog.commit_table = commit_once
        yield catalog, name, table


@contextlib.contextmanager
def _table_in_folder(folder: str) -> Iterator[tuple[Any, str, Table | None]]:
    catalog = _FolderCatalog(folder)
    yield catalog, "", catalog.newest()


class _FolderCatalog(NoopCatalog):
    def __init__(self, folder: str) -> None:
        super().__init__("folder")
        self._folder, self._store = folder, open_store(folder)

    def newest(self) -> Table | None:
        names = [name for name in self._store.names("metadata") if ".metadata.json" in name]
        if not all(re.fullmatch(r"v[0-9]+\.metadata\.json", name) for name in names):
            raise UsageError(
                f"{self._folder} is a table of some catalog: export to iceberg://CATALOG/NAMESPACE.TABLE"
            )
        if not names:
            return None
        key = f"metadata/{max(names, key=_number)}"
        metadata = TableMetadataUtil.parse_raw(self._store.read(key).decode())
        if store_location(metadata.location).rstrip("/") != self._folder:
            raise UsageError(f"the table in {self._folder} was moved from {metadata.location}: export anew")
        return Table(("folder", "table"), metadata, f"{self._folder}/{key}", _StoreFiles(), self)

    def create_table_transaction(self, identifier: Any, schema: Any, *_: Any) -> CreateTableTransaction:
        metadata = new_table_metadata(
            self._convert_schema_if_needed(schema),
            UNPARTITIONED_PARTITION_SPEC,
            UNSORTED_SORT_ORDER,
            self._folder,
        )
        return CreateTableTransaction(StagedTable(("folder", "table"), metadata, "", _StoreFiles(), self))

    def commit_table(self, table: Table, requirements: Any, updates: Any) -> CommitTableResponse:
        before = table.metadata_location or None
        base = table.metadata if before else MetastoreCatalog._empty_table_metadata()
        metadata = update_table_metadata(
            base, updates, enforce_validation=not before, metadata_location=before
        )
        number = _number(before) + 1 if before else 1
        key = f"metadata/v{number}.metadata.json"
        if not self._store.write_new(key, metadata.model_dump_json().encode()):
            raise CommitFailedException
        return CommitTableResponse(metadata=metadata, **{"metadata-location": f"{self._folder}/{key}"})


def _number(path: str) -> int:
    return int(path.rpartition("/")[2].partition(".")[0][1:])


class _StoreFile(InputFile, OutputFile):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        folder, _, self.key = store_location(location).rpartition("/")
        self.store = open_store(folder)

    def __len__(self) -> int:
        with self.store.open(self.key) as blob:
            return blob.size

    def exists(self) -> bool:
        return self.store.stat(self.key) is not None

    def open(self, seekable: bool = True) -> Any:
        with self.store.open(self.key) as blob:
            return blob.stream()

    def to_input_file(self) -> InputFile:
        return self

    def create(self, overwrite: bool = False) -> Any:
        return _Draft(self)


class _Draft(io.BytesIO):
    """A manifest, which is stored whole when it is closed."""

    def __init__(self, file: _StoreFile) -> None:
        self._file = file

    def close(self) -> None:
        if not self.closed:
            self._file.store.write(self._file.key, self.getvalue())
        super().close()


class _StoreFiles(FileIO):
    """pyiceberg's access to files, through our stores: with their credentials, and durably."""

    def new_input(self, location: str) -> _StoreFile:
        return _StoreFile(location)

    def new_output(self, location: str) -> _StoreFile:
        return _StoreFile(location)

    def delete(self, location: str | InputFile | OutputFile) -> None:
        file = _StoreFile(location if isinstance(location, str) else location.location)
        file.store.delete([file.key])
