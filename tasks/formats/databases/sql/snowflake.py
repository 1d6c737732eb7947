"""Snowflake, through its connector."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from shardmill.storage.columns.batches import empty_batch
from shardmill.tasks.formats.batching import needs
from shardmill.tasks.formats.databases.sql.dialect import Relation
from shardmill.tasks.formats.databases.sql.warehouse import Warehouse
from shardmill.tasks.formats.databases.urls import login_of

with needs("reading Snowflake", "snowflake"):
    import snowflake.connector

_SESSION = {
    "CLIENT_TELEMETRY_ENABLED": False,
    # Keys are stored as text, which by default stops at milliseconds.
    "TIME_OUTPUT_FORMAT": "HH24:MI:SS.FF9",
    "TIMESTAMP_NTZ_OUTPUT_FORMAT": "YYYY-MM-DD HH24:MI:SS.FF9",
    "TIMESTAMP_OUTPUT_FORMAT": "YYYY-MM-DD HH24:MI:SS.FF9 TZHTZM",
}


def connect(address: str) -> Any:
    """Connect by `snowflake://USER@ACCOUNT/DATABASE/SCHEMA`."""
    login = login_of(address, ("warehouse", "role", "authenticator", "token", "connection_name"))
    database, _, schema = login.path.partition("/")
    given = {"user": login.user, "password": login.password, "database": database, "schema": schema}
    return snowflake.connector.connect(
        account=login.host,
        arrow_number_to_decimal=True,  # Or decimals become floats.
        platform_detection_timeout_seconds=0.0,  # Or it asks the metadata addresses of several clouds.
        session_parameters=dict(_SESSION),
        **{name: value for name, value in given.items() if value} | login.parameters,
    )


class Snowflake(Warehouse):
    def open(self, address: str) -> None:
        self.connection = connect(address)

    def batches(self, sql: str) -> Iterator[pa.RecordBatch]:
        with self.connection.cursor() as cursor:
            cursor.execute(sql)
            if cursor.rowcount == 0:
                yield empty_batch(cursor.fetch_arrow_all(force_return_table=True).schema)
                return
            for table in cursor.fetch_arrow_batches():
                # Each chunk has the narrowest integers that hold its own values.
                wide = [
                    one.with_type(pa.int64()) if pa.types.is_integer(one.type) else one
                    for one in table.schema
                ]
                yield from table.cast(pa.schema(wide)).to_batches()

    def row_hash(self, relation: Relation) -> str:
        return f"MOD(HASH({self.listed(relation.columns)}), 2147483647)"
