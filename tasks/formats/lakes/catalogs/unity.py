"""Delta tables that Unity Catalog names: `unity://CATALOG.SCHEMA.TABLE`."""

import functools
import os
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

import msgspec

from shardmill.storage.errors import TransientError, UsageError
from shardmill.storage.stores import Blob
from shardmill.tasks.formats.lakes.base import unsupported
from shardmill.tasks.formats.lakes.catalogs.access import (
    Grant,
    azure_credentials,
    renewing,
    request,
    three_names,
)
from shardmill.tasks.formats.lakes.data_files import DataFile
from shardmill.tasks.formats.lakes.delta import DeltaReader, delta_files

_AWS_KEYS = ("access_key_id", "secret_access_key", "session_token")


class UnityReader(DeltaReader):
    def data_files(self, address: str) -> Iterable[DataFile]:
        _grant.cache_clear()
        grant = _grant(address)
        return delta_files(grant.folder, self.settings.version, grant.credentials)

    def open_file(self, address: str, path: str, version: int | None) -> Blob:
        return renewing(lambda: _grant(address).open(path), _grant.cache_clear)


@functools.cache
def _grant(address: str) -> Grant:
    name = ".".join(three_names(address, "CATALOG.SCHEMA.TABLE"))
    table = _call(address, f"tables/{quote(name, safe='')}")
    if (stored_as := table.get("data_source_format")) != "DELTA":
        kind = stored_as or table.get("table_type")
        raise unsupported(address, f"the form {kind}", "name a Delta table, or query it with SQL")
    if table.get("row_filter") or any(column.get("mask") for column in table.get("columns") or ()):
        raise unsupported(address, "a row filter or a column mask", "query it with SQL")
    given = _call(
        address, "temporary-table-credentials", {"table_id": table["table_id"], "operation": "READ"}
    )
    folder = table["storage_location"]
    if keys := given.get("aws_temp_credentials"):
        return Grant(folder, {f"aws_{key}": keys[key] for key in _AWS_KEYS if keys.get(key)})
    if keys := given.get("azure_user_delegation_sas"):
        return Grant(folder, azure_credentials(folder, keys["sas_token"]))
    return Grant(folder, {})


def _call(address: str, path: str, body: object = None) -> dict[str, Any]:
    if not (host := os.environ.get("DATABRICKS_HOST", "").rstrip("/")):
        raise UsageError(
            f"{address} needs a server: set DATABRICKS_HOST, and DATABRICKS_TOKEN if it asks for one"
        )
    reply = request(
        f"{host if '://' in host else f'https://{host}'}/api/2.1/unity-catalog/{path}",
        f"the catalog of {address}",
        token=os.environ.get("DATABRICKS_TOKEN", "").strip(),
        body=msgspec.json.encode(body) if body else None,
    )
    try:
        return msgspec.json.decode(reply.body, type=dict[str, Any])
    except msgspec.DecodeError:
        raise TransientError(f"the catalog of {address} sent no whole reply: check DATABRICKS_HOST") from None
