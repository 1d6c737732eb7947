"""BigQuery, through Google's client, which takes its credentials from the environment."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from shardmill.storage.columns.batches import empty_batch
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.databases.sql.dialect import Relation
from shardmill.tasks.formats.databases.sql.warehouse import Warehouse
from shardmill.tasks.formats.databases.urls import login_of

with needs("reading BigQuery", "bigquery"):
    from google.cloud import bigquery, bigquery_storage


def connect(address: str) -> Any:
    """Make a client from `bigquery://PROJECT/DATASET`. That project pays for the queries."""
    login = login_of(address, ("location",))
    usual = bigquery.QueryJobConfig(default_dataset=f"{login.host}.{login.path}" if login.path else None)
    return bigquery.Client(login.host, default_query_job_config=usual, **login.parameters)


class Bigquery(Warehouse):
    reads_ranges = False  # Each would be billed as a scan of the whole table.

    def open(self, address: str) -> None:
        self.connection = connect(address)

    @classmethod
    def quote(cls, name: str) -> str:
        return "`" + name.replace("\\", "\\\\").replace("`", "\\`") + "`"

    def batches(self, sql: str) -> Iterator[pa.RecordBatch]:
        rows = self.connection.query_and_wait(sql)
        if rows.total_rows == 0:
            yield empty_batch(rows.to_arrow(create_bqstorage_client=False).schema)
            return
        with bigquery_storage.BigQueryReadClient() as storage:
            yield from rows.to_arrow_iterable(storage, max_stream_count=1)  # Several would shuffle the rows.

    def row_hash(self, relation: Relation) -> str:
        return f"MOD(FARM_FINGERPRINT(TO_JSON_STRING(STRUCT({self.listed(relation.columns)}))), 2147483647)"
