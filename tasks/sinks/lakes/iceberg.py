"""Export to an Iceberg table, in a folder or a catalog. Workers write Parquet, and pyiceberg commits it."""

import functools
import logging
import re
import warnings
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from shardmill.storage.columns.types import SOURCE_COLUMN, Scalar, Type, scalar
from shardmill.storage.errors import UsageError
from shardmill.storage.stores import Store, open_store
from shardmill.tasks.formats.lakes.data_files import store_location
from shardmill.tasks.jobs.isolation import isolated
from shardmill.tasks.sinks.export.columns import other_columns
from shardmill.tasks.sinks.export.publications import Publication
from shardmill.tasks.sinks.lakes.base import (
    COMMIT_PROPERTY,
    Standing,
    TableChange,
    TableState,
    standing_in,
)
from shardmill.tasks.sinks.lakes.parquet import ParquetSinkSettings, ParquetTableSink


class IcebergSinkSettings(ParquetSinkSettings, frozen=True):
    location: str = ""  # The folder of a new table in a catalog.


class IcebergSink(ParquetTableSink):
    data_folder = "data/"
    least_integer_bits = 32
    library = ("pyiceberg", "iceberg")
    schemes = ("iceberg",)
    settings_type = IcebergSinkSettings

    @functools.cached_property
    def folder(self) -> str:
        """Where the table's files are, as its metadata spells that."""
        if not self.location.startswith("iceberg://"):
            return self.location
        (folder,) = _folder_in_catalog(self.location, self.settings.location)
        return folder

    @functools.cached_property
    def store(self) -> Store:
        return open_store(store_location(self.folder))

    def stored_type(self, kind: Type) -> Type | None:
        if isinstance(kind, Scalar) and pa.types.is_time(kind.arrow) and kind.arrow.unit != "ns":
            return scalar(pa.time64("us"))
        return super().stored_type(kind)

    def exists(self) -> bool:
        return super().exists() if self.folder == self.location else self.look_briefly().version >= 0

    def publish(self, publication: Publication) -> None:
        super().publish(publication)
        if self.folder == self.location:  # Each repeat does this, as the commit's process may have died.
            numbers = re.findall(r"v([0-9]+)\.metadata\.json", " ".join(self.store.names("metadata")))
            self.store.write("metadata/version-hint.text", max(numbers, key=int).encode())

    def look(self, change: TableChange) -> TableState:
        (state,) = _look(self.location, change)
        return state

    def commit_after(self, version: int, change: TableChange) -> bool:
        (is_committed,) = _commit(self.location, self.folder, change)
        return is_committed


@isolated
def _folder_in_catalog(address: str, chosen: str) -> Iterator[str]:
    from shardmill.tasks.sinks.lakes.iceberg_catalogs import open_catalog

    with open_catalog(address) as (catalog, name, table):
        if table is not None:
            yield table.location()
            return
        namespace, _, own = name.rpartition(".")
        if not catalog.namespace_exists(namespace):
            raise UsageError(f"the catalog of {address} has no namespace {namespace}: create it first")
        warehouse = catalog.properties.get("warehouse", "").rstrip("/")
        usual = f"{warehouse}/{namespace}" if "/" in warehouse else ""
        above = catalog.load_namespace_properties(namespace).get("location") or usual
        if not chosen and not above:
            raise UsageError(f"{address} needs a folder for its files: give --sink-option location=URL")
        yield chosen.rstrip("/") or f"{above.rstrip('/')}/{own}"


@isolated
def _look(address: str, change: TableChange) -> Iterator[TableState]:
    from shardmill.tasks.sinks.lakes.iceberg_catalogs import open_catalog

    with open_catalog(address) as (_, _, table):
        if table is None:
            yield TableState()
        elif not change.mode:
            has_sources = SOURCE_COLUMN in table.schema().column_names and _has_rows(table.current_snapshot())
            yield TableState(table.last_sequence_number, has_sources=has_sources)
        else:
            yield TableState(table.last_sequence_number, _standing(table, change), _obstacle(table, change))


def _has_rows(snapshot: Any) -> bool:
    return snapshot is not None and (snapshot.summary or {}).get("total-records") != "0"


def _standing(table: Any, change: TableChange) -> Standing:
    from pyiceberg.table.snapshots import ancestors_of

    def commit_id(snapshot: Any) -> str | None:
        return (snapshot.summary or {}).get(COMMIT_PROPERTY)

    since, line = max(change.since, 0), list(ancestors_of(table.current_snapshot(), table.metadata))
    later = [each for each in line if not 0 < (each.sequence_number or 0) <= since]
    # If the line reaches back to `since`, no snapshot of it that could be the commit has expired.
    versions = table.last_sequence_number - since if later == line else len(later)
    standing = standing_in(((commit_id(each), not _has_rows(each)) for each in later), change.id, versions)
    is_rolled_back = standing != "held" and change.id in map(commit_id, table.snapshots())
    return "replaced" if is_rolled_back else standing


def _obstacle(table: Any, change: TableChange) -> str:
    if not table.spec().is_unpartitioned():
        return "it is partitioned"
    if any(field.required for field in table.schema().fields):
        return "it has required columns"
    return other_columns(_types(table.schema()), _types(change.schema)) if change.mode == "append" else ""


def _types(schema: Any) -> dict[str, str]:
    """Return the type of each column of an Arrow or Iceberg schema, as Iceberg holds it."""
    from pyiceberg.catalog import Catalog
    from pyiceberg.io.pyarrow import schema_to_pyarrow

    arrow = schema_to_pyarrow(Catalog._convert_schema_if_needed(schema), include_field_ids=False)
    return {field.name: str(field.type).replace(" not null", "") for field in arrow}


@isolated
def _commit(address: str, folder: str, change: TableChange) -> Iterator[bool]:
    from pyiceberg.expressions import AlwaysTrue

    from shardmill.tasks.sinks.lakes.iceberg_catalogs import Overtaken, open_catalog

    logging.getLogger("pyiceberg.io.pyarrow").setLevel(logging.ERROR)  # It misses the statistics of arrays.
    try:
        with open_catalog(address) as (catalog, name, table):
            if table is None:
                transaction = catalog.create_table_transaction(name, change.schema, folder)
            elif change.mode == "create" or _standing(table, change) in ("held", "replaced"):
                raise Overtaken
            else:
                transaction = table.transaction()
            if table is not None and change.mode == "overwrite":
                with warnings.catch_warnings(action="ignore"):  # That an empty table had no rows to delete.
                    transaction.delete(AlwaysTrue())
                _replace_columns(transaction, change.schema)
            paths = [f"{folder}/{file.name}" for file in change.files]
            transaction.add_files(paths, {COMMIT_PROPERTY: change.id}, check_duplicate_files=False)
            transaction.commit_transaction()
    except Overtaken:
        yield False
    else:
        yield True


def _replace_columns(transaction: Any, schema: pa.Schema) -> None:
    """Give the table these columns. One that keeps its name and type keeps its id too."""
    held, new = _types(transaction.table_metadata.schema()), _types(schema)
    if list(held.items()) == list(new.items()):
        return
    with transaction.update_schema() as update:
        for name in held:
            if held[name] != new.get(name):
                update.delete_column((name,))
    with transaction.update_schema() as update:
        update.union_by_name(schema)
    with transaction.update_schema() as update:
        for name in reversed(new):
            update.move_first((name,))
    mapping = transaction.table_metadata.schema().name_mapping.model_dump_json()
    transaction.set_properties({"schema.name-mapping.default": mapping})
