"""A Databricks SQL warehouse, through its connector."""

import os
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from shardmill.storage.columns.batches import empty_batch
from shardmill.storage.errors import UsageError
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.databases.sql.dialect import Relation
from shardmill.tasks.formats.databases.sql.warehouse import Warehouse
from shardmill.tasks.formats.databases.urls import login_of
from shardmill.tasks.readers.base import BATCH_BYTES

with needs("reading Databricks", "databricks"):
    import databricks.sql


def connect(address: str) -> Any:
    """Connect by `databricks://HOST/HTTP_PATH`."""
    login = login_of(address, ("catalog", "schema", "token"))
    token = login.parameters.pop("token", login.password)
    # The token of one workspace must not go to another host that a stored URL names.
    if not token and os.environ.get("DATABRICKS_HOST", "").removeprefix("https://").rstrip("/") == login.host:
        token = os.environ.get("DATABRICKS_TOKEN")
    if not token:  # The connector would open a browser, in every worker.
        raise UsageError(
            f"{address} needs a token: set DATABRICKS_TOKEN, and DATABRICKS_HOST to {login.host}"
        )
    return databricks.sql.connect(
        server_hostname=login.host,
        http_path=f"/{login.path}",
        access_token=token,
        session_configuration={"TIMEZONE": "UTC"},
        enable_telemetry=False,
        **login.parameters,
    )


class Databricks(Warehouse):
    quote_mark = "`"

    def open(self, address: str) -> None:
        self.connection = connect(address)

    def batches(self, sql: str) -> Iterator[pa.RecordBatch]:
        with self.connection.cursor() as cursor:
            cursor.execute(sql)
            count = 16
            while len(table := cursor.fetchmany_arrow(count)):
                yield from table.to_batches()
                count = max(1, len(table) * BATCH_BYTES // (table.nbytes + len(table)))
            yield empty_batch(table.schema)

    def row_hash(self, relation: Relation) -> str:
        # `hash` alone refuses maps, and does not tell which column is null.
        return f"hash(CAST(struct({self.listed(relation.columns)}) AS STRING))"
