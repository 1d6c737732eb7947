"""Iceberg tables that a catalog names: `iceberg://CATALOG/NAMESPACE.TABLE`, as pyiceberg is configured."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from shardmill.storage.errors import UsageError
from shardmill.storage.stores import Blob
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.lakes.catalogs.access import Grant, azure_credentials, renewing
from shardmill.tasks.formats.lakes.data_files import DataFile
from shardmill.tasks.formats.lakes.iceberg import IcebergReader, iceberg_files
from shardmill.tasks.jobs.isolation import isolated

_S3_SETTINGS = ("access-key-id", "secret-access-key", "session-token", "endpoint", "region")


class IcebergCatalogReader(IcebergReader):
    def data_files(self, address: str) -> Iterable[DataFile]:
        _grant.cache_clear()
        return _list(address, self.settings.version)

    def open_file(self, address: str, path: str, version: int | None) -> Blob:
        return renewing(lambda: _grant(address).open(path), _grant.cache_clear)


@functools.cache
def _grant(address: str) -> Grant:
    (grant,) = _ask_for_grant(address)
    return grant


@isolated
def _ask_for_grant(address: str) -> Iterator[Grant]:
    yield _grant_of(_load(address))


@isolated
def _list(address: str, version: str) -> Iterator[DataFile]:
    table = _load(address)
    yield from iceberg_files(address, table.metadata, version, _grant_of(table).open)


def _load(address: str) -> Any:
    with needs("reading Iceberg tables", "iceberg"):
        from shardmill.tasks.formats.lakes.catalogs.iceberg_client import table_in_catalog
    with table_in_catalog(address) as (catalog, name, table):
        if table is None:
            raise UsageError(f"the catalog {catalog.name} has no table {name}: check the name")
        return table


def _grant_of(table: Any) -> Grant:
    """Take the keys that the catalog gave or was given. The table's own properties may not redirect them."""
    folder = table.metadata.location
    given = {
        name: value for name, value in table.io.properties.items() if table.properties.get(name) != value
    }
    if signature := next(
        (value for name, value in given.items() if name.startswith("adls.sas-token.")), None
    ):
        return Grant(folder, azure_credentials(folder, signature))
    known = (name for name in _S3_SETTINGS if f"s3.{name}" in given and folder.startswith("s3"))
    return Grant(folder, {f"aws_{name.replace('-', '_')}": given[f"s3.{name}"] for name in known})
