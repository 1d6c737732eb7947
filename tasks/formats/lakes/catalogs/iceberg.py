"""Iceberg tables that a catalog names: `iceberg://CATALOG/NAMESPACE.TABLE`, as pyiceberg is configured."""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from shardmill.storage.errors import StorageError, TransientError, UsageError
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
        from pyiceberg import exceptions
        from pyiceberg.utils.config import Config

        from shardmill.tasks.formats.lakes.catalogs.iceberg_client import guarded_catalog
    if not (match := re.fullmatch(r"\w+://([^/]+)/([^/]+\.[^/]+)", address)):
        raise UsageError(
            f"{address} is not the name of a table: write it as iceberg://CATALOG/NAMESPACE.TABLE"
        )
    if not Config().get_catalog_config(match[1]):
        raise UsageError(
            f"pyiceberg knows no catalog {match[1]}: "
            f"add it to ~/.pyiceberg.yaml, or set PYICEBERG_CATALOG__{match[1].upper()}__URI"
        )
    passing = (OSError, exceptions.ServerError, exceptions.ServiceUnavailableError)
    try:
        with contextlib.closing(guarded_catalog(match[1])) as catalog:
            return catalog.load_table(match[2])
    except (exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError):
        raise UsageError(f"the catalog {match[1]} has no table {match[2]}: check the name") from None
    except Exception as error:  # Its text is left out: it may quote a token, or a reply with keys in it.
        kind = TransientError if isinstance(error, passing) else StorageError
        raise kind(
            f"pyiceberg cannot load {address} ({type(error).__name__}): check the catalog and its settings"
        ) from None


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
