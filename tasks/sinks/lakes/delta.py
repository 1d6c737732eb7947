"""Export to a Delta table. Workers write Parquet, and deltalake commits the files."""

import json
import time
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from shardmill.storage.columns.types import SOURCE_COLUMN, Schema
from shardmill.storage.dataset.parquet import parquet_leaves
from shardmill.tasks.formats.lakes.base import client_options
from shardmill.tasks.jobs.isolation import isolated
from shardmill.tasks.sinks.export.columns import other_columns, refuse_case_clash
from shardmill.tasks.sinks.lakes.base import (
    COMMIT_PROPERTY,
    NO_VERSION,
    TableChange,
    TableState,
    standing_in,
)
from shardmill.tasks.sinks.lakes.parquet import ParquetTableSink


class DeltaSink(ParquetTableSink):
    least_integer_bits = 8
    library = ("deltalake", "delta")

    def check_columns(self, schema: Schema, mode: str) -> None:
        refuse_case_clash(schema, "Delta")
        super().check_columns(schema, mode)

    def look(self, change: TableChange) -> TableState:
        (state,) = _look(self.location, change)
        return state

    def commit_after(self, version: int, change: TableChange) -> bool:
        (is_committed,) = _commit(self.location, version, change)
        return is_committed


def _open(location: str, version: int | None = None) -> Any:
    """Return the table, or None if there is none."""
    from deltalake import DeltaTable

    options = client_options(location)
    return DeltaTable(location, version, options) if DeltaTable.is_deltatable(location, options) else None


@isolated
def _look(location: str, change: TableChange) -> Iterator[TableState]:
    table = _open(location)
    if table is None:
        yield TableState()
        return
    if not change.mode:
        has_sources = SOURCE_COLUMN in _types(table.schema().fields) and bool(table.file_uris())
        yield TableState(table.version(), has_sources=has_sources)
        return
    versions = table.version() - change.since
    log = (
        (entry.get(COMMIT_PROPERTY), _replaces_all(entry))
        for entry in (table.history(versions) if change.id and versions > 0 else ())
    )
    yield TableState(table.version(), standing_in(log, change.id, versions), _obstacle(table, change))


def _replaces_all(entry: dict[str, Any]) -> bool:
    """Whether an entry of the table's history may have dropped all earlier rows."""
    parameters = entry.get("operationParameters") or {}
    is_whole = parameters.get("predicate") in (None, "[]")
    return is_whole and (
        parameters.get("mode") == "Overwrite" or entry.get("operation") in ("DELETE", "RESTORE")
    )


def _obstacle(table: Any, change: TableChange) -> str:
    """Say why files that were written with no knowledge of the table cannot join it, if they cannot."""
    metadata, fields = table.metadata(), table.schema().fields
    settings = metadata.configuration
    if metadata.partition_columns:
        return "it is partitioned"
    if settings.get("delta.columnMapping.mode", "none") != "none":
        return "it uses column mapping"
    if any(name.startswith("delta.constraints.") for name in settings):
        return "it has constraints"
    if change.mode != "append":
        return "it is append-only" if settings.get("delta.appendOnly") == "true" else ""
    if any(not field.nullable or any(key.startswith("delta.") for key in field.metadata) for field in fields):
        return "it has required or generated columns"
    return other_columns(_types(fields), _types(_delta_schema(change.schema).fields))


def _types(fields: list[Any]) -> dict[str, str]:
    return {field.name: str(json.loads(field.type.to_json())) for field in fields}


def _delta_schema(schema: pa.Schema) -> Any:
    from deltalake import Schema

    return Schema.from_arrow(schema)


@isolated
def _commit(location: str, version: int, change: TableChange) -> Iterator[bool]:
    from deltalake import CommitProperties, TableFeatures
    from deltalake.exceptions import DeltaError
    from deltalake.transaction import AddAction, create_table_with_add_actions

    now, schema = time.time_ns() // 1_000_000, _delta_schema(change.schema)
    actions: list[Any] = [
        AddAction(file.name, file.nbytes, {}, now, True, json.dumps({"numRecords": file.rows}))
        for file in change.files
    ]
    properties = CommitProperties({COMMIT_PROPERTY: change.id}, max_commit_retries=0)
    try:
        if version == NO_VERSION:
            create_table_with_add_actions(
                location,
                schema,
                actions,
                storage_options=client_options(location),
                commit_properties=properties,
            )
        elif _lacks_local_times(table := _open(location, version), change.schema):
            table.alter.add_feature(TableFeatures.TimestampWithoutTimezone, True)
            yield False  # That took the next version.
            return
        else:
            table.create_write_transaction(actions, change.mode, schema, commit_properties=properties)
    except (DeltaError, FileExistsError):
        if (newest := _open(location)) is None or newest.version() == version:
            raise
        yield False
    else:
        yield True


def _lacks_local_times(table: Any, schema: pa.Schema) -> bool:
    """Whether the schema has times with no zone, for which the table's protocol must first be raised."""
    has_some = any(
        arrow == pa.timestamp("us") for field in schema for _, arrow in parquet_leaves("", field.type)
    )
    return has_some and "timestampNtz" not in (table.protocol().reader_features or ())
